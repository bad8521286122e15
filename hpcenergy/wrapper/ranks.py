"""Which rank this process is, and whether all ranks of its launch run the same command.

MPI's start waits for every rank, so a command that only some ranks run would hang there. Each rank therefore
leaves a mark in a folder. The rank that sees all marks, or gives up waiting, renames that folder. Only one
rename can succeed, so all ranks come to the same answer.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import time
from enum import Enum, auto
from typing import NamedTuple

from hpcenergy.system.installation import native_path

#: What launchers give each rank. With one of the first kind, MPI can find the others.
_WIRING = (b"OMPI_COMM_WORLD_RANK=", b"PMI_RANK=", b"PMIX_RANK=", b"PALS_RANKID=", b"ALPS_APP_PE=")
_NUMBERS = (*_WIRING, b"SLURM_PROCID=", b"FLUX_TASK_RANK=")
#: What tells one launch from another: the first row whose first variable is set.
_LAUNCH_NAMES = (
    ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    ("PALS_APID",),
    ("ALPS_APP_ID",),
    ("I_MPI_HYDRA_UUID",),
    ("FLUX_JOB_ID",),
    ("SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"),
)


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int


def place() -> Place:
    """Find this process's rank and the number of ranks, by asking the shim, which knows each launcher."""
    answer = subprocess.run([native_path("hpcenergy-shim"), "--place"], capture_output=True, check=True)
    rank, size, local_rank = map(int, answer.stdout.split())
    return Place(max(rank, 0), max(size, 1), max(local_rank, 0))


def _own_variables(kinds: tuple[bytes, ...]) -> set[bytes]:
    return {one for one in map(b"=".join, os.environb.items()) if one.startswith(kinds)}


def is_in_a_launch() -> bool:
    return bool(_own_variables(_NUMBERS))


def _hydra_address() -> bytes:
    """Hydra names its launch in no variable. But each node's proxy is told where mpiexec listens."""
    pid = os.getppid()
    with contextlib.suppress(OSError, ValueError):
        while pid > 1:
            with open(f"/proc/{pid}/cmdline", "rb") as line, open(f"/proc/{pid}/stat", "rb") as status:
                if address := line.read().partition(b"\0--control-port\0")[2].partition(b"\0")[0]:
                    return address
                pid = int(status.read().rpartition(b")")[2].split()[1])
    return b""


def launch_key(size: int) -> str:
    """Return a name that all ranks of this launch find, on every node, and no other launch does."""
    get = os.environ.get
    # Under mpirun only some ranks are in a Slurm step, so Slurm's names come last.
    names = next((names for names in _LAUNCH_NAMES if names[0] in os.environ), ())
    own = ("MPI_LOCALNRANKS" in os.environ and _hydra_address()) or list(map(get, names))
    facts = size, get("SLURM_JOB_ID"), get("SLURM_RESTART_COUNT"), own
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def is_launched_directly() -> bool:
    """Tell whether a launcher started this very process. What a rank's script starts, other ranks may not."""
    if not (numbers := _own_variables(_NUMBERS)):
        return False
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as file:
            return not numbers.issubset(file.read().split(b"\0"))
    except OSError:  # Slurm's daemon is root's.
        return True


def has_replaced_a_shell() -> bool:
    """Tell whether this process was a shell. ``bash -c`` becomes its last command, and names that in $_."""
    return os.path.basename(os.environ.get("_", "")) == "hpcenergy"


def offers_mpi() -> bool:
    return bool(_own_variables(_WIRING))


#: The wait ends once no further rank has come for this long.
PATIENCE_SECONDS = 10


class Answer(Enum):
    all_came = auto()
    #: Not all came, or none could leave a mark. This rank is to do the work.
    work_alone = auto()
    #: Not all came, and another that did is to do the work.
    stand_by = auto()


def file_barrier(place: Place, beside: str) -> Answer:
    """Wait for the other ranks, beside a path that all of them see, or else in the current folder."""
    key = repr([os.getcwd(), sys.argv[1:], launch_key(place.size)]).encode()
    name = ".hpcenergy-ranks-" + hashlib.sha256(key).hexdigest()[:12]
    folder = os.path.dirname(os.path.abspath(beside))
    barrier, mark = os.path.join(folder if os.access(folder, os.W_OK) else ".", name), str(place.rank)
    shutil.rmtree(f"{barrier}.all", ignore_errors=True)  # Left by a launch that was killed.
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(barrier)
        os.close(os.open(os.path.join(barrier, mark), os.O_CREAT))
    except OSError:
        return Answer.work_alone
    # If the folder vanishes, another rank has decided.
    with contextlib.suppress(FileNotFoundError):
        if not _barrier_fills(barrier, place.size):
            os.rename(barrier, given_up := f"{barrier}.{mark}")
            shutil.rmtree(given_up, ignore_errors=True)
            return Answer.work_alone
        os.rename(barrier, f"{barrier}.all")
    try:
        os.unlink(os.path.join(f"{barrier}.all", mark))
    except FileNotFoundError:
        return Answer.stand_by
    with contextlib.suppress(OSError):
        os.rmdir(f"{barrier}.all")
    return Answer.all_came


def _barrier_fills(barrier: str, size: int) -> bool:
    seen, deadline = 0, 0.0
    while (count := len(os.listdir(barrier))) < size:
        if count > seen:
            seen, deadline = count, time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
