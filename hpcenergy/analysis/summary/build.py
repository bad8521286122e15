"""The summary of a job: what ``hpcenergy summarize`` prints, less the efficiency."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.findings import hardware, host
from hpcenergy.analysis.findings.saving import Savings, ranked
from hpcenergy.analysis.findings.waits import gpu_waits
from hpcenergy.analysis.node.analyse import analyse_node
from hpcenergy.analysis.node.gpu_activity import START_UP
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power.slurm_counters import SlurmAndOwn
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.regions.totals import TimeTable
from hpcenergy.analysis.replay import Replays
from hpcenergy.analysis.stacks.calls import Calls
from hpcenergy.analysis.stages import stage_entries
from hpcenergy.analysis.summary import advice, completeness, efficiency, phases
from hpcenergy.analysis.summary import kernels as kernel_table
from hpcenergy.analysis.summary import replays as replay_table
from hpcenergy.analysis.summary.advice import Recorded, advise
from hpcenergy.analysis.summary.functions import function_tables
from hpcenergy.analysis.summary.regions import (
    RegionFigures,
    job_energy,
    job_share,
    program_entries,
    rank_entries,
    region_entries,
)
from hpcenergy.analysis.summary.share import carried_over
from hpcenergy.analysis.summary.slurm_energy import slurm_energy
from hpcenergy.analysis.summary.steps import outside_steps, slurm_job, step_entries, without_skew
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.option_values import Factors
from hpcenergy.model.recording import ROOT, TRACERS, Node, RegionTree
from hpcenergy.model.results import SCHEMA
from hpcenergy.model.results.summary import Finding, JobFacts, Scope, SetupFacts, Summary
from hpcenergy.model.stacks import SourceLines
from hpcenergy.model.stored import StoredNode

#: What a job that is still running would be warned of, only because it has not ended.
_OF_AN_END = {"incomplete", "lost_node", "short_tail", "unclosed", "no_events"}


class Summarizer:
    """Analyses a job's nodes one at a time, and keeps only the merged result."""

    def __init__(
        self,
        metadata: Sequence[JobMetadata],
        regions: RegionTree,
        scope: Scope = "job",
        gpus: str | None = None,
        replays: Replays | None = None,
        slurm_nodes: SlurmAndOwn | None = None,
        window: tuple[int, int] | None = None,
        is_running: bool = False,
    ) -> None:
        """Start on a job whose files have this metadata. ``regions`` may grow as nodes are read."""
        self._regions = regions
        self._settings = replace(
            AnalysisSettings.of(metadata, scope, gpus),
            replays=replays or Replays(),
            slurm_nodes=slurm_nodes,
            window=window,
            is_running=is_running,
        )
        self.totals = NodeResult()

    def settings(self) -> AnalysisSettings:
        """Return the settings for the node that was read last, if no other host reports its GPUs."""
        if self._settings.regions.size != len(self._regions):
            replays = self._settings.replays.named_in(self._regions)
            self._settings = replace(self._settings, regions=TreeIndex(self._regions), replays=replays)
        return self._settings

    def add(self, node: Node | StoredNode) -> None:
        self.totals.merge(
            analyse_node(node, replace(self.settings(), counted_elsewhere=self.totals.gpu_spans))
        )

    def result(self, lines: SourceLines | None = None) -> Summary:
        return build_summary(self.totals, self.settings(), self._regions, lines or {})


