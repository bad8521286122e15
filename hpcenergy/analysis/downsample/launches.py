"""Leaving out the calls of Kokkos kernels that CUPTI traced.

Such a call is only the launch, and between windows it is counted and leaves no events. So the calls are no
picture of when the kernels ran.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from hpcenergy.model.recording import KOKKOS_WORK_KINDS, ROOT, Edge, Rank, RegionTree


def untimed_kernels(rank: Rank, regions: RegionTree) -> list[int]:
    """Return the Kokkos kernels and copies that have calls which were counted and not timed."""
    if not rank.gpu_tracks:
        return []
    counted = np.unique(rank.totals["region"][rank.totals["own_ns"] == 0]).tolist()
    return [region for region in counted if regions.kinds[region] in KOKKOS_WORK_KINDS]


def launched_kernels(rank: Rank, regions: RegionTree) -> list[int]:
    """Return the Kokkos kernels and copies that were traced, or else counted."""
    launchers = np.unique(rank.gpu_calls["region"]).tolist()
    traced = {region for region in launchers if regions.kinds[region] in KOKKOS_WORK_KINDS}
    return sorted(traced.union(untimed_kernels(rank, regions)))


def without_regions(rank: Rank, left_out: list[int], regions: RegionTree) -> Rank:
    """Return a rank as if it had not entered these regions or their children. Their time is the parent's."""
    if not left_out:
        return rank
    kept_as, chosen = np.arange(len(regions)), set(left_out)
    for region, parent in enumerate(regions.parents):
        if region in chosen or kept_as[parent] != parent:
            kept_as[region] = kept_as[parent]
    is_kept = kept_as == np.arange(len(regions))
    events = rank.events[is_kept[rank.events["region"]] | (rank.events["edge"] >= Edge.PAUSE)]
    totals = rank.totals.copy()
    for count in ("calls", "unfenced_calls", "fenced_calls"):
        totals[count] *= is_kept[totals["region"]]
    for rows in (events, totals):
        rows["region"] = kept_as[rows["region"]]
    totals["own_ns"] *= totals["region"] != ROOT
    return dataclasses.replace(rank, events=events, totals=totals)
