"""Analysing nodes in other processes, while this one reads and writes the next."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import traceback
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.summary.build import Summarizer, Summary
from hpcenergy.errors import Error
from hpcenergy.model.recording import Node, RegionTree


def _serve(job: dict[str, Any], regions: RegionTree, nodes: IO[bytes], answers: IO[bytes]) -> None:
    summarizer = Summarizer([job], regions)
    while True:
        new_regions, node = pickle.load(nodes)
        for region in new_regions:
            regions.add(*region)
        pickle.dump(summarizer.ledger_of(node), answers)
        answers.flush()


class _Helper:
    """A plain fork, since the child must also end when this process is killed: its pipe tells it."""

    def __init__(self, job: dict[str, Any], regions: RegionTree) -> None:
        self._regions, self._sent = regions, len(regions)
        (nodes_in, nodes_out), (answers_in, answers_out) = os.pipe(), os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(nodes_out, fcntl.F_SETPIPE_SZ, 1 << 20)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(nodes_out)
                os.close(answers_in)
                _serve(job, regions, os.fdopen(nodes_in, "rb"), os.fdopen(answers_out, "wb"))
            except (EOFError, BrokenPipeError, pickle.UnpicklingError, KeyboardInterrupt):
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(nodes_in)
        os.close(answers_out)
        self._nodes, self._answers = os.fdopen(nodes_out, "wb"), os.fdopen(answers_in, "rb")

    def send(self, node: Node) -> None:
        tree = self._regions
        new = list(
            zip(*(column[self._sent :] for column in (tree.parents, tree.names, tree.kinds)), strict=True)
        )
        self._sent = len(tree)
        # If the child has died, receive() says so.
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((new, node), self._nodes, pickle.HIGHEST_PROTOCOL)
            self._nodes.flush()

    def receive(self) -> Ledger:
        try:
            ledger: Ledger = pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise Error("a process of the analysis died; merge again, where there is more memory") from None
        return ledger

    def close(self) -> None:
        self._answers.close()
        with contextlib.suppress(BrokenPipeError):
            self._nodes.close()


class _SideSummarizer(Summarizer):
    """The helpers take turns, so the nodes are entered in their order."""

    def __init__(self, job: dict[str, Any], regions: RegionTree, helpers: list[_Helper]) -> None:
        super().__init__([job], regions)
        self._idle, self._busy = deque(helpers), deque[_Helper]()
        self._gpus: set[str] = set()

    def _collect_oldest(self) -> None:
        helper = self._busy.popleft()
        self._ledger.absorb(helper.receive())
        self._idle.append(helper)

    def _collect(self) -> None:
        while self._busy:
            self._collect_oldest()

    def _enter(self, node: Node) -> None:
        gpus = {record.sensor.id for record in node.sensors if record.sensor.id.startswith("GPU-")}
        if gpus & self._gpus:
            # A GPU that several hosts report counts once, which only the job's own ledger can see to.
            self._collect()
            super()._enter(node)
        else:
            if not self._idle:
                self._collect_oldest()
            self._busy.append(self._idle.popleft())
            self._busy[-1].send(node)
        self._gpus |= gpus

    def result(self) -> Summary:
        self._collect()
        return super().result()


@contextlib.contextmanager
def summarizing(job: dict[str, Any], regions: RegionTree, helpers: int) -> Iterator[Summarizer]:
    started: list[_Helper] = []
    try:
        # Where no more processes are allowed, those that did start will do.
        with contextlib.suppress(OSError):
            while len(started) < helpers:
                started.append(_Helper(job, regions))
        yield _SideSummarizer(job, regions, started) if started else Summarizer([job], regions)
    finally:
        # All first, since each child holds the pipes of those before it.
        for helper in started:
            helper.close()
        for helper in started:
            os.waitpid(helper.pid, 0)
