"""Starting a recorded job. Whatever can be refused is refused here, before anything runs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import hpcenergy
from hpcenergy.errors import Error
from hpcenergy.model import secrets, sensor_selection
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.spool import folder as spool_folder
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.system import cpu_profiles, gpu_profiles, output_files
from hpcenergy.wrapper import allocation, preflight, rewrite, slurm_energy, supervise, watchers
from hpcenergy.wrapper.launchers import launch_line
from hpcenergy.wrapper.options import DEFAULT_OUTPUT, Options
from hpcenergy.wrapper.output_tap import Tap
from hpcenergy.wrapper.shim_command import shim_settings
from hpcenergy.wrapper.shim_words import for_launcher, shim_word


class Prepared(NamedTuple):
    """A job that is ready to start."""

    command: list[str]
    spool: SpoolFolder
    #: The new name of an earlier output.
    moved_aside: str | None


def check_runnable(command: list[str], what: str) -> None:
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
    job: JobMetadata = {
        "run": run,
        "command": command,
        "launcher": launcher,
        "output": os.path.abspath(options.output),
        "slurm": allocation.slurm_ids(),
        "allocated_hosts": allocation.hostlist(),
        "begin_epoch_ns": time.time_ns(),
        "versions": {"hpcenergy": hpcenergy.__version__, "python": sys.version.split()[0]},
        # Under exec the other ranks are already running, so it is too late to refuse.
        "profiles": gpu_profiles.FILES.load(skip_damaged=launcher == "exec"),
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
        "tags": options.tags,
        "swept": options.swept,
        "factors": options.factors,
        "phases": options.phases,
        "phase_log": options.phase_log,
        "work_from": options.work_from,
        "work_pattern": options.work_pattern,
        "work_sum": options.work_sum,
    }
    return secrets.mask_job(job)


def own_output(output: str) -> str:
    """Return the job file's name, which for an array's task is one of its own if the user gave none."""
    is_shared = output == DEFAULT_OUTPUT and "SLURM_ARRAY_TASK_ID" in os.environ
    return output_files.expand("job-%A_%a.h5") if is_shared else output


def prepare(command: list[str], options: Options, shown: list[str] | None = None) -> Prepared:
    """Check a launch line, create its spool, wrap it, and move an earlier output aside.

    ``shown`` is the command that the summary gives, if that is another.
    """
    run, output = os.urandom(6).hex(), own_output(options.output)
    spool = SpoolFolder(options.spool or spool_folder.default_path(options.output, run))
    launcher = launch_line.launcher_kind(command[0]) if command else None
    check_runnable(command, "the launcher" if launcher else "the program")
    line = launch_line.parse(command) if launcher else None
    if line:
        line.check_programs()
    _check_output(options.output, spool, command)
    cpu_profiles.FILES.load()  # to refuse a damaged one
    if options.allocation:
        watchers.check_possible()
    if options.sensors and preflight.runs_here(command, launcher):
        preflight.check_sensors(options)
    if options.cupti and not os.path.exists(options.cupti) and preflight.runs_here(command, launcher):
        raise Error(f"--cupti {options.cupti} does not exist; give the path of libcupti.so, or of its folder")
    if spool.exists():
        raise Error(f"the spool {spool.path} holds another run; merge it first, or give --spool a new folder")
    job = _description(shown or command, options, run, launcher or "none")
    if output != options.output:
        job |= {"output": os.path.abspath(output), "shared_output": job["output"]}
    spool.create(job)
    settings = shim_settings(options, run, spool.path)
    try:
        if options.replay:
            spool.add_launch_file(spool_folder.END_REQUEST, "")
        if line:
            wrapped = rewrite.wrapped(line, settings)
        else:
            name = [shim_word("name", os.path.basename(shown[0]))] if shown else []
            wrapped = for_launcher([*settings, *name], "none") + command
    except Error:
        spool.remove()
        raise
    try:
        # Now and not only at the end, or after a kill the old file would pass for this job's.
        if output != options.output:
            output_files.free_shared_name(options.output)
        moved_aside = output_files.move_aside(output)
    except OSError as error:  # Another user's file in a sticky folder, for one.
        spool.remove()
        raise Error(f"cannot move {output} aside: {error.strerror}; give -o another name") from None
    return Prepared(wrapped, spool, moved_aside)


def record(
    prepared: Prepared, options: Options, started: Callable[[], None] = lambda: None
) -> supervise.Outcome:
    """Run a prepared job, and write to its spool how it ended."""
    job, accounting = prepared.spool.job(), slurm_energy.Accounting(prepared.spool)
    is_under_slurm = "SLURM_JOB_ID" in os.environ or job.get("launcher") == "srun"
    asks_slurm = is_under_slurm and sensor_selection.parse(job.get("sensors")).asks_slurm
    tap = Tap(prepared.spool, options)

    def on_start() -> None:
        tap.job_has_started()
        started()  # It may fork, so it comes before any thread.
        if asks_slurm:
            accounting.start()

    try:
        outcome = supervise.run(
            prepared.command,
            prepared.spool.requested_status if job.get("replay") else None,
            on_start,
            tap.stdout,
        )
    except Error:  # The job never started.
        prepared.spool.remove()
        raise
    prepared.spool.note_exit(
        exit_code=outcome.code if outcome.code >= 0 else 128 - outcome.code,
        interrupted=outcome.interrupted or outcome.code < 0,
        end_epoch_ns=time.time_ns(),
    )
    tap.stop()
    accounting.stop(is_hurried=outcome.interrupted)
    return outcome


def record_allocation(prepared: Prepared, options: Options, warn: Callable[[str], None]) -> supervise.Outcome:
    """Do the same, with a watcher on each of the Slurm job's nodes."""
    job = prepared.spool.job()
    watching = watchers.Watchers(shim_settings(options, os.urandom(6).hex(), prepared.spool.path))
    if watching.trouble:
        warn(f"not every node is watched, so --scope allocation will be incomplete ({watching.trouble})")
    with contextlib.suppress(Error):
        prepared.spool.create(job | {"watched_from_ns": time.time_ns()})
    outcome = record(prepared, options)
    watching.stop()
    return outcome


def become_rank(command: list[str], options: Options) -> NoReturn:
    """Replace this process with one recorded rank, for a launcher that starts us once per rank.

    The ranks find each other by the spool's path.
    """
    if not options.spool:
        raise Error("exec needs --spool DIR, a folder that every node sees; merge that folder afterwards")
    check_runnable(command, "the program")
    spool = SpoolFolder(options.spool)
    if not spool.has_job():
        # The other ranks are already running. The shim says what is missing, and runs this one bare.
        with contextlib.suppress(Error):
            spool.create(_description(command, options, os.urandom(6).hex(), "exec"))
    run = hashlib.sha256(os.fsencode(os.path.realpath(spool.path))).hexdigest()[:12]
    supervise.become(for_launcher(shim_settings(options, run, spool.path), "exec") + command)
