"""hpcenergy calibrate."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.doctor import Format
from hpcenergy.errors import Error
from hpcenergy.system import gpu_profiles


def calibrate(
    gpu: Annotated[
        int | None,
        typer.Option(metavar="N", help="The GPU, as nvidia-smi numbers it. By default, CUDA's first."),
    ] = None,
    format: Annotated[Format, typer.Option(help="The form of the output.")] = Format.table,
    force: Annotated[bool, typer.Option("--force", help="Go on even if the GPU is in use.")] = False,
    save_readings: Annotated[Path | None, typer.Option(hidden=True)] = None,
    from_readings: Annotated[Path | None, typer.Option(hidden=True)] = None,
    speed: Annotated[float, typer.Option(hidden=True, min=0.1)] = 1.0,
) -> None:
    """Measure how a GPU's power sensor responds, for later jobs (30 s)."""
    from hpcenergy.experiments.calibration.run import measure, profile_of
    from hpcenergy.render.text import calibration_table, json_csv

    gpu_profiles.check_writable()
    if from_readings:
        try:
            profile = profile_of(json.loads(from_readings.read_bytes()))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Error(f"cannot use {from_readings} ({error!r}); name a file of --save-readings") from None
    else:
        readings = measure(gpu, force, say, speed)
        if save_readings:
            try:
                save_readings.write_text(json.dumps(readings))
            except OSError as error:
                say(f"cannot write {save_readings}: {error.strerror}")
        profile = profile_of(readings)
    try:
        path, older = gpu_profiles.save(profile)
    finally:
        print(calibration_table.text(profile) if format is Format.table else json_csv.as_json(profile))
    say(f"saved {path}, which later jobs will use" + (f"; the earlier one is now {older}" if older else ""))
