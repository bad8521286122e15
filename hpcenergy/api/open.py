"""Opening job files and spools as one job, and summarizing it with the options for reading."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.node.analyse import stacks_of_nodes
from hpcenergy.analysis.node.measured import MeasuredNode, measure_nodes
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.replay import Replays
from hpcenergy.analysis.stacks.calls import Calls
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.analysis.summary.completeness import no_efficiency
from hpcenergy.analysis.summary.efficiency import (
    cost_as_read,
    find_regions,
    footprint,
    whole_name,
    with_efficiency,
)
from hpcenergy.analysis.summary.functions import folded_stacks, function_tables
from hpcenergy.analysis.summary.replays import read_replays
from hpcenergy.analysis.summary.share import headline
from hpcenergy.analysis.summary.slurm_energy import beyond_the_parts
from hpcenergy.analysis.wording import duration, some_of
from hpcenergy.api.pool import Pool, analyse_nodes, batches_of, of_children
from hpcenergy.errors import Error
from hpcenergy.model import matches, option_values
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.provenance import Provenance
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import SCOPES, Scope, Summary
from hpcenergy.store.combine import Combined, Recording
from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.store.spool.folder import SpoolFolder, waiting_for
from hpcenergy.store.spool.reader import SpoolReader
from hpcenergy.system import output_files, site_config
from hpcenergy.system.work import bytes_before_job, parse_work, works_in_log

if TYPE_CHECKING:
    from typing_extensions import Unpack


AnyPath = str | os.PathLike[str]


class ReadOptions(TypedDict, total=False):
    """Each is the command's option of that name. ``begin`` and ``end`` are --from and --to."""

    scope: str
    region: str | None
    begin: float | str | None
    end: float | str | None
    gpus: str | None
    work: float | str | None
    work_unit: str | None
    work_from: AnyPath | None
    work_pattern: str | None
    work_matches: str | None
    pue: float | None
    carbon: float | None
    price: float | None


def checked_options(options: ReadOptions) -> ReadOptions:
    """Refuse a keyword that is no option, as a function with those parameters would."""
    if unknown := options.keys() - ReadOptions.__annotations__.keys():
        raise TypeError(
            f"{min(unknown)!r} is not an option; there are {', '.join(ReadOptions.__annotations__)}"
        )
    return options


#: Folders that no summary depends on. Any other code counts, so a new folder is covered unasked.
UNRELATED = {"cli", "experiments", "render", "roofline"}


def digest_of(package: Path) -> str:
    """Hash the code in a package's folder, less the folders in ``UNRELATED``."""
    digest = hashlib.sha256()
    # Some installations keep only the compiled files, in place of the sources.
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"} - (UNRELATED if folder == str(package) else set()))
        for name in sorted(name for name in names if ".py" in name):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(os.fsencode(file.name.removeprefix(str(package))) + file.read())
    return digest.hexdigest()[:16]


@functools.cache
def analysis_digest() -> str:
    """Return a mark of this installation's analysis, which changes whenever its code does."""
    return digest_of(Path(__file__).parents[1])


NAME = "{name}"


class EmptyWindowError(Error):
    """--from and --to leave nothing of a job."""


def log_of(path: str, metadata: JobMetadata, given: str | None) -> str:
    """Find a job's log. ``{name}`` stands for the job file without .h5, and ``%j`` for its Slurm job."""
    folder, name = os.path.split(path.removesuffix(".h5"))
    job_id = ("slurm" in metadata and metadata["slurm"]["job_id"]) or "%j"
    if given is not None:
        filled = given.replace(NAME, name).replace("%j", job_id)
        beside = os.path.join(folder, filled)
        is_own = filled != given or not os.path.exists(filled)
        return beside if is_own and os.path.exists(beside) else filled
    usual = [f"logs/{name}.log", f"{name}.log", f"{name}.out", f"slurm-{job_id}.out"]
    found = next(filter(os.path.exists, (os.path.join(folder, one) for one in usual)), None)
    if found is None:
        raise Error(f"--work-pattern needs the log of {path}", f"name it, as in --work-from '{NAME}.log'")
    return found


def _check_work(options: ReadOptions) -> None:
    log, pattern = options.get("work_from"), options.get("work_pattern")
    if (choice := options.get("work_matches")) not in (None, "last", "sum"):
        raise Error(f"--work-matches {choice!r} is not known", "give last or sum")
    if options.get("work") is not None and (log, pattern) != (None, None):
        raise Error(f"--work and --work-{'from' if log else 'pattern'} both give the work", "use one of them")
    if log is not None and pattern is None:
        raise Error(
            "--work-from and --work-pattern go together: --work-from run.log --work-pattern 'cells: (\\d+)'"
        )


