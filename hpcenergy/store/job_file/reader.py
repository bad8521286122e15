"""Reading a job file, one node at a time. It is open only during a call, or while a long node is in use."""

from __future__ import annotations

import contextlib
import io
import json
import os
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import h5py
import msgspec
import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model import secrets, stored
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import TRACKS, Rank, RegionTree, Rows, Trace, Track
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.stacks import SourceLines, StackFrame
from hpcenergy.model.stored import READING, Block, Column, StoredNode, StoredRank, StoredSensor
from hpcenergy.store.checks import DAMAGE, check_facts, check_times, check_type, known_columns
from hpcenergy.store.combine import Recording
from hpcenergy.store.job_file import layout

#: No filter that we use packs more bytes into one.
_MOST_PACKING = 1100
#: For each dataset. HDF5 2.0 would take 8 MiB.
_CACHE_BYTES = 5 << 18


@dataclass
class _NodeIndex:
    """A node's rows of the small tables."""

    row: np.void
    #: Each rank's rows, by their table.
    ranks: list[dict[str, np.void]] = field(default_factory=list)
    #: Each sensor's row, and for each quantity its first reading, their count and their checksum.
    sensors: list[tuple[np.void, dict[str, list[int]]]] = field(default_factory=list)

    def row_count(self) -> int:
        count = sum(_place(track, rows)[1] for rows in self.ranks for track in TRACKS)
        return count + sum(place[1] for _, places in self.sensors for place in places.values())


def _place(track: Track, rows: dict[str, np.void]) -> tuple[int, int]:
    """Return a rank's first row of a track, and its count. A file may be older than the track."""
    row, (first, count) = rows.get(track.table), track.index_columns
    if row is None or {first, count}.isdisjoint(row.dtype.names or ()):
        return 0, 0
    return int(row[first]), int(row[count])


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_size


def _check_rows(track: Track, rank: Rank, regions: int, stacks: int, rows: Rows) -> None:
    """Refuse a row that refers to something that is not there."""
    if any(rows[column].max() >= regions for column in track.region_columns):
        raise IndexError("a region")
    for column in track.time_columns[1:]:  # check_facts has the range of the first.
        check_times([rank.begin_ns, int(rows[column].min()), int(rows[column].max())])
    if "track" in (rows.dtype.names or ()) and rows["track"].max() >= len(rank.gpu_traces):
        raise IndexError("a GPU trace")
    if "stack" in (rows.dtype.names or ()) and rows["stack"].max() >= stacks:
        raise IndexError("a stack")


def stored_entry(path: str, analysis: str) -> str | None:
    """Return a file's entry for lists of jobs, if this very analysis made it. This reads very little."""
    with contextlib.suppress(*DAMAGE), open(path, "rb") as raw, h5py.File(raw, "r") as file:
        text, mark = (dataset := file["entry"])[0], dataset.attrs["analysis"]
        if mark == layout.summary_mark(analysis, file["job"][0], text).encode():
            return str(text.decode())
    return None


