"""srun --bcast, which would ship the shim in place of the program. sbcast ships the program instead."""

from __future__ import annotations

import os
import shutil
import subprocess

from hpcenergy.errors import Error
from hpcenergy.wrapper import caller_state


def destination(program: str, given: str, run: str) -> str:
    """Choose the path that the program is shipped to.

    srun's own default has each node's name in it, which a launch line cannot have.
    """
    name = os.path.basename(program)
    if not given:
        return f"/tmp/slurm_bcast_{os.environ['SLURM_JOB_ID']}.{run}_{name}"
    if given.endswith("/"):
        given += f"slurm_bcast_{os.environ['SLURM_JOB_ID']}_{name}"
    return os.path.abspath(given)


def ship(srun: str, program: str, place: str, compress: bool) -> None:
    """Copy the program to this place on every node, with the sbcast that lies beside srun."""
    source = shutil.which(program) or program
    sbcast = shutil.which("sbcast", path=os.path.dirname(shutil.which(srun) or "")) or "sbcast"
    options = ["--force", "--compress"] if compress else ["--force"]
    command = [sbcast, *options, source, place]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=caller_state.environment()
        )
        cause = (
            done.returncode
            and (done.stderr.decode(errors="replace").strip().splitlines() or ["it failed"])[-1]
        )
    except OSError as error:
        cause = error.strerror or "it did not start"
    if cause:
        raise Error(f"sbcast could not ship {program} to {place} ({cause}); give --bcast another destination")
