"""Finding out whether all ranks of a launch run the same command, without starting MPI.

MPI's start waits for every rank, so a command that only some ranks run would hang there. Each rank therefore
leaves a mark in a folder. The rank that sees all marks, or gives up waiting, renames that folder. Only one
rename can succeed, so all ranks come to the same answer.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import time
from enum import Enum, auto

from hpcenergy.wrapper.rank_identity import Place, launch_key

#: The wait ends once no further rank has come for this long.
PATIENCE_SECONDS = 10


class Answer(Enum):
    all_came = auto()
    #: Not all came, or none could leave a mark. This rank is to do the work.
    work_alone = auto()
    #: Not all came, and another that did is to do the work.
    stand_by = auto()


def take(place: Place, beside: str) -> Answer:
    """Wait for the other ranks, beside a path that all of them see, or else in the current folder."""
    key = repr([os.getcwd(), sys.argv[1:], launch_key(place.size)]).encode()
    name = ".hpcenergy-ranks-" + hashlib.sha256(key).hexdigest()[:12]
    folder = os.path.dirname(os.path.abspath(beside))
    roll, mark = os.path.join(folder if os.access(folder, os.W_OK) else ".", name), str(place.rank)
    shutil.rmtree(f"{roll}.all", ignore_errors=True)  # Left by a launch that was killed.
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(roll)
        os.close(os.open(os.path.join(roll, mark), os.O_CREAT))
    except OSError:
        return Answer.work_alone
    # If the folder vanishes, another rank has decided.
    with contextlib.suppress(FileNotFoundError):
        if not _fills(roll, place.size):
            os.rename(roll, given_up := f"{roll}.{mark}")
            shutil.rmtree(given_up, ignore_errors=True)
            return Answer.work_alone
        os.rename(roll, f"{roll}.all")
    try:
        os.unlink(os.path.join(f"{roll}.all", mark))
    except FileNotFoundError:
        return Answer.stand_by
    with contextlib.suppress(OSError):
        os.rmdir(f"{roll}.all")
    return Answer.all_came


def _fills(roll: str, size: int) -> bool:
    seen, deadline = 0, 0.0
    while (count := len(os.listdir(roll))) < size:
        if count > seen:
            seen, deadline = count, time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
