"""What a GPU's power readings are like, from a run of a known load.

A sensor's delay, time constant or window is fitted to its readings of a load whose timing is known. The
load's power is unknown, and is solved for along the way. Times are in seconds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.profiles import Profile, QuantityFigures
from hpcenergy.model.recording import Floats

#: Each part of a run has powers of its own, which absorbs the drift from heat.
PARTS = 4

_DELAYS = [0.0, 0.004, 0.008, 0.015, 0.025, 0.04, 0.06, 0.08, 0.1, 0.13, 0.16, 0.2]
_SCALES = np.geomspace(0.002, 2.0, 16)
_LOWEST, _HIGHEST = np.array([0.0, 1e-4]), np.array([1.0, 5.0])
_NUDGE = 1e-5

#: What the sensor shows of one watt drawn in the (begin, end) rows, at some times, given a scale.
Shape = Callable[[Floats, Floats, float], Floats]


class Fit(NamedTuple):
    """The response that matches a sensor's readings best, and how well it does."""

    delay: float
    #: The time constant or the window, as the shape has it.
    scale: float
    #: The standard deviations between the parts of the run.
    delay_spread: float
    scale_spread: float
    residual_watts: float
    #: The share of the readings' variance that the load explains.
    explained: float


def _busy_seconds(spans: Floats, times: Floats) -> Floats:
    """Compute how long the load has run in all, up to each time."""
    totals = np.append(0.0, np.cumsum(spans[:, 1] - spans[:, 0]))
    busy: Floats = np.interp(times, spans.ravel(), np.repeat(totals, 2)[1:-1])
    return busy


def _steps(edges: Floats, times: Floats, tau: float) -> Floats:
    """Sum, at each time, a rising exponential from every earlier edge.

    It works in logarithms, since exp(edge / tau) overflows.
    """
    passed = np.searchsorted(edges, times)
    sums = np.append(-np.inf, np.logaddexp.accumulate(edges / tau))
    rising: Floats = passed - np.exp(sums[passed] - times / tau)
    return rising


def exponential(spans: Floats, times: Floats, tau: float) -> Floats:
    """Compute what a sensor with time constant ``tau`` shows of one watt drawn during the spans."""
    return _steps(spans[:, 0], times, tau) - _steps(spans[:, 1], times, tau)


def trailing_mean(spans: Floats, times: Floats, window: float) -> Floats:
    """Compute what a mean over the last ``window`` seconds shows of one watt drawn during the spans."""
    return (_busy_seconds(spans, times) - _busy_seconds(spans, times - window)) / window


def averaged_exponential(window: float) -> Shape:
    """Make the shape of a sensor that takes a trailing mean of an exponential response."""

    def shape(spans: Floats, times: Floats, tau: float) -> Floats:
        rise = exponential(spans, times, tau) - exponential(spans, times - window, tau)
        return trailing_mean(spans, times, window) - tau * rise / window

    return shape


def _residuals(shape: Shape, loads: Sequence[Floats], parts: Sequence[Floats], point: Floats) -> Floats:
    """Compute what is left of the readings after the best fit at ``point``, which is (delay, scale).

    In each part of the run, watts(t) = idle + the sum over kernels of power * shape(t - delay, scale). The
    idle power and the kernels' powers are found by least squares.
    """
    residuals = []
    for part in parts:
        times, watts = part.T
        columns = [np.ones(len(times)), *(shape(spans, times - point[0], point[1]) for spans in loads)]
        design = np.column_stack(columns)
        residuals.append(watts - design @ np.linalg.lstsq(design, watts, rcond=1e-6)[0])
    return np.concatenate(residuals)


def _descend(residuals: Callable[[Floats], Floats], point: Floats) -> Floats:
    """Minimise the squared residuals by Gauss-Newton within the bounds, halving a step until it helps."""
    now = residuals(point)
    for _ in range(30):
        slopes = np.column_stack([(residuals(point + nudge) - now) / _NUDGE for nudge in _NUDGE * np.eye(2)])
        # A parameter that presses on its bound would spoil the other's step.
        slopes[:, (point <= _LOWEST) & (now @ slopes > 0)] = 0
        step = np.linalg.lstsq(slopes, -now, rcond=None)[0]
        for halvings in range(10):
            trial = np.clip(point + step / 2**halvings, _LOWEST, _HIGHEST)
            then = residuals(trial)
            if then @ then < now @ now:
                break
        else:
            break
        moved, point, now = abs(trial - point).max(), trial, then
        if moved < _NUDGE:
            break
    return point


