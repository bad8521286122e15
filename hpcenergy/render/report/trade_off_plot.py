"""Energy against time, with the configurations that no other beats in both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import altair as alt

from hpcenergy.analysis import amounts
from hpcenergy.model.results.figure import Figure
from hpcenergy.render.report import style
from hpcenergy.render.report.page import Plot, ranged

_KINDS = ["best trade-off", "beaten in both time and energy"]
_MOST_LABELS = 16


class Cost(NamedTuple):
    name: str
    seconds: Figure
    joules: Figure
    is_best: bool


def trade_offs(costs: Sequence[Cost]) -> list[Plot]:
    if not any(one.is_best for one in costs):
        return []
    time_unit, per = amounts.time_unit(style.largest(one.seconds for one in costs))
    unit, size = amounts.joule_unit(style.largest(one.joules for one in costs))
    rows = [
        style.bounds(one.joules, size)
        | {"time": style.rounded(one.seconds["value"] / per), "kind": _KINDS[not one.is_best]}
        | {"name": name, "label": name * (one.is_best or len(costs) <= _MOST_LABELS)}
        | {"energy": f"{ranged(one.joules, size)} {unit}", "doubt": style.doubt(one.joules)}
        for one, name in zip(costs, style.distinct((one.name for one in costs), 40), strict=True)
    ]
    title = style.qualified(f"Energy ({unit})", [one.joules for one in costs])
    x = alt.X("time:Q").title(f"Time ({time_unit})").scale(zero=False, padding=60).axis(tickCount=8)
    y = alt.Y("value:Q").title(title).scale(zero=False, padding=20).axis(tickCount=6, minExtent=44)
    colour = alt.Color("kind:N").scale(domain=_KINDS, range=[style.STRONG[0], style.STRONG[-1]])
    base = style.source("trade_offs").encode(x=x, color=colour)
    layers = [
        base.transform_filter(f"datum.kind == '{_KINDS[0]}'").mark_line(strokeWidth=1).encode(y=y),
        base.mark_rule(opacity=0.5).encode(y=alt.Y("low:Q").title(title), y2="high:Q"),
        *style.dots(base.encode(y=y, tooltip=["name:N", "time:Q", "energy:N"])),
        base.mark_text(align="left", dx=8, dy=-8).encode(y=y, text="label:N", color=alt.value(style.INK)),
    ]
    note = f"Points are medians, and upright lines their ranges. An axis may not start at 0. {style.HOLLOW}"
    chart = alt.layer(*layers, width=style.WIDTH, height=260)
    return [Plot("trade-off", "Energy against time", chart, {"trade_offs": rows}, note)]
