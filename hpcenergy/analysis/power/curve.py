"""Energy against time: what the readings of every kind of sensor are turned into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import running_sum, union
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.model.recording import Floats, Mask
from hpcenergy.model.results.figure import Basis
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


VALUE, LOW, HIGH = range(3)
#: Two meters of one part may sit on either side of a regulator, and each has its tolerance.
AGREEMENT = 0.15
#: With more than this part of its time guessed, a figure is no longer just a measurement.
GUESSED = 0.05


@dataclass
class Curve:
    """A sensor's energy against time. Power is constant between two knots."""

    #: Knots, in seconds from the start of the node's recording.
    seconds: Floats
    #: Joules up to each knot: one row, or three (value, low, high) if a model or a gap is in it.
    joules: Floats
    #: Changes that are quicker than this do not show in the readings.
    period: float
    #: The least and the most that the sensor showed.
    seen_watts: tuple[float, float]
    #: The least and the most that the part may have drawn for a moment.
    possible_watts: tuple[float, float]
    #: For each interval between knots, whether nothing was read in it.
    unread: Mask
    #: The quantity that it mainly rests on.
    quantity: str = ""
    bases: set[Basis] = field(default_factory=lambda: {"measured"})
    #: The readings themselves, if their response is known, and how far its lag may be off.
    samples: Samples | None = None
    lag_error: float = 0.0

    def at(self, seconds: Floats) -> Floats:
        return np.array([np.interp(seconds, self.seconds, row) for row in self.joules])

    def during(self, spans: Intervals) -> Floats:
        """Return the value, low and high of the energy in some time."""
        joules = np.diff(self.at(spans.edges))[:, ::2].sum(axis=1)
        return np.broadcast_to(joules, 3).copy()

    def in_each(self, spans: Intervals) -> Floats:
        """Return the joules in each span, without their range."""
        return np.asarray(self.at(spans.ends)[VALUE] - self.at(spans.begins)[VALUE])

    def unread_up_to(self, seconds: Floats) -> Floats:
        if not self.unread.any():
            return np.zeros_like(seconds)
        return np.asarray(np.interp(seconds, self.seconds, running_sum(np.diff(self.seconds) * self.unread)))

    def unread_seconds(self, spans: Intervals) -> float:
        return float(np.diff(self.unread_up_to(spans.edges))[::2].sum())

    def unread_at(self, knots: Floats) -> Mask:
        """Return ``unread`` for the intervals between other, finer knots."""
        if not self.unread.any():
            return np.zeros(len(knots) - 1, bool)
        return self.unread[
            np.clip(np.searchsorted(self.seconds, knots[:-1], "right") - 1, 0, len(self.unread) - 1)
        ]


def add(curves: Sequence[Curve]) -> Curve:
    """Sum curves. The sum is as slow, and its lag as unsure, as the worst of them."""
    first = curves[0]
    if len(curves) == 1:
        return first
    knots = union(*(curve.seconds for curve in curves))
    joules = np.zeros((max(len(curve.joules) for curve in curves), len(knots)))
    unread = np.zeros(len(knots) - 1, bool)
    for curve in curves:
        joules += curve.at(knots)
        unread |= curve.unread_at(knots)
    seen = np.sum([curve.seen_watts for curve in curves], axis=0)
    possible = np.sum([curve.possible_watts for curve in curves], axis=0)
    return Curve(
        knots,
        joules,
        max(curve.period for curve in curves),
        (seen[0], seen[1]),
        (possible[0], possible[1]),
        unread,
        first.quantity,
        {basis for curve in curves for basis in curve.bases},
        lag_error=max(curve.lag_error for curve in curves),
    )


def subtract(whole: Curve, parts: Curve) -> Curve:
    """Return what is left of a curve without another that it contains."""
    knots = union(whole.seconds, parts.seconds)
    inside = parts.at(knots)
    joules = whole.at(knots) - (inside[[VALUE, HIGH, LOW]] if len(inside) > 1 else inside)
    return replace(
        whole,
        seconds=knots,
        joules=joules,
        period=max(whole.period, parts.period),
        seen_watts=(0.0, max(whole.seen_watts[1] - parts.seen_watts[0], 0.0)),
        possible_watts=(0.0, max(whole.possible_watts[1] - parts.possible_watts[0], 0.0)),
        unread=whole.unread_at(knots),
        bases=whole.bases | parts.bases,
        lag_error=max(whole.lag_error, parts.lag_error),
    )


def only_during(curve: Curve, spans: Intervals) -> Curve:
    """Return the curve with no energy outside the spans."""
    knots = union(curve.seconds, spans.edges)
    inside = spans.contains(knots[:-1])
    joules = running_sum(np.diff(curve.at(knots)) * inside)
    return replace(curve, seconds=knots, joules=joules, unread=curve.unread_at(knots))


def patch(curve: Curve, other: Curve) -> Curve:
    """Take from ``other`` where it was read and ``curve`` was not."""
    knots = union(curve.seconds, other.seconds)
    unread = curve.unread_at(knots)
    taken = unread & ~other.unread_at(knots)
    joules = running_sum(np.where(taken, np.diff(other.at(knots)), np.diff(curve.at(knots))))
    return replace(
        curve,
        seconds=knots,
        joules=joules,
        period=max(curve.period, other.period),
        seen_watts=(
            min(curve.seen_watts[0], other.seen_watts[0]),
            max(curve.seen_watts[1], other.seen_watts[1]),
        ),
        unread=unread & ~taken,
        bases=curve.bases | other.bases,
        lag_error=max(curve.lag_error, other.lag_error),
    )
