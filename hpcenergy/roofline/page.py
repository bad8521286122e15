"""The report of a machine's rooflines: the power heatmap, and the rooflines in time and in energy."""

from __future__ import annotations

import math
from typing import Any, Literal, cast

import altair as alt
import numpy as np

from hpcenergy.analysis.wording import number
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.figure import Marks
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Headline, Page, Plot, Record, Records, Section, messages
from hpcenergy.render.text.cells import in_doubt, shorten, written
from hpcenergy.roofline import table as tables
from hpcenergy.roofline.fit import time_roof, value_of
from hpcenergy.roofline.result import PlacedRegion, Rooflines, Series, SweepPoint
from hpcenergy.roofline.table import longest_regions, series_title

#: Near a roof, many points have almost the same loads, and the surface need not pass through each.
_SMOOTHING = 0.02


def surface(loads: Floats, watts: Floats, steps: int) -> Floats:
    """Interpolate power between points with linear radial basis functions.

    It does not use the power fit, so it shows where that fails.
    ``loads`` has a row of two fractions for each point. The result has a row of two fractions and watts for
    the middle of each cell among the points.
    """
    middles = (np.arange(steps) + 0.5) / steps
    cells = np.stack(np.meshgrid(middles, middles), axis=-1).reshape(-1, 2)
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    directions = np.array([np.cos(angles), np.sin(angles)])
    cells = cells[(cells @ directions <= (loads @ directions).max(axis=0) + 0.5 / steps).all(axis=1)]

    def basis(at: Floats) -> Floats:
        return np.column_stack([np.linalg.norm(at[:, None] - loads, axis=-1), np.ones(len(at)), at])

    count = len(loads)
    system = np.zeros((count + 3, count + 3))
    system[:count] = basis(loads) - _SMOOTHING * np.eye(count, count + 3)
    system[count:, :count] = system[:count, count:].T
    weights = np.linalg.lstsq(system, np.append(watts, np.zeros(3)), rcond=None)[0]
    return np.column_stack([cells, np.clip(basis(cells) @ weights, watts.min(), watts.max())])


_RoofKey = Literal["gflops_per_second", "gflops_per_joule"]

_STEPS = 40
_SIDE = 290
_HEIGHT = 300
_MOST_REGIONS = 12
_SHAPES = {"point": "circle", "capped": "triangle-up", "job's region": "diamond"}
_TOOLTIP = ["name:N", "intensity:Q", "load:Q", "GFLOP/s:N", "GB/s:N", "W:N", "GFLOP/J:N"]


def _row(name: str, point: SweepPoint | PlacedRegion, energy: Marks | None) -> Record:
    """Describe a measured point, or a job's region, for a chart."""
    load, watts, kind = None, None, "job's region"
    if "capped" in point:
        measured = cast(SweepPoint, point)
        load, watts, kind = measured["load"], measured["watts"], "capped" if measured["capped"] else "point"
    return {
        "name": name,
        "intensity": plots.rounded(point["intensity"]),
        "load": load,
        "GFLOP/s": number(point["gflops_per_second"]),
        "GB/s": number(point["gbytes_per_second"]),
        "W": written(watts),
        "GFLOP/J": written(point["gflops_per_joule"]),
        "kind": kind,
        "doubt": in_doubt(energy),
    }


def _shape(rows: Records) -> Any:
    kinds = [kind for kind in _SHAPES if any(row["kind"] == kind for row in rows)]
    legend = alt.Legend(
        values=[k for k in kinds if k != "point"],
        orient="bottom",
        symbolFillColor=plots.INK,
        symbolSize=100,
        symbolStrokeWidth=0,
    )
    scale = alt.Scale(domain=kinds, range=[_SHAPES[kind] for kind in kinds])
    return alt.Shape("kind:N", scale=scale, legend=None if kinds == ["point"] else legend)


def _marks(base: Any, colour: Any, size: int) -> list[Any]:
    opacity = alt.expr("datum.doubt ? 1 : 0")
    hole = base.mark_point(filled=True, size=size / 4, opacity=opacity, color="white", aria=False)
    # A triangle looks smaller than a circle of the same size.
    sized = alt.expr(f"datum.kind == 'capped' ? {2 * size} : {size}")
    return [base.mark_point(filled=True, size=sized, opacity=1, strokeWidth=0).encode(color=colour), hole]


