"""Dividing a GPU's measured energy by the powers that replays gave its kernels.

A node that the sensor knows better than the replays do keeps its energy, and is a group. Inside a group the
replays predict each kernel's energy, and idle time has idle power. What the prediction misses is then spread,
so that the group has what was measured, and the miss widens the ranges.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis import arrays
from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.kernels.device import Calls, Device, Time
from hpcenergy.analysis.kernels.idle import SETTLING_PERIODS
from hpcenergy.analysis.ledger import DOWN, INCLUSIVE, RESOLVED, UP, Ledger, is_unresolved
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.replay import IDLE_ERROR, KernelPower, match_calls
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask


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
        self._near_pauses = coverage.replays.widened(2 * curve.period, settling).union()
        #: The program's time in which the sensor still shows a replay, or already does.
        self.blurred = self._near_pauses.within(coverage.traced)
        busy = calls.times.widened(curve.period, settling)
        #: The idle time that is long enough for the sensor.
        self.rests = coverage.traced.without(busy, self.blurred)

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
        knots = arrays.union(curve.seconds, pauses.edges, self.blurred.edges)
        middles, steps = (knots[:-1] + knots[1:]) / 2, np.diff(curve.at(knots))
        is_blurred, paused = self.blurred.contains(middles), np.diff(knots) * pauses.contains(middles)
        change = (np.diff(self._joules_up_to(knots)) - steps) * is_blurred
        steps += change - change.sum(axis=1, keepdims=True) * paused / paused.sum()
        unread = curve.unread_at(knots) | self._near_pauses.contains(middles)
        return replace(curve, seconds=knots, joules=running_sum(steps), unread=unread)

    def idle_in_rests(self, curve: Curve) -> tuple[Floats, Floats]:
        """Return each leaf's seconds and measured joules in the ``rests``."""
        device = self._device
        pieces = device.pieces.subset(np.isin(device.pieces.labels, device.leaves(Time.LONG_IDLE)))
        pieces = pieces.within(self.rests)
        joules = curve.in_each(pieces)
        return (
            sums_by(pieces.labels, pieces.lengths, device.tree.size),
            sums_by(pieces.labels, joules, device.tree.size),
        )


#: Kernels that were not replayed draw, all together, within about this part of the power around them.
_UNKNOWN_ERROR = 0.3
#: How far replays may be off where the measured energy cannot test them, as too much else is in it.
_UNTESTED_ERROR = 0.08
#: They test a group if they stand for this part of its kernels' time.
_ENOUGH_TO_TEST = 0.5
_SHORTEST_TEST_SECONDS = 0.2
#: So much of a leaf is more than stray calls.
_MIXED = 0.1
#: The three parts of a leaf's energy: of calls that a replay stands for, of other calls, and of idle time.
_KNOWN, _UNKNOWN, _IDLE = range(3)


class Replayed(NamedTuple):
    #: Each leaf's time in calls that a replay stands for, and in those of them whose replay met the cap.
    seconds: Floats
    capped_seconds: Floats
    #: How much of each leaf's error comes from its time.
    time_joules: Floats
    #: Over the time that tests the replays: its seconds, and its predicted and measured joules.
    test: Floats


