"""What ``hpcenergy doctor --format json`` prints."""

from __future__ import annotations

from typing import TypedDict

from hpcenergy.model.metadata import MachineFacts
from hpcenergy.model.results.figure import Basis, Message
from hpcenergy.model.sensor import Domain
from hpcenergy.model.slurm import Covers


class SensorCheck(TypedDict):
    """One sensor, as a brief trial job saw it."""

    #: A GPU's UUID or PCI address, or a name such as HOST:cpu0.
    id: str
    #: What kind of hardware it measures.
    domain: Domain
    #: What it was read through.
    source: str
    #: The hardware's model.
    name: str
    #: The parts of the node that it includes.
    covers: list[str]
    #: Whether a job's total would have it.
    counted: bool
    #: Changes that are quicker than this do not show in its readings.
    period_seconds: float
    #: Whether it is a measurement.
    basis: Basis
    #: Its mean power during the trial.
    watts: float
    #: For an estimate: what that rests on.
    method: str | None


class Estimated(TypedDict):
    """Why a kind of hardware is estimated."""

    #: Which kind.
    domain: Domain
    #: A short clause.
    reason: str
    #: One shell line for an administrator, if any would help.
    fix: str | None


class ProblemEntry(TypedDict):
    """Why something that is there cannot be read."""

    #: The source that failed.
    source: str
    #: What it would have measured.
    domain: Domain
    #: A short clause.
    reason: str
    #: One shell line for an administrator, or "".
    fix: str


class HookCheck(TypedDict):
    """The library that goes into the profiled program."""

    #: Whether the trial's region arrived.
    loads: bool


class StacksCheck(TypedDict):
    """Whether functions can be named. What is missing is among the problems, with the source "stacks"."""

    #: How many samples the trial gave.
    samples: int
    #: Whether no part is missing.
    complete: bool


class CuptiCheck(TypedDict):
    """Whether --kernels can trace CUDA kernels."""

    #: The libcupti that works, or else the last that was tried.
    path: str | None
    #: CUPTI's number for its interface: 18 for CUDA 11.8, up to 28 for 12.9, then such as 130001.
    version: int | None
    #: Why kernels cannot be traced, and what to do. None if they can.
    problem: str | None


class NodeCheck(TypedDict):
    """What one node can measure."""

    #: Its name.
    host: str
    #: Its processor and memory.
    machine: MachineFacts
    #: The versions of its GPU drivers.
    drivers: list[str]
    #: Every sensor that gave readings.
    sensors: list[SensorCheck]
    #: What is not measured.
    estimated: list[Estimated]
    #: What could not be read.
    problems: list[ProblemEntry]
    #: The trial's warnings that would hold for any job.
    warnings: list[Message]
    #: Whether regions can be recorded.
    hook: HookCheck
    #: None with --no-stacks.
    stacks: StacksCheck | None
    #: None without an NVIDIA GPU.
    cupti: CuptiCheck | None


class SlurmCheck(TypedDict):
    """The cluster's own energy accounting."""

    #: Its plugin, such as "ipmi", or None if it has none.
    plugin: str | None
    #: What that measures, or None if we cannot use it.
    covers: Covers | None


class DoctorReport(TypedDict):
    """What can be measured on each node."""

    #: The version of this layout.
    schema: int
    #: Of hpcenergy and what it needs, by name. None is not installed.
    versions: dict[str, str | None]
    #: One for each node that the trial reached.
    nodes: list[NodeCheck]
    #: None outside Slurm. Where each rank runs the doctor, only the first asks.
    slurm_energy: SlurmCheck | None
