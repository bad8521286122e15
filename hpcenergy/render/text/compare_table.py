"""A comparison as plain text in 80 columns, as Markdown and as CSV."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.results.comparison import (
    JUDGED,
    QUANTITIES,
    Change,
    Comparison,
    GroupTable,
    KernelMedians,
    Median,
    Medians,
    Quantity,
    RegionMedians,
)
from hpcenergy.render.text import grids
from hpcenergy.render.text.cells import WIDTH, columns, legend, marked, marks_of, number, paragraph, shorten
from hpcenergy.render.text.json_csv import as_csv, bounds_of, marks_cells, value_of
from hpcenergy.render.text.kernel_table import short_name
from hpcenergy.render.text.summary_table import warning_lines

Rows = list[list[str]]

VERDICTS = {
    "lower": "lower",
    "higher": "higher",
    "indistinguishable": "cannot be told apart",
    "too_few_runs": "too few runs",
    "unresolved": "unresolved",
    "flawed": "flawed runs",
}

MOST_REGIONS = 20
_MOST_OUTLIERS = 20


def _percent(fraction: float) -> str:
    return f"{fraction:+.1%}" if fraction < 10 else f"+{number(100 * fraction)}%"


def _change(change: Change | None) -> list[str]:
    """Write a change, its interval and its verdict. An interval without a verdict would still read as one."""
    if change is None:
        return ["- ", "", ""]
    before, after = marks_of(change)
    interval = f"{_percent(change['low'])} to {_percent(change['high'])}"
    return [
        before + _percent(change["value"]) + (after or " "),
        interval if change["verdict"] in JUDGED else "",
        VERDICTS[change["verdict"]],
    ]


def change_in(medians: Medians, name: Quantity) -> Change | None:
    """Return the change in one quantity, which the first group does not have."""
    return medians["change"][name] if medians["change"] else None


def _job_rows(table: Medians) -> Rows:
    rows = []
    for name in QUANTITIES:
        one = table[name]
        quartiles = " to ".join(map(number, one["quartiles"])) if one and table["runs"] > 1 else ""
        change = _change(table["change"][name]) if table["change"] else ["", "", ""]
        rows.append([name.capitalize(), marked(one), quartiles, *change])
    return rows


def _views(result: Comparison) -> Iterator[tuple[str, list[tuple[str, GroupTable]]]]:
    """Give each group's table with all its runs, and again without outliers if any group has them."""
    groups = result["groups"]
    has_outliers = any(group["outliers"] for group in groups)
    yield "With all runs" if has_outliers else "", [(group["name"], group) for group in groups]
    if has_outliers:
        yield "Without outliers", [(group["name"], group["without_outliers"] or group) for group in groups]


def largest_regions(
    base: GroupTable, table: GroupTable, most: int | None
) -> tuple[list[tuple[RegionMedians, RegionMedians]], int]:
    """Pair each of the largest regions with itself in the first group, and count the regions left out."""
    pairs = [(a, b) for a, b in zip(base["regions"], table["regions"], strict=True) if a["runs"] or b["runs"]]
    weights = [max(value_of(one["joules"] or one["seconds"]) or 0 for one in pair) for pair in pairs]
    shown = sorted(sorted(range(len(pairs)), key=lambda n: -weights[n])[:most])
    return [pairs[n] for n in shown], len(pairs) - len(shown)


def _region_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[Rows, int]:
    """Return the rows of the largest regions, and the number of the others."""
    pairs, hidden = largest_regions(base, table, most)
    rows = []
    for before, after in pairs:
        absent = absence(before, after)
        for name in QUANTITIES:
            *change, verdict = _change(change_in(after, name))
            medians = [marked(before[name]), marked(after[name])]
            rows.append(["/".join(after["path"]), name.capitalize(), *medians, *change, absent or verdict])
    return rows, hidden


def largest_kernels(
    base: GroupTable, table: GroupTable, most: int | None
) -> tuple[list[tuple[KernelMedians, KernelMedians]], int]:
    """Pair each of the largest kernels with itself in the first group, and count the kernels left out."""
    pairs = [(a, b) for a, b in zip(base["kernels"], table["kernels"], strict=True) if a["runs"] or b["runs"]]
    return pairs[:most], len(pairs[most:]) if most else 0


def absence(before: Medians | KernelMedians, after: Medians | KernelMedians) -> str:
    return "" if before["runs"] and after["runs"] else "new" if after["runs"] else "gone"


def calls_cells(*sides: KernelMedians) -> list[str]:
    return ["-" if side["calls"] is None else f"{side['calls']:.0f}" for side in sides]


def _kernel_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[Rows, int]:
    """Return two rows for each of the largest kernels, and the number of the others."""
    pairs, hidden = largest_kernels(base, table, most)
    rows = []
    for before, after in pairs:
        name, (*change, verdict) = short_name(after["name"]), _change(after["change"])
        medians = [marked(side["joules_per_call"], 1e-3) for side in (before, after)]
        rows.append([name, "mJ/call", *medians, *change, absence(before, after) or verdict])
        rows.append([name, "Calls", *(cell + " " for cell in calls_cells(before, after)), "", "", ""])
    return rows, hidden


