"""Find the programs in an srun or mpirun line, and put the shim in front of each."""

import os
import re
import shutil
from collections.abc import Sequence
from typing import Literal

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers.grammar import Mpirun, Option, Srun

_LAUNCHER = re.compile(r"(srun|mpirun|mpiexec|orterun|prterun|oshrun|shmemrun)([.-][\w.+-]+)?")
_RECORDING_OPTIONS = {"work", "work-unit", "kernels", "fence", "spool", "no-merge"}
_ONLY_PRINTS = {"h", "help", "usage", "V", "version", "info"}
# These read the programs from a file, or would ship or contain the shim in place of the program.
_UNSUPPORTED = {
    *("app", "configfile", "send-libs", "preload-binary", "container", "container-image", "container-name"),
}
_CHDIR = ("chdir", "wdir", "wd", "gwdir")
# With these, the ranks' files or PATH come from somewhere that cannot be read beforehand.
_STAGES_FILES = ("preload-files", "set-cwd-to-session-dir", "task-prolog")
_PICKS_NODES = (
    *("nodelist", "nodefile", "jobid", "het-group", "H", "host", "hosts", "hostlist", "f"),
    *("hostfile", "machinefile", "rankfile", "rf", "nolocal"),
)
_NODE_LOCAL = re.compile(r"/(tmp|var/tmp|dev/shm|mnt|nvme|raid|ssd|[\w-]*(local|scratch))[\w-]*/")

_Status = Literal["runnable", "unsure", "missing", "not_executable"]


class NoProgramError(Error):
    """A launcher's line that starts nothing, such as one that asks for its version."""


def launcher_kind(word: str) -> str | None:
    """Return "srun" or "mpirun" for a known launcher under any path or name, else None."""
    # Sites rename launchers in both directions: a link may have the known name, or point to it.
    match = _LAUNCHER.fullmatch(os.path.basename(word))
    if match is None and (path := shutil.which(word)):
        match = _LAUNCHER.fullmatch(os.path.basename(os.path.realpath(path)))
    if match is None or match[2] in (".sh", ".py", ".bash"):
        return None
    return "srun" if match[1] == "srun" else "mpirun"


def parse(argv: list[str]) -> "LaunchLine":
    """Split a launch line, whose first word is the launcher. Raises Error rather than guess."""
    return LaunchLine(argv)


def named(shim: list[str], name: str) -> list[str]:
    """Add to the shim's words, which end in --, the name that the program has in the summary."""
    return [*shim[:-1], f"--name={name}", shim[-1]]


def program_names(programs: list[list[str]]) -> list[str]:
    """Name each program by as few words as tell them apart.

    ``python ocean.py : python air.py`` needs two words.
    """
    lines = [[os.path.basename(program[0]), *program[1:]] for program in programs]
    distinct = len({tuple(line) for line in lines})
    length = next(
        n for n in range(1, max(map(len, lines)) + 1) if len({tuple(line[:n]) for line in lines}) == distinct
    )
    return [" ".join(line[:length])[:80] for line in lines]


class _Segment:
    """The words between two colons."""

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
        return [option.values[0] for option in self.options if option.name in names and option.values]


