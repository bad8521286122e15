"""Where a launcher would find each program. Behind the shim it finds none, so the shim must be told."""

import os
import re
import shutil
from typing import Literal

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers.grammar import Grammar, Segment, Segments

# With these, the ranks' files or PATH come from somewhere that cannot be read beforehand.
_STAGES_FILES = ("preload-files", "set-cwd-to-session-dir", "task-prolog", "uenv", "view")
_SETS_VARIABLE = (
    *("x", "env", "genv", "set-env", "prepend-env", "append-env", "env_eval", "environment-override"),
)
_PICKS_NODES = (
    *("nodelist", "nodefile", "jobid", "het-group", "H", "host", "hosts", "hostlist", "f"),
    *("hostfile", "machinefile", "rankfile", "rf", "nolocal"),
)
_SURELY_NODE_LOCAL = ("/tmp/", "/var/tmp/", "/dev/shm/")
_NODE_LOCAL = re.compile(r"/(tmp|var/tmp|dev/shm|mnt|nvme|raid|ssd|[\w-]*(local|scratch))[\w-]*/")

_Status = Literal["runnable", "unsure", "missing", "not_executable"]


class ProgramSearch:
    """Looks for the programs of one launch line, as its launcher would."""

    def __init__(self, grammar: Grammar, segments: Segments) -> None:
        self._grammar = grammar
        self._segments = segments
        self._srun = grammar.kind == "srun"

    def check(self, segment: Segment) -> None:
        """Raise Error if the segment's program surely does not exist or is not executable."""
        program, name = segment.command[0], self._grammar.name
        status = self.status(program, segment)
        if status == "not_executable":
            raise Error(f"{program!r} is not an executable file", "check the name, or run chmod +x on it")
        if status == "missing":
            where = "" if "/" in program else " on PATH"
            if segment.folders != ["."] and not os.path.isabs(program):
                where += f" (the ranks start in {segment.folders[0]!r})"
            raise Error(
                f"no such program{where}: {program!r}",
                "check the name, or if only the compute nodes "
                f"have it, write: hpcenergy {name} OPTIONS sh -c 'exec PROGRAM ARGS'",
            )
        # The ranks start in our folder, so every node has that one.
        shipped = self._shipped(program)
        if shipped.startswith(_SURELY_NODE_LOCAL) and not shipped.startswith(os.path.join(os.getcwd(), "")):
            raise Error(
                f"{name} cannot ship {shipped} to the nodes under hpcenergy",
                f"move it to a shared file system, or add {self._grammar.no_shipping} if every node has it",
            )

    def could_be_program(self, word: str, segment: Segment) -> bool:
        """Tell whether a word names a program, taking the ranks' PATH to be ours."""
        return self.status(word, segment, trust_path=True) in ("runnable", "unsure")

    def status(self, program: str, segment: Segment, *, trust_path: bool = False) -> _Status:
        """Tell whether the ranks will find ``program``.

        With ``trust_path``, their PATH is taken to be ours.
        """
        bare = "/" not in program
        places = [*segment.path]
        if bare:
            places += os.get_exec_path()
            # Open MPI, when called by its full path, adds its own folder to the ranks' PATH.
            if self._grammar.kind == "mpirun" and os.path.isabs(self._grammar.launcher):
                places.append(os.path.dirname(self._grammar.launcher))
        if not bare or self._grammar.searches_cwd:
            places.append("")
        files = [os.path.join(folder, place, program) for folder in segment.folders for place in places]
        if any(map(is_runnable, files)) or self._shipped(program):
            return "runnable"
        if not trust_path and (self._only_nodes_know(program) or (bare and self._sets_path())):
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

    def folders(self) -> tuple[list[str], bool]:
        """List the folders besides PATH that may hold a bare program name, and tell if they come first."""
        segments = [segment for segment in self._segments if segment.command]
        cwd = ["."] if self._grammar.searches_cwd else []
        if segments[0].path and all(segment.path == segments[0].path for segment in segments):
            # Open MPI 4 tries -path, then PATH, then ".", so "." may go first only if PATH has no match.
            shadows = any(shutil.which(segment.command[0]) for segment in segments)
            return segments[0].path + ([] if shadows else cwd), True
        found = [shutil.which(segment.command[0]) for segment in segments if "/" not in segment.command[0]]
        ours = [os.path.dirname(file) for file in found if file]
        if not {item.partition("=")[0].upper() for item in self._exports()} & {"ALL", "PATH"}:
            # The ranks get no PATH, but a site with LaunchParameters=test_exec has srun search ours.
            return list(dict.fromkeys([".", *ours])), True
        if ours and self._grammar.searches_here:
            return list(dict.fromkeys([*ours, *cwd])), False
        return cwd, False

    def pinned(self, segment: Segment) -> str:
        """Name the segment's program so that the shim finds the file that the launcher would have run."""
        program = segment.command[0]
        # -path may differ from one segment to the next.
        if segment.path and ("/" not in program or self._grammar.family != "openmpi4"):
            for place in segment.path:
                if is_runnable(os.path.join(segment.folders[0], place, program)):
                    return os.path.join(place, program)
        # A program is shipped from our folder, wherever its ranks start.
        if segment.folders != ["."] and "/" in program:
            return self._shipped(program) or program
        return program

    def _shipped(self, program: str) -> str:
        """Find the file that the launcher would have copied to the nodes without us, or return ""."""
        default = os.environ.get("APRUN_TRANSFER" if self._grammar.kind == "aprun" else "PALS_TRANSFER", "")
        is_off = default.lower() in ("0", "false", "no") and not self._segments.has("transfer")
        if is_off or self._segments.has("no-transfer", "bypass-app-transfer"):
            return ""
        file = shutil.which(program) if self._grammar.no_shipping else None
        return os.path.abspath(file) if file else ""

    def _only_nodes_know(self, program: str) -> bool:
        if self._segments.has(*_STAGES_FILES) or (self._srun and os.environ.get("SLURM_UENV")):
            return True
        # Flux fills in templates such as {{tmpdir}} on the node.
        return self._grammar.kind == "flux" and "{{" in program

    def _may_be_staged(self) -> bool:
        """Tell whether the ranks' nodes may hold a copy, from sbcast or the like, that this node lacks.

        A batch script runs on one of the job's nodes and so has such a copy too, and a job that srun has
        yet to allocate has none.
        """
        in_job = "SLURM_JOB_ID" in os.environ
        if self._grammar.is_remote or (in_job and "SLURMD_NODENAME" not in os.environ):
            return True
        has = self._segments.has
        return has(*_PICKS_NODES) and (in_job or not self._srun or has("jobid"))

    def _exports(self) -> list[str]:
        default = os.environ.get("SRUN_EXPORT_ENV") or os.environ.get("SLURM_EXPORT_ENV") or "ALL"
        return [default if self._srun else "ALL", *self._segments.values("export")][-1].split(",")

    def _sets_path(self) -> bool:
        return (
            self._segments.has("prefix", "tune", "env-file")
            or any(
                item.startswith(("PATH=", "PATH["))
                for item in [*self._exports(), *self._segments.values(*_SETS_VARIABLE)]
            )
            or "PATH" in self._segments.values("env", "genv")
        )


def is_runnable(file: str) -> bool:
    """Tell whether this is a file that can be executed."""
    return os.path.isfile(file) and os.access(file, os.X_OK)


def _node_local(file: str) -> bool:
    roots = filter(None, (os.environ.get(name) for name in ("TMPDIR", "SLURM_TMPDIR")))
    return bool(_NODE_LOCAL.match(file)) or any(file.startswith(os.path.join(root, "")) for root in roots)
