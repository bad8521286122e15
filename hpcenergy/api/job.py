"""The class that ``hpcenergy.load`` returns. Its methods are public, and must keep working as they are."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.regions.calls import calls
from hpcenergy.api import columns
from hpcenergy.api.open import AnyPath, ReadOptions, StoredJob, checked_options, parse_scope
from hpcenergy.api.runs import plain
from hpcenergy.errors import Error
from hpcenergy.model.recording import Node, SensorRecord, Trace
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import SensorKey, job_key
from hpcenergy.store.combine import splice_records

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Job:
    """A recorded job: its summary, its raw readings and its calls. No file stays open."""

    def __init__(self, paths: Sequence[AnyPath]) -> None:
        self._stored, self._name = StoredJob(paths), os.fspath(paths[0])

    def __repr__(self) -> str:
        return f"<hpcenergy job on {len(self.nodes)} node(s)>"

    @property
    def nodes(self) -> list[str]:
        """The host names."""
        return list(self._stored.recording.hosts)

    def summary(
        self,
        *,
        scope: str = "job",
        work: float | str | None = None,
        work_unit: str | None = None,
        region: str | None = None,
        gpus: str | None = None,
        kernel_power: AnyPath | None = None,
        begin: float | str | None = None,
        end: float | str | None = None,
        work_from: AnyPath | None = None,
        work_pattern: str | None = None,
        work_matches: str | None = None,
        pue: float | None = None,
        carbon: float | None = None,
        price: float | None = None,
    ) -> Summary:
        """Return what ``hpcenergy summarize --format json`` prints.

        ``begin`` and ``end`` are --from and --to.
        """
        options = {name: value for name, value in locals().items() if name in ReadOptions.__annotations__}
        summary = self._stored.summary(kernel_power, **options)
        return plain(summary)

    def regions(self, **options: Unpack[ReadOptions]) -> columns.Columns:
        """Return the summary's regions and phases as columns. The options are those of ``summary``."""
        return columns.table([self._run(None, options)], "regions")

    def kernels(self, kernel_power: AnyPath | None = None, **options: Unpack[ReadOptions]) -> columns.Columns:
        """Return the summary's table of kernels as columns."""
        return columns.table([self._run(kernel_power, options)], "kernels")

    def functions(self, **options: Unpack[ReadOptions]) -> columns.Columns:
        """Return the summary's functions as columns."""
        return columns.table([self._run(None, options)], "functions")

    def lines(self, **options: Unpack[ReadOptions]) -> columns.Columns:
        """Return the summary's source lines as columns."""
        return columns.table([self._run(None, options)], "lines")

    def libraries(self, **options: Unpack[ReadOptions]) -> columns.Columns:
        """Return the summary's libraries as columns."""
        return columns.table([self._run(None, options)], "libraries")

    def power(
        self, *, scope: str = "job", gpus: str | None = None, step: float | None = None
    ) -> columns.Columns:
        """Return the watts over time of every counted part, estimates included, as columns.

        Each row lasts from one reading to the next, or for ``step`` seconds.
        Watts times seconds sum to the total.
        """
        if step is not None and not step >= 0.001:
            raise Error(f"step {step} is too short", "give seconds, 0.001 or more")
        run = self._run(None, {"scope": scope, "gpus": gpus})
        return columns.power(self._stored.measured_nodes(parse_scope(scope), gpus), run, step)

    def _run(self, kernel_power: AnyPath | None, options: ReadOptions) -> RunSummary:
        return RunSummary(self._name, self._stored.summary(kernel_power, **checked_options(options)))

    def traces(self, node: str | None = None) -> dict[tuple[str, str, str], Trace]:
        """Return the raw readings by (sensor id, source, quantity), each with ``time_ns`` and ``values``.

        Each sensor is there once. An id that different sensors have on different nodes, such as a PCI
        address, gets its host in front, as in ``node2:0000:c1:00.0``.
        """
        found: dict[SensorKey, list[SensorRecord]] = {}
        for one in self._nodes(node):
            for record in one.sensors:
                found.setdefault(job_key(one.host, record.sensor.id), []).append(record)
        namesakes = Counter(records[0].sensor.id for records in found.values())
        return {
            (
                key if namesakes[record.sensor.id] > 1 else record.sensor.id,
                record.sensor.source,
                quantity,
            ): trace
            for key, records in found.items()
            for record in splice_records(records)
            for quantity, trace in record.traces.items()
        }

    def calls(self, node: str | None = None) -> dict[str, NDArray[Any]]:
        """Return each call on the timeline, as the columns rank, lane, path, begin_ns and end_ns."""
        found = [(rank.number, calls(rank)) for one in self._nodes(node) for rank in one.ranks]
        regions = self._stored.recording.regions
        paths = np.array(["/".join(regions.path(number)) for number in range(len(regions))], object)
        rows = np.concatenate([rows for _, rows in found] or [calls(None)])
        return {
            "rank": np.repeat([number for number, _ in found], [len(rows) for _, rows in found]).astype(int),
            "lane": rows["lane"],
            "path": paths[rows["region"]],
            "begin_ns": rows["begin_ns"],
            "end_ns": rows["end_ns"],
        }

    def _nodes(self, host: str | None) -> Iterator[Node]:
        recording = self._stored.recording
        if host is not None and host not in recording.hosts:
            raise Error(f"the job has no node {host!r}", "its nodes are in Job.nodes")
        return recording.nodes() if host is None else iter([recording.node(host)])
