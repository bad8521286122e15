"""Launch lines as text."""

import shlex
from pathlib import Path

import pytest

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers.launch_line import parse

SHIM = ["/lib/shim", "--"]


def executable(path, text=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path.absolute()


def parsed(line):
    return parse(shlex.split(line))


def wrapped(line):
    return shlex.join(parsed(line).wrapped(SHIM)).replace(shlex.join(SHIM), "SHIM")


def refusal(line):
    with pytest.raises(Error) as caught:
        parsed(line).check_programs()
    assert "\n" not in str(caught.value)
    return str(caught.value)
