"""Numbers, amounts, lists and names, as they read in a sentence."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hpcenergy.model.sensor import is_uuid, job_key

#: A unit's name, and its size.
Scale = tuple[str, float]

PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1.0}
_SMALL_PREFIXES = {"m": 1e-3, "u": 1e-6, "n": 1e-9}


def number(value: float, digits: int = 3) -> str:
    """Write a number with at least this many significant digits, and no exponent in the everyday range."""
    if value == 0:
        return "0"
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
    value = float(f"{value:.{digits}g}") if abs(value) < 10**digits else value
    return f"{value:.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def prefixed(unit: str, value: float, prefixes: dict[str, float]) -> Scale:
    # What would be rounded to 1000 takes the next prefix.
    prefix = next((prefix for prefix, size in prefixes.items() if value >= 0.9995 * size), [*prefixes][-1])
    return prefix + unit, prefixes[prefix]


def joule_unit(joules: float) -> Scale:
    return prefixed("J", joules or 1, PREFIXES | _SMALL_PREFIXES)


def watt_unit(watts: float) -> Scale:
    return prefixed("W", watts if watts >= 1e4 else 1, PREFIXES)


def time_unit(seconds: float) -> Scale:
    if seconds >= 600:
        return ("h", 3600.0) if seconds >= 2 * 3600 else ("min", 60.0)
    return prefixed("s", seconds or 1, {"": 1.0} | _SMALL_PREFIXES)


def amount(value: float, scale: Scale, digits: int = 3) -> str:
    if scale[1] == _SMALL_PREFIXES["n"] and 0 < value < scale[1]:
        return f"<1 {scale[0]}"
    return f"{number(value / scale[1], digits)} {scale[0]}"


def energy(joules: float) -> str:
    return amount(joules, joule_unit(joules))


def duration(seconds: float) -> str:
    return amount(seconds, time_unit(seconds))


def some_of(names: Sequence[object], shown: int = 3) -> str:
    """List the first few names, and count the others."""
    listed = ", ".join(map(str, names[:shown]))
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


def all_of(words: Sequence[str]) -> str:
    """List every word, as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def plural(count: int, noun: str) -> str:
    """Put a count before its noun, as in "1 rank" or "1,024 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def sensor_label(host: str, name: str) -> str:
    """Name a sensor for people: its host, and then its ID. A UUID is cut to its first group."""
    return f"{host}:{name[:12]}" if is_uuid(name) else job_key(host, name)
