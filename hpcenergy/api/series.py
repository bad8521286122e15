"""What the exports and the plots against time take from a job."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hpcenergy.analysis.bars import CallBars, call_bars
from hpcenergy.analysis.downsample import Power, PowerSeries
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.api.open import StoredJob
from hpcenergy.api.pool import Progress
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import RegionTree
from hpcenergy.model.results.summary import Summary


class ExportData(NamedTuple):
    metadata: JobMetadata
    summary: Summary
    regions: RegionTree
    #: They can be gone through once.
    nodes: Iterable[MeasuredNode]

    @property
    def origin_ns(self) -> int:
        """The job's start, to the microsecond, which is all that the summary's float holds."""
        return int((self.summary["job"]["begin_epoch_seconds"] or 0) * 1e6 - 1) * 1000


def export_data(job: StoredJob, progress: Progress = iter) -> ExportData:
    """Summarize a job, and prepare to go through its nodes. ``progress`` passes their hosts on."""
    summary = job.summary()
    nodes = (node for _, node in zip(progress(job.recording.hosts), job.measured_nodes(), strict=True))
    return ExportData(job.metadata[0], summary, job.recording.regions, nodes)


class JobTimeline(NamedTuple):
    power: Power
    #: The calls of the lowest rank that has any.
    bars: CallBars | None
    regions: RegionTree
    #: The moment from which the power's times count.
    origin_ns: int


def job_timeline(job: StoredJob, summary: Summary) -> JobTimeline:
    """Gather the counted power and one rank's calls, in the scope of this summary of the job."""
    begin_ns = round((summary["job"]["begin_epoch_seconds"] or 0) * 1e9)
    power, bars, regions = PowerSeries(begin_ns, summary["job"]["seconds"]), None, job.recording.regions
    window = None
    if summary["window"]:
        window = (
            begin_ns,
            begin_ns + round((summary["window"]["end_seconds"] - summary["window"]["begin_seconds"]) * 1e9),
        )
    for node in job.measured_nodes(summary["scope"], window=window):
        power.add(node.stretches())
        ranks = node.stored.ranks
        numbers = [one.rank.number for one in ranks if len(one.events) or one.rank.gpu_traces]
        numbers += [bars.rank] if bars else []
        lowest = min(numbers, key=lambda number: (number < 0, number), default=None)
        if lowest is not None and (bars is None or lowest != bars.rank):
            bars = call_bars([one.whole() for one in ranks if one.rank.number == lowest], regions, window)
        del node, ranks  # before the next is read
    return JobTimeline(power.result(), bars, regions, begin_ns)
