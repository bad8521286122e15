"""Starting a recorded job. Whatever can be refused is refused here, before anything runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn, cast

from hpcenergy.errors import Error
from hpcenergy.model import option_values, secrets
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.options import Options, StoredOptions
from hpcenergy.store.spool import place
from hpcenergy.store.spool.folder import END_REQUEST, SpoolFolder
from hpcenergy.store.spool.format import SCRIPT_END
from hpcenergy.system import output_files, profiles, work
from hpcenergy.system.installation import own_environment, python_module
from hpcenergy.system.version import full_version
from hpcenergy.wrapper import allocation, ranks, rewrite, slurm_energy, supervise
from hpcenergy.wrapper.launchers import launch_line
from hpcenergy.wrapper.output_tap import Tap, reads_output
from hpcenergy.wrapper.ranks import Member
from hpcenergy.wrapper.shim_command import shim_settings
from hpcenergy.wrapper.shim_words import for_launcher, shim_word
from hpcenergy.wrapper.survey import Survey


class Prepared(NamedTuple):
    """A job that is ready to start."""

    command: list[str]
    options: Options
    spool: SpoolFolder
    #: The new name of an earlier output.
    moved_aside: str | None
    #: The working folder at the start.
    folder: str
    #: Set where a launcher has started hpcenergy once for each rank.
    member: Member | None = None
    #: What it runs. Of several members, only the first finds that out.
    survey: Survey | None = None


def check_runnable(command: list[str], what: str) -> None:
    if not command:
        raise Error("nothing to run", "name a program after --")
    name = command[0]
    if shutil.which(name):
        return
    if os.path.isfile(name) and os.access(name, os.X_OK):
        raise Error(f"{what} {name} is not on PATH", f"write ./{name}")
    if os.path.isfile(name):
        raise Error(f"{what} {name} is not executable", "run chmod +x on it, or name its interpreter first")
    raise Error(f"{what} {name} was not found", "check the name, or load its module")


def _check_output(path: str, spool: str | None, command: list[str]) -> None:
    output_files.check_writable(path)
    real = os.path.realpath(path)
    if spool and os.path.commonpath([real, os.path.realpath(spool)]) == real:
        raise Error(f"the spool would take the place of the output {path}", "give --spool another name")
    if output_files.job_file_header(path) and real in map(os.path.realpath, command):
        raise Error(f"the job itself names {path}, which would be moved aside", "give -o another name")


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
        "versions": {"hpcenergy": full_version(), "python": sys.version.split()[0]},
        # Under exec the other ranks are already running, so it is too late to refuse.
        "profiles": profiles.GPU_FILES.load(skip_damaged=launcher == "exec"),
    }
    if marks := work.log_marks(options.work_from, "/proc/self/fd/1"):
        job["log_marks"] = marks
    stored = {name: getattr(options, name) for name in StoredOptions.__annotations__}
    return secrets.mask_job(job | cast(JobMetadata, stored))


def with_codes_expanded(options: Options) -> Options:
    """Expand Slurm's codes in each option that names a file, and give each log its full path."""
    expand = output_files.expand
    return options._replace(
        output=expand(options.output),
        spool=options.spool and expand(options.spool),
        phase_log=options.phase_log and os.path.abspath(expand(options.phase_log)),
        work_from=options.work_from and os.path.abspath(expand(options.work_from)),
    )


def _check(command: list[str], options: Options, launcher: str | None) -> launch_line.LaunchLine | None:
    check_runnable(command, "the launcher" if launcher else "the program")
    line = launch_line.parse(command) if launcher else None
    if line:
        line.check_programs()
    _check_output(options.output, options.spool, command)
    profiles.CPU_FILES.load()  # to refuse a damaged one
    if options.sensors and runs_here(command, launcher):
        check_sensors(options)
    if options.cupti and not os.path.exists(options.cupti) and runs_here(command, launcher):
        raise Error(
            f"--cupti {options.cupti} does not exist", "give the path of libcupti.so, or of its folder"
        )
    return line


def _free_output(output: str, member: Member | None) -> str | None:
    """Move an earlier job file aside now, or after a kill it would pass for this job's."""
    try:
        header = output_files.job_file_header(output)
        if header and not (member and member.launch.encode() in header):
            return output_files.move_aside(output)
        return None
    except OSError as error:  # Another user's file in a sticky folder, for one.
        raise Error(f"cannot move {output} aside: {error.strerror}", "give -o another name") from None


