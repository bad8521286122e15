"""Each rank's time and energy, and the part of them that it spent in MPI."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcenergy.analysis.arrays import running_sum
from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.power.curve import HIGH, LOW, Curve
from hpcenergy.analysis.regions.attribute import DOWN, EXCLUSIVE, UP, Attribution
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.model.recording import Floats, Ints, Rank

#: The kind of region that a blocking MPI call is.
MPI = "mpi"


@dataclass
class RankTotals:
    """Joules are value, low and high."""

    number: int
    host: str
    program: str
    seconds: float = 0.0
    joules: Floats = field(default_factory=lambda: np.zeros(3))
    bases: set[str] = field(default_factory=set)
    #: None unless the interposer was at work in this rank.
    mpi_seconds: float | None = None
    mpi_joules: Floats = field(default_factory=lambda: np.zeros(3))
    #: The part of its waiting that came after the job's start-up.
    steady_mpi_seconds: float = 0.0

    def as_json(self) -> dict[str, Any]:
        has_mpi = self.bases and self.mpi_seconds is not None
        return {
            "rank": self.number,
            "node": self.host,
            "program": self.program,
            "seconds": self.seconds,
            "joules": figure(self.joules.tolist(), self.bases) if self.bases else None,
            "mpi_seconds": self.mpi_seconds,
            "mpi_joules": figure(self.mpi_joules.tolist(), self.bases) if has_mpi else None,
        }


class RankAccounts:
    def __init__(self) -> None:
        self.all: list[RankTotals] = []
        #: The numbers of the regions that are MPI calls.
        self.mpi_regions: Ints = np.zeros(0, np.intp)

    def open(self, host: str, ranks: list[Rank]) -> list[RankTotals]:
        """One for each of a node's ranks. A rank of each of several job steps is still one rank."""
        found: dict[int, RankTotals] = {}
        accounts = []
        for position, rank in enumerate(ranks):
            key = rank.number if rank.number >= 0 else -1 - position
            account = found.setdefault(key, RankTotals(rank.number, host, rank.facts.get("program", "")))
            account.seconds += (rank.end_ns - rank.begin_ns) / 1e9
            if "mpi_size" in rank.notes:
                account.mpi_seconds = 0.0
            accounts.append(account)
        self.all += found.values()
        return accounts

    def add_waits(self, account: RankTotals, timeline: Timeline, steady_seconds: Floats) -> None:
        if timeline.calls[self.mpi_regions].any():
            # Several threads may wait at once.
            seconds = min(timeline.own_seconds[self.mpi_regions].sum(), timeline.end - timeline.begin)
            account.mpi_seconds = (account.mpi_seconds or 0.0) + float(seconds)
            account.steady_mpi_seconds += float(min(steady_seconds[self.mpi_regions].sum(), seconds))

    def add_waiting_energy(
        self, accounts: list[RankTotals], timelines: list[Timeline], result: Attribution
    ) -> None:
        """``result`` is for these ranks together. Each has a call's energy by its time in that call."""
        if not len(self.mpi_regions):
            return
        joules = result.joules[:, self.mpi_regions]
        joules[LOW] -= result.lag_uncertainty[EXCLUSIVE, DOWN, self.mpi_regions]
        joules[HIGH] += result.lag_uncertainty[EXCLUSIVE, UP, self.mpi_regions]
        seconds = np.array([timeline.own_seconds[self.mpi_regions] for timeline in timelines])
        parts = seconds / np.maximum(seconds.sum(axis=0), 1e-12)
        for account, part in zip(accounts, parts @ joules.clip(min=0).T, strict=True):
            account.mpi_joules += part

    def as_json(self) -> list[dict[str, Any]]:
        return [account.as_json() for account in sorted(self.all, key=lambda account: account.number)]


def add_shares(accounts: list[RankTotals], lifetimes: Floats, curves: list[Curve]) -> None:
    """The ranks alive at each moment have equal parts. ``lives`` has a row of (begin, end) for each."""
    order = np.argsort(lifetimes.ravel(), kind="stable")
    knots = lifetimes.ravel()[order]
    alive = np.cumsum(1 - 2 * (order % 2))[:-1]
    joules = np.zeros((3, len(knots)))
    for curve in curves:
        joules += curve.at(knots)
    accrued = np.empty_like(joules)
    accrued[:, order] = running_sum((joules[:, 1:] - joules[:, :-1]) / np.maximum(alive, 1))
    bases = set().union(*(curve.bases for curve in curves))
    for account, share in zip(accounts, (accrued[:, 1::2] - accrued[:, ::2]).T, strict=True):
        account.joules += share
        account.bases |= bases