def fit(shape: Shape, loads: Sequence[Floats], readings: Floats) -> Fit:
    """Find the delay and the scale at which a shape matches the readings best.

    ``loads`` has the sorted (begin, end) rows of each kernel, and ``readings`` has (time, watts) rows.
    """
    parts = np.array_split(readings, PARTS)

    def over(chosen: Sequence[Floats]) -> Callable[[Floats], Floats]:
        return lambda point: _residuals(shape, loads, chosen, point)

    whole = over(parts)
    grid = np.array(list(itertools.product(_DELAYS, _SCALES)))
    best = _descend(whole, grid[np.argmin([np.square(whole(point)).sum() for point in grid])])
    spread = np.std([_descend(over([part]), best) for part in parts], axis=0, ddof=1)
    left = float(np.square(whole(best)).mean())
    variance = float(np.mean([part[:, 1].var() for part in parts]))
    explained = 1 - left / variance if variance > 1e-6 else 0.0
    return Fit(float(best[0]), float(best[1]), float(spread[0]), float(spread[1]), left**0.5, explained)


# One kernel on one afternoon cannot vouch for more: other kernels ramp up and tail off differently.
LEAST_DELAY_ERROR_MS, LEAST_TAU_ERROR_MS = 0.4, 1.0

_LEAST_READINGS = 10 * PARTS
_LEAST_EXPLAINED = 0.8
#: The error in a region's power, as a share of the step to its neighbours, that still counts as resolved.
_TOLERANCE = 0.15
_COUNTER_TOLERANCE = 0.05
_PAUSE_SECONDS = 0.025
#: Bursts barely show through a longer mean.
_LONGEST_WINDOW_FOR_BURSTS_MS = 200

#: For each quantity, the stages that can show its response, best first.
_STAGES = {
    "power": ["bursts", "steps"],
    "power_instant": ["polled_bursts", "steps"],
    "power_average": ["steps"],
}
NAMES = {"power": "sample buffer", "power_instant": "instant field", "power_average": "average field"}


@dataclass
class CalibrationData:
    """A known load and a GPU's readings of it. Times are in seconds, on one clock."""

    #: For each kernel, when it ran, as sorted (begin, end) rows.
    loads: list[Floats]
    #: The begin and end of "idle", "steps", "bursts" and "polled_bursts".
    stages: dict[str, tuple[float, float]]
    #: For each quantity, its fresh values as (time, value) rows. "energy" is the counter.
    series: dict[str, Floats]


def fresh_values(polls: Floats) -> Floats:
    """Find each change of a polled field, and time it midway between the two polls around it."""
    if len(polls) < 2:
        return polls[:0]
    gaps = np.diff(polls[:, 0])
    # After a pause in the polling, the moment of the change is unknown.
    known = (np.diff(polls[:, 1]) != 0) & (gaps < max(3 * float(np.median(gaps)), _PAUSE_SECONDS))
    return np.column_stack([(polls[1:, 0] - gaps / 2)[known], polls[1:, 1][known]])


def update_period(times: Floats) -> float:
    """Estimate the time between two updates of a sensor.

    It uses spans of five values, to reduce jitter. A value that repeats hides an update in its span.
    """
    spans = times[5:] - times[:-5]
    return float(np.median(spans / np.maximum(np.round(spans / np.median(np.diff(times))), 1)))


def shortest_regions(quantity: str, figures: QuantityFigures) -> tuple[float, float]:
    """Compute the shortest region to trust, in ms: if it runs once, and if it is repeated.

    In a single region the reading must settle and then give two values. In a repeated one, the error in an
    edge's time must be small beside the region's length.
    """
    period = figures["period_ms"]
    window = figures["window_ms"] if quantity == "power_average" else 0.0
    once = figures["delay_ms"] + window + 3 * figures["tau_ms"] + 2 * period
    # A job polls too seldom to know how old a field's value is.
    age = 0.0 if quantity == "power" else period / 2
    repeated = math.hypot(figures["delay_error_ms"], figures["tau_error_ms"], age, window) / _TOLERANCE
    return once, min(repeated, once)


