"""Starting a recorded job. Whatever can be refused is refused here, before anything runs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import time
from typing import NamedTuple, NoReturn

import hpcenergy
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.spool import folder as spool_folder
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.system import gpu_profiles, output_files
from hpcenergy.wrapper import preflight, supervise
from hpcenergy.wrapper.launchers import bcast, launch_line
from hpcenergy.wrapper.launchers.multi_prog import MultiProg
from hpcenergy.wrapper.options import Options
from hpcenergy.wrapper.shim_command import shim_command


class Prepared(NamedTuple):
    """A job that is ready to start."""

    command: list[str]
    spool: SpoolFolder
    #: The new name of an earlier output.
    moved_aside: str | None


def _check_runnable(command: list[str], what: str) -> None:
    if not command:
        raise Error("nothing to run; name a program after --")
    name = command[0]
    if shutil.which(name):
        return
    if os.path.isfile(name) and os.access(name, os.X_OK):
        raise Error(f"{what} {name} is not on PATH; write ./{name}")
    if os.path.isfile(name):
        raise Error(f"{what} {name} is not executable; run chmod +x on it, or name its interpreter first")
    raise Error(f"{what} {name} was not found; check the name, or load its module")


def _check_output(path: str, spool: SpoolFolder, command: list[str]) -> None:
    output_files.check_writable(path)
    real = os.path.realpath(path)
    if os.path.commonpath([real, os.path.realpath(spool.path)]) == real:
        raise Error(f"the spool would take the place of the output {path}; give --spool another name")
    if os.path.exists(path) and real in map(os.path.realpath, command):
        raise Error(f"the job itself names {path}, which would be moved aside; give -o another name")


def _description(command: list[str], options: Options, run: str, launcher: str) -> JobMetadata:
    """Collect the job's metadata at its start. It never holds the environment, where secrets live."""
    return {
        "run": run,
        "command": command,
        "launcher": launcher,
        "output": os.path.abspath(options.output),
        "begin_epoch_ns": time.time_ns(),
        "versions": {"hpcenergy": hpcenergy.__version__, "python": sys.version.split()[0]},
        # Under exec the other ranks are already running, so it is too late to refuse.
        "profiles": gpu_profiles.load(skip_damaged=launcher == "exec"),
        "label": options.label,
        "work": options.work,
        "work_unit": options.work_unit,
        "gpus": options.gpus,
        "sensors": options.sensors,
        "kernels": options.kernels,
        "all_kernels": options.all_kernels,
        "replay": options.replay is not None,
        "spaced": options.spaced,
        "mpi": options.mpi,
        "roctx": options.roctx,
        "sync": options.sync,
        "fence": options.fence,
        "max_events": options.max_events,
        "old_kokkos": options.old_kokkos,
    }


def _wrapped(line: launch_line.LaunchLine, options: Options, run: str, spool: SpoolFolder) -> list[str]:
    """Rewrite a launch line so that every rank starts through the shim."""
    shim = shim_command(options, run, spool.path, line.kind, line.search_path, line.search_first)
    program = line.programs[0][0]
    if line.is_multi_prog:
        config = MultiProg(program)
        names = launch_line.program_names(config.programs)
        brief = [
            shim[0],
            "--from=" + spool.add_launch_file("settings", "".join(f"{word}\0" for word in shim[1:-1])),
            "--",
        ]
        text = config.wrapped(
            lambda number: [*line.job_name_repair(shim), *launch_line.named(brief, names[number])]
        )
        return line.with_program([spool.add_launch_file("programs", text)])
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


def prepare(command: list[str], options: Options) -> Prepared:
    """Check a launch line, create its spool, wrap it, and move an earlier output aside."""
    run = os.urandom(6).hex()
    spool = SpoolFolder(options.spool or spool_folder.default_path(options.output, run))
    launcher = launch_line.launcher_kind(command[0]) if command else None
    _check_runnable(command, "the launcher" if launcher else "the program")
    line = launch_line.parse(command) if launcher else None
    if line:
        line.check_programs()
    _check_output(options.output, spool, command)
    if options.sensors and preflight.runs_here(command, launcher):
        preflight.check_sensors(options)
    if options.cupti and not os.path.exists(options.cupti) and preflight.runs_here(command, launcher):
        raise Error(f"--cupti {options.cupti} does not exist; give the path of libcupti.so, or of its folder")
    if spool.exists():
        raise Error(f"the spool {spool.path} holds another run; merge it first, or give --spool a new folder")
    spool.create(_description(command, options, run, launcher or "none"))
    try:
        if options.replay:
            spool.add_launch_file(spool_folder.END_REQUEST, "")
        wrapped = (
            _wrapped(line, options, run, spool)
            if line
            else shim_command(options, run, spool.path, "none") + command
        )
    except Error:
        spool.remove()
        raise
    try:
        # Now and not only at the end, or after a kill the old file would pass for this job's.
        return Prepared(wrapped, spool, output_files.move_aside(options.output))
    except OSError as error:  # Another user's file in a sticky folder, for one.
        spool.remove()
        raise Error(f"cannot move {options.output} aside: {error.strerror}; give -o another name") from None


def record(prepared: Prepared) -> supervise.Outcome:
    """Run a prepared job, and write to its spool how it ended."""
    may_end = prepared.spool.job().get("replay")
    outcome = supervise.run(prepared.command, prepared.spool.requested_status if may_end else None)
    prepared.spool.note_exit(
        exit_code=outcome.code if outcome.code >= 0 else 128 - outcome.code,
        interrupted=outcome.interrupted or outcome.code < 0,
        end_epoch_ns=time.time_ns(),
    )
    return outcome


def become_rank(command: list[str], options: Options) -> NoReturn:
    """Replace this process with one recorded rank, for a launcher that starts us once per rank.

    The ranks find each other by the spool's path.
    """
    if not options.spool:
        raise Error("exec needs --spool DIR, a folder that every node sees; merge that folder afterwards")
    _check_runnable(command, "the program")
    spool = SpoolFolder(options.spool)
    if not spool.has_job():
        # The other ranks are already running. The shim says what is missing, and runs this one bare.
        with contextlib.suppress(Error):
            spool.create(_description(command, options, os.urandom(6).hex(), "exec"))
    run = hashlib.sha256(os.fsencode(os.path.realpath(spool.path))).hexdigest()[:12]
    supervise.become(shim_command(options, run, spool.path, "exec") + command)