_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _seconds(given: float | str, option: str, length: float) -> float:
    text = given if isinstance(given, str) else f"{given:.9f}"
    found = re.fullmatch(r"(-?)(\d{1,12}\.?\d*|\.\d+) ?([a-z]*)", text.strip())
    if not found or found[3] not in _UNITS:
        raise Error(f"{option} {text!r} is not a time", "give seconds, or a time such as 90s, 10m, 2h or -5m")
    seconds = float(found[2]) * _UNITS[found[3]]
    return length - seconds if found[1] else seconds


def time_range(
    begin: float | str | None, end: float | str | None, summary: Summary
) -> tuple[int, int] | None:
    """Return the span between two times, which count from the job's start or, if negative, from its end."""
    if begin is None and end is None:
        return None
    start = summary["job"]["begin_epoch_seconds"] or 0
    ends = (step["begin_epoch_seconds"] + step["seconds"] - start for step in summary["steps"])
    length = max([summary["job"]["seconds"], *ends])
    first = 0 if begin is None else max(_seconds(begin, "--from", length), 0)
    last = length if end is None else min(_seconds(end, "--to", length), length)
    if first >= last:
        raise EmptyWindowError(
            f"--from and --to leave no time of a job that lasted {duration(length)}", "give a wider range"
        )
    return round((start + first) * 1e9), round((start + last) * 1e9)


def _open(path: str) -> tuple[Recording, str | None]:
    """Open a job file or a spool. Also return what the user should know of where it came from."""
    if os.path.isdir(path):
        if not (runs := SpoolFolder(path).runs()):
            raise Error(f"{path} is a folder and not a spool", "give the job files in it")
        remark = f"{path} holds {len(runs)} runs, and this is the last; hpcenergy merge writes them all."
        return SpoolReader(runs[-1]), remark if runs[1:] else None
    waiting = waiting_for(path)
    if not waiting:
        return JobFile(path), None
    spool = waiting[-1].path
    if not output_files.job_file_header(path):
        state = "is no job file" if os.path.exists(path) else "is not written yet"
        return SpoolReader(waiting[-1]), f"{path} {state}; this is from its spool, {spool}."
    file = JobFile(path)
    if waiting[-1].job().get("run") == file.metadata.get("run"):
        is_snapshot = any(os.path.getmtime(part) > os.path.getmtime(path) for part in waiting[-1].files())
        remark = f"{path} was merged while the job ran; this is from its spool, {spool}."
        return (SpoolReader(waiting[-1]), remark) if is_snapshot else (file, None)
    return file, f"Another run's spool is not merged, and is not part of this: {spool}."


def provenance_in(path: str) -> Provenance | None:
    """Read what a job file's job ran, if it says so and can be read."""
    with contextlib.suppress(Error):
        return JobFile(path).metadata.get("provenance")
    return None


def _in_fixed_order(recordings: list[Recording]) -> list[Recording]:
    """Sort recordings by their start, so that the order in which they were named changes nothing.

    A run that is given twice is kept once, or its calls and work would double. The fuller copy wins.
    """

    def fullness(one: Recording) -> tuple[bool, int, str, str]:
        metadata = json.dumps(one.metadata, sort_keys=True)
        return "exit_code" in one.metadata, one.size_bytes(), metadata, os.path.realpath(one.path)

    if len(recordings) == 1:
        return recordings
    runs = {
        one.metadata.get("run") or os.path.realpath(one.path): one for one in sorted(recordings, key=fullness)
    }
    return [
        runs[run] for run in sorted(runs, key=lambda run: (runs[run].metadata.get("begin_epoch_ns", 0), run))
    ]


def parse_scope(text: str) -> Scope:
    for scope in SCOPES:
        if text == scope:
            return scope
    raise Error(f"scope {text!r} is not known", f"give one of {', '.join(SCOPES)}")


def _of_window(summary: Summary, whole: Summary, span: tuple[int, int], has_work: bool) -> Summary:
    if not summary["job"]["seconds"]:
        raise EmptyWindowError(
            "--from and --to leave only time between the job's steps", "give a wider range"
        )
    begin, end = (round(time_ns / 1e9 - (whole["job"]["begin_epoch_seconds"] or 0), 6) for time_ns in span)
    message = (
        "The recorded work is the whole job's. For an efficiency, give the work of this part with --work."
    )
    remarks = (
        [Message(code="work_of_whole_job", message=message)] if whole["job"]["work"] and not has_work else []
    )
    return {
        **summary,
        "window": {"begin_seconds": begin, "end_seconds": end},
        "warnings": remarks + summary["warnings"],
    }


