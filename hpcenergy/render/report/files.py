"""A page as a file: HTML that needs nothing else, or its plots as one image."""

from __future__ import annotations

import base64
import hashlib
import json
import subprocess
import sys
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import altair as alt
import vl_convert

from hpcenergy.api.columns import Row
from hpcenergy.errors import Error
from hpcenergy.render.report.page import Advice, FlameGraph, Messages, Page, Plot, Section
from hpcenergy.render.report.plots import CONFIG, WIDTH, view_of
from hpcenergy.render.text.cells import DOUBT_LEGEND, printable, shorten
from hpcenergy.render.text.grids import Column, Table, explanations, split_to_fit
from hpcenergy.system import installation
from hpcenergy.system.installation import own_environment
from hpcenergy.system.version import full_version

_HERE = Path(__file__).parent
_VEGA_LITE = ".".join(alt.VEGALITE_VERSION.split(".")[:2])
#: PyTorch's longest names have about 5,000 characters.
_LONGEST_NAME, _LONGEST_SHOWN = 10_000, 120
#: About so many characters fit across a page.
_TABLE_ROOM = 100


class Look(NamedTuple):
    """What the user asks of an image. The sizes are in pixels, without axes and legends."""

    title: str | None = None
    width: int | None = None
    height: int | None = None


def _resize(chart: dict[str, Any], look: Look) -> None:
    if "width" in chart and look.width:
        chart["width"] *= look.width / WIDTH
    if "height" in chart and look.height:
        chart["height"] = look.height
    for part in (*chart.get("vconcat", ()), *chart.get("hconcat", ())):
        _resize(part, look)


def _specification(chart: Any, plots: list[Plot], look: Look) -> dict[str, Any]:
    data = {name: rows for plot in plots for name, rows in plot.data.items()}
    _resize(specification := chart.to_dict(), look)
    signals = [
        {"name": view_of(plot.name), "value": [0, plot.whole]} for plot in plots if plot.whole is not None
    ]
    signals += [{"name": "plot_width", "value": look.width or WIDTH}, *specification.get("params", [])]
    title = {"title": printable(look.title)} if look.title else {}
    return {**specification, **title, "params": signals, "config": CONFIG, "datasets": data}


def _version() -> str | None:
    """Return the Vega-Lite that Altair writes for, or None for the newest that vl-convert has."""
    return _VEGA_LITE if _VEGA_LITE in vl_convert.get_vegalite_versions() else None


def can_draw() -> bool:
    """Tell whether vl-convert runs here. It reserves tens of GB of addresses, and aborts if it cannot."""
    if not installation.is_memory_limited():
        return True
    trial = subprocess.run(
        [sys.executable, "-c", "import vl_convert; vl_convert.javascript_bundle()"],
        env=own_environment(),
        capture_output=True,
        preexec_fn=installation.forbid_core_file,
    )
    return trial.returncode == 0


def image(page: Page, suffix: str, name: str | None = None, look: Look | None = None) -> bytes:
    """Draw all the plots, one below another, or the one with this name."""
    if not page.plots:
        raise Error("there is nothing to plot, since no energy or region was recorded")
    plots = [plot for plot in page.plots if name in (None, plot.name)]
    if not plots:
        raise Error(f"there is no plot {name!r} here", f"give {', '.join(plot.name for plot in page.plots)}")
    chart = plots[0].chart
    if name is None:
        chart = alt.vconcat(*(alt.vconcat(plot.chart, title=plot.title) for plot in plots), spacing=36)
        chart = chart.resolve_scale(color="independent", strokeDash="independent", shape="independent")
    specification = _specification(chart, plots, look or Look())
    options: dict[str, Any] = {"vl_version": _version(), "allowed_base_urls": []}
    if suffix == ".svg":
        return vl_convert.vegalite_to_svg(specification, **options).encode()
    if suffix == ".pdf":
        return vl_convert.vegalite_to_pdf(specification, **options)
    return vl_convert.vegalite_to_png(specification, ppi=144, **options)


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{f'{tag} {attributes}'.strip()}>{escape(text)}</{tag}>"


