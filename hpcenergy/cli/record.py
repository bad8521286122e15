"""The recording options, and the commands that record."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any, NoReturn

import typer

import hpcenergy
from hpcenergy.cli.console import say
from hpcenergy.cli.reading import Matches
from hpcenergy.cli.supervised_job import record_and_merge
from hpcenergy.errors import Error
from hpcenergy.model import option_values
from hpcenergy.model.option_values import parse_gpus, parse_pairs
from hpcenergy.system import output_files
from hpcenergy.system.work import compiled, parse_work
from hpcenergy.wrapper import allocation, inside_launcher, launch, sbatch, supervise
from hpcenergy.wrapper.options import DEFAULT_MAX_EVENTS, DEFAULT_OUTPUT, Options, ReplayOptions

#: The commands to which the recording options apply.
RECORDING_COMMANDS = {"run", "exec", "doctor", "roofline", "study"}
#: A replay can change a program's results, so no variable and no settings file may ask for one.
COMMAND_LINE_ONLY = {"replay", "replay-exit", "replay-after", "replay-skip"}
#: What the rank file has room for.
_MOST_SKIPS, _SKIP_BYTES = 32, 126


@dataclass
class Request:
    """The job's own words, and how to record it."""

    command: list[str]
    tdp_table: dict[str, float] = field(default_factory=dict)
    options: Options = field(default_factory=Options)


class Fence(str, Enum):
    auto = "auto"
    always = "always"
    never = "never"


def _option(name: str, text: str, *short: str, **more: Any) -> Any:
    variable = None if name in COMMAND_LINE_ONLY else "HPCENERGY_" + name.upper().replace("-", "_")
    return typer.Option(*short, f"--{name}", help=text, envvar=variable, show_envvar=False, **more)


def _pairs(context: typer.Context, name: str, example: str) -> dict[str, str]:
    """Read a repeated NAME=VALUE option. Its variable has one on each line, as a value may hold spaces."""
    given, source = context.params[name] or [], context.get_parameter_source(name)
    if source and source.name == "ENVIRONMENT":
        given = [line for line in os.environ[f"HPCENERGY_{name.upper()}"].splitlines() if line]
    return parse_pairs(given, f"--{name}", example)


def _watts(value: float | None, option: str) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise Error(f"{option} {value:g} is not a power; give positive watts")
    return value


def _replay(is_on: bool, ends: bool, after: float | None, skips: list[str]) -> ReplayOptions | None:
    if not is_on:
        if ends or after is not None or skips:
            raise Error("--replay-exit, --replay-after and --replay-skip go with --replay; add that")
        return None
    if after is not None and not 0 <= after < 1e8:
        raise Error(f"--replay-after {after:g} is not a time; give seconds from the start, such as 120")
    if len(skips) > _MOST_SKIPS or not all(0 < len(os.fsencode(text)) <= _SKIP_BYTES for text in skips):
        raise Error(
            f"--replay-skip takes up to {_MOST_SKIPS} texts of 1 to {_SKIP_BYTES} characters; "
            "give a part of each kernel's name"
        )
    return ReplayOptions(ends, after or 0.0, tuple(skips))


def _check_patterns(
    command: str,
    phases: dict[str, str],
    phase_log: str | None,
    work: str | None,
    log: str | None,
    pattern: str | None,
) -> None:
    for name, text in phases.items():
        compiled(text, f"--phase {name}")
    if phase_log and not phases:
        raise Error("--phase-log names the log for --phase; add --phase NAME=REGEX")
    if pattern is not None:
        compiled(pattern, "--work-pattern")
        if work is not None:
            raise Error("--work and --work-pattern both give the work; use one of them")
    elif log:
        raise Error("--work-from names the log for --work-pattern; add --work-pattern 'cells: (\\d+)'")
    if command == "exec" and phases:
        raise Error("exec does not see the job's output, which --phase needs; use summarize --from and --to")
    if command == "exec" and pattern and not log:
        raise Error("exec does not see the job's output; name its log with --work-from")


