"""Writing a job file, from nodes that ``pack`` has prepared."""

from __future__ import annotations

import contextlib
import io
import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import hpcenergy
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Edge, Fencing, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import UNITS
from hpcenergy.store.job_file import codec, layout
from hpcenergy.store.job_file.pack import Parcel, Piece

_EPOCH = "ns since 1970-01-01 UTC"
_TABLES = {"nodes": codec.NODE_COLUMNS, "sensors": codec.SENSOR_COLUMNS, "ranks": codec.RANK_COLUMNS}
_INDEX_COLUMNS = ["sensor", "first", "count", "crc32"]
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


def _legend(names: type[Edge | Fencing]) -> str:
    return ", ".join(f"{member.value} {member.name.lower()}" for member in names)


def _attributes(dataset: str) -> dict[str, str]:
    if dataset in layout.ROW_TYPES:
        legends = {"edge": _legend(Edge), "fencing": _legend(Fencing)} if dataset == "events" else {}
        return {"time_units": _EPOCH, **legends}
    return {"units": _EPOCH if dataset.endswith("/time_ns") else UNITS.get(dataset.split("/")[1], "")}


class JobWriter:
    def __init__(self, file: h5py.File) -> None:
        self._file, self._rows = file, Counter[str]()
        self._tables: dict[str, list[codec.Row]] = {name: [] for name in _TABLES}
        self._datasets = {name: _Dataset(file, name) for name in ("events", "totals")}

    def reserve(self, sizes: Counter[str]) -> Counter[str]:
        """Make room for the next nodes' rows, and return where they begin."""
        firsts = self._rows.copy()
        self._rows.update(sizes)
        for name in sizes:
            if name not in _TABLES and (sizes[name] or name != "gpu_calls"):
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

    def finish(self, metadata: JobMetadata, regions: RegionTree, summary: Summary, analysis: str) -> None:
        """Write all that describes the whole job, after the last node."""
        if "gpu_traces" in self._tables:
            self._dataset("gpu_calls")
        for dataset in self._datasets.values():
            dataset.flush()
        self._file.require_group("samples")
        columns = _TABLES | {"gpu_traces": codec.GPU_TRACE_COLUMNS}
        for name, rows in self._tables.items():
            self._table(name, columns.get(name, _INDEX_COLUMNS), rows)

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
