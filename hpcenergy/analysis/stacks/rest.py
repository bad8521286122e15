"""When a GPU rested, and at what power.

Its power shows a long rest at once, but not a short one, and light work can look like one. Its utilization
counts every rest, but is read only about once a second. So with S the time near a reading in which the power
is at rest, T all time near it, and u the reading, the GPU rested for

    R = S + T (1 - u - s)

where s is the part of the reading's own window in which the power was at rest. That window's length is not
known, so s is the nearest to 1 - u that any likely length gives. R goes to the samples with the least power.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.kernels.idle import CLEARLY_BUSY, watts_during
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats

#: NVML's manual gives 1/6 s to 1 s, and a reading may be older than its call.
_WINDOW_SECONDS = np.array([0.05, 0.1, 0.2, 0.5, 1.0])
#: A GPU rests at up to this many times its least power, once a program has opened it.
_OPEN = 2.0


class Utilization(NamedTuple):
    seconds: Floats
    #: From 0 to 1.
    busy: Floats


def resting_watts(curve: Curve, utilization: Utilization, profile_watts: float | None) -> float | None:
    """Return the highest power at which the GPU was seen to rest, or else the best guess, if there is one."""
    idle = utilization.seconds[utilization.busy == 0]
    idle = idle[(idle - 0.2 > curve.seconds[0]) & (idle < curve.seconds[-1])]
    if len(idle):
        steps = np.arange(0, 0.2, 0.04)
        levels = np.min([watts_during(curve, Intervals(idle - ago - 0.04, idle - ago)) for ago in steps], 0)
        if len(levels := levels[levels > 0]):
            return float(levels[levels <= _OPEN * levels.min()].max())
    least, most = curve.seen_watts
    return max(least, profile_watts or 0) if _OPEN * least < most else profile_watts


def _unseen_rest(curve: Curve, utilization: Utilization, watts: float) -> Floats:
    """Return 1 - u - s for each reading."""
    lengths = np.diff(curve.seconds)
    rested = running_sum(lengths * (np.diff(curve.joules[VALUE]) <= CLEARLY_BUSY * watts * lengths))
    ends = np.interp(utilization.seconds[:, None] - np.append(0, _WINDOW_SECONDS), curve.seconds, rested)
    seen, idle = -np.diff(ends) / np.diff(_WINDOW_SECONDS, prepend=0), 1 - utilization.busy
    return np.asarray(idle - idle.clip(seen.min(axis=1), seen.max(axis=1)))


def rest_joules(
    curve: Curve, utilization: Utilization, watts: float, at: Floats, held: Floats, covered: Floats
) -> Floats:
    """Return the resting joules of samples that were taken ``at`` these times, and how many less or more.

    ``held`` is the time that each may be blamed for. ``covered`` is that with its part of the others' time.
    """
    power = watts_during(curve, Intervals(at - 0.002, at + 0.002))
    is_low = power <= CLEARLY_BUSY * watts
    count = max(len(utilization.seconds), 1)
    near = np.searchsorted((utilization.seconds[1:] + utilization.seconds[:-1]) / 2, at)
    unseen = _unseen_rest(curve, utilization, watts) if len(utilization.seconds) else np.zeros(1)
    room, seen = sums_by(near, held, count), sums_by(near, held * is_low, count)
    rest = np.clip(seen + unseen * sums_by(near, covered, count), 0, room)

    order = np.lexsort((power, near))
    before = np.empty(len(at))
    before[order] = running_sum(held[order])[:-1] - running_sum(room)[near[order]]
    blamed = np.clip(rest[near] - before, 0, held)

    # Where the power does not show a rest, any other sample near it may have been its cause.
    placed = np.where(is_low, np.minimum(rest, seen)[near], (rest - seen).clip(0)[near])
    free = np.where(is_low, seen[near], (room - seen)[near]) - placed
    less = blamed * np.minimum(free / np.maximum(placed, 1e-12), 1)
    more = (held - blamed) * np.minimum(placed / np.maximum(free, 1e-12), 1)
    return np.array([blamed, less, more]) * np.where(is_low, power, watts)