def describe(quantity: str, loads: Sequence[Floats], readings: Floats) -> QuantityFigures | None:
    """Fit one quantity's entry in a profile. Return None if the readings do not follow the load."""
    if len(readings) < _LEAST_READINGS:
        return None
    mean = fit(trailing_mean, loads, readings)
    shape = averaged_exponential(mean.scale) if quantity == "power_average" else exponential
    response = fit(shape, loads, readings)
    if max(mean.explained, response.explained) < _LEAST_EXPLAINED:
        return None
    # The parts of a run agree with each other even on the wrong shape, so that needs a term of its own.
    misfit = response.scale / 2 if mean.residual_watts < 0.8 * response.residual_watts else 0.0
    figures: QuantityFigures = {
        "period_ms": 1000 * update_period(readings[:, 0]),
        "window_ms": 1000 * mean.scale,
        "delay_ms": 1000 * response.delay,
        "tau_ms": 1000 * response.scale,
        "delay_error_ms": max(1000 * math.hypot(2 * response.delay_spread, misfit), LEAST_DELAY_ERROR_MS),
        "tau_error_ms": max(1000 * math.hypot(2 * response.scale_spread, misfit), LEAST_TAU_ERROR_MS),
        "residual_watts": response.residual_watts,
    }
    figures["shortest_once_ms"], figures["shortest_repeated_ms"] = shortest_regions(quantity, figures)
    return cast(QuantityFigures, {name: round(cast(float, value), 2) for name, value in figures.items()})


def _between(rows: Floats, begin: float, end: float) -> Floats:
    return rows[(rows[:, 0] >= begin) & (rows[:, 0] < end)]


def _from_best_stage(run: CalibrationData, quantity: str) -> QuantityFigures | None:
    """Describe a quantity from the first stage of the run that shows its response."""
    for stage in _STAGES[quantity]:
        figures = describe(quantity, run.loads, _between(run.series[quantity], *run.stages[stage]))
        if figures and (stage == "steps" or figures["window_ms"] < _LONGEST_WINDOW_FOR_BURSTS_MS):
            return figures
    return None


def idle_watts(run: CalibrationData) -> float | None:
    """Find the GPU's idle power.

    It uses the second half of the idle stage, when even a 1 s mean no longer includes the warm-up.
    """
    begin, end = run.stages["idle"]
    for quantity in filter(run.series.__contains__, _STAGES):
        if len(settled := _between(run.series[quantity], (begin + end) / 2, end)):
            return round(float(np.median(settled[:, 1])), 1)
    return None


def counter_ratio(run: CalibrationData) -> float | None:
    """Divide the sample buffer's energy by the counter's. Return None if either is missing."""
    counter, samples = (run.series.get(quantity, np.zeros((0, 2))) for quantity in ("energy", "power"))
    if len(counter) < 2 or len(samples) < 2:
        return None
    (begin, first), (end, last) = counter[0], counter[-1]
    times, watts = samples.T
    joules = np.append(0.0, np.cumsum(np.diff(times) * (watts[1:] + watts[:-1]) / 2))
    buffered = np.interp(end, times, joules) - np.interp(begin, times, joules)
    return round(float(buffered / (last - first)), 4) if last > first else None


def analyse(run: CalibrationData) -> Profile:
    """Work out the measured part of a profile. Raise Error if the power did not follow the load."""
    offered = [quantity for quantity in _STAGES if len(run.series.get(quantity, ()))]
    quantities, warnings = {}, []
    for quantity in offered:
        if figures := _from_best_stage(run, quantity):
            quantities[quantity] = figures
        else:
            warnings.append(f"The {NAMES[quantity]} did not follow the load, so it is left out")
    # Jobs would use the first, so a profile without it would be calibrated in name only.
    if not offered or offered[0] not in quantities:
        raise Error(
            "the GPU's power did not follow the load", "calibrate again when nothing else uses the GPU"
        )
    ratio = counter_ratio(run)
    if ratio is not None and abs(ratio - 1) > _COUNTER_TOLERANCE:
        warnings.append(f"The sample buffer gave {ratio:.0%} of the energy that the counter gave")
    return {
        "idle_watts": idle_watts(run),
        "quantities": quantities,
        "buffer_over_counter": ratio,
        "warnings": warnings,
    }
