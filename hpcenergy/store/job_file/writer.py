"""Writing a job file: nodes become rows and compressed chunks, and those go into the file.

Each dataset has all nodes' rows one after another. Once a process knows where its own begin, it compresses
the chunks that lie wholly within them. Rows at either end share a chunk with others', and go as they are.
"""

from __future__ import annotations

import contextlib
import io
import os
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from hpcenergy.model import stored as stored_rows
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import STACK_SAMPLES, TRACKS, Edge, Fencing, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import UNITS
from hpcenergy.model.stacks import SourceLines, ThreadState
from hpcenergy.model.stored import Column, StoredNode
from hpcenergy.store.job_file import layout
from hpcenergy.store.scratch import Scratch
from hpcenergy.system.version import full_version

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

    tables: dict[str, list[layout.Row]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)


def sizes(nodes: Iterable[StoredNode]) -> Counter[str]:
    """Count the rows that some nodes add to each table and dataset that others refer to."""
    rows: Counter[str] = Counter()
    for node in nodes:
        rows.update(nodes=1, ranks=len(node.ranks), sensors=len(node.sensors))
        if node.node.call_tree:
            rows[layout.CALL_TREES] += len(layout.encode_call_tree(node.node.call_tree))
        for one in node.ranks:
            rows.update({name: len(column) for name, column in one.columns.items()})
        for sensor in node.sensors:
            for quantity, column in sensor.traces.items():
                rows.update(dict.fromkeys(layout.sample_datasets(quantity), len(column)))
    return rows


class Packer:
    """Packs nodes whose rows begin at ``firsts``, and keeps the result until it is taken."""

    def __init__(self, firsts: Counter[str], scratch: Scratch) -> None:
        self._next, self._scratch = firsts.copy(), scratch
        self._tables: dict[str, list[layout.Row]] = {}
        self._waiting: dict[str, bytearray] = {}
        self._pieces: deque[tuple[Piece, Callable[[], bytes]]] = deque()

    def add(self, node: StoredNode) -> None:
        tree = layout.encode_call_tree(node.node.call_tree)
        number = self._row("nodes", layout.encode_node(node.node, (self._next[layout.CALL_TREES], len(tree))))
        if tree:
            self._rows(layout.CALL_TREES, np.frombuffer(tree, np.uint8))
        for one in node.ranks:
            index: dict[str, list[int]] = {}
            for track in TRACKS:
                index.setdefault(track.table, []).extend(self._column(track.name, one.columns[track.name]))
            row = self._row("ranks", layout.encode_rank(one.rank, number, index["ranks"]))
            if one.rank.gpu_traces:
                self._row("gpu_traces", layout.encode_gpu_trace(one.rank, row, index["gpu_traces"]))
        for sensor in node.sensors:
            row = self._row("sensors", layout.encode_sensor(sensor.record, number))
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

    def _row(self, table: str, row: layout.Row) -> int:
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
        if len(waiting) >= stored_rows.PIECE_ROWS * rows.itemsize:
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


_EPOCH = "ns since 1970-01-01 UTC"
_MOST_KEPT_BYTES = 64 << 20


class _ForgivingFile(io.FileIO):
    """A file that keeps a failed write from HDF5, which could not close the file afterwards."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


def _text(*values: str) -> NDArray[Any]:
    """Make an array of fixed-length text, because HDF5 keeps variable-length text outside its checksums."""
    encoded = [value.encode(errors="backslashreplace") for value in values]
    return np.array(encoded, h5py.string_dtype("utf-8", max([1, *map(len, encoded)])))


def _table(headings: list[str], rows: list[layout.Row]) -> NDArray[Any]:
    values = list(zip(*rows, strict=True)) or [()] * len(headings)
    columns = [_text(*one) if one and isinstance(one[0], str) else np.array(one) for one in values]
    dtype = [(heading, column.dtype) for heading, column in zip(headings, columns, strict=True)]
    return np.rec.fromarrays(columns, dtype)


class _Dataset:
    """A dataset that grows. Plain rows wait until they fill a chunk, so that each is compressed once."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self._dataset = file.create_dataset(
            name, (0,), layout.dtype_of(name), maxshape=(None,), **layout.FILTERS
        )
        self._dataset.attrs.update({key: _text(text).reshape(()) for key, text in _attributes(name).items()})
        self._first, self._waiting, self._row_bytes = 0, b"", self._dataset.dtype.itemsize

    def resize(self, rows: int) -> None:
        self._dataset.resize((rows,))

    def put(self, piece: Piece) -> None:
        if piece.filter_mask is not None:
            self._dataset.id.write_direct_chunk((piece.first,), piece.data, piece.filter_mask)
            return
        self._first = self._first if self._waiting else piece.first
        self._waiting += piece.data
        if len(self._waiting) == layout.CHUNK_ROWS * self._row_bytes:
            self.flush()

    def flush(self) -> None:
        rows, self._waiting = np.frombuffer(self._waiting, self._dataset.dtype), b""
        if len(rows):
            self._dataset[self._first : self._first + len(rows)] = rows


