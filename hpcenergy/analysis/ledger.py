"""The ledger: each region's joules, how far they may be off, and by which method they are known.

``attribute`` opens one from a power curve and a timeline. A refinement, such as the fit, takes a ledger and
returns another with the same sum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.occupancy import divide
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask

EXCLUSIVE, INCLUSIVE = range(2)
DOWN, UP = range(2)

#: A region is unresolved if more than this part of its joules could not be placed.
RESOLVED = 0.15
#: A figure gets its mark if more than this part of it rests on a fit, on replays or on tracing windows.
MARKED = 0.05
_ROUND_OFF_JOULES = 1e-9


@dataclass(frozen=True)
class Ledger:
    """The last axis of each array is the region. Ledgers add up."""

    #: Own joules: value, low and high, as far as the sensor's curve goes. The root's are 0.
    joules: Floats
    #: How far their division may have moved them: [EXCLUSIVE or INCLUSIVE][DOWN or UP].
    errors: Floats
    #: The joules that rest on a fit: [EXCLUSIVE or INCLUSIVE].
    fitted: Floats
    #: Likewise, the joules that are extrapolated from the windows in which kernels were traced.
    extrapolated: Floats
    #: Likewise, the joules that rest on replays.
    replayed: Floats
    #: Likewise, the joules that no method could place. Of a mere share by time, that is half.
    unresolved: Floats

    @classmethod
    def empty(cls, size: int) -> Ledger:
        return cls(np.zeros((3, size)), np.zeros((2, 2, size)), *np.zeros((4, 2, size)))

    def __add__(self, other: Ledger) -> Ledger:
        return Ledger(*map(padded_sum, vars(self.copy()).values(), vars(other).values()))

    def copy(self) -> Ledger:
        return Ledger(*(one.copy() for one in vars(self).values()))


def left_unresolved(errors: Floats, before: Floats | float = 0.0) -> Floats:
    """Return the joules that a method with these ``errors`` (..., DOWN or UP, regions) could not place."""
    return np.asarray(np.maximum(errors.mean(axis=-2), before))


def is_unresolved(joules: Floats, unresolved: Floats) -> Mask:
    return np.asarray(unresolved > RESOLVED * joules + _ROUND_OFF_JOULES)


def resolution_of(joules: Floats, fitted: Floats, replayed: Floats, unresolved: Floats) -> Ints:
    """Return the position in ``RESOLUTIONS`` of joules of which so many are known by each method."""
    least = MARKED * joules + _ROUND_OFF_JOULES
    from_worst = [is_unresolved(joules, unresolved), replayed > least, fitted > least]
    return np.select(from_worst, [3, 2, 1], 0)


def attribute(share: Curve, timeline: Timeline, sharers: int, unfitted: Floats | float = 1.0) -> Ledger:
    """Divide one rank's share of a sensor among its regions, and bound what the sensor's lag may have moved.

    With b a region's blurred seconds, T all of its seconds, p its mean power, and the part's power between
    p_least and p_most, the bounds are

        down = max(b (p - p_least), min(b, T - b) (p_most - p))
        up   = max(b (p_most - p), min(b, T - b) (p - p_least))

    ``sharers`` is how many ranks share the sensor. ``unfitted`` is the part of each segment's edges that no
    fit accounts for.
    """
    joules = divide(share, timeline)
    own = joules[0].copy()
    own[ROOT] = max(share.during(Intervals.of([(timeline.begin, timeline.end)]))[0] - own.sum(), 0)
    parts = own, timeline.tree.with_descendants(own)
    times = timeline.own_seconds, timeline.seconds
    blurred_times = timeline.blurred_seconds(share.period + 2 * share.lag_error, unfitted)

    errors = np.zeros((2, 2, timeline.tree.size))
    for which, (energy, seconds, blurred) in enumerate(zip(parts, times, blurred_times, strict=True)):
        watts = energy / np.maximum(seconds, 1e-12)
        # The edges of a long stretch lie between levels that the sensor has shown. A short one
        # may have drawn anything that the part can.
        short = seconds < 2 * share.period * np.maximum(timeline.calls, 1)
        short |= blurred > seconds / 4
        bounds = np.array([share.possible_watts, share.seen_watts])[..., None] / sharers
        least, most = np.where(short, bounds[0], bounds[1])
        below, above = np.maximum(watts - least, 0), np.maximum(most - watts, 0)
        # The blurred time may have drawn other than it seems; and where the rest is sure, it may
        # seem other than it drew, having taken on its neighbours' power.
        mixed = np.minimum(blurred, seconds - blurred)
        errors[which, DOWN] = np.maximum(blurred * below, mixed * above)
        errors[which, UP] = np.maximum(blurred * above, mixed * below)
    if timeline.doubt.any():
        errors = _with_doubt(errors, np.array(parts), timeline.doubt * share.seen_watts[1], timeline.tree)
    unresolved = left_unresolved(errors)
    return replace(Ledger.empty(timeline.size), joules=joules, errors=errors, unresolved=unresolved)


def _with_doubt(errors: Floats, joules: Floats, doubt: Floats, tree: TreeIndex) -> Floats:
    """Add the ``doubt`` of when work ran on the GPU. It ran inside the nearest ancestor that has none."""
    is_sure = ~doubt[INCLUSIVE].any(axis=0)
    room = np.stack([joules, joules[INCLUSIVE, tree.nearest(is_sure)] - joules], axis=1)
    return np.asarray(np.maximum(errors, np.minimum(errors + doubt, room)))
