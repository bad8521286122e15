"""Dividing a traced GPU's energy among its kernels, and so among the regions that launched them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from hpcenergy.analysis.arrays import padded_sum, sums_by
from hpcenergy.analysis.fit.attribute import attribute_short_regions
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.kernels import idle
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.kernels.extrapolate import fill_gaps, set_apart, weigh_calls
from hpcenergy.analysis.kernels.matching import match_gaps
from hpcenergy.analysis.kernels.replayed import Prediction, apply_replays
from hpcenergy.analysis.kernels.window import Parts, Window, parts_in
from hpcenergy.analysis.ledger import INCLUSIVE, UP, Ledger, attribute, left_unresolved
from hpcenergy.analysis.occupancy import Occupancy
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import ROOT, Floats
from hpcenergy.model.results.figure import Basis
from hpcenergy.model.sensor import SensorKey


class Sum(IntEnum):
    """The rows of the arrays in ``KernelTotals``."""

    VALUE, LOW, HIGH = range(3)  # joules, as far as the sensor's curve goes
    DOWN, UP = 3, 4  # how far the division among kernels may have moved them
    FITTED, EXTRAPOLATED = 5, 6  # the joules that rest on a fit, or on windows
    CALLS = 7
    SECONDS, TRACED_SECONDS, SECONDS_ERROR = 8, 9, 10
    HELD_SECONDS = 11  # less than the seconds where kernels ran at once
    UNMETERED_SECONDS = 12  # on GPUs whose energy is not counted, which add no held seconds
    UNTRACED_CALLS = 13  # the part of the calls that is extrapolated
    REPLAYED = 14  # the joules that rest on replays
    REPLAYED_SECONDS, CAPPED_SECONDS = 15, 16  # that a replay stands for, and one that met the power cap
    TIME_ERROR_JOULES = 17  # the part of a replayed kernel's error that is in its time, and not in its power
    UNRESOLVED, UNRESOLVED_POWER = 18, 19  # the joules that no method could place, with and without that part


@dataclass
class KernelTotals:
    #: By the region that holds the kernel's name: (Sum, regions).
    kernels: Floats = field(default_factory=lambda: np.zeros((len(Sum), 1)))
    #: (Sum, Time)
    other: Floats = field(default_factory=lambda: np.zeros((len(Sum), len(Time))))
    #: For each name, the regions that launched it.
    launchers: dict[int, set[int]] = field(default_factory=dict)
    #: For each region, how long the work that it launched itself ran.
    region_seconds: Floats = field(default_factory=lambda: np.zeros(1))
    #: The regions whose work some GPU's trace may have missed altogether, and those with traced work.
    missed: set[int] = field(default_factory=set)
    with_work: set[int] = field(default_factory=set)
    bases: set[Basis] = field(default_factory=set)
    #: The GPUs that were traced.
    gpus: set[SensorKey] = field(default_factory=set)
    #: The most that any of them can draw for a moment.
    most_watts: float = 0.0
    #: Whether other jobs used any of them, whose kernels then look like idle time.
    is_shared: bool = False
    #: Whether CUPTI reported any call, even if only at times of which too little is known to use it.
    has_calls: bool = False
    #: The traced GPUs' models.
    models: set[str] = field(default_factory=set)
    #: What any rank noted of why a part of its trace is lost.
    losses: set[str] = field(default_factory=set)
    #: The seconds of work that was not seen: between windows, and in them as CUPTI did not report it.
    unseen_seconds: Floats = field(default_factory=lambda: np.zeros(2))
    #: Over the time that tests the replays: its seconds, and its predicted and measured joules.
    replay_test: Floats = field(default_factory=lambda: np.zeros(3))

    @property
    def never_traced(self) -> set[int]:
        """The regions that ran only while tracing was off, so that their time on the GPU is unknown."""
        return self.missed - self.with_work

    def forget_energy(self) -> None:
        """Keep only the times, as the GPU's energy is not counted."""
        self.bases = set()
        for sums in (self.kernels, self.other):
            sums[Sum.UNMETERED_SECONDS], sums[Sum.HELD_SECONDS] = sums[Sum.SECONDS], 0

    def merge(self, other: KernelTotals) -> None:
        self.kernels = padded_sum(self.kernels, other.kernels)
        self.other += other.other
        for name, regions in other.launchers.items():
            self.launchers.setdefault(name, set()).update(regions)
        self.region_seconds = padded_sum(self.region_seconds, other.region_seconds)
        self.missed |= other.missed
        self.with_work |= other.with_work
        self.bases |= other.bases
        self.gpus |= other.gpus
        self.most_watts = max(self.most_watts, other.most_watts)
        self.is_shared |= other.is_shared
        self.has_calls |= other.has_calls
        self.models |= other.models
        self.losses |= other.losses
        self.unseen_seconds += other.unseen_seconds
        self.replay_test += other.replay_test

    @classmethod
    def without_kernels(cls, kind: Time, seconds: float, joules: Floats, bases: set[Basis]) -> KernelTotals:
        """Make the totals of a GPU on which nothing was traced."""
        totals = cls(bases=set(bases))
        totals.other[: Sum.HIGH + 1, kind] = joules
        totals.other[[Sum.SECONDS, Sum.TRACED_SECONDS, Sum.HELD_SECONDS], kind] = seconds
        return totals


