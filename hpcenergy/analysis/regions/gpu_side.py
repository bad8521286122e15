"""A rank's regions as its GPU met them, which may be long after the host did.

An event's time on the GPU is *known* if an edge timed it, if a fence waited, or if the process could have no
work there. Between two known events, the GPU's time is divided among the segments by these weights:

    w = m + max(h - H, 0)

Here h is the segment's time on the host. Of the region's segments that were timed at both ends, m is the mean
time on the GPU, and H the longest on the host. So where nothing was timed, w = h. Where the weights miss the
time that passed, the least certain means take up the difference.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex, by_lane, innermost
from hpcenergy.model.recording import ROOT, Edge, Fencing, Floats, Ints, Mask, Rank, Rows

#: With so many timed segments, a region's mean stands for the others.
_ENOUGH_SAMPLES = 8
#: An edge lengthens the segment that it times: by this much on the GPU, and by this much at most on the host.
_EDGE_SECONDS, _HOST_EDGE_SECONDS = 2e-6, 50e-6
#: Totals are scaled as the events before them were. The program's work may have changed by this part.
_TOTALS_ERROR = 0.1


class Samples:
    """What a rank's events have shown of each region so far, on one GPU."""

    def __init__(self, size: int) -> None:
        #: Of the segments that were timed at both ends.
        self.count, self.seconds, self.squares, self.longest_on_host = np.zeros((4, size))
        #: The own time of all segments.
        self.on_host, self.on_gpu = np.zeros((2, size))
        #: Their time on the GPU that may have been spent waiting for the host to make the edge.
        self.waiting = np.zeros(size)

    def add(self, regions: Ints, on_host: Floats, on_gpu: Floats, lags: Floats) -> None:
        """Add segments, at whose start the GPU was so far behind."""
        edge = min(on_host.min(initial=1), _HOST_EDGE_SECONDS)
        self.waiting += sums_by(regions, np.maximum(edge - lags, 0), len(self.count))
        self.count += sums_by(regions, None, len(self.count))
        self.seconds += sums_by(regions, on_gpu, len(self.count))
        self.squares += sums_by(regions, on_gpu**2, len(self.count))
        np.maximum.at(self.longest_on_host, regions, on_host)

    @property
    def mean(self) -> Floats:
        return np.asarray(self.seconds / np.maximum(self.count, 1))

    @property
    def error(self) -> Floats:
        """The 95% half-width of the mean, by about Student's t, with what the edges may have added."""
        count = np.maximum(self.count, 2)
        variance = np.maximum(self.squares - count * self.mean**2, 0) / (count - 1)
        return np.asarray((2 + 3 / count) * np.sqrt(variance / count) + self.waiting / count + _EDGE_SECONDS)

    def adjusted(self, counts: Floats, seconds: float) -> Floats:
        """Adjust the means by least squares, so that these counts of segments take these seconds."""
        means, variances = self.mean, counts * self.error**2 * (self.count > 0)
        for _ in range(3):
            means = np.maximum(
                means + variances * (seconds - counts @ means) / (counts @ variances + 1e-30), 0
            )
            variances = variances * (means > 0)
        return means


def edges_on(rank: Rank, gpus: tuple[str, ...]) -> Rows:
    """Return a rank's edges on any of these GPUs, in order of time."""
    starts = [gpu.removeprefix("GPU-")[:8] for gpu in gpus]
    own = [number for number in np.unique(rank.gpu_edges["gpu"]).tolist() if f"{number:08x}" in starts]
    edges = rank.gpu_edges[np.isin(rank.gpu_edges["gpu"], own)]
    return edges[np.argsort(edges["time_ns"], kind="stable")]