class JobFile(Recording):
    def __init__(self, path: str) -> None:
        self.path = path
        self._absolute = os.path.abspath(path)
        self._identity: tuple[int, int] | None = None
        with self._open() as file:
            found = file.attrs.get("format")
            if not isinstance(found, bytes) or found != layout.FORMAT.encode():
                raise Error(
                    f"{path} is an HDF5 file but not an hpcenergy job", "give a file that hpcenergy wrote"
                )
            if file.attrs["format_version"] > layout.VERSION:
                raise Error(f"{path} was written by a newer hpcenergy", "upgrade to read it")
            self.metadata: JobMetadata = json.loads(file["job"][0])
            check_type(self.metadata, JobMetadata)
            self.metadata = secrets.mask_job(self.metadata)

    @contextlib.contextmanager
    def _open(self) -> Iterator[h5py.File]:
        try:
            # Through a Python file HDF5 takes no lock, which many parallel file systems would refuse.
            raw = open(self._absolute, "rb")  # noqa: SIM115
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror}", "check the path") from None
        with raw:
            identity = _identity(os.fstat(raw.fileno()))
            if self._identity not in (None, identity):
                raise Error(f"{self.path} has been replaced since it was loaded", "load it again")
            self._identity = identity
            with _refusing_damage(self.path):
                if raw.read(8) != b"\x89HDF\r\n\x1a\n":
                    raise Error(
                        f"{self.path} is not an hpcenergy job file", "give the .h5 file that a job wrote"
                    )
                with h5py.File(raw, "r", rdcc_nbytes=_CACHE_BYTES) as file:
                    yield file

    def kept_spool(self) -> dict[str, bytes]:
        """Return the files that ``JobWriter.keep_spool`` was given, by their names."""
        with self._open() as file, zipfile.ZipFile(io.BytesIO(file["spool"][()].tobytes())) as archive:
            return {os.path.basename(name): archive.read(name) for name in archive.namelist()}

    def stored_summary(self, analysis: str) -> Summary | None:
        """Return the summary made at the merge, if this very analysis made it and nobody edited it."""
        with self._open() as file:
            text, mark = file["summary"][0], file["summary"].attrs["analysis"]
            is_current = mark == layout.summary_mark(analysis, file["job"][0], text).encode()
            return json.loads(text) if is_current else None

    def source_lines(self, frames: Sequence[StackFrame]) -> SourceLines:
        if not frames:
            return {}
        with self._open() as file:
            return msgspec.json.decode(
                file["source_lines"][0] if "source_lines" in file else b"{}", type=SourceLines
            )

    @cached_property
    def regions(self) -> RegionTree:  # type: ignore[override]
        with self._open() as file:
            regions, long_names = RegionTree(), json.loads(file["long_names"][0])
            rows = _Datasets(file).rows("regions")[layout.TABLES["regions"]].tolist()
            for number, (parent, kind, name) in enumerate(rows[1:], 1):
                if not 0 <= parent < len(regions):
                    raise IndexError("a parent")
                regions.add(parent, long_names.get(str(number)) or name.decode(), kind.decode())
        return regions

    @cached_property
    def _index(self) -> dict[str, _NodeIndex]:
        with self._open() as file:
            data = _Datasets(file)
            nodes = [_NodeIndex(row) for row in data.rows("nodes")]
            ranks = [{"ranks": row} for row in data.rows("ranks")]
            for rows in ranks:
                nodes[rows["ranks"]["node"]].ranks.append(rows)
            for row in data.rows("gpu_traces") if "gpu_traces" in file else ():
                ranks[row["rank"]]["gpu_traces"] = row
            places: list[dict[str, list[int]]] = []
            for row in data.rows("sensors"):
                places.append({})
                nodes[row["node"]].sensors.append((row, places[-1]))
            for quantity in file["samples"]:
                for sensor, *place in data.rows(f"samples/{quantity}/index")[layout.SAMPLE_INDEX].tolist():
                    places[sensor][quantity] = place
            return {node.row["host"].decode(): node for node in nodes}

    @cached_property
    def hosts(self) -> list[str]:  # type: ignore[override]
        return list(self._index)

    def size_bytes(self) -> int:
        return os.path.getsize(self._absolute)

    def node_bytes(self, host: str) -> int:
        with _refusing_damage(self.path):
            return self._index[host].row_count() * READING.itemsize

    def part(self, hosts: list[str]) -> JobFile:
        part = super().part(hosts)
        part.regions, part._index = self.regions, {host: self._index[host] for host in hosts}
        return part

    def stored(self, host: str) -> StoredNode:
        return next(self._nodes([host]))

    def stored_nodes(self) -> Iterator[StoredNode]:
        return self._nodes(self.hosts)

    def _nodes(self, hosts: list[str]) -> Iterator[StoredNode]:
        """Read nodes. The file is closed once neither this nor a long node's columns are in use."""
        with contextlib.ExitStack() as stack:
            data = _Datasets(stack.enter_context(self._open()))
            weakref.finalize(data, stack.pop_all().close)
        for host in hosts:
            with _refusing_damage(self.path):
                node = [self._node(data, self._index[host])]
            yield node.pop()  # so that it is gone before the next is read

    def _node(self, data: _Datasets, index: _NodeIndex) -> StoredNode:
        node = StoredNode(
            layout.decode_node(index.row, lambda *place: data.rows(layout.CALL_TREES, *place).tobytes())
        )
        column_of = partial(self._column, index.row_count() > stored.MOST_ROWS)
        for rows in index.ranks:
            node.ranks.append(one := StoredRank(layout.decode_rank(rows["ranks"]), {}))
            if "gpu_traces" in rows:
                one.rank.gpu_traces = layout.decode_gpu_traces(rows["gpu_traces"])
            for track in TRACKS:
                read = partial(data.known_rows, track)
                check = partial(
                    _check_rows, track, one.rank, len(self.regions), len(node.node.call_tree or ())
                )
                one.columns[track.name] = column_of(track.dtype, read, *_place(track, rows), check)
        for row, places in index.sensors:
            node.sensors.append(sensor := StoredSensor(layout.decode_sensor(row)))
            for quantity, (first, count, checksum) in places.items():
                sums = _Checksum()
                sensor.traces[quantity] = column_of(
                    READING, partial(data.readings, quantity), first, count, sums.add
                )
                if sums.value != checksum:
                    raise ValueError("wrong checksum")
        check_facts(node, self.regions)
        return node

    def _column(
        self,
        is_long: bool,
        dtype: np.dtype[np.void],
        read: Callable[[int, int], Rows],
        first: int,
        count: int,
        check: Callable[[Rows], None],
    ) -> Column:
        """Read and check some rows. Those of a long node are let go, to be read again a block at a time."""

        def read_again(first: int, count: int) -> Rows:
            with _refusing_damage(self.path):
                return read(first, count)

        if count < 0:
            raise IndexError("rows")
        blocks = []
        for begin, size in _ranges(first, count, stored.PIECE_ROWS if is_long else 1 << 62):
            check(rows := read(begin, size))
            # A block that a file system lost reads 0, and passes HDF5's checksum.
            if not rows["time_ns"].all():
                raise ValueError("a time of zero")
            if is_long:
                for at, length in _ranges(begin, size, stored.BLOCK_ROWS):
                    blocks.append(Block.of(rows[at - begin :][:length], partial(read_again, at, length)))
            else:
                blocks.append(Block.of(rows))
        return Column(dtype, blocks)


