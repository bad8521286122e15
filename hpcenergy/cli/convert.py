"""hpcenergy import and hpcenergy export. An export appears whole or not at all."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import shutil
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcenergy.cli.console import progress, say, tell
from hpcenergy.cli.supervised_job import say_where
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.option_values import parse_pairs
from hpcenergy.system import output_files
from hpcenergy.system.work import parse_work

if TYPE_CHECKING:
    from hpcenergy.model.results.summary import Summary
    from hpcenergy.store.importers.assemble import ForeignTrace


def _parse_response(text: str) -> tuple[float, float]:
    try:
        delay, tau = map(float, text.split(","))
    except ValueError:
        delay = tau = math.nan
    if not (0 <= delay < math.inf and 0 <= tau < math.inf):
        raise Error(f"--response {text!r} is not a delay and a time constant in ms", "write it like 3.8,13.5")
    return delay, tau


def _import_run(
    run: ForeignTrace, path: str, response: tuple[float, float] | None, given: JobMetadata
) -> tuple[Summary, str]:
    from hpcenergy.api.merge import import_trace

    summary, written, moved_aside = import_trace(run, path, response, given)
    say_where(path, written, moved_aside)
    return summary, written


def _import_runs(
    runs: list[ForeignTrace], folder: str, response: tuple[float, float] | None, given: JobMetadata
) -> None:
    if not os.path.isdir(folder) and (os.path.exists(folder) or folder.endswith(".h5")):
        raise Error(f"there are {len(runs)} runs, and each gives a file", f"give -o a folder, not {folder}")
    taken: set[str] = set()
    failed = 0
    for run in progress(runs, "importing runs"):
        names = itertools.chain([run.name], (f"{run.name}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken)
        taken.add(name)
        try:
            _import_run(run, os.path.join(folder, f"{name}.h5"), response, given)
        except Error as error:
            say(f"{run.name} is not imported: {error}")
            failed += 1
    if failed:
        rest = f"; the rest are in {folder}" if failed < len(runs) else ""
        raise Error(f"{failed} of {len(runs)} runs failed{rest}")
    say(f"imported {len(runs)} runs into {folder}")


def import_(
    trace: Annotated[
        str,
        typer.Argument(metavar="TRACE", help="A log, a trace's folder or prefix, or a folder of runs."),
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="PATH", help="By default job.h5, or the folder 'imported' for several."
        ),
    ] = None,
    work: Annotated[
        str | None, typer.Option("--work", metavar="N", help="A run's work, such as '1024^2*500'.")
    ] = None,
    work_unit: Annotated[
        str | None,
        typer.Option("--work-unit", metavar="UNIT", help="Its unit; CI, cell iterations, by default."),
    ] = None,
    label: Annotated[str | None, typer.Option("--label", metavar="NAME", help="A name for the runs.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A tag, to group runs by later.")
    ] = None,
    response: Annotated[
        str | None,
        typer.Option("--response", metavar="DELAY_MS,TAU_MS", help="How the GPU's sensor lags, if known."),
    ] = None,
) -> None:
    """Turn other tools' logs and traces into job files.

    It reads logs of nvidia-smi, and traces of the Kokkos energy tools.
    """
    lag = None if response is None else _parse_response(response)
    given = JobMetadata()
    if label is not None:
        given["label"] = label
    if tag:
        given["tags"] = parse_pairs(tag, "--tag", "mesh=fine")
    if work is not None:
        given["work"] = parse_work(work)
    if work_unit is not None:
        given["work_unit"] = work_unit
    from hpcenergy.render.text import summary_table
    from hpcenergy.store.importers.assemble import find

    runs = find(trace)
    if len(runs) > 1:
        _import_runs(runs, output_files.expand(output or "imported"), lag, given)
        return
    path = output_files.expand(output or "job.h5")
    if path.endswith("/") or os.path.isdir(path):
        path = os.path.join(path, f"{runs[0].name}.h5")
    tell(summary_table.short(*_import_run(runs[0], path, lag, given)))


#: Writes to a path, and returns what the format lost.
Writer = Callable[[str], list[str]]


def _with_move(notes: list[str], path: str, moved: str | None) -> list[str]:
    return [*notes, f"the earlier {path} is now {moved}"] if moved else notes


def _to_file(path: str, write: Writer) -> list[str]:
    output_files.check_writable(path)
    with output_files.draft_of(path) as draft:
        return _with_move(write(draft), path, output_files.put_in_place(draft, path))


def _check_folder(path: str) -> None:
    """Refuse a folder that is no earlier export: "-o results" must not rename the user's own."""
    from hpcenergy.render.export.csv_folder import HEADERS

    if not os.path.exists(path) or os.path.isfile(path):
        return
    if os.path.samefile(path, ".") or not all(
        name in HEADERS or re.fullmatch(r"rank_\d+", name) for name in os.listdir(path)
    ):
        raise Error(
            f"the folder {path} is in use for other things", f"give -o a new one, such as {path}/export"
        )


