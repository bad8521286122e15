"""Rewriting a launch line so that every rank starts through the shim."""

from __future__ import annotations

import os

from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.wrapper.launchers import bcast, launch_line
from hpcenergy.wrapper.launchers.multi_prog import MultiProg
from hpcenergy.wrapper.shim_words import for_launcher, shim_value, shim_word


def wrapped(line: launch_line.LaunchLine, settings: list[str]) -> list[str]:
    """Return the line to execute. ``settings`` are the shim and the words that all ranks share."""
    run, spool = shim_value(settings, "run"), SpoolFolder(shim_value(settings, "spool"))
    shim = for_launcher(settings, line.kind, line.search_path, line.search_first)
    program = line.programs[0][0]
    if line.is_multi_prog:
        config = MultiProg(program)
        names = launch_line.program_names(config.programs)
        stored = spool.add_launch_file(f"{run}-settings", "".join(f"{word}\0" for word in shim[1:-1]))
        brief = [shim[0], shim_word("from", stored), "--"]
        text = config.wrapped(
            lambda number: [*line.job_name_repair(shim), *launch_line.named(brief, names[number])]
        )
        return line.with_program([spool.add_launch_file(f"{run}-programs", text)])
    if line.bcast is not None:
        place = bcast.destination(program, line.bcast, run)
        bcast.ship(line.launcher, program, place, line.compresses)
        shim = launch_line.named(shim, os.path.basename(program))
        # srun must not be told again, or it would ship the shim.
        return [
            "/usr/bin/env",
            "-u",
            "SLURM_BCAST",
            *line.with_program([*line.job_name_repair(shim), *shim, place]),
        ]
    return line.wrapped(shim, launch_line.program_names(line.programs) if len(line.programs) > 1 else [])
