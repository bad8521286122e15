"""A spool as nodes, one at a time."""

from __future__ import annotations

import os
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model import roles, secrets, stored
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import (
    FOREIGN_PROCESS,
    JOB_PROCESS,
    KNOWN_STRANGER,
    Node,
    Rank,
    RegionTree,
    Rows,
    SensorRecord,
    Trace,
)
from hpcenergy.model.sensor import Gpu, Problem, Sensor
from hpcenergy.model.slurm import host_order
from hpcenergy.model.stacks import SourceLines, StackFrame
from hpcenergy.model.stored import READING, StoredNode, StoredSensor
from hpcenergy.store.checks import DAMAGE, Stored, check_facts, check_type, from_stored
from hpcenergy.store.combine import Recording, join, splice_sensors
from hpcenergy.store.scratch import Scratch
from hpcenergy.store.spool import parser
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.store.spool.format import Frame
from hpcenergy.store.spool.parser import SpoolFile
from hpcenergy.store.spool.ranks import family_of, gather_ranks
from hpcenergy.store.spool.stacks import gather_stacks, look_up_lines
from hpcenergy.store.spool.workers import Family, Process, divide
from hpcenergy.system import profiles

#: Each GPU's list is read at a moment of its own. This is half the shortest time from one round to the next.
_MARGIN_NS = 100_000_000


class Sighting(NamedTuple):
    sensor: str
    pid: int
    #: The name of its rank's file, or None. A process of no rank may still be the job's.
    rank: str | None
    is_jobs: bool
    begin_ns: int
    end_ns: int


def sightings(files: list[list[Stored]], ranks: dict[str, Rank], offset_ns: int) -> list[Sighting]:
    """Gather the records of each file. A step's sampler knows best whose a process is."""
    found: list[Sighting] = []
    moments = sorted(
        (record.get("time_ns", 0), record["sensor"])
        for records in files
        for record in records
        if record["type"] in ("gpu_process", "gpu_process_gone")
    )

    def round_of(record: Stored) -> tuple[int, int]:
        """Return when this list, and those of other GPUs that were read with it, began and ended."""
        time_ns = record.get("time_ns", 0)
        first, after = (bisect(moments, (time_ns + way * _MARGIN_NS, "")) for way in (-1, 1))
        times = [time_ns, *(ns for ns, sensor in moments[first:after] if sensor != record["sensor"])]
        return min(times) + offset_ns, max(times) + offset_ns + 1

    last_end_ns = max((rank.end_ns for rank in ranks.values()), default=0)
    for records in files:
        places: dict[tuple[str, int], int] = {}
        for record in records:
            if record["type"] == "gpu_process":
                names = [record.get("rank_file"), record["rank"]]
                places[record["sensor"], record.get("pid", 0)] = len(found)
                found.append(
                    Sighting(
                        record["sensor"],
                        record.get("pid", 0),
                        next((name for name in names if name in ranks), None),
                        record.get("is_jobs", False),
                        round_of(record)[0],
                        last_end_ns,
                    )
                )
            elif record["type"] == "gpu_process_gone":
                place = places[record["sensor"], record["pid"]]
                found[place] = found[place]._replace(end_ns=round_of(record)[1])

    def is_known(one: Sighting) -> bool:
        return one.rank is not None and not roles.is_bystander(ranks[one.rank])

    known = {one.pid for one in found if one.pid and is_known(one)}
    # What a launcher has started, and no step's sampler saw, is at least the job's.
    unknown = (one for one in found if not is_known(one) and one.pid not in known)
    return [
        *filter(is_known, found),
        *(one._replace(rank=None, is_jobs=one.is_jobs or one.rank is not None) for one in unknown),
    ]


#: A node's monotonic clock starts anew when it boots, which takes longer than this.
_BOOT_NS = 30 * 10**9


