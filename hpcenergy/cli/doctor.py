"""hpcenergy doctor."""

from __future__ import annotations

import json
from enum import Enum
from typing import Annotated

import typer

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers.launch_line import launcher_kind
from hpcenergy.wrapper.rank_identity import place


class Format(str, Enum):
    table = "table"
    json = "json"


def doctor(
    context: typer.Context,
    launcher: Annotated[
        list[str] | None, typer.Argument(help="After --, a launcher to reach other nodes: srun -N 4")
    ] = None,
    format: Annotated[Format, typer.Option(help="The output format.")] = Format.table,
) -> None:
    """Show what can be measured here, what is estimated and why."""
    from hpcenergy.experiments.doctor import examine
    from hpcenergy.render.text import doctor_table, json_csv

    if launcher and not launcher_kind(launcher[0]):
        raise Error(f"{launcher[0]} is not a known launcher; write: {launcher[0]} ... hpcenergy doctor")
    rank = place()
    if not launcher and rank.local_rank:
        return  # One rank speaks for its node.
    report = examine(launcher or [], context.obj.options)
    if format is Format.table:
        print(
            doctor_table.text(report, with_versions=bool(launcher) or not rank.rank)
            + ("\n" if rank.size > 1 else "")
        )
    else:
        # Launchers interleave their ranks' lines, so there each node's report is one line.
        print(json.dumps(report) if rank.size > 1 and not launcher else json_csv.as_json(report))
