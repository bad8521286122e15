"""How many untraced calls each traced call stands for.

The calls just before and after a gap are its sample. The driver numbers its launches even while we are
detached, so the gap's number of launches is known, and the sample is scaled to that. Kernels of graphs have
no such numbers, and the last gap has no end to count to; there the gap's energy above idle power sets the
scale. Kokkos counts each kernel's calls at all times, which corrects the weights kernel by kernel.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.kernels.device import Device
from hpcenergy.analysis.kernels.pieces import common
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
        gaps = common(device.coverage.gaps, active[None])
        # Gaps with none of this process's calls between them are one gap.
        places, which = np.unique(
            np.searchsorted(calls.begins[own], gaps[:, 0], "right"), return_inverse=True
        )
        bounds = np.concatenate([[0], places, [len(own)]])
        middles = (bounds[:-1] + bounds[1:]) // 2
        for number, place in enumerate(places):
            before = own[max(middles[number], place - _SAMPLE_CALLS) : place]
            after = own[place : min(middles[number + 1], place + _SAMPLE_CALLS)]
            samples.append(np.append(before, after))
            gap = gaps[which == number]
            weight, floor = _by_launches(device, before, after) or _by_energy(
                device, before, after, gap, curve, idle_watts
            )
            sampled[samples[-1]], floors[samples[-1]] = weight, floor
            if len(before) and len(after):
                change = _parts_of_time(device, before) - _parts_of_time(device, after)
                squared_drift += (change * np.diff(gap).sum()) ** 2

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
    if len(common(device.coverage.untraced, np.array([[calls.begins[before[-1]], calls.begins[after[0]]]]))):
        return None
    # The numbers have 32 bits, and start anew in a new context.
    first, second = ((numbers - first[0] + 2**31) % 2**32 for numbers in (first, second))
    between = second.min() - first.max() - 1
    if between < -len(first):
        return None
    return float(max(between, 0) / (np.ptp(first) + np.ptp(second) + 2)), _NUMBERED


def _by_energy(
    device: Device, before: Ints, after: Ints, gaps: Floats, curve: Curve, idle_watts: float | None
) -> tuple[float, float]:
    """Return how many times its sample the gap is, by energy or else by time, and the least error."""
    calls, sides = device.calls, [side for side in (before, after) if len(side)]
    spans = np.array([[calls.begins[side[0]], calls.ends[side].max()] for side in sides]).reshape(-1, 2)
    seconds, gap_seconds = max(np.diff(spans).sum(), 1e-9), np.diff(gaps).sum()
    joules, gap_joules = curve.during(spans)[VALUE], curve.during(gaps)[VALUE]
    busy_seconds = max(sum(device.call_shares[side].sum() for side in sides), 1e-9)
    # Tracing slows a program that leaves the GPU waiting, so the gap may have been much busier.
    error = float(np.clip(seconds / busy_seconds - 1, _GUESSED, 1))
    if not idle_watts or joules < _CLEARLY_BUSY * idle_watts * seconds:
        return float(gap_seconds / seconds), error
    weight = (gap_joules - idle_watts * gap_seconds) / (joules - idle_watts * seconds)
    return float(np.clip(weight, 0, gap_seconds / busy_seconds)), error
