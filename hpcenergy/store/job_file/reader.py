"""Reading a job file, one node at a time. It is open only during a call, or while a long node is in use."""

from __future__ import annotations

import contextlib
import io
import json
import os
import weakref
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import h5py
import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model import secrets, stored
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Rank, RegionTree, Rows, Trace
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.stored import (
    READING,
    Block,
    Column,
    StoredNode,
    StoredRank,
    StoredSensor,
)
from hpcenergy.store.checks import DAMAGE, check_facts, check_times, fits, known_columns
from hpcenergy.store.combine import Recording
from hpcenergy.store.job_file import layout

#: No filter that we use packs more bytes into one.
_MOST_PACKING = 1100
#: For each dataset. HDF5 2.0 would take 8 MiB.
_CACHE_BYTES = 5 << 18


@dataclass
class _Index:
    regions: RegionTree
    nodes: dict[str, np.void]
    ranks: dict[str, list[tuple[int, np.void]]]
    sensors: dict[str, list[tuple[int, np.void]]]
    samples: dict[int, dict[str, tuple[int, int, int]]] = field(default_factory=dict)
    gpu_traces: dict[int, np.void] = field(default_factory=dict)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_size


def _check_rows(rank: Rank, regions: int, rows: Rows) -> None:
    """Refuse a row that refers to something that is not there."""
    columns = rows.dtype.names or ()
    if any(rows[name].max() >= regions for name in ("region", "name") if name in columns):
        raise IndexError("a region")
    if "track" in columns:
        check_times([rank.begin_ns, int(rows["end_ns"].min()), int(rows["end_ns"].max())])
        if rows["track"].max() >= len(rank.gpu_tracks):
            raise IndexError("a track")


