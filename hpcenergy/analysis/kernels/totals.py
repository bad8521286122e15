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
    UNMETERED_SECONDS = 12  # on GPUs whose energy is not counted, which add no held seconds
    UNTRACED_CALLS = 13  # the part of the calls that is extrapolated
    REPLAYED = 14  # the joules that rest on replays
    REPLAYED_SECONDS, CAPPED_SECONDS = 15, 16  # that a replay stands for, and one that met the power cap
    TIME_ERROR_JOULES = 17  # the part of a replayed kernel's error that is in its time, and not in its power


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
    #: The regions whose work some GPU's trace may have missed altogether, and those with traced work.
    missed: set[int] = field(default_factory=set)
    with_work: set[int] = field(default_factory=set)
    bases: set[Basis] = field(default_factory=set)
    #: How many GPUs were traced.
    gpus: int = 0
    #: The most that any of them can draw for a moment.
    most_watts: float = 0.0
    #: Whether other jobs used any of them, whose kernels then look like idle time.
    is_shared: bool = False
    #: Whether CUPTI reported any call, even if only at times of which too little is known to use it.
    has_calls: bool = False
    #: The traced GPUs' models.
    models: set[str] = field(default_factory=set)
    #: Over the time that tests the replays: its seconds, and its predicted and measured joules.
    replay_test: Floats = field(default_factory=lambda: np.zeros(3))

    @property
    def never_traced(self) -> set[int]:
        """The regions that ran only while tracing was off, so that their time on the GPU is unknown."""
        return self.missed - self.with_work

    def forget_energy(self) -> None:
        """Keep only the times, as the GPU's energy is not counted."""
        self.bases = set()
        for sums in (self.kernels, self.other):
            sums[Sum.UNMETERED_SECONDS], sums[Sum.HELD_SECONDS] = sums[Sum.SECONDS], 0

    def merge(self, other: KernelTotals) -> None:
        self.kernels = padded_sum(self.kernels, other.kernels)
        self.other += other.other
        for name, regions in other.launchers.items():
            self.launchers.setdefault(name, set()).update(regions)
        self.region_seconds = padded_sum(self.region_seconds, other.region_seconds)
        self.missed |= other.missed
        self.with_work |= other.with_work
        self.bases |= other.bases
        self.gpus += other.gpus
        self.most_watts = max(self.most_watts, other.most_watts)
        self.is_shared |= other.is_shared
        self.has_calls |= other.has_calls
        self.models |= other.models
        self.replay_test += other.replay_test

    @classmethod
    def without_kernels(cls, kind: Time, seconds: float, joules: Floats, bases: set[Basis]) -> KernelTotals:
        """Make the totals of a GPU on which nothing was traced."""
        totals = cls(bases=set(bases))
        totals.other[: Sum.HIGH + 1, kind] = joules
        totals.other[[Sum.SECONDS, Sum.TRACED_SECONDS, Sum.HELD_SECONDS], kind] = seconds
        return totals
