"""The report of a machine's rooflines."""

from __future__ import annotations

from hpcenergy.analysis.amounts import number
from hpcenergy.model.results.roofline import Rooflines, Series
from hpcenergy.render.report.page import Headline, Page, Section, Table, cell, messages
from hpcenergy.render.report.roofline_plots import energy_roofline, heatmap, time_roofline
from hpcenergy.render.text import roofline_table as tables
from hpcenergy.render.text.cells import shorten


def _table(title: str, rows: tables.Rows, note: str = "") -> Table:
    header, *body = ([text.strip() for text in row] for row in rows)
    return Table(title, header, body, note)


def _headlines(series: Series) -> list[Headline]:
    roofs, energy, name = series["time_roofline"], series["energy_roofline"], tables.series_title(series)
    return [
        Headline("Bandwidth", f"{number(roofs['gbytes_per_second'])} GB/s", name),
        Headline(f"Peak, {series['precision']}", f"{number(roofs['gflops_per_second'])} GFLOP/s", name),
        Headline(
            f"Best efficiency, {series['precision']}",
            f"{cell(energy['best'])} GFLOP/J" if energy else "unknown",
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
    ]
    if (placed := result["placed"]) and placed["regions"]:
        title = f"Placed: {shorten(placed['job'], 120)}"
        sections.append(_table(title, tables.placed_rows(placed, 80), tables.placed_note(placed)))
    if result["together"]:
        sections.append(_table("CPU and GPU together", tables.loss_rows(result)))
    for series in result["series"]:
        note = " ".join(f"{name}: {sentence}" for name, sentence in tables.remarks(series))
        sections.append(_table(tables.series_title(series), tables.point_rows(series), note))
    headlines = _headlines(result["series"][0]) if result["series"] else []
    return Page(
        shorten(result["job"]["label"] or "Rooflines", 200), [tables.facts(result)], headlines, sections
    )
