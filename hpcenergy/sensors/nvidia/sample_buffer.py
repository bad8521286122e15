"""Turning the NVIDIA driver's ring of wall-clock power samples into one monotonic series."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import pairwise

#: Gives (epoch microseconds, watts) after a stamp, or None if the call failed.
Fetch = Callable[[int], list[tuple[int, float]] | None]

USUAL_PERIOD_NS = 20_000_000
_REACH_NS = 3_000_000_000  # a little more than the ring holds
_SMALLEST_STEP_NS = 1_000_000
_STALL_NS = 500_000_000


def wall_offset_ns() -> int:
    """Measure the wall clock minus the monotonic one. NTP slews both alike, so only a step changes it."""
    tries = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
    # Being preempted between the clocks would look like a step.
    before, wall, after = min(tries, key=lambda times: times[2] - times[0])
    return wall - (before + after) // 2


class SampleBuffer:
    """Hands out each sample once, in order, whatever the driver makes of "last seen"."""

    def __init__(self, fetch: Fetch, present: list[tuple[int, float]]) -> None:
        """Start following the ring. ``present`` is what it holds now, and only tells the samples' spacing."""
        spacings = sorted(b - a for a, b in pairwise(sorted({stamp for stamp, _ in present})))
        self.period_ns = spacings[len(spacings) // 2] * 1000 if len(spacings) > 2 else USUAL_PERIOD_NS
        self.newest_ns: int | None = None
        #: Whether samples were lost before or among those of the latest drain.
        self.had_gap = False
        self._fetch = fetch
        self._offset_ns = wall_offset_ns()
        self._floor_ns = time.monotonic_ns() - _REACH_NS

    def drain(self) -> list[tuple[int, float]]:
        """Fetch the new samples, as (monotonic nanoseconds, watts)."""
        offsets = self._follow_wall_clock()
        last_seen_us = (self._floor_ns + self._offset_ns) // 1000 if len(offsets) == 1 else 0
        fetched = self._fetch(max(last_seen_us, 0)) or []
        latest_ns = time.monotonic_ns() + self.period_ns
        candidates = sorted((us * 1000 - offset, watts) for us, watts in fetched for offset in offsets)
        samples = []
        self.had_gap = False
        for time_ns, watts in candidates:
            if self._floor_ns < time_ns <= latest_ns:
                if self.newest_ns is not None and time_ns - self.newest_ns > 5 * self.period_ns:
                    self.had_gap = True
                samples.append((time_ns, watts))
                self.newest_ns = time_ns
                # The margin keeps out a sample that comes again under a new offset.
                self._floor_ns = time_ns + self.period_ns // 20
        return samples

    def is_live(self, now_ns: int) -> bool:
        """Tell whether the driver is still adding samples."""
        return self.newest_ns is not None and now_ns - self.newest_ns < max(_STALL_NS, 3 * self.period_ns)

    def _follow_wall_clock(self) -> list[int]:
        """Return the offsets that the ring's stamps may have.

        Just after a step of the clock there are two.
        """
        old, new = self._offset_ns, wall_offset_ns()
        step_ns = new - old
        if abs(step_ns) < _SMALLEST_STEP_NS:
            return [old]
        self._offset_ns = new
        now_ns = time.monotonic_ns()
        if abs(step_ns) > now_ns - self._floor_ns + _REACH_NS:
            return [old, new]  # the wrong one puts a sample long ago or in the future
        # Either offset gives a plausible time. A gap, which the counter bridges, beats a wrong one.
        self._floor_ns = now_ns + min(max(-step_ns, 0), _REACH_NS)
        return [new]