class _Leaves:
    """What the replays expect of each leaf."""

    def __init__(
        self,
        device: Device,
        curve: Curve,
        prediction: Prediction,
        joules: Floats,
        held: Floats,
        weights: Floats,
    ) -> None:
        size, calls, shares = device.tree.size, prediction.calls, device.call_shares * weights
        scale = held / np.maximum(sums_by(device.call_leaves, shares, size), 1e-30)

        def over_calls(values: Floats | Mask) -> Floats:
            return sums_by(device.call_leaves, shares * values, size) * scale

        is_idle = device.are(Time.BRIEF_IDLE, Time.LONG_IDLE)
        self.can_move = is_idle.copy()
        self.can_move[device.kernels] = True
        #: The idle time that the sensor measures by itself.
        self.rest_seconds, self.rest_joules = prediction.idle_in_rests(curve)
        self.capped_seconds = over_calls(calls.is_capped)
        #: These and the joules are (parts, nodes), without the rests.
        self.seconds = np.array(
            [
                over_calls(calls.is_known),
                over_calls(~calls.is_known),
                (held * is_idle - self.rest_seconds).clip(0),
            ]
        )
        local_watts = np.maximum(joules / np.maximum(held, 1e-30), prediction.idle_watts)
        self.joules = np.array(
            [
                over_calls(calls.watts),
                self.seconds[_UNKNOWN] * local_watts,
                self.seconds[_IDLE] * prediction.idle_watts,
            ]
        )
        #: Of the known part: [DOWN or UP].
        self.errors = np.array([over_calls(calls.down_watts), over_calls(calls.up_watts)])
        #: About how far each part may be off.
        self.doubts = np.array(
            [
                self.errors.mean(axis=0),
                _UNKNOWN_ERROR * self.joules[_UNKNOWN],
                IDLE_ERROR * self.joules[_IDLE],
            ]
        )


def apply_replays(
    device: Device,
    curve: Curve,
    prediction: Prediction,
    found: Ledger,
    held: Floats,
    weights: Floats,
    time_errors: Floats,
) -> tuple[Ledger, Replayed]:
    """Move energy among the leaves of ``found``, and give them new ranges.

    ``held`` is each leaf's time, which is off by up to ``time_errors``. A call stands for ``weights`` calls.
    """
    found = found.copy()
    tree, joules = device.tree, found.joules[VALUE]
    leaves = _Leaves(device, curve, prediction, joules, held, weights)
    is_kept = _known_better(tree, found, leaves, time_errors * joules / np.maximum(held, 1e-30))
    group = tree.nearest(is_kept)

    def of_group(values: Floats) -> Floats:
        return sums_by(group, values * leaves.can_move, tree.size)[group]

    seconds, predicted, doubts = (
        np.array([of_group(part) for part in parts])
        for parts in (leaves.seconds, leaves.joules, leaves.doubts)
    )
    measured = np.maximum(of_group(joules - leaves.rest_joules), 0)
    scales = _scales(predicted, doubts, measured, prediction.idle_watts * seconds[_UNKNOWN])
    is_tested = (seconds[_KNOWN] > 0) & (seconds[_KNOWN] >= _ENOUGH_TO_TEST * seconds[:_IDLE].sum(axis=0))
    miss = np.abs(measured - predicted.sum(axis=0)) / np.maximum(predicted[:_IDLE].sum(axis=0), 1e-30)
    # Unknown kernels or idle time may explain a large miss. What they cannot explain is in the scale.
    untested = np.where(is_tested, np.minimum(miss, _UNTESTED_ERROR), _UNTESTED_ERROR)
    widening = np.maximum(np.abs(scales - 1), [untested, 0 * miss, 0 * miss + IDLE_ERROR])

    parts = leaves.joules * scales
    errors = leaves.errors + (widening * leaves.joules)[[_KNOWN, _IDLE]].sum(axis=0)
    time_joules = time_errors * parts.sum(axis=0) / np.maximum(held, 1e-30)
    errors += time_joules
    errors[DOWN] += np.maximum(parts[_UNKNOWN] - prediction.idle_watts * leaves.seconds[_UNKNOWN], 0)
    errors[UP] += np.maximum(curve.possible_watts[1] * leaves.seconds[_UNKNOWN] - parts[_UNKNOWN], 0)

    test = _test(device, prediction, leaves, joules, is_tested & leaves.can_move)
    is_redone = (seconds[_KNOWN] > 0) & (measured > 0) & ~is_kept
    moves = is_redone & leaves.can_move
    found.joules[:] += (parts.sum(axis=0) + leaves.rest_joules - joules) * moves
    nodes = _Nodes(tree, group, is_redone, moves)
    for side in (DOWN, UP):
        nodes.redo(found.errors[INCLUSIVE, side], errors[side])
    nodes.redo(found.fitted[INCLUSIVE], 0 * joules)
    nodes.redo(found.unresolved[INCLUSIVE], 0 * joules)
    nodes.redo(found.replayed[INCLUSIVE], parts[_KNOWN] + parts[_IDLE])
    return found, Replayed(leaves.seconds[_KNOWN], leaves.capped_seconds * moves, time_joules * moves, test)


