"""How srun and mpirun read their options, and what every launcher's grammar must say."""

from __future__ import annotations

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers import option_tables as tables

_EXEC = "hpcenergy --spool DIR exec --"
_MERGE = "then: hpcenergy merge DIR"


class NoProgramError(Error):
    """A launcher's line that starts nothing, such as one that asks for its version."""


def exec_form(launcher: str) -> str:
    """Write the line with which a launcher starts hpcenergy once per rank."""
    return f"{launcher} ... {_EXEC} PROGRAM, {_MERGE}"


def no_program(launcher: str) -> Error:
    """Refuse a line that starts nothing."""
    return NoProgramError("this line starts no program", f"use: hpcenergy {launcher} OPTIONS PROGRAM ARGS")


def in_container(launcher: str, cause: str) -> Error:
    """Refuse a line whose ranks start in a container, which would have to hold the shim and our Python."""
    return Error(
        f"{cause} starts the ranks in a container, where this hpcenergy is not installed",
        "install it in "
        f"the image, choose a shared DIR that the container mounts, and use: {exec_form(launcher)}",
    )


def programs_in_file(grammar: Grammar, option: str) -> Error:
    """Refuse a line whose programs are listed in a file."""
    # Otherwise it would ship the hpcenergy command without the files that this needs.
    added = f" and with {grammar.no_shipping}" if grammar.no_shipping else ""
    return Error(
        f"cannot wrap {grammar.name} {option}",
        f"in its file, put '{_EXEC}' before each program, "
        f"run {grammar.name} without hpcenergy in front{added}, {_MERGE}",
    )


def ambiguous(option: str, word: str, *, attach: bool) -> Error:
    """Refuse a line in which an unknown option hides where the program begins."""
    return Error(
        f"cannot tell whether {word!r} is the program or a value of the unknown option {option}",
        "put -- before the program" + (f", and attach any value: {option}=VALUE" if attach else ""),
    )


class Segment:
    """One program, with the launcher's options for it."""

    def __init__(self) -> None:
        self.words: list[str] = []  # those before the program, as the launcher will get them
        self.options: list[Option] = []
        self.command: list[str] = []
        self.dashes = False
        # (unknown option, a word after it that is either its value or the program)
        self.doubts: list[tuple[str, str]] = []
        # Where the ranks may start. Launchers differ on whether an earlier segment's folder carries over.
        self.folders: list[str] = []
        self.path: list[str] = []  # from mpirun's -path

    def values(self, *names: str) -> list[str]:
        """List the first value of each of these options."""
        return [option.values[0] for option in self.options if option.name in names and option.values]


class Segments(list[Segment]):
    """All the segments of a line."""

    def has(self, *names: str) -> bool:
        """Tell whether any segment has one of these options."""
        return any(option.name in names for segment in self for option in segment.options)

    def values(self, *names: str) -> list[str]:
        """List the first value of each of these options, in all segments."""
        return [value for segment in self for value in segment.values(*names)]


class Option(NamedTuple):
    """One option of a launcher, with its values."""

    name: str  # without dashes; letters and abbreviations are spelled out
    values: Sequence[str] = ()
    width: int = 1  # words taken from the line, its own included


class Grammar(ABC):
    """How one launcher reads its line, and what it does with the program."""

    #: What the shim and the job's metadata call it.
    kind: str
    #: The most words that an unknown option may take.
    most_values = 1
    #: Whether ":" starts another program.
    has_segments = False
    #: Whether it is given the user's "--". Hydra rejects one, and few need one in front of the shim.
    keeps_dashes = False
    #: Whether it starts ranks on other machines than the one that it runs on.
    is_remote = False
    #: The options that set the number of ranks.
    rank_options: tuple[str, ...]
    #: The options that make it print something and start nothing.
    only_prints: tuple[str, ...] = ("h", "help", "usage", "V", "version", "info")

    def __init__(self, launcher: str) -> None:
        self.launcher = launcher
        self.name = os.path.basename(launcher)

    @abstractmethod
    def option(self, words: Sequence[str]) -> Option | None:
        """Read the option that ``words`` starts with. Return None if it is unknown."""

    def head(self, argv: list[str]) -> list[str]:
        """Find the words that come before the launcher's options."""
        return argv[:1]

    def rank_words(self, count: int) -> list[str]:
        """Make the option that asks for so many ranks."""
        return ["-n", str(count)]

    @property
    def family(self) -> str:
        """Which MPI this launcher belongs to, or ""."""
        return ""

    @property
    def searches_cwd(self) -> bool:
        """Whether it also looks for a bare program name in the ranks' folder."""
        return True

    @property
    def searches_here(self) -> bool:
        """Whether it looks a bare program name up on our PATH, whatever the ranks' PATH is."""
        return bool(self.no_shipping)

    @property
    def no_shipping(self) -> str:
        """For a launcher that copies the program to the nodes, the option that stops it. Otherwise ""."""
        return ""


class Getopt(Grammar):
    """Reads options as GNU getopt_long does, stopping at the first word that is no option."""

    table: dict[str, int]
    letters: dict[str, str]
    #: Long options that are also written with one dash.
    one_dash: tuple[str, ...] = ()

    def option(self, words: Sequence[str]) -> Option | None:
        """Read the option that ``words`` starts with. Return None if it is unknown."""
        if words[0].startswith("--") or words[0][1:] in self.one_dash:
            given, equals, value = words[0].removeprefix("-").removeprefix("-").partition("=")
            name = self._long_name(given)
            if name is None:
                return None
            return Option(name, [value]) if equals else _with_values(name, self.table[name], words)
        for end, letter in enumerate(words[0][1:], start=2):
            name = self.letters.get(letter)
            if name is None:
                return None
            arity, rest = self.table[name], words[0][end:]
            if not rest:
                return _with_values(name, arity, words)
            if arity != 0:
                return Option(name, [rest])
        return None

    def _long_name(self, given: str) -> str | None:
        return _spell_out(given, self.table)


