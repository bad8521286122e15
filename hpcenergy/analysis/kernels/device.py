"""What held a GPU at each moment, as a timeline.

Its tree is the job's regions, each with a child for the region's own part. Under that come the leaves: one
for each kernel that the region launched, and one for each ``Time`` in which no kernel is known to run.

The host may be far ahead of the GPU. So while untraced work runs, only a long region is sure to hold the
work that it launched. Such a region is an anchor. So is one that no window ever saw, as nothing else is
known of it. A region is no anchor if much of the work that ran during it was launched outside it, as by
another thread.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.kernels.coverage import Coverage, Source
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask, Rank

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
        work: Intervals,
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
        self._pieces = Intervals.joined(parts).relabelled(self.launcher)

        traced, untraced, outside = (
            tree.with_descendants(sums_by(part.labels, part.lengths, tree.size))
            for part in map(self._pieces.within, (coverage.traced, coverage.untraced, coverage.outside))
        )
        is_seen = self.has_work | (traced > 0)
        is_anchor = (seconds > 0) & ((seconds >= _LONG_SECONDS * self.calls) | ~is_seen)
        if len(coverage.gaps):
            is_anchor &= ~_has_foreign_work(self._pieces.within(coverage.traced).in_turns(), work, tree)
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

    def regions_in(self, spans: Intervals) -> Intervals:
        """Label all of these spans with the innermost regions."""
        return _filled(self._pieces.within(spans), spans)

    def anchors_in(self, spans: Intervals) -> Intervals:
        """Label all of these spans with the innermost anchors."""
        return _filled(self._pieces.within(spans).relabelled(self.anchor), spans)


def _has_foreign_work(regions: Intervals, work: Intervals, tree: TreeIndex) -> Mask:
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


def _filled(pieces: Intervals, spans: Intervals) -> Intervals:
    return Intervals.joined([pieces.in_turns(), spans.without(pieces).labelled(ROOT)])


def _open_regions(rank: Rank, timeline: Timeline, origin_ns: int) -> list[Intervals]:
    """List when each region was innermost. A bin of totals goes to the region that holds all of its time."""
    found = [timeline.segments()]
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
        found.append(Intervals(bounds[bins], bounds[bins + 1], holders).within(timeline.pauses.union()))
    return found


#: A shorter rest belongs with the kernels around it. In a longer one the GPU is waiting for the host.
BRIEF_SECONDS = 0.001
#: A kind of work has a phase if it comes in under this part of its kernel's span, with that part of its time.
_PHASE, _NOTABLE = 0.8, 0.05
#: Start-up and the end each hold at most this part of the kernels' time, and that part with the copies.
_EDGE_KERNELS, _EDGE_CALLS = 0.02, 0.15
#: A shorter rest in them is still idle time between kernels.
_EDGE_WAIT_SECONDS = 0.05


class Time(IntEnum):
    """The kinds of time that is no kernel's."""

    BRIEF_IDLE = 0
    LONG_IDLE = 1
    OUTSIDE = 2
    UNTRACED = 3
    GAP = 4
    REPLAY = 5


class Calls:
    """A GPU's kernels and copies in traced time, in order of their start. Each array is (calls,)."""

    def __init__(self, sources: list[Source], traced: Intervals, origin_ns: int) -> None:
        rows = np.concatenate([source.calls for source in sources])
        begins = (rows["time_ns"] - origin_ns) / 1e9
        kept = np.flatnonzero(traced.contains(begins))
        kept = kept[np.argsort(begins[kept], kind="stable")]
        #: Which of the sources each came from.
        self.sources = np.arange(len(sources)).repeat([len(source.calls) for source in sources])[kept]
        self.begins, self.ends = begins[kept], (rows["end_ns"][kept] - origin_ns) / 1e9
        self.regions, self.names, self.blocks = (
            rows[name][kept].astype(np.intp) for name in ("region", "name", "blocks")
        )
        self.launches, self.starts_call = rows["launch"][kept].astype(np.int64), rows["starts_call"][kept] > 0
        has_started = np.array([source.track.life[0] < origin_ns for source in sources])
        #: The others began in the part before this one, of a long node.
        self.is_new = ((self.begins > 0) | ~has_started[self.sources]).astype(float)
        #: Those that hold a whole call of another process. Processes on one GPU take turns, unless MPS is
        #: on, and a kernel's clock runs on while it is paused.
        self.is_interrupted = np.zeros(len(kept), bool)
        gpus = np.array([source.track.gpu for source in sources])
        for number, gpu in enumerate(gpus):
            own = self.sources == number
            others = (gpus == gpu)[self.sources] & ~own
            following = np.searchsorted(self.begins[others], self.begins[own], "right")
            self.is_interrupted[own] = np.append(self.ends[others], np.inf)[following] < self.ends[own]

    @property
    def times(self) -> Intervals:
        """When they ran, labelled with the regions that launched them."""
        return Intervals(self.begins, self.ends, self.regions)


