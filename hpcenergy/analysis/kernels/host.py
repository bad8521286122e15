"""Which regions the host was in, for the times at which no traced kernel says whose the GPU was.

The host may be far ahead of the GPU. So while untraced work runs, only a long region is sure to hold the
work that it launched. Such a region is an anchor. So is one that no window ever saw, as nothing else is
known of it. A region is no anchor if much of the work that ran during it was launched outside it, as by
another thread.
"""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.kernels.coverage import Coverage
from hpcenergy.analysis.kernels.pieces import Pieces, in_turns, union, without
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Mask, Rank

#: The mean call of an anchor lasts this long at least.
_LONG_SECONDS = 0.2
#: Work from outside a region matters if it is this part of the work during it, and this part of its time.
_FOREIGN_WORK, _FOREIGN_TIME = 0.2, 0.05


class Host:
    """The regions of the ranks that share a GPU. Those that are open at once take equal turns."""

    def __init__(
        self,
        ranks: list[tuple[Rank, Timeline]],
        tree: TreeIndex,
        work: Pieces,
        coverage: Coverage,
        origin_ns: int,
    ) -> None:
        """Take the ranks that have events. ``work`` has the traced calls, labelled with their regions."""
        sums = np.zeros((3, tree.size))
        for _, timeline in ranks:
            sums += timeline.calls, timeline.binned_calls, timeline.seconds
        #: Each region's calls, and those of them that were only counted or are only in totals.
        self.calls, self.binned_calls, seconds = sums
        #: The regions that launched a traced call, or have a descendant that did.
        self.has_work = tree.with_descendants(sums_by(work.labels, None, tree.size)) > 0
        #: Each region or, for a Kokkos kernel on the GPU, the region around it: no idle time is a kernel's.
        self.launcher = tree.nearest(~(tree.is_kokkos_work & self.has_work))
        parts = [part for rank, timeline in ranks for part in _open_regions(rank, timeline, origin_ns)]
        self._pieces = Pieces.joined(parts).relabelled(self.launcher)

        traced, untraced, outside = (
            tree.with_descendants(sums_by(part.labels, part.lengths, tree.size))
            for part in map(self._pieces.within, (coverage.traced, coverage.untraced, coverage.outside))
        )
        is_seen = self.has_work | (traced > 0)
        is_anchor = (seconds > 0) & ((seconds >= _LONG_SECONDS * self.calls) | ~is_seen)
        if len(coverage.gaps):
            is_anchor &= ~_has_foreign_work(in_turns(self._pieces.within(coverage.traced)), work, tree)
        #: Each region's innermost anchor, which may be itself or the root.
        self.anchor = tree.nearest(is_anchor & (self.launcher == np.arange(tree.size)))

        is_missed = (traced + outside == 0) | (untraced > seconds / 2)
        is_missed &= len(coverage.gaps) + len(coverage.untraced) > 0
        #: The regions that may have launched work, though none of it was traced. Kokkos times its
        #: kernels on the host, and between windows only counts those on the GPU.
        self.never_traced = np.where(tree.is_kokkos_work, seconds == 0, is_missed)
        self.never_traced &= (self.calls > 0) & ~self.has_work
        #: Those of them whose time on the host is too short to say anything of their work.
        self.unbounded = self.never_traced & (seconds < _LONG_SECONDS)

    def regions_in(self, spans: Floats) -> Pieces:
        """Label all of these spans with the innermost regions."""
        return _filled(self._pieces.within(spans), spans)

    def anchors_in(self, spans: Floats) -> Pieces:
        """Label all of these spans with the innermost anchors."""
        return _filled(self._pieces.within(spans).relabelled(self.anchor), spans)


def _has_foreign_work(regions: Pieces, work: Pieces, tree: TreeIndex) -> Mask:
    """Mark the regions during which the GPU ran much more than they launched."""
    begun = running_sum(work.lengths)
    first, after = (np.searchsorted(work.begins, edges) for edges in (regions.begins, regions.ends))
    seconds, during, own = (
        tree.with_descendants(sums_by(labels, each, tree.size))
        for labels, each in (
            (regions.labels, regions.lengths),
            (regions.labels, begun[after] - begun[first]),
            (work.labels, work.lengths),
        )
    )
    return np.asarray(during - own > np.maximum(_FOREIGN_WORK * during, _FOREIGN_TIME * seconds))


def _filled(pieces: Pieces, spans: Floats) -> Pieces:
    return Pieces.joined([in_turns(pieces), Pieces.of(without(spans, pieces.spans()), ROOT)])


def _open_regions(rank: Rank, timeline: Timeline, origin_ns: int) -> list[Pieces]:
    """List when each region was innermost. A bin of totals goes to the region that holds all of its time."""
    segments = Pieces(timeline.starts, timeline.starts + timeline.lengths, timeline.regions)
    found = [segments.subset((segments.labels != ROOT) & (timeline.lengths > 0))]
    timed = rank.totals[rank.totals["own_ns"] > 0]
    if len(timed):
        bin_ends_ns = np.unique(rank.totals["time_ns"])
        bounds = np.append(timeline.begin, (bin_ends_ns - origin_ns) / 1e9)
        bins, firsts, which = np.unique(
            np.searchsorted(bin_ends_ns, timed["time_ns"]), return_index=True, return_inverse=True
        )
        regions = timed["region"].astype(np.intp)
        # These all lie on the path of the bin's first region, where the outermost has the lowest number.
        holders = np.minimum.reduceat(timeline.tree.common_ancestors(regions, regions[firsts][which]), firsts)
        found.append(Pieces(bounds[bins], bounds[bins + 1], holders).within(union(timeline.pauses)))
    return found
