"""The region tree as arrays, and which of a rank's regions were innermost when."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.model.recording import (
    GPU_COPY_KIND,
    KOKKOS_WORK_KINDS,
    MPI_KIND,
    ROOT,
    Edge,
    Fencing,
    Floats,
    Ints,
    Mask,
    Rank,
    RegionTree,
)


class TreeIndex:
    """A region tree as arrays, for sums over many regions at once."""

    def __init__(self, regions: RegionTree) -> None:
        self._set_parents(np.array(regions.parents, np.intp))
        kinds = np.array(regions.kinds)
        #: The regions that are blocking MPI calls.
        self.mpi_regions = np.flatnonzero(kinds == MPI_KIND)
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
_UNFENCED_CALLS = 0.05


class Timeline:
    """A segment runs from one event of a lane to its next, with one innermost region. The time of
    paused lanes is known only as totals in bins."""

    def __init__(self, rank: Rank, tree: TreeIndex, origin_ns: int) -> None:
        self.tree = tree
        self.begin, self.end = (rank.begin_ns - origin_ns) / 1e9, (rank.end_ns - origin_ns) / 1e9
        events, totals = rank.events, rank.totals
        one_lane = not len(events) or events["lane"].min() == events["lane"].max()
        if not one_lane:
            events = events.take(np.argsort(np.ascontiguousarray(events["lane"]), kind="stable"))
        edges, regions = np.ascontiguousarray(events["edge"]), events["region"].astype(np.intp)
        self._count_calls(events["fencing"], edges, regions, rank)

        leaving = (edges == Edge.END) | (edges == Edge.FORCED_END)
        pausing = edges == Edge.PAUSE
        #: For each segment: its region, its start and its length in seconds.
        self.regions: Ints = np.where(leaving, tree.parents[regions], regions)
        self.regions[pausing] = ROOT
        del regions
        self.starts: Floats = np.clip((events["time_ns"] - origin_ns) / 1e9, self.begin, self.end)
        lasts = np.flatnonzero(np.append(events["lane"][1:] != events["lane"][:-1], True)[: len(events)])
        self.lengths: Floats = np.diff(self.starts, append=self.end)
        self.lengths[lasts] = self.end - self.starts[lasts]
        np.maximum(self.lengths, 0, out=self.lengths)

        self._lasts = lasts
        #: The spans in which some lane was paused.
        self.pauses = np.c_[self.starts[pausing], self.starts[pausing] + self.lengths[pausing]]

        self.unclosed += tree.with_descendants(sums_by(self.regions[lasts], None, tree.size))
        self.unclosed[ROOT] = 0
        self.binned_seconds = sums_by(totals["region"], totals["own_ns"] / 1e9, tree.size)
        self.own_seconds = sums_by(self.regions, self.lengths, tree.size) + self.binned_seconds
        self.own_seconds[ROOT] = 0
        lent = 0 if one_lane else self._lent_seconds(edges, lasts)
        self.seconds = tree.with_descendants(self.own_seconds - lent)

        self._overlap: _Overlap | None = None
        if not one_lane or len(totals):
            self._overlap = _Overlap(self, pausing, lasts, rank, origin_ns)
        self.knots = self._overlap.knots if self._overlap else np.append(self.starts, self.end)
        self.own_seconds[ROOT] = max(self.end - self.begin - self.divide(np.diff(self.knots)).sum(), 0)
        self.seconds[ROOT] = self.end - self.begin

    def _lent_seconds(self, edges: Ints, lasts: Ints) -> Floats:
        """Return the time of helper threads inside each region. The thread that waited counts it too."""
        is_outside = self.regions == ROOT
        follows_outside = np.append(True, is_outside[:-1])
        follows_outside[lasts[:-1] + 1] = True
        entries = np.maximum.accumulate(np.arange(len(edges)) * follows_outside)
        hosts = self.tree.parents[self.regions[entries]] * (edges[entries] == Edge.BEGIN)
        lent = sums_by(hosts, self.lengths * ~is_outside, self.tree.size)
        carried = np.flatnonzero((edges == Edge.RESUME) & (self.starts == self.begin))
        was_open = self.tree.with_descendants(sums_by(self.regions[carried], None, self.tree.size))
        lent[self.calls + was_open == 0] = 0  # No thread waited there.
        return lent

    def _count_calls(self, fencing: Ints, edges: Ints, regions: Ints, rank: Rank) -> None:
        size, totals = self.tree.size, rank.totals
        begins = np.flatnonzero(edges == Edge.BEGIN)
        by_fencing = sums_by(regions[begins] * 4 + (fencing[begins] & 3), None, 4 * size).reshape(size, 4)
        self.binned_calls = sums_by(totals["region"], totals["calls"], size)
        self.calls = by_fencing.sum(axis=1) + self.binned_calls
        self.calls[ROOT] = 0
        self.fenced = by_fencing[:, Fencing.FENCED] + sums_by(totals["region"], totals["fenced_calls"], size)
        self.unfenced = by_fencing[:, Fencing.SKIPPED] + sums_by(
            totals["region"], totals["unfenced_calls"], size
        )
        self.mostly_unfenced = self.unfenced > _UNFENCED_CALLS * self.calls
        self.unclosed = sums_by(regions[edges == Edge.FORCED_END], None, size)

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
        """Divide a quantity among the innermost regions, given how much accrued between each two ``knots``.

        What accrues outside regions is left out.
        """
        if self._overlap:
            own = self._overlap.divide(steps, self)
        else:
            own = sums_by(self.regions, steps, self.tree.size)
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
        if self._overlap:
            own += self._overlap.blurred_seconds(period, tree.size)
            bin_seconds = self._overlap.longest_bin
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


class _Overlap:
    """Several lanes at once, or paused ones. Each open lane has an equal part of each moment."""

    def __init__(self, timeline: Timeline, pausing: Mask, lasts: Ints, rank: Rank, origin_ns: int) -> None:
        count, totals = len(timeline.starts), rank.totals
        bin_ends_ns, self._bin_of_row = np.unique(totals["time_ns"], return_inverse=True)
        bin_ends = np.clip((bin_ends_ns - origin_ns) / 1e9, timeline.begin, timeline.end)
        times = np.concatenate([timeline.starts, bin_ends, [timeline.end]])
        order = np.argsort(times, kind="stable")
        self.knots = times[order]
        self._first = np.empty(len(times), np.intp)
        self._first[order] = np.arange(len(times))
        del times, order
        self._first = self._first[:count]
        self._after = np.append(self._first[1:], 0)[:count]
        self._after[lasts] = len(self.knots) - 1

        lanes = self._how_many(timeline.regions != ROOT)
        self._rows = totals
        self._bins = len(bin_ends)
        self.longest_bin = 0.0
        if self._bins:
            # Paused lanes are taken to be evenly busy over the part of a bin for which any is paused.
            paused = self._how_many(pausing) > 0
            self._bin_of_knot = np.minimum(
                np.searchsorted(bin_ends, self.knots[:-1], "right"), self._bins - 1
            )
            self._paused_seconds = sums_by(self._bin_of_knot, np.diff(self.knots) * paused, self._bins)
            self._busy_seconds = sums_by(self._bin_of_row, totals["own_ns"] / 1e9, self._bins)
            self._pooled = (
                paused * (self._busy_seconds / np.maximum(self._paused_seconds, 1e-9))[self._bin_of_knot]
            )
            self.longest_bin = float(self._paused_seconds.max())
            lanes += self._pooled
        self._part = 1 / np.maximum(lanes, 1)

    def _how_many(self, segments: Mask) -> Floats:
        """Count how many of these segments span each stretch between knots."""
        size = len(self.knots)
        changes = sums_by(self._first[segments], None, size) - sums_by(self._after[segments], None, size)
        return np.cumsum(changes)[:-1]

    def divide(self, steps: Floats, timeline: Timeline) -> Floats:
        """Divide what accrued between each two knots among the open lanes, and then the paused ones."""
        steps = steps * self._part
        accrued = running_sum(steps)
        size = timeline.tree.size
        own = sums_by(timeline.regions, accrued[self._after] - accrued[self._first], size)
        if self._bins:
            rate = sums_by(self._bin_of_knot, steps * self._pooled, self._bins) / np.maximum(
                self._busy_seconds, 1e-9
            )
            own += sums_by(self._rows["region"], rate[self._bin_of_row] * self._rows["own_ns"] / 1e9, size)
        return own

    def blurred_seconds(self, period: float, size: int) -> Floats:
        """Return each region's blurred time in bins. One that fills a bin is as sure as an absent one."""
        if not self._bins:
            return np.zeros(size)
        seconds = self._rows["own_ns"] / 1e9
        whole_bin = np.maximum(self._paused_seconds, self._busy_seconds)
        rest = whole_bin[self._bin_of_row] - seconds
        blurred = sums_by(self._rows["region"], np.minimum(seconds, rest), size)
        blurred += np.minimum(sums_by(self._rows["region"], seconds, size), period / 2)
        blurred[ROOT] = np.maximum(self._paused_seconds - self._busy_seconds, 0).sum()
        return blurred
