"""The report of a scaling study."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from hpcenergy.analysis import wording
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.comparison import Point, Scaling
from hpcenergy.model.results.figure import DOMAINS, Figure, Rate
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Headline, Page, Plot, Records, messages
from hpcenergy.render.report.plots import Cost, trade_offs
from hpcenergy.render.text.cells import DOMAIN_NAMES, in_doubt, ranged, rate_unit, shorten
from hpcenergy.render.text.scaling_table import (
    differences,
    is_partial,
    lead_sentence,
    per_work,
    remark,
    scaling_modes,
    series_of,
    table,
)

_MOST_POINTS = 300


class _Quantity(NamedTuple):
    name: str
    unit: str
    size: float
    figures: Sequence[Figure | Rate | None]

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


def _quantities(points: list[Point]) -> dict[str, _Quantity]:
    seconds, joules = (
        [one["seconds"] for one in points],
        [(one["job_share"] or one["energy"])["total"] for one in points],
    )
    found = {
        "time": _Quantity("Time", *wording.time_unit(plots.largest(seconds)), seconds),
        "parallel": _Quantity(
            "Parallel efficiency", "%", 0.01, [one["parallel_efficiency"] for one in points]
        ),
        "joules": _Quantity("Energy", *wording.joule_unit(plots.largest(joules)), joules),
        "delay": _Quantity("Energy x time", "J s", 1, [one["energy_delay"] for one in points]),
    }
    # Rates in different units have no common axis.
    if len(named := {one["unit"] for one in points if one["unit"]}) == 1:
        for name, key, below, figures in (
            ("Performance", "per_second", "s", [one["per_second"] for one in points]),
            ("Efficiency", "per_kilojoule", "kJ", [one["per_kilojoule"] for one in points]),
        ):
            scale = rate_unit(next(iter(named)), "s" if below == "s" else "kJ", plots.largest(figures))
            found[key] = _Quantity(name, *scale, figures)
    return {key: quantity for key, quantity in found.items() if any(quantity.figures)}


def _size(point: Point) -> str:
    sizes = [plural(point["gpus"], "GPU")] if point["gpus"] else []
    return ", ".join(sizes if point["ranks"] == point["gpus"] else [*sizes, plural(point["ranks"], "rank")])


def _name(point: Point, room: int) -> str:
    return ": ".join(filter(None, [shorten(series_of(point), room), _size(point)]))


def _places(points: list[Point]) -> tuple[str, Records]:
    """Return the title of the axis of size, and each point's place on it and series."""
    keys = list(dict.fromkeys((series_of(point), bool(point["gpus"])) for point in points))
    is_mixed = len({has_gpus for _, has_gpus in keys}) > 1
    no_gpus = "no GPU read" if any(is_partial(one) and not one["gpus"] for one in points) else "CPU only"
    names = (
        ", ".join(filter(None, [shorten(label, 28), ("GPU" if has_gpus else no_gpus) if is_mixed else ""]))
        for label, has_gpus in keys
    )
    series = dict(zip(keys, plots.distinct((name or "no label" for name in names), 40), strict=True))
    by_gpus = len({(series_of(point), point["gpus"] or -point["ranks"]) for point in points}) == len(points)
    title = "GPUs, or ranks if CPU only" if is_mixed else "GPUs"
    return title if by_gpus and any(point["gpus"] for point in points) else "Ranks", [
        {
            "size": (by_gpus and point["gpus"]) or point["ranks"] or 1,
            "series": series[series_of(point), bool(point["gpus"])],
        }
        for point in points
    ]


def _against_size(name: str, title: str, points: list[Point], quantities: list[_Quantity]) -> list[Plot]:
    x_title, places = _places(points)
    sizes = sorted({place["size"] for point, place in zip(points, places, strict=True) if not point["flaw"]})
    # Variants of one size are better seen as energy against time.
    if not (sizes and quantities) or (len(sizes) == 1 and any(point["best_trade_off"] for point in points)):
        return []
    x = alt.X("size:Q").title(x_title).scale(type="log", base=2, nice=False, padding=18)
    x = x.axis(values=sizes, format="d", grid=False, labelFlush=False, labelOverlap="greedy")
    series = list(dict.fromkeys(place["series"] for place in places))
    colour = alt.Color("series:N").scale(domain=series, range=plots.STRONG)
    if len(series) == 1:
        colour = colour.legend(None)
    else:
        colour = colour.legend(columns=4, symbolType="stroke", symbolStrokeWidth=2.5, symbolSize=300)
    panels, data = [], {}
    for number, quantity in enumerate(quantities):
        ceiling = plots.ceiling_of(quantity.figures)
        data[key := f"{name}{number}"] = [
            place
            | plots.bounds(figure, quantity.size, ceiling)
            | {
                "name": _name(point, 40),
                "figure": ranged(figure, (quantity.unit, quantity.size)),
                "doubt": in_doubt(figure),
            }
            for point, place, figure in zip(points, places, quantity.figures, strict=True)
            if figure and not point["flaw"] and not (is_partial(point) and "basis" in figure)
        ]
        y_title = plots.qualified(quantity.title, quantity.figures)
        base = plots.source(key).encode(x=x, color=colour)
        y = alt.Y("value:Q").title(y_title).axis(tickCount=5, minExtent=44)
        layers = [
            base.mark_line(strokeWidth=1.5).encode(y=y),
            base.mark_rule().encode(y=alt.Y("low:Q").title(y_title), y2="high:Q"),
            *plots.arrows(base, data[key], "y", y_title),
            *plots.dots(base.encode(y=y, tooltip=["name:N", "figure:N"])),
        ]
        panels.append(alt.layer(*layers, width=plots.panel_width(2), height=200))
    note = f"Points are medians, and lines through them ranges. {plots.marks_note(*data.values())}"
    return [Plot(name, title, plots.side_by_side(panels), data, note)]


