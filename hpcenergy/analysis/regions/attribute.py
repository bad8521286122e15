"""Dividing a sensor's energy among one rank's regions, and saying how sure each part is."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Mask

EXCLUSIVE, INCLUSIVE = range(2)
DOWN, UP = range(2)

#: A region is unresolved when the sensor's slowness alone leaves more than this either way.
RESOLVED = 0.15


@dataclass
class Attribution:
    """The last axis of each array is the region. Attributions add up."""

    #: Own joules: value, low and high, as far as the sensor's curve goes. The root's are 0.
    joules: Floats
    #: How far the sensor's slowness may have moved them: [EXCLUSIVE or INCLUSIVE][DOWN or UP].
    lag_uncertainty: Floats
    #: The joules that rest on a fit: [EXCLUSIVE or INCLUSIVE].
    fitted: Floats
    #: Likewise, the joules that are extrapolated from the windows in which kernels were traced.
    extrapolated: Floats
    #: Likewise, the joules that rest on replays.
    replayed: Floats

    @classmethod
    def empty(cls, size: int) -> Attribution:
        return cls(np.zeros((3, size)), np.zeros((2, 2, size)), *np.zeros((3, 2, size)))

    def add(self, other: Attribution) -> None:
        for name, theirs in vars(other).items():
            setattr(self, name, padded_sum(getattr(self, name), theirs))


class Sharers:
    """Counts the ranks that share a sensor, from a row of (begin, end) for each."""

    def __init__(self, lifetimes: Floats) -> None:
        self._begins, self._ends = np.sort(lifetimes[:, 0]), np.sort(lifetimes[:, 1])

    def at(self, seconds: Floats) -> Floats:
        """Count those that are alive at each time, as 1 at least."""
        begun, ended = (edges.searchsorted(seconds, "right") for edges in (self._begins, self._ends))
        return np.asarray(np.maximum(begun - ended, 1.0))

    def during(self, timeline: Timeline) -> int:
        begun, ended = (
            self._begins.searchsorted(timeline.end),
            self._ends.searchsorted(timeline.begin, "right"),
        )
        return max(int(begun - ended), 1)


def attribute(
    timeline: Timeline, share: Curve, sharers: int, asynchronous: bool, unfitted: Floats | float = 1.0
) -> Attribution:
    """Divide one rank's share of a sensor among its regions, and bound what the sensor's lag may have moved.

    ``sharers`` is how many ranks share the sensor during its life. With ``asynchronous``, the
    work of a region that was not fenced may have run outside it. ``unfitted`` is, for each segment, the
    part of its edges that no fit accounts for.
    """
    rows = [timeline.divide(np.diff(np.interp(timeline.knots, share.seconds, row))) for row in share.joules]
    joules = np.broadcast_to(rows, (3, timeline.tree.size)).copy()

    own = joules[0].copy()
    own[ROOT] = max(share.during(np.array([timeline.begin, timeline.end]))[0] - own.sum(), 0)
    parts = own, timeline.tree.with_descendants(own)
    times = timeline.own_seconds, timeline.seconds
    blurred_times = timeline.blurred_seconds(share.period + 2 * share.lag_error, unfitted)

    lag_uncertainty = np.zeros((2, 2, timeline.tree.size))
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
        lag_uncertainty[which, DOWN] = np.maximum(blurred * below, mixed * above)
        lag_uncertainty[which, UP] = np.maximum(blurred * above, mixed * below)
    if asynchronous:
        widen_unfenced(lag_uncertainty, parts, timeline.mostly_unfenced, timeline.tree)
    return Attribution(joules, lag_uncertainty, *np.zeros((3, 2, timeline.tree.size)))


def widen_unfenced(
    lag_uncertainty: Floats, parts: tuple[Floats, Floats], unfenced: Mask, tree: TreeIndex
) -> None:
    """Widen each unfenced region's range to anything from none to all of its fenced ancestor's energy."""
    if not unfenced.any():
        return
    ceiling = parts[INCLUSIVE].copy()
    for level in tree.levels:
        ceiling[level] = np.where(unfenced[level], ceiling[tree.parents[level]], ceiling[level])
    unsure = unfenced | (tree.of_children(unfenced.astype(float)) > 0), unfenced
    for which, regions in enumerate(unsure):
        lag_uncertainty[which, DOWN, regions] = parts[which][regions]
        lag_uncertainty[which, UP, regions] = np.maximum(ceiling - parts[which], lag_uncertainty[which, UP])[
            regions
        ]
