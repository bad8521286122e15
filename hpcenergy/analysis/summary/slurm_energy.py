"""Slurm's own figure, for beside the job's total."""

from __future__ import annotations

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.power.curve import AGREEMENT, HIGH, LOW
from hpcenergy.analysis.power.slurm_counters import Counters, Seen, compare
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.results.summary import SlurmEnergy
from hpcenergy.model.slurm_plugins import COVERS_WORDS, PLUGINS


def slurm_energy(counters: Counters, seen: Seen, warnings: Warnings) -> SlurmEnergy | None:
    if not (found := compare(counters, seen)):
        return None
    covers = PLUGINS[counters.plugin].covers
    is_less = found.slurm[HIGH] < (1 - AGREEMENT) * found.own[LOW]
    # A node draws more than the parts that we count.
    is_more = covers != "node" and seen.bases and found.own[HIGH] < (1 - AGREEMENT) * found.slurm[LOW]
    if is_less or is_more:
        how = "less" if is_less else "more"
        message = f"Slurm gives far {how} energy for the {COVERS_WORDS[covers]} than hpcenergy does"
        warnings.add("sensors_disagree", message)
    return SlurmEnergy(
        plugin=counters.plugin,
        covers=covers,
        seen_fraction=found.seen_fraction,
        joules=figure(found.slurm, {"measured"}),
        own_joules=figure(found.own, seen.bases) if seen.bases else None,
        counted=seen.is_counted,
    )
