"""Jobs of a chosen time and power, for testing what sets runs side by side."""

import copy
import functools
import json

import numpy as np

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.cli import main
from hpcenergy.render.text import compare_table, grids
from support.shapes import RESULTS, assert_is
from support.synthetic import Recording, cpu, estimate, gpu, sensor


def recording(seconds, gpus=1, ranks=None, gpu_watts=200, cpu_watts=100, ram_watts=20, calls=(), **job):
    """``cpu_watts=None`` makes the CPU an estimate. Other keywords describe the job."""
    times = np.arange(-1, seconds + 1, 0.05)
    sensors = [gpu(f"GPU-{n}", users=(n,), power=(times, gpu_watts)) for n in range(gpus)]
    sensors.append(
        cpu(energy=(times, 1000 + cpu_watts * times)) if cpu_watts else estimate(50, 100, 150, seconds)
    )
    sensors.append(sensor("n1:ram0", "ram", ["ram:0"], "rapl", energy=(times, 1000 + ram_watts * times)))
    made = Recording(**job)
    return made.node([made.rank(n, 0, seconds, calls) for n in range(ranks or gpus)], sensors)


@functools.cache
def _summary(**options):
    return recording(10, calls=[("solve", 1, 9), ("solve/blink", 2, 2.001)], **options).summary()


def run(name="run.h5", time=1.0, power=1.0, begin=0, job=(), **options):
    """A run of 10 s, stretched by factors for time and power, which is quicker than analysing each."""
    summary = copy.deepcopy(_summary(**options))
    summary["job"] |= {"begin_epoch_seconds": begin, **dict(job)}
    for part in [summary["job"], *summary["regions"]]:
        part["seconds"] *= time
    parts = [summary["energy_as_read"], *(part["energy"] for part in [summary, *summary["regions"]])]
    figures = [*(one["joules"] for one in summary["sensors"]), *(f for part in parts for f in part.values())]
    for figure in filter(None, figures):
        figure |= {key: figure[key] * time * power for key in ("value", "low", "high")}
    return RunSummary(name, summary)


def command(capsys, *words, status=0):
    """What the command prints to stdout and to stderr."""
    assert main.run([str(word) for word in words]) == status
    return capsys.readouterr()


def as_json(capsys, *words, status=0):
    return assert_is(
        json.loads(command(capsys, *words, "--format", "json", status=status).out), RESULTS[words[0]]
    )


def noisy(count, time=1.0, power=1.0, noise=0.01, seed=0, **options):
    factors = np.exp(np.random.default_rng(seed).normal(0, noise, (count, 2))).tolist()
    return [run(f"{n:02}.h5", time * a, power * b, n, **options) for n, (a, b) in enumerate(factors)]


def ran(*files, **more):
    """A job's provenance. Each file is its role, its path and its identity."""
    known = [{"role": role, "path": path, "id": identity, "written": False} for role, path, identity in files]
    empty = {"git_commit": None, "user": "ada", "account": None, "job_name": None, "modules": []}
    return empty | {"files": known, "variables": {}, "is_nested": False} | more


def compare_text(result, show_all=False):
    return grids.as_text(compare_table.blocks(result, show_all))
