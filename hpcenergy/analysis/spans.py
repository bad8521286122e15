"""Sets of time spans, as sorted lists of disjoint (begin_ns, end_ns)."""

from __future__ import annotations

import bisect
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
    """Return the parts of spans that lie in no hole."""
    holes, left = union(holes), []
    for begin, end in spans:
        at = bisect.bisect_right(holes, begin, key=lambda hole: hole[1])
        while at < len(holes) and holes[at][0] < end:
            left.append((begin, holes[at][0]))
            begin, at = holes[at][1], at + 1
        left.append((begin, end))
    return [(begin, end) for begin, end in left if begin < end]


def seconds(spans: Spans) -> float:
    return sum(end - begin for begin, end in spans) / 1e9
