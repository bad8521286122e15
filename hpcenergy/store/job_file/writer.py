"""Writing a job file, one node at a time."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import hpcenergy
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import EVENT, GPU_CALL, TOTAL, Edge, Fencing, Node, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import UNITS
from hpcenergy.store.job_file import codec, layout

_EPOCH = "ns since 1970-01-01 UTC"
_CHUNK_ROWS = 1 << 16
_TABLES = {"nodes": codec.NODE_COLUMNS, "sensors": codec.SENSOR_COLUMNS, "ranks": codec.RANK_COLUMNS}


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


class _Column:
    """A dataset that grows. Small pieces wait, since each write to HDF5 has a high fixed cost."""

    def __init__(self, file: h5py.File, name: str, dtype: Any, compress: bool, **attributes: str) -> None:
        self._file, self._name, self._dtype, self._compress = file, name, np.dtype(dtype), compress
        self._attributes = attributes
        self._waiting: list[NDArray[Any]] = []
        self._dataset: h5py.Dataset | None = None
        self._written = self._length = 0

    def append(self, rows: NDArray[Any]) -> tuple[int, int]:
        """Add rows, and return the number of the first and their count."""
        self._waiting.append(rows)
        self._length += len(rows)
        if self._length - self._written >= 8 * _CHUNK_ROWS:
            self.flush()
        return self._length - len(rows), len(rows)

    def flush(self) -> None:
        if self._dataset is None:
            self._dataset = self._file.create_dataset(
                self._name,
                (0,),
                self._dtype,
                maxshape=(None,),
                chunks=(min(max(self._length, 1), _CHUNK_ROWS),),
                fletcher32=True,
                **({"compression": 1, "shuffle": True} if self._compress else {}),
            )
            self._dataset.attrs.update(
                {key: _text(value).reshape(()) for key, value in self._attributes.items()}
            )
        if self._length > self._written:
            rows = self._waiting[0] if len(self._waiting) == 1 else np.concatenate(self._waiting)
            self._dataset.resize((self._length,))
            self._dataset[self._written :] = rows
        self._waiting, self._written = [], self._length


def _legend(names: type[Edge | Fencing]) -> str:
    return ", ".join(f"{member.value} {member.name.lower()}" for member in names)


class JobWriter:
    def __init__(self, file: h5py.File, compress: bool) -> None:
        self._file, self._compress = file, compress
        self._tables: dict[str, list[tuple[Any, ...]]] = {name: [] for name in _TABLES}
        legends = {"edge": _legend(Edge), "fencing": _legend(Fencing)}
        self._events = _Column(file, "events", EVENT, compress, time_units=_EPOCH, **legends)
        self._totals = _Column(file, "totals", TOTAL, compress, time_units=_EPOCH)
        self._gpu_calls = _Column(file, "gpu_calls", GPU_CALL, compress, time_units=_EPOCH)
        self._gpu_traces: list[codec.Row] = []
        self._samples: dict[str, tuple[_Column, _Column, list[tuple[int, ...]]]] = {}

    def add(self, node: Node) -> None:
        """Write a node's events and readings, and keep its rows for the small tables."""
        number = len(self._tables["nodes"])
        self._tables["nodes"].append(codec.encode_node(node))
        for rank in node.ranks:
            events, totals = self._events.append(rank.events), self._totals.append(rank.totals)
            if rank.gpu_tracks:
                calls = self._gpu_calls.append(rank.gpu_calls)
                self._gpu_traces.append(codec.encode_gpu_trace(rank, len(self._tables["ranks"]), calls))
            self._tables["ranks"].append(codec.encode_rank(rank, number, events, totals))
        for record in node.sensors:
            for quantity, trace in record.traces.items():
                times, values, index = self._samples.get(quantity) or self._start_samples(quantity)
                times.append(trace.time_ns)
                rows = values.append(trace.values)
                index.append((len(self._tables["sensors"]), *rows, layout.checksum(trace.values)))
            self._tables["sensors"].append(codec.encode_sensor(record, number))

    def _start_samples(self, quantity: str) -> tuple[_Column, _Column, list[tuple[int, ...]]]:
        self._samples[quantity] = (
            _Column(self._file, f"samples/{quantity}/time_ns", "<i8", self._compress, units=_EPOCH),
            _Column(
                self._file, f"samples/{quantity}/value", "<f8", self._compress, units=UNITS.get(quantity, "")
            ),
            [],
        )
        return self._samples[quantity]

    def finish(self, metadata: JobMetadata, regions: RegionTree, summary: Summary, analysis: str) -> None:
        """Write all that describes the whole job, after the last node."""
        self._events.flush()
        self._totals.flush()
        if self._gpu_traces:
            self._gpu_calls.flush()
            self._table("gpu_traces", codec.GPU_TRACE_COLUMNS, self._gpu_traces)
        self._file.require_group("samples")
        for quantity, (times, values, index) in self._samples.items():
            times.flush()
            values.flush()
            self._table(f"samples/{quantity}/index", ["sensor", "first", "count", "crc32"], index)
        for name, rows in self._tables.items():
            self._table(name, _TABLES[name], rows)

        short = [name.encode()[: layout.NAME_BYTES].decode(errors="ignore") for name in regions.names]
        self._table(
            "regions",
            ["parent", "kind", "name"],
            list(zip(regions.parents, regions.kinds, short, strict=True)),
        )
        self._whole(
            "long_names",
            _text(codec.as_json({n: name for n, name in enumerate(regions.names) if name != short[n]})),
        )
        job, stored = codec.as_json(metadata), codec.as_json(summary)
        mark = layout.summary_mark(analysis, job.encode(), stored.encode())
        self._whole("job", _text(job))
        self._whole("summary", _text(stored)).attrs["analysis"] = _text(mark).reshape(())
        self._file.attrs["format"] = _text(layout.FORMAT).reshape(())
        self._file.attrs["format_version"] = layout.VERSION
        self._file.attrs["written_by"] = _text(f"hpcenergy {hpcenergy.__version__}").reshape(())

    def _table(self, name: str, fields: list[str], rows: list[tuple[Any, ...]]) -> None:
        values = list(zip(*rows, strict=True)) or [()] * len(fields)
        columns = [
            _text(*column) if column and isinstance(column[0], str) else np.array(column) for column in values
        ]
        table = np.empty(
            len(rows), [(field, column.dtype) for field, column in zip(fields, columns, strict=True)]
        )
        for field, column in zip(fields, columns, strict=True):
            table[field] = column
        self._whole(name, table)

    def _whole(self, name: str, data: NDArray[Any]) -> h5py.Dataset:
        filters = {"compression": 1, "fletcher32": True} if len(data) else {}
        return self._file.create_dataset(name, data=data, **filters)


@contextlib.contextmanager
def writing(path: str, compress: bool) -> Iterator[JobWriter]:
    """Open a new job file, and raise any failure to write it once it is closed."""
    # Through a Python file HDF5 takes no lock, which many parallel file systems would refuse.
    with _ForgivingFile(path, "w+") as raw:
        try:
            # The 1.10 format has checksums on all of its structure.
            with h5py.File(raw, "w", libver=("v110", "v110")) as file:
                yield JobWriter(file, compress)
        finally:
            if raw.failure:
                raise raw.failure