def _to_folder(path: str, write: Writer) -> list[str]:
    """Write an export as a folder, which appears whole or not at all."""
    path = os.path.normpath(path)
    with output_files.draft_of(path) as draft:
        _check_folder(path)
        os.mkdir(draft)
        try:
            notes = write(draft)
            moved = output_files.move_aside(path)
            os.rename(draft, path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return _with_move(notes, path, moved)


class ExportFormat(str, Enum):
    perfetto = "perfetto"
    csv = "csv"
    trace_v1 = "trace-v1"
    folded = "folded"


_SUFFIXES = {ExportFormat.perfetto: ".json", ExportFormat.folded: ".txt"}


def export(
    file: Annotated[str, typer.Argument(metavar="JOB", help="A job file or a spool.")],
    format: Annotated[
        ExportFormat, typer.Option(help="perfetto and folded are files; the others, folders.")
    ] = ExportFormat.perfetto,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="PATH", help="By default JOB-FORMAT, as in job-perfetto.json."
        ),
    ] = None,
    begin: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="For a file: start here, as in 90, 10m or -5m."),
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="For a file: stop here.")] = None,
    whole: Annotated[bool, typer.Option("--all", help="For perfetto: do not thin a large trace.")] = False,
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help="For folded: only this region's stacks.")
    ] = None,
) -> None:
    """Write a job in a format that other tools read.

    The formats are Perfetto's, CSV, trace format v1 and folded stacks.
    """
    from hpcenergy.api.open import StoredJob, time_range
    from hpcenergy.api.series import export_data
    from hpcenergy.render.export import csv_folder, folded, perfetto, trace_v1

    job, is_file = StoredJob([file]), format in _SUFFIXES
    if region is not None and format is not ExportFormat.folded:
        raise Error("--region is for --format folded", "leave it out")
    if not is_file and (begin, end) != (None, None):
        raise Error(
            "--from and --to are for --format perfetto and folded",
            f"a {format.value} export holds the whole job",
        )
    path = (
        f"{Path(file).stem}-{format.value}{_SUFFIXES.get(format, '')}"
        if output is None
        else output_files.expand(output)
    )
    if os.path.realpath(path) == os.path.realpath(file):
        raise Error(f"{path} is the job itself", "give -o another name")
    if format is ExportFormat.folded:
        summary = job.summary(begin=begin, end=end, region=region)
        if not (stacks := job.folded_stacks(summary, region=region)):
            raise Error(
                f"{file} has no sampled stacks with energy", "hpcenergy doctor says if they can be had"
            )
        write: Writer = functools.partial(folded.write, stacks)
    else:
        data = export_data(job, lambda hosts: progress(hosts, "exporting nodes"))
        trace = functools.partial(perfetto.write, span=time_range(begin, end, data.summary), thin=not whole)
        writers: dict[ExportFormat, Callable[..., list[str]]] = {
            ExportFormat.perfetto: trace,
            ExportFormat.csv: csv_folder.write,
            ExportFormat.trace_v1: trace_v1.write,
        }
        summary, write = data.summary, functools.partial(writers[format], data)
    notes = (_to_file if is_file else _to_folder)(path, write)
    if not summary["job"]["complete"]:
        notes.append("the recording is incomplete; hpcenergy summarize says why")
    for note in notes:
        say(note)
    say(
        f"wrote {path}; open it at https://ui.perfetto.dev"
        if format is ExportFormat.perfetto
        else f"wrote {path}"
    )
