"""Sharing a job's nodes among a pool of processes, which read, analyse and compress them.

Member 0 is this process. The others are ranks of an MPI launch, or children of this process.

Each member runs one task at a time. A task is a function of the member's ``state``, which it keeps from one
task to the next. Member 0 runs its task only when the result is asked for.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from hpcenergy.analysis.intervals import NEVER, merge_into
from hpcenergy.analysis.node.analyse import analyse_node
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.errors import Error
from hpcenergy.model.recording import Ints, RegionTree
from hpcenergy.model.sensor import SensorKey, job_key
from hpcenergy.store.combine import Recording, renumber
from hpcenergy.store.job_file.writer import JobWriter, Packer, Parcel, sizes
from hpcenergy.store.scratch import Scratch

Task = Callable[[SimpleNamespace], Any]

#: Beyond this, writing the one file takes most of the time.
_MOST_LOCAL_MEMBERS = 8


class _Link(Protocol):
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...


class Pool:
    def __init__(self, links: Sequence[_Link] = ()) -> None:
        self.size = len(links) + 1
        self._links, self._state = dict(enumerate(links, 1)), SimpleNamespace()
        self._tasks: dict[int, Task] = {}

    def submit(self, member: int, task: Task) -> None:
        self._tasks[member] = task
        # If it has died, the result says so.
        with contextlib.suppress(ConnectionError):
            if member:
                self._links[member].send(task)

    def result(self, member: int) -> Any:
        """Return what a member's task returned, or raise what it raised."""
        task = self._tasks.pop(member)
        if not member:
            return task(self._state)
        try:
            result = self._links[member].recv()
        except (EOFError, OSError):
            raise Error("a process of the analysis died", "try again, where there is more memory") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """Let the other members finish what they are doing, and end."""
        for member, link in self._links.items():
            if member in self._tasks:
                link.recv()
            link.send(None)


def _serve(link: _Link) -> None:
    state = SimpleNamespace()
    while task := link.recv():
        try:
            result = task(state)
        except Exception as error:
            result = error
        link.send(result)
        del result


@contextlib.contextmanager
def of_children(most: int) -> Iterator[Pool]:
    """Make a pool of at most so many members, and no more than there are CPUs for.

    The children are plain forks, since they must also end when this process is killed.
    """
    wanted = min(most, len(os.sched_getaffinity(0)), _MOST_LOCAL_MEMBERS) - 1
    if wanted < 1:
        yield Pool()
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
        yield Pool(list(links.values()))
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
def of_ranks(world: Any) -> Iterator[Pool]:
    """Give rank 0 a pool. The other ranks work for it, and then end with status 0."""
    if world.rank:
        _serve(_MpiLink(world, 0))
        sys.exit(0)
    pool = Pool([_MpiLink(world, rank) for rank in range(1, world.size)])
    try:
        yield pool
    finally:
        pool.close()


BATCH_BYTES = 48 << 20
Progress = Callable[[list[str]], Iterable[str]]


def batches_of(recording: Recording) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0
    for host in recording.hosts:
        if (size := recording.node_bytes(host)) > room or not batches:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(host)
        room -= size
    return batches


class _BatchContents(NamedTuple):
    """What a member has found in its batch."""

    regions: RegionTree
    sizes: Counter[str]
    gpus: set[SensorKey]
    damaged_files: Sequence[str]


def _read(part: Recording, state: SimpleNamespace) -> _BatchContents:
    state.nodes, state.folder = list(part.stored_nodes()), os.path.dirname(os.path.abspath(part.path))
    sensors = ((node.node.host, one.record.sensor) for node in state.nodes for one in node.sensors)
    gpus = {job_key(host, sensor.id) for host, sensor in sensors if sensor.gpus}
    return _BatchContents(part.regions, sizes(state.nodes), gpus, part.damaged_files)


def _analyse(
    numbers: Ints, firsts: Counter[str] | None, settings: AnalysisSettings, state: SimpleNamespace
) -> list[NodeResult]:
    """Analyse a batch, and pack it if it has a place in a file."""
    nodes, results = deque(state.nodes), []
    counted, state.nodes = dict(settings.counted_elsewhere), None
    if firsts is not None:
        state.packer = Packer(firsts, Scratch(state.folder if nodes[0].is_long else None))
    while nodes:
        renumber(node := nodes.popleft(), numbers)
        if firsts is not None:
            state.packer.add(node)
        results.append(analyse_node(node, replace(settings, counted_elsewhere=counted)))
        merge_into(counted, results[-1].gpu_spans)
    if firsts is not None:
        state.packer.finish()
    return results


def _take(state: SimpleNamespace) -> Parcel | None:
    parcel: Parcel | None = state.packer.take()
    state.packer = parcel and state.packer
    return parcel


def analyse_nodes(
    recording: Recording,
    summarizer: Summarizer,
    pool: Pool,
    writer: JobWriter | None = None,
    progress: Progress = iter,
) -> list[str]:
    """Add all nodes to a summarizer of the recording's regions, and to a file. Return the damaged files.

    The pool reads, analyses and compresses a batch at a time. This process only numbers the regions, says
    where each batch's rows go, writes the finished chunks and adds up the results. It does so in the nodes'
    order, so nothing depends on the size of the pool.
    """
    waiting, ticks = deque(batches_of(recording)), iter(progress(recording.hosts))
    seen_gpus: set[SensorKey] = set()
    damaged: list[str] = []

    def start(member: int) -> bool:
        if has_more := bool(waiting):
            pool.submit(member, partial(_read, recording.part(waiting.popleft())))
        return has_more

    members = [member for member in range(pool.size) if start(member)]
    next(ticks, None)
    while members:
        held_back = {}
        for member in members:
            contents: _BatchContents = pool.result(member)
            damaged += contents.damaged_files
            numbers = recording.regions.adopt(contents.regions)
            work = partial(_analyse, numbers, writer.reserve(contents.sizes) if writer else None)
            # A GPU that several hosts report counts once, so its batch needs the earlier ones' results.
            if shared := contents.gpus & seen_gpus:
                held_back[member] = work, summarizer.settings(), shared
            else:
                pool.submit(member, partial(work, summarizer.settings()))
            seen_gpus |= contents.gpus
        busy, members = members, []
        for member in busy:
            if member in held_back:
                work, settings, shared = held_back[member]
                counted = {gpu: summarizer.totals.gpu_spans.get(gpu, NEVER) for gpu in shared}
                pool.submit(member, partial(work, replace(settings, counted_elsewhere=counted)))
            for result in pool.result(member):
                summarizer.totals.merge(result)
                next(ticks, None)
            while writer and (parcel := _next_parcel(pool, member)):
                writer.put(parcel)
            if start(member):
                members.append(member)
    return damaged


def _next_parcel(pool: Pool, member: int) -> Parcel | None:
    pool.submit(member, _take)
    parcel: Parcel | None = pool.result(member)
    return parcel
