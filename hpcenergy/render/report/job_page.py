"""The report of one job, and its plots other than the timeline."""

from __future__ import annotations

import math
import os
import time
from typing import Any

import altair as alt

from hpcenergy.analysis import wording
from hpcenergy.analysis.names import bare_function
from hpcenergy.analysis.summary.share import as_shown
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.api.series import JobTimeline
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Finding, Summary
from hpcenergy.render.report import plots
from hpcenergy.render.report.names import Names, whole_names
from hpcenergy.render.report.page import Advice, FlameGraph, Page, Plot, Records, messages
from hpcenergy.render.report.timeline_plot import timeline
from hpcenergy.render.text import answer
from hpcenergy.render.text.answer import consumers
from hpcenergy.render.text.cells import (
    in_doubt,
    is_unresolved,
    meanings,
    ranged,
    shorten,
    value_of,
    written,
)
from hpcenergy.render.text.function_table import function_tables, waiting_sentences
from hpcenergy.render.text.grids import ENERGY, KNOWN_BY, SHARE, folded
from hpcenergy.render.text.kernel_table import kernel_table, rejection_sentences
from hpcenergy.render.text.region_table import View, phase_table, region_table
from hpcenergy.render.text.summary_table import part_table, step_table

_MOST_BARS = 10
#: A name has room for its characters, or the plot would cut off the end that tells it apart.
_NAME_CHARACTERS, _NAME_ROOM, _LABEL_ROOM = 46, 380, 190


def top_consumers(summary: Summary) -> list[Plot]:
    noun, whole, ranked = consumers(summary)
    if len(ranked) > _MOST_BARS + 1:
        ranked[_MOST_BARS:] = [folded(ranked[_MOST_BARS:], noun)]
    words = [KNOWN_BY.text(one) for one in ranked]
    labels = plots.distinct((one["name"] for one in ranked), _NAME_CHARACTERS)
    fulls = whole_names([one.get("full_name") or one["name"] for one in ranked])
    rows = [
        {
            "name": label,
            "full": full,
            "percent": plots.rounded(100 * one["share"]),
            "label": f"{SHARE.text(one)}, {ENERGY.text(one)}" + ("" if word == "sensor" else f" ({word})"),
            "range": ENERGY.range(one),
            "colour": plots.STRONG[0] if one.get("is_work") else plots.STRONG[-1],
            "doubt": in_doubt(one["joules"]),
        }
        for one, label, full, word in zip(ranked, labels, fulls, words, strict=True)
    ]
    if not any(row["percent"] for row in rows):
        return []
    y = alt.Y("name:N").title(None).sort(None)
    y = y.axis(
        ticks=False,
        domain=False,
        labelPadding=6,
        labelColor=plots.INK,
        labelLimit=_NAME_ROOM,
        labelFontSize=12,
    )
    x = alt.X("percent:Q").title(f"Share of {whole} (%)").axis(tickCount=6)
    base = plots.source("top").encode(x=x, y=y, tooltip=[alt.Tooltip("full:N", title=noun), "range:N"])
    bars = base.mark_bar(fillOpacity=alt.expr("datum.doubt ? 0.5 : 1")).encode(
        fill=alt.Fill("colour:N").scale(None)
    )
    width = plots.WIDTH + 50 - _LABEL_ROOM - min(7 * max(len(str(row["name"])) for row in rows), _NAME_ROOM)
    chart = alt.layer(
        bars, base.mark_text(align="left", dx=5).encode(text="label:N"), width=width, height=22 * len(rows)
    )
    notes = ["A region's bar leaves out its children."] if noun == "region" else []
    return [
        Plot(
            "top", f"Energy by {noun}, largest first", chart, {"top": rows}, " ".join(notes + meanings(words))
        )
    ]


_MOST_FLAME_BARS = 1000
_MOST_DEPTH = 16
_ROW_HEIGHT = 24


