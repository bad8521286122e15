"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).absolute().parent
HPCENERGY = [sys.executable, "-m", "hpcenergy"]
INCLUDE = f"-I{HERE.parent / 'launch/include'}"


class Row(NamedTuple):
    what: str
    result: str
    target: str = ""
    met: bool | None = None


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    stdout: str


def run(*words, **options):
    """Wall time, and the peak memory of the largest process."""
    with open("stdout.txt", "w+") as stdout, open("stderr.txt", "w+") as stderr:
        begin = time.perf_counter()
        process = subprocess.Popen(list(map(str, words)), stdout=stdout, stderr=stderr, **options)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - begin
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{words} failed:\n{Path('stderr.txt').read_text()}")
    return Run(seconds, usage.ru_maxrss / 1024, Path("stdout.txt").read_text())


def slowdown(what, command, seconds_in, pairs, target_percent, options=()):
    """Bare and recorded runs take turns going first. ``seconds_in`` reads the program's own timing."""
    percents = []
    for pair in range(pairs):
        order = [[], [*HPCENERGY, "-q", *options, "run", "--"]][:: 1 if pair % 2 else -1]
        seconds = {bool(prefix): seconds_in(run(*prefix, *command).stdout) for prefix in order}
        percents.append(100 * (seconds[True] / seconds[False] - 1))
    mean, error = statistics.mean(percents), 2 * statistics.stdev(percents) / pairs**0.5
    result = f"{mean:+.2f}% ± {error:.2f} over {pairs} pairs"
    print(what, *(f"{percent:+.2f}%" for percent in percents), file=sys.stderr)
    return Row(what, result, f"under {target_percent}%", mean < target_percent)


def short_kernels():
    """The program of that name, which is built here if need be."""
    if not os.path.exists("short_kernels"):
        run("nvcc", "-O2", "-arch=native", HERE / "short_kernels.cu", "-o", "short_kernels", "-ldl")
    return "./short_kernels"


def against_solo(summary, solo, prefix=""):
    """The powers of its four kernels in one job, against those of a job that ran each alone."""
    watts = {entry["name"].partition("(")[0]: entry["watts"] for entry in summary["kernels"]}
    for region in solo["regions"]:
        if name := region["path"][0].partition("solo ")[2]:
            alone, found = region["energy"]["gpu"]["value"] / region["seconds"], watts[name]
            result = "{value:.0f} W ({low:.0f} to {high:.0f}), {resolution}".format_map(found)
            is_near = abs(found["value"] - alone) < max(0.05 * alone, 15)
            yield Row(f"{prefix}{name}, {alone:.0f} W alone", result, "5% or 15 W", is_near)


def samplers_of(folder):
    """The pids of the samplers that record into this folder."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_text().split("\0")
        except OSError:
            continue
        if len(words) > 5 and words[3].endswith("sampler/main.py") and str(folder) in words[5]:
            pids.append(int(process.name))
    return pids


def status_mib(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field + ":")) / 1024
