"""One rank's calls as bars in rows, in few enough bars to draw."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.downsample.launches import launched_kernels, without_regions
from hpcenergy.analysis.regions.calls import calls
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.model.recording import Floats, Ints, Rank, RegionTree

MOST_BARS = 12_000
MOST_ROWS = 10


class Bar(NamedTuple):
    row: int
    begin: float
    end: float
    #: Of several merged calls, the region that took the most time.
    region: int
    calls: int


class CallBars(NamedTuple):
    rank: int
    bars: list[Bar]
    #: Rows beyond MOST_ROWS.
    left_out: int
    #: Whether it launched Kokkos kernels that CUPTI traced. Those have no bars.
    has_launches: bool


def call_bars(
    steps: list[Rank], regions: RegionTree, origin_ns: int, window: tuple[int, int] | None = None
) -> CallBars:
    """Turn one rank's calls into bars, with a row for each depth of each lane.

    ``steps`` is that rank in each job step. Times are seconds from ``origin_ns``.
    """
    launches = [region for rank in steps for region in launched_kernels(rank, regions)]
    found = np.concatenate([calls(without_regions(rank, launches, regions)) for rank in steps])
    if window:
        found = found[(found["end_ns"] > window[0]) & (found["begin_ns"] < window[1])]
    found = found[np.argsort(found["begin_ns"], kind="stable")]
    depths = np.zeros(len(regions), np.int64)
    for depth, level in enumerate(TreeIndex(regions).levels):
        depths[level] = depth
    keys = found["lane"].astype(np.int64) << 32 | depths[found["region"]]
    rows, counts = np.unique(keys, return_counts=True)
    bars: list[Bar] = []
    # The rows with few calls go first, and leave their room to the others.
    order = np.argsort(counts[:MOST_ROWS])
    for done, row in enumerate(order.tolist()):
        own = found[keys == rows[row]]
        begins, ends = ((own[name] - origin_ns) / 1e9 for name in ("begin_ns", "end_ns"))
        bars += _bars(row, begins, ends, own["region"], (MOST_BARS - len(bars)) // (len(order) - done))
    return CallBars(steps[0].number, bars, len(rows) - len(order), bool(launches))


def _bars(row: int, begins: Floats, ends: Floats, regions: Ints, room: int) -> list[Bar]:
    """Fit a row's calls into so many bars, by merging short ones that begin close together."""
    lengths, firsts = ends - begins, np.arange(len(begins))
    if len(begins) > room:
        step = max(ends.max() - begins[0], 1e-9) / (room // 2 - 1)
        firsts = np.flatnonzero((np.diff((begins - begins[0]) // step, prepend=-1) != 0) | (lengths > step))
    bars = []
    for first, after in zip(firsts.tolist(), [*firsts[1:].tolist(), len(begins)], strict=True):
        region = regions[first]
        if after > first + 1:
            distinct, which = np.unique(regions[first:after], return_inverse=True)
            region = distinct[np.bincount(which, lengths[first:after]).argmax()]
        bars.append(Bar(row, float(begins[first]), float(ends[after - 1]), int(region), after - first))
    return bars[:room]
