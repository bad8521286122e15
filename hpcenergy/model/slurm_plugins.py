"""What each of Slurm's energy plugins measures."""

from __future__ import annotations

from typing import Literal, NamedTuple

#: Whole nodes, their CPU packages and RAM, or the job's GPUs.
Covers = Literal["node", "cpu_ram", "gpu"]
COVERS_WORDS: dict[Covers, str] = {"node": "whole nodes", "cpu_ram": "CPU packages and RAM", "gpu": "GPUs"}


class Plugin(NamedTuple):
    covers: Covers
    #: How old a value may be, with Slurm's default settings.
    age_seconds: float


#: By the last part of AcctGatherEnergyType. The sum of several may count a part twice, so it is not used.
PLUGINS = {
    "pm_counters": Plugin("node", 0.1),
    "ibmaem": Plugin("node", 1.0),
    "ipmi": Plugin("node", 30.0),
    "xcc": Plugin("node", 30.0),
    "rapl": Plugin("cpu_ram", 0.1),
    "gpu": Plugin("gpu", 30.0),
}
