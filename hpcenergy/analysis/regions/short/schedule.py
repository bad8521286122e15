"""What ran on a sensor's device when, in the form that a fit needs.

The words used in this package:

    column  a region that gets a power of its own in the fit; column 0 is the root
    edge    a moment at which one lane of one rank goes from one column to another
    row     the time between two readings, moved earlier by the sensor's delay
    block   a run of rows, of about a second, that keeps its measured energy
    span    a begin and an end, in seconds
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import places, ranges, running_sum, sums_by
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask

#: A stretch of this many sensor periods is measured directly. A shorter one is fitted.
LONG_PERIODS = 10
MOST_COLUMNS = 512

#: Samples on either side of a short stretch, from which its surroundings' power is learnt.
_MARGIN_ROWS = 3
#: Power may drift from block to block, and each block keeps its measured energy.
_BLOCK_ROWS = 50
#: The gap between one long region's end and the next one's start is too brief to be worth a fit.
_NOTICEABLE = 0.005


@dataclass
class Schedule:
    """The edges of all the ranks that share a device, in order of time.

    At each of ``seconds``, one lane left the column ``before`` for the column ``after``; these three have
    the shape (edges,). Every rank begins in the root's column.
    """

    seconds: Floats
    before: Ints
    after: Ints
    #: The region that each column stands for: (columns,).
    regions: Ints
    ranks: int

    def subset(self, edges: Mask | slice) -> Schedule:
        """Return a schedule with only these edges, and the same columns."""
        return Schedule(self.seconds[edges], self.before[edges], self.after[edges], self.regions, self.ranks)

    def scatter(self, cells: Ints, weights: Floats | None, count: int) -> Floats:
        """Add up the edges by column and cell, as an array (columns, count).

        Each edge falls in one of ``cells`` (edges,). It adds its weight, or 1, to the column that it enters
        and takes the same from the column that it leaves, divided by the number of ranks. A running sum
        along the cells so gives each column's share of the device.
        """
        size = len(self.regions) * count
        entering, leaving = (
            sums_by(side * count + cells, weights, size) for side in (self.after, self.before)
        )
        entering -= leaving
        return entering.reshape(-1, count) / self.ranks

    def occupancy(self, spans: Floats) -> Floats:
        """Return each column's seconds in each of the sorted ``spans`` (spans, 2), as (columns, spans)."""
        bounds = spans.ravel()
        earlier = self.subset(slice(np.searchsorted(self.seconds, bounds[-1])))
        cells = places(bounds, earlier.seconds)
        held = np.cumsum(earlier.scatter(cells, None, len(bounds)), axis=1)
        held[ROOT] += 1
        since_edges = earlier.scatter(cells, bounds[cells] - earlier.seconds, len(bounds))
        return held[:, ::2] * np.diff(spans)[:, 0] + since_edges[:, 1::2]

    def power(self, watts: Floats) -> Floats:
        """Return the device's power after each edge (edges,), if the columns draw ``watts`` (columns,)."""
        return float(watts[ROOT]) + np.cumsum(watts[self.after] - watts[self.before]) / self.ranks


def build(timelines: list[Timeline], ranks: int) -> tuple[Schedule, Mask]:
    """Merge the timelines into one schedule, and say which regions have a column (regions,).

    A region that was not fenced, or is not among the longest, shares its parent's column.
    """
    tree = timelines[0].tree
    exclusive = np.sum([timeline.own_seconds for timeline in timelines], axis=0)
    exclusive[np.any([timeline.mostly_unfenced for timeline in timelines], axis=0)] = 0
    exclusive[ROOT] = np.inf
    regions = np.sort(np.argsort(-exclusive, kind="stable")[: min(MOST_COLUMNS, np.count_nonzero(exclusive))])
    column = np.full(tree.size, -1, np.int32)
    column[regions] = np.arange(len(regions))
    modelled = column >= 0
    for level in tree.levels:
        column[level] = np.where(modelled[level], column[level], column[tree.parents[level]])

    seconds, before, after = map(
        np.concatenate, zip(*(timeline.changes(column) for timeline in timelines), strict=True)
    )
    schedule = Schedule(seconds, before, after, regions, ranks)
    if (seconds[1:] < seconds[:-1]).any():
        order = np.argsort(seconds, kind="stable")
        schedule = Schedule(seconds[order], before[order], after[order], regions, ranks)
    return schedule, modelled


def blocks(schedule: Schedule, bounds: Floats, usable: Mask, period: float) -> Ints:
    """Cut the time around short stretches into blocks (blocks, 2): the first row, and one past the last.

    Row n lies between ``bounds[n]`` and ``bounds[n + 1]``, and is left out unless ``usable[n]``.
    """
    lengths = np.diff(schedule.seconds)
    short = running_sum(np.where(lengths < LONG_PERIODS * period, lengths, 0))
    busy = np.diff(np.interp(bounds, schedule.seconds, short)) > _NOTICEABLE * period
    wanted = usable & (np.convolve(busy, np.ones(2 * _MARGIN_ROWS + 1))[_MARGIN_ROWS:-_MARGIN_ROWS] > 0)

    runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
    runs = runs[np.diff(runs)[:, 0] > 1]
    rows = np.diff(runs)[:, 0]
    pieces = np.maximum(np.rint(rows / _BLOCK_ROWS).astype(int), 1)
    run = np.repeat(np.arange(len(runs)), pieces)
    piece = ranges(np.zeros_like(pieces), pieces)[:, None] + np.array([0, 1])
    return np.asarray(runs[run, :1] + piece * rows[run, None] // pieces[run, None])
