"""The table of a job's kernels, and the sentence on how they were timed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.summary.efficiency import matches
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Figure, Resolution
from hpcenergy.model.results.summary import JobFacts, KernelEntry, Summary
from hpcenergy.render.text import units
from hpcenergy.render.text.cells import shorten
from hpcenergy.render.text.grids import Grid
from hpcenergy.render.text.json_csv import value_of
from hpcenergy.render.text.known_by import HEADING, known_by
from hpcenergy.render.text.region_table import MOST_ROWS, SMALL, View, sort_key

_MOST_REJECTIONS = 4
_CAPPED = " [cap]"
_WORTH_A_WORD = 0.02
#: So few seconds that were not traced are not worth a row.
_MOMENT = 0.002
#: A traced part above this is all of it, but for rounding.
_ALL = 0.9995


def timing_sentence(job: JobFacts) -> str:
    """Say which way the kernels were timed, or nothing if they were not."""
    if job["kernel_timing"] != "cupti":
        return "Kokkos kernels were timed on the host, with fences." if job["kernel_timing"] else ""
    traced = job["traced_fraction"] or 0.0
    if traced > _ALL:
        return "CUPTI traced every kernel on the GPU."
    return f"CUPTI traced {traced:.{0 if 0.095 < traced < 0.99 else 1}%} of the kernels' time on the GPU."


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
    if _share(one for one in unresolved if not _is(one["watts"], "replayed")) < _WORTH_A_WORD:
        return sentences
    if agreement or summary["replay"]:
        return sentences
    return [*sentences, "To measure the power of such kernels, run the program once with --replay."]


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


def capped_mark(entry: KernelEntry) -> str:
    return _CAPPED * entry["power_capped"]


def is_extrapolated(entry: KernelEntry) -> bool:
    return entry["seconds"].get("basis", "measured") != "measured"


def _row(name: str, entries: list[KernelEntry], summary: Summary) -> list[str]:
    """Write one row or several as one. As in the job's total, unmeasured GPUs add no energy."""
    one = entries[0] if len(entries) == 1 else None
    joules = add_figures([entry["joules"] for entry in entries], skip_unknown=True)
    shares = [entry["share"] for entry in entries if entry["share"] is not None]
    calls = [entry["calls"] for entry in entries if entry["calls"] is not None]
    return [
        name,
        units.percent(sum(shares) if shares else None),
        units.energy(joules),
        "~" * any(map(is_extrapolated, entries))
        + wording.duration(sum(entry["seconds"]["value"] for entry in entries)),
        "~" * any(entry["calls_estimated"] for entry in entries) + f"{sum(calls):,}" if calls else "",
        units.power(one["watts"]) if one else "",
        units.energy(one["joules_per_call"]) if one and calls else "",
        known_by(joules, summary["energy"]["gpu"]),
    ]


def kernel_grid(summary: Summary, view: View) -> list[Grid]:
    """Give the table, in which the smaller kernels have one row together."""
    entries = [
        one
        for one in summary["kernels"]
        if not view.filter or matches(view.filter, one["name"], one["display_name"])
    ]
    kernels = [entry for entry in entries if entry["calls"] is not None]
    least = 0 if view.filter else SMALL
    smaller = [
        one
        for n, one in enumerate(kernels)
        if n >= MOST_ROWS or (n and one["share"] is not None and one["share"] < least)
    ]
    smaller = smaller if len(smaller) > 1 and not view.show_all else []
    moments = [one for one in entries if one["kind"] == "untraced" and one["seconds"]["value"] < _MOMENT]
    left_out = set() if view.show_all else set(map(id, smaller + moments))
    shown = [entry for entry in entries if id(entry) not in left_out]
    if view.sort != "energy":
        shown.sort(
            key=lambda one: sort_key(
                view,
                value_of(one["joules"]) or 0,
                one["seconds"]["value"],
                one["calls"] or 0,
                one["display_name"],
            )
        )
    rows = [["Kernel", "Share", "Energy", "Time", "Calls", "Power", "Per call", HEADING]]
    rows += [_row(one["display_name"] + capped_mark(one), [one], summary) for one in shown]
    rows += [_row(f"({plural(len(smaller), 'smaller kernel')})", smaller, summary)] if smaller else []
    # Without replays, a call's energy mostly only follows its time.
    if not any(_is(entry["watts"], "replayed") for entry in kernels):
        rows = [[*row[:-2], row[-1]] for row in rows]
    return [Grid(rows, 1, 1, ["Calls", "Time"])] if entries else []
