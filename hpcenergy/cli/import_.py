"""hpcenergy import."""

from __future__ import annotations

import itertools
import math
import os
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
    from hpcenergy.api.imports import ForeignTrace
    from hpcenergy.model.results.summary import Summary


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
    from hpcenergy.api.imports import import_trace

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
        str | None, typer.Option("--work-unit", help="Its unit; CI, cell iterations, by default.")
    ] = None,
    label: Annotated[str | None, typer.Option("--label", help="A name for the runs.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A tag, to group runs by later.")
    ] = None,
    response: Annotated[
        str | None,
        typer.Option("--response", metavar="DELAY_MS,TAU_MS", help="How the GPU's sensor lags, if known."),
    ] = None,
) -> None:
    """Turn logs of nvidia-smi, or traces of the Kokkos energy tools, into job files."""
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
    from hpcenergy.api.imports import find_traces
    from hpcenergy.render.text import summary_table

    runs = find_traces(trace)
    if len(runs) > 1:
        _import_runs(runs, output_files.expand(output or "imported"), lag, given)
        return
    path = output_files.expand(output or "job.h5")
    if path.endswith("/") or os.path.isdir(path):
        path = os.path.join(path, f"{runs[0].name}.h5")
    tell(summary_table.short(*_import_run(runs[0], path, lag, given)))
