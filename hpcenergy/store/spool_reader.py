"""A spool as nodes, one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcenergy.model import codec
from hpcenergy.model.codec import Stored
from hpcenergy.model.hostlist import host_order
from hpcenergy.model.recording import (
    DECLARED,
    EVENT,
    FOREIGN_PROCESS,
    ROOT,
    TOTAL,
    TOTAL_COUNTS,
    Floats,
    Ints,
    Node,
    Rank,
    RegionTree,
    Rows,
    SensorRecord,
    Trace,
)
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.spool.format import KINDS, NOTE_KIND, STATUS_COUNTS, STATUS_FLAGS, Frame
from hpcenergy.store import spool_parser
from hpcenergy.store.splice import splice_sensors
from hpcenergy.store.spool_gpu_rows import add_gpu_rows
from hpcenergy.store.spool_parser import SpoolFile, split
from hpcenergy.system import gpu_profiles


class SpoolReader:
    """A spool as a recording, whose ``regions`` grow as the nodes are read."""

    def __init__(self, folder: SpoolFolder) -> None:
        self.path = folder.path
        self.metadata = folder.job()
        self.regions = RegionTree()
        self.damaged_files: list[str] = []
        self._files: dict[str, list[str]] = {}
        for path in folder.files():
            self._files.setdefault(os.path.basename(path).rsplit(".", 3)[0], []).append(path)
        self.hosts = sorted(self._files, key=host_order)

    def size_bytes(self) -> int:
        return sum(os.path.getsize(path) for paths in self._files.values() for path in paths)

    def node(self, host: str) -> Node:
        files = [spool_parser.read(path) for path in self._files[host]]
        self.damaged_files += [
            path for path, file in zip(self._files[host], files, strict=True) if file.damaged
        ]
        node = assemble(host, files, self.regions)
        for record in node.sensors:
            gpu_profiles.apply(record.sensor, self.metadata.get("profiles"))
        return node

    def nodes(self) -> Iterator[Node]:
        return map(self.node, self.hosts)


@dataclass
class _RankParts:
    """A rank's rows, from its sampler and from any that replaced that one."""

    facts: dict[str, str]
    paths: dict[int, tuple[int, int, str]] = field(default_factory=dict)
    counts: dict[int, list[float]] = field(default_factory=dict)
    events: list[Rows] = field(default_factory=list)
    totals: list[Rows] = field(default_factory=list)
    gpu_rows: list[Rows] = field(default_factory=list)
    statuses: list[Any] = field(default_factory=list)


def _records(file: SpoolFile, kind: str) -> list[Stored]:
    return [record for record in file.records if record["type"] == kind]


def assemble(host: str, files: list[SpoolFile], regions: RegionTree) -> Node:
    """Build one node from the files of all its samplers."""
    node = Node(host, complete=all(file.ended for file in files))
    cut = {"cut": 1} if any(file.cut for file in files) else {}
    files = [file for file in files if file.records]
    if not files:
        return node
    files.sort(key=lambda file: int(file.records[0]["start_ns"]))
    node.machine, node.clock_offset_ns = (files[0].records[0][key] for key in ("machine", "clock_offset_ns"))
    last_ns = max(map(_last_sign_of_life, files))

    parts = _gather_ranks(files)
    views = {
        record["view"]: [codec.decode_gpu(gpu) for gpu in record["gpus"]]
        for file in files
        for record in _records(file, "view")
    }
    names = sorted(parts, key=lambda name: int(parts[name].facts.get("rank", -1)))
    for name in names:
        rank = _rank(name, parts.pop(name), last_ns, node.clock_offset_ns, regions)
        rank.gpus = views.get(rank.facts.pop("view", ""))
        rank.counts |= cut
        node.ranks.append(rank)

    positions = {name: position for position, name in enumerate(names)}
    node.sensors = splice_sensors(
        [s for file in files for s in _sensors(file, positions, node.clock_offset_ns)]
    )
    problems = (
        codec.decode_problem(record["problem"]) for file in files for record in _records(file, "problem")
    )
    node.problems = list(dict.fromkeys(problems))
    return node


def _last_sign_of_life(file: SpoolFile) -> int:
    timed = (Frame.CLOCK, Frame.READINGS, Frame.EVENTS, Frame.TOTALS, Frame.GPU)
    return max(int(file.rows[frame]["time_ns"][-4096:].max(initial=0)) for frame in timed)


def _gather_ranks(files: list[SpoolFile]) -> dict[str, _RankParts]:
    ranks: dict[str, _RankParts] = {}
    for file in files:
        numbered = {
            record["rank"]: ranks.setdefault(record["name"], _RankParts(record["facts"]))
            for record in _records(file, "rank")
        }
        for record in _records(file, "paths"):
            numbered[record["rank"]].paths.update((row[0], tuple(row[1:])) for row in record["paths"])
        for record in _records(file, "counts"):
            numbered[record["rank"]].counts.update((row[0], row[1:]) for row in record["counts"])
        # Taken out of the file, so that a node's events are in memory once.
        frames = Frame.EVENTS, Frame.TOTALS, Frame.GPU, Frame.STATUS
        events, totals, gpu_rows, statuses = (split(file.rows.pop(frame), "rank") for frame in frames)
        for number, parts in numbered.items():
            parts.events += [events[number]] if number in events else []
            parts.totals += [totals[number]] if number in totals else []
            parts.gpu_rows += [gpu_rows[number]] if number in gpu_rows else []
            parts.statuses += [statuses[number][-1]] if number in statuses else []
    return ranks


