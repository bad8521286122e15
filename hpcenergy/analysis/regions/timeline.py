"""The region tree as arrays, and which of a rank's regions were innermost when."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.occupancy import Occupancy
from hpcenergy.model.recording import (
    GPU_COPY_KIND,
    KOKKOS_WORK_KINDS,
    MPI_KIND,
    ROOT,
    Edge,
    Floats,
    Ints,
    Mask,
    Rank,
    RegionTree,
    Rows,
)


class TreeIndex:
    """A region tree as arrays, for sums over many regions at once."""

    def __init__(self, regions: RegionTree) -> None:
        self._set_parents(np.array(regions.parents, np.intp))
        kinds = np.array(regions.kinds)
        #: The regions that are blocking MPI calls.
        self.mpi_regions = np.flatnonzero(kinds == MPI_KIND)
        #: The pauses of --spaced.
        self.is_spacing = kinds == "pause"
        #: Which regions are Kokkos kernels or copies, and which hold the name of a traced copy.
        self.is_kokkos_work, self.is_gpu_copy = np.isin(kinds, KOKKOS_WORK_KINDS), kinds == GPU_COPY_KIND

    @classmethod
    def of_parents(cls, parents: Ints) -> TreeIndex:
        """Make a tree of bare nodes, in which a parent's number is below its children's."""
        tree = cls(RegionTree())
        tree._set_parents(parents)
        return tree

    def _set_parents(self, parents: Ints) -> None:
        self.size, self.parents = len(parents), parents
        depth = np.zeros(self.size, int)
        above: Ints = np.arange(self.size)
        while above.any():
            depth += above != ROOT
            above = parents[above]
        #: The regions at each depth below the root, shallowest first.
        self.levels = [np.flatnonzero(depth == level) for level in range(1, depth.max() + 1)]

    def common_ancestors(self, first: Ints, second: Ints) -> Ints:
        """Return, for each pair of regions, the innermost one that holds both."""
        outer, inner = np.minimum(first, second), np.maximum(first, second)
        apart = np.flatnonzero(outer != inner)
        while len(apart):
            pair = outer[apart], self.parents[inner[apart]]
            outer[apart], inner[apart] = np.minimum(*pair), np.maximum(*pair)
            apart = apart[pair[0] != pair[1]]
        return np.asarray(outer)

    def nearest(self, marked: Mask) -> Ints:
        """Return each region's innermost marked ancestor, which may be itself, or else the root."""
        nearest = np.arange(self.size)
        for level in self.levels:
            nearest[level] = np.where(marked[level], level, nearest[self.parents[level]])
        return nearest

    def with_descendants(self, own: Floats | Mask) -> Floats:
        """Add to each region's entry those of all its descendants, along the last axis."""
        total = own.astype(float)
        for level in reversed(self.levels):
            np.add.at(total.T, self.parents[level], total.T[level])
        return total

    def of_children(self, values: Floats) -> Floats:
        sums = sums_by(self.parents, values, self.size)
        sums[ROOT] -= values[ROOT]
        return sums


#: A region counts as unfenced when more than this part of its calls were.
UNFENCED_CALLS = 0.05


def by_lane(events: Rows) -> Rows:
    if len(events) and events["lane"].min() < events["lane"].max():
        return events.take(np.argsort(np.ascontiguousarray(events["lane"]), kind="stable"))
    return events


def innermost(events: Rows, tree: TreeIndex) -> Ints:
    """Return the region that each event leaves its lane in. That of a paused lane is the root."""
    edges, named = np.ascontiguousarray(events["edge"]), events["region"].astype(np.intp)
    regions = np.where((edges == Edge.END) | (edges == Edge.FORCED_END), tree.parents[named], named)
    regions[edges == Edge.PAUSE] = ROOT
    return regions


