"""What the analysis of a node gives, and the one way in which such results are added up."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis.findings.saving import Judged
from hpcenergy.analysis.intervals import Intervals, merge_into
from hpcenergy.analysis.kernels.attribute import KernelTotals
from hpcenergy.analysis.ledger import Ledger
from hpcenergy.analysis.node.gpu_activity import Activity
from hpcenergy.analysis.power.slurm_counters import Seen
from hpcenergy.analysis.regions.totals import RankTotals, RegionTimes
from hpcenergy.analysis.stacks.attribute import StackTotals
from hpcenergy.analysis.stages import StageTotals
from hpcenergy.analysis.summary.completeness import Completeness
from hpcenergy.analysis.summary.efficiency import Setup
from hpcenergy.analysis.summary.phases import PhaseTotals
from hpcenergy.analysis.summary.steps import StepTotals
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.figure import Basis, EnergyDomain
from hpcenergy.model.results.summary import SensorEntry
from hpcenergy.model.roles import Launch
from hpcenergy.model.sensor import SensorKey


@dataclass
class DomainTotals:
    """The energy of one domain. Joules are arrays of value, low and high."""

    joules: Floats = field(default_factory=lambda: np.zeros(3))
    #: The part of that which was the job's own, where others shared the hardware.
    job_share: Floats = field(default_factory=lambda: np.zeros(3))
    #: What the sensors' tolerance, and a GPU that may not be the job's, add to the low and the high end.
    widening: Floats = field(default_factory=lambda: np.zeros(3))
    bases: set[Basis] = field(default_factory=set)
    regions: Ledger = field(default_factory=lambda: Ledger.empty(1))

    def merge(self, other: DomainTotals) -> None:
        self.joules += other.joules
        self.job_share += other.job_share
        self.widening += other.widening
        self.bases |= other.bases
        self.regions += other.regions


@dataclass
class NodeResult:
    """Sums and short lists for one node or, once merged, for many. It holds no readings or events."""

    completeness: Completeness = field(default_factory=Completeness)
    #: When the job ran.
    spans: Intervals = field(default_factory=Intervals.of)
    domains: dict[EnergyDomain, DomainTotals] = field(default_factory=dict)
    #: What the total has beyond the sum of the domains: value, low and high.
    total_correction: Floats = field(default_factory=lambda: np.zeros(3))
    total_widening: Floats = field(default_factory=lambda: np.zeros(3))
    total_bases: set[Basis] = field(default_factory=set)
    #: Whether other jobs shared any of the hardware.
    is_shared: bool = False
    times: RegionTimes = field(default_factory=RegionTimes)
    kernels: KernelTotals = field(default_factory=KernelTotals)
    stacks: StackTotals = field(default_factory=StackTotals)
    ranks: list[RankTotals] = field(default_factory=list)
    #: The key None has what belongs to no step.
    steps: dict[Launch | None, StepTotals] = field(default_factory=dict)
    phases: dict[str, PhaseTotals] = field(default_factory=dict)
    stages: StageTotals = field(default_factory=StageTotals)
    judged: Judged = field(default_factory=Judged)
    #: The joules of each allocated node that did nothing.
    idle_nodes: dict[str, Floats] = field(default_factory=dict)
    setup: Setup = field(default_factory=Setup)
    sensors: list[SensorEntry] = field(default_factory=list)
    slurm: Seen = field(default_factory=Seen)
    #: When each GPU was counted.
    gpu_spans: dict[SensorKey, Intervals] = field(default_factory=dict)
    gpus_used: set[SensorKey] = field(default_factory=set)
    gpu_activity: dict[SensorKey, Activity] = field(default_factory=dict)
    #: The entries of --gpus that named a GPU.
    matched_entries: set[str] = field(default_factory=set)
    hardware: set[str] = field(default_factory=set)
    #: How well the response of each counted GPU sensor is known: its kind of profile, or "unknown".
    responses: set[str] = field(default_factory=set)
    warnings: Warnings = field(default_factory=Warnings)

    def domain(self, name: EnergyDomain) -> DomainTotals:
        """Return a domain's totals, which start at nothing."""
        if name not in self.domains:
            self.domains[name] = DomainTotals()
        return self.domains[name]

    def merge(self, other: NodeResult) -> None:
        """Add the result of later nodes, which is left as it is. How nodes are grouped does not matter."""
        self.completeness.merge(other.completeness)
        self.spans = self.spans.union(other.spans)
        for name, totals in other.domains.items():
            self.domain(name).merge(totals)
        self.total_correction += other.total_correction
        self.total_widening += other.total_widening
        self.total_bases |= other.total_bases
        self.is_shared |= other.is_shared
        self.times.merge(other.times)
        self.kernels.merge(other.kernels)
        self.stacks.merge(other.stacks)
        self.ranks += other.ranks
        for launch, step in other.steps.items():
            self.steps.setdefault(launch, StepTotals()).merge(step)
        for name_of_phase, phase in other.phases.items():
            self.phases.setdefault(name_of_phase, PhaseTotals()).merge(phase)
        self.stages.merge(other.stages)
        self.judged.merge(other.judged)
        self.idle_nodes |= other.idle_nodes
        self.setup.merge(other.setup)
        self.sensors += other.sensors
        self.slurm.merge(other.slurm)
        merge_into(self.gpu_spans, other.gpu_spans)
        self.gpus_used |= other.gpus_used
        for key, activity in other.gpu_activity.items():
            self.gpu_activity.setdefault(key, activity)
        self.matched_entries |= other.matched_entries
        self.hardware |= other.hardware
        self.responses |= other.responses
        self.warnings.merge(other.warnings)