@dataclass
class TracedGpu:
    """What one GPU adds to a result."""

    kernels: KernelTotals
    regions: Ledger
    #: Each region's part of the GPU's time, without its children's and with its idle time.
    own_seconds: Floats


def attribute_kernels(
    device: Device,
    curve: Curve,
    profile_idle_watts: float | None,
    exact: Floats,
    prediction: Prediction | None,
    window: Window | None,
) -> TracedGpu:
    """Divide a GPU's energy. ``exact`` is as for ``weigh_calls``, and replays give the ``prediction``."""
    curve = prediction.mended(curve) if prediction else curve
    least_watts = idle.least_watts(device, curve, profile_idle_watts)
    unreported = idle.unreported_work(device, curve, least_watts)
    device.set_apart(unreported, Time.UNTRACED)
    measured_watts = idle.idle_watts(device, curve, unreported)
    idle_watts = prediction.idle_watts if prediction else measured_watts or profile_idle_watts
    # The GPU may have been at work whenever it was read.
    resting_watts = measured_watts or min(least_watts, idle.CLEARLY_BUSY * (profile_idle_watts or np.inf))
    gaps = match_gaps(device, curve, resting_watts, unreported)
    weights = weigh_calls(device, gaps, exact)
    unseen = set_apart(device, gaps, weights)

    timeline = device.timeline()
    alone = Occupancy.of(Intervals.of([(timeline.begin, timeline.end)]))
    found = attribute_short_regions(curve, [timeline], alone) or attribute(curve, timeline, 1)
    seconds = timeline.own_seconds
    del timeline
    if idle_watts:
        found = idle.lower_to_idle_power(device, curve, found, seconds, idle_watts)
    found, added, time_errors = fill_gaps(device, curve, found, seconds, weights, gaps.resting, idle_watts)

    size, lengths = device.tree.size, device.calls.ends - device.calls.begins
    paused = (lengths - device.call_shares) * device.calls.is_interrupted
    lengths -= paused
    sums, test = np.zeros((len(Sum), size)), np.zeros(3)
    sums[Sum.SECONDS] = sums[Sum.HELD_SECONDS] = np.maximum(seconds + added, 0)
    if prediction:
        found, (*of_leaves, test) = apply_replays(
            device, curve, prediction, found, sums[Sum.HELD_SECONDS], 1 + weights.calls, time_errors
        )
        sums[[Sum.REPLAYED_SECONDS, Sum.CAPPED_SECONDS, Sum.TIME_ERROR_JOULES]] = of_leaves
        sums[Sum.REPLAYED] = found.replayed[INCLUSIVE]
    sums[: Sum.HIGH + 1], sums[[Sum.DOWN, Sum.UP]] = found.joules, found.errors[INCLUSIVE]
    sums[Sum.FITTED], sums[Sum.EXTRAPOLATED] = found.fitted[INCLUSIVE], found.extrapolated[INCLUSIVE]
    sums[Sum.UNRESOLVED] = found.unresolved[INCLUSIVE]
    sums[Sum.UNTRACED_CALLS] = sums_by(device.call_leaves, weights.calls, size)
    sums[Sum.CALLS] = sums_by(device.call_leaves, device.calls.is_new, size) + sums[Sum.UNTRACED_CALLS]
    sums[Sum.TRACED_SECONDS], sums[Sum.SECONDS_ERROR] = np.minimum(seconds, sums[Sum.SECONDS]), time_errors
    # A kernel's seconds are the lengths of its calls, which may overlap. They shrink with the time that
    # it held if the gaps had no room for all that the sample stands for.
    traced, untraced, claimed = (
        sums_by(device.call_leaves, each, size)
        for each in (lengths, lengths * weights.calls, device.call_shares * weights.calls)
    )
    cut = untraced * np.maximum(claimed - added, 0) / np.maximum(claimed, 1e-30)
    kernels = device.kernels
    sums[Sum.TRACED_SECONDS, kernels] = traced[kernels]
    sums[Sum.SECONDS, kernels] = (traced + untraced - cut)[kernels]
    sums[Sum.SECONDS_ERROR, kernels] = weights.time_errors(untraced)[kernels] + cut[kernels]
    # Under MPS it was not paused after all, and half of that time's energy is its own. A replay knows better.
    if prediction:
        paused *= ~prediction.is_timed
    doubtful = sums_by(device.call_leaves, paused * (1 + weights.calls), size)
    sums[Sum.SECONDS_ERROR] += doubtful
    sums[Sum.UP] += doubtful * curve.seen_watts[1] / 2
    if window:
        parts = parts_in(
            window, device, curve, found.joules[VALUE], seconds, sums[Sum.HELD_SECONDS], gaps.matches
        )
        found, sums = parts.of_ledger(found, device.tree), _clipped(sums, parts)
    own_seconds = sums_by(device.region_of, sums[Sum.HELD_SECONDS], device.regions.size)
    totals = _by_name(device, curve, sums)
    totals.unseen_seconds[:] = [
        (one.within(window.spans) if window else one).seconds for one in (unseen, unreported)
    ]
    if prediction:
        # Within a loop a kernel can draw far more than the power limit.
        totals.most_watts = max(
            totals.most_watts, (prediction.calls.watts + prediction.calls.up_watts).max() * 1.1
        )
        totals.replay_test = test
    return TracedGpu(totals, _by_region(device, curve, found, window), own_seconds)


