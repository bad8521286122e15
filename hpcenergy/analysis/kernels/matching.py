"""Matching the time between tracing windows to the traced work that it is like.

The windows are cut into samples of steady work, and each gap into bins. A bin matches a sample whose power
it has. The samples on either side of the gap come first, and then the nearest of all others.

The driver numbers its launches even while we are detached, so a gap between two windows has a count. It
checks the match, and scales the samples. Kernels of graphs have no numbers, and the last gap has no end to
count to. There the energy above resting power sets the scale:

    weight = (gap's joules - resting watts * gap's seconds) / (the same of the sample)

What matches no sample is a rest if it has the GPU's resting power, and otherwise work that was not seen.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.kernels.device import Device
from hpcenergy.analysis.kernels.idle import CLEARLY_BUSY, SETTLING_PERIODS, watts_during
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats, Ints, Mask

#: The shortest bin, which evens out the steps of most loops.
_BIN_SECONDS = 0.25
#: A rest of this length ends a sample.
_PAUSE_SECONDS = 0.5
#: A long window is cut into samples of up to twice this many calls.
_SAMPLE_CALLS = 4000
#: A sample has at least this many calls, or lasts this long, or fills half of its window.
_LEAST_CALLS, _LEAST_SECONDS = 20, 0.1
#: Two powers agree within this part of the power above rest, plus this part of the whole power.
_ABOVE_REST_TOLERANCE, _POWER_TOLERANCE = 0.2, 0.04
#: Two counts of launches agree within this factor.
_COUNT_TOLERANCE = 1.33
#: Tracing may delay each launch by this much, and so slow a launch-bound program by up to this factor.
_DELAY_SECONDS, _MOST_SLOWDOWN = 1e-5, 2.0
#: Work that was not seen may hold any number of a gap's launches, unless it is under this part of its time.
_NEGLIGIBLE = 0.05
#: While a process ends, the GPU draws up to this much more than at rest.
_ENDING = 1.4
#: No more samples than this are tried for a gap, beside its neighbours.
_MOST_TRIED = 12
#: The least error of extrapolated time: with the driver's count, and without.
_NUMBERED, _GUESSED = 0.05, 0.15
#: The labels of bins that match no sample. Any other label is a sample's position, or ``_BOTH`` neighbours.
_UNSEEN, _RESTING, _BOTH = -1, -2, -3


class Sample(NamedTuple):
    """A stretch of traced work."""

    calls: slice
    begin: float
    end: float
    watts: float
    #: The least and the most that it drew over the length of a bin.
    band: tuple[float, float]
    busy_seconds: float
    #: How many times faster it may run when it is not traced.
    speedup: float
    #: Each source's launches, or NaN if they have no numbers.
    launches: Floats

    @property
    def seconds(self) -> float:
        return max(self.end - self.begin, 1e-9)


class Match(NamedTuple):
    """Some time in a gap, and the samples that stand for it."""

    samples: list[Sample]
    spans: Intervals
    #: For each source, how many calls of that time each of its calls in the samples stands for.
    weights: Floats
    #: The least error of their time, as a part of it.
    error: float
    #: The samples that its power allows. If there are two, the work may have changed at any moment.
    rivals: list[Sample]


class Gaps(NamedTuple):
    """What is known of the time between a GPU's windows."""

    matches: list[Match]
    #: The time at resting power, and that of work which is like no sample.
    resting: Intervals = NEVER
    unseen: Intervals = NEVER
    bin_seconds: float = _BIN_SECONDS


def match_gaps(device: Device, curve: Curve, resting_watts: float, unreported: Intervals) -> Gaps:
    """Match all of a GPU's gaps. Traced time with ``unreported`` work is no sample."""
    gaps = device.coverage.gaps
    if not gaps:
        return Gaps([])
    matcher = _Matcher(device, curve, resting_watts, unreported)
    # Gaps with no call between them are one gap.
    places, which = np.unique(device.calls.begins.searchsorted(gaps.begins, "right"), return_inverse=True)
    bounds = [0, *places.tolist(), len(device.calls.begins)]
    matches, rest = [], []
    for number in range(len(places)):
        counts = _launches_between(device, *bounds[number : number + 3])
        found, bins = matcher.match(gaps.subset(which == number), counts)
        matches += found
        rest.append(bins)
    bins = Intervals.joined(rest)
    resting, unseen = (bins.subset(bins.labels == label).union() for label in (_RESTING, _UNSEEN))
    return Gaps(matches, resting, unseen, matcher.bin_seconds)


