"""A spool as nodes, one at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcenergy.model import codec, roles
from hpcenergy.model.codec import Stored
from hpcenergy.model.hostlist import host_order
from hpcenergy.model.recording import (
    DECLARED,
    EVENT,
    FOREIGN_PROCESS,
    JOB_PROCESS,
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
from hpcenergy.store.helper_threads import nest_helper_threads
from hpcenergy.store.lanes import Claim
from hpcenergy.store.splice import splice_sensors
from hpcenergy.store.spool_gpu_rows import add_gpu_rows
from hpcenergy.store.spool_gpu_users import sightings
from hpcenergy.store.spool_parser import SpoolFile, split
from hpcenergy.store.workers import Family, Process, divide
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
    #: The last sign of life of those samplers.
    last_ns: int = 0
    paths: dict[int, tuple[int, int, str]] = field(default_factory=dict)
    lanes: dict[int, int] = field(default_factory=dict)
    claims: list[list[int]] = field(default_factory=list)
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
    if looks := [record for file in files for record in _records(file, "other_work")[-1:]]:
        seconds, busy, other = (
            sum(one[key] for one in looks) for key in ("seconds", "busy_seconds", "other_seconds")
        )
        node.machine |= {"busy_cpus": round(busy / seconds, 2), "others_cpus": round(other / seconds, 2)}

    parts = _gather_ranks(files)
    views = {
        record["view"]: [codec.decode_gpu(gpu) for gpu in record["gpus"]]
        for file in files
        for record in _records(file, "view")
    }
    families = {}
    for name in sorted(parts, key=lambda name: int(parts[name].facts.get("rank", -1))):
        family = families[name] = _family(name, parts.pop(name), node.clock_offset_ns, regions)
        family.rank.gpus = views.get(family.rank.facts.pop("view", ""))
        family.rank.counts |= cut
    users = _add_ranks(node, families, files)
    node.sensors = splice_sensors([s for file in files for s in _sensors(file, node.clock_offset_ns)])
    for sensor in node.sensors:
        sensor.users = sorted(users.get(sensor.sensor.id, []))
    problems = (
        codec.decode_problem(record["problem"]) for file in files for record in _records(file, "problem")
    )
    node.problems = list(dict.fromkeys(problems))
    return node


def _add_ranks(node: Node, families: dict[str, Family], files: list[SpoolFile]) -> dict[str, set[int]]:
    """Give a node its ranks with their workers, and return each GPU sensor's ``users``."""
    ranks = {name: family.rank for name, family in families.items()}
    for rank in ranks.values():
        if (parent := rank.facts.pop("parent", None)) in ranks and "starts" in rank.facts:
            ranks[parent].facts["has_steps"] = "1"
    seen = sightings([file.records for file in files], ranks, node.clock_offset_ns)
    for one in seen:
        if one.rank and one.pid:
            families[one.rank].listed.append(Process({one.pid}, one.begin_ns, one.end_ns, holds_gpu=True))
    places = {}
    for name, family in families.items():
        divided, moved = divide(family)
        places[name] = len(node.ranks), moved
        node.ranks += divided
    users: dict[str, set[int]] = {}
    for one in seen:
        first, moved = places[one.rank] if one.rank else (JOB_PROCESS if one.is_jobs else FOREIGN_PROCESS, {})
        users.setdefault(one.sensor, set()).add(first + moved.get(one.pid, 0))
    return users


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
            numbered[record["rank"]].paths.update((row[0], tuple(row[1:4])) for row in record["paths"])
            numbered[record["rank"]].lanes.update((row[0], row[4]) for row in record["paths"] if row[4:])
        for record in _records(file, "claims"):
            numbered[record["rank"]].claims += record["claims"]
        for record in _records(file, "counts"):
            numbered[record["rank"]].counts.update((row[0], row[1:]) for row in record["counts"])
        last_ns = _last_sign_of_life(file)
        # Taken out of the file, so that a node's events are in memory once.
        frames = Frame.EVENTS, Frame.TOTALS, Frame.GPU, Frame.STATUS
        events, totals, gpu_rows, statuses = (split(file.rows.pop(frame), "rank") for frame in frames)
        for number, parts in numbered.items():
            parts.last_ns = max(parts.last_ns, last_ns)
            parts.events += [events[number]] if number in events else []
            parts.totals += [totals[number]] if number in totals else []
            parts.gpu_rows += [gpu_rows[number]] if number in gpu_rows else []
            parts.statuses += [statuses[number][-1]] if number in statuses else []
    return ranks


