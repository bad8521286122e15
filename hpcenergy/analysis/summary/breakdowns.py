"""A job's sums of joules as the breakdowns of its summary."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.figures import breakdown, figure
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.power.curve import HIGH, LOW, VALUE
from hpcenergy.analysis.regions.attribute import DOWN, EXCLUSIVE, INCLUSIVE, RESOLVED, UP, Attribution
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Ints
from hpcenergy.model.results.figure import RESOLUTIONS, Basis, Breakdown, BreakdownKey, Figure

#: A figure gets its mark if more than this part of it rests on a fit, on replays or on windows.
MARKED = 0.05


def job_energy(totals: NodeResult) -> Breakdown:
    """Return the job's joules by domain."""
    figures: dict[BreakdownKey, Figure] = {
        name: figure(domain.joules, domain.bases) for name, domain in totals.domains.items()
    }
    if figures:
        joules = sum(domain.joules for domain in totals.domains.values()) + totals.total_correction
        figures["total"] = figure(joules, totals.total_bases)
    return breakdown(figures)


def job_share(totals: NodeResult) -> Breakdown | None:
    """Return the job's estimated part of its energy, or None if it had the hardware to itself."""
    if not totals.is_shared:
        return None
    shares: dict[BreakdownKey, Floats] = {name: domain.job_share for name, domain in totals.domains.items()}
    shares["total"] = np.sum(list(shares.values()), axis=0)
    return breakdown({name: figure(share, ["estimated"]) for name, share in shares.items()})


class RegionFigures:
    """Every region's breakdowns. The root has what lies outside all regions."""

    def __init__(self, totals: NodeResult, tree: TreeIndex) -> None:
        self._bases: dict[BreakdownKey, set[Basis]] = {
            name: one.bases for name, one in totals.domains.items()
        }
        sums: dict[BreakdownKey, Attribution] = {}
        total = Attribution.empty(tree.size)
        for name, domain in totals.domains.items():
            attribution = sums[name] = Attribution.empty(tree.size)
            attribution.add(domain.regions)
            attribution.joules[:, ROOT] = domain.joules - attribution.joules.sum(axis=1)
            _spread_deficits(attribution.joules)
            total.add(attribution)
        if sums:
            sums["total"] = total
            self._bases["total"] = {basis for bases in self._bases.values() for basis in bases}
        self._rows = {key: _rows(attribution, tree) for key, attribution in sums.items()}

    def exclusive(self, region: int) -> Breakdown:
        return self._of(EXCLUSIVE, region)

    def inclusive(self, region: int) -> Breakdown:
        return self._of(INCLUSIVE, region)

    def _of(self, which: int, region: int) -> Breakdown:
        figures = {}
        for key, rows in self._rows.items():
            *bounds, resolution, is_extrapolated = rows[which][region]
            figures[key] = figure(
                bounds, {*self._bases[key], "estimated"} if is_extrapolated else self._bases[key]
            )
            figures[key]["resolution"] = RESOLUTIONS[int(resolution)]
        return breakdown(figures)


def _spread_deficits(joules: Floats) -> None:
    """Raise negative ``joules`` (3, regions) to 0, at the cost of the others.

    The rest of a node is negative wherever the node's meter reads less than its parts.
    """
    kept = joules[VALUE].clip(0)
    joules += kept * max(joules[VALUE].sum(), 0) / max(kept.sum(), 1e-30) - joules[VALUE]
    joules[:, ROOT] = joules[:, ROOT].clip(0)


def resolution_index(joules: Floats, down: Floats, up: Floats, fitted: Floats, replayed: Floats) -> Ints:
    """Return the position in ``RESOLUTIONS`` for joules with these errors, and so many fitted or replayed."""
    from_worst = [(down + up) / 2 > RESOLVED * joules, replayed > MARKED * joules, fitted > MARKED * joules]
    return np.select(from_worst, [3, 2, 1], 0)


def _rows(attribution: Attribution, tree: TreeIndex) -> list[list[list[float]]]:
    """Return value, low, high, resolution and whether extrapolated, by [EXCLUSIVE or INCLUSIVE][region]."""
    joules = np.array([attribution.joules, tree.with_descendants(attribution.joules)])
    down, up = attribution.lag_uncertainty[:, DOWN], attribution.lag_uncertainty[:, UP]
    resolution = resolution_index(joules[:, VALUE], down, up, attribution.fitted, attribution.replayed)
    is_extrapolated = attribution.extrapolated > MARKED * joules[:, VALUE]
    columns = [joules[:, VALUE], joules[:, LOW] - down, joules[:, HIGH] + up, resolution, is_extrapolated]
    rows: list[list[list[float]]] = np.stack(columns, axis=-1).tolist()
    return rows
