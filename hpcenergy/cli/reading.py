"""The options that the commands which read jobs have in common."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING, Annotated, cast

import typer

if TYPE_CHECKING:
    from hpcenergy.api.options import Options


class Format(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


class Scope(str, Enum):
    job = "job"
    node = "node"
    allocation = "allocation"


class Matches(str, Enum):
    last = "last"
    sum = "sum"


FormatOption = Annotated[Format, typer.Option(help="The output format.")]
ScopeOption = Annotated[
    Scope,
    typer.Option(
        help="What counts. node adds unused GPUs and the rest of each node; "
        "allocation adds idle nodes and the time between steps."
    ),
]
RegionOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Use this region's or phase's time and energy. Part of its name is enough."
    ),
]
BeginOption = Annotated[
    str | None,
    typer.Option("--from", metavar="TIME", help="Start here, as in 90, 10m or 2h; -5m counts from the end."),
]
EndOption = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Stop here.")]
WorkOption = Annotated[str | None, typer.Option(metavar="N", help="The work of a run, such as '1024^2*500'.")]
WorkUnitOption = Annotated[
    str | None, typer.Option(metavar="UNIT", help="Its unit, such as FLOP, ns or tokens.")
]
WorkFromOption = Annotated[
    str | None,
    typer.Option(metavar="LOG", help="The log to read the work from. {name} stands for a job file's name."),
]
WorkPatternOption = Annotated[
    str | None,
    typer.Option(metavar="REGEX", help="Finds the work in a line of the log. Several groups are multiplied."),
]
MatchesOption = Annotated[
    Matches | None, typer.Option(help="If several lines match, use the last or their sum.")
]
PueOption = Annotated[
    float | None,
    typer.Option(
        metavar="FACTOR",
        envvar="HPCENERGY_PUE",
        show_envvar=False,
        help="The facility's power usage effectiveness.",
    ),
]
CarbonOption = Annotated[
    float | None,
    typer.Option(
        metavar="G_PER_KWH", envvar="HPCENERGY_CARBON", show_envvar=False, help="Grams of CO2e per kWh."
    ),
]
PriceOption = Annotated[
    float | None,
    typer.Option(
        metavar="PER_KWH", envvar="HPCENERGY_PRICE", show_envvar=False, help="The price of one kWh."
    ),
]
ByOption = Annotated[
    list[str] | None,
    typer.Option(metavar="TAG", help="Group the runs by this tag, or by ranks, gpus or nodes."),
]
AllOption = Annotated[bool, typer.Option("--all", help="List every region and kernel in the tables.")]
KernelPowersOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="Give the kernels the powers of this --replay run. Give it once, or once per group.",
    ),
]


def options_in(context: typer.Context) -> Options:
    """Collect those of these options that a command has."""
    from hpcenergy.api.options import Options

    given = {name: getattr(value, "value", value) for name, value in context.params.items()}
    return cast(Options, {name: value for name, value in given.items() if name in Options.__annotations__})
