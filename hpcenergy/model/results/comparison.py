"""What hpcenergy compare and hpcenergy scaling print as JSON."""

from __future__ import annotations

from typing import Literal, TypedDict

from hpcenergy.model.results.figure import Breakdown, Figure, Message, Rate
from hpcenergy.model.results.summary import Footprint

Quantity = Literal["seconds", "joules", "watts"]
QUANTITIES: list[Quantity] = ["seconds", "joules", "watts"]
Verdict = Literal["lower", "higher", "indistinguishable", "too_few_runs", "unresolved", "flawed"]
#: The verdicts that the range supports. With any other, showing the range would mislead.
JUDGED: set[Verdict] = {"lower", "higher", "indistinguishable"}
Outcome = Literal["pass", "undecided", "regression"]


class Median(Figure):
    """The median over repeats."""

    #: The first and the third quartile of the runs.
    quartiles: list[float]


class Change(Figure):
    """A median against the first group's, where -0.25 is 25% less."""

    #: What the change shows. Read it before the range.
    verdict: Verdict


class Changes(TypedDict):
    """A change is None where a side is unknown or 0."""

    #: In time.
    seconds: Change | None
    #: In energy.
    joules: Change | None
    #: In mean power.
    watts: Change | None


class Medians(TypedDict):
    """What a job or a region cost in one group of runs."""

    #: How many runs had it.
    runs: int
    #: Its time.
    seconds: Median | None
    #: Its energy.
    joules: Median | None
    #: Its mean power.
    watts: Median | None
    #: None in the first group.
    change: Changes | None


class RegionMedians(Medians):
    """What one region cost in one group of runs."""

    #: The region's name, after those of the regions that enclose it.
    path: list[str]


class KernelMedians(TypedDict):
    """What a call of one kernel or kind of copy cost in one group of runs."""

    #: As in a summary's table of kernels.
    name: str
    #: How many runs had it.
    runs: int
    #: The median of its calls in a run.
    calls: float | None
    #: Its GPU energy for one call.
    joules_per_call: Median | None
    #: The change in that, or None in the first group.
    change: Change | None


class FunctionMedians(TypedDict):
    """What one function cost in one group of runs."""

    #: As in the summary. Functions of one name count as one, since a binary's name may differ between groups.
    name: str
    #: In how many runs it was sampled.
    runs: int
    #: Its ``charged_energy``, which leaves out the user's other functions that it calls.
    joules: Median | None
    #: None in the first group.
    change: Change | None


class Rates(TypedDict):
    """Work against time and energy in one group of runs."""

    #: The unit of work.
    unit: str
    #: Units of work per second.
    per_second: Median
    #: Units of work per kilojoule.
    per_kilojoule: Median | None
    #: The change in the first, or None in the first group.
    per_second_change: Change | None
    #: The change in the second.
    per_kilojoule_change: Change | None


class Size(TypedDict):
    """The size of a configuration."""

    #: How many GPUs it used.
    gpus: int
    #: How many ranks it had.
    ranks: int


class TradeOff(TypedDict):
    """Time and energy against those of the others. Where the work differs, it is per unit of work."""

    #: Whether no other has a lower median of both.
    best_trade_off: bool
    #: Whether another is lower in both, beyond the noise.
    beaten: bool


class Configuration(Size, TradeOff):
    """Runs that are repeats of each other."""

    #: The files of the runs that count.
    files: list[str]
    #: The index of the entry that it is set against, if any.
    against: int | None
    #: In what its runs are known to differ from that entry's, in words.
    differences: list[str]
    #: That of its median energy, or None if the energy is unknown.
    footprint: Footprint | None
    #: The codes of its runs' own warnings. With "unmeasured", its energy is only a part of the whole.
    warnings: list[str]


class GroupTable(Medians):
    """What the job and each of its regions and kernels cost in one group of runs."""

    #: None unless all runs of all groups give their work, in one unit.
    efficiency: Rates | None
    #: Its time and energy for one unit of work, if the groups give their work and differ in it.
    per_unit_of_work: Medians | None
    #: The same paths, in the same order, as in the group that it is set against.
    regions: list[RegionMedians]
    #: The same names in every group, the largest first. Empty unless CUPTI traced the runs.
    kernels: list[KernelMedians]
    #: The same in every group, ranked by how many joules they differ by. Empty unless all runs have stacks.
    functions: list[FunctionMedians]


class Group(GroupTable, Configuration):
    """One file, or one folder of repeats."""

    #: The path that was given, and whatever else tells it from the other groups.
    name: str
    #: The same without the folders that all paths start with.
    display_name: str
    #: The names of the files that differ strongly from the rest.
    outliers: list[str]
    #: The same table without them, or None if no group has any.
    without_outliers: GroupTable | None


class GroupCheck(TypedDict):
    """One group against the limit."""

    #: The group's name.
    name: str
    #: Whether its energy stayed within the limit.
    outcome: Outcome
    #: Why, in words.
    reason: str


class Check(TypedDict):
    """The result of --fail-above."""

    #: The rise in energy that is allowed.
    limit_percent: float
    #: The worst of the groups' outcomes.
    outcome: Outcome
    #: Every group that is set against another.
    groups: list[GroupCheck]


class Comparison(TypedDict):
    """Groups of repeats against the first."""

    #: The version of this layout.
    schema: int
    #: The region that stands in for the whole job, if one was given.
    region: str | None
    #: Size by size. The group that others are set against comes before them.
    groups: list[Group]
    #: What limits the figures.
    warnings: list[Message]
    #: None without --fail-above.
    check: Check | None


#: Why a run's time and energy are not those of the whole work.
Flaw = Literal["failed", "incomplete", "perturbed"]
#: The work is the same at every size, grows with the size, or varies in some other way.
Mode = Literal["strong", "weak", "mixed"]
LeaderKey = Literal["fastest", "most_frugal"]
LeaderVerdict = Literal["clear", "indistinguishable", "too_few_runs", "unresolved"]


class UnitCost(TypedDict):
    """What one unit of work cost. In weak scaling with no work given, that is one GPU's or rank's share."""

    #: Its time.
    seconds: Figure
    #: Its energy.
    joules: Figure | None


class Point(Configuration):
    """One series at one size. Figures are medians over its repeats."""

    #: Its folder, if another folder holds the same configuration.
    folder: str | None
    #: What --label gave when recording.
    label: str | None
    #: Its values of the tags that the runs are grouped by.
    tags: dict[str, str]
    #: What tells it from other runs of that folder, label and tags, such as its program.
    version: str | None
    #: Its time against that of the point that it is set against, per unit of work.
    seconds_change: Change | None
    #: Likewise its energy.
    joules_change: Change | None
    #: What it is ranked by if the points differ in work, and otherwise None.
    per_unit_of_work: UnitCost | None
    #: How many nodes it ran on.
    nodes: int
    #: How many repeats count.
    runs: int
    #: Set if it has only flawed runs.
    flaw: Flaw | None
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
    #: The job's part of that, if others shared the hardware. All other figures then go by this.
    job_share: Breakdown | None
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
    #: By series, and then by size.
    points: list[Point]
    #: The point that took the least time, or None if the points cannot be ranked.
    fastest: Leader | None
    #: The point that took the least energy, or None if the points cannot be ranked.
    most_frugal: Leader | None
    #: What limits the figures.
    warnings: list[Message]
