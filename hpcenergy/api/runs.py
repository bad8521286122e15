"""Many jobs side by side, each a run of its own."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from hpcenergy.analysis.comparison import repeats
from hpcenergy.analysis.comparison.compare import compare
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.comparison.scaling import scaling
from hpcenergy.api import columns
from hpcenergy.api.open import (
    NAME,
    AnyPath,
    EmptyWindowError,
    ReadOptions,
    StoredJob,
    checked_options,
    log_of,
)
from hpcenergy.errors import Error
from hpcenergy.model.results.comparison import Comparison, Scaling
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import Summary
from hpcenergy.store.spool.folder import SpoolFolder

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result")

#: Where a study and the templates keep runs that do not count.
_NOT_RESULTS = {"failed", "running", "warm-up", "uncounted"}


def plain(result: _Result) -> _Result:
    """Copy a result, with Python's own numbers in it. This is several times as fast as deepcopy."""
    copied: _Result = json.loads(json.dumps(result))
    return copied


def is_folder_of_runs(path: str) -> bool:
    return os.path.isdir(path) and not SpoolFolder(path).exists()


def _files(path: str) -> list[str]:
    """List a folder's job files or, if it has none, those of its folders."""
    if not is_folder_of_runs(path):
        return [path]
    files = sorted(glob.glob(os.path.join(glob.escape(path), "*.h5")))
    inner = sorted(glob.glob(os.path.join(glob.escape(path), "*", "*.h5"))) if not files else []
    files += [file for file in inner if os.path.basename(os.path.dirname(file)) not in _NOT_RESULTS]
    if not files:
        raise Error(f"{path} holds no job file (*.h5)", "give a job file, or a folder of them")
    return files


def read_runs(
    paths: Iterable[AnyPath],
    options: ReadOptions,
    kernel_power: AnyPath | None = None,
    logs: dict[str, str] | None = None,
) -> list[RunSummary]:
    """Summarize each file. One that is named twice is one run, or it would pass for a repeat.

    ``logs`` has the run that each log has given its work to so far.
    """
    files: dict[str, str] = {}
    checked_options(options)
    for file in (file for path in paths for file in _files(os.fspath(path))):
        files.setdefault(os.path.realpath(file), file)
    runs, logs = [], {} if logs is None else logs
    for real, file in files.items():
        stored, own = StoredJob([file]), options.copy()
        if own.get("work_pattern") is not None:
            given = None if (named := own.get("work_from")) is None else os.fspath(named)
            beside = os.path.join(os.path.dirname(file), given or "")
            log = beside if given and os.path.isfile(beside) else log_of(file, stored.metadata[0], given)
            if logs.setdefault(os.path.realpath(log), real) != real:
                raise Error(
                    f"several runs would take their work from {log}",
                    f"name each run's own, as in --work-from '{NAME}.log'",
                )
            own["work_from"] = log
        work, remarks = stored.work_of(own)
        own |= {"work": work or None, "work_from": None, "work_pattern": None, "region": None}
        try:
            summary = stored.summary(kernel_power, **own)
        except EmptyWindowError as error:
            raise Error(f"{file}: {error.cause}", error.advice) from None
        job = summary["job"].copy()
        job["work_unit"] = own.get("work_unit") or job["work_unit"]
        if work is not None:
            job["work"], job["work_is_added"] = work or None, False
        summary = {**summary, "job": job, "warnings": remarks + summary["warnings"]}
        runs.append(RunSummary(file, summary, tuple(stored.metadata[0].get("swept", []))))
    if not runs:
        raise Error("there are no runs", "give job files, or a folder of them")
    return runs


def _variants(paths: Sequence[AnyPath]) -> list[str]:
    """Return a study's variants in the order in which they were given."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(os.path.join(paths[0], "study.json")) as file:
            study = json.load(file)
        return [" ".join(filter(None, [study["label"], name])) for name in study["variants"]]
    return []


def scaling_of(
    paths: Sequence[AnyPath], by: Sequence[str] = (), weak: bool | None = None, **options: Unpack[ReadOptions]
) -> Scaling:
    """Tabulate the runs in these files and folders by label, tags and size. ``work`` is that of each run."""
    runs = repeats.in_order(read_runs(paths, options), _variants(paths))
    return scaling(runs, region=options.get("region"), weak=weak, by=repeats.tags_to_use(runs, by))


def comparison_of(
    paths: Sequence[AnyPath],
    by: Sequence[str] = (),
    fail_above: float | None = None,
    kernel_power: Sequence[AnyPath] = (),
    most_regions: int | None = None,
    **options: Unpack[ReadOptions],
) -> tuple[Comparison, list[list[RunSummary]]]:
    """Compare groups of repeats with the first. Also return each one's runs, for a plot.

    Each path is a group. One folder is grouped by label, and any paths by the tags in ``by``.
    ``kernel_power`` has one --replay run for all groups, or one for each path.
    """
    if fail_above is not None and not 0 <= fail_above < float("inf"):
        raise Error(f"--fail-above {fail_above:g} is not a percentage of 0 or more", "write it like 5")
    if len(kernel_power) not in (0, 1, len(paths)):
        raise Error(
            f"--kernel-power is given {len(kernel_power)} times for {len(paths)} groups",
            "give it once, or once for each",
        )
    replays: Iterable[AnyPath | None] = itertools.cycle(kernel_power or [None])
    logs: dict[str, str] = {}
    groups = [
        (os.path.normpath(path), read_runs([path], options, replay, logs))
        for path, replay in zip(paths, replays, strict=False)
    ]
    remarks: list[Message] = []
    if by or (len(paths) == 1 and is_folder_of_runs(os.fspath(paths[0]))):
        runs = repeats.in_order([run for _, own in groups for run in own], _variants(paths))
        groups, remarks = repeats.groups_of(runs, repeats.tags_to_use(runs, by))
    result = compare(groups, region=options.get("region"), fail_above=fail_above, most_regions=most_regions)
    return {**result, "warnings": remarks + result["warnings"]}, [runs for _, runs in groups]


class Runs:
    """Several jobs, each a run of its own. Every table has the file, label, Slurm id and tags to join on."""

    def __init__(
        self, paths: Sequence[AnyPath], options: ReadOptions, kernel_power: AnyPath | None = None
    ) -> None:
        self._runs = [
            repeats.with_region(run, options.get("region")) for run in read_runs(paths, options, kernel_power)
        ]

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[tuple[str, Summary]]:
        """Give each run's file and its summary."""
        return ((run.name, run.summary) for run in self._runs)

    def __repr__(self) -> str:
        return f"<{len(self)} hpcenergy run(s)>"

    def runs(self) -> columns.Columns:
        """Return a row for each run, with its time, energy, footprint and efficiency."""
        return columns.table(self._runs, "runs")

    def regions(self) -> columns.Columns:
        """Return a row for each region or phase of each run."""
        return columns.table(self._runs, "regions")

    def kernels(self) -> columns.Columns:
        """Return the rows of each run's table of kernels."""
        return columns.table(self._runs, "kernels")

    def functions(self) -> columns.Columns:
        """Return the rows of each run's functions."""
        return columns.table(self._runs, "functions")

    def lines(self) -> columns.Columns:
        """Return the rows of each run's source lines."""
        return columns.table(self._runs, "lines")

    def libraries(self) -> columns.Columns:
        """Return the rows of each run's libraries."""
        return columns.table(self._runs, "libraries")
