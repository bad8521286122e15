"""Dividing the energy that was measured between tracing windows among the kernels that they saw.

matching.py finds the samples that stand for each part of a gap, and so how many untraced calls each traced
call stands for. Kokkos counts each kernel's calls at all times, which corrects each kernel's weights.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.kernels.matching import Gaps, Sample, middles
from hpcenergy.analysis.ledger import DOWN, INCLUSIVE, UP, Ledger
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats

#: The least error of extrapolated time with Kokkos's counts.
_COUNTED = 0.03
#: A change of work is placed to within this part of a bin.
_PLACING = 0.3


@dataclass
class Weights:
    """For each call, how many untraced ones it stands for."""

    #: As the gaps' samples have it, and as corrected by Kokkos's counts: (calls,).
    sampled: Floats
    calls: Floats
    #: The 95% half-width of each leaf's extrapolated time, as a part of that time.
    errors: Floats
    #: How many seconds each leaf may gain or lose because the program changed its work inside a gap.
    drift: Floats

    def time_errors(self, extrapolated: Floats) -> Floats:
        """Return the error of so many extrapolated seconds in each leaf."""
        return np.asarray(np.maximum(self.errors * extrapolated, self.drift))


def weigh_calls(device: Device, gaps: Gaps, exact: Floats) -> Weights:
    """Weigh a device's calls.

    ``exact`` has each region's number of calls on this GPU if Kokkos counted them, and otherwise 0.
    """
    calls, size = device.calls, device.tree.size
    sampled, floors = np.zeros((2, len(calls.begins)))
    squared_drift = np.zeros(size)
    for match in gaps.matches:
        for own in (sample.calls for sample in match.samples):
            sampled[own] += match.weights[calls.sources[own]]
            floors[own] += match.weights[calls.sources[own]] * match.error
        first, *others = (_parts_of_time(device, sample) for sample in match.rivals)
        squared_drift += (first * _PLACING * min(gaps.bin_seconds, match.spans.seconds)) ** 2
        for other in others:
            squared_drift += ((first - other) * match.spans.seconds) ** 2
    floors /= np.maximum(sampled, 1e-30)

    leaves, shares = device.call_leaves, device.call_shares
    weights, residuals = sampled, shares
    is_counted = exact[calls.regions] > 0
    if is_counted.any() and device.coverage.gaps:
        # A kernel that is in no gap's sample goes by all of its calls.
        weights = sampled + 1e-9 * is_counted
        counted = calls.regions
        traced, weighed = (sums_by(counted, calls.starts_call * w, size)[counted] for w in (1.0, weights))
        missing = np.maximum(exact[counted] - traced, 0)
        weights = np.where(is_counted & (traced > 0), weights * missing / np.maximum(weighed, 1e-30), sampled)
        mean = sums_by(counted, weights * shares, size)[counted] / np.maximum(missing, 1e-30)
        residuals = shares - mean * calls.starts_call * is_counted
        # The mean of few calls is unsure, whatever they agree on.
        floors = np.where(is_counted, np.maximum(_COUNTED, 1 / np.maximum(traced, 1)), floors)
        squared_drift[leaves[is_counted]] = 0

    # The two halves of a sample differ by about as much as their sum is off.
    variance = np.zeros(size)
    for sample in {one.begin: one.calls for match in gaps.matches for one in match.samples}.values():
        signs = np.sign(np.linspace(1, -1, sample.stop - sample.start))
        variance += sums_by(leaves[sample], signs * weights[sample] * residuals[sample], size) ** 2
    # They may agree by chance, so the error is at least that of as many independent calls.
    variance = np.maximum(variance, sums_by(leaves, weights * (1 + weights) * residuals**2, size))
    errors = 1.96 * np.sqrt(variance) + sums_by(leaves, weights * shares * floors, size)
    errors /= np.maximum(sums_by(leaves, weights * shares, size), 1e-30)
    return Weights(sampled, weights, errors, np.sqrt(squared_drift))


def _parts_of_time(device: Device, sample: Sample) -> Floats:
    """Return the part of a sample's time that each leaf held."""
    held = sums_by(device.call_leaves[sample.calls], device.call_shares[sample.calls], device.tree.size)
    return held / sample.seconds


def set_apart(device: Device, gaps: Gaps, weights: Weights) -> Intervals:
    """Take out of the gaps the rest that follows all work, and the work that was not seen. Return the latter.

    Where Kokkos counted more calls than the samples give, those ran in the time that matched no sample.
    """
    counted = float((weights.calls - weights.sampled) @ device.call_shares)
    sampled_seconds = sum(match.spans.seconds for match in gaps.matches)
    busy_seconds = float(weights.sampled @ device.call_shares)
    busy_part = min(busy_seconds / sampled_seconds, 1) if busy_seconds else 1
    explained = np.clip(counted / busy_part / max(gaps.unseen.seconds, 1e-9), 0, 1)
    unseen = middles(gaps.unseen, 1 - explained) if explained < 1 - _COUNTED else NEVER
    device.set_apart(unseen, Time.UNTRACED)
    work = device.coverage.gaps.without(gaps.resting)
    last = max(device.calls.ends.max(), work.ends.max(initial=-np.inf))
    device.set_apart(gaps.resting.within((last, np.inf)), Time.OUTSIDE)
    return unseen


