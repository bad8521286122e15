"""Noticing a node whose clock is off, so that the job does not seem to last longer than it did.

The ranks of one launch start and end at about the same time. A node on which both come later than on the
others, or both earlier, is suspect. Where the launcher's own start and end are known, they must agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hpcenergy.analysis.intervals import Intervals, union_of
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import roles
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.roles import Launch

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
    lives = {host: (during[0][0], during[-1][1]) for host, during in on_hosts.items() if during}

    def fits(life: _Span) -> bool:
        return launcher is None or launcher[0] <= life[0] <= life[1] <= launcher[1]

    trusted = sorted(filter(fits, lives.values()), key=sum)
    usual = (ordered := trusted or sorted(lives.values(), key=sum))[(len(ordered) - 1) // 2]
    found = {}
    for host, life in lives.items():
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
        skews = _skews(step.on_hosts, _launchers_span(launch, totals, metadata[launch[0]]))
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
