"""The report of one job."""

from __future__ import annotations

from collections import Counter

from hpcenergy.analysis.wording import duration, joule_unit, some_of, watt_unit
from hpcenergy.api.columns import mean_power
from hpcenergy.api.series import JobTimeline
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import plots
from hpcenergy.render.report.job_plots import flame, rank_spread, top_consumers
from hpcenergy.render.report.page import Headline, Page, headline, messages
from hpcenergy.render.report.timeline_plot import timeline
from hpcenergy.render.text import answer
from hpcenergy.render.text.cells import rate_unit, shorten
from hpcenergy.render.text.kernel_table import kernel_table, rejection_sentences
from hpcenergy.render.text.region_table import View, phase_table, region_table, region_weight
from hpcenergy.render.text.summary_table import part_table, step_table

MOST_KERNELS = 30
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
    found = [
        headline("Energy", total, joule_unit),
        Headline("Time", duration(seconds)),
        headline("Mean power", mean_power(total, seconds), watt_unit),
    ]
    if summary["job_share"]:
        found.insert(1, headline("The job's share", summary["job_share"]["total"], joule_unit))
    if efficiency := summary["efficiency"]:
        of = f" of {shorten(efficiency['region'], 30)}" if efficiency["region"] else ""
        speed, thrift, unit = efficiency["per_second"], efficiency["per_kilojoule"], efficiency["unit"]
        found.append(headline(f"Performance{of}", speed, rate_unit(unit, "s", speed["value"])))
        found.append(headline(f"Efficiency{of}", thrift, rate_unit(unit, "kJ", thrift["value"])))
    return found


def job_page(summary: Summary, job_timeline: JobTimeline) -> Page:
    """Build the page of one job."""
    job, colours = summary["job"], _colours(summary)
    names = {one["path"][-1]: one["display_name"] for one in summary["regions"]}
    grave, advice, details = answer.ranked_notes(summary)
    advice += filter(None, [*rejection_sentences(summary), answer.slurm_sentence(summary)])
    view = View(show_all=True, most_rows=_MOST_ROWS)
    return Page(
        shorten(job["label"] or job["command"] or "A job", 200),
        _facts(summary),
        _headlines(summary),
        [
            *top_consumers(summary),
            *messages("Warnings", grave, is_warning=True),
            *messages("Findings", summary["findings"]),
            *timeline(summary, job_timeline, names, colours),
            *step_table(summary, view.most),
            *phase_table(summary, view),
            *kernel_table(summary, view._replace(most_rows=MOST_KERNELS)),
            *flame(summary, names, colours),
            *rank_spread(summary),
            *part_table(summary, view),
            *region_table(summary, view),
            *messages("Notes", [*advice, *details]),
        ],
        [
            answer.energy_sentence(summary),
            answer.largest_sentence(summary),
            *answer.footprint_sentences(summary, False),
        ],
    )
