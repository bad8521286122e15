"""What part of a sensor's energy was this job's, when others shared the hardware."""

from __future__ import annotations

import re

import numpy as np

from hpcenergy.analysis.power.gpu_use import Use
from hpcenergy.analysis.power.meters import Meter
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.facts import values_of_variable
from hpcenergy.model.recording import Floats, Node

#: Some sites keep a few cores back for the system.
_WHOLE_NODE = 0.85
#: The system's own services stay below this part of the node, or else below this many CPUs.
_NOISE, _NOISE_CPUS = 0.1, 0.75


def held_cpus(node: Node) -> int | None:
    """Return how many of the node's CPUs the job was given, or None if it had them all."""
    cpus, threads = node.machine.get("cpus", 0), node.machine.get("threads_per_core", 1)
    if (confined := node.machine.get("held_cpus", cpus)) < _WHOLE_NODE * cpus:
        return confined
    facts = node.ranks[0].facts
    # The job's list, such as "24(x2),16", does not say which entry is this node's. The step's count does.
    counts = set(re.findall(r"(?:^|,)(\d+)", facts.get("SLURM_JOB_CPUS_PER_NODE", "")))
    allowed = node.machine.get("allowed_cpus", cpus)
    count = int(counts.pop()) if len(counts) == 1 else facts.get("SLURM_CPUS_ON_NODE", allowed)
    # Some sites have Slurm count cores, not threads, so that number may be the whole node.
    return count if 0 < count < _WHOLE_NODE * cpus and count * threads != cpus else None


def part_of_node(node: Node) -> tuple[float, str] | None:
    """Estimate the job's part of a node that it shared, and say what shows that it did."""
    cpus, others = node.machine.get("cpus", 0), node.machine.get("others_cpus", 0)
    if held := held_cpus(node):
        return held / cpus, f"The job held {held} of {cpus} CPUs"
    if others < max(_NOISE * cpus, _NOISE_CPUS):
        return None
    own = max(node.machine.get("busy_cpus", 0) - others, 1)
    return own / (own + others), f"Other processes kept {others:.0f} of {cpus} CPUs busy"


def fraction(node: Node, meter: Meter, uses: list[Use], warnings: Warnings) -> Floats | None:
    """Estimate the job's part of a meter as value, low and high, or None if it was not shared."""
    if meter.sensor.domain != "gpu":
        if not (shared := part_of_node(node)):
            return None
        part, reason = shared
        warnings.add("shared_node", f"{reason}; the total counts the whole packages and RAM", node.host)
        # The others may have been busier than the job, or idle.
        return np.array([part, part / 2, 1.0])

    used = [use for use in uses if use.ranks]
    if not used:
        return None
    if any(use.has_foreign_processes for use in used):
        reason, part = "Other processes used a GPU", 0.5
    elif meter.sensor.details.get("mig"):
        reason, part = "The job had MIG slices of a GPU", _mig_part(node, meter, used[0])
    elif len(used) < len(uses):
        reason, part = "The job used only some of the dies behind one GPU sensor", len(used) / len(uses)
    else:
        return None
    warnings.add("shared_gpu", f"{reason}; the total counts it whole", meter.id)
    return np.array([part, 0.0 if any(use.has_foreign_processes for use in used) else part / 2, 1.0])


def _mig_part(node: Node, meter: Meter, use: Use) -> float:
    ranks = [node.ranks[position] for position in use.ranks]
    slices = {name for rank in ranks for gpu in rank.gpus or [] if gpu.id == meter.id for name in gpu.aliases}
    seen = (values_of_variable(rank.facts, rank.notes, "CUDA_VISIBLE_DEVICES") for rank in ranks)
    lists = [value for values in seen for value in values or [""]]
    held = {name for value in lists for name in value.split(",")}
    return min(len(held) / max(len(slices), 2), 1.0)