#: An idle GPU's power is known to within this part.
_IDLE_ERROR = 0.15


def fill_gaps(
    device: Device,
    curve: Curve,
    found: Ledger,
    seconds: Floats,
    weights: Weights,
    resting: Intervals,
    idle_watts: float | None,
) -> tuple[Ledger, Floats, Floats]:
    """Move each anchor's energy in gaps to its kernels and idle time, and widen their ranges.

    ``seconds`` has each leaf's time. Also returns what each leaf gains of it, and the error of that. What no
    sampled kernel accounts for stays in the gap's leaf.
    """
    found, size, gaps = found.copy(), device.tree.size, device.leaves(Time.GAP)
    anchor, joules = device.host.anchor[device.region_of], found.joules[VALUE]

    def of_anchor(values: Floats) -> Floats:
        return sums_by(anchor, values, len(gaps))

    def divided(amounts: Floats, claims: Floats) -> Floats:
        """Divide each anchor's amount among its leaves."""
        return (amounts / np.maximum(of_anchor(claims), 1e-30))[anchor] * claims

    busy = sums_by(device.call_leaves, weights.calls * device.call_shares, size)
    busy_seconds = np.minimum(of_anchor(busy), seconds[gaps])
    rests = device.pieces.subset(device.are(Time.GAP)[device.pieces.labels]).within(resting)
    rest_seconds = sums_by(device.region_of[rests.labels], rests.lengths, len(gaps))
    idle_seconds = (seconds[gaps] - busy_seconds) * (busy_seconds + rest_seconds > 0)
    resting_watts = np.minimum(joules[gaps] / np.maximum(seconds[gaps], 1e-12), idle_watts or np.inf)
    above_rest = joules[gaps] - resting_watts * idle_seconds
    busy_joules = np.minimum(above_rest, curve.possible_watts[1] * busy_seconds)
    # What the sampled kernels cannot have drawn was drawn by others, in time that would pass for idle.
    working_watts = np.maximum(curve.seen_watts[1] - resting_watts, 1e-3)
    idle_seconds -= np.minimum((above_rest - busy_joules) / working_watts, idle_seconds)
    idle_joules = resting_watts * idle_seconds

    busy, idle = (
        divided(busy_seconds, busy),
        divided(idle_seconds, _idle_claims(device, weights, rest_seconds)),
    )
    watts = np.maximum(joules / np.maximum(seconds, 1e-12), 1e-3)
    gained = divided(busy_joules, busy * watts) + divided(idle_joules, idle)

    # Joules beyond a kernel's power in windows may be those of a kernel that no window saw.
    surplus = (gained - busy * watts) * (busy > 0)
    time_errors = weights.time_errors(busy)
    idle_error = of_anchor(time_errors) + np.maximum(of_anchor(surplus), 0) / working_watts
    time_errors += divided(np.minimum(idle_error, idle_seconds), idle)
    sampling = gained * (time_errors / np.maximum(busy + idle, 1e-30) + _IDLE_ERROR * (idle > 0))
    _widen(device, found, gained, sampling)
    errors, kernels = found.errors[INCLUSIVE], device.kernels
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
    return found, added, time_errors


def _idle_claims(device: Device, weights: Weights, rest_seconds: Floats) -> Floats:
    """Return each idle leaf's time in the gaps' samples and rests. It weighs as the calls around it do."""
    brief, long = device.leaves(Time.BRIEF_IDLE), device.leaves(Time.LONG_IDLE)
    pieces = device.pieces.subset((device.pieces.labels >= brief[0]) & (device.pieces.labels <= long[-1]))
    following = np.searchsorted(device.calls.begins, pieces.begins, "right")
    each = np.minimum(np.append(0, weights.sampled)[following], np.append(weights.sampled, 0)[following])
    claims = sums_by(pieces.labels, each * pieces.lengths, device.tree.size)
    claims[long] += rest_seconds
    claims[brief[device.host.anchor]] += 1e-12
    return claims


def _widen(device: Device, found: Ledger, gained: Floats, sampling: Floats) -> None:
    """Add the errors and the marks of the ``gained`` joules, of which ``sampling`` is the sample's error.

    A leaf's power is as unsure in gaps as in windows. The energy of an anchor's gaps is measured, so for a
    subtree S of the anchor, gain(S) = measured - gain(all other leaves). Its error is the smaller of those of
    the two sides.
    """
    tree, anchor = device.tree, device.host.anchor[device.region_of]

    def inside(values: Floats) -> Floats:
        """Sum each node's leaves, without those of the anchors among its descendants and itself."""
        return np.maximum(tree.with_descendants(values - sums_by(anchor, values, tree.size)), 0)

    def rest(values: Floats) -> Floats:
        return np.maximum(sums_by(anchor, values, tree.size)[anchor] - inside(values), 0)

    joules = np.maximum(tree.with_descendants(found.joules[VALUE]), 1e-30)
    errors, gains = found.errors[INCLUSIVE], inside(gained)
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
    found.unresolved[INCLUSIVE] *= 1 + gains / joules
    found.extrapolated[INCLUSIVE] = gains * (rest(gained) > 1e-9 * gains)