def _test(device: Device, prediction: Prediction, leaves: _Leaves, joules: Floats, tested: Mask) -> Floats:
    """Sum the seconds and the predicted and measured joules of some leaves, without their blurred time."""
    seconds, predicted = leaves.seconds.sum(axis=0), leaves.joules.sum(axis=0)
    pieces = device.pieces.within(prediction.blurred)
    blurred = sums_by(pieces.labels, pieces.lengths, len(seconds)) / np.maximum(seconds, 1e-30)
    whole = np.array([seconds, predicted, joules - leaves.rest_joules])
    test = (whole - blurred * whole[[0, 1, 1]]) @ tested
    return np.asarray(test * (test[0] > _SHORTEST_TEST_SECONDS))


def _known_better(tree: TreeIndex, found: Ledger, leaves: _Leaves, time_joules: Floats) -> Mask:
    """Mark the nodes that the sensor resolves, and more closely than the replays would."""
    errors = found.errors[INCLUSIVE].mean(axis=0)
    is_fixed_leaf = (tree.of_children(np.ones(tree.size)) == 0) & ~leaves.can_move
    by_replays = tree.with_descendants(leaves.doubts.sum(axis=0) + time_joules + errors * is_fixed_leaf)
    is_kept = errors <= np.minimum(by_replays, RESOLVED * tree.with_descendants(found.joules[VALUE]))
    is_kept &= ~is_unresolved(tree.with_descendants(found.joules[VALUE]), found.unresolved[INCLUSIVE])
    # A fit gives one power to all of a leaf, and here the replays show it to hold different kinds of work.
    kinds = leaves.seconds[[_KNOWN, _UNKNOWN]]
    is_mixed = tree.with_descendants(kinds.min(axis=0)) > _MIXED * tree.with_descendants(kinds.sum(axis=0))
    is_kept &= ~(is_mixed & (found.fitted[INCLUSIVE] > _MIXED * tree.with_descendants(found.joules[VALUE])))
    is_kept[ROOT] = True
    return np.asarray(is_kept | is_fixed_leaf)


def _scales(predicted: Floats, doubts: Floats, measured: Floats, least_unknown: Floats) -> Floats:
    """Return the scales (parts, nodes) that give what was measured. A less sure part takes more of a miss."""
    taken = doubts**2 / np.maximum((doubts**2).sum(axis=0), 1e-30)
    parts = np.maximum(predicted + (measured - predicted.sum(axis=0)) * taken, 0)
    parts[_UNKNOWN] = np.maximum(parts[_UNKNOWN], least_unknown)
    parts *= measured / np.maximum(parts.sum(axis=0), 1e-30)
    return np.asarray(np.where(predicted > 0, parts / np.maximum(predicted, 1e-30), 1))


class _Nodes(NamedTuple):
    """The nodes whose figures are made anew from their leaves, and the groups at which that stops."""

    tree: TreeIndex
    group: Ints
    is_redone: Mask
    moves: Mask

    def redo(self, figures: Floats, of_leaves: Floats) -> None:
        """Set each of those nodes' ``figures`` to the sum over its leaves and the groups inside it."""
        tree = self.tree
        inner = figures * (self.group == np.arange(tree.size))
        inner[ROOT] = 0
        own = of_leaves * self.moves + sums_by(tree.parents, inner, tree.size)
        sums = tree.with_descendants(own - sums_by(self.group, own, tree.size))
        figures[self.is_redone] = np.maximum(sums, 0)[self.is_redone]
