"""Recordings of CUDA kernels on a known schedule, from an H100 80GB HBM3 and an H200.

Each kernel was fenced, and each region is one scenario. The files hold NVML's sample buffer, its
energy counter and the calls, with times rounded to microseconds and mostly stored as differences.
"""

import functools
from pathlib import Path

import numpy as np

from support.synthetic import Recording, gpu, visible

#: Each kernel's mean watts when it ran alone, the first half second left out.
SOLO_WATTS = {
    "h100": {"fma": 622, "triad": 503, "fma32": 492, "gather": 332, "spin": 113},
    "h200": {"fma": 645, "triad": 669, "fma32": 512, "gather": 358, "spin": 125},
}
RESPONSE = {"power": {"delay_ms": 3.8, "tau_ms": 13.5}}


@functools.cache
def arrays(name):
    with np.load(Path(__file__).parents[1] / f"data/known-loads/{name}.npz") as file:
        return dict(file)


def calls(name):
    data = arrays(name)
    scenarios, kernels = data["region_us"] / 1e6, data["kernel_us"].cumsum().reshape(-1, 2) / 1e6
    parents = data["region_names"][np.searchsorted(scenarios[:, 0], kernels.mean(axis=1)) - 1]
    paths = [
        f"{parent}/{kernel}"
        for parent, kernel in zip(parents, data["kernel_names"][data["kernels"]], strict=True)
    ]
    spans = [*scenarios.tolist(), *kernels.tolist()]
    return [(str(path), *span) for path, span in zip([*data["region_names"], *paths], spans, strict=True)]


def power(name):
    return arrays(name)["power_us"].cumsum() / 1e6, arrays(name)["power_mw"] / 1e3


def counter(name):
    return arrays(name)["counter_us"] / 1e6, arrays(name)["counter_mj"] / 1e3


@functools.cache
def summary(name, with_response=True):
    seconds, _ = samples = power(name)
    recording = Recording()
    sensor = gpu(power=samples, details={"response": RESPONSE} if with_response else {})
    return recording.node(
        [recording.rank(0, 0, seconds[-1], calls(name), gpus=visible("GPU-a"))], [sensor]
    ).summary()
