"""The CPU's side: a thread bound to each CPU, which runs launch/roofline/kernels.c."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcenergy.errors import Error
from hpcenergy.roofline import plan
from hpcenergy.roofline.plan import Counts
from hpcenergy.system.installation import native_path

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


_Result = TypeVar("_Result")

# As in kernels.c.
_BLOCK_BYTES = 57344
_KERNELS = {"fp64": 0, "fp32": 1, "triad": 2}
_INSTRUCTIONS = [("128-bit vectors", 16), ("AVX2", 32), ("AVX-512", 64)]

_PAGE_BYTES = 4096
_LEAST_BYTES, _LEAST_BYTES_A_THREAD = 256 << 20, 32 << 20


def bind(cpu: int) -> None:
    with contextlib.suppress(OSError):  # Some sandboxes refuse.
        os.sched_setaffinity(0, {cpu})


class Cpu:
    """The CPUs of one rank, as a device that runs the roofline's kernels."""

    name = "cpu"
    reference_name = "cpu triad"

    def __init__(self, cpus: list[int], host_bytes: int) -> None:
        """Load the kernels and choose the arrays' size. ``host_bytes`` is the most that it may allocate."""
        self._library = ctypes.CDLL(native_path("libhpcenergy-roofline.so"))
        whole, large, real = ctypes.c_int, ctypes.c_int64, ctypes.c_double
        self._library.roofline_run.argtypes = [
            whole,
            whole,
            ctypes.c_void_p,
            large,
            large,
            whole,
            *[real] * 3,
        ]
        self._library.roofline_run.restype = large
        self.instructions: int = self._library.roofline_best_instructions()
        cache = cache_bytes(cpus)
        size = min(max(8 * cache, _LEAST_BYTES, _LEAST_BYTES_A_THREAD * len(cpus)), host_bytes)
        self._blocks = (size // len(cpus) - _PAGE_BYTES) // _BLOCK_BYTES
        if size < 3 * cache or self._blocks < 3:
            raise Error(f"{size >> 20} MiB of data would fit in the cache", "give the job more memory")
        self._threads = [ThreadPoolExecutor(1, initializer=bind, initargs=(cpu,)) for cpu in cpus]
        # Each run goes on where the last one stopped, so that it never starts in the cache.
        self._positions = [0] * len(cpus)
        self._arrays: list[NDArray[Any]] = []
        self._precision = self._data = ""

    def __str__(self) -> str:
        count = len(self._threads)
        threads = "threads" if count > 1 else "thread"
        return f"{count} CPU {threads} with {_INSTRUCTIONS[self.instructions][0]}"

    def _on_each(self, function: Callable[[int], _Result]) -> list[_Result]:
        """Call a function on every thread at once, with the thread's number."""
        futures = [thread.submit(function, number) for number, thread in enumerate(self._threads)]
        return [future.result() for future in futures]

    def allocate(self, precision: str, memory: str, data: str) -> None:
        """Give each thread an array, which it fills itself so that the memory is near it."""

        def first_touch(number: int) -> NDArray[Any]:
            size = self._blocks * _BLOCK_BYTES
            raw = np.empty(size + _PAGE_BYTES, np.uint8)
            array: NDArray[Any] = raw[-raw.ctypes.data % _PAGE_BYTES :][:size].view(plan.TYPES[precision])
            if data == "zeros":
                array.fill(0)
            else:
                np.random.default_rng(number).random(dtype=array.dtype, out=array)
                array -= 0.5
            return array

        self._precision, self._data = precision, data
        self._arrays = self._on_each(first_touch)

    def release(self) -> None:
        self._arrays = []

    def _work(self, number: int, kernel: str, rounds: int, end: float, interval: float = 0.0) -> int:
        """Run a kernel on one thread's array until ``end``, and return how many blocks it did."""
        place = self._arrays[number].ctypes.data, self._blocks, self._positions[number]
        done: int = self._library.roofline_run(
            self.instructions, _KERNELS[kernel], *place, rounds, plan.SHEAR, end, interval
        )
        self._positions[number] = (self._positions[number] + done) % self._blocks
        return done

    def tune(self, intensity: float) -> None:
        """Do nothing, since the CPU's kernel has only one shape."""

    def run(self, intensity: float, seconds: float, bytes_per_second: float | None = None) -> Counts:
        """Run the kernel at this intensity, at full speed or at the given rate."""
        rounds, end = plan.rounds_for(intensity, self._precision), time.monotonic() + seconds
        interval = 2 * _BLOCK_BYTES * len(self._threads) / bytes_per_second if bytes_per_second else 0.0
        blocks = sum(self._on_each(lambda number: self._work(number, self._precision, rounds, end, interval)))
        size = blocks * _BLOCK_BYTES
        return Counts(2 * rounds * size // self._arrays[0].itemsize, 2 * size)

    def run_reference(self, seconds: float) -> Counts:
        """Run a plain streaming triad."""
        end = time.monotonic() + seconds
        size = sum(self._on_each(lambda number: self._work(number, "triad", 0, end))) * _BLOCK_BYTES
        return Counts(2 * size // 8, 3 * size)

    def check(self, intensity: float) -> None:
        """Raise Error unless the kernel gives the right result on every thread."""
        rounds = plan.rounds_for(intensity, self._precision)

        def check_a_block(number: int) -> None:
            array = self._arrays[number]
            lanes = _INSTRUCTIONS[self.instructions][1] // array.itemsize
            pairs = array.reshape(self._blocks, -1, 2, lanes)[self._positions[number]].swapaxes(1, 2)
            before = pairs.copy()
            self._work(number, self._precision, rounds, end=0.0)
            plan.check(before.reshape(-1, 2), pairs.reshape(-1, 2), rounds, self._data)

        self._on_each(check_a_block)