class Timeline(Occupancy):
    """The occupancy of a tree of regions: which was innermost in each lane when.

    A segment runs from one event of a lane to its next. Lanes that are in a region at once have equal shares.
    What lies outside regions, in the root, goes to nobody.
    """

    def __init__(
        self,
        tree: TreeIndex,
        life: tuple[float, float],
        starts: Floats,
        regions: Ints,
        lasts: Ints,
        bins: _Bins | None = None,
    ) -> None:
        """Take the segments lane by lane. ``lasts`` has the place of each lane's last one."""
        self.tree, (self.begin, self.end), self._lasts, self._bins = tree, life, lasts, bins
        #: For each segment: its region, its start and its length in seconds.
        self.regions, self.starts = regions, starts
        self.lengths: Floats = np.diff(starts, append=self.end)
        self.lengths[lasts] = self.end - starts[lasts]
        np.maximum(self.lengths, 0, out=self.lengths)
        #: When some lane kept only totals.
        self.pauses = NEVER
        #: For each region: its calls, and those that are only in totals, or stayed open.
        self.calls, self.binned_calls, self.unclosed = np.zeros((3, tree.size))
        #: On a GPU: each region's calls of which nothing says when their work ran, and how many seconds it
        #: may have had less or more: [without or with its children][less or more].
        self.unfenced, self.doubt = np.zeros(tree.size), np.zeros((2, 2, tree.size))

        self._is_sequence = len(lasts) <= 1 and not bins
        times = np.concatenate([starts, bins.ends if bins else [], [self.end]])
        if self._is_sequence:
            super().__init__(times, lasts, lasts, regions, tree.size)
        else:
            order, places = np.argsort(times, kind="stable"), np.empty(len(times), np.intp)
            places[order] = np.arange(len(times))
            afters = places[1 : len(starts) + 1].copy()
            afters[lasts] = len(times) - 1
            super().__init__(times[order], places[: len(starts)], afters, regions, tree.size)
            lanes = self.count(regions != ROOT)
            self.holders = np.maximum(lanes + bins.lanes(self) if bins else lanes, 1)

        #: Each region's own time, summed over lanes.
        self.own_seconds = sums_by(regions, self.lengths, tree.size) + (bins.own_seconds if bins else 0)
        #: The time that passed while any lane was in a region: in it alone, and in it or its descendants.
        self.own_elapsed, self.seconds = self._elapsed()
        self.own_seconds[ROOT] = max(self.end - self.begin - self.divide(np.diff(self.knots)).sum(), 0)
        self.own_elapsed[ROOT], self.seconds[ROOT] = self.own_seconds[ROOT], self.end - self.begin

    @classmethod
    def of_rank(cls, rank: Rank, tree: TreeIndex, origin_ns: int) -> Timeline:
        life = (rank.begin_ns - origin_ns) / 1e9, (rank.end_ns - origin_ns) / 1e9
        events = by_lane(rank.events)
        regions, is_pause = innermost(events, tree), events["edge"] == Edge.PAUSE
        starts = np.clip((events["time_ns"] - origin_ns) / 1e9, *life)
        lasts = np.flatnonzero(np.append(events["lane"][1:] != events["lane"][:-1], True)[: len(events)])
        bins = _Bins(rank.totals, is_pause, life, origin_ns, tree) if len(rank.totals) else None
        timeline = cls(tree, life, starts, regions, lasts, bins)
        timeline.pauses = Intervals(starts[is_pause], starts[is_pause] + timeline.lengths[is_pause])
        timeline._count_calls(np.ascontiguousarray(events["edge"]), events["region"], rank.totals)
        return timeline

    @classmethod
    def of_sequence(cls, held: Intervals, tree: TreeIndex) -> Timeline:
        """Make one of sorted intervals that follow one another with no gap."""
        life = held.begins[0], held.ends.max()
        held = held.subset(np.diff(held.labels, prepend=-1) != 0)
        timeline = cls(tree, life, held.begins, held.labels, np.array([len(held) - 1]))
        # A region is entered whenever one of its leaves follows a leaf that is not its own.
        stayed = tree.common_ancestors(held.labels[:-1], held.labels[1:])
        timeline.calls = tree.with_descendants(
            sums_by(held.labels, None, tree.size) - sums_by(stayed, None, tree.size)
        )
        return timeline

    @property
    def mostly_unfenced(self) -> Mask:
        return self.unfenced > UNFENCED_CALLS * self.calls

    def segments(self) -> Intervals:
        """Return those that are inside a region."""
        every = Intervals(self.starts, self.starts + self.lengths, self.regions)
        return every.subset((self.regions != ROOT) & (self.lengths > 0))

    def _elapsed(self) -> tuple[Floats, Floats]:
        tree = self.tree
        if self._is_sequence or self.holders.max(initial=1) <= 1:
            return self.own_seconds.copy(), tree.with_descendants(self.own_seconds)
        # Counted in knots, which are exact.
        inside = Intervals(self._firsts, self._afters, self.regions).subset(self.regions != ROOT)

        def passed(during: Intervals) -> Floats:
            return sums_by(during.labels, self.knots[during.ends] - self.knots[during.begins], tree.size)

        inside = inside.union_by_label()
        own, whole = passed(inside), np.zeros(tree.size)
        for level in reversed(tree.levels):
            here = inside.subset(is_here := np.isin(inside.labels, level)).union_by_label()
            whole += passed(here)
            inside = Intervals.joined([inside.subset(~is_here), here.relabelled(tree.parents)])
        if self._bins:
            binned_own, binned_whole = self._bins.elapsed()
            own, whole = own + binned_own, whole + binned_whole
        return np.minimum(own, self.end - self.begin), np.minimum(whole, self.end - self.begin)

    def _count_calls(self, edges: Ints, regions: Ints, totals: Rows) -> None:
        tree = self.tree
        self.binned_calls = sums_by(totals["region"], totals["calls"], tree.size)
        self.calls = sums_by(regions[edges == Edge.BEGIN], None, tree.size) + self.binned_calls
        self.unclosed = sums_by(regions[edges == Edge.FORCED_END], None, tree.size)
        self.unclosed += tree.with_descendants(sums_by(self.regions[self._lasts], None, tree.size))
        self.calls[ROOT] = self.unclosed[ROOT] = 0

    def changes(self, column_of: Ints) -> tuple[Floats, Ints, Ints]:
        """Return when each lane changed its column, with the columns before and after.

        ``column_of`` gives each region's column. Every lane ends in the root's.
        """
        after = np.append(column_of[self.regions], np.zeros_like(column_of, shape=len(self._lasts)))
        before = np.roll(after, 1)
        before[len(self.regions) :] = after[self._lasts]
        before[np.append(0, self._lasts[:-1] + 1)] = ROOT
        return np.append(self.starts, np.full(len(self._lasts), self.end)), before, after

    def divide(self, steps: Floats) -> Floats:
        own = sums_by(self.regions, steps, self.size) if self._is_sequence else super().divide(steps)
        if self._bins:
            own += self._bins.divide(steps / self.holders)
        own[ROOT] = 0
        return own

    def blurred_seconds(self, period: float, unfitted: Floats | float) -> tuple[Floats, Floats]:
        """Return how much of each region's time a sensor of this period mixes up with its neighbours'.

        The first array is for the time without children, and the second for the time with them.
        ``unfitted`` weighs each segment.
        """
        tree = self.tree
        own = sums_by(self.regions, np.minimum(self.lengths, period / 2) * unfitted, tree.size)
        bin_seconds = 0.0
        if self._bins:
            own += self._bins.blurred_seconds(period)
            bin_seconds = float(self._bins.paused_seconds.max())
        own[ROOT] = min(own[ROOT] + period / 2, self.own_seconds[ROOT])
        whole = np.minimum(self.seconds, (self.calls * period + self.binned_calls * bin_seconds) / 2)

        # A region is as well known as its parts, or as its parent less the parent's other parts.
        children = np.zeros(tree.size)
        for level in reversed(tree.levels):
            whole[level] = np.minimum(whole[level], own[level] + children[level])
            np.add.at(children, tree.parents[level], whole[level])
        for level in tree.levels:
            parents = tree.parents[level]
            others = np.maximum(children[parents] - whole[level], 0)
            whole[level] = np.minimum(whole[level], whole[parents] + own[parents] + others)
        return np.minimum(own, whole + tree.of_children(whole)), whole


