"""What the wrapper tells each sampler, as JSON on the sampler's command line."""

from __future__ import annotations

from typing import TypedDict

from hpcenergy.model.profiles import CpuCurves


class MachineOptions(TypedDict, total=False):
    """What the user or the site says about a node, where the node itself does not tell."""

    #: The thermal design power (TDP) of each package.
    tdp_watts: float
    #: The power of all of the node's memory.
    ram_watts: float
    #: The TDP in watts, by a part of the processor's name.
    tdp_table: dict[str, float]
    #: The calibrated processors.
    cpu_profiles: list[CpuCurves]
    #: The path of Variorum's library. Without it, the loader searches for one.
    variorum_library: str


class SamplerSettings(TypedDict):
    """The settings that all samplers of a job share."""

    #: The full path of the spool folder.
    spool: str
    #: Its place beside the job file, which may be the same. None if the user has named the spool.
    beside: str | None
    #: The run of a script's own samplers, which outlast those of its steps. None for a launch line.
    script: str | None
    #: The full path of the folder that stands for /sys.
    sysfs: str
    #: What is known of the nodes beforehand.
    options: MachineOptions
    #: The value of --sensors.
    sensors: str | None
    #: Whether stacks are sampled.
    stacks: bool