class Srun(Getopt):
    """Slurm's srun."""

    kind = "srun"
    has_segments = keeps_dashes = True
    rank_options = ("ntasks",)
    table = tables.SRUN | tables.SRUN_PLUGINS
    letters = tables.SRUN_SHORT

    def _long_name(self, given: str) -> str | None:
        # Few sites have the plugins, so their names must not spoil an abbreviation of Slurm's own.
        return _spell_out(given, tables.SRUN) or _spell_out(given, self.table)


class Mpirun(Grammar):
    """Reads the options of Open MPI, Hydra, Intel MPI and Cray PALS, which all install mpirun and mpiexec."""

    kind = "mpirun"
    most_values = 2
    has_segments = True
    rank_options = ("n", "np")

    def __init__(self, launcher: str) -> None:
        super().__init__(launcher)
        self._path = shutil.which(launcher)
        self._real_name = os.path.basename(os.path.realpath(self._path) if self._path else launcher)

    def option(self, words: Sequence[str]) -> Option | None:
        """Read the option that ``words`` starts with. Return None if it is unknown."""
        name, equals, value = words[0].lstrip("-").partition("=")
        if re.fullmatch(r"[nd]\d+", name) and (name[0] == "n" or self.family == "pals"):
            return Option(name[0], [name[1:]])
        table = tables.MPIRUN
        if name not in table:
            table = table | tables.MPIRUN_BY_FAMILY.get(self.family, {})
        if name not in table:
            name = self._other_spelling(name, table)
        if name not in table:
            return None
        if name == "s" and self.family != "hydra":
            name = "preload-binary"
        if not equals:
            return _with_values(name, table[name], words)
        # An attached value stands for the first of the option's words.
        option = _with_values(name, table[name], [name, value, *words[1:]])
        return option._replace(width=max(1, option.width - 1))

    def _other_spelling(self, name: str, table: dict[str, int]) -> str:
        if self.family == "hydra":
            return name.lower()
        if self.family == "openmpi4" and re.fullmatch("[dqv]+", name):
            return name[0]
        if self.family in ("openmpi5", "prrte") and len(name) > 1:
            return _spell_out(name, table) or name
        return name

    @property
    def searches_cwd(self) -> bool:
        """Whether it also looks for a bare program name in the ranks' folder."""
        return self.evident_family != "hydra"

    @property
    def no_shipping(self) -> str:
        """PALS's option that stops it from copying the program to the nodes, or "" for the others."""
        # PALS is PBS's launcher, so only there is it worth running a site's script to see what it hides.
        family = self.family if "PBS_NODEFILE" in os.environ else self.evident_family
        return "--no-transfer" if family == "pals" else ""

    @cached_property
    def family(self) -> str:
        """Which MPI this is: a key of MPIRUN_BY_FAMILY, or "".

        Finding out may run the launcher, so ask only when it matters.
        """
        return self.evident_family or self._family_from_version()

    @cached_property
    def evident_family(self) -> str:
        """The family as far as file names show it, or ""."""
        for mark, family in _NAME_MARKS.items():
            if mark in self._real_name:
                return family
        if self._path is None:
            return ""
        folder = os.path.dirname(os.path.realpath(self._path))
        if re.search(r"/(cray-)?pals/", folder):
            return "pals"
        found = [family for file, family in _SIBLINGS.items() if os.path.exists(os.path.join(folder, file))]
        return found[0] if len(found) == 1 else ""

    def _family_from_version(self) -> str:
        import subprocess  # rarely needed, and slow to import

        if self._path is None:
            return ""
        try:
            done = subprocess.run(
                [self._path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10
            )
        except (OSError, subprocess.TimeoutExpired):
            return ""
        text = done.stdout + done.stderr
        if match := re.search(rb"\((?:Open MPI|OpenRTE)\) (\d+)", text):
            return "openmpi5" if int(match[1]) >= 5 else "openmpi4"
        if re.search(rb"^(mpiexec|mpirun) version \d", text, re.MULTILINE):
            return "pals"
        return "hydra" if b"HYDRA" in text or b"Intel(R) MPI" in text else ""


_NAME_MARKS = {"orterun": "openmpi4", "prterun": "prrte", "hydra": "hydra", "mpich": "hydra"}
_SIBLINGS = {"orterun": "openmpi4", "prterun": "openmpi5", "hydra_pmi_proxy": "hydra"}


def _spell_out(given: str, table: dict[str, int]) -> str | None:
    """Find the one option that an abbreviation stands for."""
    if given in table:
        return given
    matches = [name for name in table if name.startswith(given)]
    # A launcher that accepts a prefix of several names has options that the table lacks, or the reverse.
    return matches[0] if len(matches) == 1 else None


def _with_values(name: str, arity: int, words: Sequence[str]) -> Option:
    """Make an option from the first word and as many of the next as it takes."""
    following = words[1] if len(words) > 1 else ""
    if arity == tables.ATTACHED:
        arity = 0
    elif arity == tables.VARIABLE:
        arity = 1 if "=" in following else 2
    elif arity == tables.LIBRARY:
        arity = 1 if re.search(r"\.so(\.\d+)*$", following) else 0
    return Option(name, words[1 : 1 + arity], 1 + arity)
