"""Splitting a launcher's words into options and programs, and refusing what cannot be wrapped."""

import os

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers import advice
from hpcenergy.wrapper.launchers.grammar import Grammar, Option
from hpcenergy.wrapper.launchers.program_search import ProgramSearch
from hpcenergy.wrapper.launchers.segments import Segment, Segments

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
                raise advice.programs_in_file(self._grammar, "--erf_input")
            raise advice.no_program(self._grammar.name)
        # A batch script already runs in its job's container, and then so does this hpcenergy.
        if self._grammar.kind == "srun" and "SLURMD_NODENAME" not in os.environ:
            for name in filter(os.environ.get, _CONTAINER_VARIABLES):
                raise advice.in_container(self._grammar.name, f"the variable {name}")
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
                raise advice.ambiguous(unknown, word, attach="--" in words)
        name = self._grammar.name
        given, equals, attached = words[0].partition("=")
        if option is None and given.startswith("--") and given[2:] in _RECORDING_OPTIONS:
            raise Error(f"{given} is an option of hpcenergy; put it before {name}")
        if given in ("-o", "--output") or (option and option.name == "output"):
            values = option.values if option else [attached] if equals else words[1:2]
            if values and values[0].lower().endswith((".h5", ".hdf5")):
                raise Error(
                    f"{values[0]!r} would go to {name}, and would not name the recording; "
                    f"put -o before {name}: hpcenergy -o FILE {name} ..."
                )

    def _refuse_unsupported(self, given: str, option: Option) -> None:
        name = self._grammar.name
        if option.name in self._grammar.only_prints:
            raise advice.no_program(name)
        if option.name in _LISTS_PROGRAMS:
            raise advice.programs_in_file(self._grammar, given)
        if option.name in _CONTAINS:
            raise advice.in_container(name, f"{name} {given}")
        if option.name in _SHIPS_PROGRAM:
            raise Error(
                f"{name} {given} would ship hpcenergy in place of the program; "
                f"drop {given}, and keep the program on a shared file system"
            )
        if option.name == "immediate" and self._grammar.kind in ("jsrun", "lrun"):
            raise Error(
                f"{name} {given} does not wait for the job; drop it, or use: {advice.exec_form(name)}"
            )

    def _resolve_doubts(self, segment: Segment) -> None:
        """Accept the words after unknown options as their values, or raise Error.

        ``--new VALUE -- PROGRAM`` and ``--new PROGRAM -- ARGUMENT`` have the same shape, so the ``--``
        decides it only where no such word could be the program.
        """
        for option, word in segment.doubts:
            if not segment.dashes or not segment.command:
                raise advice.ambiguous(option, word, attach=False)
            no_rival = self._search.status(segment.command[0], segment) not in ("runnable", "unsure")
            if self._search.could_be_program(word, segment) or ("/" in word and no_rival):
                raise advice.ambiguous(option, word, attach=True)
