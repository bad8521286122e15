"""How much memory and cache this host has."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def free_bytes(root: Path = Path("/")) -> int:
    """Find how much memory this process may still take.

    A batch job's cgroup may allow far less than the node has free.
    """
    available = re.search(r"MemAvailable:\s*(\d+)", _text(root / "proc/meminfo"))
    free = int(available[1]) << 10 if available else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)$", _text(root / "proc/self/cgroup")):
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with contextlib.suppress(ValueError):  # No such file, or no limit.
                limit, used = (int(_text(folder / name)) for name in _CGROUP_FILES[controller])
                # The kernel gives up cached files before it runs out.
                cached = re.findall(r"(?m)^(?:total_)?inactive_file (\d+)", _text(folder / "memory.stat"))
                free = min(free, limit - used + max(map(int, cached), default=0))
    return max(free, 0)


def cache_bytes(cpus: list[int]) -> int:
    """Add up the sizes of all the caches that these CPUs reach. Return 0 if they are unknown."""
    caches = {}
    for cpu in cpus:
        for folder in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            if size := re.match(r"(\d+)K", _text(folder / "size")):
                caches[folder.name, _text(folder / "shared_cpu_list")] = int(size[1]) << 10
    return sum(caches.values())