def _label_apart(rows: Records, labels: list[str], places: list[tuple[float, float]]) -> None:
    """Label rows at these places, in pixels. A label that would cover another is left to the tooltip."""
    taken: list[tuple[float, float, int]] = []
    for row, label, (x, y) in zip(rows, labels, places, strict=True):
        is_free = all(abs(x - a) > 3.3 * (len(label) + n) + 4 or abs(y - b) > 14 for a, b, n in taken)
        row["label"] = label if is_free else ""
        taken += [(x, y, len(label))] if is_free else []


def _grid(panels: list[Any]) -> Any:
    own: dict[str, Any] = {"color": "independent", "shape": "independent"}
    rows = [
        alt.hconcat(*panels[n : n + 2], spacing=24).resolve_scale(**own) for n in range(0, len(panels), 2)
    ]
    return alt.vconcat(*rows, spacing=24).resolve_scale(**own)


def _heat_panel(series: Series, name: str, data: dict[str, Records]) -> Any:
    roofs, points = series["time_roofline"], [point for point in series["points"] if point["watts"]]
    points.sort(key=lambda point: -plots.largest([point["watts"]]))
    if idle := series["idle_watts"]:
        at_rest: SweepPoint = {
            **points[0],
            "intensity": 0,
            "load": 0,
            "gflops_per_second": 0,
            "gbytes_per_second": 0,
        }
        points.insert(0, {**at_rest, "watts": idle, "gflops_per_joule": None, "capped": False})
    speeds = np.array([(point["gbytes_per_second"], point["gflops_per_second"]) for point in points])
    loads = speeds / (roofs["gbytes_per_second"], roofs["gflops_per_second"])
    watts = np.array([plots.largest([point["watts"]]) for point in points])

    half = 0.5 / _STEPS
    data[f"{name}-cells"] = [
        {"x": round(x - half, 4), "y": round(y - half, 4), "watts": round(value, 1)}
        for x, y, value in surface(loads, watts, _STEPS).tolist()
    ]
    rows = data[name] = [
        _row(series_title(series), point, point["watts"]) | {"x": plots.rounded(x), "y": plots.rounded(y)}
        for point, (x, y) in zip(points, loads.tolist(), strict=True)
    ]
    _label_apart(rows, [row["W"] for row in rows], (loads * _SIDE / 1.24).tolist())

    axis = alt.Axis(format="%", values=[0, 0.25, 0.5, 0.75, 1], grid=False)
    scale = alt.Scale(domain=[-0.07, 1.17], nice=False)
    x = alt.X(
        "x:Q", scale=scale, axis=axis, title=f"Memory load, of {number(roofs['gbytes_per_second'])} GB/s"
    )
    y = alt.Y(
        "y:Q", scale=scale, axis=axis, title=f"Compute load, of {number(roofs['gflops_per_second'])} GFLOP/s"
    )
    # The scheme's dark end would hide the labels.
    colours = alt.Scale(scheme=alt.SchemeParams("yelloworangered", extent=[0, 0.72]))
    legend = alt.Legend(orient="right", title="W", gradientLength=_SIDE - 30, gradientThickness=12)
    # Cells overlap a little, or seams show between them.
    reach = 1.15 / _STEPS
    cells = (
        plots.source(f"{name}-cells")
        .transform_calculate(x2=f"datum.x + {reach}", y2=f"datum.y + {reach}")
        .mark_rect(aria=False)
        .encode(x, y, x2="x2:Q", y2="y2:Q", color=alt.Color("watts:Q", scale=colours, legend=legend))
    )
    base = plots.source(name).encode(x, y, tooltip=_TOOLTIP)
    marks = _marks(base.encode(shape=_shape(rows)), alt.value(plots.INK), 40)
    # Points crowd along the right edge, where a label above one would cover the next.
    beside = "datum.x > 0.85 && datum.y < 0.9"
    dx, dy = alt.expr(f"{beside} ? 19 : 0"), alt.expr(f"{beside} ? 0 : -11")
    labels = base.mark_text(dx=dx, dy=dy, fontSize=10, aria=False).encode(text="label:N")
    title = series_title(series) + (", CPU and GPU power" if "combined" in series["sensors"] else "")
    title = plots.qualified(title, [point["watts"] for point in points])
    heading = alt.Title(title, fontSize=12, fontWeight="normal", frame="group", offset=4)
    return alt.layer(cells, *marks, labels, width=_SIDE, height=_SIDE, title=heading)


