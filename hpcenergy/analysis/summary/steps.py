"""Each step's time and energy, on one clock, and the energy that no step has.

A node whose clock is off would make the job seem to last longer than it did, so such nodes are looked for.
The ranks of one launch start and end at about the same time. A node on which both come later than on the
others, or both earlier, is suspect. The launcher's own start and end must bear that out. Where those are
unknown, the node may really have run later, unless its ranks were in one MPI world with the others.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.intervals import Intervals, merge_into, union_of
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.lives import running_spans
from hpcenergy.analysis.occupancy import Occupancy, divide
from hpcenergy.analysis.summary.completeness import LaunchRanks
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import roles
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Floats, Rank
from hpcenergy.model.results.figure import Basis, Figure
from hpcenergy.model.results.summary import OutsideSteps, SlurmJob, StepEntry
from hpcenergy.model.roles import Launch
from hpcenergy.model.sensor import SensorKey, job_key

if TYPE_CHECKING:
    from hpcenergy.analysis.node.result import NodeResult


@dataclass
class StepTotals:
    """Joules are an array of value, low and high."""

    spans: Intervals = field(default_factory=Intervals.of)
    #: The same on each host, by its own clock.
    on_hosts: dict[str, Intervals] = field(default_factory=dict)
    gpus: set[SensorKey] = field(default_factory=set)
    joules: Floats = field(default_factory=lambda: np.zeros(3))
    bases: set[Basis] = field(default_factory=set)

    def merge(self, other: StepTotals) -> None:
        self.spans = self.spans.union(other.spans)
        merge_into(self.on_hosts, other.on_hosts)
        self.gpus |= other.gpus
        self.joules = self.joules + other.joules
        self.bases |= other.bases


def step_totals(energy: NodeEnergy) -> dict[Launch | None, StepTotals]:
    """Divide each sensor among the steps that use it, by their ranks. What is left has the key None."""
    ranks = energy.node.ranks
    keys = [None if roles.is_script(rank) else roles.launch_of(rank) for rank in ranks]
    members: dict[Launch, list[Rank]] = {}
    for key, rank, life in zip(keys, ranks, energy.lives, strict=True):
        if key and (life or "workers" in rank.facts):
            members.setdefault(key, []).append(rank)
    during = {key: running_spans(own) for key, own in members.items()}
    found: dict[Launch | None, StepTotals] = {
        key: StepTotals(own, {energy.node.host: own}) for key, own in during.items()
    }
    found[None] = StepTotals(energy.spans.without(*during.values()))
    for gpu, use in energy.uses.items():
        for key in {keys[position] for position in use.ranks} & found.keys():
            found[key].gpus.add(job_key(energy.node.host, gpu))

    steps, places = list(found.values()), {key: place for place, key in enumerate(found)}
    for one in energy.contributions:
        # Each of a step's ranks holds the part for all of the step's time.
        held = Intervals.joined(
            (during[key] if key in members else energy.lives[n]).labelled(places[key])
            for n, key in ((n, keys[n]) for n in one.ranks)
            if key in places
        )
        shares = divide(one.curve, Occupancy.of(energy.seconds(held), len(steps)))
        # The range of a sensor's whole time also allows for its edges.
        whole = one.curve.during(energy.seconds(one.spans))
        shares += np.outer(one.joules - whole, shares[0] / max(whole[0], 1e-30))
        shares[:, places[None]] += one.joules - shares.sum(axis=1)
        for place in {places[None], *held.labels.tolist()}:
            steps[place].joules += shares[:, place]
            steps[place].bases |= one.curve.bases
    return found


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
        if not (launch.launcher if is_step else launch.ranks):
            continue
        step = totals.steps.get((index, name), StepTotals())
        if only_counted and not step.spans:
            continue
        during = step.spans or Intervals.of([launch.launcher_span])
        is_srun = (launch.launcher if is_step else metadata[index]).get("launcher") in ("srun", "exec")
        command = launch.launcher.get("command") or shlex.join(metadata[index].get("command", []))
        entries.append(
            StepEntry(
                command=command,
                program=launch.launcher.get("runs") or ", ".join(sorted(launch.programs)) or command,
                slurm_job_id=_job_id(launch, metadata[index]),
                slurm_step_id=_only({*launch.slurm_steps}) if is_srun else None,
                begin_epoch_seconds=during[0][0] / 1e9,
                seconds=during.seconds,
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
    in_steps = union_of(span for key, step in totals.steps.items() if key for span in step.spans)
    rest = totals.steps.get(None, StepTotals())
    return OutsideSteps(seconds=totals.spans.without(in_steps).seconds, joules=_joules(rest))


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


_LEAST_NS = 250_000_000
_Span = tuple[int, int]


def _launchers_span(launch: Launch, totals: NodeResult, metadata: JobMetadata) -> _Span | None:
    if roles.is_step(launch):
        return span if any(span := totals.completeness.launches[launch].launcher_span) else None
    if "begin_epoch_ns" in metadata and "end_epoch_ns" in metadata:
        return metadata["begin_epoch_ns"], metadata["end_epoch_ns"]
    return None


def _skews(on_hosts: dict[str, Intervals], launcher: _Span | None) -> dict[str, int]:
    """Return by how much each host's clock is ahead, for those that are off."""
    spans = {host: (during[0][0], during[-1][1]) for host, during in on_hosts.items() if during}

    def fits(life: _Span) -> bool:
        return launcher is None or launcher[0] <= life[0] <= life[1] <= launcher[1]

    trusted = sorted(filter(fits, spans.values()), key=sum)
    usual = (ordered := trusted or sorted(spans.values(), key=sum))[(len(ordered) - 1) // 2]
    found = {}
    for host, life in spans.items():
        low, high = sorted((life[0] - usual[0], life[1] - usual[1]))
        skew_ns = max(low, 0) + min(high, 0)
        # If no node fits, the launcher's own clock is off, and only its duration says anything.
        together_ns = max(life[1], usual[1]) - min(life[0], usual[0])
        is_borne_out = launcher is None or (
            not fits(life) if trusted else together_ns > launcher[1] - launcher[0]
        )
        if abs(skew_ns) > _LEAST_NS and is_borne_out:
            found[host] = skew_ns
    return found


def without_skew(totals: NodeResult, metadata: Sequence[JobMetadata], warnings: Warnings) -> NodeResult:
    """Return a job's result with the times of the job and of its steps on one clock."""
    steps, is_moved = dict(totals.steps), False
    for launch, step in totals.steps.items():
        reported = totals.completeness.launches.get(launch) if launch else None
        if not (launch and reported and reported.size > 1 and len(step.on_hosts) > 1):
            continue
        launcher = _launchers_span(launch, totals, metadata[launch[0]])
        skews = _skews(step.on_hosts, launcher) if launcher or reported.joined else {}
        for host, skew_ns in skews.items():
            is_moved, place = True, f"{host} by {skew_ns / 1e9:+.1f} s"
            advice = "The job's duration allows for that; timelines and exports do not."
            warnings.add("clock_skew", "A node's clock seems to differ from the others'", place, advice)
        moved = (
            (begin - skews.get(host, 0), end - skews.get(host, 0))
            for host, during in step.on_hosts.items()
            for begin, end in during
        )
        steps[launch] = replace(step, spans=union_of(moved))
    if not is_moved:
        return totals
    return replace(
        totals, steps=steps, spans=union_of(span for step in steps.values() for span in step.spans)
    )
