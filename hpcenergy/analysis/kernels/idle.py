"""The power of a GPU that stands idle between kernels."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import without
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.regions.attribute import DOWN, INCLUSIVE, RESOLVED, UP, Attribution
from hpcenergy.model.recording import Floats, Mask

#: After this many sensor periods a reading has forgotten the work before it.
SETTLING_PERIODS = 5


def idle_watts(device: Device, curve: Curve) -> float | None:
    """Measure the GPU's power in its long rests between kernels, if it had any."""
    calls, margin = device.calls, SETTLING_PERIODS * curve.period
    rests = without(device.coverage.traced, np.c_[calls.begins - curve.period, calls.ends + margin])
    rests = rests[np.diff(rests)[:, 0] > margin]
    return float(curve.during(rests)[VALUE] / np.diff(rests).sum()) if len(rests) else None


def lower_to_idle_power(
    device: Device, curve: Curve, found: Attribution, seconds: Floats, watts: float
) -> None:
    """Give idle time that the sensor cannot resolve only its idle power, and the rest to the kernels near it.

    A share by time would have an idle GPU draw as much as a working one. Energy moves only among unresolved
    leaves inside one resolved region, and the ranges stay where they are. ``seconds`` is each leaf's time.
    """
    tree, joules = device.tree, found.joules[VALUE]
    unresolved = found.lag_uncertainty[INCLUSIVE].mean(axis=0) > RESOLVED * tree.with_descendants(joules)
    group = tree.nearest(~unresolved)
    is_idle, is_kernel = np.zeros((2, tree.size), bool)
    is_idle[device.leaves(Time.BRIEF_IDLE)] = is_idle[device.leaves(Time.LONG_IDLE)] = True
    is_kernel[device.kernels] = True

    def of_group(values: Floats) -> Floats:
        return np.maximum(sums_by(group, values, tree.size), 1e-12)[group]

    spare = np.maximum(joules - watts * seconds, 0) * (is_idle & unresolved)
    claims = _claims(device, curve, watts, is_idle & unresolved, is_kernel & unresolved)
    # A kernel takes up only what is near it, and only as much as the GPU can draw.
    room = np.clip(curve.possible_watts[1] * seconds - joules, 0, 2 * claims)
    gained = np.minimum(of_group(spare) * claims / of_group(claims), room)
    change = gained - spare * np.minimum(of_group(gained) / of_group(spare), 1)

    found.joules += change
    errors, moved = found.lag_uncertainty[INCLUSIVE], tree.with_descendants(change)
    errors[DOWN], errors[UP] = np.maximum(errors[DOWN] + moved, 0), np.maximum(errors[UP] - moved, 0)
    # What was unresolved must not pass for resolved because its value has risen.
    lacking = 2.01 * RESOLVED * tree.with_descendants(found.joules[VALUE]) - errors.sum(axis=0)
    errors[UP] += np.maximum(lacking, 0) * unresolved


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
