"""A job's running accounts. Nodes are added one at a time, and none is kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.findings.gpu_activity import Activity
from hpcenergy.analysis.regions.attribute import Attribution
from hpcenergy.analysis.regions.rank_totals import RankAccounts
from hpcenergy.analysis.regions.timeline import Timeline
from hpcenergy.analysis.spans import Spans, union
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import sensor_selection
from hpcenergy.model.gpu_selection import parse_gpus
from hpcenergy.model.recording import Floats

DOMAINS = ["gpu", "cpu", "ram", "combined", "other"]


@dataclass
class Account:
    """One domain. Joules are arrays of value, low and high."""

    joules: Floats = field(default_factory=lambda: np.zeros(3))
    #: The part of that which was the job's own, where others shared the hardware.
    job_share: Floats = field(default_factory=lambda: np.zeros(3))
    bases: set[str] = field(default_factory=set)
    regions: Attribution = field(default_factory=lambda: Attribution.empty(1))

    def absorb(self, other: Account) -> None:
        self.joules += other.joules
        self.job_share += other.job_share
        self.bases |= other.bases
        self.regions.add(other.regions)


class RegionTimes:
    """Sums over ranks, with the region as the last axis."""

    ROWS = ("calls", "seconds", "own_seconds", "fenced", "unfenced", "unclosed", "binned_calls")
    #: Of seconds, over ranks. The steady ones leave out the job's start-up.
    SPREAD = ("least", "most", "steady_most", "steady_seconds")

    def __init__(self) -> None:
        self._sums = np.zeros((len(self.ROWS) + 1, 1))
        self._spread = np.zeros((len(self.SPREAD), 0))

    def add(self, timeline: Timeline) -> None:
        entered = (timeline.calls > 0) | (timeline.seconds > 0)
        self._sums = padded_sum(
            self._sums, np.array([entered, *(getattr(timeline, row) for row in self.ROWS)])
        )

    def add_spread(self, seconds: Floats, steady_seconds: Floats) -> None:
        """Each has a row for each of a node's ranks, with 0 for a region that it never entered."""
        self._grow(seconds.shape[1])
        least, most, steady_most, steady_sum = self._spread
        np.minimum(least, np.where(seconds > 0, seconds, np.inf).min(axis=0), out=least)
        np.maximum(most, seconds.max(axis=0), out=most)
        np.maximum(steady_most, steady_seconds.max(axis=0), out=steady_most)
        steady_sum += steady_seconds.sum(axis=0)

    def absorb(self, other: RegionTimes) -> None:
        self._sums = padded_sum(self._sums, other._sums)
        size = max(self._spread.shape[1], other._spread.shape[1])
        self._grow(size)
        other._grow(size)
        for row, join in enumerate([np.minimum, np.maximum, np.maximum, np.add]):
            join(self._spread[row], other._spread[row], out=self._spread[row])

    def _grow(self, size: int) -> None:
        if more := size - self._spread.shape[1]:
            self._spread = np.append(self._spread, np.tile([[np.inf], [0], [0], [0]], more), axis=1)

    def table(self, size: int) -> dict[str, Floats]:
        self._grow(size)
        sums = padded_sum(np.zeros((len(self._sums), size)), self._sums)
        return dict(zip(("ranks", *self.ROWS, *self.SPREAD), [*sums, *self._spread], strict=True))


@dataclass
class Ledger:
    scope: str
    #: The entries of --gpus, and those that have named a GPU.
    gpu_override: list[str] | None
    sensor_choice: sensor_selection.Choice
    override_matched: set[str] = field(default_factory=set)
    accounts: dict[str, Account] = field(default_factory=dict)
    #: A node meter knows the total better than the ranges of its parts say: value, low, high.
    total_correction: Floats = field(default_factory=lambda: np.zeros(3))
    total_bases: set[str] = field(default_factory=set)
    shared: bool = False
    times: RegionTimes = field(default_factory=RegionTimes)
    ranks: RankAccounts = field(default_factory=RankAccounts)
    sensors: list[dict[str, Any]] = field(default_factory=list)
    #: When each GPU was counted, so that one seen under two host names counts once.
    gpu_spans: dict[str, Spans] = field(default_factory=dict)
    gpus_used: set[str] = field(default_factory=set)
    gpu_activity: list[Activity] = field(default_factory=list)
    spans: Spans = field(default_factory=list)
    hardware: set[str] = field(default_factory=set)
    #: Of the counted GPU sensors, how well each one's response is known.
    responses: set[str] = field(default_factory=set)
    warnings: Warnings = field(default_factory=Warnings)

    @classmethod
    def of(cls, job: dict[str, Any], scope: str, gpus: str | None = None) -> Ledger:
        """An empty one, with the choices that the job was recorded with."""
        return cls(scope, parse_gpus(gpus or job.get("gpus")), sensor_selection.parse(job.get("sensors")))

    def account(self, domain: str) -> Account:
        return self.accounts.setdefault(domain, Account())

    def absorb(self, other: Ledger) -> None:
        """``other`` holds later nodes, and none of our GPUs."""
        for domain, account in other.accounts.items():
            self.account(domain).absorb(account)
        self.times.absorb(other.times)
        self.warnings.absorb(other.warnings)
        self.spans = union(self.spans + other.spans)
        self.total_correction += other.total_correction
        self.ranks.all += other.ranks.all
        self.sensors += other.sensors
        self.gpu_activity += other.gpu_activity
        self.override_matched |= other.override_matched
        self.total_bases |= other.total_bases
        self.shared |= other.shared
        self.gpu_spans |= other.gpu_spans
        self.gpus_used |= other.gpus_used
        self.hardware |= other.hardware
        self.responses |= other.responses
