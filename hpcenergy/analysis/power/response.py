"""How a sensor's readings follow true power: a delay, then an exponential."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hpcenergy.model.recording import Floats
from hpcenergy.model.sensor import Sensor

#: A response that is given with no range is taken to be as good as a calibrated one.
_DELAY_ERROR_MS = 0.4
_TAU_ERROR_MS = 1.0


@dataclass(frozen=True)
class Response:
    """A sensor's delay and time constant, in seconds. The errors are 95% half-widths."""

    delay: float
    tau: float
    delay_error: float
    tau_error: float

    @classmethod
    def of(cls, sensor: Sensor, quantity: str) -> Response | None:
        """Return the response that a sensor's record gives for one quantity, if any."""
        given = sensor.details.get("response", {}).get(quantity)
        if not given:
            return None
        errors = given.get("delay_error_ms", _DELAY_ERROR_MS), given.get("tau_error_ms", _TAU_ERROR_MS)
        return cls(
            given["delay_ms"] / 1e3, max(given["tau_ms"], 1e-3) / 1e3, errors[0] / 1e3, errors[1] / 1e3
        )

    def remembered(self, seconds: Floats) -> Floats:
        """Return the part of a reading that is still there after so long."""
        return np.exp(-seconds / self.tau)


class Samples(NamedTuple):
    """Readings whose response is known."""

    seconds: Floats
    watts: Floats
    response: Response


def fresh_samples(seconds: Floats, watts: Floats, response: Response, period: float) -> Samples:
    """Drop the repeats of a sensor that is polled faster than it changes.

    Each change came at some time since the poll before, which adds to the delay's error.
    """
    spacing = float(np.median(np.diff(seconds[:1000]))) if len(seconds) > 1 else period
    if spacing > period / 1.5:
        return Samples(seconds, watts, response)
    changes = np.flatnonzero(np.diff(watts, prepend=np.nan))
    late = replace(response, delay_error=response.delay_error + spacing / 2)
    return Samples(seconds[changes] - spacing / 2, watts[changes], late)
