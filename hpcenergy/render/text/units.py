"""Figures in the unit that fits them, and rates in the unit that their field publishes."""

from __future__ import annotations

from typing import Literal

from hpcenergy.analysis import wording
from hpcenergy.analysis.wording import PREFIXES, Scale, amount, number, prefixed, watt_unit
from hpcenergy.model.results.figure import Figure, Rate
from hpcenergy.render.text.cells import marks_of, shorten

_SIMULATED_NS = {"fs": 1e-6, "ps": 1e-3, "ns": 1.0, "us": 1e3, "µs": 1e3}


def energy(figure: Figure | None) -> str:
    return wording.energy(figure["value"]) if figure else "-"


def power(figure: Figure | None, seconds: float = 1.0) -> str:
    return amount(watts := figure["value"] / seconds, watt_unit(watts)) if figure and seconds else "-"


def percent(share: float | None) -> str:
    return "-" if share is None else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def between(figure: Figure | Rate, scale: Scale) -> str:
    """Write a figure's range, or nothing if both ends read the same with four digits."""
    if figure["high"] is None:
        return f"{amount(figure['low'], scale)} or more"
    for digits in (3, 4):
        low, high = (number(end / scale[1], digits) for end in (figure["low"], figure["high"]))
        if low != high:
            return f"{low} to {high} {scale[0]}"
    return ""


def with_mark(figure: Figure | Rate | None, scale: Scale) -> str:
    """Write a figure for a table that has no column for how it is known."""
    if figure is None:
        return "- "
    before, after = marks_of(figure)
    return before + amount(figure["value"], scale) + (after or " ")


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
