"""Numbers and users' text, made fit for a terminal or a log."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Sequence

from hpcenergy.analysis.wording import number
from hpcenergy.model.results.figure import Figure, Marks, Rate

LOG_WIDTH = 80


def _room() -> int:
    """Return the terminal's width, within reason, or that of a log."""
    try:
        return min(max(os.get_terminal_size(1).columns or LOG_WIDTH, 60), 200)
    except OSError:
        return LOG_WIDTH


WIDTH = _room()
#: Longer lines of text are hard to read.
_WIDEST_TEXT = 110

#: What follows a figure that is less than a plain measurement.
MARKS = {"?": "unresolved", "*": "fitted", "^": "replayed", "~": "estimated, or partly so"}


def printable(text: str) -> str:
    """Turn control characters into escapes, so that a label cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Slow to import, and most text is ASCII.

    return cell_len(text)


def shorten(text: str, room: int) -> str:
    """Cut text in the middle to fit, since long kernel names often differ only at the end."""
    if len(text) > 2 * room:
        text = text[:room] + text[-room:]
    text = printable(text)
    if width(text) <= room:
        return text
    head, tail = text[: room - 2], text[-room:]
    while width(tail) > (room - 2) // 2:
        tail = tail[1:]
    while head and width(head) + width(tail) > room - 2:
        head = head[:-1]
    return f"{head}..{tail}"


def shorten_apart(names: list[str], room: int) -> list[str]:
    """Shorten names. Where different ones would read alike, keep the word at which they part."""
    alike: dict[str, set[str]] = {}
    for name in names:
        alike.setdefault(shorten(name, room), set()).add(name)
    shown = {name: short for short, group in alike.items() for name in group}
    for group in (group for group in alike.values() if len(group) > 1):
        common = os.path.commonprefix(list(group))  # noqa: RUF071 (these are names, not paths)
        start = len(common) - len(re.split(r"[\W_]", common[-8:])[-1])
        head = room // 3
        for name in group if start > head else ():
            shown[name] = shorten(f"{name[:head]}..{name[start : start + room - head - 4]}..", room)
    return [shown[name] for name in names]


def marks_of(figure: Marks) -> tuple[str, str]:
    """Return the mark that goes before or after a figure's value: that of its greatest doubt."""
    after = {"unresolved": "?", "fitted": "*", "replayed": "^"}.get(figure.get("resolution", ""), "")
    return ("~", "") if figure.get("basis", "measured") != "measured" and after != "?" else ("", after)


def used_marks(figures: Iterable[Marks | None]) -> dict[str, str]:
    """Return the entries of ``MARKS`` that these figures carry."""
    used = {mark for figure in figures if figure for mark in marks_of(figure)}
    return {mark: meaning for mark, meaning in MARKS.items() if mark in used}


def legend(figures: Iterable[Marks | None]) -> list[str]:
    """Explain, in a sentence each, the marks that these figures carry."""
    return [f"{mark} {meaning}." for mark, meaning in used_marks(figures).items()]


def marked(figure: Figure | Rate | None, divisor: float = 1.0, digits: int = 3) -> str:
    """Write a figure's value with its marks. Where none follows, a space keeps the columns in line."""
    if figure is None or not divisor:
        return "- "
    before, after = marks_of(figure)
    return before + number(figure["value"] / divisor, digits) + (after or " ")


def span(figure: Figure | Rate, divisor: float = 1.0, digits: int = 3) -> str:
    high = "unbounded" if figure["high"] is None else number(figure["high"] / divisor, digits)
    return f"{number(figure['low'] / divisor, digits)} to {high}"


def paragraph(text: str, first: str = "", rest: str = "  ", room: int = WIDTH) -> list[str]:
    room = min(room, _WIDEST_TEXT)
    room -= min(width(text) - len(text), room // 2)
    return textwrap.wrap(
        printable(text), room, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def columns(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Lay out rows of cells. The first ``left`` columns are set left and the others right."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        pads = [" " * (room - width(cell)) for cell, room in zip(row, widths, strict=True)]
        cells = [
            cell + pad if n < left else pad + cell
            for n, (cell, pad) in enumerate(zip(row, pads, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return lines
