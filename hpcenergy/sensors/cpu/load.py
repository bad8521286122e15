"""How busy each socket has been, from the kernel's tick counts."""

from __future__ import annotations

import math

#: For each CPU, the ticks that it was busy and all its ticks.
Ticks = dict[int, tuple[int, int]]

# With fewer, whether one tick happened to land decides the answer.
_FEWEST_TICKS = 2


def read_ticks(procfs: str) -> Ticks:
    """Read every CPU's tick counts. The result is empty if they cannot be read."""
    ticks = {}
    try:
        with open(f"{procfs}/stat", "rb") as file:
            for line in file:
                if not line.startswith(b"cpu"):
                    break
                name, *counts = line.split()
                if name != b"cpu":
                    # Guest time, which follows, is already part of user time.
                    user, nice, system, idle, iowait, irq, softirq, steal = map(int, counts[:8])
                    busy = user + nice + system + irq + softirq
                    ticks[int(name[3:])] = busy, busy + idle + iowait + steal
    except (OSError, ValueError):
        return {}
    return ticks


def busy_fraction(before: Ticks, after: Ticks, cpus: list[int]) -> float:
    """Compute the load on these CPUs, or on all if none of them is listed.

    It is NaN if too few ticks passed.
    """
    both = before.keys() & after.keys()
    chosen = both.intersection(cpus) or both
    busy = sum(after[cpu][0] - before[cpu][0] for cpu in chosen)
    total = sum(after[cpu][1] - before[cpu][1] for cpu in chosen)
    if not chosen or total < _FEWEST_TICKS * len(chosen):
        return math.nan
    # The kernel's iowait count can go backwards.
    return min(max(busy / total, 0.0), 1.0)
