"""The ledger's arrays as the breakdowns of the JSON summary."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpcenergy.analysis.figures import Figure, figure
from hpcenergy.analysis.node.result import DOMAINS, Ledger
from hpcenergy.analysis.power.curve import HIGH, LOW, VALUE
from hpcenergy.analysis.regions.attribute import DOWN, EXCLUSIVE, INCLUSIVE, RESOLVED, UP, Attribution
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.model.recording import ROOT, RegionTree

Breakdown = dict[str, Figure | None]

#: From best to worst.
RESOLUTIONS = ["measured", "fitted", "unresolved"]


def _breakdown(figures: dict[str, Figure]) -> Breakdown:
    return {name: figures.get(name) for name in ("total", *DOMAINS)}


def job_energy(ledger: Ledger) -> Breakdown:
    figures = {domain: figure(account.joules, account.bases) for domain, account in ledger.accounts.items()}
    if figures:
        total = sum(account.joules for account in ledger.accounts.values()) + ledger.total_correction
        figures["total"] = figure(total, ledger.total_bases)
    return _breakdown(figures)


def job_share(ledger: Ledger) -> Breakdown | None:
    if not ledger.shared:
        return None
    shares = {domain: account.job_share for domain, account in ledger.accounts.items()}
    shares["total"] = np.sum(list(shares.values()), axis=0)
    return _breakdown({name: figure(share, ["estimated"]) for name, share in shares.items()})


class RegionFigures:
    def __init__(self, ledger: Ledger, regions: RegionTree) -> None:
        tree = TreeIndex(regions)
        self._bases = {domain: account.bases for domain, account in ledger.accounts.items()}
        self._columns: dict[str, list[Any]] = {}
        sums: dict[str, Attribution] = {}
        for domain, account in ledger.accounts.items():
            sums[domain] = Attribution.empty(tree.size)
            sums[domain].add(account.regions)
            sums[domain].joules[:, ROOT] = np.maximum(account.joules - sums[domain].joules.sum(axis=1), 0)
        if sums:
            total = Attribution.empty(tree.size)
            for attribution in sums.values():
                total.add(attribution)
            sums["total"] = total
            self._bases["total"] = set().union(*self._bases.values())
        for name, attribution in sums.items():
            joules = np.array([attribution.joules, tree.with_descendants(attribution.joules)])
            down, up = attribution.lag_uncertainty[:, DOWN], attribution.lag_uncertainty[:, UP]
            unresolved = (down + up) / 2 > RESOLVED * joules[:, VALUE]
            resolution = np.where(unresolved, 2, attribution.fitted > 0.05 * joules[:, VALUE])
            columns = [joules[:, VALUE], joules[:, LOW] - down, joules[:, HIGH] + up, resolution]
            self._columns[name] = np.stack(columns, axis=-1).tolist()

    def _of(self, which: int, region: int) -> Breakdown:
        figures = {}
        for name, columns in self._columns.items():
            value, low, high, resolution = columns[which][region]
            figures[name] = figure((value, low, high), self._bases[name])
            figures[name]["resolution"] = RESOLUTIONS[int(resolution)]
        return _breakdown(figures)

    def own(self, region: int) -> Breakdown:
        return self._of(EXCLUSIVE, region)

    def whole(self, region: int) -> Breakdown:
        return self._of(INCLUSIVE, region)
