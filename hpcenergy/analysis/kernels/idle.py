"""The power of a GPU that stands idle between kernels."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.ledger import DOWN, INCLUSIVE, UP, Ledger, is_unresolved
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats, Mask

#: After this many sensor periods a reading has forgotten the work before it.
SETTLING_PERIODS = 5


def idle_watts(device: Device, curve: Curve) -> float | None:
    """Measure the GPU's power in its long rests between kernels, if it had any."""
    calls, margin = device.calls, SETTLING_PERIODS * curve.period
    rests = device.coverage.traced.without(calls.times.widened(curve.period, margin))
    rests = rests.subset(rests.lengths > margin)
    return float(curve.during(rests)[VALUE] / rests.seconds) if rests else None


def lower_to_idle_power(device: Device, curve: Curve, found: Ledger, seconds: Floats, watts: float) -> Ledger:
    """Give idle time that the sensor cannot resolve only its idle power, and the rest to the kernels near it.

    A share by time would have an idle GPU draw as much as a working one. Energy moves only among unresolved
    leaves inside one resolved region, and the ranges stay where they are. ``seconds`` is each leaf's time.
    """
    found = found.copy()
    tree, joules = device.tree, found.joules[VALUE]
    unresolved = is_unresolved(tree.with_descendants(joules), found.unresolved[INCLUSIVE])
    group = tree.nearest(~unresolved)
    is_idle, is_kernel = (
        device.are(Time.BRIEF_IDLE, Time.LONG_IDLE),
        np.arange(tree.size) >= device.kernels[0],
    )

    def of_group(values: Floats) -> Floats:
        return np.maximum(sums_by(group, values, tree.size), 1e-12)[group]

    spare = np.maximum(joules - watts * seconds, 0) * (is_idle & unresolved)
    claims = _claims(device, curve, watts, is_idle & unresolved, is_kernel & unresolved)
    # A kernel takes up only what is near it, and only as much as the GPU can draw.
    room = np.clip(curve.possible_watts[1] * seconds - joules, 0, 2 * claims)
    gained = np.minimum(of_group(spare) * claims / of_group(claims), room)
    change = gained - spare * np.minimum(of_group(gained) / of_group(spare), 1)

    found.joules[:] += change
    errors, moved = found.errors[INCLUSIVE], tree.with_descendants(change)
    errors[DOWN], errors[UP] = np.maximum(errors[DOWN] + moved, 0), np.maximum(errors[UP] - moved, 0)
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
