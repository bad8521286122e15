"""Dividing a node's energy among its ranks and regions: the second stage of its analysis."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.fit.attribute import attribute_short_regions
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.ledger import Ledger, attribute
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.gpu_activity import START_UP
from hpcenergy.analysis.node.kernel_energy import by_file, trace_node
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.occupancy import Occupancy, divide
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.regions.gpu_side import Samples, edges_on, gpu_timeline
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.analysis.regions.totals import RankTimes, add_waiting_energy, add_waits, totals_for
from hpcenergy.model import roles
from hpcenergy.model.recording import ROOT, Floats, Mask, Rank
from hpcenergy.model.results.figure import EnergyDomain

#: A domain, the positions in ``Node.ranks`` of the ranks that share some of its sensors, and their GPUs. That
#: is None for a part that does its work at the host's time.
_Gpus = tuple[str, ...] | None
_Sharing = tuple[EnergyDomain, tuple[int, ...], _Gpus]


class Division:
    """Gathers what a node's stretches give each rank and region."""

    def __init__(self, whole: NodeEnergy, settings: AnalysisSettings) -> None:
        self._settings = settings
        self.totals = totals_for(whole.node.host, whole.node.ranks, whole.lives)
        living = {id(one): one for one, life in zip(self.totals, whole.lives, strict=True) if life}
        self.sums = NodeResult(ranks=list(living.values()))
        self._steady_from_ns = whole.origin_ns + int((whole.spans[-1][1] - whole.origin_ns) * START_UP)
        #: By a rank's position: the regions that it has entered, and its own time in them after the start-up.
        self._entered: dict[int, Mask] = {}
        self._steady: dict[int, Floats] = {}
        #: Its time in each region, by the identity of its totals. One rank of several steps shares those.
        self._seconds: dict[int, Floats] = {}
        #: By a rank's position and its GPUs.
        self.samples: dict[tuple[int, _Gpus], Samples] = {}

    def add(self, stretch: NodeEnergy, traced: NodeEnergy | None = None) -> None:
        """Divide a stretch. Under --from and --to, kernels get their powers from all that is ``traced``."""
        _Stretch(
            by_file(stretch, traced or stretch), traced and by_file(traced, traced), self._settings, self
        ).run()

    def add_times(
        self, position: int, rank: Rank, timeline: Timeline, found: RankTimes, origin_ns: int
    ) -> None:
        """Add a rank's time in each region, with and without its children."""
        totals, entered = (
            self.totals[position],
            (timeline.calls > 0) | (timeline.seconds > 0) | (found.seconds > 0),
        )
        before = self._entered.get(position, np.zeros_like(entered))
        self._entered[position] = entered | before
        self.sums.times.add_rank(timeline, entered & ~before, found)
        if "step" in rank.facts or self._settings.inputs[1:]:
            self.sums.times.add_hulls(roles.launch_of(rank), _hulls(timeline, origin_ns))
        steady = _own_seconds_after(self._steady_from_ns, timeline, rank)
        add_waits(totals, timeline, steady)
        self._steady[position] = self._steady.get(position, 0) + steady
        self._seconds[id(totals)] = self._seconds.get(id(totals), 0) + found.seconds

    def result(self, whole: NodeEnergy) -> NodeResult:
        """Return a result with only the ranks' totals, the kernels, and the regions' times and energies."""
        for (_, sharers, _), shared in _by_sharing(whole).items():
            lives = _occupancy(whole, sharers)
            joules, bases = (
                np.sum([divide(curve, lives) for curve in shared], axis=0),
                {b for one in shared for b in one.bases},
            )
            for position in sharers:
                self.totals[position].joules += joules[:, position]
                self.totals[position].bases |= bases
        if self._seconds:
            inclusive = self._settings.regions.with_descendants(np.array(list(self._steady.values())))
            self.sums.times.add_spread(np.array(list(self._seconds.values())), inclusive)
        return self.sums


def _by_sharing(energy: NodeEnergy) -> dict[_Sharing, list[Curve]]:
    found: dict[_Sharing, list[Curve]] = {}
    has_edges = any(len(rank.gpu_edges) for rank in energy.node.ranks)
    for one in energy.contributions:
        gpus = (
            tuple(one.meter.sensor.gpus if has_edges else ()) if one.domain in ("gpu", "combined") else None
        )
        found.setdefault((one.domain, one.ranks, gpus), []).append(one.curve)
    return found


def _occupancy(energy: NodeEnergy, positions: tuple[int, ...]) -> Occupancy:
    """Return when each of these ranks has a share. Labels are positions."""
    lives = Intervals.joined(energy.lives[position].labelled(position) for position in positions)
    return Occupancy.of(energy.seconds(lives), len(energy.lives))


def _hulls(timeline: Timeline, origin_ns: int) -> Intervals:
    """Return, for each region, the time from its first start to its last end, in nanoseconds."""
    binned = np.flatnonzero(timeline.binned_calls)
    lives = Intervals(np.full(len(binned), timeline.begin), np.full(len(binned), timeline.end), binned)
    hulls = Intervals.joined([timeline.segments().hulls(), lives])
    for _ in timeline.tree.levels:
        hulls = Intervals.joined([hulls, hulls.relabelled(timeline.tree.parents)]).hulls()
    begins, ends = (origin_ns + np.rint(times * 1e9).astype(np.int64) for times in (hulls.begins, hulls.ends))
    return Intervals(begins, ends, hulls.labels)


