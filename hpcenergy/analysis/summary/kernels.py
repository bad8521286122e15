"""The summary's kernel table, and what is to be said about how the kernels were timed."""

from __future__ import annotations

import functools

import numpy as np

from hpcenergy.analysis.figures import figure, scaled
from hpcenergy.analysis.kernels.attribute import KernelTotals, Sum
from hpcenergy.analysis.kernels.device import Time
from hpcenergy.analysis.ledger import MARKED, resolution_of
from hpcenergy.analysis.names import display_names, kernel_name
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.regions.totals import TimeTable
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import duration, plural, some_of
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import (
    COPY_KINDS,
    KOKKOS_WORK_KINDS,
    TRACERS,
    Floats,
    RegionTree,
    are_tracers,
)
from hpcenergy.model.results.figure import RESOLUTIONS, Basis, Figure
from hpcenergy.model.results.summary import KernelEntry, KernelKind

_OTHER_ROWS: list[tuple[str, KernelKind, list[Time]]] = [
    ("(idle between kernels)", "idle", [Time.BRIEF_IDLE, Time.LONG_IDLE]),
    ("(before and after the kernels)", "outside", [Time.OUTSIDE]),
    ("(not traced)", "untraced", [Time.UNTRACED, Time.GAP]),
    ("(paused for replays)", "replay", [Time.REPLAY]),
]
#: A trace with gaps is never rounded up to a full one.
_NEARLY_ALL = 0.999
#: Work that was not seen gets a warning if it took this part of the time.
_WORTH_A_WORD = 0.02
#: What the hook notes when it cannot trace: the cause, and the way out.
_FAILURES = {
    "absent": ("libcupti was not found", "Load the CUDA toolkit's module, or give --cupti its path."),
    "version": ("libcupti is not of CUDA 11.8 to 13", "Give --cupti the path of one that is."),
    "refused": ("libcupti would not start", "Give --cupti one that is no newer than the driver."),
    "blind": ("libcupti reported no launch", "Give --cupti one of the program's own CUDA version."),
    "other_tool": ("another profiler wanted CUPTI, so tracing stopped", "Run the two in separate jobs."),
    "no_space": ("/dev/shm had no room", "Free 3 MiB there for each rank."),
    "killed": (
        "a process was killed while CUPTI held its last records",
        "Let it exit; for a pool of workers, call close() and join().",
    ),
    "conditional_graph": ("CUPTI may not report all work of a graph's if and while nodes", ""),
    # No hook notes this one: it stands for a trace of which no part can be used.
    "unusable": (
        "records were lost, or ranks that were not traced shared the GPU throughout",
        "Trace every rank that uses the GPU.",
    ),
}


def kernel_entries(totals: KernelTotals, regions: RegionTree, times: TimeTable) -> list[KernelEntry]:
    """List the kernels and the GPUs' other time, ranked by energy. Kernels of one name have one row."""
    if not totals.gpus:
        return []
    rows: dict[tuple[str, KernelKind], list[int]] = {}
    for number in sorted(totals.launchers):
        kind: KernelKind = "copy" if regions.kinds[number] in COPY_KINDS else "kernel"
        rows.setdefault((kernel_name(regions, number, number), kind), []).append(number)
    entries = []
    for (name, kind), numbers in rows.items():
        if not totals.kernels[[Sum.SECONDS, Sum.CALLS]][:, numbers].any():
            continue  # It ran outside --from and --to.
        entries.append(_entry(name, kind, totals.kernels[:, numbers].sum(axis=1), totals))
        is_kokkos = [regions.kinds[number] in KOKKOS_WORK_KINDS for number in numbers]
        calls = np.where(is_kokkos, times.calls[numbers], totals.kernels[Sum.CALLS, numbers])
        launchers = {
            regions.parents[number] if labelled else region
            for number, labelled in zip(numbers, is_kokkos, strict=True)
            for region in totals.launchers[number]
        }
        entries[-1]["calls"] = round(calls.sum())
        is_extrapolated = totals.kernels[Sum.UNTRACED_CALLS, numbers].any()
        entries[-1]["calls_estimated"] = bool(is_extrapolated and not all(is_kokkos))
        entries[-1]["joules_per_call"] = _per_call(entries[-1])
        entries[-1]["region"] = regions.path(functools.reduce(regions.common_ancestor, launchers))
    for name, kind, columns in _OTHER_ROWS:
        sums = totals.other[:, columns].sum(axis=1)
        if kind in ("idle", "outside") or sums[Sum.SECONDS] > 1e-6 or sums[Sum.VALUE] > 1e-6:
            entries.append(_entry(name, kind, sums, totals))
    names = display_names(entry["name"] for entry in entries)
    for entry in entries:
        entry["display_name"] = names[entry["name"]]
    return sorted(entries, key=lambda entry: (-(entry["share"] or 0), -entry["seconds"]["value"]))


def _per_call(entry: KernelEntry) -> Figure | None:
    joules, watts, calls = entry["joules"], entry["watts"], entry["calls"]
    if not (joules and calls):
        return None
    # Extrapolated calls and time are off together, which leaves the error of the power.
    if entry["calls_estimated"] and watts and watts["value"]:
        return scaled(watts, joules["value"] / watts["value"] / calls)
    return scaled(joules, 1 / calls)


