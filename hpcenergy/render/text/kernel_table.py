"""The table of a job's kernels, and the sentences on how their times and powers are known."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import joule_unit
from hpcenergy.api.columns import kernel_rows, marks, with_range
from hpcenergy.model.recording import TRACERS
from hpcenergy.model.results.figure import Figure, Resolution
from hpcenergy.model.results.summary import JobFacts, KernelEntry, Summary
from hpcenergy.render.text.cells import shorten, value_of
from hpcenergy.render.text.grids import (
    CALLS,
    ENERGY,
    KNOWN_BY,
    POWER,
    SHARE,
    TIME,
    Column,
    Table,
    as_csv,
    folded,
)
from hpcenergy.render.text.region_table import SMALL, View

_MOST_REJECTIONS = 4
_CAPPED = " [cap]"
_WORTH_A_WORD = 0.02
#: So few seconds that were not traced are not worth a row.
_MOMENT = 0.002
#: A traced part above this is all of it, but for rounding.
_ALL = 0.9995

_COLUMNS = [
    Column("Kernel", lambda row: row["name"] + (_CAPPED if row.get("power_capped") else ""), is_text=True),
    *(SHARE, ENERGY, TIME, CALLS, POWER),
    Column("Per call", lambda row: row.get("joules_per_call", "") if row["calls"] else "", joule_unit),
    KNOWN_BY,
]
_CSV_FIELDS = [
    *("name", "kind", "region", "calls", "calls_estimated", *with_range("seconds"), "share"),
    *(*with_range("watts", "joules"), "basis", "resolution", "joules_per_call", "power_capped"),
]


def timing_sentence(job: JobFacts) -> str:
    """Say which way the kernels were timed, or nothing if they were not."""
    if not (tracer := TRACERS.get(job["kernel_timing"] or "")):
        return "Kokkos kernels were timed on the host, with fences." if job["kernel_timing"] else ""
    traced = job["traced_fraction"] or 0.0
    if traced > _ALL:
        return f"{tracer.title} traced every kernel on the GPU."
    digits = 0 if 0.095 < traced < 0.99 else 1
    return f"{tracer.title} traced {traced:.{digits}%} of the kernels' time on the GPU."


def _is(figure: Figure | None, resolution: Resolution) -> bool:
    return figure is not None and figure["resolution"] == resolution


def _share(entries: Iterable[KernelEntry]) -> float:
    return sum(one["share"] or 0 for one in entries)


def agreement_sentence(summary: Summary) -> str:
    """Say how much the replays stand for and how well they predict the job, or nothing if there are none."""
    facts = summary["replay"]
    if not (facts and facts["replayed_fraction"]):
        return ""
    sentence = f"Replays give the power of {facts['replayed_fraction']:.0%} of the kernels' time."
    if not ((predicted := facts["predicted_watts"]) and (measured := facts["measured_watts"])):
        return f"{sentence} That is too little to check them against the measured power."
    return (
        f"{sentence} They predict {predicted:.0f} W for the loop, and {measured:.0f} W was measured "
        f"({predicted / measured - 1:+.1%}). The figures are scaled to the measured energy."
    )


def power_sentences(summary: Summary) -> list[str]:
    """Say how the kernels' powers are known, and what the figures of unresolved ones are if they matter."""
    entries, agreement = summary["kernels"], agreement_sentence(summary)
    sentences = [agreement] if agreement else []
    if any(one["power_capped"] for one in entries):
        sentences.append(
            f"A kernel with{_CAPPED} met the GPU's power cap in its replay, so it may draw more."
        )
    limit = max(summary["setup"]["gpu_limits_watts"], default=math.inf)
    if any(_is(one["watts"], "replayed") and (value_of(one["watts"]) or 0) > limit for one in entries):
        sentences.append(
            f"A short kernel can draw more than the GPU's limit of {limit:g} W, which holds only on average."
        )
    unresolved = [one for one in entries if _is(one["joules"], "unresolved")]
    if _share(one for one in unresolved if _is(one["watts"], "replayed")) >= _WORTH_A_WORD:
        sentences.append(
            "Some kernels have a known power, "
            "but too few of their calls were traced; --all-kernels traces all."
        )
    unknown = _share(one for one in unresolved if not _is(one["watts"], "replayed"))
    if unknown >= _WORTH_A_WORD and not summary["replay"]:
        sentences.append("To measure the power of such kernels, run the program once with --replay.")
    return sentences


def rejection_sentences(summary: Summary) -> list[str]:
    """Say why the largest unresolved kernels whose replays were rejected have no power."""
    rejected = {one["name"] for one in summary["replay"]["rejected"]} if summary["replay"] else set()
    sentences = [
        f"{shorten(one['display_name'], 60)}: {one['advice']}"
        for one in summary["kernels"]
        if "advice" in one and one["name"] in rejected
    ]
    if len(sentences) > _MOST_REJECTIONS:
        sentences[_MOST_REJECTIONS:] = ["More replays were rejected; --format json lists them all."]
    return sentences


def whole_of_shares(summary: Summary) -> str:
    """Name the energy that the kernels' shares are of."""
    has_replays = any(one["kind"] == "replay" for one in summary["kernels"])
    return "the GPU energy without the replays" if has_replays else "the GPU energy"


def kernel_table(summary: Summary, view: View) -> list[Table]:
    """Give the table, in which the smaller kernels have one row together."""
    rows = [row for row in kernel_rows(summary) if view.wants(row["full_name"], row["name"])]
    kernels = [row for row in rows if row["calls"] is not None]
    least, most = 0 if view.filter or view.show_all else SMALL, view.most or len(kernels)
    smaller = [
        row
        for n, row in enumerate(kernels)
        if n >= most or (n and row["share"] is not None and row["share"] < least)
    ]
    smaller = smaller if len(smaller) > 1 else []
    moments = [row for row in rows if row["kind"] == "untraced" and row["seconds"]["value"] < _MOMENT]
    left_out = set(map(id, smaller if view.show_all else smaller + moments))
    shown = [row for row in rows if id(row) not in left_out]
    if view.sort != "energy":
        shown.sort(
            key=lambda row: view.sort_key(
                value_of(row["joules"]) or 0, row["seconds"]["value"], row["calls"] or 0, row["name"]
            )
        )
    if smaller:
        shown.append(
            folded(smaller, "kernel") | {"seconds": add_figures([row["seconds"] for row in smaller])}
        )
    notes = [f"A kernel's share is of {whole_of_shares(summary)}." if summary["energy"]["gpu"] else ""]
    if max(summary["job"]["ranks"], summary["job"]["gpus"]) > 1:
        notes.append("Its calls, time and energy are sums over ranks and GPUs.")
    notes += [timing_sentence(summary["job"]), *power_sentences(summary)]
    # Without replays, a call's energy mostly only follows its time.
    has_replays = any(_is(row["watts"], "replayed") for row in kernels)
    spare = ["Calls", "Time"] if has_replays else ["Per call", "Calls", "Time"]
    return [Table("GPU kernels", _COLUMNS, shown, notes, spare)] if rows else []


def csv(summary: Summary) -> str:
    """Write every row with its full name. Without an energy, the marks are those of its time."""
    rows = kernel_rows(summary)
    return as_csv(
        _CSV_FIELDS,
        (row | marks(row["joules"] or row["seconds"]) | {"name": row["full_name"]} for row in rows),
    )
