"""A GPU between its kernels: its resting power, and the time in which it only seems to rest."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.ledger import DOWN, INCLUSIVE, UP, Ledger, is_unresolved
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats, Mask

#: After this many sensor periods a reading has forgotten the work before it.
SETTLING_PERIODS = 5
#: A GPU that draws this much more than its resting power is at work.
CLEARLY_BUSY = 1.15
#: Work that nothing reported shows if it adds this part of the most that the GPU can draw.
_UNREPORTED = 0.1
#: A leaf's power is read if it fills so many of the sensor's periods with little else.
_LEAST_READINGS = 3


def watts_during(curve: Curve, spans: Intervals) -> Floats:
    """Return the mean power in each span."""
    return np.asarray(curve.in_each(spans) / np.maximum(spans.lengths, 1e-12))


def _long_rests(device: Device, curve: Curve, *others: Intervals) -> Intervals:
    """Return the traced time in which the sensor has forgotten the calls, and any ``others``."""
    margin = SETTLING_PERIODS * curve.period
    work = (one.widened(curve.period, margin) for one in (device.calls.times, *others))
    rests = device.coverage.traced.without(*work)
    return rests.subset(rests.lengths > margin)


def idle_watts(device: Device, curve: Curve, unreported: Intervals) -> float | None:
    """Measure the GPU's power in its long rests between kernels, if it had any."""
    rests = _long_rests(device, curve, unreported)
    return float(curve.during(rests)[VALUE] / rests.seconds) if rests else None


def least_watts(device: Device, curve: Curve, profile_watts: float | None) -> float:
    """Return the GPU's least power with a context: in a long rest, or just before its first call.

    It is never below the profile's, as a GPU with no context yet draws less.
    """
    first = device.calls.begins[0]
    before = device.coverage.outside.within((first - 3 * curve.period, first - curve.period))
    seen = watts_during(curve, Intervals.joined([before, _long_rests(device, curve)]))
    return max(float(seen.min()) if len(seen) else curve.seen_watts[0], profile_watts or 0)


def unreported_work(device: Device, curve: Curve, resting_watts: float) -> Intervals:
    """Find the time with no call in which the GPU drew much more than the calls around it can have.

    CUPTI does not report all work, such as that in a graph's while node. Time is cut into cells as long as
    the sensor's memory. A cell may still show the calls of the one before, and already those of the next.
    """
    coverage, most = device.coverage, curve.possible_watts[1]
    quiet = coverage.traced.union(coverage.outside.within(coverage.lives)).without(device.calls.times)
    if not quiet:
        return quiet
    length = SETTLING_PERIODS * curve.period
    edges = np.arange(quiet.begins[0] - 2 * length, quiet.ends[-1] + 3 * length, length)
    cells = Intervals(edges[:-1], edges[1:])
    work = device.calls.times.union(coverage.gaps, coverage.untraced, coverage.replays)
    elapsed = running_sum(work.lengths).repeat(2)[1:-1]
    busy = np.diff(np.interp(edges, work.edges, elapsed)) / length if work else np.zeros(len(cells))
    above = watts_during(curve, cells) - CLEARLY_BUSY * resting_watts - _UNREPORTED * most
    is_found = above > _most_around(busy) * (most - resting_watts)
    # Next to a call, only the cells beyond show that the work goes on.
    for _ in range(2):
        is_found |= (_most_around(is_found.astype(float)) > 0) & (above > 0)
    return quiet.within(cells.subset(is_found).union())


def _most_around(values: Floats) -> Floats:
    """Return the largest of each value and its two neighbours."""
    padded = np.pad(values, 1)
    return np.asarray(np.max([padded[:-2], values, padded[2:]], axis=0))


