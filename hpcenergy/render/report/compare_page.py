"""The report of a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import altair as alt

from hpcenergy.analysis.comparison import repeats
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.names import short_name
from hpcenergy.analysis.wording import number, plural, some_of
from hpcenergy.model.results.comparison import (
    JUDGED,
    Change,
    Comparison,
    Group,
    GroupTable,
    Quantity,
    RegionMedians,
)
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Headline, Page, Plot, Records, Table, messages, ranged
from hpcenergy.render.report.plots import Cost, trade_offs
from hpcenergy.render.text.cells import marks_of, shorten
from hpcenergy.render.text.compare_table import (
    SCALES,
    VERDICTS,
    absence,
    amount,
    calls_cells,
    change_in,
    largest_kernels,
    largest_regions,
    region_names,
    verdict_sentence,
)
from hpcenergy.render.text.json_csv import value_of

_NAMES: dict[Quantity, str] = {"seconds": "Time", "joules": "Energy", "watts": "Power"}
_SPREAD, _ERROR = "middle half of the runs", "range, with sensor and model error"
_MOST_GROUPS = 40
_MOST_RUNS = 100
_MOST_REGIONS, _MOST_KERNELS = 12, 20


def _percent(change: Change | None) -> str:
    if change is None:
        return "-"
    before, after = marks_of(change)
    return f"{before} {change['value']:+.1%}{after}".strip()


def _verdict(change: Change | None) -> str:
    if change is None:
        return ""
    interval = f"{change['low']:+.1%} to {change['high']:+.1%}: " if change["verdict"] in JUDGED else ""
    return interval + VERDICTS[change["verdict"]]


def _panel_width(labels: list[str]) -> int:
    return plots.width_beside(labels) // len(_NAMES) - 16


def _row_axis(is_first: bool) -> Any:
    y = alt.Y("name:N").title(None).sort(field="order", op="min")
    return y.axis(labels=is_first, ticks=False, domain=False, grid=True, labelPadding=8, labelColor=plots.INK)


def _runs(groups: list[Group], runs: Sequence[Sequence[RunSummary]], region: str | None) -> list[Plot]:
    panels: list[Any] = []
    data: dict[str, Records] = {}
    width = _panel_width([group["name"] for group in groups])
    for key, title in _NAMES.items():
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
            medians.append(place | plots.bounds(figure, size) | {"median": ranged(figure, size)})
            medians[-1] |= {
                "doubt": plots.doubt(figure),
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


def _path(region: RegionMedians, room: int) -> str:
    return shorten(region_names([region])[0], room)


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
        entries += [
            (prefix + _path(one, 28), one["change"])
            for _, one in largest_regions(groups[0], group, _MOST_REGIONS)[0]
        ]
    known = [(name, changes) for name, changes in entries if changes and any(changes.values())]
    names = plots.distinct(name for name, _ in known)
    panels: list[Any] = []
    data: dict[str, Records] = {}
    for key, title in _NAMES.items():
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
            | {"doubt": plots.doubt(change)}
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


def _medians(title: str, groups: Sequence[tuple[str, GroupTable]]) -> Table:
    rows, depths = [], []
    for name, group in groups:
        rows.append([f"{name} ({plural(group['runs'], 'run')})", "", "", "", ""])
        for key in _NAMES:
            figure, change = group[key], change_in(group, key)
            size = SCALES[key](value_of(figure) or 0)[1]
            ends = figure["quartiles"] if figure and group["runs"] > 1 else []
            told = [_percent(change), _verdict(change)] if group["change"] else ["", ""]
            rows.append(
                [
                    _NAMES[key],
                    amount(figure, key).strip(),
                    " to ".join(number(end / size) for end in ends),
                    *told,
                ]
            )
        depths += [0, *[1] * len(_NAMES)]
    return Table(title, ["", "Median", "Quartiles", "Change", "95% interval"], rows, "", depths)


def _regions(base: Group, group: Group) -> list[Table]:
    pairs, hidden = largest_regions(base, group, _MOST_REGIONS)
    rows = [
        [
            _path(after, 100),
            *(amount(side["seconds"], "seconds").strip() for side in (before, after)),
            *(amount(side["joules"]).strip() for side in (before, after)),
            _percent(change_in(after, "joules")),
            absence(before, after) or _verdict(change_in(after, "joules")),
        ]
        for before, after in pairs
    ]
    header = ["Region", "Time before", "after", "Energy before", "after", "Change", "95% interval"]
    note = "The largest regions; hpcenergy compare --all lists the others." if hidden else ""
    return [Table(f"Regions of {group['name']}", header, rows, note)] if rows else []


def _kernels(base: Group, group: Group) -> list[Table]:
    pairs, hidden = largest_kernels(base, group, _MOST_KERNELS)
    rows = [
        [
            shorten(short_name(after["name"]), 100),
            *calls_cells(before, after),
            *(amount(side["joules_per_call"]).strip() for side in (before, after)),
            _percent(after["change"]),
            absence(before, after) or _verdict(after["change"]),
        ]
        for before, after in pairs
    ]
    header = ["Kernel", "Calls before", "after", "Per call before", "after", "Change", "95% interval"]
    note = "The largest kernels; hpcenergy compare --all lists the others." if hidden else ""
    return [Table(f"Kernels of {group['name']}", header, rows, note)] if rows else []


def compare_page(result: Comparison, runs: Sequence[Sequence[RunSummary]]) -> Page:
    """Build the page of a comparison, given each of its groups' runs."""
    shown = result["groups"][:_MOST_GROUPS]
    labels = plots.distinct((group["name"] for group in shown), 28)
    groups: list[Group] = [{**group, "name": label} for group, label in zip(shown, labels, strict=True)]
    base, *others = groups
    facts = [f"region {shorten(result['region'], 120)}"] if result["region"] else []
    if left_out := len(result["groups"]) - len(groups):
        facts.append(f"{plural(left_out, 'group')} not shown; hpcenergy compare lists them.")
    headlines = [
        Headline(
            f"{_NAMES[key]} of {one['name']}", _percent(change_in(one, key)), _verdict(change_in(one, key))
        )
        for one in others
        for key in _NAMES
        if len(others) == 1 or key == "joules"
    ]
    outliers = [
        f"Outliers in {group['name']}: {some_of(group['outliers'], 20)}."
        for group in groups
        if group["outliers"]
    ]
    tables = [
        _medians("With all runs" if outliers else "Medians", [(group["name"], group) for group in groups])
    ]
    if outliers:
        tables.append(
            _medians(
                "Without outliers", [(group["name"], group["without_outliers"] or group) for group in groups]
            )
        )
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
            *messages("Warnings", [*result["warnings"], *outliers], is_warning=True),
            *(trade_offs(costs) if len(groups) > 2 else []),
            *_changes(groups),
            *tables,
            *(table for group in others for table in [*_regions(base, group), *_kernels(base, group)]),
        ],
        [verdict_sentence(result)],
    )