def _clipped(sums: Floats, parts: Parts) -> Floats:
    """Keep what lies in a window, of the leaves' ``sums`` (Sum, nodes)."""
    kept = sums * parts.joules
    errors, times = (
        [Sum.DOWN, Sum.UP, Sum.TIME_ERROR_JOULES],
        [Sum.HELD_SECONDS, Sum.REPLAYED_SECONDS, Sum.CAPPED_SECONDS],
    )
    kept[errors] = sums[errors] * np.maximum(parts.joules, parts.in_gaps)
    kept[times] = sums[times] * parts.seconds
    kept[Sum.SECONDS_ERROR] = sums[Sum.SECONDS_ERROR] * np.maximum(parts.seconds, parts.in_gaps)
    kept[[Sum.EXTRAPOLATED, Sum.UNTRACED_CALLS]] = (
        sums[[Sum.EXTRAPOLATED, Sum.UNTRACED_CALLS]] * parts.in_gaps
    )
    kept[Sum.TRACED_SECONDS] = sums[Sum.TRACED_SECONDS] * parts.traced
    kept[Sum.SECONDS] = (
        kept[Sum.TRACED_SECONDS] + (sums[Sum.SECONDS] - sums[Sum.TRACED_SECONDS]) * parts.in_gaps
    )
    kept[Sum.CALLS] = parts.calls + kept[Sum.UNTRACED_CALLS]
    return kept


