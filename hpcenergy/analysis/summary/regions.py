"""The summary's energy by part, and its lists of regions, ranks and programs."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.figures import add_figures, breakdown, figure
from hpcenergy.analysis.ledger import DOWN, EXCLUSIVE, INCLUSIVE, MARKED, UP, Ledger, resolution_of
from hpcenergy.analysis.names import display_names
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.power.curve import HIGH, LOW, VALUE
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.regions.totals import RankTotals, TimeTable
from hpcenergy.analysis.stacks.attribute import wilson
from hpcenergy.model.recording import ROOT, Floats, RegionTree
from hpcenergy.model.results.figure import RESOLUTIONS, Basis, Breakdown, BreakdownKey, Figure
from hpcenergy.model.results.summary import ProgramEntry, RankEntry, RegionEntry


def job_energy(totals: NodeResult, as_read: bool = False) -> Breakdown:
    """Return the job's joules by domain. ``as_read`` keeps out of their ranges what all rows share."""
    joules = {
        name: domain.joules + domain.widening * (not as_read) for name, domain in totals.domains.items()
    }
    figures: dict[BreakdownKey, Figure] = {
        name: figure(one, totals.domains[name].bases) for name, one in joules.items()
    }
    if figures:
        total = sum(joules.values()) + totals.total_correction + totals.total_widening * (not as_read)
        figures["total"] = figure(total, totals.total_bases)
    return breakdown(figures)


def job_share(totals: NodeResult) -> Breakdown | None:
    """Return the job's estimated part of its energy, or None if it had the hardware to itself."""
    if not totals.is_shared:
        return None
    figures: dict[BreakdownKey, Figure] = {
        name: figure(one.job_share, one.bases if one.job_share[VALUE] == one.joules[VALUE] else ["estimated"])
        for name, one in totals.domains.items()
    }
    total = figure(sum(one.job_share for one in totals.domains.values()) + np.zeros(3), ["estimated"])
    return breakdown({**figures, "total": total})


class RegionFigures:
    """Every region's breakdowns. The root has what lies outside all regions."""

    def __init__(self, totals: NodeResult, tree: TreeIndex) -> None:
        self._bases: dict[BreakdownKey, set[Basis]] = {
            name: one.bases for name, one in totals.domains.items()
        }
        sums: dict[BreakdownKey, Ledger] = {}
        total = Ledger.empty(tree.size)
        for name, domain in totals.domains.items():
            ledger = sums[name] = Ledger.empty(tree.size) + domain.regions
            ledger.joules[:, ROOT] = domain.joules - ledger.joules.sum(axis=1)
            _spread_deficits(ledger.joules)
            total += ledger
        if sums:
            sums["total"] = total
            self._bases["total"] = {basis for bases in self._bases.values() for basis in bases}
        self._rows = {key: _rows(ledger, tree) for key, ledger in sums.items()}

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


def _rows(ledger: Ledger, tree: TreeIndex) -> list[list[list[float]]]:
    """Return value, low, high, resolution and whether extrapolated, by [EXCLUSIVE or INCLUSIVE][region]."""
    joules = np.array([ledger.joules, tree.with_descendants(ledger.joules)])
    down, up = ledger.errors[:, DOWN], ledger.errors[:, UP]
    resolution = resolution_of(joules[:, VALUE], ledger.fitted, ledger.replayed, ledger.unresolved)
    is_extrapolated = ledger.extrapolated > MARKED * joules[:, VALUE]
    columns = [joules[:, VALUE], joules[:, LOW] - down, joules[:, HIGH] + up, resolution, is_extrapolated]
    rows: list[list[list[float]]] = np.stack(columns, axis=-1).tolist()
    return rows


