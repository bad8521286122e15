"""Reading a job file, one node at a time. The file is open only during a call."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import h5py
import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import EVENT, GPU_CALL, TOTAL, Node, RegionTree, Trace
from hpcenergy.model.results.summary import Summary
from hpcenergy.store.columns import known_columns
from hpcenergy.store.job_file import codec, layout
from hpcenergy.store.shapes import fits

_DAMAGE = OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, OverflowError
#: No filter that we use packs more bytes into one.
_MOST_PACKING = 1100
_LONGEST_RANK_NS = 10 * 365 * 86400 * 10**9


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


def _check_times(node: Node) -> None:
    """Refuse times that cannot be. A block that a file system lost reads 0, and passes HDF5's checksum."""
    times = [rows["time_ns"] for rank in node.ranks for rows in (rank.events, rank.totals, rank.gpu_calls)]
    times += [trace.time_ns for record in node.sensors for trace in record.traces.values()]
    if not all(column.all() for column in times):
        raise ValueError("a time of zero")
    for rank in node.ranks:
        columns = [rank.events["time_ns"], rank.gpu_calls["time_ns"], rank.gpu_calls["end_ns"]]
        ends = [int(end(column)) for column in columns if len(column) for end in (np.min, np.max)]
        ends += [rank.begin_ns, rank.end_ns, *(end for track in rank.gpu_tracks for end in track.life)]
        if max(ends) - min(ends) > _LONGEST_RANK_NS:
            raise ValueError("a time far from the rest")


def _check_numbers(node: Node, regions: int) -> None:
    """Refuse a row that refers to something that is not there."""
    for rank in node.ranks:
        calls = rank.gpu_calls
        columns = [rows["region"] for rows in (rank.events, rank.totals, rank.declared, calls)]
        if any(column.max(initial=0) >= regions for column in (*columns, calls["name"])):
            raise IndexError("a region")
        if (calls["track"] >= len(rank.gpu_tracks)).any():
            raise IndexError("a track")
    if any(user >= len(node.ranks) for record in node.sensors for user in record.users):
        raise IndexError("a rank")


class JobFile:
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
            try:
                if raw.read(8) != b"\x89HDF\r\n\x1a\n":
                    raise Error(
                        f"{self.path} is not an hpcenergy job file; give the .h5 file that a job wrote"
                    )
                with h5py.File(raw, "r") as file:
                    yield file
            except _DAMAGE:
                raise Error(
                    f"{self.path} is damaged or cut short, or was edited; copy it again, or merge its spool"
                ) from None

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

    @property
    def regions(self) -> RegionTree:
        return self._index.regions

    @property
    def hosts(self) -> list[str]:
        return list(self._index.nodes)

    def size_bytes(self) -> int:
        return os.path.getsize(self._absolute)

    def node(self, host: str) -> Node:
        with self._open() as file:
            return self._node(_Datasets(file), host)

    def nodes(self) -> Iterator[Node]:
        with self._open() as file:
            datasets = _Datasets(file)
            for host in self.hosts:
                yield self._node(datasets, host)

    def _node(self, data: _Datasets, host: str) -> Node:
        node = codec.decode_node(self._index.nodes[host])
        for number, row in self._index.ranks[host]:
            rank = codec.decode_rank(row)
            events = data.rows("events", int(row["first_event"]), int(row["event_count"]))
            totals = data.rows("totals", int(row["first_total"]), int(row["total_count"]))
            rank.events, rank.totals = known_columns(events, EVENT), known_columns(totals, TOTAL)
            if (traced := self._index.gpu_traces.get(number)) is not None:
                calls = data.rows("gpu_calls", int(traced["first_call"]), int(traced["call_count"]))
                rank.gpu_calls = known_columns(calls, GPU_CALL)
                rank.gpu_tracks = codec.decode_gpu_tracks(traced)
            node.ranks.append(rank)
        for number, row in self._index.sensors[host]:
            record = codec.decode_sensor(row)
            for quantity, (first, count, checksum) in self._index.samples.get(number, {}).items():
                columns = (f"samples/{quantity}/{name}" for name in ("time_ns", "value"))
                trace = Trace(*(data.rows(column, first, count) for column in columns))
                if layout.checksum(trace.values) != checksum:
                    raise ValueError("wrong checksum")
                record.traces[quantity] = trace
            node.sensors.append(record)
        if not fits(node, Node):
            raise TypeError(host)
        _check_times(node)
        _check_numbers(node, len(self.regions))
        return node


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
        if count > 1 << 16 and count * dataset.dtype.itemsize > _MOST_PACKING * self._stored_bytes(name):
            raise IndexError("rows")
        return dataset[first : first + count]
