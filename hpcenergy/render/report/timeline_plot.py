"""Power against time, above the stages, the findings and one rank's calls."""

from __future__ import annotations

from typing import Any

import altair as alt
import numpy as np

from hpcenergy.analysis import wording
from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.bars import GPU, HOST, UNSEEN, CallBars
from hpcenergy.analysis.downsample import Power
from hpcenergy.analysis.summary.share import as_shown
from hpcenergy.analysis.wording import number, plural
from hpcenergy.api.columns import mean_power
from hpcenergy.api.series import JobTimeline
from hpcenergy.model.recording import CATCH_ALL
from hpcenergy.model.results.summary import Finding, StageEntry, Summary
from hpcenergy.render.report import plots
from hpcenergy.render.report.names import Names
from hpcenergy.render.report.page import Plot, Records
from hpcenergy.render.report.plots import rounded, source
from hpcenergy.render.text.cells import DOMAIN_NAMES, is_estimated, shorten, written

_MOST_NAMES = 1000
_ROW_HEIGHT = 18
#: Bars are stored in whole ticks, which makes them small.
_TICK_NS = 100
#: Calls that are narrower than so many pixels share a bar, until a zoom widens them.
_LEAST_PIXELS = 2
_VIEW = plots.view_of("timeline")
#: A chart, and its data.
_Panel = tuple[Any, dict[str, Records]]


def _power(power: Power, summary: Summary, x: Any, per: float) -> _Panel:
    labels = {d: plots.qualified(DOMAIN_NAMES[d], [summary["energy"][d]]) for d in power.domains}
    times = np.round(power.edges / per, 9).tolist()
    data: dict[str, Records] = {"power": [], "gaps": []}
    for domain, series in power.domains.items():
        watts = (
            [None if np.isnan(one) else rounded(one) for one in row.tolist()]
            for row in (series.mean, series.least, series.most)
        )
        steps = list(zip(*watts, series.unread.tolist(), strict=True))
        # A step is drawn up to the next one that differs, so the ends of a run are enough.
        steps = [steps[0], *steps, steps[-1], ()]
        for time, before, step, after in zip(times, steps, steps[1:], steps[2:], strict=False):
            if time == 0 or not before == step == after:
                row = dict(zip(("mean", "least", "most"), step, strict=False)) | (
                    {"gap": 1} if step[3] else {}
                )
                data["power"].append({"time": time, "domain": labels[domain], **row})
    unread = np.any([series.unread for series in power.domains.values()], axis=0)
    for begin, end in np.flatnonzero(np.diff(unread, prepend=False, append=False)).reshape(-1, 2):
        data["gaps"].append({"time": times[begin], "end": times[end], "what": "gap in readings, filled in"})

    order = list(labels.values())
    colours = [plots.DOMAIN_COLOURS[domain] for domain in labels]
    dashes = [[5, 3] if is_estimated(summary["energy"][domain]) else [1, 0] for domain in labels]
    colour = alt.Color("domain:N").scale(domain=order, range=colours)
    colour = colour.legend(
        columns=alt.expr("floor(plot_width / 160)"),
        symbolType="stroke",
        symbolSize=400,
        symbolStrokeWidth=2,
        symbolOpacity=1,
    )
    # The line needs the nearest point on each side of the view.
    base = source("power").transform_window(before="lag(time)", after="lead(time)", groupby=["domain"])
    base = base.transform_filter(plots.in_view("datum.before", "(datum.after || datum.time)", "timeline"))
    base = base.encode(x=x, color=colour)
    # With headroom, or a steady line at the top would be clipped.
    top = 1.05 * max(1, *(row["most"] or 0 for row in data["power"]))
    unit, size = wording.watt_unit(top)
    y = alt.Y("least:Q").title(f"Power ({unit})").scale(domain=[0, top], clamp=True)
    y = y.axis(tickCount=6, minExtent=44, labelExpr=f"format(datum.value / {size}, '~g')")
    band = base.mark_area(opacity=0.22, interpolate="step-after").encode(y=y, y2="most:Q")
    line = base.mark_line(strokeWidth=1.3, interpolate="step-after").encode(
        y="mean:Q",
        strokeDash=alt.StrokeDash("domain:N").scale(domain=order, range=dashes),
    )
    layers = [band, line]
    if data["gaps"]:
        fill = alt.Fill("what:N").scale(domain=[data["gaps"][0]["what"]], range=[plots.FAINT])
        gaps = source("gaps").transform_filter(plots.in_view("datum.time", "datum.end", "timeline"))
        layers.insert(0, gaps.mark_rect().encode(x=x, x2="end:Q", fill=fill))
    return alt.layer(*layers, width=plots.WIDTH, height=230), data


