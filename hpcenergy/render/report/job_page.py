"""The report of one job."""

from __future__ import annotations

from collections import Counter

from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.api.job_timeline import JobTimeline
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, Figure, Rate
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import style
from hpcenergy.render.report.flame_plot import flame
from hpcenergy.render.report.kernel_section import kernels
from hpcenergy.render.report.page import Headline, Page, Section, Table, cell, headline, messages, ranged
from hpcenergy.render.report.rank_plot import ranks
from hpcenergy.render.report.timeline_plot import timeline
from hpcenergy.render.text.cells import number, shorten, span, work_scale
from hpcenergy.render.text.step_table import has_steps, step_rows
from hpcenergy.render.text.summary_table import DOMAIN_NAMES, heaviest_regions, region_weight, slurm_sentence

_MOST_ROWS = 300


def _colours(summary: Summary) -> dict[str, str]:
    """Give the heaviest names a colour each, which is the same in every plot."""
    weights: Counter[str] = Counter()
    for region in summary["regions"]:
        weights[region["path"][-1]] += region_weight(region)  # type: ignore[assignment]
    heaviest = (style.region_label(name) for name, _ in weights.most_common(len(style.PALE)))
    return dict(zip(heaviest, style.PALE, strict=False))


def _facts(summary: Summary) -> list[str]:
    job = summary["job"]
    facts = [plural(job["nodes"], "node"), plural(job["ranks"], "rank"), plural(job["gpus"], "GPU")]
    facts += [f"exit {job['exit_code']}"] if job["exit_code"] else []
    facts += [] if job["complete"] else ["INCOMPLETE"]
    facts += ["PERTURBED"] if job["perturbed"] else []
    lines = [shorten(job["command"], 400)] if job["label"] else []
    hardware = some_of([shorten(name, 60) for name in job["hardware"]])
    return [*lines, "; ".join(filter(None, [", ".join(facts), f"scope {summary['scope']}", hardware]))]


def _headlines(summary: Summary) -> list[Headline]:
    total, seconds = summary["energy"]["total"], summary["job"]["seconds"]
    unit, size = style.joule_unit(total["value"] if total else 0)
    time_unit, per = style.time_unit(seconds)
    watt_unit, watts = style.watt_unit(total["value"] / seconds if total and seconds else 0)
    found = [
        headline("Energy", total, unit, size),
        Headline("Time", f"{number(seconds / per)} {time_unit}"),
        headline("Mean power", total, watt_unit, seconds * watts),
    ]
    if summary["job_share"]:
        found.insert(1, headline("The job's share", summary["job_share"]["total"], unit, size))
    if efficiency := summary["efficiency"]:
        of = f" of {shorten(efficiency['region'], 30)}" if efficiency["region"] else ""
        rates: list[tuple[str, Figure | Rate, str]] = [
            ("Performance", efficiency["per_second"], "s"),
            ("Efficiency", efficiency["per_kilojoule"], "kJ"),
        ]
        for name, rate, below in rates:
            unit, size = work_scale(efficiency["unit"], rate["value"])
            found.append(headline(name + of, rate, f"{unit}/{below}", size))
    return found


def _domains(summary: Summary) -> list[Section]:
    energy, seconds = summary["energy"], summary["job"]["seconds"]
    if not energy["total"]:
        return []
    unit, size = style.joule_unit(energy["total"]["value"])
    rows = [
        [DOMAIN_NAMES.get(key, key), cell(figure, size, 4), span(figure, size, 4), cell(figure, seconds)]
        for key in BREAKDOWN_KEYS[1:] + BREAKDOWN_KEYS[:1]
        if (figure := energy[key])
    ]
    return [
        Table(
            "Energy by domain",
            ["Domain", f"Energy ({unit})", "Range", "Mean power (W)"],
            rows,
            slurm_sentence(summary),
        )
    ]


def _regions(summary: Summary) -> list[Section]:
    regions = summary["regions"]
    if not regions:
        return []
    shown = heaviest_regions(regions, _MOST_ROWS)
    has_gpu, has_ranks = bool(summary["energy"]["gpu"]), summary["job"]["ranks"] > 1
    header = ["Region", "Calls", "Seconds", *(["Over ranks"] if has_ranks else []), "Joules (range)", "Own"]
    header += ["GPU J", "GPU W"] if has_gpu else ["Watts"]
    rows = [
        [
            shorten(region["path"][-1], 120),
            f"{region['calls']:,}",
            number(region["seconds"]),
            *([f"{number(region['seconds_min'])} to {number(region['seconds_max'])}"] if has_ranks else []),
            ranged(region["energy"]["total"]),
            cell(region["self_energy"]["total"]),
            *([cell(region["energy"]["gpu"])] if has_gpu else []),
            cell(region["energy"]["gpu" if has_gpu else "total"], region["seconds"]),
        ]
        for region in shown
    ]
    outside = summary["outside_regions"]
    rows.append(["(outside regions)", "", "", *([""] if has_ranks else []), ranged(outside["total"])])
    rows[-1] += [cell(outside["total"]), *([cell(outside["gpu"])] if has_gpu else []), ""]
    note = "Calls and joules are sums over ranks, and seconds their mean. Own energy leaves out children."
    if left_out := len(regions) - len(shown):
        note += f" {plural(left_out, 'smaller region')} not shown; hpcenergy summarize --all lists them."
    return [Table("Regions", header, rows, note, [*(len(region["path"]) - 1 for region in shown), 0])]


def _steps(summary: Summary) -> list[Section]:
    if not has_steps(summary):
        return []
    header, *rows = ([cell.strip() for cell in row] for row in step_rows(summary, _MOST_ROWS)[0])
    return [Table("Steps", header, [[shorten(name, 200), *cells] for name, *cells in rows])]


def job_page(summary: Summary, job_timeline: JobTimeline) -> Page:
    """Build the page of one job."""
    job, colours = summary["job"], _colours(summary)
    return Page(
        shorten(job["label"] or job["command"] or "A job", 200),
        _facts(summary),
        _headlines(summary),
        [
            *messages("Findings", summary["findings"]),
            *messages("Warnings", summary["warnings"], is_warning=True),
            *timeline(summary, job_timeline, colours),
            *_steps(summary),
            *kernels(summary),
            *flame(summary, colours),
            *ranks(summary),
            *_domains(summary),
            *_regions(summary),
        ],
    )
