"""The summary's list of regions."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.names import display_names
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.regions.times import TimeTable
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.analysis.summary.breakdowns import RegionFigures
from hpcenergy.model.recording import ROOT, RegionTree
from hpcenergy.model.results.summary import RegionEntry


def region_entries(
    regions: RegionTree, tree: TreeIndex, times: TimeTable, figures: RegionFigures, totals: NodeResult
) -> list[RegionEntry]:
    """List the regions that any rank entered, depth first."""
    reported, kernels = totals.completeness, totals.kernels
    gpu_seconds = tree.with_descendants(padded_sum(np.zeros(tree.size), kernels.region_seconds))
    declared = np.zeros((3, tree.size))
    for region, counts in reported.declared.items():
        declared[:, region] = *np.sum(counts, axis=0), 1
    flops, moved, declares = tree.with_descendants(declared)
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
                unfenced=int(times.unfenced[number]),
                flops=float(flops[number]) if declares[number] else None,
                bytes=float(moved[number]) if declares[number] else None,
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
