"""Fitting a sensor's delay, time constant or window to its readings of a load whose timing is known.

Times are in seconds. The load's power is unknown, and is solved for along the way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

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
