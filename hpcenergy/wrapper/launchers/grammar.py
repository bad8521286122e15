"""Read one option of a launcher the way that launcher would."""

import os
import re
import shutil
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from hpcenergy.wrapper.launchers import option_tables as tables


class Option(NamedTuple):
    """One option of a launcher, with its values."""

    name: str  # without dashes; srun's letters and abbreviations are spelled out
    values: Sequence[str] = ()
    width: int = 1  # words taken from the line, its own included


class Srun:
    """Reads srun's options as GNU getopt_long does, stopping at the first word that is no option."""

    most_values = 1
    family = "slurm"

    def option(self, words: Sequence[str]) -> Option | None:
        """Read the option that ``words`` starts with. Return None if it is unknown."""
        if words[0].startswith("--"):
            given, equals, value = words[0][2:].partition("=")
            name = _spell_out(given, tables.SRUN)
            if name is None:
                return None
            return Option(name, [value]) if equals else _with_values(name, tables.SRUN[name], words)
        for end, letter in enumerate(words[0][1:], start=2):
            name = tables.SRUN_SHORT.get(letter)
            if name is None:
                return None
            arity, rest = tables.SRUN[name], words[0][end:]
            if not rest:
                return _with_values(name, arity, words)
            if arity != 0:
                return Option(name, [rest])
        return None


class Mpirun:
    """Reads the options of Open MPI, Hydra and Intel MPI, which all install mpirun and mpiexec."""

    most_values = 2

    def __init__(self, launcher: str) -> None:
        self._path = shutil.which(launcher)
        self._name = os.path.basename(os.path.realpath(self._path) if self._path else launcher)

    def option(self, words: Sequence[str]) -> Option | None:
        """Read the option that ``words`` starts with. Return None if it is unknown."""
        name, equals, value = words[0].lstrip("-").partition("=")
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
            if mark in self._name:
                return family
        if self._path is None:
            return ""
        folder = os.path.dirname(os.path.realpath(self._path))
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
