"""Which rank this process is, for the commands that may run once per rank."""

from __future__ import annotations

import os
import subprocess
from typing import NamedTuple

from hpcenergy.system.native_paths import native_path

#: What launchers give each rank. With one of the first kind, MPI can find the others.
_WIRING = (b"OMPI_COMM_WORLD_RANK=", b"PMI_RANK=", b"PMIX_RANK=", b"PALS_RANKID=", b"ALPS_APP_PE=")
_NUMBERS = (*_WIRING, b"SLURM_PROCID=", b"FLUX_TASK_RANK=")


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