class LaunchLine:
    """A parsed launch line.

    programs: the program and arguments of each segment that has one.
    search_path: folders besides PATH in which the launcher would look for a bare program name,
        relative to the rank's working directory.
    search_first: whether those come before PATH.
    is_multi_prog: whether the one "program" is srun's file of programs.
    bcast: where srun was told to ship the program, "" for its default, or None. The option is dropped.
    """

    def __init__(self, argv: list[str]) -> None:
        kind = launcher_kind(argv[0]) if argv else None
        if kind is None:
            raise Error(f"not a known launcher; use: {_exec_form('LAUNCHER')}")
        self.launcher = argv[0]
        self.kind = kind
        self._name = os.path.basename(argv[0])
        self._grammar = Srun() if kind == "srun" else Mpirun(argv[0])
        self._srun = kind == "srun"
        self._segments: list[_Segment] = []
        rest: list[str] | None = argv[1:]
        while rest is not None:
            rest = self._read_segment(rest)
        for segment in self._segments:
            self._resolve_doubts(segment)
        self.programs = [segment.command for segment in self._segments if segment.command]
        if not self.programs:
            raise self._no_program()
        self.search_path, self.search_first = self._search()
        self.is_multi_prog = self._has("multi-prog")
        self.compresses = self._has("compress")
        self.bcast = self._bcast()
        if (self.is_multi_prog or self.bcast is not None) and len(self._segments) > 1:
            raise Error(f"cannot wrap --multi-prog or --bcast with ':' segments; use: {_exec_form('srun')}")

    def _bcast(self) -> str | None:
        """Find where srun was told to ship the program: "" for its default, or None if it was not."""
        given = os.environ.get("SLURM_BCAST") if self._srun else None
        if self._has("bcast"):
            given = ["", *self._values("bcast")][-1]
        if given is not None and ("SLURM_JOB_ID" not in os.environ or self.is_multi_prog):
            raise Error(
                "--bcast works with one program inside an allocation; run this line in sbatch or salloc"
            )
        return given

    def with_program(self, words: list[str]) -> list[str]:
        """Make the line to execute, with these words in place of its one program. Its arguments stay."""
        (segment,) = self._segments
        line = [self.launcher]
        if name := self._step_name(segment):
            line.append(f"--job-name={name}")
        line += segment.words
        if segment.dashes:
            line.append("--")
        return [*line, *words, *segment.command[1:]]

    def wrapped(self, shim: list[str], names: Sequence[str] = ()) -> list[str]:
        """Make the line to execute, with the ``shim`` words and a name right before each program."""
        line, unnamed = [self.launcher], list(names)
        for index, segment in enumerate(self._segments):
            if index:
                line.append(":")
            if name := self._step_name(segment):
                line.append(f"--job-name={name}")
            line += segment.words
            # Hydra rejects `--`, and no mpirun needs it in front of the shim.
            if segment.dashes and self._srun:
                line.append("--")
            if segment.command:
                own = named(shim, unnamed.pop(0)) if unnamed else shim
                line += [*self.job_name_repair(shim), *own, self._pinned(segment), *segment.command[1:]]
        return line

    def check_programs(self) -> None:
        """Raise Error if a program surely does not exist or is not executable."""
        for segment in self._segments:
            if not segment.command or self.is_multi_prog:
                continue
            program = segment.command[0]
            status = self._status(program, segment)
            if status == "not_executable":
                raise Error(f"{program!r} is not an executable file; check the name, or run chmod +x on it")
            if status == "missing":
                where = "" if "/" in program else " on PATH"
                if segment.folders != ["."] and not os.path.isabs(program):
                    where += f" (the ranks start in {segment.folders[0]!r})"
                raise Error(
                    f"no such program{where}: {program!r}; check the name, or if only the compute nodes "
                    f"have it, run it as: sh -c 'exec PROGRAM ARGS'"
                )

    def _read_segment(self, words: list[str]) -> list[str] | None:
        """Add the segment that `words` starts with. Returns the words after its colon, if it has one."""
        segment = _Segment()
        self._set_folders(segment)
        at = 0
        unknown, open_values = "", 0
        while at < len(words) and words[at] != ":":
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
                    segment.options.append(option)
                    self._set_folders(segment)
                    width, open_values = option.width, 0
            elif open_values:
                segment.doubts.append((unknown, word))
                open_values -= 1
            else:
                break
            # Open MPI 5 would put the -path folder in front of the shim's absolute path.
            if option is None or option.name not in ("path", "bcast"):
                segment.words += words[at : at + width]
            at += width
        end = words.index(":", at) if ":" in words[at:] else None
        segment.command = words[at:end]
        self._segments.append(segment)
        return None if end is None else words[end + 1 :]

    def _set_folders(self, segment: _Segment) -> None:
        previous = self._segments[-1] if self._segments else None
        default = os.environ.get("SLURM_REMOTE_CWD") or os.environ.get("SLURM_WORKING_DIR")
        default = default if self._srun and default else "."
        earlier = previous.folders if previous else []
        segment.folders = segment.values(*_CHDIR)[-1:] or list(dict.fromkeys([default, *earlier]))
        segment.path = [folder for value in segment.values("path") for folder in value.split(":") if folder]
        if not segment.path and previous and previous.path and self._grammar.family in ("openmpi4", "hydra"):
            segment.path = previous.path

    def _refuse_mistakes(self, words: list[str], option: Option | None, segment: _Segment) -> None:
        # After a word that may be the program, these may be the program's own options.
        for unknown, word in segment.doubts:
            if self._could_be_program(word, segment):
                raise _ambiguous(unknown, word, attach="--" in words)
        given, equals, attached = words[0].partition("=")
        if option is None:
            if given.startswith("--") and given[2:] in _RECORDING_OPTIONS:
                raise Error(f"{given} is an option of hpcenergy; put it before {self._name}")
            if given in ("-o", "--output"):
                option = Option("output", [attached] if equals else words[1:2])
            else:
                return
        if option.name == "output" and option.values and option.values[0].lower().endswith((".h5", ".hdf5")):
            raise Error(
                f"{option.values[0]!r} would name the job's standard output, not the recording; "
                f"put -o before {self._name}: hpcenergy -o FILE {self._name} ..."
            )
        if option.name in _UNSUPPORTED:
            raise Error(f"cannot wrap {self._name} {given}; use: {_exec_form(self._name)}")
        if option.name in _ONLY_PRINTS:
            raise self._no_program()

    def _no_program(self) -> Error:
        return NoProgramError(
            f"this line starts no program; use: hpcenergy {self._name} OPTIONS PROGRAM ARGS"
        )

    def _resolve_doubts(self, segment: _Segment) -> None:
        """Accept the words after unknown options as their values, or raise Error.

        ``--new VALUE -- PROGRAM`` and ``--new PROGRAM -- ARGUMENT`` have the same shape, so the ``--``
        decides it only where no such word could be the program.
        """
        for option, word in segment.doubts:
            if not segment.dashes or not segment.command:
                raise _ambiguous(option, word, attach=False)
            no_rival = self._status(segment.command[0], segment) not in ("runnable", "unsure")
            if self._could_be_program(word, segment) or ("/" in word and no_rival):
                raise _ambiguous(option, word, attach=True)

    def _could_be_program(self, word: str, segment: _Segment) -> bool:
        return self._status(word, segment, trust_path=True) in ("runnable", "unsure")

    def _status(self, program: str, segment: _Segment, *, trust_path: bool = False) -> _Status:
        """Tell whether the ranks will find ``program``.

        With ``trust_path``, their PATH is taken to be ours.
        """
        bare = "/" not in program
        places = [*segment.path]
        if bare:
            places += os.get_exec_path()
            # Open MPI, when called by its full path, adds its own folder to the ranks' PATH.
            if not self._srun and os.path.isabs(self.launcher):
                places.append(os.path.dirname(self.launcher))
        if not bare or self._searches_cwd():
            places.append("")
        files = [os.path.join(folder, place, program) for folder in segment.folders for place in places]
        if any(map(_runnable, files)):
            return "runnable"
        if not trust_path and (self._has(*_STAGES_FILES) or (bare and self._sets_path())):
            return "unsure"
        if any(map(os.path.isfile if bare else os.path.exists, files)):
            return "not_executable"
        if bare:
            # Only the ranks' own folder and -path can be node-local here; PATH is the same everywhere.
            roots = [
                os.path.join(folder, place) for folder in segment.folders for place in ["", *segment.path]
            ]
            files = [os.path.join(root, program) for root in roots if not os.path.isdir(root)]
        # A relative path under our own directory is a typo even on a scratch file system.
        if self._may_be_staged() and any(os.path.isabs(file) and _node_local(file) for file in files):
            return "unsure"
        return "missing"

    def _may_be_staged(self) -> bool:
        """Tell whether the ranks' nodes may hold a copy, from sbcast or the like, that this node lacks.

        A batch script runs on one of the job's nodes and so has such a copy too, and a job that srun has
        yet to allocate has none.
        """
        in_job = "SLURM_JOB_ID" in os.environ
        if in_job and "SLURMD_NODENAME" not in os.environ:
            return True
        return self._has(*_PICKS_NODES) and (in_job or not self._srun or self._has("jobid"))

    def _has(self, *names: str) -> bool:
        return any(option.name in names for segment in self._segments for option in segment.options)

    def _values(self, *names: str) -> list[str]:
        return [value for segment in self._segments for value in segment.values(*names)]

    def _exports(self) -> list[str]:
        default = os.environ.get("SRUN_EXPORT_ENV") or os.environ.get("SLURM_EXPORT_ENV") or "ALL"
        return [default, *self._values("export")][-1].split(",") if self._srun else ["ALL"]

    def _sets_path(self) -> bool:
        return (
            self._has("prefix", "tune")
            or any(item.startswith("PATH=") for item in [*self._exports(), *self._values("x", "env", "genv")])
            or "PATH" in self._values("env", "genv")
        )

    def _searches_cwd(self) -> bool:
        return isinstance(self._grammar, Srun) or self._grammar.evident_family != "hydra"

    def _search(self) -> tuple[list[str], bool]:
        """Work out ``search_path`` and ``search_first``."""
        segments = [segment for segment in self._segments if segment.command]
        if segments[0].path and all(segment.path == segments[0].path for segment in segments):
            # Open MPI 4 tries -path, then PATH, then ".", so "." may go first only if PATH has no match.
            shadows = any(shutil.which(segment.command[0]) for segment in segments)
            return segments[0].path + ([] if shadows or not self._searches_cwd() else ["."]), True
        if not {item.partition("=")[0].upper() for item in self._exports()} & {"ALL", "PATH"}:
            # The ranks get no PATH, but a site with LaunchParameters=test_exec has srun search ours.
            found = [shutil.which(program[0]) for program in self.programs if "/" not in program[0]]
            return list(dict.fromkeys([".", *(os.path.dirname(file) for file in found if file)])), True
        return ["."] if self._searches_cwd() else [], False

    def _pinned(self, segment: _Segment) -> str:
        """Find the program through -path, which may differ from one segment to the next."""
        program = segment.command[0]
        if segment.path and ("/" not in program or self._grammar.family != "openmpi4"):
            for place in segment.path:
                if _runnable(os.path.join(segment.folders[0], place, program)):
                    return os.path.join(place, program)
        return program

    def _step_name(self, segment: _Segment) -> str | None:
        """Return the name that srun would have taken from the program, and would now take from the shim."""
        if not self._srun or segment.values("job-name"):
            return None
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
        if name is None or not self._srun or not self._in_allocation() or self._has("job-name"):
            return []
        # env would take a path with "=" in it for one more variable.
        if "=" in shim[0] or not _runnable("/usr/bin/env"):
            return []
        return ["/usr/bin/env", f"SLURM_JOB_NAME={name}"]

    def _in_allocation(self) -> bool:
        return "SLURM_JOB_ID" in os.environ or self._has("jobid")


def _ambiguous(option: str, word: str, *, attach: bool) -> Error:
    return Error(
        f"cannot tell whether {word!r} is the program or a value of the unknown option {option}; "
        "put -- before the program" + (f", and attach any value: {option}=VALUE" if attach else "")
    )


def _exec_form(launcher: str) -> str:
    return f"{launcher} ... hpcenergy --spool DIR exec -- PROGRAM, then: hpcenergy merge DIR"


def _runnable(file: str) -> bool:
    return os.path.isfile(file) and os.access(file, os.X_OK)


def _node_local(file: str) -> bool:
    roots = filter(None, (os.environ.get(name) for name in ("TMPDIR", "SLURM_TMPDIR")))
    return bool(_NODE_LOCAL.match(file)) or any(file.startswith(os.path.join(root, "")) for root in roots)