def _rank(name: str, parts: _RankParts, offset_ns: int) -> Rank:
    """Make a rank with its life and its counts."""
    begin_ns, last_ns = int(name.rpartition("-")[2]), parts.last_ns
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
    return rank


def _family(name: str, parts: _RankParts, offset_ns: int, regions: RegionTree) -> Family:
    """Make a rank with all that its processes reported."""
    rank, texts = _rank(name, parts, offset_ns), {number: path[2] for number, path in parts.paths.items()}
    claims = sorted(
        Claim(time_ns + offset_ns, pid, lane, texts.get(identity, ""), bool(is_main))
        for time_ns, pid, lane, identity, is_main in parts.claims
    )
    family = Family(rank, claims, np.zeros(0, np.intp), [])
    region_of_path = np.full(1 << 16, ROOT, np.uint32)
    for number, (parent, kind, label) in sorted(parts.paths.items()):
        if kind == NOTE_KIND:
            key, _, value = label.partition("=")
            rank.notes[key] = list(dict.fromkeys([*rank.notes.get(key, []), value]))
        elif kind < len(KINDS):
            region_of_path[number] = regions.add(int(region_of_path[parent % (1 << 16)]), label, KINDS[kind])
    if rank.number < 0 and rank.notes.get("mpi4py_rank", [""])[0].isdigit():
        rank.number = int(rank.notes["mpi4py_rank"][0])
    if roles.role(rank):  # Its number is of another world than the launch's.
        rank.number = -1
        rank.facts.pop("size", None)
    declared: dict[int, Floats] = {}
    for number, counts in parts.counts.items():
        region = int(region_of_path[parts.paths[number][0]])
        declared[region] = declared.get(region, 0) + np.array(counts)
    rank.declared = np.array([(region, *counts) for region, counts in declared.items()], DECLARED)
    if parts.events:
        rank.events = _events(parts.events, region_of_path, offset_ns)
    if parts.totals:
        running, lane_of_path = np.concatenate(parts.totals), np.zeros(1 << 16, np.intp)
        lane_of_path[list(parts.lanes)] = list(parts.lanes.values())
        order = np.argsort(running["time_ns"], kind="stable")
        rank.totals = _totals(running, region_of_path, offset_ns)[order]
        family.total_lanes = lane_of_path[running["path"]][order]
    if parts.gpu_rows:
        rows = np.concatenate(parts.gpu_rows)
        family.track_pids = add_gpu_rows(rank, rows, texts, region_of_path, regions, offset_ns)
    nest_helper_threads(rank, claims, regions)
    return family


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
    return totals


def _sensors(file: SpoolFile, offset_ns: int) -> Iterator[SensorRecord]:
    series = split(file.rows[Frame.READINGS], "series")
    for declared in _records(file, "sensor"):
        record = SensorRecord(codec.decode_sensor(declared["sensor"]))
        for number, quantity in enumerate(file.records[0]["quantities"], declared["first_series"]):
            if number in series:
                time_ns, values = series[number]["time_ns"] + offset_ns, series[number]["value"].copy()
                order = (
                    np.argsort(time_ns, kind="stable") if (time_ns[1:] < time_ns[:-1]).any() else slice(None)
                )
                record.traces[quantity] = Trace(time_ns[order], values[order])
        yield record
