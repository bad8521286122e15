"""The KEY=VALUE options: tags, sweeps and phases."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hpcenergy.errors import Error

_KEY = re.compile(r"\w[\w.+ -]{0,49}")


def parse_pairs(texts: Iterable[str], option: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, _, value = text.partition("=")
        if not (_KEY.fullmatch(key) and value):
            raise Error(f"{option} {text!r} is not a short name, = and a value; write it like {example}")
        if key in pairs:
            raise Error(f"{option} gives {key} twice; give each name once")
        pairs[key] = value
    return pairs


def value_order(value: str) -> list[tuple[float, str]]:
    """Sort by the numbers in a text, so that 900 comes before 1200, and 2x before 10x."""
    parts = re.split(r"((?:^-)?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,2})?)", value)
    return [(float(part), "") if place % 2 else (0.0, part) for place, part in enumerate(parts)]
