"""The one model of a table, and its forms for the terminal, Markdown, LaTeX and CSV, which escape all text.

A table is columns over rows, such as those of ``api/columns.py``. ``report/files.py`` writes it as HTML.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import joule_unit, plural, time_unit, watt_unit
from hpcenergy.api.columns import Row, field
from hpcenergy.model.results.figure import Figure
from hpcenergy.render.text import cells
from hpcenergy.render.text.cells import (
    PLAIN,
    WIDTH,
    Unit,
    paragraph,
    printable,
    shorten,
    shorten_apart,
    width,
)


class Column(NamedTuple):
    heading: str
    #: The key of its value in a row, or a function of the row. A row that lacks the key has an empty cell.
    key: str | Callable[[Row], Any]
    unit: Unit = PLAIN
    #: Whether it holds words, which are set left.
    is_text: bool = False
    #: Whether it holds the ranges of its figures. A page sets those below the figures instead.
    is_range: bool = False
    #: How to read it, which is said wherever the column is shown.
    note: str = ""

    def _value(self, row: Row) -> Any:
        return self.key(row) if callable(self.key) else row.get(self.key, "")

    def text(self, row: Row) -> str:
        if self.is_range:
            return self.range(row)
        value = self._value(row)
        if isinstance(value, str) or (isinstance(value, int) and self.unit is PLAIN):
            return str(value)
        return cells.written(value, self.unit)

    def range(self, row: Row) -> str:
        """Write the range of the row's figure, unless the row has its own words as ``KEY_range``."""
        value = self._value(row)
        found = cells.between(cast(Figure, value), self.unit) if isinstance(value, dict) else ""
        return str(row.get(f"{self.key}_range", found))


class Table(NamedTuple):
    """A row's ``depth`` indents its first cell, and a page shows its ``full_name`` on a click.

    A row that ``is_heading`` has only a name, which may run across the table.
    """

    #: What a page calls it.
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    #: Sentences on how to read it.
    notes: Sequence[str] = ()
    #: The headings of the columns that a narrow terminal may drop, the least needed first.
    spare: Sequence[str] = ()
    #: If it may be split into several tables: how many columns at its start each of them repeats.
    keys: int = 0
    #: Whether LaTeX keeps it in one piece, by dropping spare columns, and prints its notes below it.
    stands_alone: bool = False

    def texts(self) -> list[list[str]]:
        """Return the headings, and then each row's cells."""
        rows = ([column.text(row) for column in self.columns] for row in self.rows)
        return [[column.heading for column in self.columns], *rows]

    def without_headings(self) -> tuple[Table, dict[int, str]]:
        """Blank the rows that are headings. Also return their names, by their places in ``texts``."""
        names = {n: row["name"] for n, row in enumerate(self.rows, 1) if "is_heading" in row}
        return self._replace(rows=[{} if "is_heading" in row else row for row in self.rows]), names

    def depths(self) -> list[int]:
        """Return the depth of each row of ``texts``."""
        return [0, *(row.get("depth", 0) for row in self.rows)]


class Notes(NamedTuple):
    """Sentences, as a list or as running text."""

    sentences: Sequence[str]
    is_list: bool = False
    #: Whether they are one paragraph, which first explains the tables as they are shown.
    is_legend: bool = False


Block = Table | Notes


def name_column(heading: str) -> Column:
    return Column(heading, "name", is_text=True)


def _calls(row: Row) -> str:
    mark = "~" if row.get("calls_estimated") else ""
    return "" if row.get("calls") is None else f"{mark}{row['calls']:,}"


def _known_by(row: Row) -> str:
    # A CPU's fast sensor must not hide that the GPU's figure is unresolved.
    gpu = row.get("gpu_joules")
    figure = gpu if gpu and gpu["value"] and cells.is_unresolved(gpu) else row.get("joules")
    return cells.known_by(figure, row.get("whole"))


SHARE = Column("Share", lambda row: cells.percent(row["share"]))
ENERGY = Column("Energy", "joules", joule_unit)
RANGE = Column("Range", "joules", joule_unit, is_text=True, is_range=True)
TIME = Column("Time", "seconds", time_unit)
CALLS = Column("Calls", _calls)
POWER = Column("Power", "watts", watt_unit)
KNOWN_BY = Column("Known by", _known_by, is_text=True)


def folded(rows: Sequence[Row], noun: str) -> Row:
    """Sum small rows into one. As in a job's total, what is unknown adds nothing."""
    shares = [row["share"] for row in rows if row["share"] is not None]
    calls = [row["calls"] for row in rows if row.get("calls") is not None]
    return {
        "name": f"({plural(len(rows), f'smaller {noun}')})",
        "share": sum(shares) if shares else None,
        **{
            key: add_figures([row.get(key) for row in rows], skip_unknown=True)
            for key in ("joules", "gpu_joules")
        },
        "calls": sum(calls) if calls else None,
        "calls_estimated": any(row.get("calls_estimated") for row in rows),
        "whole": rows[0].get("whole"),
        "is_folded": True,
    }


