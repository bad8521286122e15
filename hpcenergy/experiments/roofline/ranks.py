"""The ranks of a run: keeping them in step, and sharing out each node's CPUs and GPUs."""

from __future__ import annotations

import importlib
import os
import socket
import time
from typing import Any, TypeVar

from hpcenergy.wrapper.rank_identity import place

_Value = TypeVar("_Value")


def share_cpus(allowed: list[list[int]]) -> list[list[int]]:
    """Give each CPU to one of the ranks that may use it, keeping neighbours together."""
    wanted: dict[tuple[int, ...], list[int]] = {}
    sets = [set(cpus) for cpus in allowed]
    for cpu in sorted(set().union(*sets)):
        wanted.setdefault(tuple(rank for rank, cpus in enumerate(sets) if cpu in cpus), []).append(cpu)
    shares: list[list[int]] = [[] for _ in allowed]
    for ranks, cpus in wanted.items():
        for number, cpu in enumerate(cpus):
            shares[ranks[number * len(ranks) // len(cpus)]].append(cpu)
    return shares


def share_gpus(visible: list[list[str]]) -> list[str | None]:
    """Give each rank a GPU of its own, or None. The ranks with the least choice choose first."""
    shares: list[str | None] = [None] * len(visible)
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):
        shares[rank] = next((gpu for gpu in visible[rank] if gpu not in shares), None)
    return shares


class RankGroup:
    """All the ranks of a run, kept in step through mpi4py.

    Every rank must make the same calls in the same order, from its main thread.
    """

    def __init__(self) -> None:
        self.rank, self.size, _ = place()
        #: Why the ranks cannot reach each other, if so.
        self.problem: str | None = None
        self._world: Any = None
        # Cray's launchers may give a rank its number alone. Then only MPI knows of the others.
        is_untold = self.size == 1 and ("PALS_RANKID" in os.environ or "ALPS_APP_PE" in os.environ)
        if self.size == 1 and not is_untold:
            return
        way_out = "build it for this MPI: pip install --no-binary mpi4py mpi4py"
        try:
            world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        except (ImportError, RuntimeError):  # The second is for want of an MPI library.
            self.problem = f"several ranks need mpi4py, which is missing or does not load; {way_out}"
            return
        if is_untold and world.Get_rank() != self.rank:
            self.problem = f"mpi4py does not see the other ranks; {way_out}"
        elif is_untold or world.Get_size() == self.size:
            self._world, self.rank, self.size = world, world.Get_rank(), world.Get_size()
        else:
            self.problem = f"mpi4py sees {world.Get_size()} of {self.size} ranks; {way_out}"

    def wait(self) -> None:
        """Wait until every rank has come this far."""
        if self._world is not None:
            request = self._world.Ibarrier()
            # MPI's own wait spins, on a CPU that another rank may be measuring.
            while not request.Test():
                time.sleep(0.002)

    def gather(self, value: _Value) -> list[_Value]:
        """Collect a value from every rank, in the ranks' order."""
        self.wait()
        return [value] if self._world is None else list(self._world.allgather(value))

    def gather_on_node(self, value: _Value) -> tuple[list[_Value], int]:
        """Collect a value from every rank on this node. Also return this rank's position among them."""
        here = socket.gethostname()
        near = [entry for entry in self.gather((here, self.rank, value)) if entry[0] == here]
        return [entry[2] for entry in near], [entry[1] for entry in near].index(self.rank)

    def abort(self) -> None:
        """End all the ranks, which would otherwise wait for this one for ever."""
        if self._world is not None:
            self._world.Abort(1)
