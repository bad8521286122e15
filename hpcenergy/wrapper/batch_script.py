"""A batch script that records itself.

It gains a first line that names a shell, and one line for that shell below its directives. When the job
starts, that line takes both out of Slurm's copy again, so that $0 is the user's own script, in any language.
Then it becomes hpcenergy if that can start, and otherwise the script's interpreter.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from typing import NamedTuple

from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.wrapper.options import Options, ReplayOptions

#: The first word that a script gives hpcenergy. launch/command.c and cli/start.py know it too.
JOB = "batch-job"
#: A script that is queued may instead have hpcenergy in its #! line, with this before its own interpreter,
#: and the options in its last line. The kernel gives us the rest of that #! line as one word.
MARK = "batch-script "
_OPTIONS_LINE = b"\n# hpcenergy's options: "

_DIRECTIVES = re.compile(rb"([ \t]*(#.*)?\n)*")
#: Where Slurm's copy cannot be written, as in some containers, the script runs from a file that has no name.
_OUR_LINE = (
    "hpcenergy_last=$_; "
    'hpcenergy_text=$(command -p sed "1d;{number}d" "$0" && echo .) && hpcenergy_file=$0 || exit; '
    '{{ printf %s "${{hpcenergy_text%.}}" >"$0"; }} 2>/dev/null || '
    "{{ hpcenergy_file=$(command -p mktemp) && "
    'printf %s "${{hpcenergy_text%.}}" >"$hpcenergy_file" && exec 9<"$hpcenergy_file" && '
    'command -p rm "$hpcenergy_file" && hpcenergy_file=/proc/$$/fd/9; }}; '
    'set -- {interpreter} "$hpcenergy_file" "$@"; unset hpcenergy_text; '
    'for hpcenergy_libraries in "" {libraries}; '
    'do {command} {job} "$hpcenergy_libraries" >/dev/null 2>&1 && '
    '_=$hpcenergy_last exec {command} {job} "$hpcenergy_libraries" {options} "$@"; done; '
    'printf "hpcenergy: this job is not recorded, since %s is gone or cannot start\\n" {command} >&2; '
    'exec "$@"'
)


class Started(NamedTuple):
    """A script that Slurm has started."""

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


def _as_written(script: bytes) -> bytes:
    """Take our lines out of a script that a job has got from Slurm, to submit it again."""
    script = re.sub(rb"\A#!\S+ " + MARK.encode(), b"#!", script)
    head, found, rest = script.partition(b"\nhpcenergy_last=$_; ")
    return head.partition(b"\n")[2] + b"\n" + rest.partition(b"\n")[2] if found else script


def _shell(interpreter: str) -> str:
    """Choose a shell that passes the environment on. dash drops exported functions, such as ``module``."""
    if interpreter == "/bin/sh" or not os.path.exists("/bin/bash"):
        return "/bin/sh"
    # With -p, bash does not run $BASH_ENV. But it would also replace these two.
    return "/bin/bash" if {"SHELLOPTS", "BASHOPTS"} & os.environ.keys() else "/bin/bash -p"


def recording(script: bytes, name: str, options: Options) -> bytes:
    """Return the script as it is to be submitted."""
    script = _as_written(script)
    first = script.partition(b"\n")[0]
    if not first.startswith(b"#!") or not first[2:].strip():
        raise Error(f"{name} does not start with #! and an interpreter; make its first line #!/bin/bash")
    interpreter = os.fsdecode(first[2:].strip()).split(maxsplit=1)
    header = found[0] if (found := _DIRECTIVES.match(script)) else b""
    if not header or script[len(header) :].lstrip().startswith(b"#"):
        script = header = script + b"\n"
    label = options.label and secrets.mask_text(options.label)
    stored = {
        "name": name,
        **dataclasses.asdict(options),
        "label": label,
        "tags": secrets.mask_tags(options.tags),
    }
    libraries = os.environ.get("LD_LIBRARY_PATH", "").replace("\n", "")
    line = _OUR_LINE.format(
        number=header.count(b"\n") + 2,
        interpreter=shlex.join(interpreter),
        libraries=shlex.quote(libraries) if libraries else "",
        command=shlex.quote(_command()),
        job=JOB,
        options=shlex.quote(json.dumps({**stored, "words": len(interpreter) + 1})),
    )
    return (
        os.fsencode(f"#!{_shell(interpreter[0])}\n")
        + header
        + os.fsencode(line)
        + b"\n"
        + script[len(header) :]
    )


def bare_command(words: list[str]) -> list[str]:
    """Return what would have run without us."""
    return words[3:] if words[0] == JOB else [*words[0].removeprefix(MARK).split(maxsplit=1), *words[1:]]


def started(words: list[str]) -> Started:
    """Read what was stored when the script was submitted."""
    if words[0] == JOB:
        fields = json.loads(words[2])
        arguments = words[3 + fields["words"] :]
    else:
        with open(words[1], "rb") as file:
            fields = json.loads(file.read().rpartition(_OPTIONS_LINE)[2].partition(b"\n")[0])
        arguments = words[2:]
    name, replay = fields.pop("name"), fields.pop("replay")
    # hpcenergy may have been upgraded while the job was queued.
    known = {field.name: fields[field.name] for field in dataclasses.fields(Options) if field.name in fields}
    return Started([name, *arguments], Options(**known, replay=replay and ReplayOptions(**replay)))
