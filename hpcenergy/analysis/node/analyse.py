"""The analysis of one node, which is all that any result is made from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.findings.saving import Judged
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.gpu_activity import does_nothing, summarize_activity
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.analysis.node.region_energy import Division
from hpcenergy.analysis.node.result import DomainTotals, NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.node.stretches import RankCutter, traced_cuts
from hpcenergy.analysis.power.gpu_use import UseEvidence
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.regions.totals import RankTotals
from hpcenergy.analysis.replay import Replays, without_pauses
from hpcenergy.analysis.stacks import rest
from hpcenergy.analysis.stacks.attribute import RegionChoice, SampledNode, StackTotals
from hpcenergy.analysis.stages import StageTotals, find_loop
from hpcenergy.analysis.summary.completeness import check_node
from hpcenergy.analysis.summary.efficiency import setup_of
from hpcenergy.analysis.summary.phases import phase_totals
from hpcenergy.analysis.summary.share import tolerance_of
from hpcenergy.analysis.summary.slurm_energy import check_against_slurm
from hpcenergy.analysis.summary.steps import step_totals
from hpcenergy.model import roles
from hpcenergy.model.recording import PHASE_KIND, Node, Rank, RegionTree
from hpcenergy.model.results.summary import RegionEntry, Scope, SensorEntry
from hpcenergy.model.sensor import job_key
from hpcenergy.model.stored import StoredNode


def analyse_node(node: Node | StoredNode, settings: AnalysisSettings) -> NodeResult:
    """Find a node's energy, and divide it among its ranks and regions.

    Neither argument is changed, and the same arguments give the same result in any process.
    """
    result, measured = NodeResult(), MeasuredNode(node, settings)
    result.completeness = check_node(measured.outline, settings, result.warnings)
    if measured.counts:
        division = Division(measured.use, settings)
        if not measured.is_cut:
            energy = measured.whole()
            division.add(_without_replays(energy, energy.node.ranks, settings))
        elif any(rank.gpu_traces for rank in measured.outline.ranks):
            energy = _divide_traced(measured, division, settings)
        else:
            energy = _divide_in_stretches(measured, division, settings)
        result.merge(_sensor_totals(energy, settings.scope))
        result.phases, result.setup = phase_totals(energy, settings), setup_of(energy)
        result.slurm = check_against_slurm(energy, settings)
        result.merge(division.result(energy))
        _add_stacks_and_stages(result, measured, energy, division.totals)
    if measured.outline.ranks and all(roles.role(rank) == roles.WATCHER for rank in measured.outline.ranks):
        watched = MeasuredNode(node, replace(settings, scope="allocation"))
        if watched.counts and does_nothing(energy := watched.whole()):
            result.idle_nodes[energy.node.host] = sum(
                (one.joules for one in energy.contributions), np.zeros(3)
            )
    return result


def _add_stacks_and_stages(
    result: NodeResult, measured: MeasuredNode, energy: NodeEnergy, ranks: list[RankTotals]
) -> None:
    gpus, pauses = rest.gpus_of(energy), _pauses(measured.settings.replays)
    sampled = SampledNode(measured.stored, energy, gpus, pauses) if measured.outline.call_tree else None
    loop, judged = find_loop(measured.stored, energy, gpus, sampled)
    result.stages, result.judged = StageTotals.of(energy, loop), Judged.of(energy, gpus, judged)
    result.gpu_activity = summarize_activity(energy, loop and judged)
    if sampled:
        sampled.add_loop(judged)
        result.stacks = sampled.totals()
        for position, found in sampled.mpi_times().items():
            ranks[position].sampled_mpi += found
        for position, found in sampled.mpi_times(judged).items():
            ranks[position].loop_mpi += found


def _pauses(replays: Replays) -> Intervals:
    return NEVER.union(replays.pauses)


def stacks_of_nodes(
    nodes: Iterable[MeasuredNode],
    replays: Replays,
    regions: RegionTree,
    chosen: list[RegionEntry] | None,
    stage: Intervals,
) -> StackTotals:
    """Divide the energy among stacks and nothing else.

    If regions are ``chosen``, keep only the samples in those, or in the time of a ``stage``.
    """
    totals, paths = StackTotals(), {(*one["path"], one["kind"]) for one in chosen or ()}
    for measured in (one for one in nodes if one.counts and one.outline.call_tree):
        energy, choice = measured.whole(), None
        if chosen is not None:
            tree, phases = TreeIndex(regions), phase_totals(energy, measured.settings)
            is_chosen = np.array([(*regions.path(n), kind) in paths for n, kind in enumerate(regions.kinds)])
            during = stage.union(*(one.spans for name, one in phases.items() if (name, PHASE_KIND) in paths))
            choice = RegionChoice(tree, is_chosen[tree.nearest(is_chosen)], during)
        sampled = SampledNode(measured.stored, energy, rest.gpus_of(energy), _pauses(replays))
        totals.merge(sampled.totals(choice))
    return totals


def _divide_in_stretches(
    measured: MeasuredNode, division: Division, settings: AnalysisSettings
) -> NodeEnergy:
    joiner, cutters = measured.joiner(), measured.cutters()
    for energy in measured.stretches():
        joiner.add(energy, NEVER)
        ranks = list(map(RankCutter.fill, cutters, energy.node.ranks))
        division.add(_without_replays(energy, ranks, settings))
        del energy, ranks  # before the next is read
    return joiner.result()


def _divide_traced(measured: MeasuredNode, division: Division, settings: AnalysisSettings) -> NodeEnergy:
    """Go through a traced node in parts. A window is cut out of each, once the kernels' powers are known."""

    def read(span: tuple[int, int] | None, cutters: list[RankCutter]) -> NodeEnergy:
        energy = measured.part(span).whole(True, cutters)
        return _without_replays(energy, energy.node.ranks, settings)

    parts, of_parts, of_window = traced_cuts(measured.stored), measured.cutters(), measured.cutters()
    for span in parts:
        if measured.use.spans.within(span):
            traced = read(span if len(parts) > 1 else None, of_parts)
            if settings.window:
                division.add(read(Intervals.of([span]).within(settings.window)[0], of_window), traced)
            else:
                division.add(traced)
            del traced  # before the next is read
    return measured.whole()


