"""A comparison as plain text in 80 columns, as Markdown and as CSV."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hpcenergy.analysis.comparison.compare import QUANTITIES
from hpcenergy.analysis.figures import Figure
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.render.text import grids
from hpcenergy.render.text.cells import WIDTH, columns, marked, number, paragraph, shorten
from hpcenergy.render.text.json_csv import as_csv
from hpcenergy.render.text.summary_table import warning_lines

Result = dict[str, Any]
Rows = list[list[str]]

VERDICTS = {
    "lower": "lower",
    "higher": "higher",
    "indistinguishable": "cannot be told apart",
    "too_few_runs": "too few runs",
    "unresolved": "unresolved",
    "flawed": "flawed runs",
}

_JUDGED = {"lower", "higher", "indistinguishable"}
_MOST_REGIONS = 20
_MOST_OUTLIERS = 20


def _percent(fraction: float) -> str:
    return f"{fraction:+.1%}" if fraction < 10 else f"+{number(100 * fraction)}%"


def _change(change: Figure | None) -> list[str]:
    """The change, its interval and the verdict. An interval without a verdict would still read as one."""
    if change is None:
        return ["- ", "", ""]
    before = "~" if change.get("basis", "measured") != "measured" else ""
    after = {"unresolved": "?", "fitted": "*"}.get(change.get("resolution", ""), " ")
    interval = f"{_percent(change['low'])} to {_percent(change['high'])}"
    return [
        before + _percent(change["value"]) + after,
        interval if change["verdict"] in _JUDGED else "",
        VERDICTS[change["verdict"]],
    ]


def _job_rows(table: Result) -> Rows:
    rows = []
    for name in QUANTITIES:
        one = table[name]
        quartiles = " to ".join(map(number, one["quartiles"])) if one and table["runs"] > 1 else ""
        change = _change(table["change"][name]) if table["change"] else ["", "", ""]
        rows.append([name.capitalize(), marked(one), quartiles, *change])
    return rows


def _views(result: Result) -> Iterator[tuple[str, list[tuple[str, Result]]]]:
    """Each group's table with all its runs, and again without outliers if any group has them."""
    groups = result["groups"]
    has_outliers = any(group["outliers"] for group in groups)
    yield "With all runs" if has_outliers else "", [(group["name"], group) for group in groups]
    if has_outliers:
        yield "Without outliers", [(group["name"], group["without_outliers"]) for group in groups]


def _weight(pair: tuple[Result, Result]) -> float:
    return max(float((one["joules"] or one["seconds"] or {"value": 0})["value"]) for one in pair)


def _region_rows(base: Result, table: Result, most: int | None) -> tuple[Rows, int]:
    """The rows of the largest regions, and the number of the others."""
    pairs = [
        pair
        for pair in zip(base["regions"], table["regions"], strict=True)
        if pair[0]["runs"] or pair[1]["runs"]
    ]
    shown = sorted(sorted(range(len(pairs)), key=lambda n: -_weight(pairs[n]))[:most])
    rows = []
    for before, after in (pairs[n] for n in shown):
        absent = "" if before["runs"] and after["runs"] else "new" if after["runs"] else "gone"
        for name in QUANTITIES:
            *change, verdict = _change(after["change"][name])
            medians = [marked(before[name]), marked(after[name])]
            rows.append(["/".join(after["path"]), name.capitalize(), *medians, *change, absent or verdict])
    return rows, len(pairs) - len(shown)


_JOB_HEADER = ["", "Median ", "Quartiles", "Change ", "95% interval", ""]
_REGION_HEADER = ["", "Before ", "After ", "Change ", "95% interval", ""]


def _sections(header: list[str], sections: list[tuple[str, Rows]]) -> list[str]:
    """One table, with a heading above each section's rows."""
    rows = [header, *(row for _, some in sections for row in some)]
    figures = columns([[f"  {row[0]}", *row[1:-1]] for row in rows])
    room = max(map(len, figures))
    aligned = iter(zip(figures, rows, strict=True))
    lines = [next(aligned)[0]]
    for heading, some in sections:
        lines.append(heading)
        for line, row in (next(aligned) for _ in some):
            whole = f"{line.ljust(room)}  {row[-1]}".rstrip()
            lines += [whole] if len(whole) <= WIDTH else [line, row[-1].rjust(WIDTH)]
    return lines


