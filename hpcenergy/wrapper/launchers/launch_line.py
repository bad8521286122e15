"""Find the programs in a launcher's line, and put the shim in front of each."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.wrapper.launchers.grammar import (
    Grammar,
    Option,
    Segment,
    Segments,
    ambiguous,
    exec_form,
    in_container,
    no_program,
    programs_in_file,
)
from hpcenergy.wrapper.launchers.program_search import ProgramSearch, is_runnable
from hpcenergy.wrapper.launchers.site_grammars import grammar_of
from hpcenergy.wrapper.shim_words import shim_word

_RECORDING_OPTIONS = {"work", "work-unit", "kernels", "fence", "spool", "no-merge"}
_CHDIR = ("chdir", "wdir", "wd", "gwdir", "cwd")
_LISTS_PROGRAMS = {"app", "configfile", "appfile"}
_SHIPS_PROGRAM = {"send-libs", "preload-binary"}
_CONTAINS = {"container", "container-image", "container-name", "environment", "edf"}
# How salloc and sbatch hand those on to each srun of their job.
_CONTAINER_VARIABLES = (
    "SLURM_CONTAINER",
    *(
        f"SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_{name}"
        for name in ("environment", "container_image", "container_name")
    ),
)


def read_segments(grammar: Grammar, words: list[str]) -> Segments:
    """Read the words that follow the launcher's name. Raises Error rather than guess."""
    return _Reader(grammar).read(words)


class _Reader:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._segments = Segments()
        self._search = ProgramSearch(grammar, self._segments)

    def read(self, words: list[str]) -> Segments:
        rest: list[str] | None = words
        while rest is not None:
            rest = self._read_segment(rest)
        for segment in self._segments:
            self._resolve_doubts(segment)
        if not any(segment.command for segment in self._segments):
            # jsrun's file of resources may name the programs too.
            if self._segments.has("erf_input"):
                raise programs_in_file(self._grammar, "--erf_input")
            raise no_program(self._grammar.name)
        # A batch script already runs in its job's container, and then so does this hpcenergy.
        if self._grammar.kind == "srun" and "SLURMD_NODENAME" not in os.environ:
            for name in filter(os.environ.get, _CONTAINER_VARIABLES):
                raise in_container(self._grammar.name, f"the variable {name}")
        return self._segments

    def _read_segment(self, words: list[str]) -> list[str] | None:
        """Add the segment that `words` starts with. Returns the words after its colon, if it has one."""
        segment = Segment()
        self._set_folders(segment)
        colon = ":" if self._grammar.has_segments else None
        at = 0
        unknown, open_values = "", 0
        while at < len(words) and words[at] != colon:
            word, width = words[at], 1
            if word == "--":
                segment.dashes = True
                at += 1
                break
            option = None
            if word.startswith("-") and word != "-":
                option = self._grammar.option(words[at:])
                self._refuse_mistakes(words[at:], option, segment)
                if option is None:
                    unknown, open_values = word, 0 if "=" in word else self._grammar.most_values
                else:
                    self._refuse_unsupported(word.partition("=")[0], option)
                    segment.options.append(option)
                    self._set_folders(segment)
                    width, open_values = option.width, 0
            elif open_values:
                segment.doubts.append((unknown, word))
                open_values -= 1
            else:
                break
            # Open MPI 5 would put the -path folder in front of the shim's absolute path. The other two
            # would ship the shim.
            if option is None or option.name not in ("path", "bcast", "transfer"):
                segment.words += words[at : at + width]
            at += width
        end = words.index(colon, at) if colon and colon in words[at:] else None
        segment.command = words[at:end]
        self._segments.append(segment)
        return None if end is None else words[end + 1 :]

    def _set_folders(self, segment: Segment) -> None:
        previous = self._segments[-1] if self._segments else None
        default = os.environ.get("SLURM_REMOTE_CWD") or os.environ.get("SLURM_WORKING_DIR")
        default = default if self._grammar.kind == "srun" and default else "."
        earlier = previous.folders if previous else []
        segment.folders = segment.values(*_CHDIR)[-1:] or list(dict.fromkeys([default, *earlier]))
        segment.path = [folder for value in segment.values("path") for folder in value.split(":") if folder]
        if not segment.path and previous and previous.path and self._grammar.family in ("openmpi4", "hydra"):
            segment.path = previous.path

    def _refuse_mistakes(self, words: list[str], option: Option | None, segment: Segment) -> None:
        # After a word that may be the program, these may be the program's own options.
        for unknown, word in segment.doubts:
            if self._search.could_be_program(word, segment):
                raise ambiguous(unknown, word, attach="--" in words)
        name = self._grammar.name
        given, equals, attached = words[0].partition("=")
        if option is None and given.startswith("--") and given[2:] in _RECORDING_OPTIONS:
            raise Error(f"{given} is an option of hpcenergy", f"put it before {name}")
        if given in ("-o", "--output") or (option and option.name == "output"):
            values = option.values if option else [attached] if equals else words[1:2]
            if values and values[0].lower().endswith((".h5", ".hdf5")):
                raise Error(
                    f"{values[0]!r} would go to {name}, and would not name the recording",
                    f"put -o before {name}: hpcenergy -o FILE {name} ...",
                )

    def _refuse_unsupported(self, given: str, option: Option) -> None:
        name = self._grammar.name
        if option.name in self._grammar.only_prints:
            raise no_program(name)
        if option.name in _LISTS_PROGRAMS:
            raise programs_in_file(self._grammar, given)
        if option.name in _CONTAINS:
            raise in_container(name, f"{name} {given}")
        if option.name in _SHIPS_PROGRAM:
            raise Error(
                f"{name} {given} would ship hpcenergy in place of the program",
                f"drop {given}, and keep the program on a shared file system",
            )
        if option.name == "immediate" and self._grammar.kind in ("jsrun", "lrun"):
            raise Error(f"{name} {given} does not wait for the job", f"drop it, or use: {exec_form(name)}")

    def _resolve_doubts(self, segment: Segment) -> None:
        """Accept the words after unknown options as their values, or raise Error.

        ``--new VALUE -- PROGRAM`` and ``--new PROGRAM -- ARGUMENT`` have the same shape, so the ``--``
        decides it only where no such word could be the program.
        """
        for option, word in segment.doubts:
            if not segment.dashes or not segment.command:
                raise ambiguous(option, word, attach=False)
            no_rival = self._search.status(segment.command[0], segment) not in ("runnable", "unsure")
            if self._search.could_be_program(word, segment) or ("/" in word and no_rival):
                raise ambiguous(option, word, attach=True)