def _row_axis(headings: list[str]) -> Any:
    """Make the y axis of rows of bars. The headings become code, so they must be our own words."""
    axis = alt.Axis(
        labelExpr=f"{headings}[datum.value]", ticks=False, domain=False, labelPadding=6, labelColor=plots.INK
    )
    return alt.Y("row:O", axis=axis, title=None).scale(domain=list(range(len(headings))), paddingInner=0.1)


def _spans(summary: Summary, savings: list[tuple[Finding, str]], x: Any, per: float) -> _Panel:
    """Draw a row of the stages, and one for the time in which each finding was judged."""
    headings, rows = ["Stages"] * bool(summary["stages"]), []

    def add(span: StageEntry | Finding, label: str, tip: str, colour: str) -> None:
        begin, end = span["begin_seconds"] / per, (span["begin_seconds"] + span["seconds"]) / per
        rows.append(
            {
                "row": len(headings) - 1,
                "time": begin,
                "end": end,
                "label": label,
                "tip": tip,
                "colour": colour,
            }
        )

    for stage in summary["stages"]:
        joules, seconds = stage["energy"]["total"], stage["seconds"]
        label = stage["name"] + f": {written(joules, wording.joule_unit)}" * bool(joules)
        watts = f", at {written(mean_power(joules, seconds), wording.watt_unit)}" * bool(joules)
        add(
            stage,
            label,
            f"{label} in {wording.duration(seconds)}{watts}",
            "#b8c4d0" if stage["name"] == "main loop" else plots.FAINT,
        )
    for count, (finding, text) in enumerate(savings, 1):
        headings.append(f"Finding {count}")
        add(finding, shorten(finding["place"] or text, 120), text, "#fbe3b0")
    base = source("spans").transform_filter(plots.in_view("datum.time", "datum.end", "timeline"))
    base = base.encode(x=x, y=_row_axis(headings), tooltip="tip:N")
    bars = base.mark_rect(stroke="white").encode(x2="end:Q", fill=alt.Fill("colour:N").scale(None))
    labels = plots.bar_labels(base, "time", "end", "timeline")
    return alt.layer(bars, labels, width=plots.WIDTH, height=_ROW_HEIGHT * len(headings)), {"spans": rows}


