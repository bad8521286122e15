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
    region_names,
    region_pairs,
)

_SPREAD, _ERROR = "middle half of the runs", "range, with sensor and model error"
_MOST_GROUPS = 40
_MOST_RUNS = 100
_MOST_REGIONS = 12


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
            medians.append(place | plots.bounds(figure, size) | {"median": ranged(figure, (unit, size))})
            medians[-1] |= {
                "doubt": in_doubt(figure),
                "q1": figure["quartiles"][0] / size,
                "q3": figure["quartiles"][1] / size,
            }
            costs = [repeats.cost_of(run, region) for run in repeats.usable(own)]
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
        x, y = alt.X("value:Q").title(x_title).scale(zero=False, padding=10), _row_axis(not panels)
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
        panels.append(alt.layer(ticks, spread, rule, *dots, width=width, height=34 * len(groups)))
    note = (
        "Points are medians. Ticks and the thick bar show how runs differ. The thin line below them adds "
        f"the error of sensors and models. An axis may not start at 0. {plots.HOLLOW}"
    )
    return [Plot("runs", "Runs", plots.side_by_side(panels).resolve_scale(y="shared"), data, note)]


def _drawn_range(change: Change) -> dict[str, float]:
    """Return a change's bounds in percent. Without a verdict it has no interval, which would read as one."""
    bounds = plots.bounds(change, 0.01)
    return bounds if change["verdict"] in JUDGED else dict.fromkeys(bounds, bounds["value"])


def _changes(groups: list[Group]) -> list[Plot]:
    entries = []
    for group in groups[1:]:
        entries.append((group["name"], group["change"]))
        if group["without_outliers"]:
            entries.append(
                (f"{shorten(group['name'], 16)}, no outliers", group["without_outliers"]["change"])
            )
        prefix = f"{shorten(group['name'], 12)}: " if len(groups) > 2 else ""
        regions = [after for _, after in region_pairs(groups[0], group)[:_MOST_REGIONS]]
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
        x = alt.X("value:Q").title(x_title).scale(padding=10).axis(tickCount=4, grid=False)
        layers = [
            plots.source("zero").mark_rule(color=plots.MUTED).encode(x=alt.datum(0)),
            base.mark_rule(strokeWidth=2).encode(x=alt.X("low:Q").title(x_title), x2="high:Q"),
            *plots.dots(base.encode(x=x, tooltip=["name:N", "change:N"])),
        ]
        panels.append(alt.layer(*layers, width=_panel_width(names), height=22 * len(known)))
    if not panels:
        return []
    note = f"Changes of the medians against {groups[0]['name']}, with 95% intervals. {plots.HOLLOW}"
    chart = plots.side_by_side(panels).resolve_scale(y="shared")
    return [Plot("change", "Change, in all and by region", chart, data | {"zero": [{}]}, note)]


def compare_page(result: Comparison, runs: Sequence[Sequence[RunSummary]]) -> Page:
    """Build the page of a comparison, given each of its groups' runs."""
    shown = result["groups"][:_MOST_GROUPS]
    labels = plots.distinct((group["name"] for group in shown), 28)
    groups: list[Group] = [{**group, "name": label} for group, label in zip(shown, labels, strict=True)]
    others = groups[1:]
    labelled: Comparison = {**result, "groups": groups}
    facts = [f"region {shorten(result['region'], 120)}"] if result["region"] else []
    if left_out := len(result["groups"]) - len(groups):
        facts.append(f"{plural(left_out, 'group')} not shown; hpcenergy compare lists them.")
    headlines = [
        Headline(
            f"{NAMES[key]} of {one['name']}", _percent(change_in(one, key)), _verdict(change_in(one, key))
        )
        for one in others
        for key in NAMES
        if len(others) == 1 or key == "joules"
    ]
    costs = [
        Cost(one["name"], one["seconds"], one["joules"], one["best_trade_off"])
        for one in groups
        if one["joules"] and one["seconds"]
    ]
    return Page(
        f"{some_of(labels[1:])} against {labels[0]}",
        facts,
        headlines,
        [
            *_runs(groups, runs, result["region"]),
            *messages(
                "Warnings", [*result["warnings"], *compare_table.outlier_sentences(labelled)], is_warning=True
            ),
            *(trade_offs(costs) if len(groups) > 2 else []),
            *_changes(groups),
            *compare_table.median_tables(labelled),
            *compare_table.part_tables(labelled),
        ],
        [compare_table.verdict_sentence(result)],
    )
