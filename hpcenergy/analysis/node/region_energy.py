"""Entering one node's ranks and regions in the ledger."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.findings.gpu_activity import START_UP
from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.regions.attribute import attribute
from hpcenergy.analysis.regions.rank_totals import add_shares
from hpcenergy.analysis.regions.short.attribute import attribute_short_regions
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Node, Rank

#: The curves of each domain that each set of ranks shares.
Shared = dict[tuple[str, tuple[int, ...]], list[Curve]]


def _own_seconds_after(start: float, timeline: Timeline, rank: Rank, origin_ns: int) -> Floats:
    lengths = np.minimum(timeline.starts + timeline.lengths - start, timeline.lengths)
    own = sums_by(timeline.regions, np.maximum(lengths, 0, out=lengths), timeline.tree.size)
    if len(rank.totals):
        later = rank.totals[rank.totals["time_ns"] > origin_ns + int(start * 1e9)]
        own += sums_by(later["region"], later["own_ns"] / 1e9, timeline.tree.size)
    own[ROOT] = 0
    return own


def enter_regions(node: Node, shared: Shared, tree: TreeIndex, origin_ns: int, ledger: Ledger) -> None:
    """A timeline is large, so each is made when first needed and dropped after its rank's turn."""
    ranks, accounts = node.ranks, ledger.ranks.open(node.host, node.ranks)
    lifetimes = (np.array([(rank.begin_ns, rank.end_ns) for rank in ranks]) - origin_ns) / 1e9
    active = [position for position, rank in enumerate(ranks) if len(rank.events)]
    timelines: dict[int, Timeline] = {}
    shares: dict[tuple[str, tuple[int, ...]], Curve | None] = {}
    seconds: dict[int, Floats] = {}
    steady: list[Floats] = []
    steady_from = lifetimes.max() * START_UP

    def timeline(position: int) -> Timeline:
        if position not in timelines:
            timelines[position] = Timeline(ranks[position], tree, origin_ns)
        return timelines[position]

    def fit_or_share(domain: str, sharers: tuple[int, ...]) -> Curve | None:
        """Enter the curves that can be fitted, for all their ranks. Returns a rank's part of the others."""
        plain = []
        for curve in shared[domain, sharers]:
            members = [n for n in active if n in sharers] if curve.samples else []
            together = [timeline(n) for n in members]
            if result := together and attribute_short_regions(curve, together, lifetimes[list(sharers)]):
                ledger.ranks.add_waiting_energy([accounts[n] for n in members], together, result)
                ledger.account(domain).regions.add(result)
            else:
                plain.append(curve)
        return curves.share(curves.add(plain), lifetimes[list(sharers)]) if plain else None

    for (_, sharers), sensors in shared.items():
        if sharers:
            add_shares([accounts[n] for n in sharers], lifetimes[list(sharers)], sensors)
    for position in active:
        account = accounts[position]
        ledger.times.add(timeline(position))
        steady.append(_own_seconds_after(steady_from, timeline(position), ranks[position], origin_ns))
        ledger.ranks.add_waits(account, timeline(position), steady[-1])
        seconds[id(account)] = seconds.get(id(account), 0) + timeline(position).seconds
        for domain, sharers in (key for key in shared if position in key[1]):
            if (domain, sharers) not in shares:
                shares[domain, sharers] = fit_or_share(domain, sharers)
            if share := shares[domain, sharers]:
                result = attribute(
                    timeline(position), share, lifetimes[list(sharers)], domain in ("gpu", "combined")
                )
                ledger.ranks.add_waiting_energy([account], [timeline(position)], result)
                ledger.account(domain).regions.add(result)
        del timelines[position]
    if seconds:
        ledger.times.add_spread(np.array(list(seconds.values())), tree.with_descendants(np.array(steady)))
