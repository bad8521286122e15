"""hpcenergy doctor and hpcenergy calibrate, which measure the machine itself."""

from __future__ import annotations

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from hpcenergy.cli.console import say
from hpcenergy.errors import Error
from hpcenergy.system import profiles
from hpcenergy.wrapper.launchers.launch_line import launcher_kind
from hpcenergy.wrapper.ranks import own_rank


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
    """Show what is measured or estimated here, and why."""
    from hpcenergy.experiments.doctor import examine
    from hpcenergy.render.text import grids, machine_tables

    if launcher and not launcher_kind(launcher[0]):
        raise Error(f"{launcher[0]} is not a known launcher", f"write: {launcher[0]} ... hpcenergy doctor")
    rank = own_rank()
    if not launcher and rank.local_rank:
        return  # One rank speaks for its node.
    report = examine(launcher or [], context.obj.options)
    if format is Format.table:
        print(
            machine_tables.doctor_text(report, with_versions=bool(launcher) or not rank.rank)
            + ("\n" if rank.size > 1 else "")
        )
    else:
        # Launchers interleave their ranks' lines, so there each node's report is one line.
        print(json.dumps(report) if rank.size > 1 and not launcher else grids.as_json(report))


def _saved(path: str, older: str | None) -> None:
    say(f"saved {path}, which later jobs will use" + (f"; the earlier one is now {older}" if older else ""))


def _calibrate_cpu(sysfs: str, format: Format, force: bool, speed: float) -> None:
    from hpcenergy.experiments.calibration.cpu import measure
    from hpcenergy.render.text import grids, machine_tables

    profiles.CPU_FILES.check_writable()
    profile = measure(sysfs, force, say, speed)
    print(machine_tables.cpu_text(profile) if format is Format.table else grids.as_json(profile))
    _saved(*profiles.CPU_FILES.save(profile))
    say("for all users' jobs, copy it to /etc/hpcenergy/profiles/cpu/ on the nodes where jobs are launched")


def calibrate(
    context: typer.Context,
    gpu: Annotated[
        int | None,
        typer.Option(metavar="N", help="The GPU, as nvidia-smi numbers it. By default, CUDA's first."),
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Measure the CPU's and RAM's power, for jobs that cannot read it.")
    ] = False,
    format: Annotated[Format, typer.Option(help="The output format.")] = Format.table,
    force: Annotated[bool, typer.Option("--force", help="Continue even if the hardware is in use.")] = False,
    save_readings: Annotated[Path | None, typer.Option(hidden=True)] = None,
    from_readings: Annotated[Path | None, typer.Option(hidden=True)] = None,
    speed: Annotated[float, typer.Option(hidden=True, min=0.1)] = 1.0,
) -> None:
    """Measure a GPU sensor's response, or a CPU's power.

    Later jobs use the result.
    """
    if cpu:
        if gpu is not None:
            raise Error("--cpu and --gpu are two calibrations", "run one after the other")
        _calibrate_cpu(context.obj.options.sysfs, format, force, speed)
        return

    from hpcenergy.experiments.calibration.gpu import measure, profile_of
    from hpcenergy.render.text import grids, machine_tables

    profiles.GPU_FILES.check_writable()
    if from_readings:
        try:
            profile = profile_of(json.loads(from_readings.read_bytes()))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Error(f"cannot use {from_readings} ({error!r})", "name a file of --save-readings") from None
    else:
        readings = measure(gpu, force, say, speed)
        if save_readings:
            try:
                save_readings.write_text(json.dumps(readings))
            except OSError as error:
                say(f"cannot write {save_readings}: {error.strerror}")
        profile = profile_of(readings)
    try:
        path, older = profiles.GPU_FILES.save(profile)
    finally:
        print(machine_tables.gpu_text(profile) if format is Format.table else grids.as_json(profile))
    _saved(path, older)
