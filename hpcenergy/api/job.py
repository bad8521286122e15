"""Jobs from files and spools: loading them, and merging a spool into a file."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcenergy.analysis.regions.calls import calls
from hpcenergy.analysis.summary.build import SCOPES, Summarizer, Summary
from hpcenergy.analysis.summary.efficiency import with_efficiency
from hpcenergy.api.digest import analysis_digest
from hpcenergy.api.parallel_summary import summarizing
from hpcenergy.api.work import parse_work
from hpcenergy.errors import Error
from hpcenergy.model.recording import Node, RegionTree, Trace
from hpcenergy.spool import folder as spool_folder
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.store.combine import Combined, Recording
from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.store.job_file.writer import writing
from hpcenergy.store.spool_reader import SpoolReader
from hpcenergy.system import output_files

#: Compression is slow, and a wide job is holding its nodes while it merges.
_COMPRESS_BELOW_BYTES = 32 << 20
#: A node takes two or three times as long to analyse as to read and write.
_MOST_HELPERS = 3


def _open(path: str) -> tuple[Recording, str | None]:
    """A recording, and what the user should know of where it came from."""
    if os.path.isdir(path):
        if not SpoolFolder(path).exists():
            raise Error(f"{path} is a folder and not a spool; give the job files in it")
        return SpoolReader(SpoolFolder(path)), None
    waiting = spool_folder.waiting_for(path)
    if not waiting:
        return JobFile(path), None
    spool = waiting[-1].path
    if not os.path.exists(path):
        return SpoolReader(waiting[-1]), f"{path} is not written yet; this is from its spool, {spool}."
    file = JobFile(path)
    if waiting[-1].job().get("run") == file.job.get("run"):
        is_snapshot = any(os.path.getmtime(part) > os.path.getmtime(path) for part in waiting[-1].files())
        remark = f"{path} was merged while the job ran; this is from its spool, {spool}."
        return (SpoolReader(waiting[-1]), remark) if is_snapshot else (file, None)
    return file, f"Another run's spool is not merged, and is not part of this: {spool}."


class Job:
    """What ``hpcenergy.load`` returns. No file stays open."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        opened = [_open(os.fspath(path)) for path in paths]
        # The same run given twice is one part, or its calls and work would double.
        self._parts = list({part.job.get("run") or id(part): part for part, _ in opened}.values())
        self._remarks = [{"code": "unmerged_spool", "message": remark} for _, remark in opened if remark]
        self._whole = Combined(self._parts)
        self._summaries: dict[tuple[str, str | None], Summary] = {}

    def __repr__(self) -> str:
        return f"<hpcenergy job on {len(self.nodes)} node(s)>"

    @property
    def nodes(self) -> list[str]:
        """The host names."""
        return list(self._whole.hosts)

    def summary(
        self,
        *,
        scope: str = "job",
        work: float | str | None = None,
        work_unit: str | None = None,
        region: str | None = None,
        gpus: str | None = None,
    ) -> Summary:
        """What ``hpcenergy summarize --format json`` prints, with the same options."""
        if scope not in SCOPES:
            raise Error(f"scope {scope!r} is not known; give {' or '.join(SCOPES)}")
        amount = None if work is None else parse_work(work)
        if (scope, gpus) not in self._summaries:
            self._summaries[scope, gpus] = self._summarize(scope, gpus)
        summary = with_efficiency(self._summaries[scope, gpus], amount, work_unit, region)
        return copy.deepcopy(summary | {"warnings": self._remarks + summary["warnings"]})

    def _summarize(self, scope: str, gpus: str | None) -> Summary:
        first, *others = self._parts
        if isinstance(first, JobFile) and not others and scope == "job" and gpus is None:
            stored = first.stored_summary(analysis_digest())
            if stored:
                return stored
        summarizer = Summarizer([part.job for part in self._parts], self._whole.regions, scope, gpus)
        for node in self._whole.nodes():
            summarizer.add(node)
        return summarizer.result()

    def _nodes(self, host: str | None) -> Iterator[Node]:
        if host is not None and host not in self._whole.hosts:
            raise Error(f"the job has no node {host!r}; its nodes are in Job.nodes")
        return self._whole.nodes() if host is None else iter([self._whole.node(host)])

    def traces(self, node: str | None = None) -> dict[tuple[str, str, str], Trace]:
        """Raw readings by (sensor id, source, quantity), each with ``time_ns`` and ``values``."""
        return {
            (record.sensor.id, record.sensor.source, quantity): trace
            for one in self._nodes(node)
            for record in one.sensors
            for quantity, trace in record.traces.items()
        }

    def calls(self, node: str | None = None) -> dict[str, NDArray[Any]]:
        """Each call on the timeline, as columns: rank, lane, path, begin_ns and end_ns."""
        found = [(rank.number, calls(rank)) for one in self._nodes(node) for rank in one.ranks]
        regions = self._whole.regions
        paths = np.array(["/".join(regions.path(number)) for number in range(len(regions))], object)
        rows = np.concatenate([rows for _, rows in found] or [calls(None)])
        return {
            "rank": np.repeat([number for number, _ in found], [len(rows) for _, rows in found]).astype(int),
            "lane": rows["lane"],
            "path": paths[rows["region"]],
            "begin_ns": rows["begin_ns"],
            "end_ns": rows["end_ns"],
        }


class Written(NamedTuple):
    summary: Summary
    #: The new name of a file that was in the way.
    moved_aside: str | None


def write_job(
    path: str,
    job: dict[str, Any],
    regions: RegionTree,
    nodes: Iterable[Node],
    compress: bool = True,
    helpers: int = 0,
) -> Written:
    """The file appears whole or not at all. So many ``helpers`` do the analysis in other processes."""
    with output_files.draft_of(path) as draft, summarizing(job, regions, helpers) as summarizer:
        with writing(draft, compress) as writer:
            for node in nodes:
                writer.add(node)
                summarizer.add(node)
                del node  # before the next is read
            summary = summarizer.result()
            writer.finish(job, regions, summary, analysis_digest())
        moved = output_files.put_in_place(draft, path)
    return Written(with_efficiency(summary, None, None, None), moved)


def merge(spool: SpoolReader, path: str, progress: Callable[[list[str]], Iterable[str]] = iter) -> Written:
    if not spool.hosts:
        raise Error(
            f"the spool {spool.path} holds no recording; no rank started, or no node could write to it"
        )
    nodes = map(spool.node, progress(spool.hosts))
    is_small = spool.size_bytes() < _COMPRESS_BELOW_BYTES
    cpus = len(os.sched_getaffinity(0))
    helpers = 0 if is_small or len(spool.hosts) <= 2 or cpus == 1 else min(cpus, _MOST_HELPERS)
    return write_job(path, spool.job, spool.regions, nodes, is_small, helpers)