def _outliers(result: Result) -> list[str]:
    return [
        f"Outliers in {group['name']}: {some_of(group['outliers'], _MOST_OUTLIERS)}."
        for group in result["groups"]
        if group["outliers"]
    ]


def _notes(result: Result) -> str:
    tables = [table for group in result["groups"] for table in [group, *group["regions"]]]
    notes = grids.legend([table["joules"] for table in tables])
    notes.append("Changes are of medians, against the first group.")
    return " ".join([*notes, "Intervals leave out the sensors' own tolerance."])


def text(result: Result, show_all: bool = False) -> str:
    blocks = [[f"Region {shorten(result['region'], WIDTH - 7)}"]] if result["region"] else []
    views = list(_views(result))
    for title, tables in views:
        sections = [
            (f"{shorten(name, WIDTH - 16)} ({plural(table['runs'], 'run')})", _job_rows(table))
            for name, table in tables
        ]
        blocks.append([title] * bool(title) + _sections(_JOB_HEADER, sections))
    blocks.append([line for sentence in _outliers(result) for line in paragraph(sentence)])
    for title, ((_, base), *others) in views:
        for name, table in others:
            rows, hidden = _region_rows(base, table, None if show_all else _MOST_REGIONS)
            step = len(QUANTITIES)
            sections = [
                (shorten(rows[n][0], WIDTH), [row[1:] for row in rows[n : n + step]])
                for n in range(0, len(rows), step)
            ]
            if sections:
                block = [f"Regions of {shorten(name, 48)}" + f", {title.lower()}" * bool(title)]
                block += _sections(_REGION_HEADER, sections)
                block += [f"{plural(hidden, 'smaller region')} not shown; --all lists them."] * bool(hidden)
                blocks.append(block)
    blocks += [paragraph(_notes(result), rest=""), warning_lines(result["warnings"])]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def markdown(result: Result, show_all: bool = False) -> str:
    blocks = []
    for title, tables in _views(result):
        blocks += [f"**{title}**"] * bool(title)
        rows = [[name, str(table["runs"]), *row] for name, table in tables for row in _job_rows(table)]
        blocks.append(grids.markdown_table([["Group", "Runs", *_JOB_HEADER[:-1], "Verdict"], *rows], left=3))
        for name, table in tables[1:]:
            rows, hidden = _region_rows(tables[0][1], table, None if show_all else _MOST_REGIONS)
            header = [f"Regions of {name}", *_REGION_HEADER[:-1], "Verdict"]
            blocks += [grids.markdown_table([header, *rows], left=2)] * bool(rows)
            blocks += [f"{plural(hidden, 'smaller region')} not shown."] * bool(hidden)
    notes = [f"Region: {result['region']}"] if result["region"] else []
    notes += [*_outliers(result), _notes(result), *(one["message"] for one in result["warnings"])]
    return "\n\n".join([*blocks, grids.markdown_list(notes)])


def _csv_rows(table: Result) -> Iterator[list[Any]]:
    for name in QUANTITIES:
        one, change = table[name] or {}, (table["change"] or {}).get(name) or {}
        yield [
            *(name, table["runs"]),
            *(one.get(key) for key in ("value", "low", "high")),
            *one.get("quartiles", [None, None]),
            *(change.get(key) for key in ("value", "low", "high", "verdict")),
            *((change or one).get(key) for key in ("basis", "resolution")),
        ]


def csv(result: Result) -> str:
    header = [
        *("group", "path", "outliers", "quantity", "runs", "median", "low", "high", "q1", "q3"),
        *("change", "change_low", "change_high", "verdict", "basis", "resolution"),
    ]
    rows = []
    for outliers, (_, tables) in zip(["included", "excluded"], _views(result), strict=False):
        for name, table in tables:
            regions = [("/".join(region["path"]), region) for region in table["regions"]]
            for path, part in [(result["region"] or "(job)", table), *regions]:
                rows += [[name, path, outliers, *row] for row in _csv_rows(part)]
    return as_csv(header, rows)
