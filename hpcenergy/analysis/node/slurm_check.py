"""What a node counted while Slurm's own counters were read."""

from __future__ import annotations

from collections.abc import Iterable

from hpcenergy.analysis import spans
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.lives import host_names
from hpcenergy.analysis.node.measured import measure_nodes
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power import job_share
from hpcenergy.analysis.power.slurm_counters import Seen, SlurmAndOwn, compare, seen_on_node
from hpcenergy.model.recording import Node
from hpcenergy.model.sensor_selection import SLURM
from hpcenergy.model.slurm_plugins import PLUGINS
from hpcenergy.model.stored import StoredNode

#: The domains that have what a plugin covers, and nothing else.
_DOMAINS = {"node": {"gpu", "cpu", "ram", "combined", "other"}, "cpu_ram": {"cpu", "ram"}, "gpu": {"gpu"}}


def check_against_slurm(energy: NodeEnergy, settings: AnalysisSettings, with_rest: bool = True) -> Seen:
    counters, found = settings.slurm_counters, Seen()
    # Slurm gives each job all that its nodes drew, also what other jobs caused.
    if counters.stretches and not job_share.part_of_node(energy.node):
        domains = _DOMAINS[PLUGINS[counters.plugin].covers] - (set() if with_rest else {"other"})
        own = [
            one.curve
            for one in energy.contributions
            if one.domain in domains and one.meter.sensor.source != SLURM
        ]
        held = energy.seconds(energy.spans)
        found = seen_on_node(counters, host_names(energy.node), energy.origin_ns, held, own)
    found.node_seconds = spans.seconds(energy.spans)
    found.is_counted = any(meter.sensor.source == SLURM for meter in energy.counted)
    return found


def beyond_the_parts(nodes: Iterable[Node | StoredNode], settings: AnalysisSettings) -> SlurmAndOwn | None:
    """Set Slurm's nodes against their parts. ``nodes`` is read only if the scope has a use for that."""
    if settings.scope == "job" or not settings.slurm_counters.cover_nodes:
        return None
    seen = Seen()
    for node in measure_nodes(nodes, settings):
        seen.merge(check_against_slurm(node.whole(), settings, with_rest=False) if node.counts else Seen())
    return compare(settings.slurm_counters, seen)
