"""Made-up recordings of jobs whose kernels were traced, with times in seconds."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.analysis.summary.replays import read_replays
from hpcenergy.model.recording import (
    EVENT,
    GPU_CALL,
    GPU_COPY_KIND,
    GPU_KERNEL_KIND,
    ROOT,
    TOTAL,
    Edge,
    GpuTrace,
)
from support.shapes import RESULTS, assert_is
from support.simulation import IDLE_WATTS, readings
from support.synthetic import Recording, gpu, ns, one_rank, steady


def track(windows=((0, 10),), lost=(), name="GPU-a", life=(0, 10)):
    def spans(pairs):
        return [tuple(ns(pair).tolist()) for pair in pairs]

    return GpuTrace(name, *spans([life]), spans(windows), spans(lost))


def call(name, begin, end, stream=7, track=0, in_solve=False):
    return name, begin, end, stream, track, in_solve


def traced(calls, *tracks):
    """A job of 10 s, all in the region "solve". A call whose name starts with "copy" is a copy."""
    job = one_rank(10, gpu(power=steady(300, 10)), calls=[("solve", 0, 10)], notes={"gpu_trace": ["cupti"]})
    rows = []
    for name, begin, end, stream, position, in_solve in sorted(calls, key=lambda one: one[1]):
        named = job.regions.add(ROOT, name, GPU_COPY_KIND if name.startswith("copy") else GPU_KERNEL_KIND)
        rows.append(
            (ns(begin), ns(end), job.region("solve") if in_solve else ROOT, named, 0, position, stream, 0, 0)
        )
    rank = job.nodes[0].ranks[0]
    rank.gpu_calls, rank.gpu_traces = np.array(rows, GPU_CALL), list(tracks or [track()])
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


IDLE, OUTSIDE, UNTRACED = "(idle between kernels)", "(before and after the kernels)", "(not traced)"


class Work(NamedTuple):
    """One call on a GPU, whether or not it is traced."""

    name: str
    watts: float
    begin: float
    end: float
    #: The path of the region that launched it.
    region: str = ""
    gpu: str = "GPU-a"
    is_kokkos: bool = False
    blocks: int = 100


def loop(kernels, begin, end, rest=2e-6, seed=None, **fields):
    """Run ``kernels``, which has (milliseconds, watts) by name, in a cycle or else in a seed's random order.

    A name may start with the path of its region."""
    rng, names, work = np.random.default_rng(seed), list(kernels), []
    for path in itertools.cycle(names):
        if seed is not None:
            path = names[rng.integers(len(names))]
        (region, _, name), (milliseconds, watts) = path.rpartition("/"), kernels[path]
        if begin + milliseconds / 1e3 > end:
            break
        work.append(Work(name, watts, begin, begin + milliseconds / 1e3, region, **fields))
        begin = work[-1].end + rest
    return work


def launches(work):
    """A host's call of each kernel's region, which lasts a microsecond."""
    return [(one.region, one.begin - 3e-6, one.begin - 2e-6) for one in work]


def _inside(spans, moment):
    return any(begin <= moment < end for begin, end in spans)


class Job(Recording):
    """A job whose true work is known. Add its processes, and then ``finish`` each node."""

    def __init__(self, seconds, **job):
        super().__init__(**{"kernels": True} | job)
        self.seconds, self.work = seconds, []
        self.files, self._processes = [self.job], []

    def untraced(self, work, regions=(), life=None, status=None, **fields):
        notes = {"gpu_trace": [status]} if status else {}
        number = sum(len(node.ranks) for node in self.nodes) + len(self._processes)
        rank = self.rank(number, *(life or (0, self.seconds)), regions, notes=notes, **fields)
        self._processes.append((rank, list(work)))
        self.work += work
        return rank

    def process(self, work, regions=(), windows=None, lost=(), first_launch=1, life=None, **fields):
        """Add a traced rank. With a ``first_launch`` of None its kernels have no numbers, as in graphs."""
        work, life = sorted(work, key=lambda one: one.begin), life or (0, self.seconds)
        rank, windows = self.untraced(work, regions, life, "cupti", **fields), windows or [life]
        gpus = sorted({one.gpu for one in work})
        numbers = {name: itertools.count(first_launch or 0, first_launch is not None) for name in gpus}
        rows, events, counted = [], [], []
        for one in work:
            is_copy, is_open = one.name.startswith("copy"), _inside(windows, one.begin)
            launch = 0 if is_copy else next(numbers[one.gpu]) % 2**32
            region = self.region(one.region) if one.region else ROOT
            if one.is_kokkos:
                region = self.regions.add(region, one.name, "parallel_for")
                if is_open:
                    events.append((ns(one.begin - 1e-6), region, 0, Edge.BEGIN, 0))
                    events.append((ns(one.begin - 5e-7), region, 0, Edge.END, 0))
                else:
                    counted.append(region)
            if is_open and not _inside(lost, one.begin):
                symbol = "_Z6launchv" if one.is_kokkos else one.name
                name = self.regions.add(ROOT, symbol, GPU_COPY_KIND if is_copy else GPU_KERNEL_KIND)
                times = ns(one.begin), ns(one.end)
                rows.append((*times, region, name, launch, gpus.index(one.gpu), 7, one.is_kokkos, one.blocks))
        rank.gpu_calls = np.array(rows, GPU_CALL)
        used, rank.gpu_calls["track"] = np.unique(rank.gpu_calls["track"], return_inverse=True)
        rank.gpu_traces = [track(windows, lost, gpus[number], life) for number in used]
        rank.events = np.append(rank.events, np.array(events, EVENT))
        rank.events = rank.events[np.argsort(rank.events["time_ns"], kind="stable")]
        counts = zip(*np.unique(counted, return_counts=True), strict=True)
        rank.totals = np.array([(ns(life[1]), *count, 0, 0, 0) for count in counts], TOTAL)
        return rank

    def draw(self, work):
        """Let the last process's GPU also draw power for this, which is not the program's work."""
        self._processes[-1][1].extend(work)

    def finish(self, host="n1", unread=(), more=()):
        """Make a node of the processes so far. Each GPU has a sensor, unless it is ``unread``."""
        names = sorted({one.gpu for _, work in self._processes for one in work} - set(unread))
        ranks, sensors = [rank for rank, _ in self._processes], [self._sensor(name) for name in names]
        self._processes = []
        return self.node(ranks, [*sensors, *more], host)

    def _sensor(self, name):
        """Kernels that run at once draw the mean of their watts."""
        each = [[one for one in work if one.gpu == name] for _, work in self._processes]
        watts, begins, ends = np.array([one[1:4] for work in each for one in work]).T
        edges, places = np.unique(np.concatenate([begins, ends, [0, self.seconds]]), return_inverse=True)

        def running(values):
            return np.cumsum(np.bincount(places, np.concatenate([values, -values, [0, 0]])))

        count = running(np.ones(len(watts)))
        power = np.where(count > 0, running(watts) / np.maximum(count, 1), IDLE_WATTS)
        return gpu(
            name,
            [position for position, work in enumerate(each) if work],
            power=readings(np.random.default_rng(0), edges, power, 0.0038, 0.0135, 0.005),
            details={"response": {"power": {"delay_ms": 3.8, "tau_ms": 13.5}}, "idle_watts": IDLE_WATTS},
            limit_watts=700,
            name="H200",
        )

    def truth(self, name):
        """The calls, seconds and joules of a kernel, or of those that a region launched itself."""
        work = [one for one in self.work if name in (one.name, one.region)]
        lengths = np.array([one.end - one.begin for one in work])
        return len(work), lengths.sum(), lengths @ [one.watts for one in work]

    def summary(self, scope="job", gpus=None, powers_of=None):
        replays = read_replays(self.nodes, self.files)
        if powers_of:
            replays.powers = read_replays(powers_of.nodes, powers_of.files).powers
        summarizer = Summarizer(self.files, self.regions, scope, gpus, replays)
        for node in self.nodes:
            summarizer.add(node)
        return assert_is(summarizer.result(), RESULTS["summarize"])

    def tables(self, **options):
        """Return the summary, its kernels by name and its regions by path, having checked their sums."""
        summary = self.summary(**options)
        kernels = {entry["name"]: entry for entry in summary["kernels"]}
        regions = {"/".join(entry["path"]): entry for entry in summary["regions"]}
        if whole := summary["energy"]["gpu"]:
            of_regions = [summary["outside_regions"], *(one["self_energy"] for one in regions.values())]
            for parts in ([one["joules"] for one in kernels.values()], [one["gpu"] for one in of_regions]):
                assert sum(part["value"] for part in parts if part) == pytest.approx(whole["value"], rel=1e-5)
                assert all(0 <= part["low"] <= part["value"] <= part["high"] for part in parts if part)
        return summary, kernels, regions


def is_sure(figure):
    return figure["basis"] == "measured" and figure.get("resolution") != "unresolved"


def warning(summary, code):
    """The message of the warnings with this code, or nothing."""
    return " ".join(one["message"] for one in summary["warnings"] if one["code"] == code)
