"""When a GPU rested, and at what power.

Its power shows a long rest at once, but not a short one, and light work can look like one. Its utilization
counts every rest, but is read only about once a second. So with S the time near a reading in which the power
is at rest, T all time near it, and u the reading, the GPU rested for

    R = S + T (1 - u - s)

where s is the part of the reading's own window in which the power was at rest. That window's length is not
known, so s is the nearest to 1 - u that any likely length gives. A reading next to one at rest is a rest in
part, as far as it lies below the GPU's highest power.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.kernels.idle import CLEARLY_BUSY, watts_during
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats

if TYPE_CHECKING:
    from hpcenergy.analysis.node.energy import Contribution, NodeEnergy

#: NVML's manual gives 1/6 s to 1 s, and a reading may be older than its call.
_WINDOW_SECONDS = np.array([0.05, 0.1, 0.2, 0.5, 1.0])
#: A GPU rests at up to this many times its least power, once a program has opened it.
_OPEN = 2.0


class Utilization(NamedTuple):
    seconds: Floats
    #: From 0 to 1.
    busy: Floats


class Gpu(NamedTuple):
    """A counted sensor that covers a GPU of the job's."""

    part: Contribution
    host: str
    utilization: Utilization
    resting_watts: float | None


def gpus_of(energy: NodeEnergy) -> list[Gpu]:
    found = []
    for one in energy.contributions:
        if one.domain != "other" and any(use.ranks for use in energy.uses_of(one.meter)):
            utilization = _utilization(energy, set(one.meter.sensor.gpus))
            watts = _resting_watts(one.curve, utilization, one.meter.sensor.details.get("idle_watts"))
            found.append(Gpu(one, energy.node.host, utilization, watts))
    return found


def _utilization(energy: NodeEnergy, gpus: set[str]) -> Utilization:
    for record in energy.node.sensors:
        if "utilization" in record.traces and set(record.sensor.gpus) == gpus:
            time_ns, percent = record.traces["utilization"]
            read = np.isfinite(percent)
            return Utilization((time_ns[read] - energy.origin_ns) / 1e9, percent[read].clip(0, 100) / 100)
    return Utilization(np.zeros(0), np.zeros(0))


def _resting_watts(curve: Curve, utilization: Utilization, profile_watts: float | None) -> float | None:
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


def _seen_rest(curve: Curve, watts: float) -> Floats:
    """Return the part of each of the curve's steps that its power shows to be a rest."""
    lengths = np.diff(curve.seconds)
    power = np.diff(curve.joules[VALUE]) / np.maximum(lengths, 1e-12)
    is_low = power <= CLEARLY_BUSY * watts
    middles, rested = curve.seconds[:-1] + lengths / 2, running_sum(lengths * is_low)
    before, after = (np.interp(middles + way * curve.period, curve.seconds, rested) for way in (-1, 1))
    most = curve.seen_watts[1]
    return np.where(is_low, 1, (after > before) * np.clip((most - power) / max(most - watts, 1e-9), 0, 1))


def _unseen_rest(curve: Curve, utilization: Utilization, seen_rest: Floats) -> Floats:
    """Return 1 - u - s for each reading."""
    rested = running_sum(np.diff(curve.seconds) * seen_rest)
    ends = np.interp(utilization.seconds[:, None] - np.append(0, _WINDOW_SECONDS), curve.seconds, rested)
    seen, idle = -np.diff(ends) / np.diff(_WINDOW_SECONDS, prepend=0), 1 - utilization.busy
    return np.asarray(idle - idle.clip(seen.min(axis=1), seen.max(axis=1)))


class Rests(NamedTuple):
    id: str
    host: str
    #: The part of the time for which it rested: value, low and high.
    part: Floats
    #: The value by its power alone. The utilization counts a copy as work, though it draws little.
    seen: float
    #: Whether its power shows no change between work and rest.
    are_brief: bool
    has_utilization: bool


def rests(gpu: Gpu, span: tuple[float, float]) -> Rests:
    """Find R / T for a span. Its range has the scatter of the readings, and a tenth for the sensor's lag."""
    curve, (times, busy) = gpu.part.curve, gpu.utilization
    seen_rest = _seen_rest(curve, watts := gpu.resting_watts or 0)
    rested = np.interp(span, curve.seconds, running_sum(np.diff(curve.seconds) * seen_rest))
    seen = (rested[1] - rested[0]) / max(span[1] - span[0], 1e-9)
    inside = (times > span[0] + _WINDOW_SECONDS[-1]) & (times <= span[1])
    unseen = _unseen_rest(curve, Utilization(times[inside], busy[inside]), seen_rest)
    part = seen + (unseen.mean() if len(unseen) else 0)
    # With few readings, light work may pass for a rest.
    error = (
        2 * unseen.std(ddof=1) / len(unseen) ** 0.5 if len(unseen) > 2 else max(abs(part - seen), seen / 2)
    )
    ends = np.clip(part + np.array([0, -1, 1]) * np.hypot(error, part / 10), 0, 1)
    steps = Intervals(curve.seconds[:-1], curve.seconds[1:]).within(span)
    above = (watts_during(curve, steps) - watts).clip(0)
    is_flat = above**2 @ steps.lengths <= watts / 2 * (above @ steps.lengths)
    return Rests(
        gpu.part.meter.id, gpu.host, ends, seen, bool(is_flat or abs(part - seen) > part / 2), len(unseen) > 0
    )


def rest_joules(
    curve: Curve, utilization: Utilization, watts: float, at: Floats, held: Floats, covered: Floats
) -> Floats:
    """Return the resting joules of samples that were taken ``at`` these times, and how far those may be off.

    ``held`` is the time that each may be blamed for. ``covered`` also has the time of one that only waits.
    """
    seen_rest = _seen_rest(curve, watts)
    steps = (curve.seconds.searchsorted(at) - 1).clip(0, len(seen_rest) - 1)
    power, part = (
        watts_during(curve, Intervals(curve.seconds[steps], curve.seconds[steps + 1])),
        seen_rest[steps],
    )
    # At a rest's edge, a thread that waits for the GPU was in the work, and so any other rather in the rest.
    edges = part * (part < 1)
    part = np.minimum(part * max(edges @ covered / max(edges @ held, 1e-12), 1), 1)
    seen = part * held

    count = max(len(utilization.seconds), 1)
    near = np.searchsorted((utilization.seconds[1:] + utilization.seconds[:-1]) / 2, at)
    unseen = _unseen_rest(curve, utilization, seen_rest) if len(utilization.seconds) else np.zeros(1)
    change = (unseen * sums_by(near, covered, count))[near]
    # It adds to the samples' other time, or takes from their rests, in equal parts.
    room = np.where(change > 0, held - seen, seen)
    moved = np.minimum(np.abs(change) / np.maximum(sums_by(near, room, count)[near], 1e-12), 1)
    blamed = seen + np.sign(change) * moved * room
    # The parts need not have been equal.
    doubt = room * np.minimum(moved, 1 - moved)
    return np.asarray([blamed, doubt] * np.where(power <= CLEARLY_BUSY * watts, power, watts))
