"""The summary's list of steps, and Slurm's numbers for them and for the job."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from hpcenergy.analysis import spans
from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.node.completeness import LaunchRanks
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.steps import StepTotals
from hpcenergy.model import roles
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import OutsideSteps, SlurmJob, StepEntry


def _joules(step: StepTotals) -> Figure | None:
    return figure(step.joules.clip(0), step.bases) if step.bases else None


def _only(values: set[str | None]) -> str | None:
    known = values - {None}
    return known.pop() if len(known) == 1 else None


def _job_id(launch: LaunchRanks, metadata: JobMetadata) -> str | None:
    """Prefer the wrapper's, as the components of a heterogeneous job each have an id of their own."""
    return ("slurm" in metadata and metadata["slurm"]["job_id"]) or min(launch.slurm_jobs, default=None)


def step_entries(totals: NodeResult, metadata: Sequence[JobMetadata], only_counted: bool) -> list[StepEntry]:
    """List the launches in the order of their start. A script that makes launches is none itself."""
    entries = []
    for (index, name), launch in totals.completeness.launches.items():
        is_step = roles.is_step((index, name))
        if not (launch.command if is_step else launch.ranks):
            continue
        step = totals.steps.get((index, name), StepTotals())
        if only_counted and not step.spans:
            continue
        during = step.spans or [launch.launcher_span]
        is_srun = launch.is_srun or (not is_step and metadata[index].get("launcher") in ("srun", "exec"))
        command = launch.command or shlex.join(metadata[index].get("command", []))
        entries.append(
            StepEntry(
                command=command,
                program=launch.runs or ", ".join(sorted(launch.programs)) or command,
                slurm_job_id=_job_id(launch, metadata[index]),
                slurm_step_id=_only({*launch.slurm_steps}) if is_srun else None,
                begin_epoch_seconds=during[0][0] / 1e9,
                seconds=spans.seconds(during),
                nodes=len(launch.hosts),
                ranks=launch.ranks,
                gpus=len(step.gpus),
                joules=_joules(step),
            )
        )
    return sorted(entries, key=lambda entry: (entry["begin_epoch_seconds"], entry["command"]))


def outside_steps(totals: NodeResult, scope: str) -> OutsideSteps | None:
    """Return what no step has, or None if a job in the default scope is nothing but its steps."""
    if scope == "job" and not any(map(roles.is_step, totals.completeness.launches)):
        return None
    in_steps = spans.union(span for key, step in totals.steps.items() if key for span in step.spans)
    rest = totals.steps.get(None, StepTotals())
    return OutsideSteps(seconds=spans.seconds(spans.without(totals.spans, in_steps)), joules=_joules(rest))


def slurm_job(steps: list[StepEntry], metadata: Sequence[JobMetadata]) -> SlurmJob | None:
    """Return the Slurm job that all of the files come from, if there is one."""
    ids = [one["slurm"] for one in metadata if "slurm" in one]
    job_id = _only({*(one["job_id"] for one in ids), *(step["slurm_job_id"] for step in steps)})
    if job_id is None:
        return None
    restarts = _only({one["restart_count"] or "0" for one in ids if one["job_id"]})
    return SlurmJob(
        job_id=job_id,
        array_job_id=_only({one["array_job_id"] for one in ids}),
        array_task_id=_only({one["array_task_id"] for one in ids}),
        restart_count=int(restarts) if restarts and restarts.isdecimal() else None,
    )
