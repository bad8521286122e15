"""Cutting a long node into stretches of time, each of which is a small node of its own.

Every rank keeps its position in each stretch, with its life cut to fit. Every event, call and nanosecond
is in exactly one stretch. Readings reach a little beyond it, so that its curves are those of the whole node.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hpcenergy.analysis.arrays import running_sum
from hpcenergy.analysis.intervals import NEVER, Intervals, union_of
from hpcenergy.analysis.power.integrate import POWER_QUANTITIES
from hpcenergy.analysis.regions.timeline import TreeIndex, innermost
from hpcenergy.model import roles, stored
from hpcenergy.model.recording import (
    EVENT,
    GPU_CALLS,
    GPU_EDGES,
    ROOT,
    TOTAL_COUNTS,
    Edge,
    Floats,
    Ints,
    Node,
    Rank,
    Rows,
    Trace,
)
from hpcenergy.model.stored import READING, Column, StoredNode, StoredRank, joined, trace_of, with_rows

MOST_READINGS = 20_000
#: Only the stretches have these.
_OF_ENERGY = {*POWER_QUANTITIES, "energy", "load"}
#: A reading of these is what was counted since the one before.
_SUMS = {"pcie_tx", "pcie_rx"}


def outline(node: StoredNode) -> Node:
    begins_ns = np.array([one.rank.begin_ns for one in node.ranks], np.int64)
    sensors = [
        replace(
            one.record,
            traces={
                quantity: _thinned(readings, begins_ns, quantity in _SUMS)
                for quantity, readings in one.traces.items()
                if quantity not in _OF_ENERGY
            },
        )
        for one in node.sensors
    ]
    return replace(node.node, ranks=list(map(_rank, node.ranks)), sensors=sensors)


def _rank(one: StoredRank) -> Rank:
    """Keep the first of each kind of row. Only a rank that stands back while others work needs them all."""
    if roles.is_script(one.rank) or roles.is_parent(one.rank):
        return one.whole()
    return replace(
        one.rank, events=one.events.head(), totals=one.totals.head(), gpu_calls=one.gpu_calls.head()
    )


def _thinned(readings: Column, begins_ns: Ints, is_sum: bool) -> Trace:
    """Keep evenly spaced readings, and those after each rank's start that show whether it used the GPU."""
    step, pieces = max(len(readings) // MOST_READINGS, 1), []
    for rows in readings.pieces():
        kept = [np.arange(len(rows) - 1, -1, -step)]
        for marked, count in ((np.isfinite(rows["value"]), 2), (rows["value"] > 0, 1)):
            places = np.flatnonzero(marked)
            firsts = np.searchsorted(rows["time_ns"][places], begins_ns, "right")
            chosen = (firsts[:, None] + np.arange(count)).ravel()
            kept.append(places[chosen[chosen < len(places)]])
        places = np.unique(np.concatenate(kept))
        pieces.append(rows[places])
        if is_sum:
            pieces[-1]["value"] = np.diff(np.nancumsum(rows["value"])[places], prepend=0)
    return trace_of(joined(pieces, READING))


#: The slowest counter is read every 30 s. Across a longer gap, so many readings still come along.
_MARGIN_NS, _MARGIN_READINGS = 35 * 10**9, 4
_NEVER_NS = 2**63 - 1


def _even_cuts(columns: Iterable[Column], most_rows: int) -> Ints:
    """Return the moments between which these columns have so many rows together."""
    blocks = np.array([block[:3] for one in columns for block in one.blocks], np.int64).reshape(-1, 3)
    # Within a block, rows are taken to come evenly.
    parts = -(-blocks[:, 0] // stored.BLOCK_ROWS)
    rows, earliest, latest = blocks.repeat(parts, axis=0).T
    place = (np.arange(len(rows)) - (np.cumsum(parts) - parts).repeat(parts) + 0.5) / parts.repeat(parts)
    times = earliest + ((latest - earliest) * place).astype(np.int64)
    order = np.argsort(times)
    stretch = np.cumsum((rows / parts.repeat(parts))[order]) // most_rows
    return np.asarray(times[order][1:][np.diff(stretch) > 0])


def _cut_at(moments: Ints, node: StoredNode) -> Intervals:
    """Divide the time from the first rank's start to the last one's end."""
    first, last = min(one.rank.begin_ns for one in node.ranks), max(one.rank.end_ns for one in node.ranks)
    edges = np.unique(np.append(moments, [first, last]).clip(first, last))
    return Intervals(edges[:-1], edges[1:])


def cuts(node: StoredNode) -> Intervals:
    """Return a node's stretches."""
    return _cut_at(_even_cuts(node.columns() if node.is_long else (), stored.MOST_ROWS // 3), node)


#: The events and GPU calls in one part of a traced node.
TRACED_ROWS = 1_000_000
#: A cut leaves this much of a tracing window on each side, or else half of it.
_SAMPLE_NS = 10**9


def traced_cuts(node: StoredNode) -> Intervals:
    """Return the parts in which a traced node is analysed. Readings do not count towards their size.

    They are cut only while every process is traced, so that each gap keeps the windows on both of its sides.
    """
    tracks = [track for one in node.ranks for track in one.rank.gpu_traces]
    gaps = (Intervals.of([track.life]).without(Intervals.of(track.windows)) for track in tracks)
    free = _cut_at(np.zeros(0, np.int64), node).without(*gaps)
    moments = _even_cuts((rows for one in node.ranks for rows in (one.events, one.gpu_calls)), TRACED_ROWS)
    if not (free and node.is_long):
        return cuts(node).hulls()
    free = free.subset(free.ends.searchsorted(moments).clip(max=len(free) - 1))
    margins = np.minimum(free.lengths // 2, _SAMPLE_NS)
    return _cut_at(moments.clip(free.begins + margins, free.ends - margins), node)


def calls_in(calls: Column, begin_ns: int, end_ns: int) -> Rows:
    """Return the GPU calls of a part, cut at its edges. Some more show that the work went on beyond them."""
    rows = calls.around(begin_ns, end_ns, 1024).copy()
    is_inside = (rows["end_ns"] > begin_ns) & (rows["time_ns"] < end_ns)
    rows["starts_call"] *= is_inside & (rows["time_ns"] >= begin_ns)
    for name in GPU_CALLS.time_columns:
        rows[name][is_inside] = rows[name][is_inside].clip(begin_ns, end_ns)
    return rows[np.argsort(rows["time_ns"], kind="stable")]


def readings_in(node: StoredNode, begin_ns: int, end_ns: int) -> Node:
    """Return a stretch whose ranks have no rows."""
    span = begin_ns - _MARGIN_NS, end_ns + _MARGIN_NS, _MARGIN_READINGS
    sensors = [
        replace(one.record, traces={name: trace_of(rows.around(*span)) for name, rows in one.traces.items()})
        for one in node.sensors
    ]
    return replace(
        node.node, ranks=[cut_rank(one.rank, begin_ns, end_ns) for one in node.ranks], sensors=sensors
    )


def cut_rank(rank: Rank, begin_ns: int, end_ns: int) -> Rank:
    ends_here = begin_ns < rank.end_ns <= end_ns
    counts = rank.counts.copy()
    if not ends_here:
        counts.pop("unseen_end", None)
    first_ns, last_ns = (min(max(time_ns, begin_ns), end_ns) for time_ns in (rank.begin_ns, rank.end_ns))
    return replace(rank, begin_ns=first_ns, end_ns=last_ns, counts=counts)


#: More than the hook lets wait for a GPU.
_WAITING_EDGES = 512


class RankCutter:
    """Gives one rank's events and totals for one stretch after another."""

    def __init__(self, one: StoredRank, tree: TreeIndex) -> None:
        self._stored, self._rank, self._tree = one, one.rank, tree
        #: For each lane that is in a region or paused, an edge that puts it back there.
        self._open: dict[int, tuple[int, int, int, int, int]] = {}
        self._bin_begin_ns = self._done_ns = one.rank.begin_ns
        self._paused = (_paused_spans(one) if len(one.totals) else NEVER).edges

    def fill(self, rank: Rank) -> Rank:
        """Give the rank of the next stretch its rows."""
        if rank.begin_ns == rank.end_ns:
            return rank
        # What was passed over still says which regions are open.
        while self._done_ns < rank.begin_ns:
            later = [b.earliest_ns for b in self._stored.events.blocks if b.earliest_ns > self._done_ns][
                32:33
            ]
            self.fill(replace(rank, begin_ns=self._done_ns, end_ns=min([rank.begin_ns, *later])))
        self._done_ns = rank.end_ns
        # Its processes may have left rows beyond its own life.
        begin_ns = rank.begin_ns if rank.begin_ns > self._rank.begin_ns else -_NEVER_NS
        end_ns = rank.end_ns if rank.end_ns < self._rank.end_ns else _NEVER_NS
        edges = self._stored.columns[GPU_EDGES.name].around(rank.begin_ns, rank.end_ns, _WAITING_EDGES)
        events = joined([self._behind(edges, begin_ns), self._events(begin_ns, end_ns)], EVENT)
        return with_rows(rank, events, self._totals(begin_ns, end_ns), gpu_edges=edges)

    def _behind(self, edges: Rows, begin_ns: int) -> Rows:
        """Return the events before a stretch that the GPU reaches only in it. They count as no calls."""
        reached = edges["time_ns"][edges["gpu_ns"] <= begin_ns]
        if not ((edges["time_ns"] < begin_ns) & (edges["gpu_ns"] > begin_ns)).any():
            return np.empty(0, EVENT)
        events = self._stored.events.between(
            int(reached.max(initial=edges["time_ns"].min())), begin_ns
        ).copy()
        events["region"], events["edge"] = innermost(events, self._tree), Edge.RESUME
        return events

    def _events(self, begin_ns: int, end_ns: int) -> Rows:
        before, events = (
            np.array(list(self._open.values()), EVENT),
            self._stored.events.between(begin_ns, end_ns),
        )
        lanes = events["lane"]
        places = np.flatnonzero(np.append(lanes[1:] != lanes[:-1], True)[: len(lanes)])[::-1]
        for _, region, lane, edge, fencing in events[
            places[np.unique(lanes[places], return_index=True)[1]]
        ].tolist():
            self._open.pop(lane, None)
            inside = int(self._tree.parents[region]) if edge in (Edge.END, Edge.FORCED_END) else region
            if inside != ROOT or edge == Edge.PAUSE:
                self._open[lane] = 0, inside, lane, edge if edge == Edge.PAUSE else Edge.RESUME, fencing
        before["time_ns"] = begin_ns
        # What goes on in the next stretch was not left unclosed.
        leaving = [(end_ns, ROOT, lane, Edge.RESUME, 0) for lane in self._open if end_ns != _NEVER_NS]
        return stored.joined([before, events, np.array(leaving, EVENT)], EVENT)

    def _totals(self, begin_ns: int, end_ns: int) -> Rows:
        """Take the bins that reach into a stretch. One that is cut is shared by its paused time."""
        totals = self._stored.totals
        last_ns = totals.first_time_from(end_ns) if end_ns != _NEVER_NS else None
        rows = totals.between(begin_ns + 1, _NEVER_NS if last_ns is None else last_ns + 1).copy()
        if not len(rows):
            return rows
        ends_ns, bins = np.unique(rows["time_ns"], return_inverse=True)
        begins_ns = np.append(self._bin_begin_ns, ends_ns[:-1])
        self._bin_begin_ns = int(ends_ns[ends_ns <= end_ns].max(initial=self._bin_begin_ns))
        done, due = (self._part(begins_ns, ends_ns, time_ns)[bins] for time_ns in (begin_ns, end_ns))
        for name in TOTAL_COUNTS:
            rows[name] = (rows[name] * due).astype(np.int64) - (rows[name] * done).astype(np.int64)
        rows["time_ns"] = np.minimum(rows["time_ns"], end_ns)
        return rows

    def _part(self, begins_ns: Ints, ends_ns: Ints, time_ns: int) -> Floats:
        """Return how much of each bin lies before a time."""
        times = np.array([begins_ns, np.clip(time_ns, begins_ns, ends_ns), ends_ns]) - self._rank.begin_ns
        edges = np.append(0, self._paused - self._rank.begin_ns)
        paused = np.interp(times, edges, running_sum(np.diff(edges) * (np.arange(len(edges) - 1) % 2.0)))
        first, at, last = np.where(paused[2] > paused[0], paused, times)
        return np.where(ends_ns <= time_ns, 1.0, (at - first) / np.maximum(last - first, 1))


def _paused_spans(one: StoredRank) -> Intervals:
    """Return when any of a rank's lanes was paused."""
    found, since = [], dict[int, int]()
    for rows in one.events.pieces():
        for time_ns, _, lane, edge, _ in rows[rows["edge"] >= Edge.PAUSE].tolist():
            if edge == Edge.PAUSE:
                since.setdefault(lane, time_ns)
            elif lane in since:
                found.append((since.pop(lane), time_ns))
    found += [(time_ns, one.rank.end_ns) for time_ns in since.values()]
    return union_of(found).within((one.rank.begin_ns, one.rank.end_ns))
