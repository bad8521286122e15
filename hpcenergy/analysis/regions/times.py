"""Each region's calls and time, over many ranks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.model.recording import Floats, Mask


class TimeTable(NamedTuple):
    """Columns with an entry for each region. All but the last four are sums over ranks."""

    #: How many ranks entered it.
    ranks: Floats
    calls: Floats
    seconds: Floats
    own_seconds: Floats
    #: Counts of calls.
    fenced: Floats
    unfenced: Floats
    unclosed: Floats
    binned_calls: Floats
    #: Seconds after the job's start-up.
    steady_seconds: Floats
    #: The least and the most seconds of any rank that entered it, and the most after the start-up.
    least: Floats
    most: Floats
    steady_most: Floats


class RegionTimes:
    """A ``TimeTable`` in the making, which grows with the region tree."""

    def __init__(self) -> None:
        self._sums = np.zeros((8, 1))
        self._steady_seconds = np.zeros(1)
        #: Rows of the least, the most and the steady most. The least is negated, so that all are maxima.
        self._extremes = np.zeros((3, 0))

    def add_rank(self, timeline: Timeline, entered: Mask, seconds: Floats, own_seconds: Floats) -> None:
        """Add a rank's calls, the regions that it newly entered, and its inclusive and own time in each."""
        counts = timeline.fenced, timeline.unfenced, timeline.unclosed, timeline.binned_calls
        rows = np.array([entered, timeline.calls, seconds, own_seconds, *counts])
        self._sums = padded_sum(self._sums, rows)

    def add_spread(self, seconds: Floats, steady_seconds: Floats) -> None:
        """Note how a node's ranks differ. Both are (ranks, regions), with 0 for a region never entered."""
        least = np.where(seconds > 0, seconds, np.inf).min(axis=0)
        self._widen(np.array([-least, seconds.max(axis=0), steady_seconds.max(axis=0)]))
        self._steady_seconds = padded_sum(self._steady_seconds, steady_seconds.sum(axis=0))

    def merge(self, other: RegionTimes) -> None:
        self._sums = padded_sum(self._sums, other._sums)
        self._steady_seconds = padded_sum(self._steady_seconds, other._steady_seconds)
        self._widen(other._extremes)

    def table(self, size: int) -> TimeTable:
        """Return the table for a tree of this many regions."""
        least, most, steady_most = _padded(self._extremes, size)
        sums = padded_sum(np.zeros((8, size)), self._sums)
        steady_seconds = padded_sum(np.zeros(size), self._steady_seconds)
        return TimeTable._make([*sums, steady_seconds, -least, most, steady_most])

    def _widen(self, extremes: Floats) -> None:
        size = max(self._extremes.shape[1], extremes.shape[1])
        self._extremes = np.maximum(_padded(self._extremes, size), _padded(extremes, size))


def _padded(extremes: Floats, size: int) -> Floats:
    """Add columns for regions that no rank has entered yet."""
    more = size - extremes.shape[1]
    return np.append(extremes, np.tile([[-np.inf], [0], [0]], more), axis=1) if more else extremes
