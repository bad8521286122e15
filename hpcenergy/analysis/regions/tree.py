"""The region tree as arrays."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.model.recording import MPI_KIND, ROOT, Floats, Mask, RegionTree


class TreeIndex:
    """A region tree as arrays, for sums over many regions at once."""

    def __init__(self, regions: RegionTree) -> None:
        self.size = len(regions)
        self.parents = np.array(regions.parents, np.intp)
        #: The regions that are blocking MPI calls.
        self.mpi_regions = np.flatnonzero([kind == MPI_KIND for kind in regions.kinds])
        depths = [0]
        for parent in regions.parents[1:]:
            depths.append(depths[parent] + 1)
        depth = np.array(depths)
        #: The regions at each depth below the root, shallowest first.
        self.levels = [np.flatnonzero(depth == level) for level in range(1, max(depths) + 1)]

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
