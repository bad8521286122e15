"""Processes that work for this one: the other ranks of an MPI launch, or children of its own.

Each member does one task at a time. A task is a function of the member's desk, on which it may leave things
for the next. Member 0 is this process, which does its task when the answer is asked for.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

from hpcenergy.errors import Error

Task = Callable[[SimpleNamespace], Any]

#: Beyond this, writing the one file takes most of the time.
_MOST_LOCAL_MEMBERS = 8


class _Link(Protocol):
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...


class Crew:
    def __init__(self, links: Sequence[_Link] = ()) -> None:
        self.size = len(links) + 1
        self._links, self._desk = dict(enumerate(links, 1)), SimpleNamespace()
        self._tasks: dict[int, Task] = {}

    def ask(self, member: int, task: Task) -> None:
        self._tasks[member] = task
        # If it has died, the answer says so.
        with contextlib.suppress(ConnectionError):
            if member:
                self._links[member].send(task)

    def answer(self, member: int) -> Any:
        """Return what a member's task returned, or raise what it raised."""
        task = self._tasks.pop(member)
        if not member:
            return task(self._desk)
        try:
            answer = self._links[member].recv()
        except (EOFError, OSError):
            raise Error("a process of the analysis died; try again, where there is more memory") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def dismiss(self) -> None:
        """Let the other members finish what they are doing, and end."""
        for member, link in self._links.items():
            if member in self._tasks:
                link.recv()
            link.send(None)


def _serve(link: _Link) -> None:
    desk = SimpleNamespace()
    while task := link.recv():
        try:
            answer = task(desk)
        except Exception as error:
            answer = error
        link.send(answer)
        del answer


@contextlib.contextmanager
def of_children(most: int) -> Iterator[Crew]:
    """Make a crew of at most so many members, and no more than there are CPUs for.

    The children are plain forks and no pool, since they must also end when this process is killed.
    """
    wanted = min(most, len(os.sched_getaffinity(0)), _MOST_LOCAL_MEMBERS) - 1
    if wanted < 1:
        yield Crew()
        return
    from multiprocessing.connection import Connection, Pipe

    links: dict[int, Connection[Any, Any]] = {}
    try:
        # Where no more processes are allowed, those that did start will do.
        with contextlib.suppress(OSError):
            while len(links) < wanted:
                ours, theirs = Pipe()
                if (pid := os.fork()) == 0:
                    try:
                        for link in (ours, *links.values()):
                            link.close()
                        _serve(theirs)
                    finally:
                        os._exit(0)
                theirs.close()
                links[pid] = ours
        yield Crew(list(links.values()))
    finally:
        for pid, link in links.items():
            link.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class _MpiLink:
    def __init__(self, world: Any, peer: int) -> None:
        self._world, self._peer = world, peer

    def send(self, message: Any) -> None:
        self._world.send(message, self._peer)

    def recv(self) -> Any:
        return self._world.recv(source=self._peer)


def mpi_world() -> Any:
    """Start MPI, and return the world if mpi4py works and has joined several ranks."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    return MPI.COMM_WORLD if MPI.COMM_WORLD.size > 1 else None


@contextlib.contextmanager
def of_ranks(world: Any) -> Iterator[Crew]:
    """Give rank 0 a crew. The other ranks work for it, and then end with status 0."""
    if world.rank:
        _serve(_MpiLink(world, 0))
        sys.exit(0)
    crew = Crew([_MpiLink(world, rank) for rank in range(1, world.size)])
    try:
        yield crew
    finally:
        crew.dismiss()
