"""Which rank this process is, for the commands that may run once a rank."""

from __future__ import annotations

import subprocess
from typing import NamedTuple

from hpcenergy.system.native_paths import native_path


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int


def place() -> Place:
    """Find this process's rank and the number of ranks, by asking the shim, which knows each launcher."""
    answer = subprocess.run([native_path("hpcenergy-shim"), "--place"], capture_output=True, check=True)
    rank, size, local_rank = map(int, answer.stdout.split())
    return Place(max(rank, 0), max(size, 1), max(local_rank, 0))