def launcher_kind(word: str) -> str | None:
    """Name the kind of a known launcher under any path or name, or return None.

    The kinds are "srun", "mpirun", "flux", "ibrun", "jsrun", "lrun" and "aprun". Only Slurm's own srun is
    "srun": one that starts a Flux job is "flux".
    """
    grammar = grammar_of(word)
    return grammar.kind if grammar else None


def parse(argv: list[str]) -> LaunchLine:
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
            raise Error("not a known launcher", f"use: {exec_form('LAUNCHER')}")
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
            raise programs_in_file(grammar, "--multi-prog with ':' segments")
        if len(self._segments) > 1 and self.bcast is not None:
            raise Error(
                "cannot wrap --bcast with ':' segments",
                "ship the programs with sbcast, and drop --bcast and SLURM_BCAST",
            )

    def _bcast(self) -> str | None:
        """Find where srun was told to ship the program: "" for its default, or None if it was not."""
        given = os.environ.get("SLURM_BCAST")
        if self._segments.has("bcast"):
            given = ["", *self._segments.values("bcast")][-1]
        if given is not None and ("SLURM_JOB_ID" not in os.environ or self.is_multi_prog):
            raise Error(
                "--bcast works with one program inside an allocation", "run this line in sbatch or salloc"
            )
        return given

    def values(self, option: str) -> list[str]:
        """List the values that the launcher is given for an option, by its long name."""
        return self._segments.values(option)

    def folder(self) -> str:
        """Return the folder in which the first ranks start."""
        return self._segments[0].folders[0]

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
