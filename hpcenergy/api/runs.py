"""Many jobs side by side, each a run of its own."""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Iterable, Sequence

from hpcenergy.analysis.comparison.compare import compare
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.comparison.scaling import scaling
from hpcenergy.api.open import AnyPath, StoredJob
from hpcenergy.api.work import parse_work
from hpcenergy.errors import Error
from hpcenergy.model.results.comparison import Comparison
from hpcenergy.model.results.scaling import Scaling
from hpcenergy.spool.folder import SpoolFolder


def is_folder_of_runs(path: str) -> bool:
    return os.path.isdir(path) and not SpoolFolder(path).exists()


def _files(path: str) -> list[str]:
    if not is_folder_of_runs(path):
        return [path]
    files = sorted(glob.glob(os.path.join(glob.escape(path), "*.h5")))
    if not files:
        raise Error(f"{path} holds no job file (*.h5); give a job file, or a folder of them")
    return files


def _load_runs(
    paths: Iterable[AnyPath],
    scope: str,
    work: float | str | None,
    work_unit: str | None = None,
    kernel_power: AnyPath | None = None,
) -> list[RunSummary]:
    """Summarize each file. One that is named twice is one run, or it would pass for a repeat."""
    amount = None if work is None else parse_work(work)
    files: dict[str, str] = {}
    for path in paths:
        for file in _files(os.fspath(path)):
            files.setdefault(os.path.realpath(file), file)
    runs = []
    for file in files.values():
        summary = StoredJob([file]).summary(
            scope=scope, work=amount, work_unit=work_unit, kernel_power=kernel_power
        )
        job = summary["job"]
        job["work"], job["work_unit"] = amount or job["work"], work_unit or job["work_unit"]
        runs.append(RunSummary(file, summary))
    return runs


def scaling_of(
    paths: Iterable[AnyPath],
    *,
    scope: str = "job",
    region: str | None = None,
    work: float | str | None = None,
    work_unit: str | None = None,
    weak: bool | None = None,
) -> Scaling:
    """Tabulate the runs in these files and folders by label and size. ``work`` is that of each run."""
    return scaling(_load_runs(paths, scope, work, work_unit), region=region, weak=weak)


def comparison_of(
    paths: Sequence[AnyPath],
    *,
    scope: str = "job",
    region: str | None = None,
    work: float | str | None = None,
    fail_above: float | None = None,
    kernel_power: Sequence[AnyPath] = (),
    most_regions: int | None = None,
) -> tuple[Comparison, list[list[RunSummary]]]:
    """Compare files or folders of repeats with the first. Also return each one's runs, for a plot.

    ``kernel_power`` has one --replay run for all groups, or one for each.
    """
    if len(kernel_power) not in (0, 1, len(paths)):
        raise Error(
            f"--kernel-power is given {len(kernel_power)} times for {len(paths)} groups; "
            "give it once, or once for each"
        )
    replays: Iterable[AnyPath | None] = itertools.cycle(kernel_power or [None])
    groups = [
        (os.path.normpath(path), _load_runs([path], scope, work, kernel_power=replay))
        for path, replay in zip(paths, replays, strict=False)
    ]
    return compare(groups, region=region, fail_above=fail_above, most_regions=most_regions), [
        runs for _, runs in groups
    ]
