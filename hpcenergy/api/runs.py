"""Many jobs side by side, each a run of its own."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from hpcenergy.analysis.comparison import repeats
from hpcenergy.analysis.comparison.compare import compare
from hpcenergy.analysis.comparison.grouping import grouped
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.comparison.scaling import scaling
from hpcenergy.analysis.warnings import Warnings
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
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.results.comparison import Comparison, Configuration, Scaling
from hpcenergy.model.results.summary import Summary
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import output_files

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result")

#: Where a study and the templates keep runs that do not count.
_NOT_RESULTS = re.compile(r"failed|running|warm-up|uncounted|earlier-\d+")


def plain(result: _Result) -> _Result:
    """Copy a result, with Python's own numbers in it. This is several times as fast as deepcopy."""
    copied: _Result = json.loads(json.dumps(result))
    return copied


def is_folder_of_runs(path: str) -> bool:
    return os.path.isdir(path) and not SpoolFolder(path).exists()


def _files(path: str) -> list[str]:
    """List a folder's job files or, if it has none, those of its folders."""
    files = sorted(glob.glob(os.path.join(glob.escape(path), "*.h5")))
    inner = sorted(glob.glob(os.path.join(glob.escape(path), "*", "*.h5"))) if not files else []
    files += [file for file in inner if not _NOT_RESULTS.fullmatch(os.path.basename(os.path.dirname(file)))]
    if not files:
        raise Error(f"{path} holds no job file (*.h5)", "give a job file, or a folder of them")
    return files


def _is_superseded(file: str, job: JobMetadata) -> bool:
    """Tell whether a later run has taken this file's name, so that job.h5 became job.1.h5."""
    numbered = re.fullmatch(r"(.*)\.\d+\.h5", file, re.DOTALL)
    is_renamed = os.path.basename(job.get("output", "")) != os.path.basename(file)
    return bool(numbered and is_renamed and output_files.job_file_header(f"{numbered[1]}.h5"))


def _variants(folder: str) -> list[str] | None:
    """Return the labels of a study's variants in their given order, or None if the folder is no study."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        with open(os.path.join(folder, "study.json")) as file:
            study = json.load(file)
        return [" ".join(filter(None, [study["label"], name])) for name in study["variants"]]
    return None


class _Reader:
    """Reads runs, each of which counts once under whatever names it is found."""

    def __init__(self, options: ReadOptions) -> None:
        self._options, self.warnings = checked_options(options), Warnings()
        self._seen: set[str] = set()
        #: The run that each log has given its work to.
        self._logs: dict[str, str] = {}

    def read(self, paths: Iterable[AnyPath], kernel_power: AnyPath | None = None) -> list[RunSummary]:
        """Summarize the runs that no earlier call has, or all if it has had them all."""
        copies: dict[str, list[tuple[str, str, StoredJob]]] = {}
        for path in (os.fspath(path) for path in paths):
            is_folder = is_folder_of_runs(path)
            for file in _files(path) if is_folder else [path]:
                job = (stored := StoredJob([file])).metadata[0]
                if is_folder and _is_superseded(file, job):
                    message, advice = (
                        "Files that a rerun moved aside are left out",
                        "To count them, name them.",
                    )
                    self.warnings.add("superseded", message, file, advice)
                else:
                    folder = os.path.normpath(os.path.dirname(file)) if is_folder else ""
                    copies.setdefault(job.get("run") or os.path.realpath(file), []).append(
                        (file, folder, stored)
                    )
        if not copies:
            raise Error("there are no runs", "give job files, or a folder of them")
        runs = []
        for run in [run for run in copies if run not in self._seen] or copies:
            # A link is another name, and a file that was merged while its job ran is a part.
            best = min(
                copies[run], key=lambda one: ("exit_code" not in one[2].metadata[0], os.path.islink(one[0]))
            )
            runs.append(self._summarize(run, *best, kernel_power))
        self._seen |= copies.keys()
        ordered = []
        for own in grouped(runs, lambda run: run.folder):
            labels = _variants(own[0].folder) if own[0].folder else None
            places = {label: place for place, label in enumerate(labels or [])}
            own.sort(key=lambda run: places.get(run.summary["job"]["label"] or "", len(places)))
            ordered += [run._replace(is_of_study=labels is not None) for run in own]
        return ordered

    def _summarize(
        self, run: str, file: str, folder: str, stored: StoredJob, kernel_power: AnyPath | None
    ) -> RunSummary:
        own, metadata = self._options.copy(), stored.metadata[0]
        if own.get("work_pattern") is not None:
            given = None if (named := own.get("work_from")) is None else os.fspath(named)
            beside = os.path.join(os.path.dirname(file), given or "")
            log = beside if given and os.path.isfile(beside) else log_of(file, metadata, given)
            if self._logs.setdefault(os.path.realpath(log), run) != run:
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
        swept = tuple(metadata.get("swept", []))
        return RunSummary(file, summary, swept, folder, is_imported=metadata.get("imported", False))


def scaling_of(
    paths: Sequence[AnyPath], by: Sequence[str] = (), weak: bool | None = None, **options: Unpack[ReadOptions]
) -> tuple[Scaling, list[list[RunSummary]]]:
    """Tabulate the runs in these files and folders by series and size. Also return each point's runs."""
    runs = (reader := _Reader(options)).read(paths)
    result = scaling(runs, region=options.get("region"), weak=weak, by=by)
    result["warnings"][:0] = reader.warnings.as_json()
    return result, _runs_of(result["points"], runs)


def _runs_of(entries: Sequence[Configuration], runs: Iterable[RunSummary]) -> list[list[RunSummary]]:
    by_name = {run.name: run for run in runs}
    return [[by_name[file] for file in entry["files"]] for entry in entries]


def comparison_of(
    paths: Sequence[AnyPath],
    by: Sequence[str] = (),
    fail_above: float | None = None,
    kernel_power: Sequence[AnyPath] = (),
    most_regions: int | None = None,
    **options: Unpack[ReadOptions],
) -> tuple[Comparison, list[list[RunSummary]]]:
    """Compare the runs of each path with those of the first. Also return each group's runs.

    ``kernel_power`` has one --replay run for all paths, or one for each.
    """
    if fail_above is not None and not 0 <= fail_above < float("inf"):
        raise Error(f"--fail-above {fail_above:g} is not a percentage of 0 or more", "write it like 5")
    if len(kernel_power) not in (0, 1, len(paths)):
        raise Error(
            f"--kernel-power is given {len(kernel_power)} times for {len(paths)} groups",
            "give it once, or once for each",
        )
    replays: Iterable[AnyPath | None] = itertools.cycle(kernel_power or [None])
    reader, given = _Reader(options), dict[str, list[RunSummary]]()
    for path, replay in zip(map(os.path.normpath, paths), replays, strict=False):
        given[f"{path} #{len(given) + 1}" if path in given else path] = reader.read([path], replay)
    region = options.get("region")
    result = compare(
        list(given.items()), by=by, region=region, fail_above=fail_above, most_regions=most_regions
    )
    result["warnings"][:0] = reader.warnings.as_json()
    return result, _runs_of(result["groups"], itertools.chain(*given.values()))


class Runs:
    """Several jobs, each a run of its own. Every table has the file, label, Slurm id and tags to join on."""

    def __init__(
        self, paths: Sequence[AnyPath], options: ReadOptions, kernel_power: AnyPath | None = None
    ) -> None:
        self._runs = [
            repeats.with_region(run, options.get("region"))
            for run in _Reader(options).read(paths, kernel_power)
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
