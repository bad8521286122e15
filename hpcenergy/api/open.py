"""Opening job files and spools as one job, and going through its nodes."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpcenergy.analysis.node.measured import MeasuredNode, measure_nodes
from hpcenergy.analysis.node.replays import read_replays
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.node.slurm_check import beyond_the_parts
from hpcenergy.analysis.replay.powers import Replays
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.analysis.summary.efficiency import with_efficiency
from hpcenergy.analysis.wording import some_of
from hpcenergy.api.batches import batches_of, go_through
from hpcenergy.api.crew import Crew, of_children
from hpcenergy.api.digest import analysis_digest
from hpcenergy.api.work import parse_work
from hpcenergy.errors import Error
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import SCOPES, Scope, Summary
from hpcenergy.spool.folder import SpoolFolder, waiting_for
from hpcenergy.store.combine import Combined, Recording
from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.store.spool_reader import SpoolReader

AnyPath = str | os.PathLike[str]


def _open(path: str) -> tuple[Recording, str | None]:
    """Open a job file or a spool. Also return what the user should know of where it came from."""
    if os.path.isdir(path):
        if not SpoolFolder(path).exists():
            raise Error(f"{path} is a folder and not a spool; give the job files in it")
        return SpoolReader(SpoolFolder(path)), None
    waiting = waiting_for(path)
    if not waiting:
        return JobFile(path), None
    spool = waiting[-1].path
    if not os.path.exists(path):
        return SpoolReader(waiting[-1]), f"{path} is not written yet; this is from its spool, {spool}."
    file = JobFile(path)
    if waiting[-1].job().get("run") == file.metadata.get("run"):
        is_snapshot = any(os.path.getmtime(part) > os.path.getmtime(path) for part in waiting[-1].files())
        remark = f"{path} was merged while the job ran; this is from its spool, {spool}."
        return (SpoolReader(waiting[-1]), remark) if is_snapshot else (file, None)
    return file, f"Another run's spool is not merged, and is not part of this: {spool}."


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
    raise Error(f"scope {text!r} is not known; give one of {', '.join(SCOPES)}")


class StoredJob:
    """One or more job files or spools, which count as one job. No file stays open."""

    def __init__(self, paths: Sequence[AnyPath], crew: Crew | None = None, may_fork: bool = False) -> None:
        """Open them. An analysis is shared with the ``crew``, or else with children if it ``may_fork``."""
        self._crew = crew or (None if may_fork else Crew())
        opened = [_open(os.fspath(path)) for path in paths]
        self._inputs = _in_fixed_order([recording for recording, _ in opened])
        self.metadata = [recording.metadata for recording in self._inputs]
        self.recording = Combined(self._inputs) if self._inputs[1:] else self._inputs[0]
        #: Warnings about where the data came from.
        self.remarks = [
            Message(code="unmerged_spool", message=remark) for remark in sorted(r for _, r in opened if r)
        ]
        self._summaries: dict[tuple[Scope, str | None], Summary] = {}

    def summary(
        self,
        *,
        scope: str = "job",
        work: float | str | None = None,
        work_unit: str | None = None,
        region: str | None = None,
        gpus: str | None = None,
        kernel_power: AnyPath | None = None,
    ) -> Summary:
        """Summarize the job, with the options of ``hpcenergy summarize``. Its parts are cached."""
        key = parse_scope(scope), gpus
        amount = None if work is None else parse_work(work)
        if scope == "allocation" and not all("watched_from_ns" in one for one in self.metadata):
            raise Error(
                "only this job's launches were recorded, and not its allocation; "
                "submit it with hpcenergy sbatch, or record it with --allocation"
            )
        if kernel_power is not None:
            summary = self._with_powers(*key, os.fspath(kernel_power))
        elif key in self._summaries:
            summary = self._summaries[key]
        else:
            summary = self._summaries[key] = self._summarize(*key)
        summary = with_efficiency(summary, amount, work_unit, region)
        return {**summary, "warnings": self.remarks + summary["warnings"]}

    def measured_nodes(self, scope: Scope = "job") -> Iterator[MeasuredNode]:
        """Go through the nodes, each with its power exactly as the summary counts it."""
        settings = AnalysisSettings.of(self.metadata, scope)
        slurm_nodes = beyond_the_parts(self.recording.stored_nodes(), settings)
        return measure_nodes(self.recording.stored_nodes(), replace(settings, slurm_nodes=slurm_nodes))

    def _summarize(self, scope: Scope, gpus: str | None) -> Summary:
        first, *others = self._inputs
        is_default = not others and scope == "job" and gpus is None
        if isinstance(first, JobFile) and is_default and (stored := first.stored_summary(analysis_digest())):
            return stored
        return self._analyse(scope, gpus, self._replays())

    def _replays(self) -> Replays:
        return read_replays(self.recording.stored_nodes(), self.metadata)

    def _with_powers(self, scope: Scope, gpus: str | None, path: str) -> Summary:
        """Summarize the job with the kernel powers of a --replay run, or say why they do not fit it."""
        job, powers = self._inputs[0].path, StoredJob([path])._replays().powers
        if powers is None:
            raise Error(f"{path} was not recorded with --replay; give --kernel-power the file of such a run")
        if not powers.accepted:
            raise Error(f"no replay in {path} gave a power; hpcenergy summarize {shlex.quote(path)} says why")
        summary = self._analyse(scope, gpus, replace(self._replays(), powers=powers))
        if not summary["kernels"]:
            raise Error(
                f"no kernel of {job} was traced, which --kernel-power needs; record it with --kernels"
            )
        models = sorted({one.model for one in powers.accepted})
        if not set(models) & set(summary["job"]["hardware"]):
            raise Error(
                f"{path} was replayed on {some_of(models)}, which {job} did not measure; "
                "replay on the job's kind of GPU"
            )
        if not (summary["replay"] and summary["replay"]["replayed_fraction"]):
            raise Error(
                f"no replay in {path} fits the kernels, grids and times of {job}; "
                "replay the same program at the same size"
            )
        return summary

    def _analyse(self, scope: Scope, gpus: str | None, replays: Replays) -> Summary:
        slurm_nodes = beyond_the_parts(
            self.recording.stored_nodes(), AnalysisSettings.of(self.metadata, scope, gpus)
        )
        summarizer = Summarizer(self.metadata, self.recording.regions, scope, gpus, replays, slurm_nodes)
        most = len(batches_of(self.recording))
        with contextlib.nullcontext(self._crew) if self._crew else of_children(most) as crew:
            go_through(self.recording, summarizer, crew)
        return summarizer.result()