def region_entries(
    regions: RegionTree,
    tree: TreeIndex,
    times: TimeTable,
    figures: RegionFigures,
    totals: NodeResult,
    is_whole: bool,
) -> list[RegionEntry]:
    """List the regions that any rank entered, depth first. Only a whole job has flops, bytes and work."""
    reported, kernels = totals.completeness, totals.kernels
    gpu_seconds = tree.with_descendants(padded_sum(np.zeros(tree.size), kernels.region_seconds))
    declared = np.zeros((4, tree.size))
    for region, counts in reported.declared.items() if is_whole else ():
        declared[:, region] = *np.sum(counts, axis=0), np.any(np.array(counts)[:, :2])
    flops, moved, work, declares = tree.with_descendants(declared)
    entries, most_ranks, unknown = [], reported.ranks, kernels.never_traced - kernels.launchers.keys()
    order = _depth_first(regions, times)
    names = display_names(regions.names[number] for number in order)
    for number in order:
        # A rank of each of several job steps is still one rank.
        ranks = min(int(times.ranks[number]), most_ranks)
        seconds = float(times.seconds[number]) / ranks
        entries.append(
            RegionEntry(
                path=regions.path(number),
                display_name=names[regions.names[number]],
                kind=regions.kinds[number],
                calls=int(times.calls[number]),
                seconds=seconds,
                # A rank that changed nodes between job steps was seen in pieces.
                seconds_min=min(float(times.least[number]), seconds),
                seconds_max=max(float(times.most[number]), seconds),
                self_seconds=float(times.own_seconds[number]) / ranks,
                gpu_seconds=float(gpu_seconds[number]) if kernels.gpus and number not in unknown else None,
                ranks=ranks,
                unclosed=int(times.unclosed[number]),
                unfenced=int(np.ceil(times.unfenced[number])),
                flops=float(flops[number]) if declares[number] else None,
                bytes=float(moved[number]) if declares[number] else None,
                work=float(work[number]) or None,
                energy=figures.inclusive(number),
                self_energy=figures.exclusive(number),
            )
        )
    return entries


def _depth_first(regions: RegionTree, times: TimeTable) -> list[int]:
    children: dict[int, list[int]] = {}
    for number, parent in enumerate(regions.parents):
        if number != ROOT and times.ranks[number]:
            children.setdefault(parent, []).append(number)
    order, stack = [], [ROOT]
    while stack:
        order.append(stack.pop())
        stack += reversed(children.get(order[-1], []))
    return order[1:]


def rank_entries(ranks: list[RankTotals]) -> list[RankEntry]:
    """List the ranks in the order of their numbers."""
    uses_mpi = any(rank.sampled_mpi[0] for rank in ranks)
    return [_rank_entry(rank, uses_mpi) for rank in sorted(ranks, key=lambda rank: rank.number)]


def _rank_entry(rank: RankTotals, uses_mpi: bool) -> RankEntry:
    has_mpi = rank.bases and rank.mpi_seconds is not None
    entry = RankEntry(
        rank=rank.number,
        node=rank.host,
        program=rank.program,
        seconds=rank.seconds,
        joules=figure(rank.joules.tolist(), rank.bases) if rank.bases else None,
        mpi_seconds=rank.mpi_seconds,
        mpi_joules=figure(rank.mpi_joules.tolist(), rank.bases) if has_mpi else None,
        mpi_seconds_range=None,
    )
    seconds, sampled, samples, *joules = rank.sampled_mpi.tolist()
    if uses_mpi and rank.mpi_seconds is None and sampled:
        part, unseen = seconds / sampled, max(rank.seconds - sampled, 0)
        low, high = (float(end) for end in wilson(np.array(part), samples))
        entry["mpi_seconds"], entry["mpi_seconds_range"] = seconds, [low * sampled, high * sampled + unseen]
        if rank.bases:
            ends = (
                (joules[LOW] * low / part, joules[HIGH] * high / part)
                if part
                else (0, high * rank.joules[HIGH])
            )
            entry["mpi_joules"] = figure([joules[VALUE], *ends], {*rank.bases, "estimated"})
    return entry


def program_entries(ranks: list[RankEntry]) -> list[ProgramEntry]:
    """Add up the ranks of each program, in the order of the programs' first ranks."""
    groups: dict[str, list[RankEntry]] = {}
    for rank in ranks:
        groups.setdefault(rank["program"], []).append(rank)
    return [
        ProgramEntry(
            name=name,
            ranks=len(group),
            seconds=sum(rank["seconds"] for rank in group) / len(group),
            joules=add_figures([rank["joules"] for rank in group], skip_unknown=True),
        )
        for name, group in groups.items()
    ]
