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
    what = "Slowdown at 50,000 regions a second"
    if not shutil.which("nvidia-smi") or not shutil.which("nvcc"):
        yield Row(what, f"{NO_GPU}, or no nvcc")
        return
    run("nvcc", "-O2", "-arch=native", HERE / "many_regions.cu", "-o", "many_regions", "-ldl")
    command = [*_on_one_core(), "./many_regions", 150_000]
    yield Row("Its rate, bare", run(*command).stdout.partition(" in ")[0])
    yield slowdown(what, command, _own_timing, pairs=3, target_percent=2)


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
