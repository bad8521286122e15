"""Submitting a script through sbatch, so that it is recorded."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from typing import IO

from hpcenergy.errors import Error
from hpcenergy.wrapper import batch_script, supervise
from hpcenergy.wrapper.options import Options

#: The options of sbatch 22.05 to 25.11 that never take the next word. All others do.
_ALONE = """consolidate-segments contiguous exclusive get-user-env help hold ignore-pbs nice no-kill
    no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports
    spread-job spread-segments stepmgr test-only usage use-min-nodes verbose version wait x11"""
_LETTERS_ALONE = "hHkOQsvVW"
_NAMES_THE_JOB = re.compile(rb"^#(SBATCH\s(.*\s)?(-J|--job)|PBS\s(.*\s)?-N|BSUB\s(.*\s)?-J)", re.MULTILINE)


@dataclass
class _Line:
    options: list[str] = field(default_factory=list)
    #: The script and its arguments.
    command: list[str] = field(default_factory=list)
    wrap: str | None = None
    has_name: bool = False


def is_sbatch(command: list[str]) -> bool:
    return bool(command) and os.path.basename(command[0]) == "sbatch"


def _option(word: str) -> tuple[str, str | None]:
    """Return an option's name and its attached value. The value is None if the next word is taken."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        is_alone = any(one.startswith(name) for one in _ALONE.split())
        return name, value if equals or is_alone else None
    letters = word[1:].lstrip(_LETTERS_ALONE)
    return letters[:1], letters[1:] or (None if letters else "")


def _parse(words: list[str]) -> _Line:
    line, rest = _Line(), list(words)
    while rest and (rest[0] == ":" or (rest[0].startswith("-") and rest[0] not in ("-", "--"))):
        name, value = _option(rest[0]) if rest[0] != ":" else ("", "")
        taken, rest = rest[: 1 + (value is None)], rest[1 + (value is None) :]
        value = taken[-1] if value is None else value
        if name in ("o", "output") and value.lower().endswith((".h5", ".hdf5")):
            raise Error(
                f"{value!r} would name the job's standard output, not the recording; "
                "put -o before sbatch: hpcenergy -o FILE sbatch ..."
            )
        if name in ("h", "help", "usage", "version") or taken[0] in ("-h", "-V"):
            raise Error("this line submits no script; use: hpcenergy sbatch OPTIONS FILE")
        line.has_name |= name == "J" or name.startswith("job")
        if name == "wrap":
            line.wrap = value
        else:
            line.options += taken
    line.command = rest[rest[:1] == ["--"] :]
    return line


def _read_script(line: _Line) -> tuple[bytes, str, str]:
    """Return the script, the job's name if nothing else gives one, and the script's folder."""
    if line.wrap is not None:
        if line.command:
            raise Error(f"give either --wrap or the script {line.command[0]!r}, not both")
        return os.fsencode(f"#!/bin/sh\n{line.wrap}\n"), "wrap", tempfile.gettempdir()
    if not line.command:
        script = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
        if not script:
            raise Error("this line names no script; use: hpcenergy sbatch OPTIONS -- FILE")
        return script, "sbatch", tempfile.gettempdir()
    name = line.command[0]
    path = name if os.path.exists(name) else shutil.which(name, os.R_OK) or name
    try:
        with open(path, "rb") as file:
            return file.read(), os.path.basename(name), os.path.dirname(os.path.abspath(path))
    except OSError as error:
        raise Error(
            f"cannot read the script {name}: {error.strerror}; check the name, or put -- before it"
        ) from None


def _copy_in(folder: str, name: str) -> IO[bytes]:
    """Make a temporary file, if possible beside the script: scripts ask scontrol for their own folder."""
    with contextlib.suppress(OSError):
        return tempfile.NamedTemporaryFile(prefix=f".{name[:100]}.", dir=folder)
    return tempfile.NamedTemporaryFile(prefix="hpcenergy.")


def submit(command: list[str], options: Options) -> supervise.Outcome:
    """Run sbatch on a copy of the script that records itself."""
    line = _parse(command[1:])
    script, name, folder = _read_script(line)
    text = batch_script.recording(script, line.command[0] if line.command else name, options)
    header = re.match(rb"(\s*#.*)*", script)
    has_name = (
        line.has_name or "SBATCH_JOB_NAME" in os.environ or (header and _NAMES_THE_JOB.search(header[0]))
    )
    with _copy_in(folder, name) as copy:
        copy.write(text)
        copy.flush()
        naming = [] if has_name else [f"--job-name={name}"]
        return supervise.run([command[0], *naming, *line.options, copy.name, *line.command[1:]])