def _launch_numbers(device: Device, calls: slice, source: int) -> Ints:
    """Return the driver's numbers of one source's kernels among some calls."""
    is_copy = device.regions.is_gpu_copy[device.calls.names[calls]]
    return np.asarray(device.calls.launches[calls][(device.calls.sources[calls] == source) & ~is_copy])


def _unwrapped(numbers: Ints, start: int) -> Ints:
    """Count from ``start``, as the numbers have only 32 bits."""
    return (numbers - start + 2**31) % 2**32 - 2**31


def _launches_between(device: Device, first: int, place: int, after: int) -> Floats:
    """Count each source's launches between the calls [first, place) and [place, after), or give NaN."""
    counts, begins = np.full(len(device.coverage.active), np.nan), device.calls.begins
    if not first < place < after or device.coverage.untraced.within((begins[place - 1], begins[place])):
        return counts
    sides = slice(max(first, place - _SAMPLE_CALLS), place), slice(place, min(after, place + _SAMPLE_CALLS))
    for source in range(len(counts)):
        before, later = (_launch_numbers(device, side, source) for side in sides)
        if len(before) and len(later) and before.all() and later.all():
            between = _unwrapped(later, before[0]).min() - _unwrapped(before, before[0]).max() - 1
            # The numbers start anew in a new context.
            counts[source] = max(between, 0) if between >= -len(before) else np.nan
    return counts