def explanations(tables: Sequence[Table]) -> list[str]:
    """Explain the mark and the words for doubt that these tables use, and give each of their notes once."""
    cells_of = ((column, row) for table in tables for column in table.columns[1:] for row in table.rows)
    has_mark = any("~" in column.text(row) for column, row in cells_of)
    words = (_known_by(row) for table in tables if KNOWN_BY in table.columns for row in table.rows)
    sentences = [cells.DOUBT_LEGEND if has_mark else "", *cells.meanings(words)]
    sentences += [note for table in tables for note in (*table.notes, *(one.note for one in table.columns))]
    if any("is_folded" in row for table in tables for row in table.rows):
        sentences.append("hpcenergy summarize --all lists the smaller rows.")
    return list(filter(None, dict.fromkeys(sentences)))


#: What starts emphasis, code, a link, HTML, an entity, mathematics or a new cell.
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
    }
)
#: TeX would join these pairs into a dash or a closing quote.
_LIGATURE = re.compile(r"([-'])(?=\1)")
#: In small type, about so many characters fit across a page.
_PAGE_ROOM = 108
#: The same for a table that is nearly all digits, which are wider than letters.
_ONE_PIECE_ROOM = 104
#: A narrow terminal drops spare columns to leave names the first of these, and the last one for the second.
_GOOD_NAME_ROOM, _LEAST_NAME_ROOM = 40, 28
_MOST_DEPTH = 12


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(width, column)) for column in zip(*rows, strict=True)]


