"""What every recording can do, and several recordings as one, so that what they share is counted once."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import STACK_SAMPLES, TRACKS, Ints, Node, RegionTree, Rows, SensorRecord
from hpcenergy.model.slurm import host_order
from hpcenergy.model.stacks import CallTree, SourceLines, StackFrame
from hpcenergy.model.stored import READING, Column, StoredNode, StoredSensor

if TYPE_CHECKING:
    from typing_extensions import Self


def _splice(pieces: list[Column], mark_restarts: bool) -> Column:
    """Join pieces of one trace. Where they overlap, the one that began first is used."""
    whole = Column(READING)
    for piece in sorted(filter(len, pieces), key=lambda piece: piece.blocks[0].earliest_ns):
        if whole.blocks:
            last_ns = whole.blocks[-1].latest_ns
            piece = piece.after(last_ns)
            if mark_restarts and piece.blocks:
                whole += Column.of(np.array([(last_ns, np.inf)], READING))
        whole += piece
    return whole


def splice_sensors(sensors: list[StoredSensor], restarted: bool = False) -> list[StoredSensor]:
    """Give each sensor once. With ``restarted``, all counters started anew between its records."""
    groups: dict[tuple[str, str], list[StoredSensor]] = {}
    for one in sensors:
        groups.setdefault((one.record.sensor.id, one.record.sensor.source), []).append(one)
    return [group[0] if len(group) == 1 else _join(group, restarted) for group in groups.values()]


def splice_records(records: list[SensorRecord]) -> list[SensorRecord]:
    return [one.whole() for one in splice_sensors(list(map(StoredSensor.of, records)))]


def _join(group: list[StoredSensor], restarted: bool) -> StoredSensor:
    records = [one.record for one in group]
    # Samplers that are confined to different GPUs each know of only some that a module holds.
    covers = list(dict.fromkeys(part for record in records for part in record.sensor.covers))
    sensor = replace(records[0].sensor, covers=covers)
    traces = {
        quantity: _splice(
            [one.traces[quantity] for one in group if quantity in one.traces],
            mark_restarts=quantity == "energy" and (restarted or sensor.counts_from_open),
        )
        for quantity in dict.fromkeys(quantity for one in group for quantity in one.traces)
    }
    users = sorted({user for record in records for user in record.users})
    inputs = frozenset(n for record in records for n in record.inputs)
    return StoredSensor(SensorRecord(sensor, {}, users, inputs), traces)


class Recording(ABC):
    """A job file, a spool, or several of them. Its ``regions`` may grow as the nodes are read."""

    path: str
    metadata: JobMetadata
    regions: RegionTree
    hosts: list[str]
    #: Those that could be read only in part, so far.
    damaged_files: Sequence[str] = ()

    def size_bytes(self) -> int:
        return sum(map(self.node_bytes, self.hosts))

    @abstractmethod
    def node_bytes(self, host: str) -> int:
        """Return about how much memory a node's rows take."""

    @abstractmethod
    def stored(self, host: str) -> StoredNode: ...

    def source_lines(self, frames: Sequence[StackFrame]) -> SourceLines:
        """Return what is known of these frames' lines, beyond what they say themselves."""
        return {}

    def stored_nodes(self) -> Iterator[StoredNode]:
        return map(self.stored, self.hosts)

    def node(self, host: str) -> Node:
        """Read all of a node into memory."""
        return self.stored(host).whole()

    def nodes(self) -> Iterator[Node]:
        return (node.whole() for node in self.stored_nodes())

    def part(self, hosts: list[str]) -> Self:
        """Return a small copy with only some hosts and regions of its own, for another process to read."""
        part = copy.copy(self)
        part.hosts, part.regions = hosts, RegionTree()
        return part


