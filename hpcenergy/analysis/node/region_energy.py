"""Dividing a node's energy among its ranks and regions: the second stage of its analysis."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.findings.gpu_activity import START_UP
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.kernel_energy import trace_node
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.regions import rank_totals
from hpcenergy.analysis.regions.attribute import Attribution, attribute
from hpcenergy.analysis.regions.short.attribute import attribute_short_regions
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.model.recording import ROOT, Floats, Rank
from hpcenergy.model.results.figure import EnergyDomain

#: A domain, and the positions in ``Node.ranks`` of the ranks that share some of its sensors.
_Sharing = tuple[EnergyDomain, tuple[int, ...]]


def attribute_regions(energy: NodeEnergy, settings: AnalysisSettings) -> NodeResult:
    """Return a result that holds only the ranks' totals, the kernels, and the regions' times and energies."""
    return _Division(energy, settings).run()


class _Division:
    """Goes through the ranks in turn. A timeline is large, so each is dropped after its rank's turn."""

    def __init__(self, energy: NodeEnergy, settings: AnalysisSettings) -> None:
        self._ranks, self._tree, self._origin_ns = energy.node.ranks, settings.regions, energy.origin_ns
        self._energy = energy
        self._totals = rank_totals.totals_for(energy.node.host, self._ranks, energy.lives)
        living = {id(one): one for one, life in zip(self._totals, energy.lives, strict=True) if life}
        self._result = NodeResult(ranks=list(living.values()))
        self._with_events = [
            position
            for position, rank in enumerate(self._ranks)
            if len(rank.events) and energy.lives[position]
        ]
        self._timelines: dict[int, Timeline] = {}
        self._kernels = trace_node(energy, settings)
        self._result.kernels = self._kernels.totals
        #: By the curve's identity, how the curves of traced GPUs are divided.
        self._traced = {id(one.curve): regions for one, regions in self._kernels.attributed}
        self._curves: dict[_Sharing, list[Curve]] = {}
        for one in energy.contributions:
            self._curves.setdefault((one.domain, one.ranks), []).append(one.curve)
        #: One rank's part of the curves that no fit has dealt with, if any are left.
        self._shares: dict[_Sharing, Curve | None] = {}

    def run(self) -> NodeResult:
        """Divide every contribution among its ranks, and then among their regions."""
        for (_, sharers), shared in self._curves.items():
            if sharers:
                ranks = [self._totals[position] for position in sharers for _ in self._energy.lives[position]]
                rank_totals.add_shares(ranks, self._lifetimes(sharers), shared)
        for one, regions in self._kernels.attributed:
            self._result.domain(one.domain).regions.add(regions)
        seconds: dict[int, Floats] = {}
        steady: list[Floats] = []
        steady_from = self._energy.seconds(self._energy.spans).max() * START_UP
        for position in self._with_events:
            totals, timeline = self._totals[position], self._timeline(position)
            whole, own = self._kernels.region_seconds(position, timeline)
            self._result.times.add_rank(timeline, whole, own)
            steady.append(_own_seconds_after(steady_from, timeline, self._ranks[position], self._origin_ns))
            rank_totals.add_waits(totals, timeline, steady[-1])
            seconds[id(totals)] = seconds.get(id(totals), 0) + whole
            for sharing in (sharing for sharing in self._curves if position in sharing[1]):
                self._attribute(position, sharing)
            del timeline, self._timelines[position]
        if seconds:
            inclusive = self._tree.with_descendants(np.array(steady))
            self._result.times.add_spread(np.array(list(seconds.values())), inclusive)
        return self._result

    def _lifetimes(self, positions: tuple[int, ...]) -> Floats:
        """Return a row of (begin, end) for each span in which one of these ranks has a share."""
        return self._energy.seconds([span for position in positions for span in self._energy.lives[position]])

    def _timeline(self, position: int) -> Timeline:
        if position not in self._timelines:
            self._timelines[position] = Timeline(self._ranks[position], self._tree, self._origin_ns)
        return self._timelines[position]

    def _attribute(self, position: int, sharing: _Sharing) -> None:
        domain, sharers = sharing
        if sharing not in self._shares:
            self._shares[sharing] = self._fit_or_share(sharing)
        if share := self._shares[sharing]:
            lifetimes, is_asynchronous = self._lifetimes(sharers), domain in ("gpu", "combined")
            self._add(
                domain, [position], attribute(self._timeline(position), share, lifetimes, is_asynchronous)
            )

    def _fit_or_share(self, sharing: _Sharing) -> Curve | None:
        """Attribute the curves that can be fitted, and return one rank's part of those not traced either."""
        domain, sharers = sharing
        lifetimes, plain = self._lifetimes(sharers), []
        for curve in self._curves[sharing]:
            traced = self._traced.get(id(curve))
            members = [n for n in self._with_events if n in sharers] if curve.samples or traced else []
            timelines = [self._timeline(position) for position in members]
            if traced:
                rank_totals.add_waiting_energy([self._totals[n] for n in members], timelines, traced)
            elif fitted := timelines and attribute_short_regions(curve, timelines, lifetimes):
                self._add(domain, members, fitted)
            else:
                plain.append(curve)
        return curves.share(curves.add(plain), lifetimes) if plain else None

    def _add(self, domain: EnergyDomain, positions: list[int], attribution: Attribution) -> None:
        ranks, timelines = [self._totals[n] for n in positions], [self._timeline(n) for n in positions]
        rank_totals.add_waiting_energy(ranks, timelines, attribution)
        self._result.domain(domain).regions.add(attribution)


def _own_seconds_after(start: float, timeline: Timeline, rank: Rank, origin_ns: int) -> Floats:
    """Return each region's time, without its children, from ``start`` on."""
    lengths = np.minimum(timeline.starts + timeline.lengths - start, timeline.lengths)
    own = sums_by(timeline.regions, np.maximum(lengths, 0, out=lengths), timeline.tree.size)
    if len(rank.totals):
        later = rank.totals[rank.totals["time_ns"] > origin_ns + int(start * 1e9)]
        own += sums_by(later["region"], later["own_ns"] / 1e9, timeline.tree.size)
    own[ROOT] = 0
    return own
