"""Slurm's own figure, against what was counted while its counters were read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.intervals import NEVER
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.lives import host_names
from hpcenergy.analysis.node.measured import measure_nodes
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power import gpu_use
from hpcenergy.analysis.power.curve import AGREEMENT, HIGH, LOW, Curve, only_during
from hpcenergy.analysis.power.meters import select_disjoint
from hpcenergy.analysis.power.slurm_counters import Counters, Seen, SlurmAndOwn, compare, seen_on_node
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import roles
from hpcenergy.model.option_values import SLURM
from hpcenergy.model.recording import Node
from hpcenergy.model.results.summary import SlurmEnergy
from hpcenergy.model.sensor import Part
from hpcenergy.model.slurm import COVERS_WORDS, PLUGINS
from hpcenergy.model.stored import StoredNode

#: The domains that have what a plugin covers, and nothing else.
_DOMAINS = {"node": {"gpu", "cpu", "ram", "combined", "other"}, "cpu_ram": {"cpu", "ram"}}


def check_against_slurm(energy: NodeEnergy, settings: AnalysisSettings, with_rest: bool = True) -> Seen:
    counters, found = settings.slurm_counters, Seen()
    # Slurm gives each job all that its nodes drew, also what other jobs caused.
    if counters.stretches and not gpu_use.part_of_node(energy.node):
        if (covers := PLUGINS[counters.plugin].covers) == "gpu":
            own = list(_allocated_gpus(energy))
        else:
            domains = _DOMAINS[covers] - (set() if with_rest else {"other"})
            own = [
                one.curve
                for one in energy.contributions
                if one.domain in domains and one.meter.sensor.source != SLURM
            ]
        held = energy.seconds(energy.spans)
        found = seen_on_node(counters, host_names(energy.node), energy.origin_ns, held, own)
    found.node_seconds = energy.spans.seconds
    found.is_counted = any(meter.sensor.source == SLURM for meter in energy.counted)
    return found


def _allocated_gpus(energy: NodeEnergy) -> Iterator[Curve]:
    """Give the curve of each GPU that the job was given, since Slurm also sums those that it did not use."""
    given = {Part("gpu", gpu) for gpu, use in energy.uses.items() if use.is_available}
    meters = [meter for meter in (*energy.counted, *energy.preferred) if meter.sensor.domain == "gpu"]
    has_steps = any(map(roles.is_script, energy.node.ranks))
    for meter in select_disjoint(meters, given):
        curve = meter.curve
        if has_steps:
            # A step may have been given fewer GPUs than its script. It surely had those that it used.
            users = [rank for use in energy.uses_of(meter) for rank in use.ranks]
            lives = (energy.lives[rank] for rank in users if not roles.is_script(energy.node.ranks[rank]))
            used = only_during(curve, energy.seconds(NEVER.union(*lives)))
            joules = np.broadcast_to(curve.at(used.seconds), (3, len(used.seconds))).copy()
            joules[LOW] = np.broadcast_to(used.joules, joules.shape)[LOW]
            curve = replace(used, joules=joules)
        yield curve


def beyond_the_parts(nodes: Iterable[Node | StoredNode], settings: AnalysisSettings) -> SlurmAndOwn | None:
    """Set Slurm's nodes against their parts. ``nodes`` is read only if the scope has a use for that."""
    if settings.scope == "job" or not settings.slurm_counters.cover_nodes:
        return None
    seen = Seen()
    for node in measure_nodes(nodes, settings):
        seen.merge(check_against_slurm(node.whole(), settings, with_rest=False) if node.counts else Seen())
    return compare(settings.slurm_counters, seen)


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
