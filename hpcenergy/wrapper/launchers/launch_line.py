"""Find the programs in a launcher's line, and put the shim in front of each."""

import os
import re
from collections.abc import Sequence

from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.wrapper.launchers import advice
from hpcenergy.wrapper.launchers.advice import NoProgramError
from hpcenergy.wrapper.launchers.program_search import ProgramSearch, is_runnable
from hpcenergy.wrapper.launchers.reader import read_segments
from hpcenergy.wrapper.launchers.recognise import grammar_of
from hpcenergy.wrapper.launchers.segments import Segment
from hpcenergy.wrapper.shim_words import shim_word

__all__ = ["LaunchLine", "NoProgramError", "launcher_kind", "named", "parse", "program_names"]


def launcher_kind(word: str) -> str | None:
    """Name the kind of a known launcher under any path or name, or return None.

    The kinds are "srun", "mpirun", "flux", "ibrun", "jsrun", "lrun" and "aprun". Only Slurm's own srun is
    "srun": one that starts a Flux job is "flux".
    """
    grammar = grammar_of(word)
    return grammar.kind if grammar else None


def parse(argv: list[str]) -> "LaunchLine":
    """Split a launch line, whose first word is the launcher. Raises Error rather than guess."""
    return LaunchLine(argv)


def named(shim: list[str], name: str) -> list[str]:
    """Add to the shim's words, which end in --, the name that the program has in the summary."""
    return [*shim[:-1], shim_word("name", name), shim[-1]]


def program_names(programs: list[list[str]]) -> list[str]:
    """Name each program by as few words as tell them apart.

    ``python ocean.py : python air.py`` needs two words.
    """
    lines = [secrets.mask_words([os.path.basename(program[0]), *program[1:]]) for program in programs]
    distinct = len({tuple(line) for line in lines})
    length = next(
        n for n in range(1, max(map(len, lines)) + 1) if len({tuple(line[:n]) for line in lines}) == distinct
    )
    return [" ".join(line[:length])[:80] for line in lines]


