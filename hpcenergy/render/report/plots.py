"""What plots share: their look, their units, and the plot of energy against time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import altair as alt

from hpcenergy.analysis import wording
from hpcenergy.model.results.comparison import TradeOff
from hpcenergy.model.results.figure import Figure, Marks, Rate
from hpcenergy.render.report.page import Plot, Records
from hpcenergy.render.text.cells import (
    DOMAIN_NAMES,
    in_doubt,
    is_estimated,
    is_unresolved,
    ranged,
    shorten,
    shorten_apart,
    width,
)

WIDTH = 800
#: Between two panels, with the second one's axis.
_GAP = 70
_LABEL_LIMIT = 210
_OBJECT_MEMBER = re.compile(
    r"__\w+__|constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf"
)
INK, MUTED, FAINT = "#1f2933", "#616e7c", "#dfe3e8"

#: Okabe and Ito's colours, which most colour-blind readers can tell apart.
STRONG = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b8794"]
#: Light enough to carry dark text.
PALE = ["#9ecae9", "#ffbf86", "#a1d99b", "#d4b9e8", "#f7a8a8", "#f1dc7e", "#8fd8cf", "#d7b5a6", "#f5bfe0"]
DOMAIN_COLOURS = dict(zip(DOMAIN_NAMES, STRONG, strict=False))
#: How many ticks an axis that zooms has.
TICKS = alt.expr("plot_width / 90")
HOLLOW = "A hollow point is estimated or unresolved."
#: Ranges are drawn up to so many times the largest value.
_REACH = 4

CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif",
    "background": "white",
    "view": {"stroke": None},
    "axis": {
        "labelColor": MUTED,
        "labelFontSize": 11,
        "titleColor": INK,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": "#eef0f3",
        "domainColor": "#9aa5b1",
        "tickColor": "#9aa5b1",
        "labelLimit": _LABEL_LIMIT,
    },
    "legend": {"orient": "top", "title": None, "labelFontSize": 12, "labelLimit": 280, "offset": 8},
    "title": {"anchor": "start", "color": INK, "fontSize": 14, "offset": 10},
    "text": {"color": INK, "fontSize": 11},
}


def source(name: str) -> Any:
    """Start a chart of one entry of ``Plot.data``. Altair would validate each row of data given to it."""
    return alt.Chart(alt.NamedData(name=name))


def view_of(plot: str) -> str:
    """Name the signal that holds the part of a plot's x axis that is in view. plots.js sets it."""
    return f"{plot}_view"


def zooming_x(field: str, plot: str) -> Any:
    """Make an x axis that follows a plot's view. What reaches beyond the view ends at its edge."""
    x = alt.X(f"{field}:Q").scale(domain=alt.expr(view_of(plot)), nice=False, clamp=True)
    return x.axis(tickCount=TICKS, labelFlush=False, labelOverlap=True)


def in_view(begin: str, end: str, plot: str) -> str:
    """Write the test for rows that reach into a plot's view. Only those are drawn, and saved."""
    return f"{end} >= {view_of(plot)}[0] && {begin} <= {view_of(plot)}[1]"


def bar_labels(base: Any, begin: str, end: str, plot: str) -> Any:
    """Write each bar's ``label`` in its part that is in view. The text has the tooltip of ``base``."""
    view = view_of(plot)
    left, right = f"max(datum.{begin}, {view}[0])", f"min(datum.{end}, {view}[1])"
    return (
        base.transform_calculate(room=f"({right} - {left}) / span({view}) * plot_width - 6")
        .transform_filter("datum.room > 22")
        .mark_text(align="left", dx=4, aria=False, limit=alt.expr("datum.room"))
        .encode(text="label:N")
    )


def _label(name: str, room: int) -> str:
    """Shorten a name for a chart. Vega would lose a group named like a member of a JavaScript object."""
    label = shorten(name, room)
    return f"{label} " if _OBJECT_MEMBER.fullmatch(label) else label


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


def largest(figures: Iterable[Figure | Rate | None]) -> float:
    return max((float(figure["value"]) for figure in figures if figure), default=0.0)


def qualified(title: str, figures: Sequence[Marks | None]) -> str:
    """Add to the title of an axis or a series whether any of its figures is in doubt."""
    tests = {"estimated": is_estimated, "unresolved": is_unresolved}
    words = [word for word, test in tests.items() if any(map(test, figures))]
    return f"{title} ~ {' or '.join(words)}" if words else title


def dots(base: Any) -> list[Any]:
    """Draw points, which are hollow where a row's ``doubt`` is true."""
    hole = base.mark_circle(size=26, opacity=alt.expr("datum.doubt ? 1 : 0"), aria=False)
    return [base.mark_circle(size=80, opacity=1), hole.encode(color=alt.value("white"))]


def panel_width(panels: int) -> int:
    return (WIDTH + _GAP) // panels - _GAP


def width_beside(labels: Iterable[str]) -> int:
    """Return the width that an axis with these labels leaves for plots."""
    return WIDTH + 50 - min(7 * max(map(width, labels), default=0), _LABEL_LIMIT)


def side_by_side(panels: Sequence[Any]) -> Any:
    return alt.hconcat(*panels, spacing=18)


