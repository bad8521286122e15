"""Turning nodes into the rows and compressed chunks of a job file, which any process can do.

Each dataset has all nodes' rows one after another. Once a process knows where its own begin, it compresses
the chunks that lie wholly within them. Rows at either end share a chunk with others', and go as they are.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from hpcenergy.model.column import PIECE_ROWS, Column
from hpcenergy.model.stored import StoredNode
from hpcenergy.store.job_file import codec, layout
from hpcenergy.store.scratch import Scratch

_PARCEL_BYTES = 16 << 20


class Piece(NamedTuple):
    """Rows of a dataset, from a first one on."""

    dataset: str
    first: int
    data: bytes
    #: For a whole chunk as HDF5 stores it, the filters that were skipped. None for plain rows.
    filter_mask: int | None


@dataclass
class Parcel:
    """What the writer gets at one time: rows of the small tables, and pieces in each dataset's order."""

    tables: dict[str, list[codec.Row]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)


def sizes(nodes: Iterable[StoredNode]) -> Counter[str]:
    """Count the rows that some nodes add to each table and dataset that others refer to."""
    rows: Counter[str] = Counter()
    for node in nodes:
        rows.update(nodes=1, ranks=len(node.ranks), sensors=len(node.sensors))
        for one in node.ranks:
            rows.update(events=len(one.events), totals=len(one.totals), gpu_calls=len(one.gpu_calls))
        for sensor in node.sensors:
            for quantity, column in sensor.traces.items():
                rows.update(dict.fromkeys(layout.sample_datasets(quantity), len(column)))
    return rows


class Packer:
    """Packs nodes whose rows begin at ``firsts``, and keeps the result until it is taken."""

    def __init__(self, firsts: Counter[str], scratch: Scratch) -> None:
        self._next, self._scratch = firsts.copy(), scratch
        self._tables: dict[str, list[codec.Row]] = {}
        self._waiting: dict[str, bytearray] = {}
        self._pieces: deque[tuple[Piece, Callable[[], bytes]]] = deque()

    def add(self, node: StoredNode) -> None:
        number = self._row("nodes", codec.encode_node(node.node))
        for one in node.ranks:
            events, totals = self._column("events", one.events), self._column("totals", one.totals)
            row = self._row("ranks", codec.encode_rank(one.rank, number, events, totals))
            calls = self._column("gpu_calls", one.gpu_calls)
            if one.rank.gpu_tracks:
                self._row("gpu_traces", codec.encode_gpu_trace(one.rank, row, calls))
        for sensor in node.sensors:
            row = self._row("sensors", codec.encode_sensor(sensor.record, number))
            for quantity, column in sensor.traces.items():
                times, values = layout.sample_datasets(quantity)
                first, checksum = self._next[times], 0
                for rows in column.pieces():
                    self._rows(times, rows["time_ns"])
                    self._rows(values, rows["value"])
                    checksum = layout.checksum(rows["value"], checksum)
                self._row(f"samples/{quantity}/index", (row, first, len(column), checksum))

    def finish(self) -> None:
        for dataset in self._waiting:
            self._pack(dataset, is_last=True)

    def take(self) -> Parcel | None:
        """Return the next part of what was packed, or None if there is no more."""
        parcel, size, self._tables = Parcel(self._tables), 0, {}
        while self._pieces and size < _PARCEL_BYTES:
            piece, read = self._pieces.popleft()
            parcel.pieces.append(piece._replace(data=read()))
            size += len(parcel.pieces[-1].data)
        return parcel if parcel.tables or parcel.pieces else None

    def _row(self, table: str, row: codec.Row) -> int:
        self._tables.setdefault(table, []).append(row)
        self._next[table] += 1
        return self._next[table] - 1

    def _column(self, dataset: str, column: Column) -> tuple[int, int]:
        first = self._next[dataset]
        for rows in column.pieces():
            self._rows(dataset, rows)
        return first, len(column)

    def _rows(self, dataset: str, rows: NDArray[Any]) -> None:
        waiting = self._waiting.setdefault(dataset, bytearray())
        waiting += np.ascontiguousarray(rows).view(np.uint8).data
        self._next[dataset] += len(rows)
        if len(waiting) >= PIECE_ROWS * rows.itemsize:
            self._pack(dataset, is_last=False)

    def _pack(self, dataset: str, is_last: bool) -> None:
        rows, size = np.frombuffer(self._waiting[dataset], layout.dtype_of(dataset)), layout.CHUNK_ROWS
        first = self._next[dataset] - len(rows)
        head = min(-first % size, len(rows))
        tail = len(rows) - (len(rows) - head) % size
        pieces = [Piece(dataset, first, rows[:head].tobytes(), None)]
        for at, (mask, data) in zip(range(head, tail, size), _chunks(rows[head:tail]), strict=True):
            pieces.append(Piece(dataset, first + at, data, mask))
        self._waiting[dataset] = bytearray(rows[tail:].tobytes())
        if is_last:
            pieces.append(Piece(dataset, first + tail, rows[tail:].tobytes(), None))
        self._pieces += [(one._replace(data=b""), self._scratch.keep(one.data)) for one in pieces if one.data]


def _chunks(rows: NDArray[Any]) -> list[tuple[int, bytes]]:
    """Have HDF5 filter whole chunks, in a file that exists only in memory."""
    if not len(rows):
        return []
    with h5py.File("chunks", "w", driver="core", backing_store=False, rdcc_nbytes=0) as file:
        dataset = file.create_dataset("rows", data=rows, **layout.FILTERS)
        return [dataset.id.read_direct_chunk((first,)) for first in range(0, len(rows), layout.CHUNK_ROWS)]
