"""The power of one NVML scope: the sample buffer first, a counter as a check, polling as the fallback."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

from hpcenergy.model.sensor import Sensor
from hpcenergy.sensors.base import Reading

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


DRAIN_SECONDS = 1.0
#: How often the driver refreshes the polled power and the counter.
POLL_SECONDS = 0.1
#: Reading the counter costs 3-6 ms of CPU.
COUNTER_SECONDS = 30.0

# The buffer lags true power by about 17 ms, so the program's end shows only in later samples.
_TAIL_NS = 30_000_000
_LONGEST_WAIT_NS = 150_000_000

#: Gives a value, or None if the call failed.
Getter = Callable[[], float | None]


class Schedule:
    """Remembers when each of some repeated tasks was last done."""

    def __init__(self) -> None:
        self._done_ns: dict[str, int] = {}

    def due(self, task: str, seconds: float) -> bool:
        """Tell whether it is time for a task, which then counts as done. A tick may come a little early."""
        now_ns = time.monotonic_ns()
        done_ns = self._done_ns.get(task)
        if done_ns is not None and (now_ns - done_ns) / 1e9 < seconds - min(seconds, 1.0) / 20:
            return False
        self._done_ns[task] = now_ns
        return True

    def bring_forward(self, task: str) -> None:
        """Make a task due at once."""
        self._done_ns.pop(task, None)


def reading(sensor: Sensor, quantity: str, value: float | None) -> Reading:
    """Make a reading with the present time. None becomes NaN."""
    return Reading(sensor, quantity, time.monotonic_ns(), math.nan if value is None else value)


class Power:
    """Reads the power and energy of a GPU or a module.

    It polls only while the buffer is silent, and goes back to the buffer if that returns. It fills in the
    sensor's periods. ``polled`` is a quantity and its getter.
    """

    def __init__(
        self, sensor: Sensor, fetch: Fetch, polled: tuple[str, Getter] | None, joules: Getter | None
    ) -> None:
        self.sensor = sensor
        present = fetch(0)
        self._buffer = None if present is None else SampleBuffer(fetch, present)
        self._buffered = bool(present)
        self._polled = polled
        self._joules = joules
        self._schedule = Schedule()
        if self._buffer:
            sensor.period_seconds["power"] = round(self._buffer.period_ns / 1e9, 4)
        if polled:
            sensor.period_seconds[polled[0]] = POLL_SECONDS
            sensor.average_seconds = 1.0 if polled[0] == "power_average" else 0.0
        if joules:
            sensor.period_seconds["energy"] = self._counter_seconds
            sensor.details["counter_refresh_seconds"] = POLL_SECONDS

    @property
    def interval_seconds(self) -> float:
        return POLL_SECONDS if self._polled and not self._buffered else DRAIN_SECONDS

    @property
    def _counter_seconds(self) -> float:
        return COUNTER_SECONDS if self._buffered else DRAIN_SECONDS

    def read(self, last: bool, seldom: bool) -> Iterator[Reading]:
        """Yield the readings that are due.

        ``seldom`` says that calls come no faster than the buffer is to be drained.
        """
        now_ns = time.monotonic_ns()
        buffer = self._buffer
        if buffer and (last or seldom or self._schedule.due("drain", DRAIN_SECONDS)):
            yield from self._drain(buffer)
            if buffer.had_gap:
                self._schedule.bring_forward("counter")
            self._buffered = buffer.is_live(now_ns)
        if not self._buffered:
            yield from self._poll()
        if not last and self._schedule.due("counter", self._counter_seconds):
            yield from self._counter()

    def read_past(self, end_ns: int) -> Iterator[Reading]:
        """Wait for readings that cover the time up to ``end_ns``."""
        if self._buffer and self._buffered:
            yield from self._drain_past(self._buffer, end_ns)
        elif self._polled or self._joules:
            _sleep_until(end_ns + int(POLL_SECONDS * 1e9))
            yield from self._poll()
        yield from self._counter()

    def _drain(self, buffer: SampleBuffer) -> list[Reading]:
        return [Reading(self.sensor, "power", time_ns, watts) for time_ns, watts in buffer.drain()]

    def _drain_past(self, buffer: SampleBuffer, end_ns: int) -> Iterator[Reading]:
        _sleep_until(end_ns + _TAIL_NS)
        yield from self._drain(buffer)
        deadline_ns = end_ns + _LONGEST_WAIT_NS
        while (buffer.newest_ns or 0) < end_ns + _TAIL_NS and time.monotonic_ns() < deadline_ns:
            time.sleep(0.01)
            yield from self._drain(buffer)

    def _poll(self) -> Iterator[Reading]:
        if self._polled:
            quantity, get = self._polled
            yield reading(self.sensor, quantity, get())

    def _counter(self) -> Iterator[Reading]:
        if self._joules:
            yield reading(self.sensor, "energy", self._joules())


def _sleep_until(time_ns: int) -> None:
    time.sleep(max(time_ns - time.monotonic_ns(), 0) / 1e9)
