"""The analysis of one node, which is all that any result is made from."""

from __future__ import annotations

from dataclasses import replace

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.findings.gpu_activity import summarize_activity
from hpcenergy.analysis.node.completeness import check_node
from hpcenergy.analysis.node.energy import NodeEnergy, measure_node
from hpcenergy.analysis.node.lives import held_spans
from hpcenergy.analysis.node.region_energy import attribute_regions
from hpcenergy.analysis.node.result import DomainTotals, NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.node.slurm_check import check_against_slurm
from hpcenergy.analysis.node.steps import step_totals
from hpcenergy.analysis.replay.pauses import without_pauses
from hpcenergy.model import roles
from hpcenergy.model.recording import Node
from hpcenergy.model.results.summary import SensorEntry
from hpcenergy.model.sensor import job_key


def analyse_node(node: Node, settings: AnalysisSettings) -> NodeResult:
    """Find a node's energy, and divide it among its ranks and regions.

    Neither argument is changed, and the same arguments give the same result in any process.
    """
    result = NodeResult()
    result.completeness = check_node(node, settings, result.warnings)
    if held_spans(node, settings):
        if pauses := settings.replays.pauses:
            node = replace(
                node, ranks=[without_pauses(rank, pauses, settings.regions) for rank in node.ranks]
            )
        energy = measure_node(node, settings)
        result.merge(_sensor_totals(energy))
        result.slurm = check_against_slurm(energy, settings)
        result.merge(attribute_regions(energy, settings))
    return result


def _sensor_totals(energy: NodeEnergy) -> NodeResult:
    node = energy.node
    gpu_meters = [meter for meter in energy.counted if meter.sensor.gpus]
    hardware = [*(meter.sensor.name for meter in gpu_meters), node.machine.get("cpu_model", "")]
    result = NodeResult(
        spans=energy.spans,
        steps=step_totals(energy),
        total_correction=energy.total_correction,
        total_bases=energy.total_bases,
        is_shared=any(one.job_fraction is not None for one in energy.contributions),
        sensors=_sensor_entries(energy),
        gpu_spans=energy.gpu_spans,
        gpus_used={job_key(node.host, gpu) for gpu, use in energy.uses.items() if use.ranks},
        gpu_activity=summarize_activity(
            node, energy.observed_uses, energy.counted + energy.preferred, energy.spans
        ),
        matched_entries=energy.matched_entries,
        hardware=set(filter(None, hardware)),
        responses={
            meter.sensor.details.get("profile", "given") if meter.curve.samples else "unknown"
            for meter in gpu_meters
        },
        warnings=energy.warnings,
    )
    for one in energy.contributions:
        fraction = 0.0 if not one.ranks else 1.0 if one.job_fraction is None else one.job_fraction
        result.domain(one.domain).merge(DomainTotals(one.joules, one.joules * fraction, one.curve.bases))
    return result


def _sensor_entries(energy: NodeEnergy) -> list[SensorEntry]:
    """List the node's sensors. An estimate that is not needed is left out."""
    counted = {(meter.id, meter.sensor.source): meter for meter in energy.counted}
    entries = []
    for found in energy.meters:
        meter = counted.get((found.id, found.sensor.source), found)
        if meter.sensor.model and meter not in energy.counted:
            continue
        during = energy.counted_spans(meter)
        sharers = (energy.node.ranks[position] for position in energy.ranks_of(meter))
        entry = SensorEntry(
            id=meter.id,
            node=energy.node.host,
            domain=meter.sensor.domain,
            source=meter.sensor.source,
            joules=figure(energy.joules(meter.curve, during or energy.spans), meter.curve.bases),
            counted=bool(during),
            ranks=sorted({rank.number for rank in sharers if not roles.is_script(rank)}),
            name=meter.sensor.name,
            quantity=meter.curve.quantity,
            covers=meter.sensor.covers,
            period_seconds=meter.curve.period,
        )
        if uses := energy.uses_of(meter):
            entry["evidence"] = max(uses, key=lambda use: len(use.ranks)).evidence.value
        entries.append(entry)
    return entries
