"""What a kernel is called."""

from __future__ import annotations

from hpcenergy.analysis.names import demangled
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, RegionTree


def kernel_name(regions: RegionTree, region: int, name: int) -> str:
    """Name a GPU call by its ``region`` and ``name``: with its Kokkos label if it has one."""
    if regions.kinds[region] in KOKKOS_WORK_KINDS:
        return regions.names[region]
    return demangled(regions.names[name])