def prepare(
    command: list[str],
    options: Options,
    shown: list[str] | None = None,
    member: Member | None = None,
    survey: Survey | None = None,
) -> Prepared:
    """Check a launch line, create its spool, wrap it, and move an earlier output aside.

    ``shown`` is the command that the summary gives, if that is another.
    """
    run = os.urandom(6).hex()
    launcher = launch_line.launcher_kind(command[0]) if command else None
    line, member = _check(command, options, launcher), None if launcher else member
    job = _description(shown or command, options, run, launcher or "none")
    if member:
        spool, is_first = ranks.join_spool(options.output, job, member, options.spool)
        run = spool.job().get("run", run)
        spool.note_printed({"begin_epoch_ns": job["begin_epoch_ns"]})
    else:
        spool = SpoolFolder(options.spool or place.choose(options.output, run, (shown or command)[0]))
        if spool.exists():
            raise Error(
                f"the spool {spool.path} holds another run", "merge it first, or give --spool a new folder"
            )
        spool.create(job)
        is_first = True
    settings = shim_settings(options, run, spool.path, None if line or member else run)
    if reads_output(options):
        settings.append(shim_word("outputs", spool.outputs_folder))
    try:
        if is_first:
            spool.note_wrapper()
            if options.replay:
                spool.add_launch_file(END_REQUEST, "")
            if not line:
                spool.add_launch_file(SCRIPT_END, "")
        if line:
            wrapped = rewrite.wrapped(line, settings)
        else:
            names = [shim_word("name", os.path.basename(shown[0]))] if shown else []
            wrapped = for_launcher([*settings, *names], "exec" if member else "none") + command
        moved_aside = _free_output(options.output, member) if is_first else None
    except Error:
        if not member:
            spool.remove([])
        raise
    if is_first:
        survey = survey or Survey(command)
        spool.note_provenance(survey.result(has_ended=False))
    return Prepared(wrapped, options, spool, moved_aside, os.getcwd(), member, survey)


def find_again(prepared: Prepared) -> None:
    """Go to where the job file belongs, since the job may have moved, removed or replaced its own folder."""
    options = prepared.options
    with contextlib.suppress(OSError):
        try:
            os.getcwd()
        except FileNotFoundError:
            os.makedirs(prepared.folder, exist_ok=True)
        os.chdir(prepared.folder)
    output_files.make_folder_of(options.output)
    if prepared.spool.is_exposed and not options.spool:
        with contextlib.suppress(OSError):
            folder = os.path.abspath(os.path.dirname(options.output))
            prepared.spool.path = os.path.join(folder, os.path.basename(prepared.spool.path))


def _run(prepared: Prepared, started: Callable[[], None]) -> tuple[supervise.Outcome, bool]:
    options, spool, member = prepared.options, prepared.spool, prepared.member
    job, accounting = spool.job(), slurm_energy.Accounting(spool)
    is_under_slurm = "SLURM_JOB_ID" in os.environ or job.get("launcher") == "srun"
    asks_slurm = is_under_slurm and option_values.parse_sensors(job.get("sensors")).asks_slurm
    tap = Tap(spool, options)

    def on_start() -> None:
        tap.job_has_started()
        started()  # It may fork, so it comes before any thread.
        tap.stand_by()
        if asks_slurm and not (member and member.rank):
            accounting.start()

    try:
        outcome = supervise.run(
            prepared.command, spool.requested_status if job.get("replay") else None, on_start, tap.stand_ins
        )
    except Error:  # The job never started.
        if not member:
            spool.remove([])
        raise
    ending = outcome.as_metadata()
    find_again(prepared)
    if not member:
        spool.note_exit(**ending)
        if job.get("launcher") == "none" and spool.has_job():
            with contextlib.suppress(Error):
                spool.add_launch_file(SCRIPT_END, str(ending["end_epoch_ns"]))
    if prepared.survey:
        spool.note_provenance(prepared.survey.result(has_ended=True))
    tap.stop(is_hurried=outcome.interrupted)
    accounting.stop(is_hurried=outcome.interrupted)
    return outcome, not member or ranks.leave_spool(spool, member, ending, closes=options.merge)


def record(
    prepared: Prepared, warn: Callable[[str], None], started: Callable[[], None]
) -> tuple[supervise.Outcome, bool]:
    """Run a prepared job, and write to its spool how it ended. Also tell whether we are to merge it."""
    if not prepared.options.allocation:
        return _run(prepared, started)
    job = prepared.spool.job()
    # By this name a step's sampler finds the watcher on its node.
    watching = allocation.Watchers(shim_settings(prepared.options, job["run"] + "w", prepared.spool.path))
    if watching.trouble:
        warn(f"not every node is watched, so --scope allocation will be incomplete ({watching.trouble})")
    with contextlib.suppress(Error):
        prepared.spool.create(job | {"watched_from_ns": time.time_ns()})
    result = _run(prepared, started)
    watching.stop()
    return result