class _Bins:
    """The totals of paused lanes. These have no place in time, so they are weights: paused lanes are taken
    to be evenly busy over the part of a bin for which any is paused."""

    def __init__(
        self, totals: Rows, is_pause: Mask, life: tuple[float, float], origin_ns: int, tree: TreeIndex
    ) -> None:
        ends_ns, self._bin_of_row = np.unique(totals["time_ns"], return_inverse=True)
        self.ends = np.clip((ends_ns - origin_ns) / 1e9, *life)
        self._tree, self._is_pause = tree, is_pause
        self._regions, self._seconds = totals["region"].astype(np.intp), totals["own_ns"] / 1e9
        self.own_seconds = sums_by(self._regions, self._seconds, tree.size)
        self._busy_seconds = sums_by(self._bin_of_row, self._seconds, len(self.ends))

    def lanes(self, timeline: Timeline) -> Floats:
        """Place the bins on a timeline, and return how many paused lanes are busy between its knots."""
        knots, is_paused = timeline.knots, timeline.count(self._is_pause) > 0
        self._bin_of_knot = np.minimum(np.searchsorted(self.ends, knots[:-1], "right"), len(self.ends) - 1)
        self.paused_seconds = sums_by(self._bin_of_knot, np.diff(knots) * is_paused, len(self.ends))
        self._lanes: Floats = (
            is_paused * (self._busy_seconds / np.maximum(self.paused_seconds, 1e-9))[self._bin_of_knot]
        )
        return self._lanes

    def divide(self, shares: Floats) -> Floats:
        """Divide what one lane gets between each two knots among the bins' regions."""
        rates = sums_by(self._bin_of_knot, shares * self._lanes, len(self.ends)) / np.maximum(
            self._busy_seconds, 1e-9
        )
        return sums_by(self._regions, rates[self._bin_of_row] * self._seconds, self._tree.size)

    def elapsed(self) -> tuple[Floats, Floats]:
        """Return each region's time, without and with its descendants. None is longer than its bin."""
        tree, size = self._tree, self._tree.size

        def capped(keys: Ints, seconds: Floats) -> tuple[Ints, Floats]:
            keys, which = np.unique(keys, return_inverse=True)
            return keys, np.minimum(sums_by(which, seconds, len(keys)), self.paused_seconds[keys // size])

        keys, seconds = capped(self._bin_of_row * size + self._regions, self._seconds)
        own, whole = sums_by(keys % size, seconds, size), np.zeros(size)
        for level in reversed(tree.levels):
            regions = keys % size
            whole += sums_by(regions, seconds * (is_here := np.isin(regions, level)), size)
            keys, seconds = capped(keys + (tree.parents[regions] - regions) * is_here, seconds)
        return own, whole

    def blurred_seconds(self, period: float) -> Floats:
        """Return each region's blurred time in bins. One that fills a bin is as sure as an absent one."""
        rest = np.maximum(self.paused_seconds, self._busy_seconds)[self._bin_of_row] - self._seconds
        blurred = sums_by(self._regions, np.minimum(self._seconds, rest), self._tree.size)
        blurred += np.minimum(self.own_seconds, period / 2)
        blurred[ROOT] = np.maximum(self.paused_seconds - self._busy_seconds, 0).sum()
        return blurred
