"""hpcenergy summarize, scaling and compare, and the options of all commands that read jobs."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING, Annotated, cast

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.merge import launchers_pool

if TYPE_CHECKING:
    from hpcenergy.api.open import ReadOptions
    from hpcenergy.model.results.comparison import Comparison, Scaling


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
    str | None, typer.Option(metavar="UNIT", help="The work's unit, such as FLOP, ns or tokens.")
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
    Matches | None,
    typer.Option(help="If several lines match and it is unclear how, use the last or their sum."),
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
MethodsOption = Annotated[
    bool, typer.Option("--methods", help="Print a paragraph for a paper's methods section.")
]
AllOption = Annotated[bool, typer.Option("--all", help="List every region and kernel in the tables.")]
KernelPowersOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="Give the kernels the powers of this --replay run. Give it once, or once per group.",
    ),
]


def options_in(context: typer.Context) -> ReadOptions:
    """Collect those of these options that a command has."""
    from hpcenergy.api.open import ReadOptions

    given = {name: getattr(value, "value", value) for name, value in context.params.items()}
    return cast(
        ReadOptions, {name: value for name, value in given.items() if name in ReadOptions.__annotations__}
    )


class Sort(str, Enum):
    energy = "energy"
    time = "time"
    power = "power"
    calls = "calls"
    name_ = "name"


class By(str, Enum):
    function = "function"
    line = "line"
    library = "library"


def summarize(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Job files or spools. Several count as one job.")],
    format: FormatOption = Format.table,
    scope: ScopeOption = Scope.job,
    region: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Give this region's or phase's efficiency and functions. Part of its name is enough.",
        ),
    ] = None,
    begin: BeginOption = None,
    end: EndOption = None,
    work: WorkOption = None,
    work_unit: WorkUnitOption = None,
    work_from: WorkFromOption = None,
    work_pattern: WorkPatternOption = None,
    work_matches: MatchesOption = None,
    pue: PueOption = None,
    carbon: CarbonOption = None,
    price: PriceOption = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="The GPUs that count: auto, all, none, or a list such as 0,2."),
    ] = None,
    by: Annotated[By | None, typer.Option(help="List the code that spent the energy in this way.")] = None,
    show_all: AllOption = False,
    sort: Annotated[Sort, typer.Option(help="The order of the tables' rows.")] = Sort.energy,
    flat: Annotated[
        bool, typer.Option("--flat", help="List each region once, without its children's energy.")
    ] = False,
    filter: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="List only the regions, kernels and functions with this in their names."
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("-v", "--verbose", help="Add each sensor, and every note.")
    ] = False,
    methods: MethodsOption = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="With --format csv, print the table of kernels.")
    ] = False,
    kernel_power: Annotated[
        str | None, typer.Option(metavar="FILE", help="Give the kernels the powers of this --replay run.")
    ] = None,
) -> None:
    """Print a job's energy, and where it went."""
    from hpcenergy.api.columns import CODE_LISTS
    from hpcenergy.api.open import StoredJob
    from hpcenergy.render.text import answer, function_table, grids, kernel_table, summary_table
    from hpcenergy.render.text.region_table import View

    with launchers_pool(files[0], only_once=False) as pool:
        summary = StoredJob(files, pool, may_fork=True).summary(kernel_power, **options_in(context))
    if by and not summary[CODE_LISTS[by.value]]:
        say(
            "no source line is known; compile with -g"
            if summary["functions"]
            else "no stack was sampled in this time"
        )
    if region is not None and not (summary["efficiency"] or summary["stacks"] or summary["job"]["perturbed"]):
        say("--region gives the efficiency of a region, which needs an amount of work; add --work")
    if kernels and not summary["kernels"]:
        say("no kernel was traced, so there is no table of kernels; record a CUDA program with --kernels")
    if methods:
        print(grids.as_prose(answer.methods(summary), format.value))
    elif format is Format.json:
        print(grids.as_json(summary))
    elif format is Format.csv:
        print(
            function_table.csv(summary, by.value)
            if by
            else kernel_table.csv(summary)
            if kernels
            else summary_table.csv(summary)
        )
        if summary["kernels"] and not (kernels or by):
            say("this is the table of regions; add --kernels for the table of kernels")
        for warning in summary["warnings"]:
            say(warning["message"])
    else:
        view = View(
            show_all, sort.value, flat, filter, verbose, format is not Format.table, by=by and by.value
        )
        print(
            summary_table.full(summary, view)
            if format is Format.table
            else grids.FORMS[format.value](summary_table.blocks(summary, view))
        )


#: The exit status of --fail-above for each outcome, and how it is told. Bad input has 2.
_OUTCOMES = {"pass": (0, "within"), "regression": (1, "above"), "undecided": (3, "cannot be judged against")}


def _say_warnings(result: Comparison | Scaling) -> None:
    for warning in result["warnings"]:
        say(warning["message"])


def scaling(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Job files, or folders of them. Each file is one run.")],
    format: FormatOption = Format.table,
    by: ByOption = None,
    scope: ScopeOption = Scope.job,
    region: RegionOption = None,
    begin: BeginOption = None,
    end: EndOption = None,
    work: WorkOption = None,
    work_unit: WorkUnitOption = None,
    work_from: WorkFromOption = None,
    work_pattern: WorkPatternOption = None,
    work_matches: MatchesOption = None,
    weak: Annotated[
        bool | None,
        typer.Option(
            "--weak/--strong", help="Whether the work grows with the size, if the runs do not give it."
        ),
    ] = None,
    pue: PueOption = None,
    carbon: CarbonOption = None,
    price: PriceOption = None,
    methods: MethodsOption = False,
) -> None:
    """Tabulate speed, power and energy against size.

    Runs are grouped by label, tag, GPUs and ranks.
    """
    from hpcenergy.api.runs import scaling_of
    from hpcenergy.render.text import grids, many_methods, scaling_table

    result, runs = scaling_of(files, by or (), weak, **options_in(context))
    if methods:
        print(grids.as_prose(many_methods.paragraph(runs, result["region"]), format.value))
    elif format is Format.json:
        print(grids.as_json(result))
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
    format: FormatOption = Format.table,
    by: ByOption = None,
    scope: ScopeOption = Scope.job,
    region: RegionOption = None,
    begin: BeginOption = None,
    end: EndOption = None,
    work: WorkOption = None,
    work_unit: WorkUnitOption = None,
    work_from: WorkFromOption = None,
    work_pattern: WorkPatternOption = None,
    work_matches: MatchesOption = None,
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if energy rose by more than this, and 3 if that cannot be judged."
        ),
    ] = None,
    show_all: AllOption = False,
    kernel_power: KernelPowersOption = None,
    pue: PueOption = None,
    carbon: CarbonOption = None,
    price: PriceOption = None,
    methods: MethodsOption = False,
) -> int:
    """Tell how time and energy changed between versions."""
    from hpcenergy.api.runs import comparison_of
    from hpcenergy.render.text import compare_table, grids, many_methods

    most = None if show_all or format in (Format.json, Format.csv) else compare_table.MOST_REGIONS
    result, runs = comparison_of(
        groups, by or (), fail_above, kernel_power or (), most, **options_in(context)
    )
    check = result["check"]
    if methods:
        print(grids.as_prose(many_methods.paragraph(runs, result["region"]), format.value))
    elif format is Format.json:
        print(grids.as_json(result))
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
