"""The bars of a job's timeline, on the host's side and on the GPU's."""

import numpy as np
import pytest

from hpcenergy.analysis import bars
from hpcenergy.model.recording import GPU_EDGE, Fencing, Replay
from support.synthetic import EPOCH_NS, Recording, ns
from support.traced_jobs import Job, Work, kokkos_in_a_window


def rows_of(rank, regions):
    """Each row's heading and bars. A bar is a name, with ~ if it is estimated, a begin and an end."""
    found, names = bars.call_bars([rank], regions), [*regions.names, *bars.UNSEEN]
    rows = [(heading, []) for heading in found.headings]
    for row, times, _, is_estimated in found.bars:
        for label, (begin, end) in zip(times.labels, times.since(EPOCH_NS), strict=True):
            rows[row][1].append(("~" * is_estimated + names[label], round(begin, 4), round(end, 4)))
    return rows


def test_a_traced_region_lasts_on_the_gpu_for_as_long_as_its_kernels():
    work = [
        Work(name, 300, step + begin, step + begin + 0.4, f"step/{name}_part")
        for step in (1, 2, 8)
        for name, begin in (("a", 0.1), ("b", 0.5))
    ]
    job = Job(10)
    rank = job.process(work, [("step", step, step + 0.01) for step in (1, 2, 8)], windows=[(0, 4)])
    rank.replays = [Replay("GPU-a", "a", "", 1, 1, int(ns(3)), int(ns(4)), "repeated")]
    unseen = [("(replay)", 3, 4), ("(not traced)", 4, 10)]
    assert rows_of(rank, job.regions) == [
        ("GPU", [("step", 1.1, 1.9), ("step", 2.1, 2.9), *unseen]),
        (
            "",
            [("a_part", 1.1, 1.5), ("b_part", 1.5, 1.9), ("a_part", 2.1, 2.5), ("b_part", 2.5, 2.9), *unseen],
        ),
        ("GPU kernels", [("a", 1.1, 1.5), ("b", 1.5, 1.9), ("a", 2.1, 2.5), ("b", 2.5, 2.9), *unseen]),
        ("Host", [("step", 1, 1.01), ("step", 2, 2.01), ("step", 8, 8.01)]),
    ]


def test_a_regions_bar_does_not_reach_over_untraced_time():
    job = Job(10)
    work = [Work("a", 300, begin, begin + 1, "solve") for begin in (1, 7)]
    rank = job.process(work, [("solve", 0, 10)], windows=[(0, 3), (6, 10)])
    assert rows_of(rank, job.regions)[0][1] == [("solve", 1, 2), ("(not traced)", 3, 6), ("solve", 7, 8)]


def test_edges_move_calls_to_the_gpus_time_and_a_call_without_them_is_estimated():
    job = Recording()
    rank = job.rank(0, 0, 10, [("step", 1 + n / 100, 1.001 + n / 100) for n in range(3)], Fencing.HOST_TIME)
    edges = zip(rank.events["time_ns"][[0, 1, 4, 5]], ns([1, 2, 3, 4]), strict=True)
    rank.gpu_edges = np.array([(*times, 7, 0) for times in edges], GPU_EDGE)
    (gpu, on_gpu), (host, on_host) = rows_of(rank, job.regions)
    assert (gpu, host, on_host[1]) == ("GPU", "Host", ("step", 1.01, 1.011))
    (_, *estimated), *timed = sorted(on_gpu, key=lambda bar: bar[0] != "~step")
    assert timed == [("step", 1, 2), ("step", 3, 4)]
    assert estimated == pytest.approx([2, 3], abs=0.02)


def test_a_kokkos_kernel_has_its_bar_on_the_gpu_if_it_was_traced_and_else_on_the_host():
    job = kokkos_in_a_window()
    rank = job.nodes[0].ranks[0]
    assert rows_of(rank, job.regions)[1:] == [
        ("GPU kernels", [("flux", 0.25, 0.75), ("flux", 1.5, 2), ("(not traced)", 2, 10)]),
        ("Host", [("solve", 0, 10)]),
    ]
    rank.gpu_calls, rank.gpu_traces = rank.gpu_calls[:0], []
    assert rows_of(rank, job.regions)[1:] == [("", [("flux", 0.2, 0.21), ("flux", 1.2, 1.21)])]


def test_each_thread_has_a_track():
    job = Recording()
    rank = job.rank(0, 0, 10, [("solve", 1, 9), ("solve/halo", 2, 3), ("save", 4, 5, 3)])
    assert [heading for heading, _ in rows_of(rank, job.regions)] == ["Host", "", "Host, track 2"]


def test_merged_calls_take_the_longest_name_and_a_long_call_keeps_its_bar(monkeypatch):
    monkeypatch.setattr(bars, "MOST_BARS", 50)
    job = Recording()
    short = [one for t in np.arange(100) / 10 for one in (("log", t, t + 0.01), ("step", t + 0.01, t + 0.09))]
    rank = job.rank(0, 0, 24, [*short, ("save", 13, 24)])
    [(_, times, calls, _)] = bars.call_bars([rank], job.regions).bars
    assert len(times) <= 50
    assert (calls.sum(), calls[-1], times.since(EPOCH_NS)[-1]) == (201, 1, (13, 24))
    assert {job.regions.names[label] for label in times.labels[:-1]} == {"step"}