def _judged(rows: Floats) -> Floats:
    """Store which of some ``rows`` (Sum, rows) are unresolved, now that all of their errors are known."""
    errors, before = rows[[Sum.DOWN, Sum.UP]], rows[Sum.UNRESOLVED].copy()
    rows[Sum.UNRESOLVED] = left_unresolved(errors, before)
    rows[Sum.UNRESOLVED_POWER] = left_unresolved((errors - rows[Sum.TIME_ERROR_JOULES]).clip(0), before)
    return rows


def _by_name(device: Device, curve: Curve, sums: Floats) -> KernelTotals:
    """Add up the leaves' ``sums`` (Sum, nodes) as the rows of the kernel table."""
    size, names, kernels = device.regions.size, device.kernel_names, sums[:, device.kernels]
    # Nothing tells which of two kernels that ran at once drew the power.
    joules, seconds, held = kernels[[Sum.VALUE, Sum.SECONDS, Sum.HELD_SECONDS]]
    watts = np.where(held > seconds / 10, joules / np.maximum(held, 1e-30), curve.seen_watts[1])
    given_to_others = np.maximum(seconds - held, 0) * watts
    kernels[Sum.DOWN] += np.minimum(given_to_others, joules)
    kernels[Sum.UP] += given_to_others
    most = curve.possible_watts[1] * (kernels[Sum.SECONDS] + kernels[Sum.SECONDS_ERROR])
    kernels[Sum.UP] = np.minimum(
        kernels[Sum.UP], np.maximum(most - kernels[Sum.VALUE], kernels[Sum.VALUE] / 3)
    )

    launchers = device.region_of[device.kernels]
    totals = KernelTotals(
        kernels=_judged(np.array([sums_by(names, row, size) for row in kernels])),
        other=_judged(np.array([sums[:, device.leaves(kind)].sum(axis=1) for kind in Time]).T),
        region_seconds=sums_by(launchers, kernels[Sum.SECONDS], size),
        missed=set(np.flatnonzero(device.host.never_traced).tolist()),
        with_work=set(np.flatnonzero(device.host.has_work).tolist()),
        bases=set(curve.bases),
        most_watts=curve.possible_watts[1],
    )
    for name, region in zip(names.tolist(), launchers.tolist(), strict=True):
        totals.launchers.setdefault(name, set()).add(region)
    return totals


def _by_region(device: Device, curve: Curve, found: Ledger, window: Window | None) -> Ledger:
    """Fold the device's tree back into the job's regions."""
    size, host, coverage = device.regions.size, device.host, device.coverage

    def folded(inclusive: Floats) -> Floats:
        return np.array([inclusive[..., size : 2 * size], inclusive[..., :size]])

    joules = np.array([sums_by(device.region_of, row, size) for row in found.joules])
    errors = folded(found.errors[INCLUSIVE])
    # What was not traced may have been the work of any short region inside its anchor.
    unknown = sum(found.joules[VALUE, device.leaves(kind)] for kind in (Time.UNTRACED, Time.GAP))
    errors[:, UP] += np.maximum(unknown, 0)[host.anchor] * (host.anchor != np.arange(size)) * (host.calls > 0)
    # Nothing says how long the work of a region ran if none of it was traced.
    unseen = coverage.gaps.union(coverage.untraced)
    most = curve.during(unseen.within(window.spans) if window else unseen)[VALUE]
    errors[:, UP] = np.maximum(errors[:, UP], most * host.unbounded)
    marks = [folded(mark[INCLUSIVE]) for mark in (found.fitted, found.extrapolated, found.replayed)]
    joules[:, ROOT] = 0
    marks.append(left_unresolved(errors, folded(found.unresolved[INCLUSIVE])))
    return Ledger(joules, errors, *marks)