def _joules(sums: Floats, bases: set[Basis], for_power: bool = False) -> Figure:
    """For a power, an error in a kernel's time does not count, as its energy is off by as much."""
    less_error = sums[Sum.TIME_ERROR_JOULES] if for_power else 0
    value, (down, up) = sums[Sum.VALUE], np.maximum(sums[[Sum.DOWN, Sum.UP]] - less_error, 0)
    joules = figure([value, sums[Sum.LOW] - down, sums[Sum.HIGH] + up], bases)
    joules["resolution"] = RESOLUTIONS[
        int(
            resolution_of(
                value,
                *sums[[Sum.FITTED, Sum.REPLAYED, Sum.UNRESOLVED_POWER if for_power else Sum.UNRESOLVED]],
            )
        )
    ]
    return joules


def _entry(name: str, kind: KernelKind, sums: Floats, totals: KernelTotals) -> KernelEntry:
    seconds, error, held = sums[[Sum.SECONDS, Sum.SECONDS_ERROR, Sum.HELD_SECONDS]]
    is_extrapolated = seconds - sums[Sum.TRACED_SECONDS] > MARKED * seconds
    marks: set[Basis] = {"measured", "estimated"} if is_extrapolated else {"measured"}
    time = figure([seconds, max(seconds - error, sums[Sum.TRACED_SECONDS]), seconds + error], marks)
    entry = KernelEntry(
        name=name,
        display_name=name,
        kind=kind,
        region=[],
        calls=None,
        calls_estimated=False,
        seconds=time,
        share=None,
        watts=None,
        joules=None,
        joules_per_call=None,
        power_capped=bool(sums[Sum.CAPPED_SECONDS] > MARKED * held),
    )
    if (bases := totals.bases) and not 0 < seconds <= sums[Sum.UNMETERED_SECONDS]:
        whole = float(totals.kernels[Sum.VALUE].sum() + totals.other[Sum.VALUE, : Time.REPLAY].sum())
        bases = bases | (marks - {"measured"})
        joules = entry["joules"] = _joules(sums, bases)
        if kind != "replay":
            entry["share"] = joules["value"] / whole if whole else 0.0
        if held > 0:
            watts = entry["watts"] = scaled(_joules(sums, bases, for_power=True), float(1 / held))
            watts["high"] = max(min(watts["high"], float(totals.most_watts)), watts["value"])
    if kind in ("kernel", "copy", "idle"):
        # It may have had any of the time that was not traced.
        unknown = totals.other[:, [Time.UNTRACED, Time.GAP]].sum(axis=1)
        for one, row in ((time, Sum.SECONDS), (entry["joules"], Sum.VALUE)):
            if one:
                one["high"] += max(float(unknown[row]), 0)
    return entry


def traced_fraction(totals: KernelTotals) -> float | None:
    """Return the traced part of the kernels' time. Time of which nothing is known counts as theirs."""
    unknown = totals.other[Sum.SECONDS, [Time.UNTRACED, Time.GAP]].sum()
    whole = totals.kernels[Sum.SECONDS].sum() + unknown
    if not (totals.gpus and whole):
        return None
    traced = totals.kernels[Sum.TRACED_SECONDS].sum()
    is_extrapolated = totals.kernels[Sum.SECONDS].sum() - traced > 1e-6
    return float(min(traced / whole, _NEARLY_ALL if is_extrapolated else 1))


def kernel_timing(totals: NodeResult, metadata: list[JobMetadata]) -> str | None:
    """Name the tracer that timed the kernels, or else say "fences" if the host timed them."""
    if totals.kernels.gpus:
        return min(TRACERS.keys() & totals.completeness.gpu_notes, default=next(iter(TRACERS)))
    is_asked = any(one.get("kernels") and one.get("fence") != "never" for one in metadata)
    return "fences" if is_asked and totals.completeness.counts["kernels"] else None


def check_tracing(totals: NodeResult, regions: RegionTree, times: TimeTable, warnings: Warnings) -> None:
    """Warn of what could not be traced, and of fences that a graph's capture ruled out."""
    notes, kernels = totals.completeness.gpu_notes, totals.kernels
    if are_tracers(notes) and totals.gpus_used and not kernels.gpus:
        notes = kernels.losses or {"unusable" if kernels.has_calls else "blind"}
    for status in sorted((notes | kernels.losses) & _FAILURES.keys()):
        cause, advice = _FAILURES[status]
        if kernels.gpus:
            result = "Some kernels were not traced"
        else:
            result = (
                "Kokkos kernels were fenced"
                if totals.completeness.counts["fences"]
                else "No kernel was traced"
            )
        warnings.add("not_traced", f"{result}: {cause}", advice=advice)
    if missed := sorted(n for n in kernels.never_traced if regions.kinds[n] in KOKKOS_WORK_KINDS):
        names = some_of(list(dict.fromkeys(repr(regions.names[number][:40]) for number in missed)))
        message = (
            "Some Kokkos kernels or copies ran only while tracing was off, so they have no row: "
            f"{plural(int(times.calls[missed].sum()), 'call')} of {names}"
        )
        warnings.add("never_traced", message, advice="--all-kernels traces every call.")
    least = _WORTH_A_WORD * (kernels.kernels[Sum.SECONDS].sum() + kernels.other[Sum.SECONDS].sum())
    between, unreported = kernels.unseen_seconds
    if between > least:
        message = f"{duration(between)} of GPU work between tracing windows was unlike any traced work"
        warnings.add("unseen_work", message, advice="--all-kernels traces every call.")
    if unreported > least and not kernels.is_shared:
        message = f"For {duration(unreported)} a GPU drew the power of work, but CUPTI reported no kernel"
        advice = "That can be a CUDA graph's conditional node, or another process."
        warnings.add("unseen_work", message, advice=advice)
    if "graph_capture" in totals.completeness.noted:
        message = "--sync left out its fences wherever they might have broken the capture of a CUDA graph"
        warnings.add(
            "graph_capture", message, advice="--kernels gives regions their GPU energy without them."
        )
