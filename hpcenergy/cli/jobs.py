"""hpcenergy jobs."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from hpcenergy.cli import reading
from hpcenergy.cli.console import progress, say
from hpcenergy.cli.reading import Format
from hpcenergy.cli.report import check_report, write_report
from hpcenergy.model.option_values import checked_factors

#: In a file or a pipe, a job's line may be this long.
_WIDE = 200


def jobs(
    context: typer.Context,
    paths: Annotated[
        list[str] | None, typer.Argument(help="Job files, or folders to search. By default, this folder.")
    ] = None,
    format: reading.FormatOption = Format.table,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Add up by program, user, account, week, month, or a tag's name."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="Only jobs that started from then on, as in 2026-03-14."),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="Only jobs that started by the end of that day or month."),
    ] = None,
    pue: reading.PueOption = None,
    carbon: reading.CarbonOption = None,
    price: reading.PriceOption = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Write a page, such as jobs.html.")
    ] = None,
) -> None:
    """List the jobs in folders, and add up their energy."""
    from hpcenergy.api.jobs import jobs_under
    from hpcenergy.render.text import grids, jobs_table

    if output is not None:
        check_report(output)
    paths, factors = paths or ["."], checked_factors(context.params)
    keys = [key.strip() for given in by or [] for key in given.split(",")]
    result = jobs_under(
        paths, keys, since, until, factors, lambda files: progress(files, "reading jobs"), may_fork=True
    )
    for one in result["left_out"]:
        if one["code"] in ("unreadable", "unmerged"):
            say(f"left out: {one['message']}")
    if output is not None:
        from hpcenergy.render.report.jobs_page import jobs_page

        write_report(
            jobs_page(result, ", ".join(os.path.basename(os.path.abspath(path)) for path in paths)), output
        )
    elif format is Format.json:
        sys.stdout.writelines(jobs_table.json_pieces(result))
    elif format is Format.csv:
        print(jobs_table.csv(result))
        for warning in (one for one in result["warnings"] if one["code"] not in ("unreadable", "unmerged")):
            say(warning["message"])
    else:
        is_wide = format is Format.table and not sys.stdout.isatty()
        for number, blocks in enumerate(jobs_table.parts(result)):
            text = grids.as_text(blocks, _WIDE) if is_wide else grids.FORMS[format.value](blocks)
            print(f"\n{text}" if number else text)
