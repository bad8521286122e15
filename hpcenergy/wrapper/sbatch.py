"""Submitting a script through sbatch, so that it is recorded.

It gains a first line that names a shell, and one line for that shell below its directives. When the job
starts, that line takes both out of Slurm's copy again, so that $0 is the user's own script, in any language.
Then it becomes hpcenergy if that can start, and otherwise the script's interpreter.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, field
from typing import IO

from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.model.options import Options
from hpcenergy.wrapper import caller_state, supervise
from hpcenergy.wrapper.shim_command import library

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


def _command() -> str:
    beside = [
        os.path.dirname(os.path.abspath(sys.argv[0])),
        sysconfig.get_path("scripts"),
        *os.get_exec_path(),
    ]
    if found := shutil.which("hpcenergy", path=os.pathsep.join(beside)):
        return os.path.abspath(found)
    raise Error("sbatch needs the hpcenergy command, which is not on PATH", "install it with pip")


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


def with_our_lines(script: bytes, name: str, options: Options) -> bytes:
    """Return the script as it is to be submitted."""
    script = _as_written(script)
    first = script.partition(b"\n")[0]
    if not first.startswith(b"#!") or not first[2:].strip():
        raise Error(f"{name} does not start with #! and an interpreter", "make its first line #!/bin/bash")
    interpreter = os.fsdecode(first[2:].strip()).split(maxsplit=1)
    header = found[0] if (found := _DIRECTIVES.match(script)) else b""
    if not header or script[len(header) :].lstrip().startswith(b"#"):
        script = header = script + b"\n"
    label = options.label and secrets.mask_text(options.label)
    stored = options._replace(label=label, tags=secrets.mask_tags(options.tags))._asdict()
    libraries = os.environ.get("LD_LIBRARY_PATH", "").replace("\n", "")
    line = _OUR_LINE.format(
        number=header.count(b"\n") + 2,
        interpreter=shlex.join(interpreter),
        libraries=shlex.quote(libraries) if libraries else "",
        command=shlex.quote(_command()),
        job=JOB,
        options=shlex.quote(json.dumps({"name": name, **stored, "words": len(interpreter) + 1})),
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


def stored_settings(words: list[str]) -> tuple[list[str], Options]:
    """Return the script's name when it was submitted and its arguments, and the options that it was given."""
    if words[0] == JOB:
        fields = json.loads(words[2])
        arguments = words[3 + fields["words"] :]
    else:
        with open(words[1], "rb") as file:
            fields = json.loads(file.read().rpartition(_OPTIONS_LINE)[2].partition(b"\n")[0])
        arguments = words[2:]
    # hpcenergy may have been upgraded while the job was queued. An earlier release grouped some options.
    fields |= fields.get("factors", {})
    if isinstance(replay := fields.get("replay"), dict):
        fields["replay_exit"] = replay.get("ends_program", False)
        fields["replay_after"] = replay.get("after_seconds")
        fields["replay_skip"] = replay.get("skips")
    fields["replay"] = bool(replay)
    known = {name: fields[name] for name in Options._fields if name in fields}
    return [fields["name"], *arguments], Options(**known)


#: The options of sbatch 22.05 to 25.11 that never take the next word. All others do.
_ALONE = """consolidate-segments contiguous exclusive external get-user-env help hold ignore-pbs nice
    no-kill no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue
    resv-ports spread-job spread-segments stepmgr test-only usage use-min-nodes verbose version wait x11"""
_LETTERS_ALONE = "hHkOQsvVW"
_NAMES_THE_JOB = re.compile(rb"^#(SBATCH\s(.*\s)?(-J|--job)|PBS\s(.*\s)?-N|BSUB\s(.*\s)?-J)", re.MULTILINE)
_ASKS_FOR_ITS_PATH = re.compile(rb"scontrol.*Command|squeue.*(%o|[Cc]ommand)", re.DOTALL)
#: The modes that launch/interpose/sbatch.c gives the text.
_WAS_LOADED, _WAS_READ = 0o400, 0o500
_TRIAL_SECONDS = 30