def record_workload(prepared: Prepared, waits_after_ctrl_c: bool = False) -> int:
    """Run a prepared module of our own, write to its spool how it ended, and return its exit status."""
    process = subprocess.Popen(prepared.command, stdin=subprocess.DEVNULL, env=own_environment())
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:  # The terminal has sent it to the workload too.
            if not waits_after_ctrl_c:
                process.kill()
                raise
    outcome = supervise.Outcome(process.returncode, interrupted=False)
    prepared.spool.note_exit(**outcome.as_metadata())
    return outcome.status


#: Launches into one spool that differ in any of these are different jobs.
_OF_ONE_JOB = "label", "tags", "work", "work_unit", "work_pattern", "work_from"


def _spool_for(job: JobMetadata, given: SpoolFolder) -> SpoolFolder:
    """Choose between the given spool and a folder in it. Nothing is moved, so all ranks choose alike."""

    def name_of(one: JobMetadata) -> str:
        facts = json.dumps([one.get(key) or None for key in _OF_ONE_JOB], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:12]

    earlier, own = given.job(), given.other_run(name_of(job))
    is_same_launch = "exec_launch" in job and job["exec_launch"] == earlier.get("exec_launch")
    is_other = earlier and name_of(earlier) != name_of(job) and not is_same_launch
    return own if is_other or own.exists() else given


def become_rank(command: list[str], options: Options) -> NoReturn:
    """Replace this process with one recorded rank, for a launcher that starts us once per rank.

    The ranks find each other by the spool's path.
    """
    if not options.spool:
        raise Error("exec needs --spool DIR, a folder that every node sees", "merge that folder afterwards")
    check_runnable(command, "the program")
    job = _description(command, options, os.urandom(6).hex(), "exec")
    member = None
    with contextlib.suppress(Error, OSError, subprocess.SubprocessError):
        if member := ranks.member():
            job["exec_launch"] = member.launch
    spool = _spool_for(job, SpoolFolder(options.spool))
    spool.note_launch()
    if not spool.has_job():
        # The other ranks are already running. The shim says what is missing, and runs this one bare.
        with contextlib.suppress(Error):
            spool.create(job)
    if not (member and member.rank) and "provenance" not in spool.job():
        spool.note_provenance(Survey(command).result(has_ended=False))
    run = hashlib.sha256(os.fsencode(os.path.realpath(spool.path))).hexdigest()[:12]
    supervise.become(for_launcher(shim_settings(options, run, spool.path), "exec") + command)


_PATIENCE_SECONDS = 20
_HOST_OPTIONS = {"h", "host", "hosts", "hostfile", "machinefile", "f"}


def names_hosts(command: list[str]) -> bool:
    """Tell whether a launch line has an option that lists the hosts to run on."""
    return any(
        w.startswith("-") and w.lstrip("-").partition("=")[0].lower() in _HOST_OPTIONS for w in command
    )


def runs_here(command: list[str], launcher: str | None) -> bool:
    """Tell whether this machine is one of the job's. A login node says nothing of the compute nodes."""
    if launcher is None or "SLURMD_NODENAME" in os.environ:
        return True
    return launcher == "mpirun" and "SLURM_JOB_ID" not in os.environ and not names_hosts(command)


def check_sensors(options: Options) -> None:
    """Raise Error if a source that --sensors names cannot be read on this machine."""
    asked = option_values.parse_sensors(options.sensors)
    for source in asked.required:
        # In a process of its own, since a vendor's library may crash or hang.
        command = python_module(__name__, source, options.sysfs)
        try:
            answer = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=own_environment(),
                timeout=_PATIENCE_SECONDS,
            )
            domains, reason = json.loads(answer.stdout.splitlines()[-1])
        except (subprocess.TimeoutExpired, ValueError, IndexError):
            domains, reason = [], "its library crashed or hung"
        lacking = [
            domain for domain, name in asked.for_domain.items() if name == source and domain not in domains
        ]
        if not domains:
            cause = f"cannot be read: {reason}" if reason else "is not on this machine"
            raise Error(f"--sensors asks for {source}, which {cause}", "hpcenergy doctor lists what is here")
        if lacking:
            raise Error(f"{source} has no {lacking[0]} sensor here", "hpcenergy doctor lists what is here")


if __name__ == "__main__":
    from hpcenergy.sensors import registry
    from hpcenergy.sensors.machine import Machine

    found = registry.probe(sys.argv[1], Machine(sys.argv[2]))
    offered = [sensor.domain for reader in found.readers for sensor in reader.sensors]
    print("\n" + json.dumps([offered, found.problems[0].reason if found.problems else ""]), flush=True)
    os._exit(0)
