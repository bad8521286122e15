"""Counts, lists and names, as they read in a sentence."""

from __future__ import annotations

from collections.abc import Sequence

from hpcenergy.model.sensor import is_uuid, job_key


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
