"""hpcenergy summarize."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

import typer

from hpcenergy.cli import reading
from hpcenergy.cli.console import say
from hpcenergy.cli.ranks import launchers_pool
from hpcenergy.cli.reading import Format, Scope


class Sort(str, Enum):
    energy = "energy"
    time = "time"
    power = "power"
    calls = "calls"
    name_ = "name"


def summarize(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Job files or spools. Several count as one job.")],
    format: reading.FormatOption = Format.table,
    scope: reading.ScopeOption = Scope.job,
    region: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Give this region's or phase's efficiency. Part of its name is enough."
        ),
    ] = None,
    begin: reading.BeginOption = None,
    end: reading.EndOption = None,
    work: reading.WorkOption = None,
    work_unit: reading.WorkUnitOption = None,
    work_from: reading.WorkFromOption = None,
    work_pattern: reading.WorkPatternOption = None,
    work_matches: reading.MatchesOption = None,
    pue: reading.PueOption = None,
    carbon: reading.CarbonOption = None,
    price: reading.PriceOption = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="The GPUs that count: auto, all, none, or a list such as 0,2."),
    ] = None,
    show_all: reading.AllOption = False,
    sort: Annotated[Sort, typer.Option(help="The order of the tables' rows.")] = Sort.energy,
    flat: Annotated[
        bool, typer.Option("--flat", help="List each region once, without its children's energy.")
    ] = False,
    filter: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="List only the regions and kernels with this in their names."),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("-v", "--verbose", help="Add each sensor, and every note.")
    ] = False,
    methods: Annotated[
        bool, typer.Option("--methods", help="Print a paragraph for a paper's methods section.")
    ] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="With --format csv, print the table of kernels.")
    ] = False,
    kernel_power: Annotated[
        str | None, typer.Option(metavar="FILE", help="Give the kernels the powers of this --replay run.")
    ] = None,
) -> None:
    """Print a job's energy, and where it went."""
    from hpcenergy.api.open import StoredJob
    from hpcenergy.render.text import answer, grids, json_csv, kernel_table, summary_table
    from hpcenergy.render.text.region_table import View

    with launchers_pool(files[0], only_once=False) as pool:
        summary = StoredJob(files, pool, may_fork=True).summary(kernel_power, **reading.options_in(context))
    if region is not None and summary["efficiency"] is None and not summary["job"]["perturbed"]:
        say("--region gives the efficiency of a region, which needs an amount of work; add --work")
    if kernels and not summary["kernels"]:
        say("no kernel was traced, so there is no table of kernels; record a CUDA program with --kernels")
    if methods:
        print(grids.as_prose(answer.methods(summary), format.value))
    elif format is Format.json:
        print(json_csv.as_json(summary))
    elif format is Format.csv:
        print(kernel_table.csv(summary) if kernels else summary_table.csv(summary))
        if summary["kernels"] and not kernels:
            say("this is the table of regions; add --kernels for the table of kernels")
        for warning in summary["warnings"]:
            say(warning["message"])
    else:
        view = View(show_all, sort.value, flat, filter, verbose, for_paper=format is not Format.table)
        print(grids.FORMS[format.value](summary_table.blocks(summary, view)))