def flame(summary: Summary, names: Names) -> list[Plot]:
    """Draw the regions by their energy, if there are any."""
    total, regions = summary["energy"]["total"], summary["regions"]
    # A phase overlaps the other regions.
    regions = [one for one in regions if one["kind"] != PHASE_KIND] or regions
    if not (total and total["value"] and regions):
        return []
    unit, size = wording.joule_unit(total["value"])
    rows: Records = []
    figures: list[Figure] = []

    def add(name: str, depth: int, begin: float, figure: Figure) -> None:
        figures.append(figure)
        rows.append(
            {
                "depth": depth,
                "begin": float(f"{begin / size:.9g}"),
                "end": float(f"{(begin + figure['value']) / size:.9g}"),
                "name": name,
                "energy": ranged(figure, (unit, size)),
                "share": f"{figure['value'] / total['value']:.1%}",
                "unresolved": is_unresolved(figure),
            }
        )

    add("whole job", 0, 0.0, total)
    joules = [value_of(region["energy"]["total"]) or 0.0 for region in regions]
    shallow = (n for n, region in enumerate(regions) if joules[n] and len(region["path"]) <= _MOST_DEPTH)
    # A parent weighs at least as much as its child and comes before it, so the tree stays whole.
    shown = set(sorted(shallow, key=lambda n: -joules[n])[:_MOST_FLAME_BARS])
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
            add(region["path"][-1], depth, begin, figure)
    left_out = len(regions) - (len(rows) - 1)
    if (outside := summary["outside_regions"]["total"]) and outside["value"]:
        add("(outside regions)", 1, total["value"] - outside["value"], outside)
    for row, named, figure in zip(
        rows, names.records([row.pop("name") for row in rows]), figures, strict=True
    ):
        row |= named | {"label": f"{named['label']}  {written(figure, (unit, size))}"}

    title = plots.qualified(f"Energy ({unit})", figures)
    title += "; dashed: unresolved" if any(map(is_unresolved, figures)) else ""
    y = alt.Y("depth:O").title(None).axis(labels=False, ticks=False, domain=False)
    depths = list(range(max(row["depth"] for row in rows) + 1))
    base = plots.source("flame").transform_filter(plots.in_view("datum.begin", "datum.end", "flame"))
    base = base.encode(
        x=plots.zooming_x("begin", "flame").title(title),
        y=y.scale(domain=depths, paddingInner=0.1),
        tooltip=[alt.Tooltip("full:N", title="region"), "energy:N", "share:N"],
    )
    bars = base.mark_rect(
        strokeWidth=0.8,
        fillOpacity=alt.expr("datum.unresolved ? 0.5 : 1"),
        stroke=alt.expr(f"datum.unresolved ? '{plots.MUTED}' : 'white'"),
        strokeDash=alt.expr("datum.unresolved ? [3, 2] : []"),
    ).encode(x2="end:Q", fill=alt.Fill("colour:N").scale(None))
    chart = alt.layer(
        bars,
        plots.bar_labels(base, "begin", "end", "flame"),
        width=plots.WIDTH,
        height=_ROW_HEIGHT * len(depths),
    )
    note = "Each region is as wide as its energy, and lies below its parent. Drag a box to zoom."
    note += f" {plural(left_out, 'smaller or deeper region')} left out." if left_out else ""
    return [Plot("flame", "Energy by region", chart, {"flame": rows}, note, whole=total["value"] / size)]


#: A bar with less than this part of the whole stays in its caller.
_LEAST_CALL = 2e-4


def function_flame(summary: Summary, stacks: dict[tuple[str, ...], float]) -> list[FlameGraph]:
    """Draw the sampled stacks by their energy, if there are any."""
    if not (facts := summary["stacks"]) or not stacks:
        return []
    inclusive: dict[tuple[str, ...], float] = {}
    # Of shared hardware, the job has only its share.
    part = (value_of(facts["energy"]["total"]) or 0) / sum(stacks.values())
    for path, joules in stacks.items():
        for depth in range(len(path) + 1):
            inclusive[path[:depth]] = inclusive.get(path[:depth], 0) + joules * part
    bars: dict[tuple[str, ...], list[Any]] = {}
    for path in sorted(inclusive, key=lambda path: (len(path), -inclusive[path])):
        if inclusive[path] >= _LEAST_CALL * inclusive[()]:
            bars[path] = [
                path[-1] if path else facts["region"] or "whole job",
                plots.rounded(inclusive[path]),
                [],
            ]
            if path:
                bars[path[:-1]][2].append(bars[path])
    for bar, name in zip(bars.values(), whole_names([bar[0] for bar in bars.values()]), strict=True):
        bar[0] = name
    note = "Each function is as wide as its energy, and lies below its caller. Click a bar to zoom to it."
    return [FlameGraph("Energy by function", bars[()], note)]


