"""The region tree as arrays."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.model.recording import (
    GPU_COPY_KIND,
    KOKKOS_WORK_KINDS,
    MPI_KIND,
    ROOT,
    Floats,
    Ints,
    Mask,
    RegionTree,
)


class TreeIndex:
    """A region tree as arrays, for sums over many regions at once."""

    def __init__(self, regions: RegionTree) -> None:
        self._set_parents(np.array(regions.parents, np.intp))
        kinds = np.array(regions.kinds)
        #: The regions that are blocking MPI calls.
        self.mpi_regions = np.flatnonzero(kinds == MPI_KIND)
        #: Which regions are Kokkos kernels or copies, and which hold the name of a traced copy.
        self.is_kokkos_work, self.is_gpu_copy = np.isin(kinds, KOKKOS_WORK_KINDS), kinds == GPU_COPY_KIND

    @classmethod
    def of_parents(cls, parents: Ints) -> TreeIndex:
        """Make a tree of bare nodes, in which a parent's number is below its children's."""
        tree = cls(RegionTree())
        tree._set_parents(parents)
        return tree

    def _set_parents(self, parents: Ints) -> None:
        self.size, self.parents = len(parents), parents
        depth = np.zeros(self.size, int)
        above: Ints = np.arange(self.size)
        while above.any():
            depth += above != ROOT
            above = parents[above]
        #: The regions at each depth below the root, shallowest first.
        self.levels = [np.flatnonzero(depth == level) for level in range(1, depth.max() + 1)]

    def common_ancestors(self, first: Ints, second: Ints) -> Ints:
        """Return, for each pair of regions, the innermost one that holds both."""
        outer, inner = np.minimum(first, second), np.maximum(first, second)
        apart = np.flatnonzero(outer != inner)
        while len(apart):
            pair = outer[apart], self.parents[inner[apart]]
            outer[apart], inner[apart] = np.minimum(*pair), np.maximum(*pair)
            apart = apart[pair[0] != pair[1]]
        return np.asarray(outer)

    def nearest(self, marked: Mask) -> Ints:
        """Return each region's innermost marked ancestor, which may be itself, or else the root."""
        nearest = np.arange(self.size)
        for level in self.levels:
            nearest[level] = np.where(marked[level], level, nearest[self.parents[level]])
        return nearest

    def with_descendants(self, own: Floats | Mask) -> Floats:
        """Add to each region's entry those of all its descendants, along the last axis."""
        total = own.astype(float)
        for level in reversed(self.levels):
            np.add.at(total.T, self.parents[level], total.T[level])
        return total

    def of_children(self, values: Floats) -> Floats:
        sums = sums_by(self.parents, values, self.size)
        sums[ROOT] -= values[ROOT]
        return sums