def _by_phase(calls: Calls, kernels: Ints) -> Ints:
    """Return a key for each call: that of its kernel, unless its kind of work has a phase to itself.

    The fit takes a power from wherever it can tell it, and one name may hide work of quite another power.
    """
    seconds = (calls.ends - calls.begins) * ~calls.is_interrupted
    # Grids, and times, within a factor of 4 may be of one kind.
    grids, lengths = (np.frexp(values)[1] // 2 for values in (calls.blocks, seconds * 1e9))
    kinds = (kernels << 16) + (grids << 8) + lengths + 1

    def extent(keys: Ints) -> tuple[Floats, Floats]:
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        ends = np.zeros(len(firsts))
        np.maximum.at(ends, which, calls.ends)
        return (ends - calls.begins[firsts])[which], sums_by(which, seconds, len(firsts))[which]

    (span, time), (kernel_span, kernel_time) = extent(kinds), extent(kernels)
    return np.where((span < _PHASE * kernel_span) & (time > _NOTABLE * kernel_time), kinds, kernels << 16)


class Device:
    """One GPU's calls, and the tree and the timeline that are made of them."""

    def __init__(self, calls: Calls, coverage: Coverage, host: Host, regions: TreeIndex) -> None:
        self.calls, self.coverage, self.host, self.regions = calls, coverage, host, regions
        #: A part from the middle of a long node has neither.
        self.has_start_up = bool((coverage.outside.begins < calls.begins[0]).any())
        self.has_end = bool((coverage.outside.ends > calls.ends.max()).any())
        size = regions.size
        # All work of a Kokkos kernel goes by its label.
        names = np.where(regions.is_kokkos_work[calls.regions], calls.regions, calls.names)
        pairs, which = np.unique(calls.regions * size + names, return_inverse=True)
        _, firsts, leaves = np.unique(_by_phase(calls, which), return_index=True, return_inverse=True)
        pairs, first_kernel = pairs[which[firsts]], (2 + len(Time)) * size
        #: The kernels' leaves, the region that holds the name of each (kernels,), and each call's leaf.
        self.kernels, self.kernel_names = first_kernel + np.arange(len(pairs)), pairs % size
        self.call_leaves: Ints = first_kernel + leaves
        #: The region that each node belongs to.
        self.region_of = np.append(np.tile(np.arange(size), 2 + len(Time)), pairs // size)
        self.tree = TreeIndex.of_parents(
            np.concatenate([regions.parents, np.arange(size), size + self.region_of[2 * size :]])
        )

        self._lay_out(self._work(), NEVER)

    def _lay_out(self, work: Intervals, switches: Intervals) -> None:
        #: Each call's part of the GPU's time, which is less than its length if others ran beside it.
        self.call_shares = sums_by(work.labels, work.lengths, len(self.call_leaves))
        #: Every moment that the job held the GPU, labelled with its leaf.
        self.pieces = Intervals.joined([work.relabelled(self.call_leaves), *self._rest(work, switches)])

    def cut_shares(self, most_seconds: Floats) -> None:
        """Give each call so much time at most. The rest went into switching processes, and is idle time."""
        work = self._work()
        kept = np.minimum(most_seconds / np.maximum(self.call_shares, 1e-12), 1)[work.labels]
        ends = np.where(kept < 1, work.begins + kept * work.lengths, work.ends)
        self._lay_out(Intervals(work.begins, ends, work.labels), Intervals(ends, work.ends))

    def set_apart(self, spans: Intervals, kind: Time) -> None:
        """Give some time in which no call ran to another kind. Work that was not seen is its anchor's."""
        if not spans:
            return
        inside = self.pieces.within(spans)
        regions = self.region_of[inside.labels]
        owners = self.host.anchor[regions] if kind == Time.UNTRACED else regions
        self.pieces = Intervals.joined(
            [self.pieces.without(spans), inside.labelled(self.leaves(kind)[owners])]
        )

    def leaves(self, kind: Time) -> Ints:
        """Return each region's leaf for this kind of time."""
        return (2 + kind) * self.regions.size + np.arange(self.regions.size)

    def are(self, *kinds: Time) -> Mask:
        """Mark the leaves of these kinds of time."""
        marked = np.zeros(self.tree.size, bool)
        marked[[self.leaves(kind) for kind in kinds]] = True
        return marked

    def _work(self) -> Intervals:
        """Give each moment to the calls that ran in it. Labels are calls.

        A kernel that may have been paused comes after the others, and a copy after all kernels.
        """
        calls, free = self.calls, self.coverage.traced
        every = calls.times.labelled(np.arange(len(calls.begins)))
        claims = np.where(self.regions.is_gpu_copy[calls.names], 2, calls.is_interrupted)
        work = []
        for claim in range(3):
            running = every.subset(claims == claim).within(free)
            work.append(running.in_turns())
            free = free.without(running)
        return Intervals.joined(work)

    def _rest(self, work: Intervals, switches: Intervals) -> list[Intervals]:
        """Label the time in which no call is known to have run."""
        calls, coverage = self.calls, self.coverage
        idle = coverage.traced.without(calls.times).union(switches)
        brief, long = idle.subset(is_brief := idle.lengths < BRIEF_SECONDS), idle.subset(~is_brief)
        following = np.searchsorted(work.begins, (brief.begins + brief.ends) / 2)
        launchers = np.append(self.host.launcher[calls.regions[work.labels]], ROOT)
        owners = self.regions.common_ancestors(launchers[following - 1], launchers[following])
        waits = self._start_and_end(long)
        return [
            brief.labelled(self.leaves(Time.BRIEF_IDLE)[owners]),
            self.host.regions_in(long.without(waits)).relabelled(self.leaves(Time.LONG_IDLE)),
            self.host.regions_in(coverage.outside.union(waits)).relabelled(self.leaves(Time.OUTSIDE)),
            self.host.anchors_in(coverage.untraced).relabelled(self.leaves(Time.UNTRACED)),
            self.host.anchors_in(coverage.gaps).relabelled(self.leaves(Time.GAP)),
            coverage.replays.labelled(int(self.leaves(Time.REPLAY)[ROOT])),
        ]

    def _start_and_end(self, rests: Intervals) -> Intervals:
        """Pick the rests of start-up and of the end, among the few calls before and after the work."""
        calls, gaps = self.calls, self.coverage.gaps
        begun, gaps_before = (
            calls.begins.searchsorted(rests.begins, "right"),
            gaps.begins.searchsorted(rests.begins),
        )
        is_early, is_late = (gaps_before == 0) & self.has_start_up, (gaps_before == len(gaps)) & self.has_end
        lengths, is_kernel = calls.ends - calls.begins, ~self.regions.is_gpu_copy[calls.names]
        for counted, part in ((lengths * is_kernel, _EDGE_KERNELS), (lengths, _EDGE_CALLS)):
            done = running_sum(counted)
            is_early &= done[begun] <= part * done[-1]
            is_late &= done[begun] >= (1 - part) * done[-1]
        return rests.subset((is_early | is_late) & (rests.lengths >= _EDGE_WAIT_SECONDS))

    def timeline(self) -> Timeline:
        """Make the timeline. Time between job steps goes to the root."""
        coverage, pieces = self.coverage, self.pieces
        between = Intervals.of([(pieces.begins[0], pieces.ends.max())], ROOT).without(
            coverage.traced, coverage.gaps, coverage.untraced, coverage.outside, coverage.replays
        )
        return Timeline.of_sequence(Intervals.joined([pieces.subset(pieces.lengths > 0), between]), self.tree)