def _data(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # With no "<" in it, nothing can end the script element or open a comment.
    return '<script type="application/json">' + text.replace("<", "\\u003c") + "</script>"


def _plot(plot: Plot) -> str:
    attributes = f'id="{plot.name}" data-renderer="{"canvas" if plot.dense else "svg"}"'
    attributes += f' data-view="{view_of(plot.name)}"' if plot.whole is not None else ""
    attributes += f' data-time-unit="{plot.time_unit}"' if plot.time_unit else ""
    return f"<figure {attributes}>{_data(_specification(plot.chart, [plot], Look()))}</figure>"


def _name_cell(column: Column, row: Row) -> str:
    """Write a row's first cell, in which a click shows a shortened name in full."""
    name = shorten(column.text(row), _LONGEST_SHOWN)
    content, full = escape(name), shorten(row.get("full_name", column.text(row)), _LONGEST_NAME)
    if full != name:
        summary = _element("summary", name, 'style="cursor:pointer"')
        content = f"<details>{summary}{_element('p', full, 'class=note')}</details>"
    return f'<td style="padding-left:{0.5 + min(row.get("depth", 0), 12)}em">{content}</td>'


def _cell(column: Column, row: Row) -> str:
    below = _element("div", ends, "class=note style=margin:0") if (ends := column.range(row)) else ""
    return f"<td>{escape(shorten(column.text(row), _LONGEST_SHOWN))}{below}</td>"


def _table(table: Table) -> str:
    first, *others = table.columns
    header = "".join(
        _element("th", shorten(column.heading, _LONGEST_SHOWN), "data-text" * column.is_text)
        for column in table.columns
    )
    lines = (
        f'<tr data-depth="{row.get("depth", 0)}">{_name_cell(first, row)}'
        f"{''.join(_cell(column, row) for column in others)}</tr>"
        for row in table.rows
    )
    return f'<div class="wide"><table><thead><tr>{header}</tr></thead>{"".join(lines)}</table></div>'


def _note(text: str) -> str:
    return _element("p", text, 'class="note"') if text else ""


def _advice(advice: Advice) -> str:
    link = ' <a href="#functions" data-bar="{}">Show it in the flame graph</a>'
    items = "".join(f"<li>{escape(text)}{link.format(bar) if bar else ''}</li>" for text, bar in advice.items)
    note = _note("Savings may overlap, so do not add them up." * (len(advice.items) > 1))
    return f'<section class="advice"><h2>What to change</h2><ol>{items}</ol>{note}</section>'


def _section(section: Section) -> str:
    if isinstance(section, Advice):
        return _advice(section)
    title = _element("h2", shorten(section.title, 200))
    if isinstance(section, Messages):
        items = "".join(_element("li", item) for item in section.items)
        kind = "warnings" if section.is_warning else "findings"
        return f'<section class="{kind}">{title}<ul>{items}</ul></section>'
    if isinstance(section, FlameGraph):
        search = '<div class="tools"><input type="search" placeholder="Search" aria-label="Search"></div>'
        bars = '<output class="note"></output><div class="wide"><div class="bars"></div></div>'
        bars += _data(section.root)
        return f'<section class="flame" id="functions">{title}{search}{bars}{_note(section.note)}</section>'
    if isinstance(section, Plot):
        return f'<section class="plot">{title}{_plot(section)}{_note(section.note)}</section>'
    table = section._replace(columns=[column for column in section.columns if not column.is_range])
    parts = [title + _table(part) for part in split_to_fit(table, _TABLE_ROOM)]
    # The page explains the mark once, at its end.
    parts[-1] += _note(" ".join(one for one in explanations([table]) if one != DOUBT_LEGEND))
    return "".join(f"<section>{part}</section>" for part in parts)


def html(page: Page) -> bytes:
    """Write a page as one HTML file that makes no request."""
    scripts = [(_HERE / "tables.js").read_text()]
    if any(isinstance(section, FlameGraph) for section in page.sections):
        scripts.append((_HERE / "flame.js").read_text())
    if page.plots:
        # The snippet is optional, which the package's stub does not say.
        vega = vl_convert.javascript_bundle(vl_version=_version())  # type: ignore[call-arg]
        scripts += [vega, (_HERE / "plots.js").read_text()]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    # The browser itself then refuses any request, and any script but these. Vega compiles with eval.
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-eval' "
    policy += " ".join(f"'sha256-{digest}'" for digest in digests)
    headlines = "".join(
        f"<div>{_element('dt', name)}{_element('dd', value)}{_element('dd', remark, 'class=note')}</div>"
        for name, value, remark in page.headlines
    )
    legend = f"{DOUBT_LEGEND} A dash is unknown. A range stands below its figure. "
    legend += "Ranges are at about 95%, and those of totals include the sensors' own tolerance."
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">',
        _element("title", page.title),
        f"<style>{(_HERE / 'page.css').read_text()}</style></head><body><header>",
        _element("h1", page.title),
        *(_element("p", fact) for fact in page.facts),
        "</header>",
        f'<div class="lead">{"".join(_element("p", one) for one in page.lead if one)}</div>',
        f"<dl>{headlines}</dl>" * bool(headlines),
        "<noscript><p>The plots need JavaScript.</p></noscript>",
        *map(_section, page.sections),
        _element("p", legend, 'class="note legend"'),
        _element("footer", f"hpcenergy {full_version()}", 'class="note"'),
        *(f"<script>{script}</script>" for script in scripts),
        "</body></html>\n",
    ]
    return "\n".join(lines).encode()