def _ranges(first: int, count: int, step: int) -> Iterator[tuple[int, int]]:
    """Divide rows at the multiples of a step, as the chunks do. Each part is its first row and its count."""
    for bound in range(first - first % step, first + count, step) if count else ():
        begin = max(bound, first)
        yield begin, min(bound + step, first + count) - begin


class _Checksum:
    value = 0

    def add(self, readings: Rows) -> None:
        self.value = layout.checksum(readings["value"], self.value)


@contextlib.contextmanager
def _refusing_damage(path: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE:
        raise Error(
            f"{path} is damaged or cut short, or was edited", "copy it again, or merge its spool"
        ) from None


class _Datasets(dict[str, h5py.Dataset]):
    """The datasets by name. Each stays open, and with it the chunk that the next node also needs."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        # HDF5 goes through all of a dataset's chunks to answer this.
        self._stored_bytes = cache(lambda name: file[name].id.get_storage_size())

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._file[name])

    def rows(self, name: str, first: int = 0, count: int | None = None) -> Any:
        """Read rows. A dataset can declare far more of them than the file holds."""
        dataset = self[name]
        count = len(dataset) if count is None else count
        if not 0 <= first <= first + count <= len(dataset):
            raise IndexError("rows")
        size = count * dataset.dtype.itemsize
        if count > stored.BLOCK_ROWS and size > _MOST_PACKING * self._stored_bytes(name):
            raise IndexError("rows")
        return dataset[first : first + count]

    def known_rows(self, track: Track, first: int, count: int) -> Rows:
        return known_columns(self.rows(track.name, first, count), track.dtype)

    def readings(self, quantity: str, first: int, count: int) -> Rows:
        time_ns, values = (self.rows(name, first, count) for name in layout.sample_datasets(quantity))
        return stored.readings(Trace(time_ns, values))
