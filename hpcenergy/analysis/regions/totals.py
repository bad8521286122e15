"""Calls, time and energy, summed for each region and for each rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import padded_sum, sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.ledger import DOWN, EXCLUSIVE, UP, Ledger
from hpcenergy.analysis.power.curve import HIGH, LOW
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.model import roles
from hpcenergy.model.recording import Floats, Mask, Rank
from hpcenergy.model.results.figure import Basis


class TimeTable(NamedTuple):
    """Columns with an entry for each region. All but the last four are sums over ranks."""

    #: How many ranks entered it.
    ranks: Floats
    calls: Floats
    seconds: Floats
    own_seconds: Floats
    #: Counts of calls.
    unfenced: Floats
    unclosed: Floats
    binned_calls: Floats
    #: Seconds after the job's start-up.
    steady_seconds: Floats
    #: The least and the most seconds of any rank that entered it, and the most after the start-up.
    least: Floats
    most: Floats
    steady_most: Floats


class RankTimes(NamedTuple):
    """The columns of one rank that depend on its GPUs."""

    seconds: Floats
    own_seconds: Floats
    unfenced: Floats


class RegionTimes:
    """A ``TimeTable`` in the making, which grows with the region tree."""

    def __init__(self) -> None:
        self._sums = np.zeros((7, 1))
        self._steady_seconds = np.zeros(1)
        #: Rows of the least, the most and the steady most. The least is negated, so that all are maxima.
        self._extremes = np.zeros((3, 0))
        self._hulls: dict[roles.Launch, Intervals] = {}

    def add_rank(self, timeline: Timeline, entered: Mask, found: RankTimes) -> None:
        """Add a rank's calls and times, and the regions that it newly entered."""
        rows = np.array([entered, timeline.calls, *found, timeline.unclosed, timeline.binned_calls])
        self._sums = padded_sum(self._sums, rows)

    def add_spread(self, seconds: Floats, steady_seconds: Floats) -> None:
        """Note how a node's ranks differ. Both are (ranks, regions), with 0 for a region never entered."""
        least = np.where(seconds > 0, seconds, np.inf).min(axis=0)
        self._widen(np.array([-least, seconds.max(axis=0), steady_seconds.max(axis=0)]))
        self._steady_seconds = padded_sum(self._steady_seconds, steady_seconds.sum(axis=0))

    def add_hulls(self, launch: roles.Launch, hulls: Intervals) -> None:
        """Note from when to when a launch was in each region, which is its label."""
        self._hulls[launch] = Intervals.joined([self._hulls.get(launch, NEVER), hulls]).hulls()

    def _elapsed_part(self, size: int) -> Floats:
        """Return the time that passed over the sum of the launches' times: below 1 if they ran at once."""
        hulls = Intervals.joined(self._hulls.values())
        passed, summed = (
            sums_by(one.labels, one.lengths.astype(float), size) for one in (hulls.union_by_label(), hulls)
        )
        return np.where(summed > 0, passed / np.maximum(summed, 1), 1)

    def merge(self, other: RegionTimes) -> None:
        for launch, hulls in other._hulls.items():
            self.add_hulls(launch, hulls)
        self._sums = padded_sum(self._sums, other._sums)
        self._steady_seconds = padded_sum(self._steady_seconds, other._steady_seconds)
        self._widen(other._extremes)

    def table(self, size: int) -> TimeTable:
        """Return the table for a tree of this many regions."""
        least, most, steady_most = _padded(self._extremes, size)
        sums = padded_sum(np.zeros((7, size)), self._sums)
        steady_seconds = padded_sum(np.zeros(size), self._steady_seconds)
        part = self._elapsed_part(size)
        sums[2:4] *= part
        return TimeTable._make([*sums, steady_seconds, -least, most * part, steady_most])

    def _widen(self, extremes: Floats) -> None:
        size = max(self._extremes.shape[1], extremes.shape[1])
        self._extremes = np.maximum(_padded(self._extremes, size), _padded(extremes, size))


def _padded(extremes: Floats, size: int) -> Floats:
    """Add columns for regions that no rank has entered yet."""
    more = size - extremes.shape[1]
    return np.append(extremes, np.tile([[-np.inf], [0], [0]], more), axis=1) if more else extremes


@dataclass
class RankTotals:
    """One rank on one node. Joules are arrays of value, low and high."""

    number: int
    host: str
    program: str
    seconds: float = 0.0
    joules: Floats = field(default_factory=lambda: np.zeros(3))
    bases: set[Basis] = field(default_factory=set)
    #: None unless the interposer was at work in this rank.
    mpi_seconds: float | None = None
    mpi_joules: Floats = field(default_factory=lambda: np.zeros(3))
    #: The part of its waiting that came after the job's start-up.
    steady_mpi_seconds: float = 0.0
    #: From its stacks: its seconds in MPI, all that were sampled, their samples, and its joules in MPI.
    sampled_mpi: Floats = field(default_factory=lambda: np.zeros(6))
    #: The same for the time that findings judge.
    loop_mpi: Floats = field(default_factory=lambda: np.zeros(6))


def totals_for(host: str, ranks: list[Rank], lives: list[Intervals]) -> list[RankTotals]:
    """Start the totals of each of a node's ranks. The same rank of several job steps gets the same object.

    In a script that takes the same program too, and the script itself has no number.
    """
    found: dict[object, RankTotals] = {}
    by_position = []
    for position, (rank, life) in enumerate(zip(ranks, lives, strict=True)):
        number, program = -1 if roles.is_parent(rank) else rank.number, rank.facts.get("program", "")
        is_apart = "step" in rank.facts or roles.role(rank)
        key = (number, program if is_apart else None) if number >= 0 else position
        totals = found.setdefault(key, RankTotals(number, host, program))
        totals.seconds += life.seconds
        if "mpi_size" in rank.notes:
            totals.mpi_seconds = 0.0
        by_position.append(totals)
    return by_position


def add_waits(totals: RankTotals, timeline: Timeline, steady_seconds: Floats) -> None:
    """Add a rank's time in MPI. ``steady_seconds`` is each region's own time after the start-up."""
    mpi = timeline.tree.mpi_regions
    if timeline.calls[mpi].any():
        # Several threads may wait at once.
        seconds = min(timeline.own_seconds[mpi].sum(), timeline.end - timeline.begin)
        totals.mpi_seconds = (totals.mpi_seconds or 0.0) + float(seconds)
        totals.steady_mpi_seconds += float(min(steady_seconds[mpi].sum(), seconds))


def add_waiting_energy(ranks: list[RankTotals], timelines: list[Timeline], together: Ledger) -> None:
    """Divide the energy that some ranks spent in each MPI call among them, by their time in it."""
    mpi = timelines[0].tree.mpi_regions
    if not len(mpi):
        return
    joules = together.joules[:, mpi]
    joules[LOW] -= together.errors[EXCLUSIVE, DOWN, mpi]
    joules[HIGH] += together.errors[EXCLUSIVE, UP, mpi]
    seconds = np.array([timeline.own_seconds[mpi] for timeline in timelines])
    fractions = seconds / np.maximum(seconds.sum(axis=0), 1e-12)
    for totals, share in zip(ranks, fractions @ joules.clip(min=0).T, strict=True):
        totals.mpi_joules += share
