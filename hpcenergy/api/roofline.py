"""The rooflines in a job file that ``hpcenergy roofline`` wrote, gathered in one pass over its nodes."""

from __future__ import annotations

import os
from typing import Any

from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.roofline.build import rooflines
from hpcenergy.analysis.roofline.place import with_job
from hpcenergy.analysis.roofline.points import NodePoints, key_of
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.api.job import Job
from hpcenergy.errors import Error


def is_roofline(summary: Summary) -> bool:
    return any(key_of(region["path"]) for region in summary["regions"])


def roofline(path: str | os.PathLike[str], place: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """``place`` is another job, whose regions are placed on the rooflines."""
    job = Job([path])
    summary = job.summary()
    if not is_roofline(summary):
        raise Error(f"{os.fspath(path)} holds no roofline; hpcenergy roofline records one")
    ledger = Ledger.of(job._parts[0].job, "job")
    units, skipped = [], []
    for node in job._whole.nodes():
        if node.ranks:
            units += NodePoints(node, ledger).units(job._whole.regions)
        skipped += [text for rank in node.ranks for text in rank.notes.get("roofline_skipped", [])]
        del node  # before the next is read
    result = rooflines(units, summary["job"], skipped, job._remarks + ledger.warnings.as_json())
    return result if place is None else with_job(result, Job([place]).summary())