def heatmap(result: Rooflines) -> list[Plot]:
    """Draw power against memory load and compute load, for each series that has it."""
    data: dict[str, Records] = {}
    panels = [
        _heat_panel(series, f"heat-{n}", data)
        for n, series in enumerate(result["series"])
        if series["time_roofline"]["ridge"] and any(point["watts"] for point in series["points"])
    ]
    note = "Each mark is a point with its watts, and the colour is interpolated between them. "
    return [Plot("heatmap", "Power by load", _grid(panels), data, note + plots.HOLLOW)] if panels else []


def _line(series: Series, key: _RoofKey, ends: list[float]) -> list[tuple[float, float]]:
    """Return the corners of a roofline, as pairs of an intensity and a height."""
    in_time, in_energy = series["time_roofline"], series["energy_roofline"]
    if key == "gflops_per_joule" and in_energy:
        return [(point["intensity"], point["gflops_per_joule"]) for point in in_energy["line"]]
    return [(at, time_roof(in_time, at)) for at in (ends[0], in_time["ridge"], ends[1]) if at]


def _is_estimated(series: Series) -> bool:
    return series["energy_roofline"] is not None and series["energy_roofline"]["basis"] != "measured"


def _log_axis(low: float, high: float) -> Any:
    """Make an axis of decades, with 2 and 5 between them where there are few."""
    factors = (1, 2, 5) if high / low < 2000 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = [value for power in powers for f in factors if low <= (value := f * 10.0**power) <= high]
    return alt.Axis(values=values, format=",~r", labelOverlap=True)


def _roof_panel(
    group: list[Series], regions: list[PlacedRegion], key: _RoofKey, width: int, data: dict[str, Records]
) -> Any:
    is_energy, name = key == "gflops_per_joule", f"{key}-{group[0]['device']}"
    regions = [region for region in regions if region[key]]
    entries: list[tuple[str, SweepPoint | PlacedRegion]] = []
    for series in group:
        drawn = [p for p in series["points"] if p["intensity"] and p["gflops_per_second"] and p[key]]
        fullest = max((point["load"] for point in drawn), default=0)
        entries += [(series_title(series), point) for point in drawn if point["load"] == fullest]
    entries += [(shorten("/".join(region["path"]), 60), region) for region in regions]
    rows = [
        _row(of, p, p["gflops_per_joule"] if is_energy else None)
        | {"value": plots.rounded(value_of(p[key] or 0))}
        for of, p in entries
    ]
    intensities = [row["intensity"] for row in rows] + [one["time_roofline"]["ridge"] for one in group]
    ends = [min(intensities) / 2, max(intensities) * 2]
    lines = data[f"{name}-lines"] = [
        {"name": series_title(series), "intensity": plots.rounded(at), "value": plots.rounded(value)}
        | {"doubt": is_energy and _is_estimated(series)}
        for series in group
        for at, value in _line(series, key, ends)
    ]
    values = [row["value"] for row in rows + lines]
    low, high = min(values) / 1.3, max(values) * 1.6
    data[name] = [row for row in rows if row["load"] is not None]
    placed = data[f"{name}-placed"] = [row for row in rows if row["load"] is None]
    across, up = width / math.log(ends[1] / ends[0]), _HEIGHT / math.log(high / low)
    places = [(across * math.log(row["intensity"]), up * math.log(row["value"])) for row in placed]
    _label_apart(placed, [shorten(p["path"][-1], 24) for p in regions], places)

    x = alt.X("intensity:Q", title="Intensity (flop/byte)", axis=_log_axis(*ends))
    title = (
        plots.qualified("GFLOP/J", [point["gflops_per_joule"] for _, point in entries])
        if is_energy
        else "GFLOP/s"
    )
    y = alt.Y("value:Q", title=title, axis=_log_axis(low, high))
    axes = x.scale(type="log", domain=ends, nice=False), y.scale(type="log", domain=[low, high], nice=False)
    names = [series_title(series) for series in group]
    colour = alt.Color(
        "name:N",
        scale=alt.Scale(domain=names, range=(plots.STRONG + plots.PALE)[: len(names)]),
        legend=alt.Legend(
            columns=width // 270 or 1, labelLimit=300, symbolType="stroke", symbolStrokeWidth=3
        ),
    )
    dash = alt.when("datum.doubt").then(alt.value([5, 4])).otherwise(alt.value([1, 0]))
    roofs = plots.source(f"{name}-lines").mark_line(clip=True).encode(*axes, color=colour, strokeDash=dash)
    points, job = (plots.source(one).encode(*axes, tooltip=_TOOLTIP) for one in (name, f"{name}-placed"))
    layers = [roofs, *_marks(points.encode(shape=_shape(rows)), colour, 70)]
    if placed:
        layers += _marks(job.encode(shape=_shape(rows)), alt.value(plots.INK), 110)
        layers.append(job.mark_text(dy=14, aria=False).encode(text="label:N"))
    return alt.layer(*layers, width=width, height=_HEIGHT)