def _bar_data(call_bars: CallBars, job_timeline: JobTimeline, names: Names) -> dict[str, Records]:
    """Give the bars as one record of columns for each row, and the names to which their ``id`` points."""
    recorded, every = [*job_timeline.regions.names, *UNSEEN], [one.times for one in call_bars.bars]
    spent = np.sum([sums_by(one.labels, one.lengths + 1.0, len(recorded)) for one in every], axis=0)
    named = [n for n in np.argsort(-spent)[:_MOST_NAMES].tolist() if spent[n]]
    ids = np.full(len(recorded), len(named))
    ids[named] = range(len(named))
    records = names.records([*(recorded[n] for n in named), CATCH_ALL])
    bars = []
    for row, times, calls, doubt in call_bars.bars:
        begins, ends = ((ns - job_timeline.origin_ns) // _TICK_NS for ns in (times.begins, times.ends))
        columns = {"tick": begins, "ticks": ends - begins, "id": ids[times.labels], "count": calls}
        bars.append({"row": row, "doubt": doubt} | {key: one.tolist() for key, one in columns.items()})
    return {"names": [one | {"id": n} for n, one in enumerate(records)], "bars": bars}


def _bars(call_bars: CallBars, data: dict[str, Records], x: Any, per: float) -> Any:
    """Draw the calls that are in view. Narrow ones share a bar, under the name that took the most time."""
    tick = _TICK_NS / 1e9 / per
    least = f"({_LEAST_PIXELS / tick} * span({_VIEW}) / plot_width)"
    slot = ["row", "doubt", "slot", "is_wide"]
    merged = (
        source("bars")
        .transform_flatten(["tick", "ticks", "id", "count"])
        .transform_calculate(begin=f"datum.tick * {tick}", after=f"(datum.tick + datum.ticks) * {tick}")
        .transform_filter(plots.in_view("datum.begin", "datum.after", "timeline"))
        .transform_calculate(
            is_wide=f"datum.ticks >= {least}",
            slot=f"datum.is_wide ? datum.tick : floor(datum.tick / {least})",
        )
        .transform_aggregate(
            first="min(begin)",
            last="max(after)",
            spent="sum(ticks)",
            some="sum(count)",
            groupby=[*slot, "id"],
        )
        .transform_aggregate(
            time="min(first)", end="max(last)", top="argmax(spent)", calls="sum(some)", groupby=slot
        )
        .transform_calculate(id="datum.top.id", seconds=f"(datum.end - datum.time) * {per}")
        .transform_lookup(
            "id", alt.LookupData(alt.NamedData(name="names"), "id", ["label", "full", "key", "colour"])
        )
        .transform_calculate(
            tip="(datum.calls > 1 ? datum.calls + ' short calls, mostly of ' : '') + datum.full + '\\n'"
            " + (datum.doubt ? '~' : '') + format(datum.seconds, datum.seconds < 1 ? '.3~s' : '.4~r') + 's'"
        )
    )
    y = _row_axis(call_bars.headings).title(f"Rank {call_bars.rank}" if call_bars.rank >= 0 else None)
    base = merged.encode(x=x, y=y, tooltip="tip:N")
    used = {number for one in data["bars"] for number in one["id"]}
    colours = {one["key"]: one["colour"] for one in data["names"] if one["id"] in used}
    keys = sorted(colours, key=lambda key: key.startswith("("))
    colour = alt.Color("key:N").scale(domain=keys, range=[colours[key] for key in keys])
    columns = alt.expr("max(floor(plot_width / 260), 1)")
    bars = base.mark_rect(
        aria=False,
        fillOpacity=alt.expr("datum.doubt ? 0.45 : 1"),
        # An outline parts two wide calls of one name, and keeps a narrow one visible.
        stroke=alt.expr("datum.is_wide ? 'white' : datum.colour"),
        strokeOpacity=alt.expr("datum.doubt ? 0.45 : 1"),
        strokeWidth=0.7,
    ).encode(x2="end:Q", color=colour.legend(orient="bottom", columns=columns, symbolType="square"))
    labels = plots.bar_labels(base, "time", "end", "timeline")
    return alt.layer(bars, labels, width=plots.WIDTH, height=_ROW_HEIGHT * len(call_bars.headings))


def _bar_notes(call_bars: CallBars, summary: Summary) -> list[str]:
    headings, every, left_out = call_bars.headings, call_bars.bars, plural(call_bars.left_out, "row")
    notes = {
        f"{GPU} bars show when one of the rank's GPUs did a region's work.": GPU in headings,
        f"{HOST} bars show when the program was in a region.": HOST in headings and headings[0] != HOST,
        "Each thread or section has a track of its own.": f"{HOST}, track 2" in headings,
        "Some short calls stay merged at any zoom; hpcenergy export has them all.": any(
            one.calls.max() > 1 for one in every
        ),
        f"{left_out} of deeper regions or other threads left out.": call_bars.left_out,
        "Calls that were kept only as totals have no bars.": any(
            warning["code"] == "binned" for warning in summary["warnings"]
        ),
    }
    return [note for note, applies in notes.items() if applies]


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
    whole: Summary, job_timeline: JobTimeline, names: Names, savings: list[tuple[Finding, str]]
) -> list[Plot]:
    """Draw the timeline. Its power is that of the ``whole`` hardware, also if the job has only a share."""
    power, call_bars = job_timeline.power, job_timeline.bars
    unit, per = wording.time_unit(power.edges[-1])
    x = plots.zooming_x("time", "timeline").title(f"Time ({unit})")
    parts, notes = [], ["Drag a box to zoom."]
    if window := whole["window"]:
        notes.append(
            f"Time counts from the window's start, {wording.duration(window['begin_seconds'])} into the job."
        )
    has_bars, has_spans = bool(call_bars and call_bars.bars), bool(whole["stages"] or savings)
    upper_x = x.title(None) if has_bars else x
    if power.domains:
        bare_x = x.axis(tickCount=plots.TICKS, labels=False, ticks=False, title=None)
        parts.append(_power(power, whole, bare_x if has_spans else upper_x, per))
        notes.append(
            f"A line is the counted sensors' mean in steps of {wording.duration(power.edges[1])}. "
            "Its band runs from the lowest to the highest power within a step"
            + (", each summed over nodes." if whole["job"]["nodes"] > 1 else ".")
        )
        notes += ["Lines are of the whole hardware, which the job shared."] * bool(whole["job_share"])
    if has_spans:
        parts.append(_spans(as_shown(whole), savings, upper_x, per))
        notes += ["A finding's bar covers the time in which it was looked for."] * bool(savings)
    if call_bars and has_bars:
        if any(one.is_estimated for one in call_bars.bars):
            x = x.title(f"Time ({unit}); pale bars: estimated from the calls that were timed")
        data = _bar_data(call_bars, job_timeline, names)
        parts.append((_bars(call_bars, data, x, per), data))
        notes += _bar_notes(call_bars, whole)
    if not parts:
        return []
    notes += _above_the_line(whole, power)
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
