"""Users' text made fit for a terminal, and figures written with their unit, range and doubt.

Doubt is shown in one way everywhere. A figure that is estimated or unresolved has ``~`` before it, and
``known_by`` gives the word for how it is known.
"""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Literal

from hpcenergy.analysis.wording import PREFIXES, Scale, amount, number, prefixed
from hpcenergy.model.results.figure import Figure, Marks, Rate

#: A unit, or a function that picks the unit that fits a value.
Unit = Scale | Callable[[float], Scale]
PLAIN: Scale = ("", 1.0)

DOMAIN_NAMES = {
    "gpu": "GPU",
    "cpu": "CPU package",
    "ram": "RAM",
    "combined": "CPU+GPU",
    "other": "rest of node",
}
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


def _alike(shown: dict[str, str]) -> list[list[str]]:
    """Group the names that are shown as the same text."""
    groups: dict[str, list[str]] = {}
    for name, text in shown.items():
        groups.setdefault(text, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def shorten_apart(names: list[str], room: int) -> list[str]:
    """Shorten names. Where different ones would read alike, keep the word at which they part."""
    shown, head = {name: shorten(name, room) for name in names}, room // 3
    places: dict[str, list[int]] = {name: [] for name in names}

    def part(name: str, place: int, length: int) -> str:
        word = re.split(r"[\W_]", name[max(place - min(length // 2, 8), 0) : place])[-1]
        return name[place - len(word) :][:length]

    # Names that part at one word may still be alike up to another.
    for _ in range(2):
        for group in _alike(shown):
            place = len(os.path.commonprefix(group))  # noqa: RUF071 (these are names, not paths)
            for name in group if place >= head else ():
                places[name].append(place)
                length = (room - head - 2) // len(places[name]) - 2
                parts = [part(name, at, length) for at in places[name]]
                shown[name] = shorten("..".join([name[:head], *parts, ""]), room)
    for count, name in enumerate((name for group in _alike(shown) for name in group), 1):
        shown[name] = f"{shorten(name, room - len(mark := f' #{count}'))}{mark}"
    return [shown[name] for name in names]


def paragraph(text: str, first: str = "", rest: str = "  ", room: int = WIDTH) -> list[str]:
    room = min(room, _WIDEST_TEXT)
    room -= min(width(text) - len(text), room // 2)
    return textwrap.wrap(
        printable(text), room, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


DOUBT_LEGEND = "~ marks what is estimated or unresolved."
_MEANINGS = {
    "model": "from a model, and not read from a sensor",
    "mixed": "partly from a sensor, and partly from a model or filled in",
    "fit": "from a fit over many short calls",
    "replay": "from repeating the kernel by itself",
    "sampling": "extrapolated from the parts of the run that were traced",
    "time share": "too short for the sensor, so the energy is divided by time",
}
_OF_RESOLUTION = {"unresolved": "time share", "fitted": "fit", "replayed": "replay"}


def is_estimated(figure: Marks | None) -> bool:
    return figure is not None and figure.get("basis", "measured") != "measured"


def is_unresolved(figure: Marks | None) -> bool:
    return figure is not None and figure.get("resolution") == "unresolved"


def in_doubt(figure: Marks | None) -> bool:
    return is_estimated(figure) or is_unresolved(figure)


def known_by(figure: Marks | None, of_whole: Marks | None = None) -> str:
    """Name the weakest thing that a figure rests on. ``of_whole`` is the energy that it is a part of."""
    if figure is None:
        return ""
    if word := _OF_RESOLUTION.get(figure.get("resolution", "")):
        return word
    basis = figure.get("basis", "measured")
    if basis != "measured" and of_whole and of_whole.get("basis") == "measured":
        return "sampling"
    return {"measured": "sensor", "estimated": "model", "mixed": "mixed"}[basis]


def meanings(words: Iterable[str]) -> list[str]:
    used = set(words)
    return [f"{word.capitalize()}: {meaning}." for word, meaning in _MEANINGS.items() if word in used]


def value_of(figure: Figure | Rate | None) -> float | None:
    return figure["value"] if figure else None


def written(figure: Figure | Rate | float | None, unit: Unit = PLAIN, digits: int = 3) -> str:
    """Write a figure or a number in its unit, with ``~`` if it is in doubt. An unknown one is a dash."""
    if figure is None:
        return "-"
    value, mark = (
        (figure["value"], "~" if in_doubt(figure) else "") if isinstance(figure, dict) else (figure, "")
    )
    return mark + amount(value, unit(value) if callable(unit) else unit, digits).rstrip()


def between(figure: Figure | Rate | None, unit: Unit = PLAIN) -> str:
    """Write a figure's range, or nothing if both ends read the same with four digits."""
    if figure is None:
        return ""
    scale = unit(figure["value"]) if callable(unit) else unit
    if figure["high"] is None:
        return f"{written(figure['low'], scale)} or more"
    for digits in (3, 4):
        low, high = (number(end / scale[1], digits) for end in (figure["low"], figure["high"]))
        if low != high:
            return f"{low} to {high} {scale[0]}".rstrip()
    return ""


def ranged(figure: Figure | Rate | None, scale: Scale) -> str:
    """Write a figure, and then its range in brackets."""
    ends = between(figure, ("", scale[1]))
    return f"{written(figure, scale)} ({ends})" if ends else written(figure, scale)


def percent(share: float | None) -> str:
    return "-" if share is None else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


_SIMULATED_NS = {"fs": 1e-6, "ps": 1e-3, "ns": 1.0, "us": 1e3, "µs": 1e3}


def rate_unit(unit: str, per: Literal["s", "kJ"], rate: float) -> Scale:
    """Return the name and the size of the unit for so much work per second or per kilojoule."""
    if unit in _SIMULATED_NS:
        name, size = ("ns/day", 86400.0) if per == "s" else ("ns/kWh", 3600.0)
        return name, 1 / (_SIMULATED_NS[unit] * size)
    if (plain := unit.upper().removesuffix("S")).endswith("FLOP") and plain[:-4] in ("", "M", "G", "T", "P"):
        size = PREFIXES[plain[:-4]]
        if per == "kJ":
            return "GFLOP/W", 1e12 / size
        name, scale = prefixed("FLOP/s", max(rate * size, 1e6), PREFIXES)
        return name, scale / size
    # Papers give cell iterations in millions.
    return ("MCI/" + per, 1e6) if unit == "CI" else prefixed(f"{shorten(unit, 16)}/{per}", rate, PREFIXES)
