"""Analysing nodes in other processes, while this one reads and writes the next."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import traceback
from collections import deque
from collections.abc import Iterator
from typing import IO

from hpcenergy.analysis.node.analyse import analyse_node
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.replay.powers import Replays
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import SensorKey, job_key


def _serve(tasks: IO[bytes], answers: IO[bytes]) -> None:
    while True:
        pickle.dump(analyse_node(*pickle.load(tasks)), answers)
        answers.flush()


class _Helper:
    """A process that analyses the nodes sent to it.

    It is a plain fork and no pool, since it must also end when this process is killed: its pipe tells it.
    """

    def __init__(self) -> None:
        (nodes_in, nodes_out), (answers_in, answers_out) = os.pipe(), os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(nodes_out, fcntl.F_SETPIPE_SZ, 1 << 20)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(nodes_out)
                os.close(answers_in)
                _serve(os.fdopen(nodes_in, "rb"), os.fdopen(answers_out, "wb"))
            except (EOFError, BrokenPipeError, pickle.UnpicklingError, KeyboardInterrupt):
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(nodes_in)
        os.close(answers_out)
        self._nodes, self._answers = os.fdopen(nodes_out, "wb"), os.fdopen(answers_in, "rb")

    def send(self, node: Node, settings: AnalysisSettings) -> None:
        # If the child has died, receive() says so.
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((node, settings), self._nodes, pickle.HIGHEST_PROTOCOL)
            self._nodes.flush()

    def receive(self) -> NodeResult:
        try:
            result: NodeResult = pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise Error("a process of the analysis died; merge again, where there is more memory") from None
        return result

    def close(self) -> None:
        self._answers.close()
        with contextlib.suppress(BrokenPipeError):
            self._nodes.close()


class _ParallelSummarizer(Summarizer):
    """A summarizer whose helpers take turns, so that results are merged in the nodes' order."""

    def __init__(
        self, metadata: JobMetadata, regions: RegionTree, replays: Replays, helpers: list[_Helper]
    ) -> None:
        super().__init__([metadata], regions, replays=replays)
        self._idle, self._busy = deque(helpers), deque[_Helper]()
        self._gpus: set[SensorKey] = set()

    def _collect_oldest(self) -> None:
        helper = self._busy.popleft()
        self.totals.merge(helper.receive())
        self._idle.append(helper)

    def _collect(self) -> None:
        while self._busy:
            self._collect_oldest()

    def add(self, node: Node) -> None:
        gpus = {job_key(node.host, record.sensor.id) for record in node.sensors if record.sensor.gpus}
        if gpus & self._gpus:
            # A GPU that several hosts report counts once, so this node needs the earlier ones' results.
            self._collect()
            super().add(node)
        else:
            if not self._idle:
                self._collect_oldest()
            self._busy.append(self._idle.popleft())
            self._busy[-1].send(node, self.settings())
        self._gpus |= gpus

    def result(self) -> Summary:
        self._collect()
        return super().result()


@contextlib.contextmanager
def summarizing(
    metadata: JobMetadata, regions: RegionTree, replays: Replays, helpers: int
) -> Iterator[Summarizer]:
    """Give a summarizer that has up to so many helpers, and end them afterwards."""
    started: list[_Helper] = []
    try:
        # Where no more processes are allowed, those that did start will do.
        with contextlib.suppress(OSError):
            while len(started) < helpers:
                started.append(_Helper())
        yield (
            _ParallelSummarizer(metadata, regions, replays, started)
            if started
            else Summarizer([metadata], regions, replays=replays)
        )
    finally:
        # All first, since each child holds the pipes of those before it.
        for helper in started:
            helper.close()
        for helper in started:
            os.waitpid(helper.pid, 0)
