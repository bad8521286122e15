"""Sets of time spans, as sorted lists of disjoint (begin_ns, end_ns)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

Spans = list[tuple[int, int]]
_Key = TypeVar("_Key")


def union(spans: Iterable[tuple[int, int]]) -> Spans:
    """Sort spans, and join those that touch or overlap."""
    merged: Spans = []
    for begin, end in sorted(spans):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((begin, end))
    return merged


def merge_into(known: dict[_Key, Spans], more: Mapping[_Key, Spans]) -> None:
    """Add to the spans of each key."""
    for key, spans in more.items():
        known[key] = union(known.get(key, []) + spans)


def common(spans: Spans, begin_ns: int, end_ns: int) -> Spans:
    """Return the parts of spans that lie between two times."""
    pieces = ((max(begin, begin_ns), min(end, end_ns)) for begin, end in spans)
    return [(begin, end) for begin, end in pieces if begin < end]


def without(spans: Spans, holes: Spans) -> Spans:
    for hole_begin, hole_end in holes:
        pieces = [((b, min(e, hole_begin)), (max(b, hole_end), e)) for b, e in spans]
        spans = [(begin, end) for pair in pieces for begin, end in pair if begin < end]
    return spans


def seconds(spans: Spans) -> float:
    return sum(end - begin for begin, end in spans) / 1e9
