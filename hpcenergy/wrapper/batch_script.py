"""A batch script that records itself.

Only its first line is changed, to name hpcenergy in front of its own interpreter, and our options follow
its last line in a comment. So it keeps its directives, its line numbers and its $0, in any language.
"""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from typing import NamedTuple

from hpcenergy.errors import Error
from hpcenergy.wrapper.options import Options, ReplayOptions
from hpcenergy.wrapper.shim_command import link_in_cache

#: The kernel gives hpcenergy the rest of the first line as one word, which starts with this.
MARK = "batch-script "
_OPTIONS_LINE = b"\n# hpcenergy's options: "
#: What Linux reads of a first line, before version 5.1.
_LINE_BYTES = 127


class Started(NamedTuple):
    """A script that Slurm has started."""

    #: What would have run without us.
    command: list[str]
    #: The script's name when it was submitted, and its arguments.
    shown: list[str]
    options: Options


def _command() -> str:
    beside = [
        os.path.dirname(os.path.abspath(sys.argv[0])),
        sysconfig.get_path("scripts"),
        *os.get_exec_path(),
    ]
    if found := shutil.which("hpcenergy", path=os.pathsep.join(beside)):
        return os.path.abspath(found)
    raise Error("sbatch needs the hpcenergy command, which is not on PATH; install it with pip")


def recording(script: bytes, name: str, options: Options) -> bytes:
    """Return the script as it is to be submitted."""
    first, _, rest = script.partition(b"\n")
    if not first.startswith(b"#!") or not first[2:].strip():
        raise Error(f"{name} does not start with #! and an interpreter; make its first line #!/bin/bash")
    # A job may submit its own $0 again.
    tail = b" " + MARK.encode() + first[2:].rpartition(MARK.encode())[2].lstrip(b" \t")
    lines = (b"#!" + os.fsencode(path) + tail for path in _ways_to(_command()) if len(path.split()) == 1)
    line = next((line for line in lines if len(line) <= _LINE_BYTES), None)
    if line is None:
        raise Error(
            f"the first line of {name} has no room for hpcenergy's path; use --allocation in the script"
        )
    stored = json.dumps({"name": name, **dataclasses.asdict(options)}).encode()
    return line + b"\n" + rest + _OPTIONS_LINE + stored + b"\n"


def _ways_to(path: str) -> Iterator[str]:
    yield path
    yield link_in_cache(path)


def bare_command(words: list[str]) -> list[str]:
    """Turn the words that the kernel gave us into those that it would have given the script's interpreter."""
    return [*words[0].removeprefix(MARK).split(maxsplit=1), *words[1:]]


def started(words: list[str]) -> Started:
    """Read the script that the kernel has started us for."""
    with open(words[1], "rb") as file:
        fields = json.loads(file.read().rpartition(_OPTIONS_LINE)[2].partition(b"\n")[0])
    name, replay = fields.pop("name"), fields.pop("replay")
    # hpcenergy may have been upgraded while the job was queued.
    known = {field.name: fields[field.name] for field in dataclasses.fields(Options) if field.name in fields}
    return Started(
        bare_command(words), [name, *words[2:]], Options(**known, replay=replay and ReplayOptions(**replay))
    )
