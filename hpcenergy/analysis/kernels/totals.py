"""The sums behind the kernel table, over any number of GPUs."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.kernels.device import Time
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.figure import Basis


class Sum(IntEnum):
    """The rows of the arrays in ``KernelTotals``."""

    VALUE, LOW, HIGH = range(3)  # joules, as far as the sensor's curve goes
    DOWN, UP = 3, 4  # how far the division among kernels may have moved them
    FITTED, EXTRAPOLATED = 5, 6  # the joules that rest on a fit, or on windows
    CALLS = 7
    SECONDS, TRACED_SECONDS, SECONDS_ERROR = 8, 9, 10
    HELD_SECONDS = 11  # less than the seconds where kernels ran at once


@dataclass
class KernelTotals:
    #: By the region that holds the kernel's name: (Sum, regions).
    kernels: Floats = field(default_factory=lambda: np.zeros((len(Sum), 1)))
    #: (Sum, Time)
    other: Floats = field(default_factory=lambda: np.zeros((len(Sum), len(Time))))
    #: For each name, the regions that launched it.
    launchers: dict[int, set[int]] = field(default_factory=dict)
    #: For each region, how long the work that it launched itself ran.
    region_seconds: Floats = field(default_factory=lambda: np.zeros(1))
    #: The Kokkos kernels and copies that ran only between windows.
    never_traced: set[int] = field(default_factory=set)
    bases: set[Basis] = field(default_factory=set)
    #: How many GPUs were traced.
    gpus: int = 0
    #: The most that any of them can draw for a moment.
    most_watts: float = 0.0
    #: Whether other jobs used any of them, whose kernels then look like idle time.
    is_shared: bool = False

    def merge(self, other: KernelTotals) -> None:
        self.kernels = padded_sum(self.kernels, other.kernels)
        self.other += other.other
        for name, regions in other.launchers.items():
            self.launchers.setdefault(name, set()).update(regions)
        self.region_seconds = padded_sum(self.region_seconds, other.region_seconds)
        self.never_traced |= other.never_traced
        self.bases |= other.bases
        self.gpus += other.gpus
        self.most_watts = max(self.most_watts, other.most_watts)
        self.is_shared |= other.is_shared

    @classmethod
    def without_kernels(cls, kind: Time, seconds: float, joules: Floats, bases: set[Basis]) -> KernelTotals:
        """Make the totals of a GPU on which nothing was traced."""
        totals = cls(bases=set(bases))
        totals.other[: Sum.HIGH + 1, kind] = joules
        totals.other[[Sum.SECONDS, Sum.TRACED_SECONDS, Sum.HELD_SECONDS], kind] = seconds
        return totals
