"""hpcenergy scaling and hpcenergy compare."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from hpcenergy.cli import reading
from hpcenergy.cli.console import say
from hpcenergy.cli.reading import Format, Scope

if TYPE_CHECKING:
    from hpcenergy.model.results.comparison import Comparison
    from hpcenergy.model.results.scaling import Scaling

#: The exit status of --fail-above for each outcome, and how it is told. Bad input has 2.
_OUTCOMES = {"pass": (0, "within"), "regression": (1, "above"), "undecided": (3, "cannot be judged against")}


def _say_warnings(result: Comparison | Scaling) -> None:
    for warning in result["warnings"]:
        say(warning["message"])


def scaling(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Job files, or folders of them. Each file is one run.")],
    format: reading.FormatOption = Format.table,
    by: reading.ByOption = None,
    scope: reading.ScopeOption = Scope.job,
    region: reading.RegionOption = None,
    begin: reading.BeginOption = None,
    end: reading.EndOption = None,
    work: reading.WorkOption = None,
    work_unit: reading.WorkUnitOption = None,
    work_from: reading.WorkFromOption = None,
    work_pattern: reading.WorkPatternOption = None,
    work_matches: reading.MatchesOption = None,
    weak: Annotated[
        bool | None,
        typer.Option(
            "--weak/--strong", help="Whether the work grows with the size, if the runs do not give it."
        ),
    ] = None,
) -> None:
    """Tabulate speed, power and energy by label, tag, GPUs and ranks."""
    from hpcenergy.api.runs import scaling_of
    from hpcenergy.render.text import grids, json_csv, scaling_table

    result = scaling_of(files, by or (), weak, **reading.options_in(context))
    if format is Format.json:
        print(json_csv.as_json(result))
    elif format is Format.csv:
        print(scaling_table.csv(result))
        _say_warnings(result)
    else:
        print(grids.FORMS[format.value](scaling_table.blocks(result, format is not Format.table)))


def compare(
    context: typer.Context,
    groups: Annotated[
        list[str],
        typer.Argument(
            help="Job files or folders of repeats; the first is the baseline. One folder is grouped by label."
        ),
    ],
    format: reading.FormatOption = Format.table,
    by: reading.ByOption = None,
    scope: reading.ScopeOption = Scope.job,
    region: reading.RegionOption = None,
    begin: reading.BeginOption = None,
    end: reading.EndOption = None,
    work: reading.WorkOption = None,
    work_unit: reading.WorkUnitOption = None,
    work_from: reading.WorkFromOption = None,
    work_pattern: reading.WorkPatternOption = None,
    work_matches: reading.MatchesOption = None,
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if energy rose by more than this, and 3 if that cannot be judged."
        ),
    ] = None,
    show_all: reading.AllOption = False,
    kernel_power: reading.KernelPowersOption = None,
) -> int:
    """Tell how time, energy and power changed between versions."""
    from hpcenergy.api.runs import comparison_of
    from hpcenergy.render.text import compare_table, grids, json_csv

    most = None if show_all or format in (Format.json, Format.csv) else compare_table.MOST_REGIONS
    result, _ = comparison_of(
        groups, by or (), fail_above, kernel_power or (), most, **reading.options_in(context)
    )
    check = result["check"]
    if format is Format.json:
        print(json_csv.as_json(result))
    elif format is Format.csv:
        print(compare_table.csv(result))
        _say_warnings(result)
    else:
        print(grids.FORMS[format.value](compare_table.blocks(result, show_all, format is not Format.table)))
    if check is None:
        return 0
    for group in check["groups"]:
        told = _OUTCOMES[group["outcome"]][1]
        say(f"{group['name']}: {told} the limit of {fail_above:g}%: {group['reason']}")
    return _OUTCOMES[check["outcome"]][0]