class _Events:
    """A rank's events lane by lane, with a known one added at each lane's two ends. Times are in seconds."""

    def __init__(self, rank: Rank, tree: TreeIndex, edges: Rows) -> None:
        events = by_lane(rank.events)
        times_ns, is_mark = events["time_ns"], (events["edge"] > Edge.END) | tree.is_spacing[events["region"]]
        timed, gpu_ns = np.zeros(len(events), bool), times_ns
        if len(edges):
            nearest = edges[edges["time_ns"].searchsorted(times_ns).clip(max=len(edges) - 1)]
            timed = nearest["time_ns"] == times_ns
            gpu_ns = np.where(timed, nearest["gpu_ns"], times_ns)
        is_first = np.diff(events["lane"].astype(int), prepend=-1) != 0
        known = timed | (events["fencing"] >= Fencing.FENCED) | (is_mark & is_first & bool(len(edges)))
        # No work is launched at a pause, or at a cut in time. These are as well known as the event before.
        is_own = known | ~is_mark | is_first | (times_ns < rank.begin_ns)
        last = np.maximum.accumulate(np.arange(len(events)) * is_own)
        known, gpu_ns = known[last], np.maximum(gpu_ns[last], times_ns)

        places = np.append(np.flatnonzero(is_first), len(events)).repeat(2)[1:-1]
        ends_ns = np.tile(
            [min(rank.begin_ns, times_ns.min()), max(rank.end_ns, gpu_ns.max())], len(places) // 2
        )
        self.rows, self.is_real = events, np.insert(np.ones(len(events), bool), places, False)
        self.host, self.gpu = (
            (np.insert(ns, places, ends_ns) - rank.begin_ns) / 1e9 for ns in (times_ns, gpu_ns)
        )
        self.known, self.timed = np.insert(known, places, True), np.insert(timed, places, False)
        #: Each segment's region, and whether it is one of the program's: in a lane, and not paused.
        self.regions = np.insert(innermost(events, tree), places, ROOT)[:-1]
        self.counts = np.insert(events["edge"] != Edge.PAUSE, places, np.arange(len(places)) % 2 == 0)[:-1]
        #: For each segment, the place of the last known event before it, and of the next.
        places, self.brackets = np.flatnonzero(self.known), np.cumsum(self.known[:-1]) - 1
        self.firsts, self.lasts = places[self.brackets], places[self.brackets + 1]

    def impute(self, samples: Samples) -> Floats:
        """Give each unknown event a time on the GPU, and return what the samples expect of each segment."""
        host, gpu, regions = np.diff(self.host).clip(0), np.diff(self.gpu).clip(0), self.regions
        is_sample = self.timed[:-1] & self.timed[1:] & self.counts
        samples.add(
            regions[is_sample], host[is_sample], gpu[is_sample], (self.gpu - self.host)[:-1][is_sample]
        )
        is_near = (self.timed[self.firsts] | self.timed[self.lasts]) & self.counts
        beyond = np.where(is_near, np.maximum(host - samples.longest_on_host[regions], 0), host)
        is_open = is_near & ~(self.known[:-1] & self.known[1:])
        room = (self.gpu[self.lasts] - self.gpu[self.firsts])[is_open & self.known[:-1]].sum() - beyond[
            is_open
        ].sum()
        means = samples.adjusted(sums_by(regions[is_open], None, len(samples.count)), room)
        weights = means[regions] * is_near + beyond
        so_far, begins, ends = running_sum(weights + 1e-9), self.gpu[self.firsts], self.gpu[self.lasts]
        part = (so_far[:-1] - so_far[self.firsts]) / (so_far[self.lasts] - so_far[self.firsts])
        self.gpu[:-1] = np.maximum(begins + part * (ends - begins), self.host[:-1])
        samples.on_host += sums_by(regions, host * self.counts, len(samples.count))
        samples.on_gpu += sums_by(regions, np.diff(self.gpu).clip(0) * self.counts, len(samples.count))
        return np.asarray(samples.mean[regions] * is_near + beyond)

    def moved(self, begin_ns: int) -> Rows:
        """Return the rank's own events, with their times on the GPU."""
        moved = self.rows.copy()
        moved["time_ns"] = begin_ns + np.rint(self.gpu[self.is_real] * 1e9).astype(np.int64)
        return moved

    def reach(self, chosen: Mask, size: int) -> Floats:
        """Return, for each region, the time between known events in which it has any of these segments."""
        _, one_each = np.unique(self.brackets[chosen] * size + self.regions[chosen], return_index=True)
        places = np.flatnonzero(chosen)[one_each]
        return sums_by(
            self.regions[places], self.gpu[self.lasts[places]] - self.gpu[self.firsts[places]], size
        )