def options(
    context: typer.Context,
    output: Annotated[
        str, _option("output", "The job file. Slurm's codes, such as %j, expand.", "-o", metavar="FILE")
    ] = DEFAULT_OUTPUT,
    work: Annotated[str | None, _option("work", "The job's work, such as '1024^2*500'.", metavar="N")] = None,
    work_unit: Annotated[
        str | None, _option("work-unit", "Its unit, such as FLOP or ns. The default is CI, cell iterations.")
    ] = None,
    work_pattern: Annotated[
        str | None, _option("work-pattern", "Find the work in a line of the job's output.", metavar="REGEX")
    ] = None,
    work_from: Annotated[
        str | None, _option("work-from", "Look for it in this log instead.", metavar="LOG")
    ] = None,
    work_matches: Annotated[
        Matches | None, _option("work-matches", "If several lines match, use the last or their sum.")
    ] = None,
    phase: Annotated[
        list[str] | None,
        _option("phase", "Start a phase when the job prints a matching line.", metavar="NAME=REGEX"),
    ] = None,
    phase_log: Annotated[
        str | None, _option("phase-log", "Look for those lines in this log, not in stdout.", metavar="LOG")
    ] = None,
    label: Annotated[str | None, _option("label", "A name for this run.")] = None,
    tag: Annotated[
        list[str] | None, _option("tag", "A tag, to group runs by later.", metavar="KEY=VALUE")
    ] = None,
    pue: Annotated[
        float | None, _option("pue", "The facility's power usage effectiveness.", metavar="FACTOR")
    ] = None,
    carbon: Annotated[float | None, _option("carbon", "Grams of CO2e per kWh.", metavar="G_PER_KWH")] = None,
    price: Annotated[float | None, _option("price", "The price of one kWh.", metavar="PER_KWH")] = None,
    allocation: Annotated[
        bool, _option("allocation", "Record every node of this Slurm job, also between its steps.")
    ] = False,
    kernels: Annotated[bool, _option("kernels", "Give the energy of each CUDA or Kokkos kernel.")] = False,
    all_kernels: Annotated[
        bool, _option("all-kernels", "Like --kernels, but trace every call, whatever it costs.")
    ] = False,
    cupti: Annotated[
        str | None, _option("cupti", "The libcupti for --kernels, or its folder.", metavar="PATH")
    ] = None,
    replay: Annotated[
        bool, _option("replay", "Measure each CUDA kernel's power by repeating it; a diagnostic run.")
    ] = False,
    replay_exit: Annotated[bool, _option("replay-exit", "End the program once that is done.")] = False,
    replay_after: Annotated[
        float | None, _option("replay-after", "Replay nothing before this time.", metavar="SECONDS")
    ] = None,
    replay_skip: Annotated[
        list[str] | None, _option("replay-skip", "Replay no kernel with this in its name.", metavar="TEXT")
    ] = None,
    spaced: Annotated[
        bool, _option("spaced", "With --kernels, pause between them; a diagnostic run.")
    ] = False,
    mpi: Annotated[bool, _option("mpi", "Record the time and energy spent in blocking MPI calls.")] = False,
    roctx: Annotated[bool, _option("roctx", "Record ROCTx ranges.")] = False,
    sync: Annotated[
        bool, _option("sync", "Wait for the GPU at NVTX, ROCTx and annotated regions too.")
    ] = False,
    fence: Annotated[Fence, _option("fence", "When to wait for the GPU at region edges.")] = Fence.auto,
    old_kokkos: Annotated[bool, _option("old-kokkos", "The program uses Kokkos 3.6 or older.")] = False,
    gpus: Annotated[
        str | None,
        _option("gpus", "The GPUs that count: auto, all, none, or a list such as 0,2.", metavar="LIST"),
    ] = None,
    sensors: Annotated[
        str | None,
        _option(
            "sensors",
            "Use only some sources (nvml,rapl), leave one out (-rapl), or choose one (gpu=variorum).",
            metavar="LIST",
        ),
    ] = None,
    tdp: Annotated[
        float | None, _option("tdp", "One CPU package's TDP, for the estimate.", metavar="WATTS")
    ] = None,
    ram_watts: Annotated[
        float | None, _option("ram-watts", "A node's RAM power, for the estimate.", metavar="WATTS")
    ] = None,
    spool: Annotated[str | None, _option("spool", "A shared folder to record into.", metavar="DIR")] = None,
    no_merge: Annotated[bool, _option("no-merge", "Leave the spool for a later merge.")] = False,
    no_preload: Annotated[bool, _option("no-preload", "Keep the hook out of LD_PRELOAD.")] = False,
    max_events: Annotated[
        int,
        _option(
            "max-events",
            "Maximum events per rank. Beyond that, only totals are kept.",
            min=0,
            max=2**62,
            metavar="N",
        ),
    ] = DEFAULT_MAX_EVENTS,
    quiet: Annotated[bool, _option("quiet", "Print no summary after the job.", "-q")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Measure the energy of a job:

    \b
        hpcenergy [OPTIONS] srun|mpirun|mpiexec LAUNCHER-ARGS PROGRAM ARGS
        hpcenergy [OPTIONS] run -- PROGRAM-OR-SCRIPT ARGS
        hpcenergy [OPTIONS] sbatch SBATCH-ARGS SCRIPT ARGS
        hpcenergy summarize job.h5

    The options are for recording, and come before the launcher's name. Each has a variable too,
    such as HPCENERGY_WORK_UNIT, except for those of --replay.
    """
    if version:
        print(f"hpcenergy {hpcenergy.__version__}")
        raise typer.Exit
    command = context.invoked_subcommand
    if command is None:
        raise Error("nothing to run; put the launch line after the options: hpcenergy srun -n 2 ./solver")
    sysfs = os.environ.get("HPCENERGY_SYSFS") or "/sys"
    if command not in RECORDING_COMMANDS:
        context.obj.options = Options(sysfs=sysfs)
        sources = {name: context.get_parameter_source(name) for name in context.params}
        for name in (name for name, source in sources.items() if source and source.name == "COMMANDLINE"):
            raise Error(f"--{name.replace('_', '-')} before {command} is for recording; see {command} --help")
        return
    if (all_kernels or replay) and (spaced or fence is Fence.always):
        name = "replay" if replay else "all-kernels"
        raise Error(f"--{name} traces kernels without fences; drop --spaced and --fence always")
    if replay and command not in ("run", "exec"):
        raise Error(f"--replay is for one diagnostic run, and not for {command}; put it before a launch line")
    source = context.get_parameter_source("allocation")
    if command != "run" and source and source.name == "COMMANDLINE":
        raise Error(f"--allocation is not for {command}; put it before a launch line, or before run")
    if spaced and (not kernels or fence is Fence.never):
        raise Error("--spaced pauses between fenced kernels; add --kernels, and drop any --fence never")
    if (mpi or roctx) and no_preload:
        raise Error(f"--{'mpi' if mpi else 'roctx'} works by preloading a library; drop --no-preload")
    phases = _pairs(context, "phase", "solve='^Step 0'")
    _check_patterns(command, phases, phase_log, work, work_from, work_pattern)
    parse_gpus(gpus)
    option_values.parse_sensors(sensors)
    # For a job that is yet to start, the codes expand once it does.
    is_queued = command == "run" and sbatch.is_sbatch(context.obj.command)
    expand, absolute = (str, str) if is_queued else (output_files.expand, os.path.abspath)
    source = context.get_parameter_source("output")
    if is_queued and output == DEFAULT_OUTPUT and source and source.name != "DEFAULT":
        # The user's own choice, which the job must not take for the default and replace.
        output = f"./{output}"
    # A site cannot make a folder for each user beforehand.
    if source and source.name in ("DEFAULT_MAP", "ENVIRONMENT") and command == "run" and not is_queued:
        output_files.make_folder_of(expand(output))
    context.obj.options = Options(
        output=expand(output),
        spool=spool and expand(spool),
        allocation=allocation and command == "run",
        label=label,
        # A study fills in placeholders first.
        work=None if work is None or command == "study" else parse_work(work),
        work_unit=work_unit,
        work_from=work_from and absolute(expand(work_from)),
        work_pattern=work_pattern,
        work_sum=work_matches is Matches.sum,
        phases=phases,
        phase_log=phase_log and absolute(expand(phase_log)),
        tags=_pairs(context, "tag", "mesh=fine"),
        factors=option_values.checked_factors(context.params),
        gpus=gpus,
        sensors=sensors,
        tdp_table=context.obj.tdp_table,
        kernels=kernels or all_kernels or replay,
        all_kernels=all_kernels,
        cupti=os.path.abspath(cupti) if cupti else None,
        replay=_replay(replay, replay_exit, replay_after, replay_skip or []),
        spaced=spaced,
        mpi=mpi,
        roctx=roctx,
        sync=sync,
        fence=fence.value,
        max_events=max_events,
        preload=not no_preload,
        old_kokkos=old_kokkos,
        merge=not no_merge,
        quiet=quiet,
        tdp_watts=_watts(tdp, "--tdp"),
        ram_watts=_watts(ram_watts, "--ram-watts"),
        sysfs=sysfs,
    )


def run(context: typer.Context) -> None:
    """Record a program or a script, with every launch that it makes: run -- COMMAND."""
    request: Request = context.obj
    if sbatch.is_sbatch(request.command):
        _submit(request.command, request.options)
    options = request.options
    if options.allocation:
        allocation.check_can_watch()
    member = None if options.allocation else inside_launcher.member()
    record_and_merge(launch.prepare(request.command, options, member=member), options)


def _submit(command: list[str], options: Options) -> NoReturn:
    launch.check_runnable(command, "the command")
    outcome, hindrance = sbatch.submit(command, options)
    if outcome.code == 0 and hindrance:
        say(f"the job is not recorded: {hindrance}; use hpcenergy --allocation inside the job")
    elif outcome.code == 0 and not options.quiet:
        name = "job-JOBID.h5" if options.output == DEFAULT_OUTPUT else options.output
        say(f"the job's energy goes to {name}, and its summary to the end of its log")
    supervise.exit_like(outcome)


def exec_(context: typer.Context) -> None:
    """Record one rank under any launcher: --spool DIR exec -- PROGRAM."""
    launch.become_rank(context.obj.command, context.obj.options)
