"""The report of a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import altair as alt

from hpcenergy.analysis.comparison import repeats
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.results.comparison import JUDGED, Change, Comparison, Group
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Headline, Page, Plot, Records, messages
from hpcenergy.render.report.plots import Cost, trade_offs
from hpcenergy.render.text import compare_table
from hpcenergy.render.text.cells import in_doubt, ranged, shorten, value_of
from hpcenergy.render.text.compare_table import (
    NAMES,
    SCALES,
    change_cells,
    change_in,
    judged,
    pairs,
    region_names,
    region_pairs,
)

_SPREAD, _ERROR = "middle half of the runs", "range, with sensor and model error"
_MOST_GROUPS = 40
_MOST_RUNS = 100
_MOST_REGIONS = 12
#: An interval is drawn up to this change, and an axis of changes shows at least so many percent.
_MOST_CHANGE, _LEAST_PERCENT = 3.0, 1.0


def _percent(change: Change | None) -> str:
    return ("~" if in_doubt(change) else "") + (change_cells(change)["change"] or "-")


def _verdict(change: Change | None) -> str:
    return ": ".join(filter(None, (change_cells(change)[key] for key in ("interval", "verdict"))))


def _panel_width(labels: list[str]) -> int:
    return plots.width_beside(labels) // len(NAMES) - 16


def _row_axis(is_first: bool) -> Any:
    y = alt.Y("name:N").title(None).sort(field="order", op="min")
    return y.axis(labels=is_first, ticks=False, domain=False, grid=True, labelPadding=8, labelColor=plots.INK)


def _runs(groups: list[Group], runs: Sequence[Sequence[RunSummary]], region: str | None) -> list[Plot]:
    panels: list[Any] = []
    data: dict[str, Records] = {}
    width = _panel_width([group["name"] for group in groups])
    for key, title in NAMES.items():
        figures = [group[key] for group in groups]
        if not any(figures):
            continue
        largest = plots.largest(figures)
        unit, size = SCALES[key](largest)
        medians: Records = []
        each: Records = []
        for order, (group, figure, own) in enumerate(zip(groups, figures, runs, strict=False)):
            if not figure:
                continue
            place = {"name": group["name"], "order": order}
            medians.append(
                place
                | plots.bounds(figure, size, plots.ceiling_of(figures))
                | {"median": ranged(figure, (unit, size))}
            )
            medians[-1] |= {
                "doubt": in_doubt(figure),
                "q1": figure["quartiles"][0] / size,
                "q3": figure["quartiles"][1] / size,
            }
            costs = [repeats.of_the_job(repeats.cost_of(run, region)) for run in own]
            values = []
            for cost in costs if key == "seconds" else repeats.metered(costs):
                joules = value_of(cost.energy["total"]) or 0
                value = cost.seconds if key == "seconds" else joules / (cost.seconds if key == "watts" else 1)
                values.append((plots.rounded(value / size), PurePath(cost.run.name).name))
            values.sort()
            each += [
                place
                | {"value": value, "file": shorten(file, 32)}
                | {"kind": "outlier" if file in group["outliers"] else "run"}
                for value, file in [*values[: -1 : len(values) // _MOST_RUNS + 1], *values[-1:]]
            ]
        data |= {f"median_{key}": medians, f"each_{key}": each}
        x_title = plots.qualified(f"{title} ({unit})", figures)
        ends = [row[end] for row in medians for end in ("low", "high")] + [row["value"] for row in each]
        x, y = alt.X("value:Q").title(x_title).scale(**plots.around(ends, 10)), _row_axis(not panels)
        kinds = ["run", "outlier"][: 1 + any(group["outliers"] for group in groups)]
        ticks = (
            plots.source(f"each_{key}")
            .mark_tick(size=16, opacity=0.7)
            .encode(
                x=x.axis(tickCount=4, grid=False),
                y=y,
                color=alt.Color("kind:N").scale(
                    domain=[_SPREAD, _ERROR, *kinds],
                    range=[plots.STRONG[0], plots.STRONG[4], "#9aa5b1", plots.STRONG[1]],
                ),
                tooltip=["file:N", "value:Q"],
            )
        )
        base = plots.source(f"median_{key}").encode(y=y, color=alt.value(plots.STRONG[0]))
        spread = base.mark_rule(strokeWidth=7, opacity=0.5).encode(
            x=alt.X("q1:Q").title(x_title), x2="q3:Q", color=alt.datum(_SPREAD)
        )
        rule = base.mark_rule(strokeWidth=1.5, yOffset=12).encode(
            x=alt.X("low:Q").title(x_title), x2="high:Q", color=alt.datum(_ERROR)
        )
        dots = plots.dots(base.encode(x=x, tooltip=["name:N", "median:N"]))
        arrows = plots.arrows(
            base.encode(yOffset=alt.value(25), color=alt.datum(_ERROR)), medians, "x", x_title
        )
        panels.append(alt.layer(ticks, spread, rule, *arrows, *dots, width=width, height=34 * len(groups)))
    note = (
        "Points are medians. Ticks and the thick bar show how runs differ. The thin line below them adds "
        f"the error of sensors and models. An axis may not start at 0. {plots.marks_note(*data.values())}"
    )
    return [Plot("runs", "Runs", plots.side_by_side(panels).resolve_scale(y="shared"), data, note)]


def _drawn_range(change: Change) -> dict[str, float]:
    """Return a change's bounds in percent. Without a verdict it has no interval, which would read as one."""
    bounds = plots.bounds(change, 0.01, max(2 * change["value"], _MOST_CHANGE))
    bounds |= {end: round(bounds[end], 2) for end in ("value", "low", "high")}
    return bounds if change["verdict"] in JUDGED else dict.fromkeys(("value", "low", "high"), bounds["value"])