class _Stretch:
    """Goes through the ranks in turn. A timeline is large, so each is dropped after its rank's turn."""

    def __init__(
        self, energy: NodeEnergy, traced: NodeEnergy | None, settings: AnalysisSettings, division: Division
    ) -> None:
        self._ranks, self._tree, self._origin_ns = energy.node.ranks, settings.regions, energy.origin_ns
        self._energy, self._division = energy, division
        self._totals, self._result = division.totals, division.sums
        #: By a rank's position, and the GPUs whose side they are of.
        self._timelines: dict[int, dict[_Gpus, Timeline]] = {}
        self._kernels = trace_node(traced or energy, settings, energy if traced else None)
        # A GPU may still be at a region's work when the host has left it.
        self._with_events = [
            position
            for position, rank in enumerate(self._ranks)
            if (len(rank.events) and energy.lives[position]) or self._kernels.has_regions_of(position)
        ]
        self._result.kernels.merge(self._kernels.totals)
        #: By the curve's identity, how the curves of traced GPUs are divided.
        self._traced = {id(one.curve): regions for one, regions in self._kernels.attributed}
        self._sharings = list(_by_sharing(energy).items())
        #: By a rank's position, the places in that list of what it shares. A script may have thousands of
        #: ranks.
        self._shared_by: dict[int, list[int]] = {}
        for place, ((_, sharers, _), _) in enumerate(self._sharings):
            for position in sharers:
                self._shared_by.setdefault(position, []).append(place)
        #: One rank's part of the curves that no fit has dealt with, if any are left.
        self._shares: dict[int, tuple[Curve | None, Occupancy]] = {}

    def run(self) -> None:
        """Divide every contribution among the regions of its ranks."""
        for one, regions in self._kernels.attributed:
            self._result.domain(one.domain).regions += regions
        for position in self._with_events:
            for place in self._shared_by.get(position, []):
                self._attribute(position, place)
            rank, times = self._ranks[position], self._times(position)
            self._division.add_times(position, rank, self._timeline(position), times, self._origin_ns)
            del self._timelines[position]

    def _times(self, position: int) -> RankTimes:
        """A region lasts for its time on the host or on a GPU, whichever is longer."""
        seconds, own = self._kernels.region_seconds(position, self._timeline(position))
        on_gpus = [one for gpus, one in self._timelines[position].items() if gpus is not None]
        for one in on_gpus if len(self._ranks[position].gpu_edges) else ():
            seconds, own = np.maximum(seconds, one.seconds), np.maximum(own, one.own_elapsed)
        return RankTimes(seconds, own, np.min([one.unfenced for one in on_gpus] or [0 * own], axis=0))

    def _timeline(self, position: int, gpus: _Gpus = None) -> Timeline:
        rank, known = self._ranks[position], self._timelines.setdefault(position, {})
        if None not in known:
            known[None] = Timeline.of_rank(rank, self._tree, self._origin_ns)
        if gpus is not None and gpus not in known:
            samples = Samples(self._tree.size)
            if len(edges := edges_on(rank, gpus)):
                samples = self._division.samples.setdefault((position, gpus), samples)
            known[gpus] = gpu_timeline(rank, known[None], edges, samples, self._origin_ns)
        return known[gpus]

    def _attribute(self, position: int, place: int) -> None:
        (domain, positions, gpus), _ = self._sharings[place]
        if place not in self._shares:
            lives = _occupancy(self._energy, positions)
            self._shares[place] = self._fit_or_share(place, lives), lives
        share, sharers = self._shares[place]
        if share:
            timeline = self._timeline(position, gpus)
            count = sharers.holders_during(timeline.begin, timeline.end)
            self._add(domain, [position], [timeline], attribute(share, timeline, count))

    def _fit_or_share(self, place: int, lives: Occupancy) -> Curve | None:
        """Attribute the curves that can be fitted, and return one rank's part of those not traced either."""
        (domain, sharers, gpus), shared = self._sharings[place]
        plain = []
        for curve in shared:
            traced = self._traced.get(id(curve))
            members = sorted({*self._with_events} & {*sharers}) if curve.samples or traced else []
            timelines = [self._timeline(position, None if traced else gpus) for position in members]
            if traced:
                add_waiting_energy([self._totals[n] for n in members], timelines, traced)
            elif fitted := timelines and attribute_short_regions(curve, timelines, lives):
                self._add(domain, members, timelines, fitted)
            else:
                plain.append(curve)
        return lives.one_share(curves.add(plain)) if plain else None

    def _add(
        self, domain: EnergyDomain, positions: list[int], timelines: list[Timeline], ledger: Ledger
    ) -> None:
        add_waiting_energy([self._totals[n] for n in positions], timelines, ledger)
        self._result.domain(domain).regions += ledger


def _own_seconds_after(start_ns: int, timeline: Timeline, rank: Rank) -> Floats:
    """Return each region's time, without its children, from a time on."""
    start = timeline.begin + (start_ns - rank.begin_ns) / 1e9
    lengths = np.minimum(timeline.starts + timeline.lengths - start, timeline.lengths)
    own = sums_by(timeline.regions, np.maximum(lengths, 0, out=lengths), timeline.tree.size)
    if len(rank.totals):
        later = rank.totals[rank.totals["time_ns"] > start_ns]
        own += sums_by(later["region"], later["own_ns"] / 1e9, timeline.tree.size)
    own[ROOT] = 0
    return own
