"""The report of a list of jobs."""

from __future__ import annotations

import altair as alt

from hpcenergy.analysis.comparison.jobs import PERIODS, groups_of, key_of
from hpcenergy.analysis.wording import number, plural
from hpcenergy.model.results.jobs import Jobs
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Headline, Page, Plot, Section, headline, messages
from hpcenergy.render.text import jobs_table
from hpcenergy.render.text.cells import percent, shorten, value_of
from hpcenergy.render.text.compare_table import FOOTPRINT, kwh_unit

_MOST_JOBS, _MOST_GROUPS, _MOST_BARS = 2000, 300, 45


def _over_time(result: Jobs) -> list[Plot]:
    """Plot the energy of each day, or of the shortest period that gives few enough bars, by program."""
    rows = [row for row in result["rows"] if row["date"] and row["kwh"]]
    if not rows:
        return []
    period = next((one for one in PERIODS if len({key_of(row, one) for row in rows}) <= _MOST_BARS), "year")
    largest = [one["keys"]["program"] for one in groups_of(rows, ["program"])][: len(plots.STRONG) - 1]
    labels = dict(zip(largest, plots.distinct(name or "(unknown)" for name in largest), strict=True))
    unit, size = kwh_unit(plots.largest(one["kwh"] for one in groups_of(rows, [period])))
    sums: dict[tuple[str | None, str], float] = {}
    for row in rows:
        place = key_of(row, period), labels.get(row["program"], "(others)")
        sums[place] = sums.get(place, 0) + (value_of(row["kwh"]) or 0) / size
    names = list(dict.fromkeys([*labels.values(), *(name for _, name in sums)]))
    data = [
        {"period": when, "program": name, "order": names.index(name), "energy": plots.rounded(value)}
        for (when, name), value in sums.items()
    ]
    chart = (
        plots.source("periods")
        .mark_bar()
        .encode(
            x=alt.X("period:O")
            .title(
                f"{period.capitalize()}s on which jobs started"
                if period == "day"
                else f"{period.capitalize()}s in which jobs started"
            )
            .axis(labelAngle=0, labelOverlap="greedy", labelSeparation=8),
            y=alt.Y("energy:Q")
            .title(plots.qualified(f"Energy ({unit})", [result["total"]["kwh"]]))
            .axis(tickCount=5),
            color=alt.Color("program:N").scale(domain=names, range=plots.STRONG),
            order="order:Q",
            tooltip=["period:O", "program:N", alt.Tooltip("energy:Q", title=unit)],
        )
        .properties(width=min(plots.WIDTH, 120 + 90 * len({when for when, _ in sums})), height=220)
    )
    return [Plot("energy", f"Energy by {period}", chart, {"periods": data})]


def jobs_page(result: Jobs, name: str) -> Page:
    total, rows = result["total"], list(result["rows"])
    headlines = [
        headline("Energy", total["kwh"], kwh_unit),
        Headline("Estimated share", percent(total["estimated_share"])),
        *(headline(title, total[key], unit) for key, (title, unit) in FOOTPRINT.items() if total[key]),
        Headline("Jobs", f"{total['jobs']:,}", f"{number(total['node_hours'])} node hours"),
    ]
    sections: list[Section] = [*_over_time(result)]
    usual = (groups_of(rows, [key]) for key in ("program", "user", "account"))
    for groups in [result["groups"]] if result["groups"] else [own for own in usual if own[1:]]:
        hidden = plural(len(groups) - _MOST_GROUPS, "further group")
        notes = [f"{hidden} not shown; hpcenergy jobs lists them."] if groups[_MOST_GROUPS:] else []
        sections.append(jobs_table.group_table(groups[:_MOST_GROUPS], total)._replace(notes=notes))
    if rows[_MOST_JOBS:]:
        largest = sorted(rows, key=lambda row: -(value_of(row["joules"]) or 0))[:_MOST_JOBS]
        sections.append(jobs_table.job_table(largest, f"The {_MOST_JOBS:,} jobs with the most energy"))
    elif rows:
        sections.append(jobs_table.job_table(rows))
    sections += messages("Notes", result["warnings"], is_warning=True)
    return Page(f"Jobs in {shorten(name, 200)}", [], headlines, sections, jobs_table.lead(result))