def events_on_gpu(rank: Rank, tree: TreeIndex, edges: Rows) -> tuple[Rows, Mask]:
    """Return a rank's events with their times on one GPU, and which of those times are known."""
    events = _Events(rank, tree, edges)
    events.impute(Samples(tree.size))
    return events.moved(rank.begin_ns), events.known[events.is_real]


def _unsure_bins(totals: Rows) -> Mask:
    """Mark the totals of each bin in which any call may have run ahead."""
    return np.isin(totals["time_ns"], totals["time_ns"][totals["fenced_calls"] < totals["calls"]])


def gpu_timeline(rank: Rank, host: Timeline, edges: Rows, samples: Samples, origin_ns: int) -> Timeline:
    """Return the ``host``'s timeline as one GPU had it, with how far each region's time there may be off."""
    tree, size, totals = host.tree, host.size, rank.totals.copy()
    in_unsure_bin = _unsure_bins(totals)
    unfenced = rank.events["edge"][rank.events["fencing"] < Fencing.FENCED]
    is_all_fenced = len(unfenced) < len(rank.events) and (unfenced > Edge.END).all()
    if not len(rank.events) or (is_all_fenced and not in_unsure_bin.any()):
        return host
    events = _Events(rank, tree, edges)
    weights, timeline = np.diff(events.host), copy(host)
    if len(edges):
        weights, moved = events.impute(samples), events.moved(rank.begin_ns)
        scale = np.where(samples.count > 0, samples.on_gpu / np.maximum(samples.on_host, 1e-9), 1)
        totals["own_ns"] = totals["own_ns"] * np.where(in_unsure_bin, scale[totals["region"]], 1)
        timeline = Timeline.of_rank(replace(rank, events=moved, totals=totals), tree, origin_ns)

    is_unknown, is_sampled = (
        ~(events.known[:-1] & events.known[1:]) & events.counts,
        samples.count >= _ENOUGH_SAMPLES,
    )
    regions, lengths = events.regions[is_unknown], np.diff(events.gpu)[is_unknown]
    imputed, expected, count = (sums_by(regions, each, size) for each in (lengths, weights[is_unknown], None))
    binned = sums_by(totals["region"], totals["own_ns"] / 1e9 * in_unsure_bin, size)
    paused = max(timeline.pauses.union().seconds, binned.sum()) if in_unsure_bin.any() else 0.0
    binned[ROOT] = paused - binned.sum()
    sampling = count * samples.error + abs(imputed - expected)
    sampling += binned * (_TOTALS_ERROR + samples.error / np.maximum(samples.mean, _EDGE_SECONDS))
    # With no sample, a region may have had none of that time, or all of it.
    reach = events.reach(is_unknown & ~is_sampled[events.regions], size) + paused * (binned > 0)
    own = np.where(is_sampled, sampling, [imputed + binned, np.maximum(reach - imputed - binned, 0)])

    rows, is_open = events.rows, ~events.known[events.is_real]
    unknown_edges = sums_by(rows["region"], is_open & (rows["edge"] <= Edge.FORCED_END), size)
    unknown_edges += 2 * sums_by(totals["region"], totals["calls"] - totals["fenced_calls"], size)
    # A call with two known ends holds all that happened inside it.
    timeline.doubt = np.array(
        [own, tree.with_descendants(own) * np.minimum(unknown_edges / host.calls.clip(1), 1)]
    )
    timeline.unfenced = unknown_edges / 2 * ~is_sampled
    return timeline
