"""Dividing the energy that was measured between tracing windows among the kernels that they saw.

How many untraced calls each traced call stands for.

The calls just before and after a gap are its sample. The driver numbers its launches even while we are
detached, so the gap's number of launches is known, and the sample is scaled to that. Kernels of graphs have
no such numbers, and the last gap has no end to count to; there the gap's energy above idle power sets the
scale. Kokkos counts each kernel's calls at all times, which corrects the weights kernel by kernel.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.ledger import DOWN, INCLUSIVE, UP, Ledger
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats, Ints

#: The most calls on each side of a gap that are taken as its sample.
_SAMPLE_CALLS = 5000
#: Power tells how busy the GPU is only if the sample drew this much more than idle power.
_CLEARLY_BUSY = 1.15
#: The least error of extrapolated time: with Kokkos's counts, with the driver's, and with neither.
_COUNTED, _NUMBERED, _GUESSED = 0.03, 0.05, 0.15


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


def weigh_calls(device: Device, curve: Curve, idle_watts: float | None, exact: Floats) -> Weights:
    """Weigh a device's calls.

    ``exact`` has each region's number of calls on this GPU if Kokkos counted them, and otherwise 0.
    """
    calls, size = device.calls, device.tree.size
    sampled, floors = np.zeros((2, len(calls.begins)))
    samples: list[Ints] = []
    squared_drift = np.zeros(size)
    for source, active in enumerate(device.coverage.active):
        own = np.flatnonzero(calls.sources == source)
        gaps = device.coverage.gaps.within(active)
        # Gaps with none of this process's calls between them are one gap.
        places, which = np.unique(
            np.searchsorted(calls.begins[own], gaps.begins, "right"), return_inverse=True
        )
        bounds = np.concatenate([[0], places, [len(own)]])
        middles = (bounds[:-1] + bounds[1:]) // 2
        for number, place in enumerate(places):
            before = own[max(middles[number], place - _SAMPLE_CALLS) : place]
            after = own[place : min(middles[number + 1], place + _SAMPLE_CALLS)]
            samples.append(np.append(before, after))
            gap = gaps.subset(which == number)
            weight, floor = _by_launches(device, before, after) or _by_energy(
                device, before, after, gap, curve, idle_watts
            )
            sampled[samples[-1]], floors[samples[-1]] = weight, floor
            if len(before) and len(after):
                change = _parts_of_time(device, before) - _parts_of_time(device, after)
                squared_drift += (change * gap.seconds) ** 2

    leaves, shares = device.call_leaves, device.call_shares
    weights, residuals = sampled, shares
    is_counted = exact[calls.regions] > 0
    if is_counted.any() and samples:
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
    for sample in samples:
        signs = np.where(np.arange(len(sample)) < len(sample) / 2, 1, -1)
        variance += sums_by(leaves[sample], signs * weights[sample] * residuals[sample], size) ** 2
    # They may agree by chance, so the error is at least that of as many independent calls.
    variance = np.maximum(variance, sums_by(leaves, weights * (1 + weights) * residuals**2, size))
    errors = 1.96 * np.sqrt(variance) + sums_by(leaves, weights * shares * floors, size)
    errors /= np.maximum(sums_by(leaves, weights * shares, size), 1e-30)
    return Weights(sampled, weights, errors, np.sqrt(squared_drift))


def _parts_of_time(device: Device, side: Ints) -> Floats:
    """Return the part of the time from the first to the last of these calls that each leaf held."""
    seconds = max(device.calls.ends[side].max() - device.calls.begins[side[0]], 1e-9)
    return np.asarray(sums_by(device.call_leaves[side], device.call_shares[side], device.tree.size) / seconds)


def _by_launches(device: Device, before: Ints, after: Ints) -> tuple[float, float] | None:
    """Return the gap's launches for each one of its sample and the least error, if the numbers tell."""
    calls = device.calls
    first, second = (calls.launches[s[~device.regions.is_gpu_copy[calls.names[s]]]] for s in (before, after))
    if not (len(first) and len(second) and first.all() and second.all()):
        return None
    if device.coverage.untraced.within((calls.begins[before[-1]], calls.begins[after[0]])):
        return None
    # The numbers have 32 bits, and start anew in a new context.
    first, second = ((numbers - first[0] + 2**31) % 2**32 for numbers in (first, second))
    between = second.min() - first.max() - 1
    if between < -len(first):
        return None
    return float(max(between, 0) / (np.ptp(first) + np.ptp(second) + 2)), _NUMBERED


def _by_energy(
    device: Device, before: Ints, after: Ints, gaps: Intervals, curve: Curve, idle_watts: float | None
) -> tuple[float, float]:
    """Return how many times its sample the gap is, by energy or else by time, and the least error."""
    calls, sides = device.calls, [side for side in (before, after) if len(side)]
    spans = Intervals.of((calls.begins[side[0]], calls.ends[side].max()) for side in sides)
    seconds, gap_seconds = max(spans.seconds, 1e-9), gaps.seconds
    joules, gap_joules = curve.during(spans)[VALUE], curve.during(gaps)[VALUE]
    busy_seconds = max(sum(device.call_shares[side].sum() for side in sides), 1e-9)
    # Tracing slows a program that leaves the GPU waiting, so the gap may have been much busier.
    error = float(np.clip(seconds / busy_seconds - 1, _GUESSED, 1))
    if not idle_watts or joules < _CLEARLY_BUSY * idle_watts * seconds:
        return float(gap_seconds / seconds), error
    weight = (gap_joules - idle_watts * gap_seconds) / (joules - idle_watts * seconds)
    return float(np.clip(weight, 0, gap_seconds / busy_seconds)), error


#: An idle GPU's power is known to within this part.
_IDLE_ERROR = 0.15


def fill_gaps(
    device: Device,
    curve: Curve,
    found: Ledger,
    seconds: Floats,
    weights: Weights,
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


def _idle_claims(device: Device, weights: Weights) -> Floats:
    """Return each idle leaf's time in the gaps' samples. Idle time has the weight of the call before it."""
    brief, long = device.leaves(Time.BRIEF_IDLE), device.leaves(Time.LONG_IDLE)
    pieces = device.pieces.subset((device.pieces.labels >= brief[0]) & (device.pieces.labels <= long[-1]))
    following = np.searchsorted(device.calls.begins, pieces.begins, "right")
    each = np.minimum(np.append(0, weights.sampled)[following], np.append(weights.sampled, 0)[following])
    claims = sums_by(pieces.labels, each * pieces.lengths, device.tree.size)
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