def build_summary(
    totals: NodeResult, settings: AnalysisSettings, regions: RegionTree, lines: SourceLines
) -> Summary:
    """Turn the merged result of all of a job's nodes into its summary."""
    metadata, warnings = [one.metadata for one in settings.inputs], Warnings()
    warnings.merge(totals.warnings)
    totals = without_skew(totals, metadata, warnings)
    job = _job_facts(totals, settings, warnings)
    steps = step_entries(totals, metadata, only_counted=settings.window is not None)
    times = totals.times.table(len(regions))
    figures = RegionFigures(totals, settings.regions)
    entries = region_entries(regions, settings.regions, times, figures, totals, is_whole=not settings.window)
    kernels = kernel_table.kernel_entries(totals.kernels, regions, times)
    kernel_table.check_tracing(totals, regions, times, warnings)
    advice.check_options(totals, settings, warnings)
    advice.check_regions(totals, settings, regions, times, warnings)
    replay = replay_table.replay_facts(totals, settings.replays, regions)
    replay_table.check_replays(
        totals, settings.replays, replay, any(one.get("replay") for one in metadata), warnings
    )
    replay_table.advise_kernels(kernels, replay)
    if is_spaced := any(one.get("spaced") for one in metadata):
        message = "This run was spaced out with pauses, so its time and its totals are not the real job's"
        warnings.add("perturbed", message, advice="Use only its kernels' figures.")
    past_budget = _past_budget(totals, settings, regions, times)
    recorded = Recorded(
        job, totals.responses, is_spaced, _can_replay(totals), replay is not None, past_budget
    )
    advise(entries, recorded, warnings)
    ranks = rank_entries(totals.ranks)
    entries, outside = phases.with_phases(entries, figures.exclusive(ROOT), totals)
    phases.check_phases(totals, metadata, warnings)
    energy, is_partial = (
        job_energy(totals),
        any(one["code"] == "unmeasured" for one in warnings.as_json()),
    )
    share, as_read = job_share(totals), job_energy(totals, as_read=True)
    own = (share if settings.scope == "job" else None) or energy
    for step in steps:
        step["joules"] = step["joules"] and carried_over(step["joules"], as_read["total"], energy["total"])
    factors = next(filter(None, (one.get("factors") for one in metadata)), Factors())
    calls = Calls(totals.stacks, lines)
    summary = Summary(
        schema=SCHEMA,
        scope=settings.scope,
        job=job,
        window=None,
        setup=SetupFacts(
            recorded_by=sorted(
                {version for one in metadata if (version := one.get("versions", {}).get("hpcenergy"))}
            ),
            gpu_drivers=sorted(totals.setup.gpu_drivers),
            gpu_limits_watts=sorted(map(float, totals.setup.gpu_limits_watts)),
            gpu_clock_mhz=totals.setup.gpu_clock_mhz or None,
            cpu_limits_mhz=sorted(map(float, totals.setup.cpu_limits_mhz)),
        ),
        provenance=metadata[0].get("provenance"),
        footprint=efficiency.footprint(own, factors, efficiency.left_out(totals, settings.scope, is_partial)),
        above_idle=efficiency.above_idle(totals),
        energy=energy,
        outside_regions=outside,
        job_share=share,
        energy_as_read=as_read,
        stages=[] if settings.window or job["perturbed"] else stage_entries(totals),
        efficiency=None,
        slurm=slurm_job(steps, metadata),
        slurm_energy=slurm_energy(settings.slurm_counters, totals.slurm, warnings),
        steps=steps,
        outside_steps=outside_steps(totals, settings.scope),
        sensors=totals.sensors,
        ranks=ranks,
        programs=program_entries(ranks),
        regions=entries,
        kernels=kernels,
        **function_tables(calls, as_read),
        replay=replay,
        findings=[],
        warnings=[
            one for one in warnings.as_json() if not (settings.is_running and one["code"] in _OF_AN_END)
        ],
    )
    summary["findings"] = ranked(_findings(totals, settings, summary, calls, times, regions))
    return summary


def _past_budget(
    totals: NodeResult, settings: AnalysisSettings, regions: RegionTree, times: TimeTable
) -> set[tuple[str, ...]]:
    if not totals.completeness.counts["over_budget"]:
        return set()
    numbers = (2 * advice.overflowed_calls(totals, settings, times) > times.calls).nonzero()[0]
    return {tuple(regions.path(int(number))) for number in numbers}


def _can_replay(totals: NodeResult) -> bool:
    """Tell whether a tracer can replay kernels on the job's GPUs, and nothing stood in its way."""
    reported = totals.completeness
    return bool(totals.gpus_used) and any(
        tracer.can_replay and tracer.runtime in reported.gpu_runtimes and reported.gpu_notes <= {name}
        for name, tracer in TRACERS.items()
    )