def _legend(names: type[Edge | Fencing | ThreadState]) -> str:
    return ", ".join(f"{member.value} {member.name.lower()}" for member in names)


def _attributes(dataset: str) -> dict[str, str]:
    if dataset == layout.CALL_TREES:
        return {}
    if dataset in layout.ROW_TYPES:
        legends = {"edge": _legend(Edge), "fencing": _legend(Fencing)} if dataset == "events" else {}
        legends |= {"state": _legend(ThreadState)} if dataset == STACK_SAMPLES.name else {}
        return {"time_units": _EPOCH, **legends}
    return {"units": _EPOCH if dataset.endswith("/time_ns") else UNITS.get(dataset.split("/")[1], "")}


class JobWriter:
    def __init__(self, file: h5py.File) -> None:
        self._file, self._rows = file, Counter[str]()
        self._tables: dict[str, list[layout.Row]] = {"nodes": [], "sensors": [], "ranks": []}
        self._datasets: dict[str, _Dataset] = {}

    def reserve(self, sizes: Counter[str]) -> Counter[str]:
        """Make room for the next nodes' rows, and return where they begin."""
        firsts = self._rows.copy()
        self._rows.update(sizes)
        for name in sizes:
            if name not in layout.TABLES and (sizes[name] or name not in layout.ROW_TYPES):
                self._dataset(name).resize(self._rows[name])
        return firsts

    def put(self, parcel: Parcel) -> None:
        """Write a parcel. They must come in the order in which their room was reserved."""
        for name, rows in parcel.tables.items():
            self._tables.setdefault(name, []).extend(rows)
        for piece in parcel.pieces:
            self._datasets[piece.dataset].put(piece)

    def _dataset(self, name: str) -> _Dataset:
        if name not in self._datasets:
            self._datasets[name] = _Dataset(self._file, name)
        return self._datasets[name]

    def keep_spool(self, launch: str, paths: list[str]) -> None:
        """Keep the spool's own files too, for the merge of any rank of this launch that is yet to come."""
        if sum(map(os.path.getsize, paths)) <= _MOST_KEPT_BYTES:
            with zipfile.ZipFile(packed := io.BytesIO(), "w", strict_timestamps=False) as archive:
                for path in paths:
                    archive.write(path, os.path.basename(path))
            self._whole("spool", np.frombuffer(packed.getvalue(), np.uint8))
            self._file.attrs["open_launch"] = _text(launch).reshape(())

    def keep_lines(self, lines: SourceLines) -> None:
        if lines:
            self._whole("source_lines", _text(layout.as_json(lines)))

    def finish(
        self, metadata: JobMetadata, regions: RegionTree, summary: Summary, entry: object, analysis: str
    ) -> None:
        """Write all that describes the whole job, after the last node."""
        for track in TRACKS:
            if track.table in self._tables:
                self._dataset(track.name)
        for dataset in self._datasets.values():
            dataset.flush()
        self._file.require_group("samples")
        short = [name.encode()[: layout.NAME_BYTES].decode(errors="ignore") for name in regions.names]
        self._tables["regions"] = list(zip(regions.parents, regions.kinds, short, strict=True))
        for name, rows in self._tables.items():
            self._whole(name, _table(layout.TABLES.get(name, layout.SAMPLE_INDEX), rows))
        self._whole(
            "long_names",
            _text(layout.as_json({n: name for n, name in enumerate(regions.names) if name != short[n]})),
        )
        self._whole("job", _text(job := layout.as_json(metadata)))
        for name, stored in (("summary", layout.as_json(summary)), ("entry", layout.as_json(entry))):
            mark = layout.summary_mark(analysis, job.encode(), stored.encode())
            self._whole(name, _text(stored)).attrs["analysis"] = _text(mark).reshape(())
        self._file.attrs["format"] = _text(layout.FORMAT).reshape(())
        self._file.attrs["format_version"] = layout.VERSION
        self._file.attrs["written_by"] = _text(f"hpcenergy {full_version()}").reshape(())

    def _whole(self, name: str, data: NDArray[Any]) -> h5py.Dataset:
        filters = {"compression": 1, "fletcher32": True} if len(data) else {}
        return self._file.create_dataset(name, data=data, **filters)


@contextlib.contextmanager
def writing(path: str) -> Iterator[JobWriter]:
    """Open a new job file, and raise any failure to write it once it is closed."""
    # Through a Python file HDF5 takes no lock, which many parallel file systems would refuse.
    with _ForgivingFile(path, "w+") as raw:
        try:
            # The 1.10 format has checksums on all of its structure.
            with h5py.File(raw, "w", libver=("v110", "v110"), rdcc_nbytes=0) as file:
                yield JobWriter(file)
        finally:
            if raw.failure:
                raise raw.failure
