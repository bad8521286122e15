"""The report of one job."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import number, plural, some_of
from hpcenergy.api.series import JobTimeline
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, Figure, Rate
from hpcenergy.model.results.summary import KernelEntry, Summary
from hpcenergy.render.report import plots
from hpcenergy.render.report.job_plots import flame, rank_spread, top_consumers
from hpcenergy.render.report.page import (
    Headline,
    Page,
    Section,
    Table,
    headline,
    in_fitting_unit,
    messages,
)
from hpcenergy.render.report.timeline_plot import timeline
from hpcenergy.render.text import answer, notes, units
from hpcenergy.render.text.cells import shorten
from hpcenergy.render.text.grids import Grid
from hpcenergy.render.text.kernel_table import (
    capped_mark,
    is_extrapolated,
    power_sentences,
    rejection_sentences,
    timing_sentence,
)
from hpcenergy.render.text.known_by import HEADING, known_by, meanings
from hpcenergy.render.text.region_table import (
    View,
    phase_grid,
    ranked,
    region_row,
    region_weight,
    summed,
    told_apart,
)
from hpcenergy.render.text.step_table import step_grid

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
        "~" * is_extrapolated(entry) + wording.duration(entry["seconds"]["value"]),
        "" if entry["calls"] is None else f"{'~' if entry['calls_estimated'] else ''}{entry['calls']:,}",
        f"{units.power(watts)}\n{units.between(watts, ('W', 1))}".strip() if watts else "",
        in_fitting_unit(entry["joules_per_call"]) if entry["calls"] and entry["joules_per_call"] else "",
        known_by(entry["joules"], summary["energy"]["gpu"]),
    ]


def _kernel_section(summary: Summary) -> list[Section]:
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


_MOST_ROWS = 300


def _colours(summary: Summary) -> dict[str, str]:
    """Give the heaviest names a colour each, which is the same in every plot."""
    weights: Counter[str] = Counter()
    for region in summary["regions"]:
        weights[region["display_name"]] += region_weight(region)  # type: ignore[assignment]
    heaviest = (plots.region_label(name) for name, _ in weights.most_common(len(plots.PALE)))
    return dict(zip(heaviest, plots.PALE, strict=False))


def _facts(summary: Summary) -> list[str]:
    job = summary["job"]
    tags = (shorten(f"{key}={value}", 60) for key, value in job["tags"].items())
    facts = [*answer.size_facts(summary), *tags, *answer.state_facts(summary)]
    lines = [shorten(job["command"], 400)] if job["label"] else []
    hardware = some_of([shorten(name, 60) for name in job["hardware"]])
    return [*lines, "; ".join(filter(None, [", ".join(facts), f"scope {summary['scope']}", hardware]))]


def _headlines(summary: Summary) -> list[Headline]:
    total, seconds = summary["energy"]["total"], summary["job"]["seconds"]
    unit, size = wording.joule_unit(total["value"] if total else 0)
    time_unit, per = wording.time_unit(seconds)
    watt_unit, watts = wording.watt_unit(total["value"] / seconds if total and seconds else 0)
    found = [
        headline("Energy", total, unit, size),
        Headline("Time", f"{number(seconds / per)} {time_unit}"),
        headline("Mean power", total, watt_unit, seconds * watts),
    ]
    if summary["job_share"]:
        found.insert(1, headline("The job's share", summary["job_share"]["total"], unit, size))
    if efficiency := summary["efficiency"]:
        of = f" of {shorten(efficiency['region'], 30)}" if efficiency["region"] else ""
        rates: list[tuple[str, Figure | Rate, Literal["s", "kJ"]]] = [
            ("Performance", efficiency["per_second"], "s"),
            ("Efficiency", efficiency["per_kilojoule"], "kJ"),
        ]
        for name, rate, below in rates:
            found.append(
                headline(name + of, rate, *units.rate_unit(efficiency["unit"], below, rate["value"]))
            )
    return found


def _domains(summary: Summary) -> list[Section]:
    energy, seconds = summary["energy"], summary["job"]["seconds"]
    if not energy["total"]:
        return []
    rows = [
        [
            answer.DOMAIN_NAMES.get(key, "Total"),
            in_fitting_unit(figure),
            units.power(figure, seconds),
            known_by(figure),
        ]
        for key in BREAKDOWN_KEYS[1:] + BREAKDOWN_KEYS[:1]
        if (figure := energy[key])
    ]
    return [
        Table(
            "Energy by part",
            ["Part", "Energy", "Mean power", HEADING],
            rows,
            " ".join(filter(None, [answer.slurm_sentence(summary), answer.idle_sentence(summary)])),
        )
    ]


def _regions(summary: Summary) -> list[Section]:
    regions = [one for one in summary["regions"] if one["kind"] != PHASE_KIND]
    if not regions:
        return []
    has_ranks, view = summary["job"]["ranks"] > 1, View()
    power = "GPU power" if summary["energy"]["gpu"] else "Power"
    rows: list[list[str]] = []
    depths, details = [], {}
    for depth, group in ranked(told_apart(regions), view, _MOST_ROWS, 0):
        one, energy = group[0], summed([one["energy"] for one in group])
        name = f"({plural(len(group), 'smaller region')})" if group[1:] else shorten(one["display_name"], 120)
        row = region_row(
            name,
            energy,
            None if group[1:] else one["seconds"],
            sum(each["calls"] for each in group),
            summary,
            view,
        )
        row[2] = in_fitting_unit(energy["total"])
        if has_ranks and not group[1:]:
            row[3] += f"\n{wording.duration(one['seconds_min'])} to {wording.duration(one['seconds_max'])}"
        if not group[1:] and name != one["path"][-1]:
            details[len(rows)] = shorten(one["path"][-1], 10_000)
        rows.append([*row[:3], "" if group[1:] else units.energy(one["self_energy"]["total"]), *row[3:]])
        depths.append(depth)
    row = region_row("(outside regions)", summary["outside_regions"], None, None, summary, view)
    rows.append([*row[:2], in_fitting_unit(summary["outside_regions"]["total"]), "", *row[3:]])
    note = ["Calls and energy are sums over ranks, and time is their mean. Own energy leaves out children."]
    note += meanings(row[-1] for row in rows)
    note += ["hpcenergy summarize --all lists the smaller regions."] * (len(regions) > _MOST_ROWS)
    header = ["Region", "Share", "Energy", "Own", "Time", "Calls", power, HEADING]
    return [Table("Regions", header, rows, " ".join(note), [*depths, 0], details)]


def _tables(title: str, grids: list[Grid]) -> list[Section]:
    return [
        Table(title, list(grid.rows[0]), [[shorten(name, 200), *cells] for name, *cells in grid.rows[1:]])
        for grid in grids
    ]


def job_page(summary: Summary, job_timeline: JobTimeline) -> Page:
    """Build the page of one job."""
    job, colours = summary["job"], _colours(summary)
    names = {one["path"][-1]: one["display_name"] for one in summary["regions"]}
    grave, advice, details = notes.ranked_notes(summary)
    return Page(
        shorten(job["label"] or job["command"] or "A job", 200),
        _facts(summary),
        _headlines(summary),
        [
            *top_consumers(summary),
            *messages("Warnings", grave, is_warning=True),
            *messages("Findings", summary["findings"]),
            *timeline(summary, job_timeline, names, colours),
            *_tables("Steps", step_grid(summary, _MOST_ROWS)),
            *_tables("Phases", phase_grid(summary, View())),
            *_kernel_section(summary),
            *flame(summary, names, colours),
            *rank_spread(summary),
            *_domains(summary),
            *_regions(summary),
            *messages("Notes", [*advice, *details]),
        ],
        [
            answer.energy_sentence(summary),
            answer.largest_sentence(summary),
            *answer.footprint_sentences(summary, False),
        ],
    )
