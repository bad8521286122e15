"""Costs that need an NVIDIA GPU: slowdowns, and the sampler's own CPU time and memory."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from common import HERE, HPCENERGY, Row, run, samplers_of, slowdown, status_mib

NO_GPU = "skipped: no NVIDIA GPU"


def _own_timing(stdout):
    return float(stdout.split()[-2])


def _on_one_core():
    """Which core a launch-bound program lands on matters more than anything measured here."""
    return ["taskset", "-c", max(os.sched_getaffinity(0))]


def kernels():
    what = "Slowdown of `flow.py 64`"
    if not shutil.which("nvidia-smi") or not importlib.util.find_spec("peclet"):
        yield Row(what, f"{NO_GPU}, or no peclet-flow-cu13")
        return
    command = [*_on_one_core(), sys.executable, HERE / "flow.py", 64, 500]
    yield slowdown(what, command, _own_timing, pairs=30, target_percent=1)


def regions():
    if not shutil.which("nvidia-smi") or not shutil.which("nvcc"):
        yield Row("Slowdown by regions on a GPU", f"{NO_GPU}, or no nvcc")
        return
    for name in ("many_regions", "overlap"):
        run("nvcc", "-O2", "-arch=native", HERE / f"{name}.cu", "-o", name, "-ldl")
    for what, *command in [
        ("a region around each kernel of 20 µs", "./many_regions", 50_000, 18),
        ("a region around each empty kernel", "./many_regions", 400_000, 0),
        ("kernels of 10 ms beside host work", "./overlap", 100, 10),
        ("kernels of 2 ms beside host work", "./overlap", 500, 2),
    ]:
        yield slowdown(
            f"Slowdown with {what}", [*_on_one_core(), *command], _own_timing, pairs=5, target_percent=1
        )


def _cpu_seconds(pid):
    # The clock of a whole process, as clock_getcpuclockid(3) names it. /proc counts in 10 ms steps.
    return time.clock_gettime(~pid << 3 | 2)


def sampler(seconds=30):
    """Beside a solver that keeps the GPU busy. One read of the energy counter falls in any 30 s."""
    if not shutil.which("nvidia-smi") or not importlib.util.find_spec("cupy"):
        yield Row("Sampler CPU for each GPU", f"{NO_GPU}, or no CuPy")
        return
    gpus = len(run("nvidia-smi", "-L").stdout.splitlines())
    solver = [sys.executable, HERE.parent / "examples/euler.py", "--gpu", "--cells=8192", "--steps=1000000"]
    with subprocess.Popen([*HPCENERGY, "-q", "run", "--", "timeout", str(seconds + 6), *solver]):
        time.sleep(5)
        (pid,) = samplers_of(Path.cwd())
        before = _cpu_seconds(pid)
        time.sleep(seconds)
        percent, mib = 100 * (_cpu_seconds(pid) - before) / seconds / gpus, status_mib(pid, "VmHWM")
    yield Row("Sampler CPU for each GPU", f"{percent:.2f}% of a core", "under 0.3%", percent < 0.3)
    yield Row("Sampler memory with NVML", f"{mib:.1f} MiB", "under 40 MiB", mib < 40)
