"""Recording a workload of our own, through the same shim and samplers as a user's job."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from hpcenergy.errors import Error
from hpcenergy.store.spool_reader import SpoolReader
from hpcenergy.wrapper import launch
from hpcenergy.wrapper.options import Options


def python_module(module: str, *words: str) -> list[str]:
    """Make the command that runs a module with this interpreter."""
    return [sys.executable, "-m", module, *words]


def own_environment() -> dict[str, str]:
    """Make the environment for a Python process that must find the same packages as this one."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HPCENERGY_CALLER_")}
    return ours | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


@contextlib.contextmanager
def recorded(launcher: list[str], program: list[str], options: Options) -> Iterator[tuple[SpoolReader, int]]:
    """Record a program, and yield its spool and its exit status. The spool is removed afterwards."""
    try:
        # Other nodes must see it too, which /tmp would not do.
        folder = tempfile.TemporaryDirectory(
            prefix="hpcenergy-", suffix=".spool", dir="." if launcher else None
        )
    except OSError as error:
        raise Error(
            f"cannot write here: {error.strerror}; change to a folder that every node can write to"
        ) from None
    with folder as path:
        prepared = launch.prepare(
            [*launcher, *program], replace(options, output=os.path.join(path, "job.h5"))
        )
        status = subprocess.run(
            prepared.command, stdin=subprocess.DEVNULL, env=own_environment(), check=False
        ).returncode
        prepared.spool.note_exit(exit_code=status)
        prepared.spool.wait_for_samplers()
        yield SpoolReader(prepared.spool), status
