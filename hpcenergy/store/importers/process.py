"""What one process traced, whichever layout it was written in."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import (
    EVENT,
    KOKKOS_WORK_KINDS,
    ROOT,
    Edge,
    Fencing,
    Floats,
    Ints,
    RegionTree,
    Rows,
    Trace,
)
from hpcenergy.store.importers.csv_table import Table

NO_PARENT = -1
_MAX_LANES = 1 << 16

_KINDS = {
    **dict.fromkeys(["user_region", "region", "unknown"], "region"),
    **{kind: kind for kind in KOKKOS_WORK_KINDS},
    **{word: f"parallel_{word}" for word in ("for", "reduce", "scan")},
}


class Call(NamedTuple):
    """One execution of a region or a kernel."""

    name: str
    kind: str
    start_ns: int
    end_ns: int


def read_calls(table: Table, kind: str, start: str, end: str) -> list[Call]:
    """Read a call from each row of a table. The other arguments name the columns."""
    kinds = table.keywords(kind, _KINDS) if kind in table else ["region"] * len(table)
    starts, ends = table.times(start), table.times(end)
    table.refuse(ends < starts, f"{end} is before {start}")
    names = [name or "(unnamed)" for name in table.texts("name")]
    return list(map(Call, names, kinds, starts.tolist(), ends.tolist()))


def parents_by_containment(calls: list[Call]) -> list[int]:
    """Find the position of each call's parent: the innermost call whose times contain it.

    Of calls with equal times a region holds a kernel, and otherwise the later row holds the earlier, since
    a row is written when its call ends.
    """
    starts = np.array([call.start_ns for call in calls], np.int64)
    ends = np.array([call.end_ns for call in calls], np.int64)
    is_kernel = np.array([call.kind != "region" for call in calls], bool)
    # A call of no length at either edge of a kernel is beside it, and at a region's edge is inside.
    order = np.lexsort((-np.arange(len(calls)), is_kernel, -ends, is_kernel & (ends > starts), starts))
    last_starts = (ends - is_kernel).tolist()
    parents = [NO_PARENT] * len(calls)
    begun: list[int] = []
    for number in order.tolist():
        _, _, start, end = calls[number]
        while begun and last_starts[begun[-1]] < start:
            begun.pop()
        for outer in reversed(begun):
            if calls[outer].end_ns >= end and last_starts[outer] >= start:
                parents[number] = outer
                break
        begun.append(number)
    return parents


def _children(calls: list[Call], parents: list[int]) -> dict[int, list[int]]:
    """List each call's children in order of time.

    A lane is a stack, so a call that overlaps a sibling or outlasts its parent goes to the top level, as
    another thread's would.
    """
    children: dict[int, list[int]] = {NO_PARENT: []}
    for number in sorted(range(len(calls)), key=lambda number: calls[number][2:]):
        parent, call = parents[number], calls[number]
        if parent != NO_PARENT:
            free_from = calls[children[parent][-1]].end_ns if parent in children else calls[parent].start_ns
            if call.start_ns < free_from or call.end_ns > calls[parent].end_ns:
                parent = NO_PARENT
        children.setdefault(parent, []).append(number)
    return children


def events_of(calls: list[Call], parents: list[int], regions: RegionTree, source: str) -> Rows:
    """Turn calls into begin and end events on lanes, and add the calls' paths to ``regions``."""
    children = _children(calls, parents)
    rows: list[tuple[int, int, int, int, int]] = []
    begin, end, fenced = int(Edge.BEGIN), int(Edge.END), int(Fencing.FENCED)
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for top in children[NO_PARENT]:
        while busy and busy[0][0] <= calls[top].start_ns:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        if lane >= _MAX_LANES:
            raise Error(f"{source}: over {_MAX_LANES:,} calls overlap without nesting", "check their times")
        heapq.heappush(busy, (calls[top].end_ns, lane))
        stack = [(ROOT, 0, iter([top]))]
        while stack:
            region, end_ns, waiting = stack[-1]
            for number in waiting:
                call = calls[number]
                inner = regions.add(region, call.name, call.kind)
                rows.append((call.start_ns, inner, lane, begin, fenced))
                if number in children:
                    stack.append((inner, call.end_ns, iter(children[number])))
                    break
                rows.append((call.end_ns, inner, lane, end, fenced))
            else:
                stack.pop()
                if stack:
                    rows.append((end_ns, region, lane, end, fenced))
    found = np.array(rows, EVENT)
    return found[np.argsort(found["time_ns"], kind="stable")]


SOURCE = "import"
#: Our names for those of trace format v1.
DOMAINS = {"GPU": "gpu", "CPU_PKG": "cpu", "CPU_DRAM": "ram", "NODE": "node"}


@dataclass
class Process:
    """The power samples and calls that one process traced."""

    #: The file of its power samples.
    path: Path
    #: By our name for the domain and the device's number, then by quantity.
    devices: dict[tuple[str, int], dict[str, Trace]]
    calls: list[Call]
    #: For each call, the position of the one that encloses it.
    parents: list[int]
    rank: int = 0
    host: str = ""
    program: str = ""
    #: What hpcenergy export added to the metadata, and the calls' ids, to which that refers.
    exported: dict[str, Any] | None = None
    ids: list[int] = field(default_factory=list)


def read_power(table: Table, name: str) -> Floats:
    """Read a column of watts. Raise Error if it has no value at all."""
    watts = table.numbers(name, "W")
    if np.isnan(watts).all():
        raise Error(f"{table.path} holds no power samples, so there is no energy to import")
    return watts


def in_order(time_ns: Ints, values: Floats) -> Trace:
    """Sort readings by time. A repeated row counts once. Two values at one time are a step, and both stay."""
    order = np.argsort(time_ns, kind="stable")
    time_ns, values = time_ns[order], values[order]
    if (np.diff(time_ns) == 0).any():
        pairs = np.stack([time_ns, values.view(np.int64)], axis=1)
        firsts = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
        time_ns, values = time_ns[firsts], values[firsts]
    return Trace(time_ns, values)


#: With fewer different values than this, the changes are the workload's steps and not the sensor's.
_LEVELS_TO_TELL = 10


def update_period(trace: Trace) -> float | None:
    """Estimate the seconds between fresh values, which polling faster does not shorten.

    Return None if all the readings have the same time.
    """
    spacings = np.diff(trace.time_ns)
    if not spacings.any():
        return None
    period = float(np.median(spacings[spacings > 0]))
    read = ~np.isnan(trace.values)
    times, values = trace.time_ns[read], trace.values[read]
    if len(np.unique(values)) >= _LEVELS_TO_TELL:
        period = max(period, float(np.median(np.diff(times[1:][np.diff(values) != 0]))))
    return period / 1e9