def _steady_calls(device: Device) -> list[slice]:
    """Cut the calls at each gap and pause, where a process starts or ends, and where they are too many."""
    calls, coverage = device.calls, device.coverage
    pauses = calls.begins[1:] - np.maximum.accumulate(calls.ends)[:-1] >= _PAUSE_SECONDS
    edges = np.append(coverage.traced.begins, coverage.active.edges)
    cuts = np.concatenate(
        [np.flatnonzero(pauses) + 1, calls.begins.searchsorted(edges), [0, len(calls.ends)]]
    )
    # Work often starts with calls that do not come again, so its later half is a sample of its own.
    is_in_one_window = np.diff(coverage.traced.begins.searchsorted(calls.begins, "right")) == 0
    is_start = np.append(device.has_start_up, pauses & is_in_one_window)
    found = []
    for first, after in itertools.pairwise(np.unique(cuts).tolist()):
        least = 2 if is_start[first] and after - first > 2 * _LEAST_CALLS else 1
        count = max((after - first) // _SAMPLE_CALLS, least)
        bounds = np.linspace(first, after, count + 1).astype(int)
        found += [slice(*pair) for pair in itertools.pairwise(bounds.tolist())]
    return found


def _runs(values: Ints | Mask) -> Ints:
    """Number the runs of equal values."""
    return np.append(0, np.cumsum(values[1:] != values[:-1]))


def middles(spans: Intervals, part: float) -> Intervals:
    """Keep this part of each span, around its middle."""
    margins = spans.lengths * (1 - part) / 2
    return Intervals(spans.begins + margins, spans.ends - margins, spans.labels)


class _Matcher:
    """A GPU's samples, to which it matches one gap at a time."""

    def __init__(self, device: Device, curve: Curve, resting_watts: float, unreported: Intervals) -> None:
        self._device, self._curve, self._resting_watts = device, curve, resting_watts
        self.bin_seconds = max(_BIN_SECONDS, SETTLING_PERIODS * curve.period)
        self._samples = [
            one for one in map(self._sample, _steady_calls(device)) if self._is_usable(one, unreported)
        ]
        #: For each source, the last gap's count of launches over what its samples gave, if it was steady.
        self._pace = np.ones(len(device.coverage.active))
        self._end = device.coverage.lives.ends.max(initial=0) - self.bin_seconds
        self._begins = np.array([one.begin for one in self._samples])
        #: The least and the most power of a bin that matches each sample: (samples, 2).
        self._limits = np.array([self._allowed(one, *one.band) for one in self._samples]).reshape(-1, 2)

    def _sample(self, calls: slice) -> Sample:
        device, length = self._device, self.bin_seconds
        begin, end = float(device.calls.begins[calls.start]), float(device.calls.ends[calls].max())
        seconds, busy = max(end - begin, 1e-9), max(float(device.call_shares[calls].sum()), 1e-9)
        watts = self._watts(Intervals.of([(begin, end)]))
        # The sensor cannot follow a short window, so the bin that starts with it counts too.
        starts = np.arange(begin, max(end - length, begin) + 1e-9, length / 4)
        levels = np.append(watts_during(self._curve, Intervals(starts, starts + length)), watts)
        delays = (calls.stop - calls.start) * _DELAY_SECONDS if self._is_busy(watts) else seconds
        speedup = float(np.clip(seconds / max(busy, seconds - delays), 1, _MOST_SLOWDOWN))
        launches = np.zeros(len(device.coverage.active))
        for source in range(len(launches)):
            if len(numbers := _launch_numbers(device, calls, source)):
                launches[source] = np.ptp(_unwrapped(numbers, numbers[0])) + 1 if numbers.all() else np.nan
        return Sample(calls, begin, end, watts, (levels.min(), levels.max()), busy, speedup, launches)

    def _is_usable(self, sample: Sample, unreported: Intervals) -> bool:
        """Tell a sample from a few stray calls, and from a stretch that holds more work than its calls."""
        traced = self._device.coverage.traced
        window_seconds = traced.lengths[traced.begins.searchsorted(sample.begin, "right") - 1]
        is_enough = sample.calls.stop - sample.calls.start >= _LEAST_CALLS
        is_enough |= sample.seconds >= min(_LEAST_SECONDS, window_seconds / 2)
        return bool(
            is_enough
            and unreported.within((sample.begin, sample.end)).seconds <= _NEGLIGIBLE * sample.seconds
        )

    def _watts(self, spans: Intervals) -> float:
        return float(self._curve.during(spans)[VALUE] / max(spans.seconds, 1e-9))

    def _is_busy(self, watts: float) -> bool:
        return watts > CLEARLY_BUSY * self._resting_watts

    def _allowed(self, sample: Sample, least: float, most: float) -> tuple[float, float]:
        """Widen a range of a sample's power to that which agrees with it."""
        down, up = (max(watts - self._resting_watts, 0) for watts in (least, most))
        return (
            least * (1 - _POWER_TOLERANCE) - down * _ABOVE_REST_TOLERANCE,
            most * (1 + _POWER_TOLERANCE) + up * (sample.speedup * (1 + _ABOVE_REST_TOLERANCE) - 1),
        )

    def _agrees(self, number: int, bins: Intervals, watts: Floats, is_free: Mask) -> Mask:
        """Mark the free bins that have a sample's power: each by itself, and each run of them on average."""
        sample, (least, most) = self._samples[number], self._limits[number]
        is_inside = is_free & (least <= watts) & (watts <= most)
        runs = _runs(is_inside)
        joules, seconds = (
            sums_by(runs, each, len(runs))[runs] for each in (watts * bins.lengths, bins.lengths)
        )
        # Over no more time than the sample's own, the mean may be anywhere in its band.
        if sample.seconds > 2 * self.bin_seconds:
            least, most = self._allowed(sample, sample.watts, sample.watts)
        return np.asarray(is_inside & (least * seconds <= joules) & (joules <= most * seconds))

    def _others(self, watts: Floats, moment: float) -> list[int]:
        """List the samples that may match any of these powers, the nearest to a moment first."""
        ordered = np.sort(watts)
        counts = ordered.searchsorted(self._limits[:, 1], "right") - ordered.searchsorted(self._limits[:, 0])
        numbers = np.flatnonzero(counts)
        return list(map(int, numbers[np.argsort(np.abs(self._begins[numbers] - moment))][:_MOST_TRIED]))

    def _bins(self, gap: Intervals) -> Intervals:
        edges = [
            np.linspace(begin, end, max(int((end - begin) / self.bin_seconds), 1) + 1) for begin, end in gap
        ]
        return Intervals.joined(Intervals(own[:-1], own[1:], _UNSEEN) for own in edges)

    def _is_resting(self, watts: Floats, gap: Intervals, sides: list[int]) -> Mask:
        """Mark the powers of a GPU at rest. They must differ from those of the work that reaches the gap."""
        most = CLEARLY_BUSY * self._resting_watts
        for sample in (self._samples[number] for number in sides):
            if max(gap.begins[0] - sample.end, sample.begin - gap.ends[-1]) < _PAUSE_SECONDS:
                halfway = (self._resting_watts + sample.watts) / 2
                most = min(most, halfway) if halfway > self._resting_watts * (1 + _POWER_TOLERANCE) else 0
        return watts < most

    def _by_power(self, gap: Intervals, sides: list[int]) -> Intervals:
        """Cut a gap into bins, and label each with what it matches."""
        bins = self._bins(gap)
        watts, labels = watts_during(self._curve, bins), bins.labels
        is_resting = self._is_resting(watts, gap, sides)
        runs = _runs(is_resting)
        labels[is_resting & (sums_by(runs, bins.lengths, len(runs))[runs] >= _PAUSE_SECONDS)] = _RESTING
        is_free = labels == _UNSEEN
        for number in sides:
            # The sensor cannot judge a moment.
            agrees = self._agrees(number, bins, watts, is_free) | (bins.lengths < self.bin_seconds / 2)
            labels[agrees] = np.where(labels[agrees] >= 0, _BOTH, number)
        labels[is_resting & (labels == _UNSEEN)] = _RESTING
        if labels[-1] == _UNSEEN and bins.ends[-1] > self._end and watts[-1] < _ENDING * self._resting_watts:
            labels[-1] = _RESTING
        for number in self._others(watts[labels == _UNSEEN], gap.edges.mean()):
            labels[self._agrees(number, bins, watts, labels == _UNSEEN)] = number
        return self._with_sharp_changes(bins, watts, sides)

    def _with_sharp_changes(self, bins: Intervals, watts: Floats, sides: list[int]) -> Intervals:
        """Divide a bin in which the power changes between those around it, so that its energy is kept."""
        outer = [(_RESTING, self._resting_watts)] * 2
        for number in sides:
            outer[int(self._samples[number].begin > bins.begins[0])] = number, self._samples[number].watts
        labels = np.concatenate([[outer[0][0]], bins.labels, [outer[1][0]]])
        levels = np.concatenate([[outer[0][1]], watts, [outer[1][1]]])
        firsts, seconds, parts = bins.labels.copy(), bins.labels.copy(), np.ones(len(bins))
        is_change = (labels[:-2] != labels[2:]) & ~np.isin(bins.labels, [_RESTING, _BOTH, *sides])
        for n in np.flatnonzero(is_change):
            before, own, after = levels[n : n + 3]
            step = abs(before - after)
            is_between = (own - before) * (after - own) > _NEGLIGIBLE * step**2
            if is_between and step > _ABOVE_REST_TOLERANCE * own:
                firsts[n], seconds[n], parts[n] = labels[n], labels[n + 2], abs(own - after) / step
        cuts = np.minimum(bins.begins + parts * bins.lengths, bins.ends)
        both = Intervals.joined([Intervals(bins.begins, cuts, firsts), Intervals(cuts, bins.ends, seconds)])
        return both.subset(both.lengths > 1e-9)

    def _weighed(self, bins: Intervals, sides: list[int]) -> list[Match]:
        """Make a match of the bins of each label, and scale its samples by energy, or else by time."""
        matches = []
        for label in set(bins.labels.tolist()) - {_UNSEEN, _RESTING}:
            samples = [self._samples[number] for number in (sides if label == _BOTH else [label])]
            spans = bins.subset(bins.labels == label).union()
            seconds, busy = sum(one.seconds for one in samples), sum(one.busy_seconds for one in samples)
            watts, weight = sum(one.watts * one.seconds for one in samples) / seconds, spans.seconds / seconds
            if self._is_busy(watts):
                above = (self._watts(spans) - self._resting_watts) / (watts - self._resting_watts)
                weight *= float(np.clip(above, 0, seconds / busy))
            present = [
                spans.within(active).seconds / spans.seconds for active in self._device.coverage.active
            ]
            # Tracing slows a program that leaves the GPU waiting, so the gap may have been much busier.
            error = float(np.clip(seconds / busy - 1, _GUESSED, 1))
            matches.append(Match(samples, spans, weight * np.array(present), error, samples))
        return matches

    def _expected(self, matches: list[Match], counts: Floats) -> tuple[Floats, float, float]:
        """Return each source's ``counts`` over what the matches predict, or NaN, and all of them together
        over the least and the most that agree with the matches. Those are 1 if the counts say too little.
        """
        predicted, least, most = np.zeros((3, len(counts)))
        calls = np.zeros(len(counts))
        for match in matches:
            launches = sum(one.launches for one in match.samples)
            by_time = match.spans.seconds / sum(one.seconds for one in match.samples)
            predicted += launches * match.weights
            least += launches * np.minimum(match.weights, by_time)
            most += launches * np.maximum(match.weights, by_time * max(one.speedup for one in match.samples))
            for one in match.samples:
                calls += sums_by(self._device.calls.sources[one.calls], None, len(counts)) * match.weights
        is_counted = np.isfinite(counts) & (predicted > 0)
        scales = np.where(is_counted, counts / np.where(is_counted, predicted, 1), np.nan)
        if calls[is_counted].sum() <= calls.sum() / 2:
            return scales, 1, 1
        count = counts[is_counted].sum()
        return scales, count / least[is_counted].sum(), count / most[is_counted].sum()

    def _alternatives(self, bins: Intervals, sides: list[int]) -> Iterator[Intervals]:
        """Give other labels that a gap's power allows, for when its count of launches refutes the first."""
        watts, labels = watts_during(self._curve, bins), bins.labels
        if sides:
            # A short window may have seen only the bursts of a program that also waits.
            is_dim = (labels == _UNSEEN) & (watts <= self._limits[sides, 1].min())
            if is_dim.any():
                yield bins.labelled(np.where(is_dim, _BOTH, labels))
        is_matched = (labels != _UNSEEN) & (labels != _RESTING)
        for number in self._others(watts[is_matched], bins.edges.mean()):
            agrees = self._agrees(number, bins, watts, is_matched)
            if bins.lengths[agrees].sum() >= (1 - _NEGLIGIBLE) * bins.lengths[is_matched].sum():
                yield bins.labelled(np.where(is_matched, number, labels))

    def match(self, gap: Intervals, counts: Floats) -> tuple[list[Match], Intervals]:
        """Match a gap with each source's ``counts`` of launches. Also return its labelled bins."""
        following = int(self._begins.searchsorted(gap.begins[0]))
        sides = [number for number in (following - 1, following) if 0 <= number < len(self._samples)]
        bins = self._by_power(gap, sides)
        matches = first = self._weighed(bins, sides)
        scales, of_least, of_most = self._expected(matches, counts)
        if gap.seconds >= self.bin_seconds and not (matches and _agree(of_least, of_most)):
            for other in self._alternatives(bins, sides):
                expected = self._expected(found := self._weighed(other, sides), counts)
                if np.isfinite(expected[0]).any() and _agree(*expected[1:]):
                    rivals = max((one.samples for one in first), key=len, default=[])
                    bins, (scales, of_least, of_most) = other, expected
                    matches = [one._replace(rivals=rivals) if rivals[1:] else one for one in found]
                    break
        has_unseen = bins.lengths[bins.labels == _UNSEEN].sum() > _NEGLIGIBLE * gap.seconds
        is_numbered = np.isfinite(scales) & ~(has_unseen & (scales > 1))
        # Work that goes on as in the gap before is as much faster than its samples as it was there.
        is_steady = len(matches) == 1 and not has_unseen
        goes_on = is_steady and matches[0].samples[0] is self._samples[sides[0]]
        pace = self._pace if goes_on and not np.isfinite(counts).any() else 1.0
        is_steady &= gap.seconds >= self.bin_seconds and _agree(of_least, of_most) and _BOTH in bins.labels
        self._pace = np.where(is_numbered & is_steady, scales, 1.0)
        # With too few launches only a part of the time was that work, and nothing says which part.
        part = 1.0 if gap.seconds < self.bin_seconds or of_least * _COUNT_TOLERANCE >= 1 else of_least
        if gap.seconds >= self.bin_seconds and of_most > _COUNT_TOLERANCE and not has_unseen:
            part = 0
        if part < 1:
            others = [middles(one.spans, 1 - part).labelled(_UNSEEN) for one in matches]
            bins = Intervals.joined([bins.without(*others), *others])
        return [
            one._replace(
                weights=one.weights * np.where(is_numbered, scales, part * pace),
                error=_NUMBERED if is_numbered.all() else one.error,
            )
            for one in (matches if part else [])
        ], bins


def _agree(of_least: float, of_most: float) -> bool:
    """Tell whether a count is near enough, given its ratios to the least and to the most that is expected."""
    return of_least * _COUNT_TOLERANCE >= 1 and of_most <= _COUNT_TOLERANCE
