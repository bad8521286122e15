"""What every export takes from a job."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.api.open import StoredJob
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


def export_data(job: StoredJob, progress: Callable[[list[str]], Iterable[str]] = iter) -> ExportData:
    """Summarize a job, and prepare to go through its nodes. ``progress`` passes their hosts on."""
    summary = job.summary()
    nodes = (node for _, node in zip(progress(job.recording.hosts), job.measured_nodes(), strict=True))
    return ExportData(job.metadata[0], summary, job.recording.regions, nodes)
