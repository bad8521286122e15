"""What a GPU should have drawn, going by the powers that replays gave its kernels."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis import arrays
from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.kernels.device import Calls, Device, Time
from hpcenergy.analysis.kernels.idle import SETTLING_PERIODS
from hpcenergy.analysis.kernels.pieces import common, lie_in, union, without
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.replay.matching import match_calls
from hpcenergy.analysis.replay.powers import KernelPower
from hpcenergy.model.recording import Floats


def _longest_like(calls: Calls) -> Floats:
    """Return, for each call, the longest time of an uninterrupted one with its name and grid, or infinity."""
    kinds = np.unique(calls.names << 32 | calls.blocks, return_inverse=True)[1]
    longest = np.zeros(len(kinds))
    np.maximum.at(longest, kinds, (calls.ends - calls.begins) * ~calls.is_interrupted)
    return np.where(longest > 0, longest, np.inf)[kinds]


class Prediction:
    """The powers of one GPU's calls, and the times in which its readings cannot test them."""

    def __init__(self, device: Device, curve: Curve, powers: list[KernelPower], idle_watts: float) -> None:
        """Match the device's calls. That tells how long interrupted ones ran, and corrects the device."""
        calls, coverage = device.calls, device.coverage
        self._device, self.idle_watts = device, idle_watts
        seconds = np.where(calls.is_interrupted, device.call_shares, calls.ends - calls.begins)
        self.calls = match_calls(powers, idle_watts, calls.names, calls.blocks, seconds, calls.is_interrupted)
        #: The interrupted calls whose own time is known.
        self.is_timed = calls.is_interrupted
        if self.is_timed.any():
            own_seconds = np.where(self.calls.is_known, self.calls.repeat_seconds, _longest_like(calls))
            self.is_timed = calls.is_interrupted & np.isfinite(own_seconds)
            device.cut_shares(np.where(self.is_timed, own_seconds, np.inf))

        settling = SETTLING_PERIODS * curve.period
        self._near_pauses = union(coverage.replays + np.array([-2 * curve.period, settling]))
        #: The program's time in which the sensor still shows a replay, or already does.
        self.blurred = common(self._near_pauses, coverage.traced)
        busy = np.c_[calls.begins - curve.period, calls.ends + settling]
        #: The idle time that is long enough for the sensor.
        self.rests = without(coverage.traced, busy, self.blurred)

    def _joules_up_to(self, seconds: Floats) -> Floats:
        """Return the predicted energy, in which a call that no replay stands for draws the others' mean."""
        device, known = self._device, self.calls.is_known
        known_seconds = device.call_shares @ known
        mean_watts = (
            device.call_shares @ self.calls.watts / known_seconds if known_seconds else self.idle_watts
        )
        above_idle = (np.where(known, self.calls.watts, mean_watts) - self.idle_watts) * device.call_shares
        begun = np.searchsorted(device.calls.begins, seconds)
        return np.asarray(running_sum(above_idle)[begun] + self.idle_watts * seconds)

    def mended(self, curve: Curve) -> Curve:
        """Give the blurred time its predicted energy and the pauses the rest. No fit may use either."""
        pauses = self._device.coverage.replays
        if not (len(pauses) and self.calls.is_known.any()):
            return curve
        knots = arrays.union(curve.seconds, pauses.ravel(), self.blurred.ravel())
        middles, steps = (knots[:-1] + knots[1:]) / 2, np.diff(curve.at(knots))
        is_blurred, paused = lie_in(middles, self.blurred), np.diff(knots) * lie_in(middles, pauses)
        change = (np.diff(self._joules_up_to(knots)) - steps) * is_blurred
        steps += change - change.sum(axis=1, keepdims=True) * paused / paused.sum()
        unread = curve.unread_at(knots) | lie_in(middles, self._near_pauses)
        return replace(curve, seconds=knots, joules=running_sum(steps), unread=unread)

    def idle_in_rests(self, curve: Curve) -> tuple[Floats, Floats]:
        """Return each leaf's seconds and measured joules in the ``rests``."""
        device = self._device
        pieces = device.pieces.subset(np.isin(device.pieces.labels, device.leaves(Time.LONG_IDLE)))
        pieces = pieces.within(self.rests)
        joules = curve.at(pieces.ends)[VALUE] - curve.at(pieces.begins)[VALUE]
        return (
            sums_by(pieces.labels, pieces.lengths, device.tree.size),
            sums_by(pieces.labels, joules, device.tree.size),
        )