class JobFile(Recording):
    def __init__(self, path: str) -> None:
        self.path = path
        self._absolute = os.path.abspath(path)
        self._identity: tuple[int, int] | None = None
        with self._open() as file:
            found = file.attrs.get("format")
            if not isinstance(found, bytes) or found != layout.FORMAT.encode():
                raise Error(
                    f"{path} is an HDF5 file but not an hpcenergy job; give a file that hpcenergy wrote"
                )
            if file.attrs["format_version"] > layout.VERSION:
                raise Error(f"{path} was written by a newer hpcenergy; upgrade to read it")
            self.metadata: JobMetadata = json.loads(file["job"][0])
            if not fits(self.metadata, JobMetadata):
                raise TypeError("/job")
            self.metadata = secrets.mask_job(self.metadata)

    @contextlib.contextmanager
    def _open(self) -> Iterator[h5py.File]:
        try:
            # Through a Python file HDF5 takes no lock, which many parallel file systems would refuse.
            raw = open(self._absolute, "rb")  # noqa: SIM115
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror}; check the path") from None
        with raw:
            identity = _identity(os.fstat(raw.fileno()))
            if self._identity not in (None, identity):
                raise Error(f"{self.path} has been replaced since it was loaded; load it again")
            self._identity = identity
            with _refusing_damage(self.path):
                if raw.read(8) != b"\x89HDF\r\n\x1a\n":
                    raise Error(
                        f"{self.path} is not an hpcenergy job file; give the .h5 file that a job wrote"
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

    @cached_property
    def _index(self) -> _Index:
        with self._open() as file:
            data, regions, long_names = _Datasets(file), RegionTree(), json.loads(file["long_names"][0])
            rows = data.rows("regions")[["parent", "kind", "name"]].tolist()
            for number, (parent, kind, name) in enumerate(rows[1:], 1):
                if not 0 <= parent < len(regions):
                    raise IndexError("a parent")
                regions.add(parent, long_names.get(str(number)) or name.decode(), kind.decode())
            nodes = {row["host"].decode(): row for row in data.rows("nodes")}
            hosts = list(nodes)
            index = _Index(regions, nodes, {host: [] for host in hosts}, {host: [] for host in hosts})
            for number, row in enumerate(data.rows("ranks")):
                index.ranks[hosts[row["node"]]].append((number, row))
            if "gpu_traces" in file:
                index.gpu_traces = {int(row["rank"]): row for row in data.rows("gpu_traces")}
            for number, row in enumerate(data.rows("sensors")):
                index.sensors[hosts[row["node"]]].append((number, row))
            for quantity in file["samples"]:
                rows = data.rows(f"samples/{quantity}/index")[["sensor", "first", "count", "crc32"]].tolist()
                for sensor, first, count, checksum in rows:
                    index.samples.setdefault(sensor, {})[quantity] = first, count, checksum
        return index

    @cached_property
    def regions(self) -> RegionTree:  # type: ignore[override]
        return self._index.regions

    @cached_property
    def hosts(self) -> list[str]:  # type: ignore[override]
        return list(self._index.nodes)

    def size_bytes(self) -> int:
        return os.path.getsize(self._absolute)

    def node_bytes(self, host: str) -> int:
        with _refusing_damage(self.path):
            return self._row_count(host) * READING.itemsize

    def part(self, hosts: list[str]) -> JobFile:
        index, part = self._index, super().part(hosts)
        ranks, sensors = ({host: rows[host] for host in hosts} for rows in (index.ranks, index.sensors))
        part.regions, part._index = (
            index.regions,
            replace(
                index,
                nodes={host: index.nodes[host] for host in hosts},
                ranks=ranks,
                sensors=sensors,
                samples={n: index.samples.get(n, {}) for rows in sensors.values() for n, _ in rows},
                gpu_traces={
                    n: index.gpu_traces[n]
                    for rows in ranks.values()
                    for n, _ in rows
                    if n in index.gpu_traces
                },
            ),
        )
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
                node = [self._node(data, host)]
            yield node.pop()  # so that it is gone before the next is read

    def _row_count(self, host: str) -> int:
        index = self._index
        counts = [row[key] for _, row in index.ranks[host] for key in ("event_count", "total_count")]
        counts += [index.gpu_traces[n]["call_count"] for n, _ in index.ranks[host] if n in index.gpu_traces]
        counts += [rows[1] for n, _ in index.sensors[host] for rows in index.samples.get(n, {}).values()]
        return sum(map(int, counts))

    def _node(self, data: _Datasets, host: str) -> StoredNode:
        index, node = self._index, StoredNode(layout.decode_node(self._index.nodes[host]))
        column_of = partial(self._column, self._row_count(host) > stored.MOST_ROWS)
        for number, row in index.ranks[host]:
            node.ranks.append(one := StoredRank(layout.decode_rank(row)))
            places = {
                "events": (row["first_event"], row["event_count"]),
                "totals": (row["first_total"], row["total_count"]),
            }
            if (traced := index.gpu_traces.get(number)) is not None:
                places["gpu_calls"] = traced["first_call"], traced["call_count"]
                one.rank.gpu_tracks = layout.decode_gpu_tracks(traced)
            check = partial(_check_rows, one.rank, len(index.regions))
            for name, (first, count) in places.items():
                read = partial(data.known_rows, name)
                setattr(one, name, column_of(layout.ROW_TYPES[name], read, int(first), int(count), check))
        for number, row in index.sensors[host]:
            node.sensors.append(sensor := StoredSensor(layout.decode_sensor(row)))
            for quantity, (first, count, checksum) in index.samples.get(number, {}).items():
                sums = _Checksum()
                sensor.traces[quantity] = column_of(
                    READING, partial(data.readings, quantity), first, count, sums.add
                )
                if sums.value != checksum:
                    raise ValueError("wrong checksum")
        check_facts(node, index.regions)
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
            for at, length in _ranges(begin, size, stored.BLOCK_ROWS) if is_long else ():
                blocks.append(Block.of(rows[at - begin :][:length], partial(read_again, at, length)))
            blocks += [] if is_long else [Block.of(rows)]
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
            f"{path} is damaged or cut short, or was edited; copy it again, or merge its spool"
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
        if count > stored.BLOCK_ROWS and count * dataset.dtype.itemsize > _MOST_PACKING * self._stored_bytes(
            name
        ):
            raise IndexError("rows")
        return dataset[first : first + count]

    def known_rows(self, name: str, first: int, count: int) -> Rows:
        return known_columns(self.rows(name, first, count), layout.ROW_TYPES[name])

    def readings(self, quantity: str, first: int, count: int) -> Rows:
        return stored.readings(
            Trace(*(self.rows(name, first, count) for name in layout.sample_datasets(quantity)))
        )