def bounds(figure: Figure | Rate, divisor: float = 1.0, ceiling: float = math.inf) -> dict[str, Any]:
    """Return a figure's value, low and high for a chart. A range that is cut at the ceiling ``is_open``."""
    high = math.inf if figure["high"] is None else figure["high"]
    if high == ceiling == math.inf:
        ceiling = _REACH * figure["value"]
    ends = {"value": figure["value"], "low": figure["low"], "high": min(high, ceiling)}
    return {key: rounded(amount / divisor) for key, amount in ends.items()} | (
        {"is_open": True} if high > ceiling else {}
    )


def ceiling_of(figures: Iterable[Figure | Rate | None]) -> float:
    """Return where ranges are cut, so that a very wide one does not flatten all the points."""
    return _REACH * largest(figures)


def arrows(base: Any, rows: Records, channel: str, title: str) -> list[Any]:
    """Draw an arrowhead on each range that goes on beyond the plot, along "x" or "y"."""
    if not any("is_open" in row for row in rows):
        return []
    end = (alt.X if channel == "x" else alt.Y)("high:Q").title(title)
    shape = "triangle-right" if channel == "x" else "triangle-up"
    marks = base.transform_filter("datum.is_open").mark_point(shape=shape, filled=True, size=60, opacity=1)
    return [marks.encode(end)]


def marks_note(*data: Records) -> str:
    """Explain the hollow points, and any arrowhead."""
    is_open = any("is_open" in row for rows in data for row in rows)
    return f"An arrowhead marks a range that goes on. {HOLLOW}" if is_open else HOLLOW


def around(values: Iterable[float], padding: int) -> dict[str, Any]:
    """Return a scale that need not start at 0, but spans at least 2%, so that round-off shows as none."""
    low, high = min(known := list(values)), max(known)
    spare = max(0.02 * high - (high - low), 0) / 2
    return {"zero": False, "padding": padding, "domain": [rounded(low - spare), rounded(high + spare)]}


def distinct(names: Iterable[str], room: int = 32) -> list[str]:
    """Make short labels. Equal ones get a number, or they would share a place on an axis."""
    seen: dict[str, int] = {}
    labels = []
    for name in shorten_apart(list(names), room):
        label = _label(name, room)
        seen[label] = seen.get(label, 0) + 1
        labels.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return labels


_KINDS = ["best trade-off", "not clearly beaten", "beaten in both time and energy"]
_MOST_LABELS = 16


class Cost(NamedTuple):
    name: str
    seconds: Figure
    joules: Figure
    standing: TradeOff


def trade_offs(costs: Sequence[Cost], per: str) -> list[Plot]:
    """Plot energy against time. ``per`` follows both words."""
    if not any(one.standing["best_trade_off"] for one in costs):
        return []
    time_unit, tick = wording.time_unit(largest(one.seconds for one in costs))
    unit, size = wording.joule_unit(largest(one.joules for one in costs))
    kinds, ceiling = (
        [*_KINDS[:-1], f"beaten in both,{per}"] if per else _KINDS,
        ceiling_of(one.joules for one in costs),
    )
    rows: Records = []
    for one, name in zip(costs, distinct((one.name for one in costs), 40), strict=True):
        kind = 0 if one.standing["best_trade_off"] else 2 if one.standing["beaten"] else 1
        rows.append(
            bounds(one.joules, size, ceiling)
            | {"time": rounded(one.seconds["value"] / tick), "kind": kinds[kind]}
            | {"name": name, "label": name if not kind or len(costs) <= _MOST_LABELS else ""}
            | {"energy": ranged(one.joules, (unit, size)), "doubt": in_doubt(one.joules)}
        )
    title = qualified(f"Energy{per} ({unit})", [one.joules for one in costs])
    times, ends = [row["time"] for row in rows], [row[end] for row in rows for end in ("low", "high")]
    x = alt.X("time:Q").title(f"Time{per} ({time_unit})").scale(**around(times, 60)).axis(tickCount=8)
    y = alt.Y("value:Q").title(title).scale(**around(ends, 20)).axis(tickCount=6, minExtent=44)
    colours = {
        kind: colour
        for kind, colour in zip(kinds, (STRONG[0], STRONG[5], STRONG[-1]), strict=True)
        if any(row["kind"] == kind for row in rows)
    }
    colour = alt.Color("kind:N").scale(domain=list(colours), range=list(colours.values()))
    base = source("trade_offs").encode(x=x, color=colour)
    layers = [
        base.transform_filter(f"datum.kind == '{_KINDS[0]}'").mark_line(strokeWidth=1).encode(y=y),
        base.mark_rule(opacity=0.5).encode(y=alt.Y("low:Q").title(title), y2="high:Q"),
        *arrows(base, rows, "y", title),
        *dots(base.encode(y=y, tooltip=["name:N", "time:Q", "energy:N"])),
        base.mark_text(align="left", dx=8, dy=-8).encode(y=y, text="label:N", color=alt.value(INK)),
    ]
    note = (
        f"Points are medians, and upright lines their ranges. An axis may not start at 0. {marks_note(rows)}"
    )
    chart = alt.layer(*layers, width=WIDTH, height=260)
    return [Plot("trade-off", f"Energy against time{per and ',' + per}", chart, {"trade_offs": rows}, note)]