def _bar_of(finding: Finding, summary: Summary, root: list[Any]) -> list[int]:
    """Find the way to the largest bar of a finding's function, or of any function of its library."""
    if not (name := finding["function"]):
        return []
    entries = [one for one in summary["functions"] if name in (one["name"], one["library"])]
    pairs = [(bare_function(one["name"]), os.path.basename(one["file"] or "")) for one in entries]
    # Several files may have a function of that name. The bar of a Python function names its file.
    pairs = [pair for pair in pairs if (finding["place"] or "").startswith(f"{pair[1]}:")] or pairs
    titles = {bare_function(name), *(title for one, file in pairs for title in (one, f"{one} ({file})"))}
    bars: list[tuple[list[int], list[Any]]] = [([], root)]
    for way, (_, _, callees) in bars:
        bars.extend(([*way, n], callee) for n, callee in enumerate(callees))
    return max((one for one in bars if one[1][0] in titles), key=lambda one: one[1][1], default=bars[0])[0]


_MOST_RANKS = 4096


def _extremes(rows: Records, fields: list[str]) -> Records:
    """Thin many ranks to the least and the most, by each field, of each block of neighbours."""
    if len(rows) <= _MOST_RANKS:
        return rows
    size = math.ceil(len(rows) * 2 * len(fields) / _MOST_RANKS)
    kept = set()
    for first in range(0, len(rows), size):
        for field in fields:
            known = [(rows[n][field], n) for n in range(first, min(first + size, len(rows)))]
            known = [entry for entry in known if entry[0] is not None]
            kept |= {min(known)[1], max(known)[1]} if known else set()
    return [rows[n] for n in sorted(kept)]


def rank_spread(summary: Summary) -> list[Plot]:
    """Draw each rank's energy and time, if there are several."""
    # A script, a parent or helpers have no number, and no place among those that have.
    entries = [entry for entry in summary["ranks"] if entry["rank"] >= 0] or summary["ranks"]
    if len(entries) < 2:
        return []
    figures = [entry["joules"] for entry in entries]
    unit, size = wording.joule_unit(plots.largest(figures))
    time_unit, per = wording.time_unit(max(entry["seconds"] for entry in entries))
    titles = {"value": plots.qualified(f"Energy ({unit})", figures)} if any(figures) else {}
    titles["time"] = f"Time ({time_unit})"
    if any(entry["mpi_seconds"] for entry in entries):
        titles["mpi"] = f"Time in MPI ({time_unit})" + ", sampled" * any(
            one["mpi_seconds_range"] for one in entries
        )
    rows = [
        {
            "rank": entry["rank"],
            "node": shorten(entry["node"], 32),
            "time": plots.rounded(entry["seconds"] / per),
            "mpi": entry["mpi_seconds"] and plots.rounded(entry["mpi_seconds"] / per),
            "energy": written(entry["joules"], (unit, size)),
        }
        | (plots.bounds(entry["joules"], size) if entry["joules"] else {"value": None})
        for entry in entries
    ]
    rows = _extremes(rows, list(titles))
    first, last = (pick(entry["rank"] for entry in entries) for pick in (min, max))
    x = alt.X("rank:Q").title("Rank").scale(domain=[first - 0.5, last + 0.5], nice=False, zero=False)
    ticks = {"values": list(range(first, last + 1))} if last - first < 8 else {"tickCount": 6}
    tooltip = ["rank:Q", "node:N", "energy:N", *(f"{field}:Q" for field in titles if field != "value")]
    base = plots.source("ranks").encode(x=x.axis(format="d", grid=False, **ticks), tooltip=tooltip)
    is_few, colour, panels = len(rows) <= 64, plots.STRONG[0], []
    for field, title in titles.items():
        y = alt.Y(f"{field}:Q").title(title).axis(tickCount=4, minExtent=44)
        layers = [base.mark_circle(size=50 if is_few else 8, color=colour, opacity=1, aria=False).encode(y=y)]
        if field == "value":
            rule = base.mark_rule(color=colour if is_few else plots.PALE[0], aria=False)
            layers.insert(0, rule.encode(y=alt.Y("low:Q").title(title), y2="high:Q"))
        panels.append(alt.layer(*layers, width=plots.panel_width(len(titles)), height=130))
    note = "A sensor's energy is split equally among the ranks that share it. Lines are ranges."
    if len(rows) < len(entries):
        note += " For each group of neighbouring ranks, only the lowest and the highest are drawn."
    chart = plots.side_by_side(panels)
    return [Plot("ranks", "Across ranks", chart, {"ranks": rows}, note, dense=not is_few)]


