"""What would resolve the regions whose GPU energy is unresolved."""

from __future__ import annotations

from typing import NamedTuple

from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import some_of
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, MPI_KIND
from hpcenergy.model.results.summary import JobFacts, RegionEntry

#: With fewer calls than this, it is the noise that leaves a region unresolved.
_ENOUGH_CALLS = 100
#: Even spaced out, a kernel this brief hardly shows in a reading.
_TOO_BRIEF_SECONDS = 0.001
_MOSTLY_TRACED = 0.8


class Recorded(NamedTuple):
    """How the job was recorded, as far as the advice depends on it."""

    job: JobFacts
    #: As in ``NodeResult``.
    responses: set[str]
    is_spaced: bool
    can_replay: bool
    has_replays: bool
    #: The paths of the regions whose calls were mostly kept as totals, once the budget of events was spent.
    past_budget: set[tuple[str, ...]]


def _remedy(region: RegionEntry, recorded: Recorded) -> str:
    job, responses, spaced, can_replay, has_replays, past_budget = recorded
    calls = region["calls"] / region["ranks"]
    if tuple(region["path"]) in past_budget:
        return "Most of their calls came after the limit on events: record with a larger --max-events."
    if has_replays and (job["traced_fraction"] or 1) >= _MOSTLY_TRACED:
        return "The replays stand for too little of their time, or it is too little time to measure."
    if can_replay and not has_replays and calls >= _ENOUGH_CALLS and region["gpu_seconds"] != 0:
        return "They are too short to measure in place. Run the program once with --replay."
    if "prior" in responses:
        return "Run hpcenergy calibrate once on this kind of GPU, and record again."
    if "unknown" in responses:
        return "The sensor's response is not known, so only longer regions can be resolved."
    if calls < _ENOUGH_CALLS:
        return "Run for longer, so that they are called more often."
    if region["seconds"] / calls < _TOO_BRIEF_SECONDS:
        return "They last under a millisecond: use a larger problem, or a region around several."
    if (job["traced_fraction"] or 1) < _MOSTLY_TRACED:
        return "Too little was traced: record with --all-kernels."
    if spaced and "default" in responses:
        return "Run hpcenergy calibrate on this GPU and record again, for longer if you can."
    if spaced:
        return "Run for longer, or use a larger problem."
    if region["kind"] == "region":
        return (
            "They always run in the same order, "
            "so the sensor cannot tell them apart. Use a region around several."
        )
    return "They always run in the same order. To tell them apart, record once with --kernels --spaced."


def advise(regions: list[RegionEntry], recorded: Recorded, warnings: Warnings) -> None:
    """Give each region whose GPU energy is unresolved its ``advice``, and warn once for each remedy."""
    unresolved = [
        (figure["value"], region)
        for region in regions
        if region["calls"] and region["kind"] != MPI_KIND
        if (figure := region["energy"]["gpu"] or region["energy"]["combined"])
        if figure["resolution"] == "unresolved"
    ]
    names: dict[str, list[str]] = {}
    for _, region in sorted(unresolved, key=lambda pair: -pair[0]):
        if region["unfenced"]:
            region["advice"] = "Record with --fence always."
        else:
            region["advice"] = _remedy(region, recorded)
            # The table of kernels says why these are unresolved.
            if recorded.job["kernel_timing"] == "cupti" and region["kind"] in KOKKOS_WORK_KINDS:
                continue
            names.setdefault(region["advice"], []).append(repr(region["path"][-1][:40]))
    for remedy, some in names.items():
        warnings.add(
            "unresolved", f"GPU energy is unresolved in {some_of(list(dict.fromkeys(some)))}", advice=remedy
        )
