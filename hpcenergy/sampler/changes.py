"""Asking the ranks for a window of tracing when a GPU's power, or the node's rate of launches, is new.

All ranks of the node are asked at once, so those that share a GPU are traced together.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from hpcenergy.sampler.ranks import RankReader
from hpcenergy.sensors.base import Reading

_SECOND_NS = 10**9
#: A GPU's power is the median of this much of its latest readings, which a step in it does not blur.
_POWER_NS = 600_000_000
#: Two levels are alike within these factors. Tracing itself slows a quick program by up to a third.
_POWER_FACTOR, _RATE_FACTOR = 1.12, 2.0
#: Added to each rate, so that a few launches more or less are no change.
_LEAST_LAUNCHES_PER_SECOND = 1000
#: A level that has not come back for so long is new again.
_MEMORY_NS = 60 * _SECOND_NS


class _Levels:
    """The levels that one quantity has had while it was traced, or for which a window was asked."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._last_ns: dict[float, int] = {}

    def knows(self, value: float, time_ns: int) -> bool:
        """Tell whether a level like this one is known. If so, it stays known for longer."""
        self._last_ns = {level: ns for level, ns in self._last_ns.items() if time_ns - ns < _MEMORY_NS}
        alike = [level for level in self._last_ns if level / self._factor <= value <= level * self._factor]
        self._last_ns.update(dict.fromkeys(alike, time_ns))
        return bool(alike)

    def add(self, value: float, time_ns: int) -> None:
        self._last_ns[value] = time_ns


class ChangeWatch:
    """Follows the power of one sampler's GPUs, and the launches of all the node's ranks."""

    def __init__(self, time_ns: int) -> None:
        self._begin_ns = self._checked_ns = time_ns
        self._is_needed = False
        self._readings: dict[str, list[Reading]] = {}
        self._powers: dict[str, _Levels] = {}
        self._launches: dict[RankReader, int] = {}
        self._rates = _Levels(_RATE_FACTOR)
        self._requests = 0

    def add(self, readings: Iterable[Reading]) -> None:
        """Keep those that are of a GPU's power until the next check."""
        if self._is_needed:
            for one in readings:
                if one.quantity.startswith("power") and one.sensor.domain == "gpu" and one.value > 0:
                    self._readings.setdefault(one.sensor.id, []).append(one)

    def check(self, ranks: list[RankReader], time_ns: int) -> None:
        """Ask for a window if a level is new while some rank is not being traced."""
        ranks = [rank for rank in ranks if rank.is_traced]
        new = [one for one in self._measure(ranks, time_ns) if not one[0].knows(one[1], time_ns)]
        self._is_needed, self._checked_ns = bool(ranks), time_ns
        if new and any(rank.is_between_windows for rank in ranks):
            # Work that never settles gets 4 windows in 20 s, 32 in an hour, and 150 in a day.
            if self._requests + 1 > 2 + math.sqrt((time_ns - self._begin_ns) / _SECOND_NS) / 2:
                return
            self._requests += 1
            for rank in ranks:
                rank.request_trace(time_ns - _POWER_NS)
        for levels, value in new:
            levels.add(value, time_ns)

    def _measure(self, ranks: list[RankReader], time_ns: int) -> list[tuple[_Levels, float]]:
        """Return each quantity's known levels, and its value since the last check."""
        values = []
        for gpu, readings in self._readings.items():
            watts = sorted(one.value for one in readings if readings[-1].time_ns - one.time_ns <= _POWER_NS)
            values.append((self._powers.setdefault(gpu, _Levels(_POWER_FACTOR)), watts[len(watts) // 2]))
        self._readings = {}
        before, self._launches = self._launches, {rank: rank.launches for rank in ranks}
        if counts := [count - before[rank] for rank, count in self._launches.items() if rank in before]:
            rate = max(sum(counts), 0) * _SECOND_NS / max(time_ns - self._checked_ns, 1)
            values.append((self._rates, rate + _LEAST_LAUNCHES_PER_SECOND))
        return values
