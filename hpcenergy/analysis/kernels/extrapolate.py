"""Dividing the energy that was measured between windows among the kernels that the windows saw."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.kernels.sampling import Weights
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.regions.attribute import DOWN, INCLUSIVE, UP, Attribution
from hpcenergy.model.recording import Floats

#: An idle GPU's power is known to within this part.
_IDLE_ERROR = 0.15


def fill_gaps(
    device: Device,
    curve: Curve,
    found: Attribution,
    seconds: Floats,
    weights: Weights,
    idle_watts: float | None,
) -> tuple[Floats, Floats]:
    """Move each anchor's energy in gaps to its kernels and idle time, and widen their ranges in ``found``.

    ``seconds`` has each leaf's time. Returns what each leaf gains of it, and the error of that. What no
    sampled kernel accounts for stays in the gap's leaf.
    """
    size, gaps = device.tree.size, device.leaves(Time.GAP)
    anchor, joules = device.host.anchor[device.region_of], found.joules[VALUE]

    def of_anchor(values: Floats) -> Floats:
        return sums_by(anchor, values, len(gaps))

    def divided(amounts: Floats, claims: Floats) -> Floats:
        """Divide each anchor's amount among its leaves."""
        return (amounts / np.maximum(of_anchor(claims), 1e-30))[anchor] * claims

    busy = sums_by(device.call_leaves, weights.calls * device.call_shares, size)
    busy_seconds = np.minimum(of_anchor(busy), seconds[gaps])
    idle_seconds = (seconds[gaps] - busy_seconds) * (busy_seconds > 0)
    resting_watts = np.minimum(joules[gaps] / np.maximum(seconds[gaps], 1e-12), idle_watts or np.inf)
    above_rest = joules[gaps] - resting_watts * idle_seconds
    busy_joules = np.minimum(above_rest, curve.possible_watts[1] * busy_seconds)
    # What the sampled kernels cannot have drawn was drawn by others, in time that would pass for idle.
    working_watts = np.maximum(curve.seen_watts[1] - resting_watts, 1e-3)
    idle_seconds -= np.minimum((above_rest - busy_joules) / working_watts, idle_seconds)
    idle_joules = resting_watts * idle_seconds

    busy, idle = divided(busy_seconds, busy), divided(idle_seconds, _idle_claims(device, weights))
    watts = np.maximum(joules / np.maximum(seconds, 1e-12), 1e-3)
    gained = divided(busy_joules, busy * watts) + divided(idle_joules, idle)

    # Joules beyond a kernel's power in windows may be those of a kernel that no window saw.
    surplus = (gained - busy * watts) * (busy > 0)
    time_errors = weights.time_errors(busy)
    idle_error = of_anchor(time_errors) + np.maximum(of_anchor(surplus), 0) / working_watts
    time_errors += divided(np.minimum(idle_error, idle_seconds), idle)
    sampling = gained * (time_errors / np.maximum(busy + idle, 1e-30) + _IDLE_ERROR * (idle > 0))
    _widen(device, found, gained, sampling)
    errors, kernels = found.lag_uncertainty[INCLUSIVE], device.kernels
    for side, doubt in ((DOWN, surplus), (UP, -surplus)):
        errors[side, kernels] += np.maximum(doubt[kernels], 0)
    # Where the work changed inside a gap, a kernel may have had the time of others at its own power.
    errors[:, kernels] = np.maximum(errors[:, kernels], (weights.drift * watts)[kernels])

    parts = gained / np.maximum(joules[gaps], 1e-30)[anchor]
    for row in found.joules:
        change = parts * row[gaps][anchor]
        change[gaps] = -of_anchor(change)
        row += change
    added = busy + idle
    added[gaps] = -of_anchor(added)
    return added, time_errors


def _idle_claims(device: Device, weights: Weights) -> Floats:
    """Return each idle leaf's time in the gaps' samples. Idle time has the weight of the call before it."""
    brief, long = device.leaves(Time.BRIEF_IDLE), device.leaves(Time.LONG_IDLE)
    pieces = device.pieces.subset((device.pieces.labels >= brief[0]) & (device.pieces.labels <= long[-1]))
    following = np.searchsorted(device.calls.begins, pieces.begins, "right")
    each = np.minimum(np.append(0, weights.sampled)[following], np.append(weights.sampled, 0)[following])
    claims = sums_by(pieces.labels, each * pieces.lengths, device.tree.size)
    claims[brief[device.host.anchor]] += 1e-12
    return claims


def _widen(device: Device, found: Attribution, gained: Floats, sampling: Floats) -> None:
    """Add the errors and the marks of the ``gained`` joules, of which ``sampling`` is the sample's error.

    A leaf's power in gaps is as unsure as in windows. But what a node gains, the rest of its anchor loses,
    so it is as well known as that rest. An anchor's own sum stays as it was measured.
    """
    tree, anchor = device.tree, device.host.anchor[device.region_of]

    def inside(values: Floats) -> Floats:
        """Sum each node's leaves, without those of the anchors among its descendants and itself."""
        return np.maximum(tree.with_descendants(values - sums_by(anchor, values, tree.size)), 0)

    def rest(values: Floats) -> Floats:
        return np.maximum(sums_by(anchor, values, tree.size)[anchor] - inside(values), 0)

    joules = np.maximum(tree.with_descendants(found.joules[VALUE]), 1e-30)
    errors, gains = found.lag_uncertainty[INCLUSIVE], inside(gained)
    of_leaves = gained * errors / joules + sampling
    # A region's power may be resolved even though that of its kernels is not.
    has_gap = np.zeros(tree.size)
    has_gap[device.leaves(Time.GAP)] = found.joules[VALUE, device.leaves(Time.GAP)]
    as_whole = np.where(
        tree.with_descendants(has_gap) > 0, np.inf, gains * errors / joules + inside(sampling)
    )
    by_parts = [inside(side) for side in of_leaves]
    by_rest = [rest(side) for side in of_leaves[::-1]]
    errors += np.minimum(np.minimum(by_parts, by_rest), as_whole)
    found.fitted[INCLUSIVE] *= 1 + gains / joules
    found.extrapolated[INCLUSIVE] = gains * (rest(gained) > 1e-9 * gains)
