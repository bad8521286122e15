"""What ``hpcenergy jobs --format json`` prints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypedDict

from hpcenergy.model.results.figure import Figure, Message, Rate

#: "incomplete" is a job that was killed, or was still running when its file was written.
State = Literal["completed", "failed", "incomplete"]


class Energy(TypedDict):
    """The energy of a job or of several, and what follows from it. A sum leaves out what is unknown."""

    #: The headline: on hardware that was shared, the job's share.
    joules: Figure | None
    #: The part of that which rests on a model, from 0 to 1.
    estimated_share: float | None
    #: The same energy in kWh.
    kwh: Figure | None
    #: That times the PUE.
    facility_kwh: Figure | None
    #: Its emissions, where a carbon intensity is known.
    co2e_grams: Figure | None
    #: Its cost, where a price is known.
    cost: Figure | None
    #: The joules that acting on the first finding would save.
    best_saving: Figure | None


class JobRow(Energy):
    """One job."""

    #: Its job file.
    file: str
    #: Its start in local time, in ISO 8601, or None if no rank was recorded.
    date: str | None
    #: Its label, or else the scheduler's name for it, or else its file's name.
    name: str
    #: Who ran it. An import or a file of an earlier release does not say.
    user: str | None
    #: The scheduler's account.
    account: str | None
    #: The program or script. Of a job with several steps, that of the step with the most energy.
    program: str | None
    #: What --tag gave.
    tags: dict[str, str]
    #: sacct's JobIDRaw.
    slurm_job_id: str | None
    #: How many nodes are counted.
    nodes: int
    #: How many ranks its widest step had.
    ranks: int
    #: How many GPUs it used.
    gpus: int
    #: How long it ran.
    seconds: float
    #: Units of work per kilojoule.
    per_kilojoule: Rate | None
    #: The unit of that work.
    work_unit: str | None
    #: How it ended.
    state: State
    #: Whether its energy lacks hardware that could not be read.
    is_partial: bool


class JobGroup(Energy):
    """Several jobs, added up."""

    #: Their value for each --by. It is None for jobs that have none.
    keys: dict[str, str | None]
    #: How many they are.
    jobs: int
    #: The sum of each one's nodes times its hours.
    node_hours: float
    #: The same for GPUs.
    gpu_hours: float


class LeftOut(TypedDict):
    """A file or a folder that does not count."""

    #: Its path.
    file: str
    #: A "copy" or a job "inside" another has its energy counted elsewhere. The others' is missing.
    code: Literal["unreadable", "unmerged", "copy", "inside"]
    #: Why, in words.
    message: str


class Jobs(TypedDict):
    """The jobs under some folders."""

    #: The version of this layout.
    schema: int
    #: One for each job, in the order of their start.
    rows: Sequence[JobRow]
    #: With --by: in the order of time for weeks and months, and otherwise from the most energy to the least.
    groups: list[JobGroup]
    #: All rows.
    total: JobGroup
    #: What was found and is in no row, apart from jobs outside the dates.
    left_out: list[LeftOut]
    #: What limits the totals.
    warnings: list[Message]
