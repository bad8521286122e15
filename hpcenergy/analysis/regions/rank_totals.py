"""Each rank's time and energy, and the part of them that it spent in MPI."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.arrays import running_sum
from hpcenergy.analysis.power.curve import HIGH, LOW, Curve
from hpcenergy.analysis.regions.attribute import DOWN, EXCLUSIVE, UP, Attribution
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.analysis.spans import Spans
from hpcenergy.model import roles
from hpcenergy.model.recording import Floats, Rank
from hpcenergy.model.results.figure import Basis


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


def totals_for(host: str, ranks: list[Rank], lives: list[Spans]) -> list[RankTotals]:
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
        totals.seconds += spans.seconds(life)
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


def add_waiting_energy(ranks: list[RankTotals], timelines: list[Timeline], together: Attribution) -> None:
    """Divide the energy that some ranks spent in each MPI call among them, by their time in it."""
    mpi = timelines[0].tree.mpi_regions
    if not len(mpi):
        return
    joules = together.joules[:, mpi]
    joules[LOW] -= together.lag_uncertainty[EXCLUSIVE, DOWN, mpi]
    joules[HIGH] += together.lag_uncertainty[EXCLUSIVE, UP, mpi]
    seconds = np.array([timeline.own_seconds[mpi] for timeline in timelines])
    fractions = seconds / np.maximum(seconds.sum(axis=0), 1e-12)
    for totals, share in zip(ranks, fractions @ joules.clip(min=0).T, strict=True):
        totals.mpi_joules += share


def equal_shares(lifetimes: Floats, curves: list[Curve]) -> Floats:
    """Divide curves equally among the ``lifetimes`` (n, 2) that hold each moment, as (n, 3) joules."""
    if not len(lifetimes):
        return np.zeros((0, 3))
    order = np.argsort(lifetimes.ravel(), kind="stable")
    knots = lifetimes.ravel()[order]
    alive = np.cumsum(1 - 2 * (order % 2))[:-1]
    joules = np.zeros((3, len(knots)))
    for curve in curves:
        joules += curve.at(knots)
    accrued = np.empty_like(joules)
    accrued[:, order] = running_sum((joules[:, 1:] - joules[:, :-1]) / np.maximum(alive, 1))
    return (accrued[:, 1::2] - accrued[:, ::2]).T


def add_shares(ranks: list[RankTotals], lifetimes: Floats, curves: list[Curve]) -> None:
    """Give ranks their equal shares of some curves. Each row of ``lifetimes`` has an entry in ``ranks``."""
    bases = {basis for curve in curves for basis in curve.bases}
    for totals, share in zip(ranks, equal_shares(lifetimes, curves), strict=True):
        totals.joules += share
        totals.bases |= bases