MOST_KERNELS = 30
_MOST_ROWS, _MOST_SAVINGS = 300, 20
_YEAR_2000 = 946_684_800


def _date(summary: Summary) -> str:
    """Say when the job began, in this machine's time zone. An imported log may count its time from 0."""
    begin = (summary["job"]["begin_epoch_seconds"] or 0) - (summary["window"] or {"begin_seconds": 0})[
        "begin_seconds"
    ]
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(begin)) if begin > _YEAR_2000 else ""


def _facts(summary: Summary) -> list[str]:
    job = summary["job"]
    tags = (shorten(f"{key}={value}", 60) for key, value in job["tags"].items())
    facts = [*answer.size_facts(summary), *tags, *answer.state_facts(summary)]
    lines = [shorten(job["command"], 400)] if job["label"] else []
    hardware = some_of([shorten(name, 60) for name in job["hardware"]])
    parts = [_date(summary), ", ".join(facts), f"scope {summary['scope']}", hardware]
    return [*lines, "; ".join(filter(None, parts))]


def job_page(summary: Summary, job_timeline: JobTimeline, stacks: dict[tuple[str, ...], float]) -> Page:
    """Build the page of one job."""
    whole, summary = summary, as_shown(summary)
    job, names = summary["job"], Names(summary)
    grave, advice, details = answer.ranked_notes(summary)
    advice += filter(None, [*rejection_sentences(summary), answer.slurm_sentence(summary)])
    facts = [one["message"] for one in summary["findings"] if not one["advice"]]
    facts += waiting_sentences(summary)
    savings = [(one, shorten(text, 1000)) for one, text in answer.savings(summary)[:_MOST_SAVINGS]]
    view, functions = View(show_all=True, most_rows=_MOST_ROWS), function_flame(summary, stacks)
    changes = [(text, _bar_of(one, summary, functions[0].root) if functions else []) for one, text in savings]
    return Page(
        shorten(job["label"] or job["command"] or "A job", 200),
        _facts(summary),
        [],
        [
            *([Advice(changes)] if changes else []),
            *messages("Warnings", grave, is_warning=True),
            *messages("To learn more", advice[:1]),
            *timeline(whole, job_timeline, names, savings),
            *top_consumers(summary),
            *step_table(summary, view.most),
            *phase_table(summary, view),
            *kernel_table(summary, view._replace(most_rows=MOST_KERNELS)),
            *flame(summary, names),
            *functions,
            *function_tables(summary, view),
            *function_tables(summary, view._replace(by="line", most_rows=MOST_KERNELS)),
            *rank_spread(summary),
            *part_table(summary, view),
            *region_table(summary, view),
            *messages("Notes", [*facts, *advice[1:], *details]),
        ],
        [*answer.lead(summary), *answer.footprint_sentences(summary, False)],
    )
