"""hpcenergy roofline."""

from __future__ import annotations

import importlib.util
from enum import Enum
from typing import TYPE_CHECKING, Annotated, cast

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.doctor import Format
from hpcenergy.cli.record import typed
from hpcenergy.cli.supervised_job import merge_and_tell, say_what_moved
from hpcenergy.errors import Error
from hpcenergy.model.options import Options
from hpcenergy.system import output_files
from hpcenergy.system.installation import python_module
from hpcenergy.wrapper import launch
from hpcenergy.wrapper.launchers.launch_line import launcher_kind
from hpcenergy.wrapper.ranks import own_rank

if TYPE_CHECKING:
    from hpcenergy.roofline.plan import Plan

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.001, 60
_FOR_MEASURING = ("on", "precision", "memory", "data", "seconds", "output")
_NOT_BEFORE = {
    "output": ("-o before roofline names a job's file", "put it after roofline"),
    "no_merge": ("roofline needs its job file", "drop --no-merge"),
}


class On(str, Enum):
    gpu = "gpu"
    cpu = "cpu"
    both = "both"
    together = "together"


class Precision(str, Enum):
    fp64 = "fp64"
    fp32 = "fp32"


class Memory(str, Enum):
    device = "device"
    pinned = "pinned"
    managed = "managed"
    system = "system"


class Data(str, Enum):
    random = "random"
    zeros = "zeros"


def _measure(launcher: list[str], plan: Plan, options: Options) -> int:
    from hpcenergy.roofline.gpu import NO_CUPY

    if plan.on == "gpu" and importlib.util.find_spec("cupy") is None:
        raise Error(*NO_CUPY)
    prepared = launch.prepare(
        [*launcher, *python_module("hpcenergy.roofline.worker", *plan.words())], options
    )
    say_what_moved(prepared)
    # What it has measured by a Ctrl-C is worth keeping.
    status = launch.record_workload(prepared, waits_after_ctrl_c=True)
    if not prepared.spool.files():
        prepared.spool.remove([])
        raise Error(f"nothing was recorded, and the job ended with status {status}", "see its messages above")
    merge_and_tell(prepared.spool, options.output, quiet=True, keep=False)
    return status


def _show(path: str, place: str | None, format: Format) -> None:
    from hpcenergy.render.text import grids
    from hpcenergy.roofline import table
    from hpcenergy.roofline.read import roofline

    result = roofline(path, place=place)
    print(table.text(result) if format is Format.table else grids.as_json(result))


def roofline(
    context: typer.Context,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE | -- LAUNCHER]", show_default=False)
    ] = None,
    on: Annotated[
        On,
        typer.Option(
            help="'both' measures the GPU and the CPU in turn; 'together' also measures them at once."
        ),
    ] = On.both,
    precision: Annotated[list[Precision] | None, typer.Option(help="By default, both.")] = None,
    memory: Annotated[
        list[Memory] | None,
        typer.Option(help="The GPU's memory, device by default. May be repeated; together uses the first."),
    ] = None,
    data: Annotated[
        Data, typer.Option(help="With zeros, speed is higher and power lower than with real data.")
    ] = Data.random,
    seconds: Annotated[
        float | None, typer.Option(metavar="S", help="The length of a point: 1, or 2 without a GPU.")
    ] = None,
    place: Annotated[
        str | None, typer.Option(metavar="JOB", help="A job file whose regions to place on FILE's rooflines.")
    ] = None,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="The job file to write.")
    ] = "roofline.h5",
    format: Annotated[Format, typer.Option(help="The output format.")] = Format.table,
) -> None:
    """Map speed and power, from streaming to compute.

    \b
        hpcenergy roofline                              measure, in about 2 min
        hpcenergy roofline -- srun -n 4                 each rank its own GPU
        hpcenergy roofline roofline.h5 --place job.h5   show an earlier file

    A GPU needs CuPy, and several ranks need mpi4py. No clock or power limit is changed.
    """
    from hpcenergy.roofline.plan import Plan

    words = words or []
    before = set(typed(cast(typer.Context, context.parent)))
    for name in sorted(before & _NOT_BEFORE.keys()):
        raise Error(*_NOT_BEFORE[name])
    if words and not launcher_kind(words[0]):
        if len(words) > 1:
            raise Error(
                f"{words[0]} is not a known launcher", "give one file, or after -- a launcher such as srun"
            )
        for name in sorted(before | set(typed(context)).intersection(_FOR_MEASURING)):
            raise Error(f"--{name.replace('_', '-')} is for measuring", f"drop it to show {words[0]}")
        _show(words[0], place, format)
        return

    if place is not None:
        raise Error(
            "--place needs an earlier roofline", f"measure, then: hpcenergy roofline {output} --place JOB"
        )
    if seconds is not None and not _SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:
        raise Error(
            f"--seconds {seconds:g} is out of range", f"give {_SHORTEST_SECONDS} to {_LONGEST_SECONDS}"
        )
    if memory and on is On.cpu and set(memory) != {Memory.system}:
        raise Error("--memory chooses the GPU's memory", "drop it, or --on cpu")
    if not words and own_rank().size > 1:
        raise Error("roofline starts its own ranks", "write: hpcenergy roofline -- srun -n 4")
    options = context.obj.options._replace(output=output_files.expand(output))
    plan = Plan(
        on=on.value,
        precisions=tuple(dict.fromkeys(each.value for each in precision or Precision)),
        memories=tuple(dict.fromkeys(each.value for each in memory or [Memory.device])),
        data=data.value,
        seconds=seconds or 0.0,
        quiet=options.quiet,
    )
    if status := _measure(words, plan, options):
        say(
            f"the measurement ended with status {status}; any points that it finished are in {options.output}"
        )
        raise typer.Exit(status)
    _show(options.output, None, format)
