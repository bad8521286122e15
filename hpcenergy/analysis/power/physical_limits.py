"""The least and the most that a sensor's hardware can draw. No reading beyond them counts."""

from __future__ import annotations

import numpy as np

from hpcenergy.model.recording import Floats, Mask
from hpcenergy.model.sensor import Sensor

#: Even a laptop's idle memory draws more.
LEAST_WATTS = 0.05

#: Two to three times the most that any such part is rated for.
_MOST_WATTS = {"cpu": 1500.0, "ram": 1000.0, "gpu": 3000.0, "accel": 3000.0}
#: A node's meter may not know which GPUs are inside it.
MOST_NODE_WATTS = 30_000.0


def most_watts(sensor: Sensor) -> float:
    """Return a power that the hardware cannot reach even for a moment."""
    if sensor.domain != "node" and (limit := sensor.limit_watts):
        # Short kernels overshoot a limit. A low one may be a cap, which can be lifted while the job runs.
        return max(2 * limit, min(8 * limit, 1500.0))
    of_parts = sum(_MOST_WATTS.get(part.kind, MOST_NODE_WATTS) for part in sensor.parts)
    return MOST_NODE_WATTS if sensor.domain == "node" or not of_parts else min(of_parts, MOST_NODE_WATTS)


def impossible_powers(sensor: Sensor, watts: Floats) -> Mask:
    """Mark the readings that the hardware cannot give. A read that failed is not marked."""
    return (watts < LEAST_WATTS) | (watts > most_watts(sensor))


def impossible_steps(sensor: Sensor, seconds: Floats, joules: Floats) -> Mask:
    """Mark the steps of an unwrapped counter that go back, or further than the hardware can."""
    # A counter that stalled may catch up, so a step has had all the time since the last one that moved.
    lengths = np.diff(seconds)
    moved_at = np.where(joules <= LEAST_WATTS * lengths, -np.inf, seconds[1:])
    since = np.maximum.accumulate(np.append(seconds[:1], moved_at))[:-1]
    age = sensor.details.get("counter_refresh_seconds", sensor.period_seconds.get("energy", 1.0))
    return (joules < 0) | (joules > most_watts(sensor) * (seconds[1:] - since + max(age, 0.1)))
