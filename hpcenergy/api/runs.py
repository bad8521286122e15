"""Many jobs, each a run of its own, from files and folders."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.api.job import Job
from hpcenergy.api.work import parse_work
from hpcenergy.errors import Error
from hpcenergy.spool.folder import SpoolFolder

Paths = Iterable[str | os.PathLike[str]]


def _files(path: str) -> list[str]:
    if not os.path.isdir(path) or SpoolFolder(path).exists():
        return [path]
    files = sorted(glob.glob(os.path.join(glob.escape(path), "*.h5")))
    if not files:
        raise Error(f"{path} holds no job file (*.h5); give a job file, or a folder of them")
    return files


def _load(path: str, scope: str, work: float | None, work_unit: str | None) -> RunSummary:
    summary = Job([path]).summary(scope=scope, work=work, work_unit=work_unit)
    job = summary["job"]
    job.update(work=work or job["work"], work_unit=work_unit or job["work_unit"])
    return RunSummary(path, summary)


def load_runs(
    paths: Paths, *, scope: str = "job", work: float | str | None = None, work_unit: str | None = None
) -> list[RunSummary]:
    """``work`` is that of each run. A file named twice is one run, or it would pass for a repeat."""
    amount = None if work is None else parse_work(work)
    files: dict[str, str] = {}
    for path in paths:
        for file in _files(os.fspath(path)):
            files.setdefault(os.path.realpath(file), file)
    return [_load(file, scope, amount, work_unit) for file in files.values()]


def load_groups(
    paths: Paths, *, scope: str = "job", work: float | str | None = None, work_unit: str | None = None
) -> list[tuple[str, list[RunSummary]]]:
    """One group a path, named by it."""
    return [
        (os.path.normpath(path), load_runs([path], scope=scope, work=work, work_unit=work_unit))
        for path in paths
    ]