class SpoolReader(Recording):
    """A spool as a recording, whose ``regions`` grow as the nodes are read."""

    def __init__(self, folder: SpoolFolder) -> None:
        self.path, self.metadata, self.regions = folder.path, folder.job(), RegionTree()
        try:
            check_type(self.metadata, JobMetadata)
        except DAMAGE:
            raise Error(
                f"the .json files in {self.path} were edited or damaged", "move them away, and try again"
            ) from None
        self.metadata = secrets.mask_job(self.metadata)
        self.damaged_files: list[str] = []
        self.files: dict[str, list[str]] = {}
        for path in folder.files():
            self.files.setdefault(os.path.basename(path).rsplit(".", 3)[0], []).append(path)
        self.hosts = sorted(self.files, key=host_order)

    def node_bytes(self, host: str) -> int:
        return sum(map(os.path.getsize, self.files[host]))

    def part(self, hosts: list[str]) -> SpoolReader:
        part = super().part(hosts)
        part.files, part.damaged_files = {host: self.files[host] for host in hosts}, []
        return part

    def source_lines(self, frames: Sequence[StackFrame]) -> SourceLines:
        return look_up_lines(frames)

    def stored(self, host: str) -> StoredNode:
        is_large = self.node_bytes(host) > stored.MOST_ROWS * READING.itemsize
        scratch = Scratch(os.path.dirname(os.path.abspath(self.path)) if is_large else None)
        paths = self.files[host]
        try:
            files = [parser.read(path, scratch) for path in paths]
            node = assemble(host, files, self.regions, scratch)
            for sensor in node.sensors:
                profiles.apply_to_gpu(sensor.record.sensor, self.metadata.get("profiles"))
            check_facts(node, self.regions)
        except DAMAGE:
            which = f"a file of {host} in {self.path}" if paths[1:] else paths[0]
            raise Error(f"{which} is damaged or was edited", "move it away to read the rest") from None
        if self.metadata.get("launcher") == "exec":
            _number_launches([one.rank for one in node.ranks])
        self.damaged_files += [path for path, file in zip(paths, files, strict=True) if file.damaged]
        return node


def _number_launches(ranks: list[Rank]) -> None:
    """Tell apart the launches into one spool: a rank's number comes again after all have ended."""
    launch, numbers, end_ns = 0, set[int](), 0
    for rank in sorted(ranks, key=lambda rank: rank.begin_ns):
        if not ("step" in rank.facts or roles.role(rank)):
            if rank.number in numbers and rank.begin_ns >= end_ns:
                launch, numbers = launch + 1, set()
            numbers.add(rank.number)
        end_ns = max(end_ns, rank.end_ns)
        if launch:
            rank.facts["later_launch"] = launch


def assemble(host: str, files: list[SpoolFile], regions: RegionTree, scratch: Scratch) -> StoredNode:
    """Build one node from the files of all its samplers."""
    is_cut = any(file.cut for file in files)
    boots = [_boot(host, own, regions, scratch, is_cut) for own in _by_clock(files)]
    node = boots[0] if len(boots) == 1 else join(host, boots, restarted=True)
    node.node.complete = all(file.ended for file in files)
    return node


def _by_clock(files: list[SpoolFile]) -> list[list[SpoolFile]]:
    """Group files, in the order of their start, by the monotonic clock that they have in common."""

    def offset_ns(file: SpoolFile) -> int:
        return int(file.records[0]["clock_offset_ns"])

    def names(file: SpoolFile) -> set[str]:
        return {record["name"] for record in file.of_type("rank")}

    groups: list[list[SpoolFile]] = []
    for file in sorted(
        (one for one in files if one.records), key=lambda one: int(one.records[0]["start_ns"])
    ):
        # A sampler that took over ranks has their clock, even if the time of day was set meanwhile.
        same = (
            group
            for group in groups
            if abs(offset_ns(file) - offset_ns(group[0])) < _BOOT_NS
            or any(not names(file).isdisjoint(names(other)) for other in group)
        )
        if group := next(same, None):
            group.append(file)
        else:
            groups.append([file])
    return sorted(groups, key=lambda group: group[0].records[0]["start_ns"] + offset_ns(group[0]))