class StoredJob:
    """One or more job files or spools, which count as one job. No file stays open."""

    def __init__(
        self, paths: Sequence[AnyPath | JobFile], pool: Pool | None = None, may_fork: bool = False
    ) -> None:
        """Open them. An analysis is shared with the ``pool``, or else with children if it ``may_fork``."""
        self._workers = pool or (None if may_fork else Pool())
        opened = [(path, None) if isinstance(path, JobFile) else _open(os.fspath(path)) for path in paths]
        self._inputs = _in_fixed_order([recording for recording, _ in opened])
        self.metadata = [recording.metadata for recording in self._inputs]
        self.recording = Combined(self._inputs) if self._inputs[1:] else self._inputs[0]
        #: Warnings about where the data came from.
        self.remarks = [
            Message(code="unmerged_spool", message=remark) for remark in sorted(r for _, r in opened if r)
        ]
        self._summaries: dict[tuple[Scope, str | None], Summary] = {}
        self._is_running = any(
            isinstance(one, SpoolReader)
            and "exit_code" not in one.metadata
            and SpoolFolder(one.path).is_recording()
            for one in self._inputs
        )

    def summary(self, kernel_power: AnyPath | None = None, **options: Unpack[ReadOptions]) -> Summary:
        """Summarize the job, with the options of ``hpcenergy summarize``. Its parts are cached."""
        scope, gpus, given = (
            parse_scope(options.get("scope", "job")),
            options.get("gpus"),
            option_values.checked_factors(options),
        )
        work, remarks = self.work_of(options)
        if scope == "allocation" and not all("watched_from_ns" in one for one in self.metadata):
            raise Error(
                "only this job's launches were recorded, and not its allocation",
                "submit it with hpcenergy sbatch, or record it with --allocation",
            )
        span = None
        if (edges := (options.get("begin"), options.get("end"))) != (None, None):
            span = time_range(*edges, whole := self._whole(scope, gpus))
        if kernel_power is not None:
            summary = self._with_powers(scope, gpus, os.fspath(kernel_power), span)
        else:
            summary = self._analyse(scope, gpus, self._replays(), span) if span else self._whole(scope, gpus)
        if span:
            summary = _of_window(summary, whole, span, has_work=work is not None)
        if one := summary["footprint"]:
            recorded = next(
                filter(None, (job.get("factors") for job in self.metadata)), option_values.Factors()
            )
            chosen = option_values.checked_factors(site_config.factors()) | recorded | given
            summary = {**summary, "footprint": footprint(headline(summary), chosen, one["left_out"])}
        if (region := options.get("region")) is not None and summary["stacks"]:
            name, energy = whole_name([summary], region), cost_as_read(summary, region)[1]
            summary = {**summary, **function_tables(self._stacks(summary, gpus, region), energy, name)}
        summary = with_efficiency(summary, work, options.get("work_unit"), options.get("region"))
        return {**summary, "warnings": self.remarks + remarks + summary["warnings"]}

    def work_of(self, options: ReadOptions) -> tuple[float | None, list[Message]]:
        """Return the work that the options give, if any. If they leave it open, return 0 and the reason."""
        _check_work(options)
        work, named, pattern = options.get("work"), options.get("work_from"), options.get("work_pattern")
        if pattern is None:
            return None if work is None else parse_work(work), []
        given, logs = None if named is None else os.fspath(named), dict[str, JobMetadata]()
        for one in self._inputs:
            logs.setdefault(log_of(one.path, one.metadata, given), one.metadata)
        found = [works_in_log(log, pattern, bytes_before_job(log, job)) for log, job in logs.items()]
        steps = self._whole("job", options.get("gpus"))["steps"]
        is_sum = {"sum": True, "last": False}.get(options.get("work_matches") or "")
        launches = [step["ranks"] for step in steps][: 1 if found[1:] else None]
        tallies = (matches.add(matches.empty_tally(), works) for works in found)
        try:
            work = sum(matches.work_in([one], is_sum, launches, is_own=False) for one in tallies)
        except Error as error:
            return 0, [no_efficiency(error)]
        return parse_work(work, f"the work in {some_of(list(logs))},"), []

    def _stacks(self, summary: Summary, gpus: str | None, region: str | None) -> Calls:
        """Divide the energy of one of the job's summaries among its stacks again, or among a region's."""
        window = summary["window"]
        span = (
            time_range(window["begin_seconds"], window["end_seconds"], self._whole(summary["scope"], gpus))
            if window
            else None
        )
        chosen = None if region is None else find_regions(summary, region)
        start, names = summary["job"]["begin_epoch_seconds"] or 0, {one["path"][-1] for one in chosen or ()}
        names -= {one["path"][-1] for one in summary["regions"]}
        stage = Intervals.of(
            [round((start + one["begin_seconds"] + more) * 1e9) for more in (0, one["seconds"])]
            for one in summary["stages"]
            if one["name"] in names
        )
        nodes = self.measured_nodes(summary["scope"], gpus, span)
        totals = stacks_of_nodes(nodes, self._replays(), self.recording.regions, chosen, stage)
        return Calls(totals, self.recording.source_lines(totals.wanted_lines()))

    def folded_stacks(
        self, summary: Summary, gpus: str | None = None, region: str | None = None
    ) -> dict[tuple[str, ...], float]:
        """Return the joules of each path of functions, for a summary that was made with these options."""
        if not (facts := summary["stacks"]):
            return {}
        return folded_stacks(self._stacks(summary, gpus, region), facts["energy"], region is not None)

    def _whole(self, scope: Scope, gpus: str | None) -> Summary:
        if (scope, gpus) not in self._summaries:
            self._summaries[scope, gpus] = self._summarize(scope, gpus)
        return self._summaries[scope, gpus]

    def measured_nodes(
        self, scope: Scope = "job", gpus: str | None = None, window: tuple[int, int] | None = None
    ) -> Iterator[MeasuredNode]:
        """Go through the nodes, each with its power exactly as the summary counts it."""
        settings = AnalysisSettings.of(self.metadata, scope, gpus)
        slurm_nodes = beyond_the_parts(self.recording.stored_nodes(), settings)
        return measure_nodes(
            self.recording.stored_nodes(), replace(settings, slurm_nodes=slurm_nodes, window=window)
        )

    def _summarize(self, scope: Scope, gpus: str | None) -> Summary:
        first, *others = self._inputs
        is_default = not others and scope == "job" and gpus is None
        if isinstance(first, JobFile) and is_default and (stored := first.stored_summary(analysis_digest())):
            return stored
        return self._analyse(scope, gpus, self._replays())

    def _replays(self) -> Replays:
        return read_replays(self.recording.stored_nodes(), self.metadata)

    def _with_powers(
        self, scope: Scope, gpus: str | None, path: str, span: tuple[int, int] | None
    ) -> Summary:
        """Summarize the job with the kernel powers of a --replay run, or say why they do not fit it."""
        job, powers = self._inputs[0].path, StoredJob([path])._replays().powers
        if powers is None:
            raise Error(
                f"{path} was not recorded with --replay", "give --kernel-power the file of such a run"
            )
        if not powers.accepted:
            raise Error(
                f"no replay in {path} gave a power", f"hpcenergy summarize {shlex.quote(path)} says why"
            )
        summary = self._analyse(scope, gpus, replace(self._replays(), powers=powers, inputs=None), span)
        if not summary["kernels"]:
            raise Error(
                f"no kernel of {job} was traced, which --kernel-power needs", "record it with --kernels"
            )
        models = sorted({one.model for one in powers.accepted})
        if not set(models) & set(summary["job"]["hardware"]):
            raise Error(
                f"{path} was replayed on {some_of(models)}, which {job} did not measure",
                "replay on the job's kind of GPU",
            )
        if not (summary["replay"] and summary["replay"]["replayed_fraction"]):
            raise Error(
                f"no replay in {path} fits the kernels, grids and times of {job}",
                "replay the same program at the same size",
            )
        return summary

    def _analyse(
        self, scope: Scope, gpus: str | None, replays: Replays, span: tuple[int, int] | None = None
    ) -> Summary:
        slurm_nodes = beyond_the_parts(
            self.recording.stored_nodes(), AnalysisSettings.of(self.metadata, scope, gpus)
        )
        summarizer = Summarizer(
            self.metadata, self.recording.regions, scope, gpus, replays, slurm_nodes, span, self._is_running
        )
        most = len(batches_of(self.recording))
        with contextlib.nullcontext(self._workers) if self._workers else of_children(most) as pool:
            analyse_nodes(self.recording, summarizer, pool)
        return summarizer.result(self.recording.source_lines(summarizer.totals.stacks.wanted_lines()))
