"""Helpers for writing long columns, which all the formats use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray

_CHUNK = 1 << 16


def rows(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    """Go through columns row by row. Python's numbers are quick to format but large, so few are made at once."""
    for at in range(0, len(columns[0]), _CHUNK):
        yield from zip(*(column[at : at + _CHUNK].tolist() for column in columns), strict=True)


def numbered(names: Iterable[str]) -> list[int]:
    """Count, for each name, how many equal ones came before it."""
    seen: Counter[str] = Counter()
    numbers = []
    for name in names:
        numbers.append(seen[name])
        seen[name] += 1
    return numbers