#: Each kind of table below the job's: what it lists, its rows, and how many of them each entry has.
_PARTS = [("region", _region_rows, len(QUANTITIES)), ("kernel", _kernel_rows, 2)]
_JOB_HEADER = ["", "Median ", "Quartiles", "Change ", "95% interval", ""]
_REGION_HEADER = ["", "Before ", "After ", "Change ", "95% interval", ""]


def _sections(header: list[str], sections: list[tuple[str, Rows]]) -> list[str]:
    """Lay out one table, with a heading above each section's rows."""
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


def _outliers(result: Comparison) -> list[str]:
    return [
        f"Outliers in {group['name']}: {some_of(group['outliers'], _MOST_OUTLIERS)}."
        for group in result["groups"]
        if group["outliers"]
    ]


def _notes(result: Comparison) -> str:
    tables = [*result["groups"], *(region for group in result["groups"] for region in group["regions"])]
    kernels = [kernel["joules_per_call"] for group in result["groups"] for kernel in group["kernels"]]
    notes = legend([*(table["joules"] for table in tables), *kernels])
    notes.append("Changes are of medians, against the first group.")
    return " ".join([*notes, "Intervals leave out the sensors' own tolerance."])


def text(result: Comparison, show_all: bool = False) -> str:
    blocks = [[f"Region {shorten(result['region'], WIDTH - 7)}"]] if result["region"] else []
    views = list(_views(result))
    for title, tables in views:
        sections = [
            (f"{shorten(name, WIDTH - 16)} ({plural(table['runs'], 'run')})", _job_rows(table))
            for name, table in tables
        ]
        blocks.append(([title] if title else []) + _sections(_JOB_HEADER, sections))
    blocks.append([line for sentence in _outliers(result) for line in paragraph(sentence)])
    for title, ((_, base), *others) in views:
        for (name, table), (noun, rows_of, step) in itertools.product(others, _PARTS):
            rows, hidden = rows_of(base, table, None if show_all else MOST_REGIONS)
            sections = [
                (shorten(rows[n][0], WIDTH), [row[1:] for row in rows[n : n + step]])
                for n in range(0, len(rows), step)
            ]
            if sections:
                block = [
                    f"{noun.capitalize()}s of {shorten(name, 48)}" + (f", {title.lower()}" if title else "")
                ]
                block += _sections(_REGION_HEADER, sections)
                block += (
                    [f"{plural(hidden, f'smaller {noun}')} not shown; --all lists them."] if hidden else []
                )
                blocks.append(block)
    blocks += [paragraph(_notes(result), rest=""), warning_lines(result["warnings"])]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def markdown(result: Comparison, show_all: bool = False) -> str:
    blocks = []
    for title, tables in _views(result):
        blocks += [f"**{title}**"] if title else []
        rows = [[name, str(table["runs"]), *row] for name, table in tables for row in _job_rows(table)]
        blocks.append(grids.markdown_table([["Group", "Runs", *_JOB_HEADER[:-1], "Verdict"], *rows], left=3))
        for (name, table), (noun, rows_of, _) in itertools.product(tables[1:], _PARTS):
            rows, hidden = rows_of(tables[0][1], table, None if show_all else MOST_REGIONS)
            header = [f"{noun.capitalize()}s of {name}", *_REGION_HEADER[:-1], "Verdict"]
            blocks += [grids.markdown_table([header, *rows], left=2)] if rows else []
            blocks += [f"{plural(hidden, f'smaller {noun}')} not shown."] if hidden else []
    notes = [f"Region: {result['region']}"] if result["region"] else []
    notes += [*_outliers(result), _notes(result), *(one["message"] for one in result["warnings"])]
    return "\n\n".join([*blocks, grids.markdown_list(notes)])


def _csv_row(quantity: str, runs: int, median: Median | None, change: Change | None) -> list[object]:
    return [
        *(quantity, runs),
        *bounds_of(median),
        *(median["quartiles"] if median else (None, None)),
        *bounds_of(change),
        change["verdict"] if change else None,
        *marks_cells(change or median),
    ]


def csv(result: Comparison) -> str:
    header = [
        *("group", "path", "outliers", "quantity", "runs", "median", "low", "high", "q1", "q3"),
        *("change", "change_low", "change_high", "verdict", "basis", "resolution", "warnings"),
    ]
    rows = []
    for outliers, (_, tables) in zip(["included", "excluded"], _views(result), strict=False):
        for (name, table), group in zip(tables, result["groups"], strict=True):
            codes = " ".join(group["warnings"])
            regions: list[tuple[str, Medians]] = [
                ("/".join(region["path"]), region) for region in table["regions"]
            ]
            for path, part in [(result["region"] or "(job)", table), *regions]:
                cells = (_csv_row(key, part["runs"], part[key], change_in(part, key)) for key in QUANTITIES)
                rows += [[name, path, outliers, *row, codes] for row in cells]
            for one in table["kernels"]:
                row = _csv_row("joules_per_call", one["runs"], one["joules_per_call"], one["change"])
                rows.append([name, one["name"], outliers, *row, codes])
    return as_csv(header, rows)
