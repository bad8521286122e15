"""The ways in which a column's power may vary within and between its stays.

A region is seldom one steady kernel. Were it fitted with one power and nothing else, whatever that
left unexplained would go to its neighbours in a cycle. So a column also gets terms. A term is some
watts more during some pieces of the column's stays, and is of one of two kinds:

    step      from a fixed fraction of every stay to its end. A few of them follow a ramp, or a
              sequence of kernels, that is the same in each call.
    overtime  the time by which a stay is longer than a usual one. The GPU is often idle for it, while
              a message is awaited or a kernel is compiled. One term puts this time at the start of
              the stay, and a second at its end.

Overtime is reckoned twice: beyond the column's shortest ordinary stay, and in a stall, beyond its
median stay. One stall then says nothing about the ordinary stays, even if those differ in length.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import ranges, sums_by
from hpcenergy.analysis.regions.short.schedule import Stays
from hpcenergy.model.recording import Floats, Ints

#: What happens inside a briefer stay, or in less overtime, does not show in the readings.
LEAST_STAY_SECONDS = 0.001
_LEAST_OVERTIME_SECONDS = 0.0001
#: Only so many columns, those with the most time, get steps; and so many get overtime.
_MOST_WITH_STEPS, _MOST_WITH_OVERTIME = 12, 64
#: Steps cut a stay into at most this many equal parts.
_MOST_PARTS = 8
#: The quantiles that give a column's shortest ordinary stay and its median. Each stay counts by its
#: length, but only up to a limit, so that one long stall cannot pass for the usual thing.
_QUANTILES, _MOST_WEIGHT_SECONDS = (0.03, 0.5), 0.02
#: Stays repeat a pattern only if they are alike: the median is less than this many times the shortest.
_ALIKE = 1.7
#: A stall is longer than this many times the median. It is rare: one stay, and this part of them more.
_STALL, _RARE = 3, 0.02


class Pieces(NamedTuple):
    """The stretches of time in which terms apply. Each array has the shape (pieces,)."""

    terms: Ints
    begins: Floats
    ends: Floats


@dataclass
class Terms:
    """The terms of all the columns, numbered first through the steps and then through the overtime."""

    #: Each column's number of steps: (columns,).
    steps: Ints
    #: The shortest ordinary stay and the median, beyond which time is overtime: (2, columns).
    usual_seconds: Floats
    #: A stay has overtime if it is longer than this, which is infinite for no terms: (2, columns).
    limit_seconds: Floats

    @classmethod
    def choose(cls, stays: Stays, seconds: Floats) -> Terms:
        """Choose terms to suit the stays, given each column's ``seconds`` (columns,), or 0 for no terms."""
        size = len(seconds)
        shortest, median = usual = _quantiles(stays, size)
        place = np.where(seconds > 0, np.argsort(np.argsort(-seconds, kind="stable")), np.inf)

        parts = np.clip(2 * median / LEAST_STAY_SECONDS, 1, _MOST_PARTS).astype(int)
        counts = np.bincount(stays.columns, minlength=size)
        repeats = (median < _ALIKE * shortest) & (counts > 2)
        steps = (parts - 1) * (repeats & (place < _MOST_WITH_STEPS))

        limits = np.maximum([shortest + _LEAST_OVERTIME_SECONDS, _STALL * median], LEAST_STAY_SECONDS)
        overruns, stalls = (
            sums_by(stays.columns, stays.lengths > limit[stays.columns], size) for limit in limits
        )
        # Where the two usual stays are the same, the terms for stalls would repeat the others.
        stalled = (
            (stalls > 0) & (stalls <= 1 + _RARE * counts) & (median > shortest + _LEAST_OVERTIME_SECONDS)
        )
        wanted = np.array([overruns > 0, stalled]) & (place < _MOST_WITH_OVERTIME)
        return cls(steps, usual, np.where(wanted, limits, np.inf))

    @property
    def columns(self) -> Ints:
        """The column that each term belongs to: (terms,)."""
        _, with_overtime = np.nonzero(np.isfinite(self.limit_seconds))
        return np.append(np.arange(len(self.steps)).repeat(self.steps), with_overtime.repeat(2))

    @property
    def step_sizes(self) -> Floats:
        """Each step's expected size (steps,), if power wanders at random by one watt over a whole stay."""
        return np.repeat((self.steps + 1.0) ** -0.5, self.steps)

    def pieces(self, stays: Stays) -> Pieces:
        """Find where in these stays each term applies."""
        counts = self.steps[stays.columns]
        cut = stays.subset(np.arange(len(counts)).repeat(counts))
        step = ranges(np.zeros_like(counts), counts)
        step_terms = (np.cumsum(self.steps) - self.steps)[cut.columns] + step
        step_begins = cut.begins + cut.lengths * (step + 1) / (self.steps[cut.columns] + 1)

        which, at_start, overtime = self._overtime(stays)
        long = stays.subset(which)
        return Pieces(
            np.concatenate([step_terms, at_start, at_start + 1]),
            np.concatenate([step_begins, long.begins, long.ends - overtime]),
            np.concatenate([cut.ends, long.begins + overtime, long.ends]),
        )

    def overtime_watts(self, stays: Stays, term_watts: Floats) -> Floats:
        """Return what overtime adds to each stay's mean power (stays,), given ``term_watts`` (terms,)."""
        which, at_start, overtime = self._overtime(stays)
        joules = (term_watts[at_start] + term_watts[at_start + 1]) * overtime
        return sums_by(which, joules / stays.lengths[which], len(stays.lengths))

    def _overtime(self, stays: Stays) -> tuple[Ints, Ints, Floats]:
        """List each case of overtime: its stay, the first of its two terms, and its seconds."""
        found = [np.flatnonzero(stays.lengths > limits[stays.columns]) for limits in self.limit_seconds]
        cells = np.append(stays.columns[found[0]], stays.columns[found[1]] + len(self.steps))
        firsts = self.steps.sum() + 2 * (np.cumsum(np.isfinite(self.limit_seconds)) - 1)
        which = np.concatenate(found)
        return which, firsts[cells], stays.lengths[which] - self.usual_seconds.take(cells)


def _quantiles(stays: Stays, size: int) -> Floats:
    """Return each column's shortest ordinary stay and its median stay (2, size), or 0 if it has none."""
    # One sort orders the stays by column and then by length.
    stride = stays.lengths.max(initial=0) + 1
    keys = np.sort(stays.columns * stride + stays.lengths)
    ordered = keys - np.repeat(np.arange(size) * stride, np.bincount(stays.columns, minlength=size))
    totals = sums_by(stays.columns, np.minimum(stays.lengths, _MOST_WEIGHT_SECONDS), size)
    wanted = totals.cumsum() - np.outer(1 - np.array(_QUANTILES), totals)
    found = np.searchsorted(np.minimum(ordered, _MOST_WEIGHT_SECONDS).cumsum(), wanted)
    return np.where(totals > 0, np.append(ordered, 0)[found], 0)