def _without_replays(energy: NodeEnergy, ranks: list[Rank], settings: AnalysisSettings) -> NodeEnergy:
    if pauses := settings.replays.pauses:
        ranks = [without_pauses(rank, pauses, settings.regions) for rank in ranks]
    return replace(energy, node=replace(energy.node, ranks=ranks))


def _sensor_totals(energy: NodeEnergy, scope: Scope) -> NodeResult:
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
        uses, tolerance = energy.uses_of(one.meter), tolerance_of(one.meter.sensor)
        is_in_doubt = (
            one.domain == "gpu"
            and scope == "job"
            and all(use.evidence is UseEvidence.IN_DOUBT for use in uses)
        )
        widening = one.joules * [0, -1 if is_in_doubt else -tolerance, tolerance]
        if one.domain == "other":
            # The node's meter has a tolerance of its own, whatever that of the parts inside it.
            of_node = energy.joules(energy.counted[-1].curve, energy.spans) * [0, -tolerance, tolerance]
            result.total_widening += of_node - widening - sum(own.widening for own in result.domains.values())
        result.domain(one.domain).merge(
            DomainTotals(one.joules, (one.joules + widening) * fraction, widening, one.curve.bases)
        )
    return result


def _sensor_entries(energy: NodeEnergy) -> list[SensorEntry]:
    """List the node's sensors. An estimate that is not needed is left out."""
    counted = {(meter.id, meter.sensor.source): meter for meter in energy.counted}
    entries = []
    for found in energy.meters:
        meter = counted.get((found.id, found.sensor.source), found)
        if meter.sensor.model and meter not in energy.counted:
            continue
        during, tolerance = energy.counted_spans(meter), tolerance_of(meter.sensor)
        sharers = (energy.node.ranks[position] for position in energy.ranks_of(meter))
        entry = SensorEntry(
            id=meter.id,
            node=energy.node.host,
            domain=meter.sensor.domain,
            source=meter.sensor.source,
            joules=figure(
                energy.joules(meter.curve, during or energy.spans) * [1, 1 - tolerance, 1 + tolerance],
                meter.curve.bases,
            ),
            tolerance=tolerance,
            identity=meter.sensor.details.get("identity") or job_key(energy.node.host, meter.id),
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
