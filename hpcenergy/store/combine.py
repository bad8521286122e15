"""Several recordings as one, so that what they share is counted once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from hpcenergy.model.hostlist import host_order
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, RegionTree
from hpcenergy.store.splice import splice_sensors


class Recording(Protocol):
    """A job file or a spool."""

    @property
    def path(self) -> str: ...
    @property
    def metadata(self) -> JobMetadata: ...
    @property
    def regions(self) -> RegionTree: ...
    @property
    def hosts(self) -> list[str]: ...
    def size_bytes(self) -> int: ...
    def node(self, host: str) -> Node: ...
    def nodes(self) -> Iterator[Node]: ...


class Combined:
    """Several recordings as one, whose ``regions`` may grow as the nodes are read."""

    def __init__(self, inputs: Sequence[Recording]) -> None:
        self._inputs = inputs
        self._holders: dict[str, list[int]] = {}
        for number, recording in enumerate(inputs):
            for host in recording.hosts:
                self._holders.setdefault(host, []).append(number)
        self.hosts = inputs[0].hosts if len(inputs) == 1 else sorted(self._holders, key=host_order)
        self.regions = inputs[0].regions if len(inputs) == 1 else RegionTree()

    def nodes(self) -> Iterator[Node]:
        return self._inputs[0].nodes() if len(self._inputs) == 1 else map(self.node, self.hosts)

    def node(self, host: str) -> Node:
        """Read a host from every recording that has it, and join its ranks and its sensors."""
        if len(self._inputs) == 1:
            return self._inputs[0].node(host)
        whole = Node(host)
        for number in self._holders[host]:
            node = self._inputs[number].node(host)
            numbers = self.regions.adopt(self._inputs[number].regions)
            for rank in node.ranks:
                rank.input_index = number
                for rows in (rank.events, rank.totals, rank.declared, rank.gpu_calls):
                    rows["region"] = numbers[rows["region"]]
                rank.gpu_calls["name"] = numbers[rank.gpu_calls["name"]]
            for record in node.sensors:
                record.inputs = frozenset({number})
                record.users = [user if user < 0 else user + len(whole.ranks) for user in record.users]
            whole.ranks += node.ranks
            whole.sensors += node.sensors
            whole.problems = list(dict.fromkeys(whole.problems + node.problems))
            whole.machine = max(
                whole.machine or node.machine, node.machine, key=lambda one: one.get("others_cpus", 0)
            )
            whole.complete &= node.complete
        whole.sensors = splice_sensors(whole.sensors)
        return whole
