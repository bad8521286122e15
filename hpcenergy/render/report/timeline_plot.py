"""Power against time, above one rank's regions."""

from __future__ import annotations

from collections import Counter
from typing import Any

import altair as alt
import numpy as np

from hpcenergy.analysis import wording
from hpcenergy.analysis.downsample import CallBars, Power
from hpcenergy.analysis.wording import number, plural
from hpcenergy.api.series import JobTimeline
from hpcenergy.model.recording import CATCH_ALL
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Plot, Records
from hpcenergy.render.report.plots import rounded, source
from hpcenergy.render.text.cells import DOMAIN_NAMES, is_estimated

_MOST_NAMES = 1000
_ROW_HEIGHT = 20


def _power(power: Power, summary: Summary, x: Any, per: float) -> tuple[Any, dict[str, Records]]:
    labels = {d: plots.qualified(DOMAIN_NAMES[d], [summary["energy"][d]]) for d in power.domains}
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
    colours = [plots.DOMAIN_COLOURS[domain] for domain in labels]
    dashes = [[5, 3] if is_estimated(summary["energy"][domain]) else [1, 0] for domain in labels]
    colour = alt.Color("domain:N").scale(domain=order, range=colours)
    colour = colour.legend(symbolType="stroke", symbolSize=400, symbolStrokeWidth=2, symbolOpacity=1)
    base = source("power").encode(x=x, color=colour)
    # With headroom, or a steady line at the top would be clipped.
    top = 1.05 * max(1, *(row["most"] or 0 for row in data["power"]))
    unit, size = wording.watt_unit(top)
    y = alt.Y("least:Q").title(f"Power ({unit})").scale(domain=[0, top])
    y = y.axis(tickCount=6, minExtent=44, labelExpr=f"format(datum.value / {size}, '~g')")
    band = base.mark_area(opacity=0.22, interpolate="step-after", clip=True).encode(y=y, y2="most:Q")
    line = base.mark_line(strokeWidth=1.3, interpolate="step-after", clip=True).encode(
        y="mean:Q",
        strokeDash=alt.StrokeDash("domain:N").scale(domain=order, range=dashes),
    )
    layers = [band, line]
    if data["gaps"]:
        fill = alt.Fill("what:N").scale(range=[plots.FAINT])
        layers.insert(0, source("gaps").mark_rect(clip=True).encode(x=x, x2="end:Q", fill=fill))
    return alt.layer(*layers, width=plots.WIDTH, height=230), data


def _regions(
    call_bars: CallBars, names_of: list[str], colours: dict[str, str], x: Any, per: float
) -> tuple[Any, dict[str, Records]]:
    spent: Counter[int] = Counter()
    for bar in call_bars.bars:
        spent[bar.region] += round((bar.end - bar.begin) * 1e9)
    named = {region for region, _ in spent.most_common(_MOST_NAMES)}
    names = {region: plots.region_label(names_of[region]) for region in named} | {-1: CATCH_ALL}
    data: dict[str, Records] = {
        "names": [
            {
                "id": region,
                "region": name,
                "key": name if name in colours else plots.OTHERS,
                "colour": colours.get(name, plots.FAINT),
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
            color=colour.legend(orient="bottom", columns=3, labelLimit=250, symbolType="square"),
            tooltip=["region:N", "calls:Q", alt.Tooltip("seconds:Q", format=".4~g")],
        )
    )
    labels = plots.bar_labels(base, "time", "end", plots.view_of("timeline"))
    height = _ROW_HEIGHT * (max(bar.row for bar in call_bars.bars) + 1)
    return alt.layer(bars, labels.encode(text="region:N"), width=plots.WIDTH, height=height), data


def _above_the_line(summary: Summary, power: Power) -> list[str]:
    """Say why a table has watts that the GPU's line never reaches, if it has."""
    watts = [one["watts"]["value"] for one in summary["kernels"] if one["watts"]]
    watts += [
        gpu["value"] / one["seconds"] / max(one["ranks"], 1)
        for one in summary["regions"]
        if (gpu := one["energy"]["gpu"]) and gpu.get("resolution") == "fitted" and one["seconds"]
    ]
    if "gpu" not in power.domains or not np.any(line := np.nan_to_num(power.domains["gpu"].mean)):
        return []
    if (most := max(watts, default=0)) <= 1.02 * np.percentile(line, 95) / max(summary["job"]["gpus"], 1):
        return []
    return [
        f"A kernel draws up to {number(most)} W, "
        "which is more than the line usually shows per GPU. The sensor "
        "averages over many short kernels and the pauses between them, and so does the line."
    ]


def timeline(
    summary: Summary, job_timeline: JobTimeline, names: dict[str, str], colours: dict[str, str]
) -> list[Plot]:
    """Draw power against time, above one rank's calls."""
    power, call_bars = job_timeline.power, job_timeline.bars
    unit, per = wording.time_unit(power.edges[-1])
    x = alt.X("time:Q").title(f"Time ({unit})").scale(domain=alt.expr(plots.view_of("timeline")), nice=False)
    x = x.axis(tickCount=10)
    parts, notes = [], ["Drag a box to zoom."]
    if window := summary["window"]:
        notes.append(
            f"Time counts from the window's start, {wording.duration(window['begin_seconds'])} into the job."
        )
    has_bars = bool(call_bars and call_bars.bars)
    if power.domains:
        parts.append(_power(power, summary, x.title(None) if has_bars else x, per))
        notes.append(
            f"A line is the counted sensors' mean in steps of {wording.duration(power.edges[1])}. "
            "Its band runs from the lowest to the highest power within a step"
            + (", each summed over nodes." if summary["job"]["nodes"] > 1 else ".")
        )
    if call_bars and has_bars:
        names_of = [names.get(name, name) for name in job_timeline.regions.names]
        parts.append(_regions(call_bars, names_of, colours, x, per))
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
    notes += _above_the_line(summary, power)
    chart = alt.vconcat(*(chart for chart, _ in parts), spacing=6)
    chart = chart.resolve_scale(x="shared", color="independent", fill="independent", strokeDash="independent")
    data = {name: rows for _, part in parts for name, rows in part.items()}
    return [
        Plot(
            "timeline",
            "Power over time",
            chart,
            data,
            " ".join(notes),
            True,
            float(power.edges[-1] / per),
            unit * bool(power.domains),
        )
    ]