class LaunchLine:
    """A parsed launch line.

    programs: the program and arguments of each segment that has one.
    search_path: folders besides PATH in which the launcher would look for a bare program name,
        relative to the rank's working directory.
    search_first: whether those come before PATH.
    is_multi_prog: whether the one "program" is srun's file of programs.
    bcast: where srun was told to ship the program, "" for its default, or None. The option is dropped.
    sets_ranks: whether the launcher's options give the number of ranks.
    """

    def __init__(self, argv: list[str]) -> None:
        grammar = grammar_of(argv[0]) if argv else None
        if grammar is None:
            raise Error(f"not a known launcher; use: {advice.exec_form('LAUNCHER')}")
        self.launcher = argv[0]
        self.kind = grammar.kind
        self._argv = argv
        self._grammar = grammar
        self._srun = grammar.kind == "srun"
        self._head = grammar.head(argv)
        self._segments = read_segments(grammar, argv[len(self._head) :])
        self._search = ProgramSearch(grammar, self._segments)
        self.programs = [segment.command for segment in self._segments if segment.command]
        self.search_path, self.search_first = self._search.folders()
        self.sets_ranks = self._segments.has(*grammar.rank_options)
        self.is_multi_prog = self._srun and self._segments.has("multi-prog")
        self.compresses = self._segments.has("compress")
        self.bcast = self._bcast() if self._srun else None
        if len(self._segments) > 1 and self.is_multi_prog:
            raise advice.programs_in_file(grammar, "--multi-prog with ':' segments")
        if len(self._segments) > 1 and self.bcast is not None:
            raise Error(
                "cannot wrap --bcast with ':' segments; ship the programs with sbcast, "
                "and drop --bcast and SLURM_BCAST"
            )

    def _bcast(self) -> str | None:
        """Find where srun was told to ship the program: "" for its default, or None if it was not."""
        given = os.environ.get("SLURM_BCAST")
        if self._segments.has("bcast"):
            given = ["", *self._segments.values("bcast")][-1]
        if given is not None and ("SLURM_JOB_ID" not in os.environ or self.is_multi_prog):
            raise Error(
                "--bcast works with one program inside an allocation; run this line in sbatch or salloc"
            )
        return given

    def with_ranks(self, count: int, *options: str) -> list[str]:
        """Make the line as it was given, with this number of ranks and any further options added."""
        return [*self._head, *self._grammar.rank_words(count), *options, *self._argv[len(self._head) :]]

    def with_program(self, words: list[str]) -> list[str]:
        """Make the line to execute, with these words in place of its one program. Its arguments stay."""
        (segment,) = self._segments
        return [*self._head, *self._options(segment), *words, *segment.command[1:]]

    def wrapped(self, shim: list[str], names: Sequence[str] = ()) -> list[str]:
        """Make the line to execute, with the ``shim`` words and a name right before each program."""
        line, unnamed = [*self._head], list(names)
        if size := self._untold_size():
            shim = [*shim[:-1], shim_word("launcher", f"{self.kind},{size}"), shim[-1]]
        for index, segment in enumerate(self._segments):
            if index:
                line.append(":")
            line += self._options(segment)
            if segment.command:
                own = named(shim, unnamed.pop(0)) if unnamed else shim
                line += [
                    *self.job_name_repair(shim),
                    *own,
                    self._search.pinned(segment),
                    *segment.command[1:],
                ]
        return line

    def check_programs(self) -> None:
        """Raise Error if a program surely does not exist or is not executable."""
        for segment in self._segments:
            if segment.command and not self.is_multi_prog:
                self._search.check(segment)

    def _options(self, segment: Segment) -> list[str]:
        """Make the launcher's words for one segment: the user's, after those that the shim makes needed."""
        ours = [f"--job-name={name}"] if (name := self._job_name(segment)) else []
        # A copy of the shim would not find the files that lie beside it.
        no_shipping = self._grammar.no_shipping
        if no_shipping and segment is self._segments[0] and no_shipping not in segment.words:
            ours.append(no_shipping)
        dashes = ["--"] if segment.dashes and self._grammar.keeps_dashes else []
        return [*ours, *segment.words, *dashes]

    def _untold_size(self) -> int | None:
        """Count the ranks that the line asks of Cray's launchers, which may not tell them their number."""
        # With a soft count, PALS may start fewer.
        if not self._grammar.no_shipping or self._segments.has("soft") or os.environ.get("PALS_SOFT"):
            return None
        counts = [["", *segment.values(*self._grammar.rank_options)][-1] for segment in self._segments]
        return sum(map(int, counts)) if all(map(str.isdecimal, counts)) else None

    def _job_name(self, segment: Segment) -> str | None:
        """Return the name that the launcher would take from the program, and now from the shim."""
        if self.kind not in ("srun", "flux") or segment.values("job-name"):
            return None
        if self.kind == "flux":
            # LLNL's srun hands the name to a shell unquoted.
            return re.sub(r"[^\w.+-]", "_", os.path.basename(segment.command[0]))
        if self._in_allocation():
            # A component without a program runs the last one's.
            return os.path.basename((segment.command or self.programs[-1])[0])
        # Here the option names the job too: the user's name must stay, and the first component's counts.
        if "SLURM_JOB_NAME" in os.environ or segment is not self._segments[0]:
            return None
        return os.path.basename(self.programs[0][0])

    def job_name_repair(self, shim: list[str]) -> list[str]:
        """Make the words that restore the ranks' SLURM_JOB_NAME, which our --job-name replaces."""
        name = os.environ.get("SLURM_JOB_NAME")
        if name is None or not self._srun or not self._in_allocation() or self._segments.has("job-name"):
            return []
        # env would take a path with "=" in it for one more variable.
        if "=" in shim[0] or not is_runnable("/usr/bin/env"):
            return []
        return ["/usr/bin/env", f"SLURM_JOB_NAME={name}"]

    def _in_allocation(self) -> bool:
        return "SLURM_JOB_ID" in os.environ or self._segments.has("jobid")
