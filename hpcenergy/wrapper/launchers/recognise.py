"""Telling which launcher a word names, if any."""

import os
import re
import shutil

from hpcenergy.wrapper.launchers.grammar import Grammar, Mpirun, Srun
from hpcenergy.wrapper.launchers.site_grammars import Aprun, FluxRun, Ibrun, Jsrun, Lrun, SrunOnFlux

# These also come with a suffix, as in mpirun.openmpi.
_COMMON = re.compile(r"(srun|mpirun|mpiexec|orterun|prterun|oshrun|shmemrun)([.-][\w.+-]+)?")
_SITES: dict[str, type[Grammar]] = {
    "aprun": Aprun,
    "flux": FluxRun,
    "ibrun": Ibrun,
    "jsrun": Jsrun,
    "lrun": Lrun,
}
# What Flux's own command holds, or a script that stands in front of it.
_MARK_OF_FLUX = re.compile(rb"FLUX_(URI|EXEC_PATH|TASK_RANK)|bin/flux\b")
_MOST_BYTES = 16 << 20


def grammar_of(word: str) -> Grammar | None:
    """Find the grammar of a known launcher under any path or name."""
    path = shutil.which(word)
    # Sites rename launchers in both directions: a link may have the known name, or point to it.
    grammar = _by_name(word) or (_by_name(os.path.realpath(path)) if path else None)
    if grammar is Srun and path and b"slurm2flux" in _contents(path, if_begins=b"#!"):
        grammar = SrunOnFlux
    # A solver may well be called flux.
    if grammar is FluxRun and path and (text := _contents(path)) and not _MARK_OF_FLUX.search(text):
        return None
    return grammar(word) if grammar else None


def _by_name(path: str) -> type[Grammar] | None:
    name = os.path.basename(path)
    match = _COMMON.fullmatch(name)
    if match is None or match[2] in (".sh", ".py", ".bash"):
        return _SITES.get(name)
    return Srun if match[1] == "srun" else Mpirun


def _contents(path: str, if_begins: bytes = b"") -> bytes:
    """Read a program's file, or nothing of one that is unreadable or begins otherwise."""
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES) if file.read(len(if_begins)) == if_begins else b""
    except OSError:
        return b""