def _rank(name: str, parts: _RankParts, last_ns: int, offset_ns: int, regions: RegionTree) -> Rank:
    begin_ns = int(name.rpartition("-")[2])
    rank = Rank(int(parts.facts.pop("rank", -1)), begin_ns, last_ns, exited=False, facts=parts.facts)
    if parts.statuses:
        status = parts.statuses[-1]
        rank.begin_ns, rank.exited, rank.work = (
            int(status["begin_ns"]),
            bool(status["exited"]),
            float(status["work"]),
        )
        rank.counts = {key: int(status[key]) for key in STATUS_COUNTS + STATUS_FLAGS if status[key]}
        # A sampler that took over notices an earlier death only then.
        rank.end_ns = min(
            (int(status["end_ns"]) for status in parts.statuses if status["end_ns"]), default=last_ns
        )
    if not any(status["end_ns"] for status in parts.statuses):
        rank.counts["unseen_end"] = 1
    rank.end_ns = max(rank.begin_ns, rank.end_ns) + offset_ns
    rank.begin_ns += offset_ns

    region_of_path = np.full(1 << 16, ROOT, np.uint32)
    for number, (parent, kind, label) in sorted(parts.paths.items()):
        if kind == NOTE_KIND:
            key, _, value = label.partition("=")
            rank.notes[key] = list(dict.fromkeys([*rank.notes.get(key, []), value]))
        elif kind < len(KINDS):
            region_of_path[number] = regions.add(int(region_of_path[parent % (1 << 16)]), label, KINDS[kind])
    if rank.number < 0 and rank.notes.get("mpi4py_rank", [""])[0].isdigit():
        rank.number = int(rank.notes["mpi4py_rank"][0])
    declared: dict[int, Floats] = {}
    for number, counts in parts.counts.items():
        region = int(region_of_path[parts.paths[number][0]])
        declared[region] = declared.get(region, 0) + np.array(counts)
    rank.declared = np.array([(region, *counts) for region, counts in declared.items()], DECLARED)
    if parts.events:
        rank.events = _events(parts.events, region_of_path, offset_ns)
    if parts.totals:
        rank.totals = _totals(np.concatenate(parts.totals), region_of_path, offset_ns)
    if parts.gpu_rows:
        texts = {number: label for number, (_, _, label) in parts.paths.items()}
        add_gpu_rows(rank, np.concatenate(parts.gpu_rows), texts, region_of_path, regions, offset_ns)
    return rank


def _events(pieces: list[Rows], region_of_path: Ints, offset_ns: int) -> Rows:
    rows = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    events = np.empty(len(rows), EVENT)
    np.add(rows["time_ns"], offset_ns, out=events["time_ns"])
    events["region"] = region_of_path[rows["path"]]
    for column in ("lane", "edge", "fencing"):
        events[column] = rows[column]
    return events


def _totals(running: Rows, region_of_path: Ints, offset_ns: int) -> Rows:
    """Turn the spool's running totals, which a new sampler can repeat safely, into each bin's rise."""
    order = np.argsort(running["path"], kind="stable")
    paths = running["path"][order]
    starts = np.flatnonzero(np.append(True, paths[1:] != paths[:-1]))
    totals = np.empty(len(running), TOTAL)
    totals["time_ns"] = running["time_ns"] + offset_ns
    totals["region"] = region_of_path[running["path"]]
    for column in TOTAL_COUNTS:
        # A look at a moving lane can be a little off, but the last is exact and none is above it.
        pieces = np.split(running[column][order], starts[1:])
        rises = [np.diff(np.maximum.accumulate(np.minimum(piece, piece[-1])), prepend=0) for piece in pieces]
        totals[column][order] = np.concatenate(rises)
    return totals[np.argsort(totals["time_ns"], kind="stable")]


def _sensors(file: SpoolFile, rank_positions: dict[str, int], offset_ns: int) -> Iterator[SensorRecord]:
    series = split(file.rows[Frame.READINGS], "series")
    processes = _records(file, "gpu_process")
    for declared in _records(file, "sensor"):
        record = SensorRecord(codec.decode_sensor(declared["sensor"]))
        for number, quantity in enumerate(file.records[0]["quantities"], declared["first_series"]):
            if number in series:
                time_ns, values = series[number]["time_ns"] + offset_ns, series[number]["value"].copy()
                order = (
                    np.argsort(time_ns, kind="stable") if (time_ns[1:] < time_ns[:-1]).any() else slice(None)
                )
                record.traces[quantity] = Trace(time_ns[order], values[order])
        seen = [process["rank"] for process in processes if process["sensor"] == record.sensor.id]
        record.users = sorted({rank_positions.get(name, FOREIGN_PROCESS) for name in seen})
        yield record