def _boot(
    host: str, files: list[SpoolFile], regions: RegionTree, scratch: Scratch, is_cut: bool
) -> StoredNode:
    first = files[0].records[0]
    node = Node(host, machine=first["machine"], clock_offset_ns=first["clock_offset_ns"])
    if looks := [file.other_work for file in files if file.other_work]:
        seconds, busy, other = (
            sum(one[key] for one in looks) for key in ("seconds", "busy_seconds", "other_seconds")
        )
        node.machine |= {"busy_cpus": round(busy / seconds, 2), "others_cpus": round(other / seconds, 2)}
    problems = (record["problem"] for file in files for record in file.of_type("problem"))
    node.problems = list(dict.fromkeys(from_stored(Problem, problem) for problem in problems))

    node.call_tree, parts = gather_stacks(files), gather_ranks(files)
    views = {
        record["view"]: [from_stored(Gpu, gpu) for gpu in record["gpus"]]
        for file in files
        for record in file.of_type("view")
    }
    families, parents = {}, {}
    for name in sorted(parts, key=lambda name: int(parts[name].facts.get("rank", -1))):
        view, parents[name] = parts[name].facts.pop("view", ""), parts[name].facts.pop("parent", "")
        families[name] = family_of(name, parts.pop(name), node.clock_offset_ns, regions, scratch)
        rank = families[name].stored.rank
        rank.gpus = views.get(view)
        if is_cut:
            rank.counts["cut"] = 1
    for name, parent in parents.items():
        if parent in families and "starts" in families[name].stored.rank.facts:
            families[parent].stored.rank.facts["has_steps"] = True
    whole = StoredNode(node)
    users = _add_ranks(whole, families, files, scratch)
    whole.sensors = splice_sensors([s for file in files for s in _sensors(file, node.clock_offset_ns)])
    for sensor in whole.sensors:
        sensor.record.users = sorted(users.get(sensor.record.sensor.id, []))
    return whole


def _add_ranks(
    node: StoredNode, families: dict[str, Family], files: list[SpoolFile], scratch: Scratch
) -> dict[str, set[int]]:
    """Give a node its ranks with their workers, and return each GPU sensor's ``users``."""
    ranks = {name: family.stored.rank for name, family in families.items()}
    seen = sightings([file.records for file in files], ranks, node.node.clock_offset_ns)
    for one in seen:
        if one.rank and one.pid:
            families[one.rank].listed.append(Process({one.pid}, one.begin_ns, one.end_ns, holds_gpu=True))
    places = {}
    for name, family in families.items():
        if family.listed and node.node.call_tree:
            family.stored.rank.notes["gpu_pids"] = sorted({pid for one in family.listed for pid in one.pids})
        divided, moved = divide(family, scratch)
        places[name] = len(node.ranks), moved
        node.ranks += divided
    users: dict[str, set[int]] = {}
    for one in seen:
        first, moved = places[one.rank] if one.rank else (JOB_PROCESS if one.is_jobs else FOREIGN_PROCESS, {})
        users.setdefault(one.sensor, set()).add(first + moved.get(one.pid, 0))
    strangers = {one.pid for one in seen if not (one.rank or one.is_jobs)}
    listed = [
        record for file in files for record in file.of_type("gpu_process") if record.get("pid") in strangers
    ]
    # In a container, one of the host's pids may be in use by chance, but hardly all.
    if all(record.get("exists") for record in listed):
        for record in listed:
            users[record["sensor"]].add(KNOWN_STRANGER)
    return users


def _readings(offset_ns: int, rows: Rows) -> Rows:
    readings = stored.readings(Trace(time_ns := rows["time_ns"] + offset_ns, rows["value"]))
    return readings[np.argsort(time_ns, kind="stable")] if (time_ns[1:] < time_ns[:-1]).any() else readings


def _sensors(file: SpoolFile, offset_ns: int) -> Iterator[StoredSensor]:
    for declared in file.of_type("sensor"):
        traces = {
            quantity: column.mapped(partial(_readings, offset_ns), offset_ns)
            for number, quantity in enumerate(file.records[0]["quantities"], declared["first_series"])
            if (column := file.columns.get((Frame.READINGS, number)))
        }
        yield StoredSensor(SensorRecord(from_stored(Sensor, declared["sensor"])), traces)
