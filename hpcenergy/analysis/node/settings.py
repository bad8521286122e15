"""Everything that the analysis of one node needs to know about the rest of the job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power.slurm_counters import Counters, SlurmAndOwn
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.replay import Replays
from hpcenergy.model import option_values
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.option_values import parse_gpus
from hpcenergy.model.recording import RegionTree
from hpcenergy.model.results.summary import Scope
from hpcenergy.model.sensor import SensorKey


@dataclass(frozen=True)
class InputSettings:
    """One of the files that make up a job. Each keeps the choices that it was recorded with."""

    metadata: JobMetadata
    #: The entries of --gpus, or None to go by the evidence.
    gpus: list[str] | None
    sensors: option_values.SensorChoice


@dataclass(frozen=True)
class AnalysisSettings:
    scope: Scope
    #: By ``Rank.input_index``.
    inputs: list[InputSettings]
    #: The tree in which the node's regions are numbered.
    regions: TreeIndex = field(default_factory=lambda: TreeIndex(RegionTree()))
    #: When earlier nodes have counted each GPU. One that several hosts report must count once.
    counted_elsewhere: Mapping[SensorKey, Intervals] = field(default_factory=dict)
    replays: Replays = field(default_factory=Replays)
    slurm_counters: Counters = field(default_factory=Counters)
    #: What Slurm saw of all the nodes, against their parts. A node with no meter takes its rest from that.
    slurm_nodes: SlurmAndOwn | None = None
    #: With --from or --to, the only time that counts.
    window: tuple[int, int] | None = None
    #: Whether the job's samplers are still at work.
    is_running: bool = False

    @classmethod
    def of(
        cls, metadata: Sequence[JobMetadata], scope: Scope = "job", gpus: str | None = None
    ) -> AnalysisSettings:
        """Make the settings for a job of these files. ``gpus`` outranks what each was recorded with."""
        inputs = [
            InputSettings(
                one, parse_gpus(gpus or one.get("gpus")), option_values.parse_sensors(one.get("sensors"))
            )
            for one in metadata
        ]
        return cls(scope, inputs, slurm_counters=Counters.of(metadata))