def _roofs(result: Rooflines, series: list[Series], key: _RoofKey) -> tuple[Any, dict[str, Records]]:
    """Draw a panel for each device."""
    devices, placed = list(dict.fromkeys(one["device"] for one in series)), result["placed"]
    data: dict[str, Records] = {}
    panels = [
        _roof_panel(
            [one for one in series if one["device"] == device],
            longest_regions(placed, _MOST_REGIONS) if placed and placed["device"] == device else [],
            key,
            min(plots.panel_width(len(devices)), 640),
            data,
        )
        for device in devices
    ]
    return _grid(panels), data


def time_roofline(result: Rooflines) -> list[Plot]:
    series = [one for one in result["series"] if one["time_roofline"]["ridge"]]
    if not series:
        return []
    note = "The roofs are the most bytes and flops a second that any point reached. Points are at full load."
    return [Plot("time", "Time roofline", *_roofs(result, series, "gflops_per_second"), note)]


def energy_roofline(result: Rooflines) -> list[Plot]:
    """Draw GFLOP/J against intensity, for the series whose power is known."""
    series = [one for one in result["series"] if one["energy_roofline"]]
    if not series:
        return []
    note = "A line is the fit along the time roofline, with no power cap. Without a fit it joins the points. "
    return [
        Plot("energy", "Energy roofline", *_roofs(result, series, "gflops_per_joule"), note + plots.HOLLOW)
    ]


def _headlines(series: Series) -> list[Headline]:
    roofs, energy, name = series["time_roofline"], series["energy_roofline"], tables.series_title(series)
    return [
        Headline("Bandwidth", f"{number(roofs['gbytes_per_second'])} GB/s", name),
        Headline(f"Peak, {series['precision']}", f"{number(roofs['gflops_per_second'])} GFLOP/s", name),
        Headline(
            f"Best efficiency, {series['precision']}",
            f"{written(energy['best'])} GFLOP/J" if energy else "unknown",
            name,
        ),
    ]


def roofline_page(result: Rooflines) -> Page:
    """Build the page of a machine's rooflines."""
    sections: list[Section] = [
        *messages("Warnings", result["warnings"], is_warning=True),
        *messages("Skipped", result["skipped"]),
        *heatmap(result),
        *time_roofline(result),
        *energy_roofline(result),
        *tables.placed_table(result),
        *tables.loss_table(result),
        *map(tables.series_table, result["series"]),
    ]
    headlines = _headlines(result["series"][0]) if result["series"] else []
    return Page(
        shorten(result["job"]["label"] or "Rooflines", 200), [tables.facts(result)], headlines, sections
    )