@dataclass
class _Line:
    options: list[str] = field(default_factory=list)
    #: The script and its arguments.
    command: list[str] = field(default_factory=list)
    wrap: str | None = None
    has_name: bool = False
    is_external: bool = False
    #: The value of --chdir.
    folder: str = ""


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
                f"{value!r} would name the job's standard output, not the recording",
                "put -o before sbatch: hpcenergy -o FILE sbatch ...",
            )
        if name in ("h", "help", "usage", "version") or taken[0] in ("-h", "-V"):
            raise Error("this line submits no script", "use: hpcenergy sbatch OPTIONS FILE")
        line.has_name |= name == "J" or name.startswith("job")
        line.is_external |= name == "external"
        line.folder = value if name == "D" or name.startswith("chd") else line.folder
        if name == "wrap":
            line.wrap = value
        else:
            line.options += taken
    line.command = rest[1:] if rest[:1] == ["--"] else rest
    return line


def _read_script(line: _Line) -> tuple[bytes, str, str | None]:
    """Return the script, the job's name if nothing else gives one, and the script's file if it has one."""
    if line.wrap is not None:
        if line.command:
            raise Error(f"give either --wrap or the script {line.command[0]!r}, not both")
        text = f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{line.wrap}\n"
        return os.fsencode(text), "wrap", None
    if not line.command:
        script = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
        if not script:
            raise Error("this line names no script", "use: hpcenergy sbatch OPTIONS -- FILE")
        return script, "sbatch", None
    name = line.command[0]
    # sbatch looks in the job's own folder first.
    paths = [*([os.path.join(line.folder, name)] if line.folder else []), name]
    path = next(filter(os.path.exists, paths), None) or shutil.which(name, os.R_OK) or name
    try:
        with open(path, "rb") as file:
            return file.read(), os.path.basename(name), path
    except OSError as error:
        raise Error(
            f"cannot read the script {name}: {error.strerror}", "check the name, or put -- before it"
        ) from None


def _mode(text: IO[bytes]) -> int:
    return os.fstat(text.fileno()).st_mode & 0o777


def _interposing(sbatch: str, text: IO[bytes]) -> dict[bytes, bytes] | None:
    """Return an environment in which sbatch reads ``text`` for the script, if that works at this site."""
    environment = caller_state.environment()
    preloaded = [
        *filter(None, [environment.get(b"LD_PRELOAD")]),
        os.fsencode(library("libhpcenergy-sbatch.so")[0]),
    ]
    environment[b"LD_PRELOAD"] = b":".join(preloaded)
    environment[b"HPCENERGY_TEXT"] = b"/proc/%d/fd/%d" % (os.getpid(), text.fileno())
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            [sbatch, "--version"],
            env=environment | {b"HPCENERGY_SCRIPT": b""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    return environment if _mode(text) == _WAS_LOADED else None


def submit(command: list[str], options: Options) -> tuple[supervise.Outcome, str | None]:
    """Run sbatch so that it queues a script that records itself. If it did not, also return why."""
    line = _parse(command[1:])
    if line.is_external:
        return supervise.run(command), "with --external, Slurm runs no script"
    script, name, path = _read_script(line)
    with tempfile.TemporaryFile() as text:
        os.pwrite(text.fileno(), with_our_lines(script, line.command[0] if path else name, options), 0)
        hindered = "this site's sbatch cannot be given our script under the name of yours"
        if path and os.path.isfile(path):
            if environment := _interposing(command[0], text):
                outcome = supervise.run(
                    command,
                    environment=environment | {b"HPCENERGY_SCRIPT": os.fsencode(os.path.abspath(path))},
                )
                return outcome, None if _mode(text) == _WAS_READ else hindered
            if _ASKS_FOR_ITS_PATH.search(script):
                return supervise.run(command), hindered
        header = re.match(rb"(\s*#.*)*", script)
        has_name = (
            line.has_name or "SBATCH_JOB_NAME" in os.environ or (header and _NAMES_THE_JOB.search(header[0]))
        )
        os.dup2(text.fileno(), 0)
        naming = [] if has_name else [f"--job-name={name}"]
        arguments = ["/dev/stdin", *line.command[1:]] if line.command[1:] else []
        return supervise.run([command[0], *naming, *line.options, *arguments]), None
