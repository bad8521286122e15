"""Counts and lists, as they read in a sentence."""

from __future__ import annotations

from collections.abc import Sequence


def some_of(names: Sequence[object], shown: int = 3) -> str:
    listed = ", ".join(map(str, names[:shown]))
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
