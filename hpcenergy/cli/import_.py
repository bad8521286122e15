"""hpcenergy import."""

from __future__ import annotations

import itertools
import math
import os
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpcenergy.api.work import parse_work
from hpcenergy.cli.console import progress, say, tell
from hpcenergy.errors import Error
from hpcenergy.system import output_files

if TYPE_CHECKING:
    from hpcenergy.api.job import Written
    from hpcenergy.store.importers.discover import ForeignTrace


def _parse_response(text: str) -> tuple[float, float]:
    try:
        delay, tau = map(float, text.split(","))
    except ValueError:
        delay = tau = math.nan
    if not (0 <= delay < math.inf and 0 <= tau < math.inf):
        raise Error(f"--response {text!r} is not a delay and a time constant in ms; write it like 3.8,13.5")
    return delay, tau


def _import_run(
    run: ForeignTrace, path: str, response: tuple[float, float] | None, facts: dict[str, Any]
) -> Written:
    from hpcenergy.api.job import write_job
    from hpcenergy.store.importers.assemble import Response, assemble

    job, regions, nodes = assemble(run, Response(*response) if response else None)
    folder = os.path.dirname(path) or "."
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}; give -o another") from None
    output_files.check_writable(path)
    written = write_job(
        path, job | {key: value for key, value in facts.items() if value is not None}, regions, nodes
    )
    if written.moved_aside:
        say(f"the earlier {path} is now {written.moved_aside}")
    return written


def _import_runs(
    runs: list[ForeignTrace], folder: str, response: tuple[float, float] | None, facts: dict[str, Any]
) -> None:
    if not os.path.isdir(folder) and (os.path.exists(folder) or folder.endswith(".h5")):
        raise Error(f"there are {len(runs)} runs, and each gives a file; give -o a folder, not {folder}")
    taken: set[str] = set()
    failed = 0
    for run in progress(runs, "importing runs"):
        names = itertools.chain([run.name], (f"{run.name}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken)
        taken.add(name)
        try:
            _import_run(run, os.path.join(folder, f"{name}.h5"), response, facts)
        except Error as error:
            say(f"{run.name} is not imported: {error}")
            failed += 1
    if failed:
        done = len(runs) - failed
        raise Error(f"{failed} of {len(runs)} runs failed" + f"; the rest are in {folder}" * bool(done))
    say(f"imported {len(runs)} runs into {folder}")


def import_(
    trace: Annotated[
        str,
        typer.Argument(
            metavar="TRACE", help="A connector's prefix, a trace's folder or file, or a folder of runs."
        ),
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
    response: Annotated[
        str | None,
        typer.Option("--response", metavar="DELAY_MS,TAU_MS", help="How the GPU's sensor lags, if known."),
    ] = None,
) -> None:
    """Turn the CSV traces of the Kokkos energy tools into job files."""
    lag = None if response is None else _parse_response(response)
    facts = {"label": label, "work": None if work is None else parse_work(work), "work_unit": work_unit}
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from hpcenergy.render.text import cells, summary_table
    from hpcenergy.store.importers.discover import find

    runs = find(trace)
    if len(runs) > 1:
        _import_runs(runs, output_files.expand(output or "imported"), lag, facts)
        return
    path = output_files.expand(output or "job.h5")
    if path.endswith("/") or os.path.isdir(path):
        path = os.path.join(path, f"{runs[0].name}.h5")
    written = _import_run(runs[0], path, lag, facts)
    tell(summary_table.short(written.summary, cells.printable(shlex.quote(path))))
