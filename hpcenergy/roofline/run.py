"""Starting the worker as a recorded job."""

from __future__ import annotations

import contextlib
import importlib.util
import subprocess
import time

from hpcenergy.errors import Error
from hpcenergy.model.options import Options
from hpcenergy.roofline.gpu import NO_CUPY
from hpcenergy.roofline.plan import Plan
from hpcenergy.system.installation import own_environment, python_module
from hpcenergy.wrapper import launch


def prepare(launcher: list[str], plan: Plan, options: Options) -> launch.Prepared:
    """Prepare the launch of the worker as a recorded job."""
    if plan.on == "gpu" and importlib.util.find_spec("cupy") is None:
        raise Error(NO_CUPY)
    worker = python_module("hpcenergy.roofline.worker", *plan.words())
    return launch.prepare([*launcher, *worker], options)


def record(prepared: launch.Prepared) -> int:
    """Run the worker, and return its exit status as a shell gives it."""
    process = subprocess.Popen(prepared.command, stdin=subprocess.DEVNULL, env=own_environment())
    while process.returncode is None:
        # The terminal sends Ctrl-C to the job too. What it has measured by then is worth keeping.
        with contextlib.suppress(KeyboardInterrupt):
            process.wait()
    code = process.returncode
    status = code if code >= 0 else 128 - code
    prepared.spool.note_exit(exit_code=status, interrupted=code < 0, end_epoch_ns=time.time_ns())
    return status
