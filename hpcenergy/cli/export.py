"""hpcenergy export."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from hpcenergy.cli.console import progress, say
from hpcenergy.errors import Error
from hpcenergy.system import output_files


class Format(str, Enum):
    perfetto = "perfetto"
    csv = "csv"
    trace_v1 = "trace-v1"


def export(
    file: Annotated[str, typer.Argument(metavar="JOB", help="A job file or a spool.")],
    format: Annotated[
        Format, typer.Option(help="perfetto is a file; the others, folders.")
    ] = Format.perfetto,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="PATH", help="By default JOB-perfetto.json, JOB-csv or JOB-trace-v1."
        ),
    ] = None,
    begin: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="For perfetto: start here, as in 90, 10m or -5m."),
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="For perfetto: stop here.")] = None,
    whole: Annotated[bool, typer.Option("--all", help="For perfetto: do not thin a large trace.")] = False,
) -> None:
    """Write a job for Perfetto, as CSV, or in trace format v1."""
    from hpcenergy.api.open import StoredJob, time_range
    from hpcenergy.api.series import export_data
    from hpcenergy.render.export import csv_folder, destination, perfetto, trace_v1

    job, is_file = StoredJob([file]), format is Format.perfetto
    if not is_file and (begin, end) != (None, None):
        raise Error(
            "--from and --to are for --format perfetto", f"a {format.value} export holds the whole job"
        )
    path = (
        f"{Path(file).stem}-{format.value}{'.json' if is_file else ''}"
        if output is None
        else output_files.expand(output)
    )
    if os.path.realpath(path) == os.path.realpath(file):
        raise Error(f"{path} is the job itself", "give -o another name")
    data = export_data(job, lambda hosts: progress(hosts, "exporting nodes"))
    trace = functools.partial(perfetto.write, span=time_range(begin, end, data.summary), thin=not whole)
    writers: dict[Format, Callable[..., list[str]]] = {
        Format.perfetto: trace,
        Format.csv: csv_folder.write,
        Format.trace_v1: trace_v1.write,
    }
    place = destination.to_file if is_file else destination.to_folder
    notes = place(path, functools.partial(writers[format], data))
    if not data.summary["job"]["complete"]:
        notes.append("the recording is incomplete; hpcenergy summarize says why")
    for note in notes:
        say(note)
    say(f"wrote {path}; open it at https://ui.perfetto.dev" if is_file else f"wrote {path}")
