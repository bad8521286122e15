"""A node whose rows may be too many for memory, and are read in blocks when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hpcenergy.model.recording import TRACKS, Ints, Node, Rank, Rows, SensorRecord, Trace

#: The most rows in a block that stays on disk, and about as many as are worked on at once.
BLOCK_ROWS, PIECE_ROWS = 1 << 13, 1 << 18


class Block(NamedTuple):
    rows: int
    earliest_ns: int
    latest_ns: int
    read: Callable[[], Rows]

    @classmethod
    def of(cls, rows: Rows, read: Callable[[], Rows] | None = None) -> Block:
        """Describe some rows. Without a way to read them again, they stay in memory."""
        return cls(len(rows), int(rows["time_ns"].min()), int(rows["time_ns"].max()), read or (lambda: rows))


def joined(pieces: list[Rows], dtype: np.dtype[np.void]) -> Rows:
    """Put rows one after another. NumPy is several times as fast at that if it sees no columns."""
    if len(pieces) < 2:
        return pieces[0] if pieces else np.empty(0, dtype)
    return np.concatenate([piece.view(f"V{dtype.itemsize}") for piece in pieces]).view(dtype)


def _changed(change: Callable[[Rows], Rows], read: Callable[[], Rows]) -> Rows:
    return change(read())


class Column:
    """Rows with a ``time_ns``, in their stored order. What it returns must not be changed."""

    def __init__(self, dtype: np.dtype[np.void], blocks: Iterable[Block] = ()) -> None:
        self.dtype, self.blocks = dtype, list(blocks)

    @classmethod
    def of(cls, rows: Rows) -> Column:
        return cls(rows.dtype, [Block.of(rows)] if len(rows) else [])

    def __len__(self) -> int:
        return sum(block.rows for block in self.blocks)

    def __add__(self, other: Column) -> Column:
        return Column(self.dtype, self.blocks + other.blocks)

    def whole(self) -> Rows:
        return self._read(range(len(self.blocks)))

    def head(self) -> Rows:
        """Return the first row, if there is one."""
        return self._read(range(min(len(self.blocks), 1)))[:1].copy()

    def pieces(self) -> Iterator[Rows]:
        first = rows = 0
        for after, block in enumerate(self.blocks, 1):
            rows += block.rows
            if rows >= PIECE_ROWS or after == len(self.blocks):
                yield self._read(range(first, after))
                first, rows = after, 0

    def in_time_order(self) -> Iterator[Rows]:
        """Give pieces that are sorted by time. They are small if the blocks were nearly in order."""
        cuts = np.sort(self._times[0])[:: PIECE_ROWS // BLOCK_ROWS][1:].tolist()
        for begin_ns, end_ns in zip([-(2**63), *cuts], [*cuts, 2**63 - 1], strict=True):
            rows = self.between(begin_ns, end_ns)
            yield rows[np.argsort(rows["time_ns"], kind="stable")]

    def mapped(self, change: Callable[[Rows], Rows], shift_ns: int = 0) -> Column:
        """Change each row as it is read. ``shift_ns`` is what the change adds to its time."""
        return Column(
            change(np.empty(0, self.dtype)).dtype,
            (
                Block(rows, earliest + shift_ns, latest + shift_ns, partial(_changed, change, read))
                for rows, earliest, latest, read in self.blocks
            ),
        )

    def after(self, time_ns: int) -> Column:
        """Keep the rows that are later than this."""
        kept: list[Block] = []
        for block in (block for block in self.blocks if block.latest_ns > time_ns):
            if block.earliest_ns <= time_ns:
                rows = block.read()
                block = Block.of(rows[rows["time_ns"] > time_ns])
            kept.append(block)
        return Column(self.dtype, kept)

    def between(self, begin_ns: int, end_ns: int) -> Rows:
        """Return the rows from one time up to, and not at, another."""
        earliest, latest = self._times
        pieces = []
        for block in map(self.blocks.__getitem__, np.flatnonzero((latest >= begin_ns) & (earliest < end_ns))):
            rows = block.read()
            if block.earliest_ns < begin_ns or block.latest_ns >= end_ns:
                rows = rows.compress((rows["time_ns"] >= begin_ns) & (rows["time_ns"] < end_ns))
            pieces.append(rows)
        return joined(pieces, self.dtype)

    def around(self, begin_ns: int, end_ns: int, more: int) -> Rows:
        """Return the rows of a span and so many ``more`` on each side, of a column that is in time order."""
        earliest, latest = self._times
        first, after = int((latest < begin_ns).sum()), int((earliest <= end_ns).sum())
        rows = self._read(range(max(first - 1, 0), min(after + 1, len(self.blocks))))
        first, after = int((rows["time_ns"] < begin_ns).sum()), int((rows["time_ns"] <= end_ns).sum())
        return rows[max(first - more, 0) : after + more]

    def first_time_from(self, time_ns: int) -> int | None:
        """Return the earliest time of any row that is not before this one."""
        earliest, latest = self._times
        candidates = earliest[earliest >= time_ns]
        for number in np.flatnonzero((earliest < time_ns) & (latest >= time_ns)):
            times = self.blocks[number].read()["time_ns"]
            candidates = np.append(candidates, times[times >= time_ns].min())
        return int(candidates.min()) if len(candidates) else None

    @cached_property
    def _times(self) -> Ints:
        return np.array([block[1:3] for block in self.blocks], np.int64).reshape(-1, 2).T

    def _read(self, numbers: range) -> Rows:
        return joined([self.blocks[number].read() for number in numbers], self.dtype)


READING = np.dtype([("time_ns", "<i8"), ("value", "<f8")])
#: A node with more rows than this is long: it stays on disk, and is worked through in stretches of time.
MOST_ROWS = 4_000_000


def readings(trace: Trace) -> Rows:
    rows = np.empty(len(trace.time_ns), READING)
    rows["time_ns"], rows["value"] = trace
    return rows


def trace_of(rows: Rows) -> Trace:
    time_ns, values = rows["time_ns"].copy(), rows["value"].copy()
    order = np.argsort(time_ns, kind="stable") if (time_ns[1:] < time_ns[:-1]).any() else slice(None)
    return Trace(time_ns[order], values[order])


@dataclass
class StoredRank:
    #: All but its rows.
    rank: Rank
    #: By the name of each of ``TRACKS``.
    columns: dict[str, Column]

    @classmethod
    def of(cls, rank: Rank) -> StoredRank:
        return cls(with_rows(rank), {track.name: Column.of(getattr(rank, track.name)) for track in TRACKS})

    @property
    def events(self) -> Column:
        return self.columns["events"]

    @property
    def totals(self) -> Column:
        return self.columns["totals"]

    @property
    def gpu_calls(self) -> Column:
        return self.columns["gpu_calls"]

    def whole(self) -> Rank:
        return with_rows(self.rank, **{name: column.whole() for name, column in self.columns.items()})

    def with_events(self) -> Rank:
        return with_rows(self.rank, events=self.events.whole())


def with_rows(rank: Rank, *in_order: Rows, **by_name: Rows) -> Rank:
    """Copy a rank, with only these rows. Those without a name are in the order of ``TRACKS``."""
    rows: dict[str, Any] = {track.name: track.empty() for track in TRACKS}
    rows.update(zip(list(rows), in_order, strict=False), **by_name)
    return replace(rank, **rows)


@dataclass
class StoredSensor:
    #: All but its readings.
    record: SensorRecord
    traces: dict[str, Column] = field(default_factory=dict)

    @classmethod
    def of(cls, record: SensorRecord) -> StoredSensor:
        traces = {quantity: Column.of(readings(trace)) for quantity, trace in record.traces.items()}
        return cls(replace(record, traces={}), traces)

    def whole(self) -> SensorRecord:
        return replace(self.record, traces={name: trace_of(one.whole()) for name, one in self.traces.items()})


@dataclass
class StoredNode:
    #: All but its ranks and sensors.
    node: Node
    ranks: list[StoredRank] = field(default_factory=list)
    sensors: list[StoredSensor] = field(default_factory=list)

    @classmethod
    def of(cls, node: Node | StoredNode) -> StoredNode:
        if isinstance(node, StoredNode):
            return node
        ranks, sensors = list(map(StoredRank.of, node.ranks)), list(map(StoredSensor.of, node.sensors))
        return cls(replace(node, ranks=[], sensors=[]), ranks, sensors)

    def columns(self) -> Iterator[Column]:
        for one in self.ranks:
            yield from one.columns.values()
        for sensor in self.sensors:
            yield from sensor.traces.values()

    @property
    def is_long(self) -> bool:
        return sum(map(len, self.columns())) > MOST_ROWS

    def whole(self) -> Node:
        ranks, sensors = [one.whole() for one in self.ranks], [one.whole() for one in self.sensors]
        return replace(self.node, ranks=ranks, sensors=sensors)
