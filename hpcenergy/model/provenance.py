"""What a job ran, and which parts of that tell one run from another."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypedDict

FileRole = Literal["program", "library", "script", "input", "stdin"]


class _KnownAtTheEnd(TypedDict, total=False):
    #: Whether the file changed while the job ran. A library does not say, nor a job whose end was not seen.
    written: bool


class FileIdentity(_KnownAtTheEnd):
    """One file, as it was when the job started."""

    #: What it was to the job.
    role: FileRole
    #: As the launch line names it, or where it was found.
    path: str
    #: "build-id:HEX", "sha256:HEX", or "stat:BYTES:NS" with its size and its time of change.
    id: str


class Provenance(TypedDict):
    """What a job ran, and for whom, as seen on the machine that started it."""

    #: The programs, their libraries and scripts, and the files that they were given.
    files: list[FileIdentity]
    #: The commit of the working folder, if that is in a git repository.
    git_commit: str | None
    #: The login name.
    user: str
    #: The scheduler's account.
    account: str | None
    #: The scheduler's name for the job.
    job_name: str | None
    #: The environment modules that were loaded.
    modules: list[str]
    #: The variables that steer threads and devices, and those that the launch line sets.
    variables: dict[str, str]
    #: Whether hpcenergy was started inside a job that it was already recording.
    is_nested: bool


ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
SHELL = re.compile(r"(ba|da|z|k|t?c)?sh")
_INTERPRETER = re.compile(r"(python|pypy|perl|ruby|julia|node|lua)[\d.]*|Rscript|torchrun")
#: These run the command that follows their own options.
_WRAPPERS = {
    *("env", "exec", "time", "timeout", "nice", "nohup", "stdbuf"),
    *("numactl", "taskset", "hwloc-bind"),
}
_NO_COMMAND = re.compile(r"-.*|\w+=.*|(0x[\da-fA-F]+|[\d.,:-]+[smhd]?)|\w+:\d.*|all", re.DOTALL)
_BUILT_IN = {"cd", "export", "ulimit", "set", "source", ".", "module", "echo", "mkdir"}
_TAKES_A_WORD = {"-W", "-X", "-euo", "-eo", "-o"}


def shell_commands(text: str) -> list[list[str]]:
    """Split a shell's text into its commands, as far as that can be done without running it."""
    commands: list[list[str]] = []
    for line in text.replace("\\\n", " ").splitlines():
        reader = shlex.shlex(line, posix=True, punctuation_chars=True)
        reader.whitespace_split = True
        commands.append([])
        try:
            for word in reader:
                if word.strip(";&|()") and word not in ("do", "then", "else"):
                    commands[-1].append(word)
                else:
                    commands.append([])
        except ValueError:  # A quote goes on in the next line.
            commands.pop()
    return [words for words in commands if words]


def main_program(words: Sequence[str]) -> list[str]:
    """Return the program that does a command's work, and its arguments.

    ``numactl -N 0 python -u train.py 5`` gives ``train.py 5``.
    """
    words = list(words)
    name, rest = os.path.basename(words[0]) if words else "", words[1:]
    if name in _WRAPPERS or (words and ASSIGNMENT.fullmatch(words[0])):
        start = next((n for n, word in enumerate(rest) if not _NO_COMMAND.fullmatch(word)), None)
        return words if start is None else main_program(rest[start:])
    if SHELL.fullmatch(name) or _INTERPRETER.fullmatch(name):
        for place, (before, word) in enumerate(zip(words, rest, strict=False)):
            if re.fullmatch(r"-[a-z]{0,3}c", before) or (before == "-e" and not SHELL.fullmatch(name)):
                inner = shell_commands(word) if SHELL.fullmatch(name) and not rest[place + 1 :] else []
                inner = [
                    one for one in inner if one[0] not in _BUILT_IN and not ASSIGNMENT.fullmatch(one[-1])
                ] or inner
                return main_program(inner[0]) if len(inner) == 1 else words
            if not word.startswith("-") and before not in _TAKES_A_WORD and not word.isdecimal():
                return rest[place:]
    return words


#: A scheduler gives each repeat other devices.
_WHICH_DEVICES = re.compile(r".*VISIBLE_DEVICES|ZE_AFFINITY_MASK")
STDIN, VARIABLES = ("stdin", ""), ("variables", "")
_DATA = "input", "stdin"
#: A kind of thing in which runs may differ, and which one of that kind.
Trait = tuple[str, str]


def _trait(file: FileIdentity) -> Trait:
    if file["role"] == "stdin":
        return STDIN
    return file["role"], file["path"] if file["role"] == "input" else os.path.basename(file["path"])


def outputs(configurations: Iterable[Iterable[Provenance | None]]) -> set[Trait]:
    """Find the files that a program writes: those that changed in every run of some configuration.

    One that changed in only some of those runs was edited meanwhile. So was a program that changed only once.
    """
    found: set[Trait] = set()
    writes: Counter[Trait] = Counter()
    for runs in configurations:
        files = [file for run in runs if run for file in run["files"]]
        untouched = {_trait(file) for file in files if not file.get("written")}
        found |= set(map(_trait, files)) - untouched
        writes.update(_trait(file) for file in files if file.get("written"))
    return {trait for trait in found if trait[0] in _DATA or writes[trait] > 1}


def traits(run: Provenance | None, but: set[Trait]) -> dict[Trait, str]:
    """Return what must be the same in a repeat of this run. What is missing is not known."""
    if not run:
        return {}
    steering = (
        f"{name}={value}" for name, value in run["variables"].items() if not _WHICH_DEVICES.match(name)
    )
    found = {VARIABLES: shlex.join(sorted(steering)), STDIN: ""}
    for file in run["files"]:
        if file["role"] not in _DATA or file.get("written") is False:
            found[_trait(file)] = file["id"]
        else:
            found.pop(_trait(file), None)
    return {trait: value for trait, value in found.items() if trait not in but}


def changed(before: dict[Trait, str], after: dict[Trait, str]) -> list[Trait]:
    return [trait for trait, value in after.items() if before.get(trait, value) != value]


def name_of_trait(trait: Trait, run: Provenance | None) -> str:
    """Name a trait for people, as in "the program solver"."""
    if trait == VARIABLES:
        return "a variable for threads or devices"
    if trait != STDIN:
        return f"the {trait[0]} {trait[1]}"
    paths = [file["path"] for file in run["files"] if file["role"] == "stdin"] if run else []
    return f"the input {paths[0]}" if any(paths) else "the standard input"
