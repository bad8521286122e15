"""Warnings about options that had no effect, and regions that are missing or only partly known."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.names import short_name
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.regions.times import TimeTable
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Floats, RegionTree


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


def overflowed_calls(totals: NodeResult, settings: AnalysisSettings, times: TimeTable) -> Floats:
    """Count each region's calls that were kept as totals for want of room."""
    # Between CUPTI's windows, Kokkos kernels are only counted, whatever the room.
    return np.where(settings.regions.is_kokkos_work & bool(totals.kernels.gpus), 0, times.binned_calls)


def check_regions(
    totals: NodeResult, settings: AnalysisSettings, regions: RegionTree, times: TimeTable, warnings: Warnings
) -> None:
    """Warn of regions that are only partly known, and say what to do if there are none."""

    def names(counts: Floats) -> str:
        return some_of([repr(short_name(regions.names[number])[:40]) for number in counts.nonzero()[0]])

    reported, metadata = totals.completeness, [one.metadata for one in settings.inputs]
    has_regions = bool(np.delete(times.calls, settings.regions.mpi_regions).any())
    if times.unclosed.any():
        warnings.add(
            "unclosed", f"Regions left open were closed at their rank's end: {names(times.unclosed)}"
        )
    is_traced = bool(totals.kernels.gpus)
    if binned := int(overflowed_calls(totals, settings, times).sum()):
        cause = (
            "the budget of --max-events" if reported.counts["over_budget"] else "what the sampler could drain"
        )
        message = f"{plural(binned, 'call')} beyond {cause} are kept only as totals"
        advice = "Calls and time are exact; the energy between two totals is shared by time."
        warnings.add("binned", message, advice=advice)
    if totals.gpus_used and times.unfenced.any() and not (is_traced and reported.gpu_notes == {"cupti"}):
        message = f"GPU energy is uncertain in regions that did not wait for the GPU: {names(times.unfenced)}"
        warnings.add("unfenced", message, advice="--fence always makes them wait, which slows the program.")
    has_ranges = "ranges" in reported.noted
    only_host_time = totals.gpus_used and has_regions and not (times.fenced + times.unfenced).any()
    if (has_ranges or only_host_time) and not is_traced and not any(one.get("sync") for one in metadata):
        what = "NVTX or ROCTx ranges" if has_ranges else "Regions"
        message = f"{what} mark the host's time, and the GPU's work may come later"
        warnings.add("not_fenced", message, advice="--sync waits for the GPU at their edges.")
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
