"""When the job held a node, and when each of its ranks has a share of the node's sensors."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hpcenergy.analysis.intervals import NEVER, Intervals, union_of
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.regions.calls import calls
from hpcenergy.model import roles
from hpcenergy.model.recording import Node, Rank
from hpcenergy.model.slurm import expand_hosts


def running_spans(ranks: Iterable[Rank]) -> Intervals:
    """Return when these ranks held their node: each job step from its first start to its last end."""
    steps: dict[object, list[Rank]] = {}
    for rank in ranks:
        step = roles.launch_of(rank), rank.facts.get("SLURM_JOB_ID"), rank.facts.get("SLURM_STEP_ID")
        steps.setdefault(step, []).append(rank)
    # A rank that was killed at once has still held its node.
    return union_of(
        (min(r.begin_ns for r in step), max(max(r.end_ns, r.begin_ns + 1) for r in step))
        for step in steps.values()
    )


def host_names(node: Node) -> set[str]:
    """Return the names by which a scheduler may know a node."""
    return {
        node.host.partition(".")[0],
        *filter(None, (rank.facts.get("SLURMD_NODENAME") for rank in node.ranks)),
    }


def working_ranks(node: Node, settings: AnalysisSettings) -> list[Rank]:
    """Leave out launchers and watchers, and a script that only starts steps from outside the job."""
    ranks = [rank for rank in node.ranks if not roles.is_bystander(rank)]
    if not all(roles.is_script(rank) and not len(rank.events) + len(rank.gpu_calls) for rank in ranks):
        return ranks
    lists = (settings.inputs[rank.input_index].metadata.get("allocated_hosts", "") for rank in ranks)
    allocated = {host.partition(".")[0] for hosts in lists for host in expand_hosts(hosts)}
    holds_gpu = any(user >= 0 for record in node.sensors for user in record.users)
    return ranks if holds_gpu or allocated & host_names(node) else []


def watched_spans(node: Node, settings: AnalysisSettings) -> Intervals:
    """Return when the node had a watcher while the recorded command ran."""
    found = []
    for rank in (rank for rank in node.ranks if roles.role(rank) == roles.WATCHER):
        metadata = settings.inputs[rank.input_index].metadata
        begin_ns = max(rank.begin_ns, metadata.get("watched_from_ns", 0))
        found.append((begin_ns, min(rank.end_ns, metadata.get("end_epoch_ns", rank.end_ns))))
    return union_of(found)


def held_spans(node: Node, settings: AnalysisSettings) -> Intervals:
    """Return when a node counts in this scope, which may be never."""
    watched = watched_spans(node, settings) if settings.scope == "allocation" else NEVER
    return running_spans(working_ranks(node, settings)).union(watched)


def lives(node: Node, settings: AnalysisSettings) -> list[Intervals]:
    """Return, for each rank, when it has a share.

    A script or a parent has none while its steps or workers run on the node, unless it is in a region itself.
    """
    working = working_ranks(node, settings)
    is_working = set(map(id, working))
    steps = running_spans(rank for rank in working if not roles.is_script(rank))
    workers = union_of((r.begin_ns, r.end_ns) for r in working if roles.role(r) == roles.WORKER)
    found = []
    for rank in node.ranks:
        life = Intervals.of([(rank.begin_ns, rank.end_ns)]) if id(rank) in is_working else NEVER
        if roles.is_script(rank):
            life = life.without(_idle_in(rank, steps.union(workers) if "workers" in rank.facts else steps))
        elif "workers" in rank.facts:
            life = life.without(_idle_in(rank, workers))
        found.append(life)
    return found


def _idle_in(rank: Rank, during: Intervals) -> Intervals:
    """Keep the spans in which a rank had no region open and no kernel running."""
    own, totals = calls(rank), rank.totals[rank.totals["own_ns"] > 0]
    begins = np.sort(np.concatenate([own["begin_ns"], totals["time_ns"], rank.gpu_calls["time_ns"]]))
    ends = np.sort(np.concatenate([own["end_ns"], totals["time_ns"], rank.gpu_calls["end_ns"]]))
    return during.subset(
        np.searchsorted(begins, during.ends) == np.searchsorted(ends, during.begins, "right")
    )
