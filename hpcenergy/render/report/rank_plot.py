"""The spread across ranks."""

from __future__ import annotations

import math

import altair as alt

from hpcenergy.analysis import amounts
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import style
from hpcenergy.render.report.page import Plot, Records, cell
from hpcenergy.render.text.cells import shorten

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


def ranks(summary: Summary) -> list[Plot]:
    """Draw each rank's energy and time, if there are several."""
    # A script, a parent or helpers have no number, and no place among those that have.
    entries = [entry for entry in summary["ranks"] if entry["rank"] >= 0] or summary["ranks"]
    if len(entries) < 2:
        return []
    figures = [entry["joules"] for entry in entries]
    unit, size = amounts.joule_unit(style.largest(figures))
    time_unit, per = amounts.time_unit(max(entry["seconds"] for entry in entries))
    titles = {"value": style.qualified(f"Energy ({unit})", figures)} if any(figures) else {}
    titles["time"] = f"Time ({time_unit})"
    if any(entry["mpi_seconds"] for entry in entries):
        titles["mpi"] = f"Time in MPI ({time_unit})"
    rows = [
        {
            "rank": entry["rank"],
            "node": shorten(entry["node"], 32),
            "time": style.rounded(entry["seconds"] / per),
            "mpi": entry["mpi_seconds"] and style.rounded(entry["mpi_seconds"] / per),
            "energy": f"{cell(entry['joules'], size)} {unit}",
        }
        | (style.bounds(entry["joules"], size) if entry["joules"] else {"value": None})
        for entry in entries
    ]
    rows = _extremes(rows, list(titles))
    first, last = (pick(entry["rank"] for entry in entries) for pick in (min, max))
    x = alt.X("rank:Q").title("Rank").scale(domain=[first - 0.5, last + 0.5], nice=False, zero=False)
    ticks = {"values": list(range(first, last + 1))} if last - first < 8 else {"tickCount": 6}
    tooltip = ["rank:Q", "node:N", "energy:N", *(f"{field}:Q" for field in titles if field != "value")]
    base = style.source("ranks").encode(x=x.axis(format="d", grid=False, **ticks), tooltip=tooltip)
    is_few, colour, panels = len(rows) <= 64, style.STRONG[0], []
    for field, title in titles.items():
        y = alt.Y(f"{field}:Q").title(title).axis(tickCount=4, minExtent=44)
        layers = [base.mark_circle(size=50 if is_few else 8, color=colour, opacity=1, aria=False).encode(y=y)]
        if field == "value":
            rule = base.mark_rule(color=colour if is_few else style.PALE[0], aria=False)
            layers.insert(0, rule.encode(y=alt.Y("low:Q").title(title), y2="high:Q"))
        panels.append(alt.layer(*layers, width=style.panel_width(len(titles)), height=130))
    note = "A sensor's energy is split equally among the ranks that share it. Lines are ranges."
    if len(rows) < len(entries):
        note += " For each group of neighbouring ranks, only the lowest and the highest are drawn."
    chart = style.side_by_side(panels)
    return [Plot("ranks", "Across ranks", chart, {"ranks": rows}, note, dense=not is_few)]
