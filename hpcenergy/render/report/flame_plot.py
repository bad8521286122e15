"""Where the energy went: each region as wide as its joules, below its parent."""

from __future__ import annotations

import altair as alt

from hpcenergy.analysis import amounts
from hpcenergy.analysis.wording import plural
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import style
from hpcenergy.render.report.page import Plot, Records, cell, ranged
from hpcenergy.render.text.cells import shorten, used_marks
from hpcenergy.render.text.json_csv import value_of

_MOST_BARS = 1000
_MOST_DEPTH = 16
_ROW_HEIGHT = 24


def flame(summary: Summary, names: dict[str, str], colours: dict[str, str]) -> list[Plot]:
    """Draw the regions by their energy, if there are any."""
    total, regions = summary["energy"]["total"], summary["regions"]
    # A phase overlaps the other regions.
    regions = [one for one in regions if one["kind"] != PHASE_KIND] or regions
    if not (total and total["value"] and regions):
        return []
    unit, size = amounts.joule_unit(total["value"])
    rows: Records = []
    figures: list[Figure] = []

    def add(path: list[str], depth: int, begin: float, figure: Figure) -> None:
        path = [names.get(name, name) for name in path]
        name = style.region_label(path[-1])
        figures.append(figure)
        rows.append(
            {
                "depth": depth,
                "begin": float(f"{begin / size:.9g}"),
                "end": float(f"{(begin + figure['value']) / size:.9g}"),
                "label": f"{name}  {cell(figure, size)} {unit}",
                "region": shorten("/".join(map(style.region_label, path)), 120),
                "energy": f"{ranged(figure, size)} {unit}",
                "share": f"{figure['value'] / total['value']:.1%}",
                "colour": colours.get(name, style.FAINT),
                "unresolved": figure.get("resolution") == "unresolved",
            }
        )

    add(["whole job"], 0, 0.0, total)
    joules = [value_of(region["energy"]["total"]) or 0.0 for region in regions]
    shallow = (n for n, region in enumerate(regions) if joules[n] and len(region["path"]) <= _MOST_DEPTH)
    # A parent weighs at least as much as its child and comes before it, so the tree stays whole.
    shown = set(sorted(shallow, key=lambda n: -joules[n])[:_MOST_BARS])
    # For each depth, where its next bar begins.
    free = [0.0]
    for n, region in enumerate(regions):
        if (
            n in shown
            and (figure := region["energy"]["total"])
            and (depth := len(region["path"])) <= len(free)
        ):
            begin = free[depth - 1]
            free[depth - 1 :] = [begin + joules[n], begin]
            add(region["path"], depth, begin, figure)
    left_out = len(regions) - (len(rows) - 1)
    if (outside := summary["outside_regions"]["total"]) and outside["value"]:
        add(["(outside regions)"], 1, total["value"] - outside["value"], outside)

    marks = [f"{mark} {meaning}" for mark, meaning in used_marks(figures).items()]
    title = f"Energy ({unit})" + "".join(f"; {mark}" for mark in marks).replace("?", "? or dashed:")
    x = alt.X("begin:Q").title(title).scale(domain=alt.expr(style.view_of("flame")), nice=False)
    y = alt.Y("depth:O").title(None).axis(labels=False, ticks=False, domain=False, minExtent=62)
    base = style.source("flame").encode(
        x=x.axis(grid=False, tickCount=10),
        y=y.scale(paddingInner=0.1),
        tooltip=["region:N", "energy:N", "share:N"],
    )

    bars = base.mark_rect(
        clip=True,
        strokeWidth=0.8,
        fillOpacity=alt.expr("datum.unresolved ? 0.5 : 1"),
        stroke=alt.expr(f"datum.unresolved ? '{style.MUTED}' : 'white'"),
        strokeDash=alt.expr("datum.unresolved ? [3, 2] : []"),
    ).encode(x2="end:Q", fill=alt.Fill("colour:N").scale(None))
    chart = alt.layer(
        bars,
        style.bar_labels(base, "begin", "end", style.view_of("flame")).encode(text="label:N"),
        width=style.WIDTH,
        height=_ROW_HEIGHT * (max(row["depth"] for row in rows) + 1),
    )
    note = "Each region is as wide as its energy, and lies below its parent. Drag a box to zoom."
    note += f" {plural(left_out, 'smaller or deeper region')} left out." if left_out else ""
    return [Plot("flame", "Energy by region", chart, {"flame": rows}, note, whole=total["value"] / size)]
