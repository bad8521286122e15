"""What ``hpcenergy scaling --format json`` prints."""

from __future__ import annotations

from typing import Literal, TypedDict

from hpcenergy.model.results.comparison import Change
from hpcenergy.model.results.figure import Breakdown, Figure, Message, Rate

#: Why a run's time and energy are not those of the whole work.
Flaw = Literal["failed", "incomplete", "perturbed"]
#: The work is the same at every size, grows with the size, or varies in some other way.
Mode = Literal["strong", "weak", "mixed"]
LeaderKey = Literal["fastest", "most_frugal"]
LeaderVerdict = Literal["clear", "indistinguishable", "too_few_runs", "unresolved"]


class Size(TypedDict):
    """The size of a configuration."""

    #: How many GPUs it used.
    gpus: int
    #: How many ranks it had.
    ranks: int


class Point(Size):
    """One label at one size. Figures are medians over its repeats."""

    #: What --label gave when recording.
    label: str | None
    #: Its values of the tags that the runs are grouped by.
    tags: dict[str, str]
    #: The index of the first point of its size, if that is another: what a variant is set against.
    against: int | None
    #: Its time against that point's, per unit of work.
    seconds_change: Change | None
    #: Likewise its energy.
    joules_change: Change | None
    #: Whether no other point has a lower median of both time and energy.
    best_trade_off: bool
    #: How many nodes it ran on.
    nodes: int
    #: How many repeats count.
    runs: int
    #: Their files.
    files: list[str]
    #: Set if it has only flawed runs.
    flaw: Flaw | None
    #: The codes of its runs' own warnings. With "unmeasured", its energy is only a part of the whole.
    warnings: list[str]
    #: How the work varies in its series.
    mode: Mode
    #: The configuration that its speedup is against.
    baseline: Size
    #: The work of one run.
    work: float | None
    #: The unit of that work.
    unit: str | None
    #: Time to solution.
    seconds: Figure
    #: Joules to solution.
    energy: Breakdown
    #: Mean power.
    watts: Breakdown
    #: How many GPUs are in the energy. Scope node also counts the idle ones.
    gpus_counted: int
    #: The mean power of one of those.
    watts_per_gpu: Figure | None
    #: Joules times seconds.
    energy_delay: Figure | None
    #: Against the baseline.
    speedup: Figure | None
    #: The speedup over the growth in size.
    parallel_efficiency: Figure | None
    #: Units of work per second.
    per_second: Rate | None
    #: Units of work per kilojoule.
    per_kilojoule: Rate | None


class Leader(TypedDict):
    """The best point by one measure."""

    #: Its index in ``points``.
    point: int
    #: Whether its lead is established.
    verdict: LeaderVerdict
    #: The indices of the points that cannot be told apart from it.
    tied_with: list[int]


class Scaling(TypedDict):
    """Configurations side by side."""

    #: The version of this layout.
    schema: int
    #: The region that stands in for the whole job, if one was given.
    region: str | None
    #: By label, and then by size.
    points: list[Point]
    #: The point that took the least time, or None if the points cannot be ranked.
    fastest: Leader | None
    #: The point that took the least energy, or None if the points cannot be ranked.
    most_frugal: Leader | None
    #: What limits the figures.
    warnings: list[Message]
