"""The interface between the sampler and a source of readings.

A source is a module with ``probe(machine) -> Found``. It records raw readings and describes
them; unwrapping, integrating, rejecting the impossible and choosing between sensors is left to the analysis.

- A call that fails costs only its own reading, which is NaN.
- Readers run in threads of their own, so a library that is not thread-safe is called under one lock.
- Where the hardware has both a counter and a power, both are recorded, so that each checks the other.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from hpcenergy.model.sensor import Gpu, Problem, Sensor

#: A reading of this quantity is the pid of a process on the GPU. The sampler turns it into a rank.
PID = "pid"


class Reading(NamedTuple):
    """One value of one of a sensor's quantities."""

    sensor: Sensor
    quantity: str
    time_ns: int  # CLOCK_MONOTONIC
    value: float  # NaN for a read that failed, never 0


class Reader(Protocol):
    """Sensors that are read together. Each reader has a thread, so a call may block."""

    #: Names the hardware behind it on this node. Of the samplers that find it, one reads it.
    key: str
    sensors: list[Sensor]
    interval_seconds: float

    def read(self, last: bool) -> Iterable[Reading]:
        """Return what is new since the previous call, which may have been only a moment ago.

        The first call comes before the program starts. With ``last``, the program has just ended: cover the
        time up to now, waiting up to about 0.15 s for the sensor if needed.
        """


@dataclass
class Found:
    """What a probe found. A source that is simply absent gives an empty one."""

    readers: list[Reader] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)  # in the order of the runtime's indices
    problems: list[Problem] = field(default_factory=list)
