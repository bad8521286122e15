"""Reading a job file, one node at a time. The file is open only during a call."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import EVENT, GPU_CALL, TOTAL, Node, RegionTree, Trace
from hpcenergy.model.results.summary import Summary
from hpcenergy.store.columns import known_columns
from hpcenergy.store.job_file import codec, layout


@dataclass
class _Index:
    regions: RegionTree
    nodes: dict[str, np.void]
    ranks: dict[str, list[tuple[int, np.void]]]
    sensors: dict[str, list[tuple[int, np.void]]]
    samples: dict[int, dict[str, tuple[slice, int]]] = field(default_factory=dict)
    gpu_traces: dict[int, np.void] = field(default_factory=dict)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_size


def _check_times(node: Node) -> None:
    """Refuse a time of zero. A block that a file system lost reads so, and passes HDF5's checksum."""
    times = [rows["time_ns"] for rank in node.ranks for rows in (rank.events, rank.totals, rank.gpu_calls)]
    times += [trace.time_ns for record in node.sensors for trace in record.traces.values()]
    if not all(column.all() for column in times):
        raise ValueError("a time of zero")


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
            except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError, OverflowError):
                raise Error(
                    f"{self.path} is damaged or cut short; copy it again, or merge its spool"
                ) from None

    def stored_summary(self, analysis: str) -> Summary | None:
        """Return the summary made at the merge, if this very analysis made it."""
        with self._open() as file:
            stored = file["summary"]
            return json.loads(stored[0]) if stored.attrs["analysis"] == analysis.encode() else None

    @cached_property
    def _index(self) -> _Index:
        with self._open() as file:
            regions, long_names = RegionTree(), json.loads(file["long_names"][0])
            rows = file["regions"][:][["parent", "kind", "name"]].tolist()
            for number, (parent, kind, name) in enumerate(rows[1:], 1):
                regions.add(parent, long_names.get(str(number)) or name.decode(), kind.decode())
            nodes = {row["host"].decode(): row for row in file["nodes"][:]}
            hosts = list(nodes)
            index = _Index(regions, nodes, {host: [] for host in hosts}, {host: [] for host in hosts})
            for number, row in enumerate(file["ranks"][:]):
                index.ranks[hosts[row["node"]]].append((number, row))
            if "gpu_traces" in file:
                index.gpu_traces = {int(row["rank"]): row for row in file["gpu_traces"][:]}
            for number, row in enumerate(file["sensors"][:]):
                index.sensors[hosts[row["node"]]].append((number, row))
            for quantity, group in file["samples"].items():
                rows = group["index"][:][["sensor", "first", "count", "crc32"]].tolist()
                for sensor, first, count, checksum in rows:
                    index.samples.setdefault(sensor, {})[quantity] = slice(first, first + count), checksum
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
            events = data["events"][row["first_event"] : row["first_event"] + row["event_count"]]
            totals = data["totals"][row["first_total"] : row["first_total"] + row["total_count"]]
            rank.events, rank.totals = known_columns(events, EVENT), known_columns(totals, TOTAL)
            if (traced := self._index.gpu_traces.get(number)) is not None:
                calls = data["gpu_calls"][traced["first_call"] : traced["first_call"] + traced["call_count"]]
                rank.gpu_calls = known_columns(calls, GPU_CALL)
                rank.gpu_tracks = codec.decode_gpu_tracks(traced)
            node.ranks.append(rank)
        for number, row in self._index.sensors[host]:
            record = codec.decode_sensor(row)
            for quantity, (rows, checksum) in self._index.samples.get(number, {}).items():
                trace = Trace(*(data[f"samples/{quantity}/{name}"][rows] for name in ("time_ns", "value")))
                if layout.checksum(trace.values) != checksum:
                    raise ValueError("wrong checksum")
                record.traces[quantity] = trace
            node.sensors.append(record)
        _check_times(node)
        return node


class _Datasets(dict[str, h5py.Dataset]):
    """The datasets by name. Each stays open, and with it the chunk that the next node also needs."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._file[name])
