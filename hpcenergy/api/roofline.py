"""The rooflines in a job file that ``hpcenergy roofline`` wrote."""

from __future__ import annotations

import os

from hpcenergy.analysis.roofline.build import rooflines
from hpcenergy.analysis.roofline.place import with_job
from hpcenergy.analysis.roofline.points import key_of, units_of
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.api.open import StoredJob
from hpcenergy.api.options import AnyPath
from hpcenergy.errors import Error
from hpcenergy.model.results.roofline import Rooflines
from hpcenergy.model.results.summary import Summary


def is_roofline(summary: Summary) -> bool:
    return any(key_of(region["path"]) for region in summary["regions"])


def roofline(path: AnyPath, place: AnyPath | None = None) -> Rooflines:
    """Build a sweep's rooflines, and set on them the regions of the job ``place``, if one is given."""
    job = StoredJob([path])
    summary = job.summary()
    if not is_roofline(summary):
        raise Error(f"{os.fspath(path)} holds no roofline; hpcenergy roofline records one")
    units, skipped, warnings = [], [], Warnings()
    for node in job.measured_nodes():
        if node.counts:
            energy = node.whole(with_rows=True)
            units += units_of(energy, job.recording.regions)
            warnings.merge(energy.warnings)
        skipped += [text for rank in node.outline.ranks for text in rank.notes.get("roofline_skipped", [])]
    result = rooflines(units, summary["job"], skipped, job.remarks + warnings.as_json())
    return result if place is None else with_job(result, StoredJob([place]).summary())