def split_to_fit(table: Table, room: int = WIDTH, name_room: int = 20) -> list[Table]:
    """Give the fewest tables that fit, with no column left alone."""
    if not (keys := table.keys):
        return [table]
    widths = [one + 2 for one in _widths(table.texts())]
    room += 2 - min(widths[0], name_room) - sum(widths[1:keys])
    parts: list[list[int]] = []
    for column in range(keys, len(widths)):
        if not parts or sum(widths[n] for n in (*parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    if len(parts) > 1 and len(parts[-1]) == 1 and len(parts[-2]) > 2:
        parts[-1].insert(0, parts[-2].pop())
    return [table._replace(columns=[table.columns[n] for n in (*range(keys), *part)]) for part in parts]


def _without_spare(table: Table, room: int) -> Table:
    """Drop spare columns until the names have their room."""
    rows = _indented(table.without_headings()[0], _MOST_DEPTH * 2)
    name_width, *widths = _widths(rows)
    kept = dict(zip(table.columns[1:], widths, strict=True))
    for heading in table.spare:
        wanted = _LEAST_NAME_ROOM if heading in table.spare[1:][-1:] else _GOOD_NAME_ROOM
        if room - sum(one + 2 for one in kept.values()) < min(name_width, wanted):
            kept = {column: one for column, one in kept.items() if column.heading != heading}
    return table._replace(columns=[table.columns[0], *kept])


def _indented(table: Table, most: int) -> list[list[str]]:
    return [
        [" " * min(2 * depth, most) + name.lstrip(" "), *map(printable, others)]
        for depth, (name, *others) in zip(table.depths(), table.texts(), strict=True)
    ]


def _lines(table: Table, room: int) -> list[str]:
    """Lay out a table in so many characters, by shortening the names."""
    table, headings = table.without_headings()
    rows, whole = _indented(table, 0), room
    widths = _widths(rows)[1:]
    room = max(room - sum(one + 2 for one in widths), 12)
    names = [" " * min(2 * n, room // 3) + row[0] for n, row in zip(table.depths(), rows, strict=True)]
    for row, name in zip(rows, shorten_apart(names, room), strict=True):
        row[0] = name
    lines = []
    if rows[0][0] != names[0]:  # A title that would be cut gets a line of its own.
        lines, rows[0][0] = [shorten(names[0], whole)], ""
    widths, above = _widths(rows), len(lines)
    for row in rows:
        padded = []
        for column, text, most in zip(table.columns, row, widths, strict=True):
            pad = " " * (most - width(text))
            padded.append(text + pad if column.is_text else pad + text)
        lines.append("  ".join(padded).rstrip())
    return [shorten(headings[n], whole) if n in headings else line for n, line in enumerate(lines, -above)]


def _sentences(notes: Notes, blocks: Sequence[Block]) -> list[str]:
    if not notes.is_legend:
        return list(filter(None, notes.sentences))
    found = [*explanations([block for block in blocks if isinstance(block, Table)]), *notes.sentences]
    return [" ".join(filter(None, dict.fromkeys(found)))] if any(found) else []


def as_text(blocks: Sequence[Block], room: int = WIDTH) -> str:
    blocks = [_without_spare(block, room) if isinstance(block, Table) else block for block in blocks]
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts += [_lines(part, room) for part in split_to_fit(block, room)]
        else:
            first, rest = ("- ", "  ") if block.is_list else ("", "")
            parts.append(
                [line for one in _sentences(block, blocks) for line in paragraph(one, first, rest, room)]
            )
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def _latex_text(text: str) -> str:
    escaped = _LIGATURE.sub(r"\1{}", printable(text).translate(_LATEX))
    escaped = re.sub(r"(?<!\w)-(?=[\d.]+\\%)", "$-$", escaped)
    return re.sub(r"\\textasciitilde\{\}(?=\d)", r"$\\sim$", escaped)


def _escaped(
    table: Table, rows: list[list[str]], escape: Callable[[str], str], indent: str
) -> list[list[str]]:
    return [
        [indent * min(depth, _MOST_DEPTH) + escape(name.strip()), *map(escape, others)]
        for depth, (name, *others) in zip(table.depths(), rows, strict=True)
    ]


def as_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            rows = _escaped(block, block.texts(), _markdown_text, "&emsp;")
            rows.insert(1, ["---" if column.is_text else "---:" for column in block.columns])
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        else:
            parts.append("\n".join(f"- {_markdown_text(one)}" for one in _sentences(block, blocks)))
    return "\n\n".join(filter(None, parts))


def _two_lines(heading: str) -> list[str]:
    """Break a heading before its unit, or else near its middle."""
    spaces = [found.end() for found in re.finditer(", " if ", " in heading else " ", heading)]
    at = min(spaces, key=lambda at: abs(2 * at - len(heading)), default=0)
    return [heading[:at].strip(), heading[at:]] if at else [heading]


def _page_widths(table: Table) -> list[int]:
    header, *rows = table.without_headings()[0].texts()
    if table.stands_alone:
        header[1:] = [max(_two_lines(heading), key=width) for heading in header[1:]]
    return _widths([header, *rows])


def _in_one_piece(table: Table) -> Table:
    for heading in table.spare:
        name, *others = _page_widths(table)
        if min(name, _GOOD_NAME_ROOM) + sum(one + 2 for one in others) > _ONE_PIECE_ROOM:
            table = table._replace(columns=[one for one in table.columns if one.heading != heading])
    return table


def _tabular(whole: Table) -> str:
    table, headings = whole.without_headings()
    texts = table.texts()
    room = max(_PAGE_ROOM - sum(one + 2 for one in _page_widths(table)[1:]), _LEAST_NAME_ROOM)
    if width(title := texts[0][0]) > room:
        texts[0][0] = ""
    for row, name in zip(texts, shorten_apart([row[0] for row in texts], room), strict=True):
        row[0] = name
    cells_of = _escaped(table, texts, _latex_text, r"\quad ")
    layout, notes = "".join("l" if column.is_text else "r" for column in table.columns), []

    def across(text: str) -> str:
        return rf"\multicolumn{{{len(layout)}}}{{l}}{{{_latex_text(shorten(text, 90))}}}"

    for place, name in headings.items():
        cells_of[place] = [across(name)]
    if table.stands_alone:
        cells_of[0][1:] = [
            rf"\shortstack[{side}]{{" + r"\\".join(rf"\strut {_latex_text(line)}" for line in lines) + "}"
            for side, lines in zip(layout[1:], map(_two_lines, texts[0][1:]), strict=True)
        ]
        legend = _latex_text(" ".join(explanations([whole]))).replace(
            r"\textasciitilde{} marks", r"$\sim$ marks"
        )
        notes = [r"\par\nopagebreak\smallskip\parbox{0.9\linewidth}{" + legend + "}"] if legend else []
    header, *rows = (" & ".join(row) + r" \\" for row in cells_of)
    header = f"{across(title)} \\\\\n{header}" if title and not texts[0][0] else header
    begin = r"\begin{center}\footnotesize\setlength{\tabcolsep}{4pt}", rf"\begin{{tabular}}{{{layout}}}"
    return "\n".join(
        [*begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", *notes, r"\end{center}"]
    )


def as_latex(blocks: Sequence[Block]) -> str:
    """Write tables that fit a page and need no package. Sentences become comments, for the author to use."""
    parts: list[str] = []
    for block in blocks:
        if isinstance(block, Table):
            parts += map(
                _tabular,
                [_in_one_piece(block)]
                if block.stands_alone
                else split_to_fit(block, _PAGE_ROOM, _GOOD_NAME_ROOM),
            )
        else:
            comments = (f"% {printable(one).replace('^^', '^ ^')}" for one in _sentences(block, blocks))
            parts.append("\n".join(comments))
    return "\n\n".join(filter(None, parts))


FORMS: dict[str, Callable[[Sequence[Block]], str]] = {
    "table": as_text,
    "markdown": as_markdown,
    "latex": as_latex,
}


def as_prose(text: str, form: str) -> str:
    """Write one paragraph, to be pasted."""
    if form == "markdown":
        return _markdown_text(text)
    return "\n".join(paragraph(_latex_text(text) if form == "latex" else text, rest=""))


def as_json(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False)


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(names: Sequence[str], rows: Iterable[Row]) -> str:
    """Write these fields of each row. An unknown one is empty."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    for row in rows:
        values = (field(row, name) for name in names)
        writer.writerow(spreadsheet_text(value) if isinstance(value, str) else value for value in values)
    return text.getvalue().removesuffix("\n")
