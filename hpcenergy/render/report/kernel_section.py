"""The table of a job's kernels."""

from __future__ import annotations

from hpcenergy.analysis import amounts
from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.summary import KernelEntry, Summary
from hpcenergy.render.report.page import Section, Table, in_fitting_unit
from hpcenergy.render.text import units
from hpcenergy.render.text.cells import shorten
from hpcenergy.render.text.kernel_table import (
    capped_mark,
    is_extrapolated,
    power_sentences,
    rejection_sentences,
    timing_sentence,
)
from hpcenergy.render.text.known_by import HEADING, known_by, meanings

MOST_KERNELS = 30
#: PyTorch's longest names have about 5,000 characters.
_LONGEST_NAME = 10_000


def _sum_of(rest: list[KernelEntry]) -> KernelEntry:
    """Make one row of several kernels."""
    calls = [one["calls"] for one in rest if one["calls"] is not None]
    shares = [one["share"] for one in rest if one["share"] is not None]
    return KernelEntry(
        name=(name := f"({plural(len(rest), 'smaller kernel')})"),
        display_name=name,
        kind="kernel",
        region=[],
        calls=sum(calls) if len(calls) == len(rest) else None,
        calls_estimated=any(one["calls_estimated"] for one in rest),
        seconds=add_figures([one["seconds"] for one in rest]) or rest[0]["seconds"],
        share=sum(shares) if len(shares) == len(rest) else None,
        watts=None,
        joules=add_figures([one["joules"] for one in rest]),
        joules_per_call=None,
        power_capped=False,
    )


def _row(entry: KernelEntry, summary: Summary) -> list[str]:
    watts = entry["watts"]
    return [
        shorten(entry["display_name"], 120) + capped_mark(entry),
        units.percent(entry["share"]),
        in_fitting_unit(entry["joules"]),
        "~" * is_extrapolated(entry) + amounts.duration(entry["seconds"]["value"]),
        "" if entry["calls"] is None else f"{'~' if entry['calls_estimated'] else ''}{entry['calls']:,}",
        f"{units.power(watts)}\n{units.between(watts, ('W', 1))}".strip() if watts else "",
        in_fitting_unit(entry["joules_per_call"]) if entry["calls"] and entry["joules_per_call"] else "",
        known_by(entry["joules"], summary["energy"]["gpu"]),
    ]


def kernels(summary: Summary) -> list[Section]:
    """List the largest kernels, and all time in which none is known to have run. One row sums the rest."""
    entries = summary["kernels"]
    if not entries:
        return []
    work = [n for n, entry in enumerate(entries) if entry["kind"] in ("kernel", "copy")]
    summed = set(work[MOST_KERNELS:] if len(work) > MOST_KERNELS + 1 else [])
    shown = [entry for n, entry in enumerate(entries) if n not in summed]
    if summed:
        shown.append(_sum_of([entries[n] for n in sorted(summed)]))
    rows = [_row(entry, summary) for entry in shown]
    names = (shorten(entry["name"], _LONGEST_NAME) for entry in shown)
    details = {n: name for n, name in enumerate(names) if name != rows[n][0]}
    notes = [timing_sentence(summary["job"]), "Calls, time and energy are sums over ranks and GPUs."]
    notes.append("Share is of the GPUs' energy. A range stands below its figure.")
    notes += [*meanings(row[-1] for row in rows), *power_sentences(summary), *rejection_sentences(summary)]
    notes += ["Click a name to see it in full."] if details else []
    notes += ["hpcenergy summarize --all lists every kernel."] if summed else []
    header = ["Kernel", "Share", "Energy", "Time", "Calls", "Power", "Per call", HEADING]
    return [Table("GPU kernels", header, rows, " ".join(notes), details=details)]
