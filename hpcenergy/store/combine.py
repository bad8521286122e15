"""Several recordings as one, so that what they share is counted once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from hpcenergy.model.recording import FOREIGN_PROCESS, Node, RegionTree
from hpcenergy.store.splice import splice_sensors


class Recording(Protocol):
    """A job file or a spool."""

    @property
    def job(self) -> dict[str, Any]: ...
    @property
    def regions(self) -> RegionTree: ...
    @property
    def hosts(self) -> list[str]: ...
    def node(self, host: str) -> Node: ...
    def nodes(self) -> Iterator[Node]: ...


class Combined:
    """``regions`` may grow as the nodes are read."""

    def __init__(self, parts: Sequence[Recording]) -> None:
        self._parts = parts
        self._holders: dict[str, list[int]] = {}
        for number, part in enumerate(parts):
            for host in part.hosts:
                self._holders.setdefault(host, []).append(number)
        self.hosts = list(self._holders)
        self.regions = parts[0].regions if len(parts) == 1 else RegionTree()

    def nodes(self) -> Iterator[Node]:
        return self._parts[0].nodes() if len(self._parts) == 1 else map(self.node, self.hosts)

    def node(self, host: str) -> Node:
        if len(self._parts) == 1:
            return self._parts[0].node(host)
        whole = Node(host)
        for number in self._holders[host]:
            node = self._parts[number].node(host)
            numbers = self.regions.adopt(self._parts[number].regions)
            for rank in node.ranks:
                rank.input_index = number
                for rows in (rank.events, rank.totals, rank.declared):
                    rows["region"] = numbers[rows["region"]]
            for record in node.sensors:
                record.users = [
                    user if user == FOREIGN_PROCESS else user + len(whole.ranks) for user in record.users
                ]
            whole.ranks += node.ranks
            whole.sensors += node.sensors
            whole.problems = list(dict.fromkeys(whole.problems + node.problems))
            whole.machine = whole.machine or node.machine
            whole.complete &= node.complete
        whole.sensors = splice_sensors(whole.sensors)
        return whole
