"""Made-up recordings of jobs whose kernels were traced, with times in seconds."""

import numpy as np

from hpcenergy.model.recording import (
    EVENT,
    GPU_CALL,
    GPU_COPY_KIND,
    GPU_KERNEL_KIND,
    ROOT,
    TOTAL,
    Edge,
    GpuTrack,
)
from support.synthetic import gpu, ns, one_rank, steady


def track(windows=((0, 10),), lost=(), name="GPU-a"):
    def spans(pairs):
        return [tuple(ns(pair).tolist()) for pair in pairs]

    return GpuTrack(name, *spans([(0, 10)]), spans(windows), spans(lost))


def call(name, begin, end, stream=7, track=0, in_solve=False):
    return name, begin, end, stream, track, in_solve


def traced(calls, *tracks):
    """A job of 10 s, all in the region "solve". A call whose name starts with "copy" is a copy."""
    job = one_rank(10, gpu(power=steady(300, 10)), calls=[("solve", 0, 10)], notes={"gpu_trace": ["cupti"]})
    rows = []
    for name, begin, end, stream, position, in_solve in sorted(calls, key=lambda one: one[1]):
        named = job.regions.add(ROOT, name, GPU_COPY_KIND if name.startswith("copy") else GPU_KERNEL_KIND)
        rows.append(
            (ns(begin), ns(end), job.region("solve") if in_solve else ROOT, named, 0, position, stream, 0)
        )
    rank = job.nodes[0].ranks[0]
    rank.gpu_calls, rank.gpu_tracks = np.array(rows, GPU_CALL), list(tracks or [track()])
    return job


def kokkos_in_a_window():
    """The kernel "flux" is traced twice in the first 2 s, and then counted 8 times."""
    job = traced([call("_Z6launchv", at, at + 0.5) for at in (0.25, 1.5)], track([(0, 2)]))
    rank, flux = job.nodes[0].ranks[0], job.regions.add(job.region("solve"), "flux", "parallel_for")
    rank.gpu_calls["region"], rank.gpu_calls["starts_call"] = flux, 1
    edges = [(0.2, Edge.BEGIN), (0.21, Edge.END), (1.2, Edge.BEGIN), (1.21, Edge.END)]
    rank.events = np.insert(
        rank.events, 1, np.array([(ns(at), flux, 0, edge, 0) for at, edge in edges], EVENT)
    )
    rank.totals = np.array([(ns(2), ROOT, 0, 0, 0, 0), (ns(10), flux, 8, 0, 0, 0)], TOTAL)
    return job
