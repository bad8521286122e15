"""Warnings about options and regions, and what would resolve a region's energy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.names import short_name
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.regions.timeline import UNFENCED_CALLS
from hpcenergy.analysis.regions.totals import TimeTable
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import (
    KOKKOS_WORK_KINDS,
    MPI_KIND,
    TRACERS,
    Floats,
    Mask,
    RegionTree,
)
from hpcenergy.model.results.summary import JobFacts, RegionEntry


def check_options(totals: NodeResult, settings: AnalysisSettings, warnings: Warnings) -> None:
    """Warn of options that had no effect."""
    wants_mpi = any(one.metadata.get("mpi") for one in settings.inputs)
    if wants_mpi and all(rank.mpi_seconds is None for rank in totals.ranks):
        advice = (
            "It cannot see into a container."
            if totals.completeness.containers
            else "If the program makes such calls, check that nothing in front of it clears LD_PRELOAD or "
            "the environment, and that it loads MPI as a shared library."
        )
        warnings.add("no_mpi", "--mpi saw no MPI call", advice=advice)
    if "old_kokkos" in totals.completeness.noted:
        message = "Kokkos regions were not recorded, as a tool might abort or slow this old Kokkos"
        advice = "If the program has no Kokkos tool of its own, give --old-kokkos."
        warnings.add("old_kokkos", message, advice=advice)
    for entry in (entry for one in settings.inputs for entry in one.gpus or []):
        if entry not in ("all", "none", *totals.matched_entries):
            warnings.add("no_such_gpu", "--gpus names a GPU that no node has", entry)


_WAIT = "Record with --sync --fence always, which waits at their edges and may slow the program."


def may_be_ahead(region: RegionEntry) -> bool:
    """Tell whether a region's GPU energy is only the share of its time on the host."""
    return region["unfenced"] > UNFENCED_CALLS * region["calls"]


def overflowed_calls(totals: NodeResult, settings: AnalysisSettings, times: TimeTable) -> Floats:
    """Count each region's calls that were kept as totals for want of room."""
    # Between CUPTI's windows, Kokkos kernels are only counted, whatever the room.
    return np.where(settings.regions.is_kokkos_work & bool(totals.kernels.gpus), 0, times.binned_calls)


def check_regions(
    totals: NodeResult, settings: AnalysisSettings, regions: RegionTree, times: TimeTable, warnings: Warnings
) -> None:
    """Warn of regions that are only partly known, and say what to do if there are none."""

    def names(counts: Floats | Mask) -> str:
        return some_of([repr(short_name(regions.names[number])[:40]) for number in counts.nonzero()[0]])

    reported, metadata = totals.completeness, [one.metadata for one in settings.inputs]
    has_regions = bool(np.delete(times.calls, settings.regions.mpi_regions).any())
    if times.unclosed.any():
        warnings.add(
            "unclosed", f"Regions left open were closed at their rank's end: {names(times.unclosed)}"
        )
    if binned := int(overflowed_calls(totals, settings, times).sum()):
        cause = (
            "the budget of --max-events" if reported.counts["over_budget"] else "what the sampler could drain"
        )
        message = f"{plural(binned, 'call')} beyond {cause} are kept only as totals"
        advice = "Calls and time are exact; the energy between two totals is shared by time."
        warnings.add("binned", message, advice=advice)
    if (ahead := times.unfenced > UNFENCED_CALLS * times.calls).any():
        message = f"These regions did not wait for the GPU, so their work may have run later: {names(ahead)}"
        warnings.add("unfenced", message, advice=_WAIT)
    if reported.counts["kernels"] and not has_regions:
        message = f"The program ran {plural(reported.counts['kernels'], 'Kokkos kernel')} and has no regions"
        warnings.add("kernels_only", message, advice="Record with --kernels to see each kernel's energy.")
    elif not reported.has_events and reported.noted.isdisjoint({"kokkos_interface", "gpu_trace"}):
        _explain_silence(totals, metadata, warnings)


def _explain_silence(totals: NodeResult, metadata: list[JobMetadata], warnings: Warnings) -> None:
    reported = totals.completeness
    if reported.containers:
        message = (
            f"No region arrived from inside {some_of(sorted(reported.containers))}; the total is not affected"
        )
        advice = (
            "If the program has regions, bind in $HPCENERGY_HOOK and the folder of $HPCENERGY_RANK_FILE, "
            "pass both variables on, and set KOKKOS_TOOLS_LIBS and NVTX_INJECTION64_PATH to the first."
        )
        warnings.add("container", message, advice=advice)
    elif not any(one.get("imported") for one in metadata):
        advice = "To divide the run, use --phase when recording, or --from and --to."
        if totals.gpus_used and not any(one.get("kernels") for one in metadata):
            advice = "Record with --kernels to see the kernels of any CUDA program."
        warnings.add("no_events", "The program marked no regions", advice=advice)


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
        if may_be_ahead(region):
            region["advice"] = _WAIT
        else:
            region["advice"] = _remedy(region, recorded)
            # The table of kernels says why these are unresolved.
            if recorded.job["kernel_timing"] in TRACERS and region["kind"] in KOKKOS_WORK_KINDS:
                continue
            names.setdefault(region["advice"], []).append(repr(region["display_name"][:40]))
    for remedy, some in names.items():
        warnings.add(
            "unresolved", f"GPU energy is unresolved in {some_of(list(dict.fromkeys(some)))}", advice=remedy
        )
