"""Power against time, above one rank's regions."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import altair as alt
import numpy as np

from hpcenergy.analysis.downsample.call_bars import CallBars
from hpcenergy.analysis.downsample.power_bands import Power
from hpcenergy.analysis.wording import plural
from hpcenergy.api.job_timeline import JobTimeline
from hpcenergy.model.recording import CATCH_ALL, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import style
from hpcenergy.render.report.page import Plot, Records
from hpcenergy.render.report.style import rounded, source
from hpcenergy.render.text.cells import number
from hpcenergy.render.text.summary_table import DOMAIN_NAMES

_MOST_NAMES = 1000
_ROW_HEIGHT = 20


def _power(power: Power, summary: Summary, x: Any, per: float) -> tuple[Any, dict[str, Records]]:
    labels = {d: style.qualified(DOMAIN_NAMES[d], [summary["energy"][d]]) for d in power.domains}
    times = np.round(power.edges / per, 9).tolist()
    data: dict[str, Records] = {"power": [], "gaps": []}
    for domain, series in power.domains.items():
        steps = [
            [None if np.isnan(watts) else rounded(watts) for watts in step]
            for step in zip(series.mean.tolist(), series.least.tolist(), series.most.tolist(), strict=True)
        ]
        # A step is drawn up to the next one that differs, so the ends of a run are enough.
        steps = [steps[0], *steps, steps[-1], []]
        for time, before, step, after in zip(times, steps, steps[1:], steps[2:], strict=False):
            if time == 0 or not before == step == after:
                row = dict(zip(("mean", "least", "most"), step, strict=True))
                data["power"].append({"time": time, "domain": labels[domain], **row})
    unread = np.any([series.unread for series in power.domains.values()], axis=0)
    for begin, end in np.flatnonzero(np.diff(unread, prepend=False, append=False)).reshape(-1, 2):
        data["gaps"].append({"time": times[begin], "end": times[end], "what": "gap in readings, filled in"})

    order = list(labels.values())
    colours = [style.DOMAIN_COLOURS[domain] for domain in labels]
    dashes = [[5, 3] if style.is_estimated(summary["energy"][domain]) else [1, 0] for domain in labels]
    colour = alt.Color("domain:N").scale(domain=order, range=colours)
    colour = colour.legend(symbolType="stroke", symbolSize=400, symbolStrokeWidth=2, symbolOpacity=1)
    base = source("power").encode(x=x, color=colour)
    # With headroom, or a steady line at the top would be clipped.
    top = 1.05 * max(1, *(row["most"] or 0 for row in data["power"]))
    unit, size = style.watt_unit(top)
    y = alt.Y("least:Q").title(f"Power ({unit})").scale(domain=[0, top])
    y = y.axis(tickCount=6, minExtent=44, labelExpr=f"format(datum.value / {size}, '~g')")
    band = base.mark_area(opacity=0.22, interpolate="step-after", clip=True).encode(y=y, y2="most:Q")
    line = base.mark_line(strokeWidth=1.3, interpolate="step-after", clip=True).encode(
        y="mean:Q",
        strokeDash=alt.StrokeDash("domain:N").scale(domain=order, range=dashes),
        tooltip=[
            "domain:N",
            "time:Q",
            *(alt.Tooltip(f"{k}:Q", title=f"{k} W") for k in ("mean", "least", "most")),
        ],
    )
    layers = [band, line.add_params(style.zoom("zoom"))]
    if data["gaps"]:
        fill = alt.Fill("what:N").scale(range=[style.FAINT])
        layers.insert(0, source("gaps").mark_rect(clip=True).encode(x=x, x2="end:Q", fill=fill))
    return alt.layer(*layers, width=style.WIDTH, height=230), data


def _regions(
    call_bars: CallBars, regions: RegionTree, colours: dict[str, str], x: Any, per: float, whole: float
) -> tuple[Any, dict[str, Records]]:
    spent: Counter[int] = Counter()
    for bar in call_bars.bars:
        spent[bar.region] += round((bar.end - bar.begin) * 1e9)
    named = {region for region, _ in spent.most_common(_MOST_NAMES)}
    names = {region: style.region_label(regions.names[region]) for region in named} | {-1: CATCH_ALL}
    data: dict[str, Records] = {
        "names": [
            {
                "id": region,
                "region": name,
                "key": name if name in colours else style.OTHERS,
                "colour": colours.get(name, style.FAINT),
            }
            for region, name in names.items()
        ],
        "bars": [
            {
                "row": bar.row,
                "time": round(bar.begin / per, 9),
                "end": round(bar.end / per, 9),
                "id": bar.region if bar.region in named else -1,
                "calls": bar.calls,
            }
            for bar in call_bars.bars
        ],
    }
    lookup = alt.LookupData(alt.NamedData(name="names"), "id", ["region", "key", "colour"])
    title = f"Rank {call_bars.rank}" if call_bars.rank >= 0 else "Regions"
    y = alt.Y("row:O").title(title).axis(labels=False, ticks=False, domain=False, minExtent=44)
    base = source("bars").transform_lookup("id", lookup).encode(x=x, y=y.scale(paddingInner=0.08))
    colour = alt.Color("key:N").scale(range={"field": "colour"})
    bars = (
        base.transform_calculate(seconds=f"(datum.end - datum.time) * {per}")
        .mark_rect(clip=True, aria=False)
        .encode(
            x2="end:Q",
            color=colour.legend(orient="bottom", columns=6, labelLimit=110, symbolType="square"),
            tooltip=["region:N", "calls:Q", alt.Tooltip("seconds:Q", format=".4~g")],
        )
        .add_params(style.zoom("zoom"))
    )
    labels = style.bar_labels(base, "time", "end", "zoom", whole)
    height = _ROW_HEIGHT * (max(bar.row for bar in call_bars.bars) + 1)
    return alt.layer(bars, labels.encode(text="region:N"), width=style.WIDTH, height=height), data


def timeline(summary: Summary, job_timeline: JobTimeline, colours: dict[str, str]) -> list[Plot]:
    """Draw power against time, above one rank's calls."""
    power, call_bars = job_timeline.power, job_timeline.bars
    unit, per = style.time_unit(power.edges[-1])
    x = alt.X("time:Q").title(f"Time ({unit})").scale(domain=[0, power.edges[-1] / per], nice=False)
    x = x.axis(tickCount=10)
    parts, notes = [], ["Scroll to zoom, drag to move, double-click to reset."]
    has_bars = bool(call_bars and call_bars.bars)
    if power.domains:
        parts.append(_power(power, summary, x.title(None) if has_bars else x, per))
        notes.append(
            f"A line is the counted sensors' mean in steps of {number(power.edges[1], 2)} s. Its band runs "
            "from the least to the most within a step"
            + (", each summed over nodes." if summary["job"]["nodes"] > 1 else ".")
        )
    if call_bars and has_bars:
        parts.append(_regions(call_bars, job_timeline.regions, colours, x, per, power.edges[-1] / per))
        if any(bar.calls > 1 for bar in call_bars.bars):
            notes.append("Short calls are merged, under the name that took the most time.")
        if call_bars.left_out:
            notes.append(f"{plural(call_bars.left_out, 'row')} of deeper regions or other threads left out.")
        if any(warning["code"] == "binned" for warning in summary["warnings"]):
            notes.append("Calls that were kept only as totals have no bars.")
    if call_bars and call_bars.has_launches:
        notes.append("Kokkos kernels have no bars; hpcenergy export shows the traced ones on their streams.")
    if not parts:
        return []
    with warnings.catch_warnings():
        # The two parts are meant to have one zoom.
        warnings.filterwarnings("ignore", "Automatically deduplicated selection")
        chart = alt.vconcat(*(chart for chart, _ in parts), spacing=6)
    chart = chart.resolve_scale(x="shared", color="independent", fill="independent", strokeDash="independent")
    data = {name: rows for _, part in parts for name, rows in part.items()}
    return [Plot("timeline", "Power over time", chart, data, " ".join(notes), dense=True)]
