"""One rank's calls as rows of bars: when the host made them, and when a GPU did their work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.downsample import launched_kernels, without_regions
from hpcenergy.analysis.intervals import Intervals, union_of
from hpcenergy.analysis.regions.calls import calls, calls_and_edges
from hpcenergy.analysis.regions.gpu_side import events_on_gpu
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.model.recording import ROOT, Ints, Mask, Rank, RegionTree, Rows

MOST_BARS = 150_000
#: The tracks, from the top down.
GPU, KERNELS, HOST = _TRACKS = "GPU", "GPU kernels", "Host"
_MOST_ROWS = {GPU: 5, KERNELS: 1, HOST: 10}
#: The kinds of time in which a trace does not show what the GPU does.
UNSEEN = "(not traced)", "(replay)"
#: Kernels that wait in a queue follow each other more closely than this.
_REST_NS = 10_000


class Place(NamedTuple):
    """A row of the plot. ``track`` is a position in ``_TRACKS``."""

    track: int
    lane: int = 0
    depth: int = 0


class Bars(NamedTuple):
    """Bars of one row, in order of their start."""

    row: int
    #: In nanoseconds. The label is the region that took the most time. ``UNSEEN`` follows the last region.
    times: Intervals
    #: How many calls each bar stands for.
    calls: Ints
    #: Whether their times on the GPU are estimated from those of other calls.
    is_estimated: bool


class CallBars(NamedTuple):
    rank: int
    #: For each row, the name of the track that begins there, or nothing.
    headings: list[str]
    bars: list[Bars]
    #: The count of rows that had no room.
    left_out: int


#: Some calls of a row, and whether their times are estimated.
_Found = Iterator[tuple[Place, bool, Intervals]]


def call_bars(steps: list[Rank], regions: RegionTree, window: tuple[int, int] | None = None) -> CallBars:
    """Turn one rank's calls into bars. ``steps`` is that rank in each job step."""
    tree = TreeIndex(regions)
    found: dict[tuple[Place, bool], list[Intervals]] = {}
    for rank in steps:
        # On the host, a traced Kokkos kernel is only its launch.
        on_host = calls(without_regions(rank, launched_kernels(rank, regions), regions))
        on_gpu = _traced(rank, on_host, tree) if rank.gpu_traces else _timed_by_edges(rank, tree)
        for place, is_estimated, times in (*on_gpu, *_by_place(HOST, on_host, tree)):
            if window:
                times = times.subset((times.ends > window[0]) & (times.begins < window[1]))
            if len(times):
                found.setdefault((place, is_estimated), []).append(times)
    places = sorted({place for place, _ in found})
    rows = [
        place
        for track, name in enumerate(_TRACKS)
        for place in [one for one in places if one.track == track][: _MOST_ROWS[name]]
    ]
    kept = [(key, Intervals.joined(parts)) for key, parts in found.items() if key[0] in rows]
    bars, room = [], MOST_BARS
    # The rows with few calls go first, and leave their room to the others.
    for done, ((place, is_estimated), times) in enumerate(sorted(kept, key=lambda one: len(one[1]))):
        bars.append(Bars(rows.index(place), *_merged(times, room // (len(kept) - done)), is_estimated))
        room -= len(bars[-1].times)
    return CallBars(steps[0].number, _headings(rows), bars, len(places) - len(rows))


def _headings(rows: list[Place]) -> list[str]:
    """Name the first row of each lane."""
    headings, lanes = [], [0] * len(_TRACKS)
    for row, (track, lane, _) in enumerate(rows):
        is_first = row == 0 or rows[row - 1][:2] != (track, lane)
        lanes[track] += is_first
        headings.append((_TRACKS[track] + f", track {lanes[track]}" * (lanes[track] > 1)) * is_first)
    return headings


def _by_place(track: str, found: Rows, tree: TreeIndex, is_estimated: bool = False) -> _Found:
    """Give calls a row for each depth of each lane."""
    for depth, level in enumerate(tree.levels):
        here = found[np.isin(found["region"], level)]
        for lane in np.unique(here["lane"]).tolist():
            own = here[here["lane"] == lane]
            times = Intervals(own["begin_ns"], own["end_ns"], own["region"].astype(np.intp))
            yield Place(_TRACKS.index(track), lane, depth), is_estimated, times


def _timed_by_edges(rank: Rank, tree: TreeIndex) -> _Found:
    """Give the calls at the times at which the rank's first GPU came to them."""
    if not (len(rank.gpu_edges) and len(rank.events)):
        return
    edges = rank.gpu_edges[rank.gpu_edges["gpu"] == rank.gpu_edges["gpu"].min()]
    events, is_known = events_on_gpu(rank, tree, edges[np.argsort(edges["time_ns"], kind="stable")])
    found, begins, ends = calls_and_edges(replace(rank, events=events))
    is_timed = is_known[begins] & is_known[ends] & (ends >= 0)
    yield from _by_place(GPU, found[is_timed], tree)
    yield from _by_place(GPU, found[~is_timed], tree, is_estimated=True)


def _traced(rank: Rank, on_host: Rows, tree: TreeIndex) -> _Found:
    """Give the kernels of the rank's first GPU, below the regions that launched them.

    A trace does not say which call of a region launched a kernel. So a region's bar runs from kernel to
    kernel, and ends at another region's kernel, at unseen time, or at a rest in which the host begins
    a new call.
    """
    tracks = [n for n, trace in enumerate(rank.gpu_traces) if trace.gpu == rank.gpu_traces[0].gpu]
    traces, work = (
        [rank.gpu_traces[n] for n in tracks],
        rank.gpu_calls[np.isin(rank.gpu_calls["track"], tracks)],
    )
    launchers = work["region"].astype(np.intp)
    names = np.where(tree.is_kokkos_work[launchers], launchers, work["name"])
    kernels = Intervals(work["time_ns"], work["end_ns"], names)
    traced = union_of(span for one in traces for span in one.windows)
    traced = traced.without(union_of(span for one in traces for span in one.lost))
    replays = union_of((one.begin_ns, one.end_ns) for one in rank.replays).without(kernels)
    untraced = union_of(one.life for one in traces).without(traced, kernels, replays)
    unseen = Intervals.joined([untraced.labelled(tree.size), replays.labelled(tree.size + 1)])
    yield Place(_TRACKS.index(KERNELS)), False, Intervals.joined([kernels, unseen])

    rested_since = np.append(rank.begin_ns, np.maximum.accumulate(kernels.ends))[:-1]

    def follows(moments: Ints) -> Mask:
        """Mark the kernels before which the GPU rested at any of these moments."""
        moments = np.sort(moments)
        return moments.searchsorted(rested_since) < moments.searchsorted(kernels.begins)

    for depth, level in enumerate(tree.levels[: _MOST_ROWS[GPU]]):
        is_here = np.isin(np.arange(tree.size), level) & ~tree.is_kokkos_work
        nearest = tree.nearest(is_here)
        owners = np.where(is_here[nearest], nearest, ROOT)[launchers]
        if not owners.any():
            continue
        is_new = follows(on_host["begin_ns"][is_here[on_host["region"]]])
        is_new &= kernels.begins - rested_since > _REST_NS
        firsts = np.flatnonzero(is_new | follows(unseen.begins) | (np.diff(owners, prepend=-1) != 0))
        runs = Intervals(kernels.begins[firsts], np.maximum.reduceat(kernels.ends, firsts), owners[firsts])
        times = Intervals.joined([runs.subset(runs.labels != ROOT), unseen])
        yield Place(_TRACKS.index(GPU), 0, depth), False, times


def _merged(times: Intervals, room: int) -> tuple[Intervals, Ints]:
    """Fit a row's calls into so many bars, by merging short ones that begin close together."""
    if len(times) <= room:
        return times, np.ones(len(times), int)
    step = max(times.ends.max() - times.begins[0], 1) / (room // 2 - 1)
    is_first = (np.diff((times.begins - times.begins[0]) // step, prepend=-1) != 0) | (times.lengths > step)
    firsts = np.flatnonzero(is_first)
    pairs, which = np.unique(np.cumsum(is_first) << 32 | times.labels, return_inverse=True)
    pairs = pairs[np.lexsort((-sums_by(which, times.lengths.astype(float), len(pairs)), pairs >> 32))]
    regions = pairs[np.diff(pairs >> 32, prepend=0) != 0] & 0xFFFFFFFF
    merged = Intervals(times.begins[firsts], np.maximum.reduceat(times.ends, firsts), regions)
    return merged, np.diff(firsts, append=len(times))