def _changes(every: list[tuple[Group, Group]]) -> list[Plot]:
    entries = []
    for base, group in every:
        entries.append((group["name"], group["change"]))
        if each := group["per_unit_of_work"]:
            entries.append((f"{shorten(group['name'], 12)}{judged(group)[1]}", each["change"]))
        if group["without_outliers"]:
            entries.append(
                (f"{shorten(group['name'], 16)}, no outliers", group["without_outliers"]["change"])
            )
        prefix = f"{shorten(group['name'], 12)}: " if every[1:] else ""
        regions = (
            [after for _, after in region_pairs(base, group)[:_MOST_REGIONS]] if base is every[-1][0] else []
        )
        paths = region_names(regions)
        entries += [
            (prefix + shorten(path, 28), one["change"]) for path, one in zip(paths, regions, strict=True)
        ]
    known = [(name, changes) for name, changes in entries if changes and any(changes.values())]
    names = plots.distinct(name for name, _ in known)
    panels: list[Any] = []
    data: dict[str, Records] = {}
    for key, title in NAMES.items():
        changes = [change[key] for _, change in known]
        if not any(changes):
            continue
        data[f"change_{key}"] = [
            {"name": name, "order": order, "change": f"{_percent(change)}; {_verdict(change)}"}
            | {
                "verdict": change["verdict"]
                if change["verdict"] in ("lower", "higher")
                else "no clear change"
            }
            | {"doubt": in_doubt(change)}
            | _drawn_range(change)
            for order, (name, change) in enumerate(zip(names, changes, strict=True))
            if change
        ]
        colour = alt.Color("verdict:N").scale(
            domain=["lower", "higher", "no clear change"], range=[*plots.STRONG[:2], plots.STRONG[-1]]
        )
        x_title = plots.qualified(f"{title} (%)", changes)
        base = plots.source(f"change_{key}").encode(y=_row_axis(not panels), color=colour)
        ends = [
            -_LEAST_PERCENT,
            _LEAST_PERCENT,
            *(row[end] for row in data[f"change_{key}"] for end in ("low", "high")),
        ]
        x = (
            alt.X("value:Q")
            .title(x_title)
            .scale(padding=10, domain=[min(ends), max(ends)])
            .axis(tickCount=4, grid=False)
        )
        layers = [
            plots.source("zero").mark_rule(color=plots.MUTED).encode(x=alt.datum(0)),
            base.mark_rule(strokeWidth=2).encode(x=alt.X("low:Q").title(x_title), x2="high:Q"),
            *plots.arrows(base, data[f"change_{key}"], "x", x_title),
            *plots.dots(base.encode(x=x, tooltip=["name:N", "change:N"])),
        ]
        panels.append(alt.layer(*layers, width=_panel_width(names), height=22 * len(known)))
    if not panels:
        return []
    bases = some_of(list(dict.fromkeys(base["name"] for base, _ in every)))
    note = f"Changes of the medians against {bases}, with 95% intervals. {plots.marks_note(*data.values())}"
    chart = plots.side_by_side(panels).resolve_scale(y="shared")
    return [Plot("change", "Change, in all and by region", chart, data | {"zero": [{}]}, note)]


def compare_page(result: Comparison, runs: Sequence[Sequence[RunSummary]]) -> Page:
    """Build the page of a comparison, given each of its groups' runs."""
    shown = result["groups"][:_MOST_GROUPS]
    labels = plots.distinct((group["display_name"] for group in shown), 28)
    groups: list[Group] = [{**group, "name": label} for group, label in zip(shown, labels, strict=True)]
    labelled: Comparison = {**result, "groups": groups}
    facts = [f"region {shorten(result['region'], 120)}"] if result["region"] else []
    if left_out := len(result["groups"]) - len(groups):
        facts.append(f"{plural(left_out, 'group')} not shown; hpcenergy compare lists them.")
    every, headlines, costs = pairs(labelled), [], []
    for _, group in every:
        figures, per = judged(group)
        for key in NAMES if len(every) == 1 else list(NAMES)[:1]:
            change, title = (
                change_in(figures, key),
                f"{NAMES[key]}{'' if key == 'watts' else per} of {group['name']}",
            )
            headlines.append(Headline(title, _percent(change), _verdict(change)))
    for group in groups if len(every) == len(groups) - 1 > 1 else []:
        if (figures := judged(group)[0])["joules"] and figures["seconds"]:
            costs.append(Cost(group["name"], figures["seconds"], figures["joules"], group))
    return Page(
        " against ".join(
            some_of(list(dict.fromkeys(pair[side]["name"] for pair in every))) for side in (1, 0)
        ),
        facts,
        headlines,
        [
            *_runs(groups, runs, result["region"]),
            *messages(
                "Warnings", [*result["warnings"], *compare_table.outlier_sentences(labelled)], is_warning=True
            ),
            *trade_offs(costs, judged(groups[0])[1]),
            *_changes(every),
            *compare_table.median_tables(labelled),
            *compare_table.part_tables(labelled),
        ],
        compare_table.lead(result),
    )
