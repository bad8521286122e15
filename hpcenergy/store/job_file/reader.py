"""Reading a job file, one node at a time. The file is open only during a call."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import DECLARED, Node, Rank, RegionTree, SensorRecord, Trace
from hpcenergy.model.sensor import Gpu, Problem, Sensor
from hpcenergy.store.job_file import layout


@dataclass
class _Index:
    regions: RegionTree
    nodes: dict[str, Any]
    ranks: dict[str, list[Any]]
    sensors: dict[str, list[tuple[int, Any]]]
    samples: dict[int, dict[str, tuple[slice, int]]]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_size


def _check_times(node: Node) -> None:
    """A block that a file system lost reads as zeros, and those pass a Fletcher checksum."""
    times = [rows["time_ns"] for rank in node.ranks for rows in (rank.events, rank.totals)]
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
            self.job: dict[str, Any] = json.loads(file["job"][0])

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

    def stored_summary(self, analysis: str) -> dict[str, Any] | None:
        """The summary made at the merge, if this very analysis made it."""
        with self._open() as file:
            stored = file["summary"]
            return json.loads(stored[0]) if stored.attrs["analysis"] == analysis.encode() else None

    @cached_property
    def _index(self) -> _Index:
        with self._open() as file:
            regions, long_names = RegionTree(), json.loads(file["long_names"][0])
            for number, (parent, kind, name) in enumerate(file["regions"][:].tolist()[1:], 1):
                regions.add(parent, long_names.get(str(number)) or name.decode(), kind.decode())
            nodes = {row["host"].decode(): row for row in file["nodes"][:]}
            hosts = list(nodes)
            index = _Index(regions, nodes, {host: [] for host in hosts}, {host: [] for host in hosts}, {})
            for row in file["ranks"][:]:
                index.ranks[hosts[row["node"]]].append(row)
            for number, row in enumerate(file["sensors"][:]):
                index.sensors[hosts[row["node"]]].append((number, row))
            for quantity, group in file["samples"].items():
                for sensor, first, count, checksum in group["index"][:].tolist():
                    index.samples.setdefault(sensor, {})[quantity] = slice(first, first + count), checksum
        return index

    @property
    def regions(self) -> RegionTree:
        return self._index.regions

    @property
    def hosts(self) -> list[str]:
        return list(self._index.nodes)

    def node(self, host: str) -> Node:
        with self._open() as file:
            return self._node(_Datasets(file), host)

    def nodes(self) -> Iterator[Node]:
        with self._open() as file:
            datasets = _Datasets(file)
            for host in self.hosts:
                yield self._node(datasets, host)

    def _node(self, data: _Datasets, host: str) -> Node:
        details = json.loads(self._index.nodes[host]["details"])
        details["problems"] = [Problem(**problem) for problem in details["problems"]]
        node = Node(host, complete=bool(self._index.nodes[host]["complete"]), **details)
        for row in self._index.ranks[host]:
            details = json.loads(row["details"])
            details["gpus"] = details["gpus"] and [Gpu(**gpu) for gpu in details["gpus"]]
            details["declared"] = np.array(
                [tuple(counts) for counts in details.get("declared", [])], DECLARED
            )
            life = int(row["begin_ns"]), int(row["end_ns"]), bool(row["exited"]), float(row["work"])
            rank = Rank(int(row["rank"]), *life, **details)
            rank.events = data["events"][row["first_event"] : row["first_event"] + row["event_count"]]
            rank.totals = data["totals"][row["first_total"] : row["first_total"] + row["total_count"]]
            node.ranks.append(rank)
        for number, row in self._index.sensors[host]:
            details = json.loads(row["details"]) | {
                key: row[key].decode() for key in ("id", "domain", "source")
            }
            users = details.pop("users")
            traces = {}
            for quantity, (rows, checksum) in self._index.samples.get(number, {}).items():
                traces[quantity] = Trace(
                    *(data[f"samples/{quantity}/{name}"][rows] for name in ("time_ns", "value"))
                )
                if layout.checksum(traces[quantity].values) != checksum:
                    raise ValueError("wrong checksum")
            node.sensors.append(SensorRecord(Sensor(**details), traces, users))
        _check_times(node)
        return node


class _Datasets(dict[str, Any]):
    """Keeps each dataset open, and with it the chunk that the next node also needs."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._file[name])