def _power(points: list[Point]) -> list[Plot]:
    points = [point for point in points if point["watts"]["total"] and not remark(point)]
    names = plots.distinct((_name(point, 20) for point in points), 48)
    labels = {
        domain: plots.qualified(DOMAIN_NAMES[domain], figures)
        for domain in DOMAINS
        if any(figures := [point["watts"][domain] for point in points])
    }
    rows = [
        {"name": name, "domain": labels[domain], "order": order, "watts": plots.rounded(figure["value"])}
        | {"figure": ranged(figure, ("W", 1)), "doubt": in_doubt(figure)}
        for name, point in zip(names, points, strict=True)
        for order, domain in enumerate(labels)
        if (figure := point["watts"][domain])
    ]
    colours = [plots.DOMAIN_COLOURS[domain] for domain in labels]
    chart = (
        plots.source("parts")
        .mark_bar(stroke="white", fillOpacity=alt.expr("datum.doubt ? 0.5 : 1"))
        .encode(
            x=alt.X("watts:Q").title("Mean power (W)").axis(tickCount=8),
            y=alt.Y("name:N").title(None).sort(None).axis(ticks=False, labelPadding=6, labelColor=plots.INK),
            color=alt.Color("domain:N").scale(domain=list(labels.values()), range=colours),
            order="order:Q",
            tooltip=["name:N", "domain:N", "figure:N"],
        )
        .properties(width=plots.width_beside(names), height=20 * len(points))
    )
    note = "A pale part is estimated or unresolved."
    return [Plot("power", "Power by part", chart, {"parts": rows}, note)] if rows else []


def _headlines(result: Scaling) -> list[Headline]:
    points = result["points"]
    quantities = _quantities(points)
    found = []
    for title, leader, keys in (
        ("Fastest", result["fastest"], ["per_second", "time"]),
        ("Least energy", result["most_frugal"], ["per_kilojoule", "joules"]),
    ):
        if leader:
            quantity = next(quantities[name] for name in keys if name in quantities)
            amount = ranged(quantity.figures[leader["point"]], (quantity.unit, quantity.size))
            doubt = "" if leader["verdict"] == "clear" else ", but not clearly"
            found.append(
                Headline(title + per_work(result) + doubt, _name(points[leader["point"]], 40), amount)
            )
    return found


def study_page(result: Scaling, name: str) -> Page:
    """Build the page of a scaling study."""
    points = result["points"][:_MOST_POINTS]
    quantities = _quantities(points)

    def two_of(*keys: str) -> list[_Quantity]:
        return [quantities[key] for key in keys if key in quantities][:2]

    speed = two_of("per_second" if "per_second" in quantities else "time", "parallel")
    configurations = table({**result, "points": points})
    notes = list(configurations.notes)
    if any(one["flaw"] for one in points):
        notes.append("Failed, incomplete and perturbed runs are not plotted.")
    if "partial" in map(remark, points):
        notes.append("The energy of a partial row is not plotted.")
    if left_out := len(result["points"]) - len(points):
        notes.append(f"{plural(left_out, 'configuration')} not shown; hpcenergy scaling lists them.")
    facts = [
        plural(len(result["points"]), "configuration"),
        plural(sum(point["runs"] for point in result["points"]), "run"),
        *filter(None, [scaling_modes(result)]),
        *([f"region {shorten(result['region'], 120)}"] if result["region"] else []),
    ]
    costs = [
        Cost(_name(point, 30), each["seconds"] if each else point["seconds"], joules, point)
        for point in points
        if not remark(point)
        and (
            joules := each["joules"]
            if (each := point["per_unit_of_work"])
            else (point["job_share"] or point["energy"])["total"]
        )
    ]
    return Page(
        f"Study: {shorten(name, 200)}",
        [", ".join(facts)],
        _headlines(result),
        [
            *trade_offs(costs, per_work(result)),
            *messages("Warnings", result["warnings"], is_warning=True),
            *_against_size("speed", "Speed", points, speed),
            *_against_size("energy", "Energy", points, two_of("joules", "per_kilojoule", "delay")),
            *_power(points),
            configurations._replace(notes=notes),
        ],
        [lead_sentence(result), *differences(result)],
    )
