"""hpcenergy summarize."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

import typer

from hpcenergy.api.work import parse_work, works_in_log
from hpcenergy.cli.console import say
from hpcenergy.cli.ranks import launchers_crew
from hpcenergy.errors import Error


class Format(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"


class Scope(str, Enum):
    job = "job"
    node = "node"
    allocation = "allocation"


class Matches(str, Enum):
    last = "last"
    sum = "sum"


ScopeOption = Annotated[
    Scope,
    typer.Option(
        help="node adds unused GPUs and the rest of the node; allocation, all nodes and all the time."
    ),
]
RegionOption = Annotated[str | None, typer.Option(metavar="NAME", help="Give the efficiency of this region.")]
KernelPowerOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="Give the kernels the powers of this --replay run.")
]


def _work(work: str | None, log: str | None, pattern: str | None, matches: Matches | None) -> float | None:
    if log is None and pattern is None:
        return None if work is None else parse_work(work)
    if work is not None:
        raise Error("--work and --work-from both give the work; use one of them")
    if log is None or pattern is None:
        raise Error(
            "--work-from and --work-pattern go together: --work-from run.log --work-pattern 'cells: (\\d+)'"
        )
    works = works_in_log(log, pattern)
    if len(works) > 1 and matches is None:
        say(f"{log} has {len(works)} matches, and the last is used; --work-matches sum adds them up")
    return parse_work(sum(works) if matches is Matches.sum else works[-1], f"the work in {log},")


def summarize(
    files: Annotated[list[str], typer.Argument(help="Job files or spools. Several count as one job.")],
    format: Annotated[Format, typer.Option(help="The form of the output.")] = Format.table,
    scope: ScopeOption = Scope.job,
    region: RegionOption = None,
    work: Annotated[
        str | None, typer.Option(metavar="N", help="The job's work, such as '1024^2*500'.")
    ] = None,
    work_unit: Annotated[str | None, typer.Option(help="Its unit.")] = None,
    work_from: Annotated[str | None, typer.Option(metavar="LOG", help="Read the work from a log.")] = None,
    work_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Finds it in a line; several groups are multiplied.")
    ] = None,
    work_matches: Annotated[Matches | None, typer.Option(help="What to do with several matches.")] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="GPUs that count: auto, all, none, or 0,2.")
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="List every region and kernel in the tables.")
    ] = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Make the CSV the table of kernels.")] = False,
    kernel_power: KernelPowerOption = None,
) -> None:
    """Print a job's energy, in all, by region and by kernel."""
    from hpcenergy.api.open import StoredJob
    from hpcenergy.render.text import json_csv, summary_table

    with launchers_crew(only_once=False) as crew:
        amount = _work(work, work_from, work_pattern, work_matches)
        summary = StoredJob(files, crew, may_fork=True).summary(
            scope=scope.value,
            work=amount,
            work_unit=work_unit,
            region=region,
            gpus=gpus,
            kernel_power=kernel_power,
        )
    if region is not None and summary["efficiency"] is None and not summary["job"]["perturbed"]:
        say("--region gives the efficiency of a region, which needs an amount of work; add --work")
    if kernels and not summary["kernels"]:
        say("no kernel was traced, so there is no table of kernels; record a CUDA program with --kernels")
    if format is Format.json:
        print(json_csv.as_json(summary))
    elif format is Format.csv:
        print(json_csv.kernels_csv(summary) if kernels else json_csv.summary_csv(summary))
        if summary["kernels"] and not kernels:
            say("this is the table of regions; add --kernels for the table of kernels")
        for warning in summary["warnings"]:
            say(warning["message"])
    else:
        print(summary_table.full(summary, show_all))
