"""What ran on a sensor's device when, in the form that a fit needs.

The words used in this package:

    column  a region that gets a power of its own in the fit; column 0 is the root
    edge    a moment at which one lane of one rank goes from one column to another
    stay    the time from an edge to that lane's next one
    row     the time between two readings, moved earlier by the sensor's delay
    block   a run of rows, of about a second, that keeps its measured energy
    span    a begin and an end, in seconds
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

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


class Stays(NamedTuple):
    """Some stays: the column, the begin and the length in seconds of each, as (stays,)."""

    columns: Ints
    begins: Floats
    lengths: Floats

    @property
    def ends(self) -> Floats:
        """When each stay ends."""
        return self.begins + self.lengths

    def subset(self, which: Mask | Ints) -> Stays:
        """Return only these stays."""
        return Stays(self.columns[which], self.begins[which], self.lengths[which])

    def reaching(self, spans: Floats) -> Stays:
        """Return the stays that reach into the sorted ``spans`` (spans, 2)."""
        next_begins = np.append(spans[:, 0], np.inf)[places(spans[:, 1], self.begins)]
        return self.subset(np.flatnonzero(next_begins < self.ends))


def seconds_in(spans: Floats, begins: Floats, ends: Floats) -> Floats:
    """Return how much of the time from each of ``begins`` to its end lies in the sorted ``spans``."""
    bounds, elapsed = spans.ravel(), running_sum(np.diff(spans)[:, 0]).repeat(2)[1:-1]
    return np.asarray(np.interp(ends, bounds, elapsed) - np.interp(begins, bounds, elapsed))


@dataclass
class Schedule:
    """The edges of all the ranks that share a device, in order of time.

    At each of ``seconds``, one lane left the column ``before`` for the column ``after``, where it
    stayed for one of ``lengths``. These four have the shape (edges,). Every rank begins in the root's column.
    """

    seconds: Floats
    before: Ints
    after: Ints
    lengths: Floats
    #: The region that each column stands for: (columns,).
    regions: Ints
    ranks: int

    def subset(self, edges: Mask | Ints | slice) -> Schedule:
        """Return a schedule with only these edges, and the same columns."""
        before, after = self.before[edges], self.after[edges]
        return Schedule(self.seconds[edges], before, after, self.lengths[edges], self.regions, self.ranks)

    def stays(self, edges: Ints) -> Stays:
        """Return the stays that begin at these edges."""
        return Stays(self.after[edges], self.seconds[edges], self.lengths[edges])

    def shares(self, seconds: Floats) -> Floats:
        """Return each column's share of the device just before the sorted ``seconds``: (columns, times)."""
        count = len(seconds) + 1
        return self._shares(*self._keys(places(seconds, self.seconds), count), count)[:, :-1]

    def occupancy(self, spans: Floats) -> tuple[Floats, Floats]:
        """Return each column's seconds in each of the sorted ``spans`` (spans, 2), and its share of the
        device as each begins. Both are (columns, spans)."""
        bounds = spans.ravel()
        earlier = self.subset(slice(np.searchsorted(self.seconds, bounds[-1])))
        cells = places(bounds, earlier.seconds)
        keys = earlier._keys(cells, len(bounds))
        shares = self._shares(*keys, len(bounds))[:, ::2]
        since_edges = self._net(*keys, len(bounds), bounds.take(cells) - earlier.seconds)
        return shares * np.diff(spans)[:, 0] + since_edges[:, 1::2], shares

    def power(self, watts: Floats, edges: Ints, extra_watts: Floats) -> Floats:
        """Return the device's power before the first edge and after each, as (edges + 1,).

        The columns draw ``watts`` (columns,). The stays that begin at ``edges`` draw ``extra_watts`` more.
        """
        each, steps = watts / self.ranks, np.empty(len(self.seconds) + 1)
        steps[0] = watts[ROOT]
        np.subtract(each.take(self.after), each.take(self.before), out=steps[1:])
        # A stay ends at the next edge, unless other lanes' edges come between. Rounding may delay its end.
        lasts, ends = edges + 1, self.seconds[edges] + self.lengths[edges] - 1e-9
        later = self.seconds[lasts] < ends
        lasts[later] = np.searchsorted(self.seconds, ends[later])
        steps[edges + 1] += extra_watts / self.ranks
        np.subtract.at(steps, lasts + 1, extra_watts / self.ranks)
        return np.cumsum(steps, out=steps)

    def _keys(self, cells: Ints, count: int) -> tuple[Ints, Ints]:
        """Number the (column, cell) that each edge enters and the one that it leaves, given its cell."""
        entered, left = (np.multiply(side, count, dtype=np.intp) for side in (self.after, self.before))
        entered += cells
        left += cells
        return entered, left

    def _net(self, entered: Ints, left: Ints, count: int, weights: Floats | None = None) -> Floats:
        """Add up the weights, or 1, of the edges that enter less those that leave, for each of so many
        cells and as a part of the ranks: (columns, count)."""
        size = len(self.regions) * count
        net = sums_by(entered, weights, size) - sums_by(left, weights, size)
        return net.reshape(-1, count) / self.ranks

    def _shares(self, entered: Ints, left: Ints, count: int) -> Floats:
        """Return each column's share of the device at the end of each cell: (columns, count)."""
        shares = np.cumsum(self._net(entered, left, count), axis=1)
        shares[ROOT] += 1
        return shares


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

    edges = []
    for timeline in timelines:
        seconds, before, after = timeline.changes(column)
        # The last edges take each lane back to the root, and begin no stay.
        edges.append(
            (seconds, before, after, np.pad(timeline.lengths, (0, len(after) - len(timeline.lengths))))
        )
    seconds, before, after, lengths = (
        edges[0] if len(edges) == 1 else map(np.concatenate, zip(*edges, strict=True))
    )
    schedule = Schedule(seconds, before, after, lengths, regions, ranks)
    if (seconds[1:] < seconds[:-1]).any():
        schedule = schedule.subset(np.argsort(seconds, kind="stable"))
    return schedule, modelled


def blocks(schedule: Schedule, bounds: Floats, usable: Mask, period: float) -> Ints:
    """Cut the time around short stretches into blocks (blocks, 2): the first row, and one past the last.

    Row n lies between ``bounds[n]`` and ``bounds[n + 1]``, and is left out unless ``usable[n]``.
    """
    lengths = np.diff(schedule.seconds)
    lengths[lengths >= LONG_PERIODS * period] = 0
    busy = np.diff(np.interp(bounds, schedule.seconds, running_sum(lengths))) > _NOTICEABLE * period
    wanted = busy.copy()
    for shift in range(1, _MARGIN_ROWS + 1):
        wanted[shift:] |= busy[:-shift]
        wanted[:-shift] |= busy[shift:]
    wanted &= usable

    runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
    runs = runs[np.diff(runs)[:, 0] > 1]
    rows = np.diff(runs)[:, 0]
    pieces = np.maximum(np.rint(rows / _BLOCK_ROWS).astype(int), 1)
    run = np.repeat(np.arange(len(runs)), pieces)
    piece = ranges(np.zeros_like(pieces), pieces)[:, None] + np.array([0, 1])
    return np.asarray(runs[run, :1] + piece * rows[run, None] // pieces[run, None])