class InMemory(Recording):
    """Nodes that were made in this process, as by an import. ``path`` is where they are to go."""

    def __init__(
        self, path: str, metadata: JobMetadata, regions: RegionTree, nodes: Iterable[Node | StoredNode]
    ) -> None:
        self.path, self.metadata, self.regions = path, metadata, regions
        self._nodes = {one.node.host: one for one in map(StoredNode.of, nodes)}
        self.hosts = list(self._nodes)

    def node_bytes(self, host: str) -> int:
        return sum(len(column) * column.dtype.itemsize for column in self._nodes[host].columns())

    def part(self, hosts: list[str]) -> InMemory:
        part = super().part(hosts)
        part.regions = self.regions
        return part

    def stored(self, host: str) -> StoredNode:
        return self._nodes[host]


class Combined(Recording):
    def __init__(self, inputs: Sequence[Recording]) -> None:
        self._inputs, self.path, self.metadata = inputs, inputs[0].path, inputs[0].metadata
        self._holders: dict[str, list[int]] = {}
        for number, recording in enumerate(inputs):
            for host in recording.hosts:
                self._holders.setdefault(host, []).append(number)
        self.hosts, self.regions = sorted(self._holders, key=host_order), RegionTree()

    def node_bytes(self, host: str) -> int:
        return sum(self._inputs[number].node_bytes(host) for number in self._holders[host])

    def source_lines(self, frames: Sequence[StackFrame]) -> SourceLines:
        found: SourceLines = {}
        for binary, lines in (item for one in self._inputs for item in one.source_lines(frames).items()):
            found[binary] = found.get(binary, {}) | lines
        return found

    def part(self, hosts: list[str]) -> Combined:
        def its_own(number: int) -> list[str]:
            return [host for host in hosts if number in self._holders[host]]

        return Combined([one.part(its_own(number)) for number, one in enumerate(self._inputs)])

    def stored(self, host: str) -> StoredNode:
        """Read a host from every recording that has it."""
        nodes = []
        for number in self._holders[host]:
            nodes.append(node := self._inputs[number].stored(host))
            renumber(node, self.regions.adopt(self._inputs[number].regions))
            for one in node.ranks:
                one.rank.input_index = number
            for sensor in node.sensors:
                sensor.record.inputs = frozenset({number})
        return join(host, nodes)


def _renumbered(numbers: Ints, columns: Sequence[str], rows: Rows) -> Rows:
    rows = rows.copy()
    for column in columns:
        rows[column] = numbers[rows[column]]
    return rows


def restacked(numbers: Ints, samples: Rows) -> Rows:
    """Move samples to another call tree. A stack past the ``numbers`` gets the last of them."""
    samples = samples.copy()
    samples["stack"] = numbers.take(samples["stack"], mode="clip")
    return samples


def renumber(node: StoredNode, numbers: Ints) -> None:
    """Move a node to another tree, in which its regions have these numbers."""
    if numbers.tolist() != list(range(len(numbers))):
        for one in node.ranks:
            one.rank.declared = _renumbered(numbers, ["region"], one.rank.declared)
            for track in TRACKS:
                change = partial(_renumbered, numbers, track.region_columns)
                one.columns[track.name] = one.columns[track.name].mapped(change)


def join(host: str, nodes: list[StoredNode], restarted: bool = False) -> StoredNode:
    """Join the ranks and the sensors of several records of one host. Those are used up."""
    whole, facts = StoredNode(Node(host)), [one.node for one in nodes]
    for node in nodes:
        for record in (one.record for one in node.sensors):
            record.users = [user if user < 0 else user + len(whole.ranks) for user in record.users]
        if tree := node.node.call_tree:
            whole.node.call_tree = whole.node.call_tree or CallTree()
            change = partial(restacked, whole.node.call_tree.adopt(*tree.lists()))
            for one in node.ranks:
                one.columns[STACK_SAMPLES.name] = one.columns[STACK_SAMPLES.name].mapped(change)
        whole.ranks += node.ranks
        whole.sensors += node.sensors
    whole.sensors = splice_sensors(whole.sensors, restarted)
    whole.node.problems = list(dict.fromkeys(problem for one in facts for problem in one.problems))
    whole.node.complete = all(one.complete for one in facts)
    if known := [one for one in facts if one.machine]:
        whole.node.machine = max((one.machine for one in known), key=lambda one: one.get("others_cpus", 0))
        whole.node.clock_offset_ns = known[0].clock_offset_ns
    return whole
