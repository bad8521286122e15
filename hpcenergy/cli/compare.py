"""hpcenergy scaling and hpcenergy compare."""

from __future__ import annotations

import math
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.summarize import Scope, ScopeOption
from hpcenergy.errors import Error

if TYPE_CHECKING:
    from hpcenergy.model.results.comparison import Comparison
    from hpcenergy.model.results.scaling import Scaling

#: The exit status of --fail-above for each outcome, and how it is told. Bad input has 2.
_OUTCOMES = {"pass": (0, "within"), "regression": (1, "above"), "undecided": (3, "cannot be judged against")}


class Format(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"


FormatOption = Annotated[Format, typer.Option(help="The form of the output.")]
RegionOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this region's time and energy, not the job's.")
]
KernelPowersOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE", help="Give the kernels the powers of this --replay run; once, or once for each group."
    ),
]


def _say_warnings(result: Comparison | Scaling) -> None:
    for warning in result["warnings"]:
        say(warning["message"])


def scaling(
    files: Annotated[list[str], typer.Argument(help="Job files, or folders of them. Each file is one run.")],
    format: FormatOption = Format.table,
    scope: ScopeOption = Scope.job,
    region: RegionOption = None,
    work: Annotated[
        str | None, typer.Option(metavar="N", help="The work of each run, such as '1024^2*500'.")
    ] = None,
    work_unit: Annotated[str | None, typer.Option(help="Its unit.")] = None,
    weak: Annotated[
        bool | None,
        typer.Option("--weak/--strong", help="Whether work grows with size, if the runs do not give it."),
    ] = None,
) -> None:
    """Tabulate speed, power and energy by label, GPUs and ranks."""
    from hpcenergy.api.runs import scaling_of
    from hpcenergy.render.text import json_csv, scaling_table

    result = scaling_of(files, scope=scope.value, region=region, work=work, work_unit=work_unit, weak=weak)
    if format is Format.json:
        print(json_csv.as_json(result))
    elif format is Format.csv:
        print(scaling_table.csv(result))
        _say_warnings(result)
    else:
        print((scaling_table.text if format is Format.table else scaling_table.markdown)(result))


def compare(
    groups: Annotated[
        list[str], typer.Argument(help="Each a job file or a folder of repeats. The first is the baseline.")
    ],
    format: FormatOption = Format.table,
    scope: ScopeOption = Scope.job,
    region: RegionOption = None,
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if energy rose by more, and 3 if that cannot be judged."
        ),
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="List every region and kernel in the tables.")
    ] = False,
    kernel_power: KernelPowersOption = None,
) -> int:
    """Tell how time, energy and power changed between versions."""
    from hpcenergy.api.runs import comparison_of
    from hpcenergy.render.text import compare_table, json_csv

    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise Error(f"--fail-above {fail_above:g} is not a percentage of 0 or more; write it like 5")
    result, _ = comparison_of(
        groups,
        scope=scope.value,
        region=region,
        fail_above=fail_above,
        kernel_power=kernel_power or (),
        most_regions=None if show_all or format in (Format.json, Format.csv) else compare_table.MOST_REGIONS,
    )
    check = result["check"]
    if format is Format.json:
        print(json_csv.as_json(result))
    elif format is Format.csv:
        print(compare_table.csv(result))
        _say_warnings(result)
    else:
        print((compare_table.text if format is Format.table else compare_table.markdown)(result, show_all))
    if check is None:
        return 0
    for group in check["groups"]:
        told = _OUTCOMES[group["outcome"]][1]
        say(f"{group['name']}: {told} the limit of {fail_above:g}%: {group['reason']}")
    return _OUTCOMES[check["outcome"]][0]
