"""Costs on any node: the time added to a job, the hook's time and memory, and the sampler count."""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import HERE, HPCENERGY, INCLUDE, Row, run, samplers_of, status_mib

REPEATS = 7


def _peers(launch):
    """perun is started in each rank and needs a Python script. CodeCarbon wraps the launcher."""
    if perun := shutil.which("perun"):
        yield "perun", [*launch[:3], perun, "monitor", *launch[4:]]
    if codecarbon := shutil.which("codecarbon"):
        yield (
            "CodeCarbon",
            [codecarbon, "monitor", "--offline", "--no-api", "--country-iso-code", "FRA", "--", *launch],
        )


def startup():
    Path("empty.py").touch()
    launch = ["mpiexec", "-n", "2", sys.executable, "empty.py"]
    commands = {"bare": launch, "hpcenergy": [*HPCENERGY, *launch], **dict(_peers(launch))}
    rounds = [{name: run(*command).seconds for name, command in commands.items()} for _ in range(REPEATS)]
    seconds = {name: statistics.median(one[name] for one in rounds) for name in commands}
    bare, ours = seconds.pop("bare"), seconds.pop("hpcenergy")
    what = "Time added to an empty two-rank job" + " on a GPU node" * bool(shutil.which("nvidia-smi"))
    if not seconds:
        yield Row(what, f"{ours - bare:.2f} s; no peer is on PATH", "0.6 s", ours - bare <= 0.6)
        return
    ratio = (ours - bare) / (min(seconds.values()) - bare)
    peers = ", ".join(f"{name} {peer - bare:.2f} s" for name, peer in seconds.items())
    yield Row(
        what, f"{ours - bare:.2f} s, {ratio:.2f} of the fastest ({peers})", "at most 1/3", ratio <= 1 / 3
    )


def _event_cost(*prefix, labels=64):
    return map(float, run(*prefix, "./event_cost", 10_000_000, labels).stdout.split())


def hook():
    run("cc", "-O2", INCLUDE, HERE / "event_cost.c", "-o", "event_cost")
    for mode, budget in (("on the timeline", 10**9), ("past the budget", 0)):
        clock, event, _ = _event_cost(*HPCENERGY, "--no-merge", "--max-events", budget, "run", "--")
        result = f"{event:.1f} ns: a clock read of {clock:.1f} ns plus {event - clock:.1f}"
        yield Row(f"Hook, one event {mode}", result, "plus 25 ns at most", event - clock <= 25)

    *_, bare_kib = _event_cost(labels=10**7)
    *_, kib = _event_cost(*HPCENERGY, "--no-merge", "run", "--", labels=10**7)
    mib = (kib - bare_kib) / 1024
    yield Row("Memory in a rank with 5 million labels", f"{mib:.1f} MiB", "under 8 MiB", mib < 8)


def crowd():
    with subprocess.Popen([*HPCENERGY, "-q", "mpiexec", "-n", "128", "sleep", "6"]):
        time.sleep(5)
        pids = samplers_of(Path.cwd())
        mib = sum(status_mib(pid, "VmHWM") for pid in pids)
    yield Row("Samplers for 128 CPU ranks", f"{len(pids)}, of {mib:.1f} MiB", "1", len(pids) == 1)
