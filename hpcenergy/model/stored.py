"""A node whose rows are read only when they are asked for. That of a long job does not fit in memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from hpcenergy.model.column import Column
from hpcenergy.model.recording import EVENT, GPU_CALL, TOTAL, Node, Rank, Rows, SensorRecord, Trace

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
    events: Column = field(default_factory=lambda: Column(EVENT))
    totals: Column = field(default_factory=lambda: Column(TOTAL))
    gpu_calls: Column = field(default_factory=lambda: Column(GPU_CALL))

    @classmethod
    def of(cls, rank: Rank) -> StoredRank:
        return cls(with_rows(rank), *map(Column.of, (rank.events, rank.totals, rank.gpu_calls)))

    def whole(self) -> Rank:
        return replace(self.with_events(), totals=self.totals.whole(), gpu_calls=self.gpu_calls.whole())

    def with_events(self) -> Rank:
        return replace(self.rank, events=self.events.whole())


def with_rows(rank: Rank, events: Rows | None = None, totals: Rows | None = None) -> Rank:
    """Copy a rank, with only these rows."""
    return replace(
        rank,
        events=np.empty(0, EVENT) if events is None else events,
        totals=np.empty(0, TOTAL) if totals is None else totals,
        gpu_calls=np.empty(0, GPU_CALL),
    )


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
            yield from (one.events, one.totals, one.gpu_calls)
        for sensor in self.sensors:
            yield from sensor.traces.values()

    @property
    def is_long(self) -> bool:
        return sum(map(len, self.columns())) > MOST_ROWS

    def whole(self) -> Node:
        ranks, sensors = [one.whole() for one in self.ranks], [one.whole() for one in self.sensors]
        return replace(self.node, ranks=ranks, sensors=sensors)