def lower_to_idle_power(device: Device, curve: Curve, found: Ledger, seconds: Floats, watts: float) -> Ledger:
    """Give idle time that the sensor cannot resolve only its idle power, and the rest to the kernels near it.

    A share by time would have an idle GPU draw as much as a working one. So it would with work that is read
    to draw little more, such as a copy to the host, which gets that power. Energy moves only among unresolved
    leaves inside one resolved region, and the ranges stay where they are. ``seconds`` is each leaf's time.
    """
    found = found.copy()
    tree, joules = device.tree, found.joules[VALUE]
    unresolved = is_unresolved(tree.with_descendants(joules), found.unresolved[INCLUSIVE])
    group = tree.nearest(~unresolved)
    known_watts = _read_watts(device, curve, watts)
    is_low = known_watts * seconds < (watts * seconds + joules) / 2
    is_idle = device.are(Time.BRIEF_IDLE, Time.LONG_IDLE)
    known_watts, is_low = np.where(is_low, known_watts, watts), (is_low | is_idle) & unresolved
    is_kernel = (np.arange(tree.size) >= device.kernels[0]) & ~is_low

    def of_group(values: Floats) -> Floats:
        return np.maximum(sums_by(group, values, tree.size), 1e-12)[group]

    spare = np.maximum(joules - known_watts * seconds, 0) * is_low
    claims = _claims(device, curve, watts, is_low, is_kernel & unresolved)
    # A kernel takes up only what is near it, and only as much as the GPU can draw.
    room = np.clip(curve.possible_watts[1] * seconds - joules, 0, 2 * claims)
    gained = np.minimum(of_group(spare) * claims / of_group(claims), room)
    change = gained - spare * np.minimum(of_group(gained) / of_group(spare), 1)

    found.joules[:] += change
    errors, moved = found.errors[INCLUSIVE], tree.with_descendants(change)
    errors[DOWN], errors[UP] = np.maximum(errors[DOWN] + moved, 0), np.maximum(errors[UP] - moved, 0)
    return found


def _read_watts(device: Device, curve: Curve, idle_watts: float) -> Floats:
    """Return the power that was read during each kernel's leaf, or NaN.

    A reading counts if one call fills half of its period or more, and no other runs in it. Some still show
    the work before, so the lower quartile is taken. A copy that is too short to be read draws what longer
    ones of its name do.
    """
    calls, size = device.calls, device.tree.size
    long = calls.times.labelled(device.call_leaves).subset(calls.ends - calls.begins > curve.period / 2)
    cells = Intervals(curve.seconds[:-1], curve.seconds[1:])
    parts = long.within(cells)
    cells = cells.subset(curve.seconds.searchsorted(parts.begins, "right") - 1)
    work = calls.times.union(device.coverage.gaps, device.coverage.untraced, device.coverage.replays)
    found = np.full(size, np.nan)
    if not (parts and work):
        return found
    elapsed = running_sum(work.lengths).repeat(2)[1:-1]
    busy = np.interp(cells.ends, work.edges, elapsed) - np.interp(cells.begins, work.edges, elapsed)
    is_alone = (parts.lengths > cells.lengths / 2) & (busy < 1.01 * parts.lengths)
    readings = (
        idle_watts + np.maximum(watts_during(curve, cells) - idle_watts, 0) * cells.lengths / parts.lengths
    )
    # The leaves of one copy go together, and each kernel's leaf stands alone.
    is_copy = device.regions.is_gpu_copy[calls.names]
    keys = np.arange(size)
    keys[device.call_leaves[is_copy]] = calls.names[is_copy]
    for key in np.unique(keys[parts.labels[is_alone]]):
        if len(own := readings[is_alone & (keys[parts.labels] == key)]) >= _LEAST_READINGS:
            found[device.kernels[keys[device.kernels] == key]] = np.quantile(own, 0.25)
    return found


def _claims(device: Device, curve: Curve, watts: float, idle: Mask, kernels: Mask) -> Floats:
    """Return, for each kernel's leaf, the joules above ``watts`` of the idle time near its calls."""
    pieces, cell_seconds = device.pieces, SETTLING_PERIODS * curve.period
    pieces = pieces.subset((idle | kernels)[pieces.labels])
    cells = (np.maximum(pieces.begins, 0) / cell_seconds).astype(np.intp)
    count, lengths, is_idle = cells.max(initial=0) + 1, pieces.lengths, idle[pieces.labels]
    above = np.diff(curve.at(np.arange(count + 1) * cell_seconds)[VALUE]) / cell_seconds - watts
    spare = np.maximum(above, 0) * sums_by(cells, lengths * is_idle, count)
    each = spare / np.maximum(sums_by(cells, lengths * ~is_idle, count), 1e-12)
    return sums_by(pieces.labels, each[cells] * lengths * ~is_idle, device.tree.size)