def _job_facts(totals: NodeResult, settings: AnalysisSettings, warnings: Warnings) -> JobFacts:
    metadata = [one.metadata for one in settings.inputs]
    reported, codes = totals.completeness, [one.get("exit_code") for one in metadata]
    is_complete = completeness.check_complete(reported, metadata, warnings)
    allocated = completeness.check_allocation(reported, metadata, settings.scope, warnings)
    if settings.scope == "allocation":
        is_complete &= reported.nodes >= (allocated or 0)
    is_complete &= not settings.is_running
    work = None if settings.window else completeness.job_work(reported, settings, warnings)
    return JobFacts(
        command="; ".join(dict.fromkeys(shlex.join(one.get("command", [])) for one in metadata)),
        label=next(filter(None, (one.get("label") for one in metadata)), None),
        tags={key: value for one in reversed(metadata) for key, value in one.get("tags", {}).items()},
        running=settings.is_running,
        present_watts=figure(totals.setup.present_watts, totals.total_bases)
        if settings.is_running and totals.setup.present_watts.any() and not settings.window
        else None,
        exit_code=next(filter(None, codes), None if None in codes else 0),
        complete=is_complete,
        succeeded=is_complete and all(not one.get("exit_code") or "ended_itself" in one for one in metadata),
        perturbed=any(one.get("spaced") for one in metadata) or bool(settings.replays.pauses),
        nodes=reported.nodes,
        allocated_nodes=allocated,
        ranks=reported.ranks,
        gpus=len(totals.gpus_used),
        seconds=totals.spans.seconds,
        begin_epoch_seconds=totals.spans[0][0] / 1e9 if totals.spans else None,
        hardware=sorted(totals.hardware),
        work=work,
        work_is_added=bool(work) and not any(one.get("work") or one.get("work_matches") for one in metadata),
        work_unit=next(filter(None, (one.get("work_unit") for one in metadata)), None),
        kernels=None if settings.window else reported.counts["kernels"],
        fences=None if settings.window else reported.counts["fences"],
        fence_seconds=None if settings.window else reported.counts["fence_ns"] / 1e9 / max(reported.ranks, 1),
        kernel_timing=kernel_table.kernel_timing(totals, metadata),
        traced_fraction=kernel_table.traced_fraction(totals.kernels),
    )


def _findings(
    totals: NodeResult,
    settings: AnalysisSettings,
    summary: Summary,
    calls: Calls,
    times: TimeTable,
    regions: RegionTree,
) -> Iterator[Finding]:
    reported, job, gpus = totals.completeness, summary["job"], list(totals.gpu_activity.values())
    savings = Savings(totals.judged, summary)
    yield from host.separate_worlds(savings, reported.separate_worlds)
    yield from host.time_in_mpi(savings, totals.ranks, summary["energy"]["total"])
    # The pauses of a perturbed run leave the GPU under-used, and the ranks out of step.
    if job["perturbed"]:
        return
    yield from hardware.about_gpus(savings, gpus)
    yield from hardware.idle_nodes(savings, totals.idle_nodes, settings.scope == "allocation")
    crowded = list(host.threads(savings, calls))
    # Ranks of different steps or worlds have no common load to balance. Nor does one show without cores.
    numbers = [number for one in reported.launches.values() for number in one.numbers]
    is_one_launch = len(settings.inputs) == 1 and len(set(numbers)) == len(numbers) == len(totals.ranks)
    uneven = []
    if (
        is_one_launch
        and not reported.separate_worlds
        and "too_many_threads" not in [one["code"] for one in crowded]
    ):
        uneven = host.imbalance(savings, totals.ranks, times, regions, job["seconds"] * (1 - START_UP))
    yield from (*crowded, *uneven, *host.reference_blas(savings, calls))
    yield from (
        one
        for one in gpu_waits(savings, calls, gpus, totals.kernels)
        if not (uneven and one["code"] == "gpu_waits_for_mpi")
    )
    yield from host.long_start_up(savings, summary["stages"])
