"""The recording options, and the commands that record."""

from __future__ import annotations

import inspect
import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NoReturn, cast

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.supervised_job import record_and_merge
from hpcenergy.errors import Error
from hpcenergy.model.option_values import parse_pairs
from hpcenergy.model.options import DECLARED, DEFAULT_OUTPUT, FLAGS, TASK_OUTPUT, Options
from hpcenergy.system import output_files
from hpcenergy.system.version import full_version
from hpcenergy.system.work import compiled, parse_work
from hpcenergy.wrapper import allocation, launch, ranks, sbatch, supervise

#: The commands to which the recording options apply.
RECORDING_COMMANDS = {"run", "exec", "doctor", "roofline", "study"}


@dataclass
class Request:
    """The job's own words, and how to record it."""

    command: list[str]
    tdp_table: dict[str, float] = field(default_factory=dict)
    options: Options = field(default_factory=Options)


def _variable(flag: str) -> str:
    return "HPCENERGY_" + flag.upper().replace("-", "_")


def _parameter(flag: str, name: str) -> inspect.Parameter:
    """Make the parameter from which Typer builds an option's flag."""
    option, default = DECLARED[name], Options._field_defaults[name]
    kind: Any = Options.__annotations__[name].__origin__
    if option.pair or option.takes:
        kind, default = option.takes or list[str], None
    if option.choices:
        kind = cast(Any, Enum)(name, {word: word for word in option.choices}, type=str)
    if flag.startswith("no-"):
        default = False
    described = typer.Option(
        default,
        *filter(None, [option.short, f"--{flag}"]),
        help=option.help,
        metavar=option.metavar,
        envvar=None if option.command_line_only else _variable(flag),
        show_envvar=False,
        min=option.bounds[0],
        max=option.bounds[1],
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(flag.replace("-", "_"), keyword, default=described, annotation=kind)


def source_of(context: typer.Context, parameter: str) -> str:
    """Tell where a value came from: COMMANDLINE, ENVIRONMENT, DEFAULT_MAP for a settings file, or DEFAULT."""
    source = context.get_parameter_source(parameter)
    return source.name if source else "DEFAULT"


def typed(context: typer.Context) -> list[str]:
    """List the parameters that the command line gives."""
    return [name for name in context.params if source_of(context, name) == "COMMANDLINE"]


def _value(context: typer.Context, flag: str, given: Any) -> Any:
    """Turn what a flag was given into its field's value."""
    option = DECLARED[FLAGS[flag]]
    if option.pair:
        # Its variable has one pair on each line, as a value may hold spaces.
        if source_of(context, flag.replace("-", "_")) == "ENVIRONMENT":
            given = filter(None, os.environ[_variable(flag)].splitlines())
        return parse_pairs(given or [], f"--{flag}", option.pair)
    if flag.startswith("no-"):
        return not given
    value = given.value if isinstance(given, Enum) else given
    return option.read(value) if option.read else value


def _check(context: typer.Context, command: str, chosen: Options) -> None:
    """Refuse bad options, and those that are not for this command."""
    chosen.check()
    if chosen.replay and command not in ("run", "exec"):
        raise Error(
            f"--replay is for one diagnostic run, and not for {command}", "put it before a launch line"
        )
    if command != "run" and "allocation" in typed(context):
        raise Error(f"--allocation is not for {command}", "put it before a launch line, or before run")
    for name, text in chosen.phases.items():
        compiled(text, f"--phase {name}")
    if chosen.work_pattern is not None:
        compiled(chosen.work_pattern, "--work-pattern")
        if context.params["work"] is not None:
            raise Error("--work and --work-pattern both give the work", "use one of them")
    if command == "exec" and chosen.phases:
        raise Error(
            "exec does not see the job's output, which --phase needs", "use summarize --from and --to"
        )
    if command == "exec" and chosen.work_pattern and not chosen.work_from:
        raise Error("exec does not see the job's output", "name its log with --work-from")


def _with_paths(context: typer.Context, command: str, chosen: Options) -> Options:
    """Settle the names of the job's files. For a job that is yet to start, the codes expand once it does."""
    source = source_of(context, "output")
    if command == "run" and sbatch.is_sbatch(context.obj.command):
        if chosen.output == DEFAULT_OUTPUT and source != "DEFAULT":
            # The user's own choice, which the job must not take for the default and replace.
            return chosen._replace(output=f"./{chosen.output}")
        return chosen
    if command == "run" and source == "DEFAULT" and "SLURM_ARRAY_TASK_ID" in os.environ:
        chosen = chosen._replace(output=TASK_OUTPUT)
    chosen = launch.with_codes_expanded(chosen)
    # A site cannot make a folder for each user beforehand.
    if command == "run" and source in ("DEFAULT_MAP", "ENVIRONMENT"):
        output_files.make_folder_of(chosen.output)
    return chosen


def options(context: typer.Context, version: bool, **given: Any) -> None:
    """Measure the energy of a job:

    \b
        hpcenergy [OPTIONS] srun|mpirun|mpiexec LAUNCHER-ARGS PROGRAM ARGS
        hpcenergy [OPTIONS] run -- PROGRAM-OR-SCRIPT ARGS
        hpcenergy [OPTIONS] sbatch SBATCH-ARGS SCRIPT ARGS
        hpcenergy summarize job.h5

    These options are for recording, and come before the launcher's name. Each has a variable too,
    such as HPCENERGY_WORK_UNIT, except for those of --replay. For a command's own options, run:
    hpcenergy COMMAND --help
    """
    if version:
        print(f"hpcenergy {full_version()}")
        raise typer.Exit
    command = context.invoked_subcommand
    if command is None:
        raise Error("nothing to run", "put the launch line after the options: hpcenergy srun -n 2 ./solver")
    sysfs = os.environ.get("HPCENERGY_SYSFS") or "/sys"
    if command not in RECORDING_COMMANDS:
        context.obj.options = Options(sysfs=sysfs)
        for name in typed(context):
            raise Error(
                f"--{name.replace('_', '-')} before {command} is for recording", f"see {command} --help"
            )
        return
    values = {name: _value(context, flag, given[flag.replace("-", "_")]) for flag, name in FLAGS.items()}
    work = values.pop("work")
    chosen = Options(**values, tdp_table=context.obj.tdp_table, sysfs=sysfs)
    _check(context, command, chosen)
    context.obj.options = _with_paths(context, command, chosen)._replace(
        # A study fills in placeholders first.
        work=None if work is None or command == "study" else parse_work(work),
        allocation=chosen.allocation and command == "run",
        kernels=chosen.kernels or chosen.all_kernels or chosen.replay,
    )


def _declare_flags() -> None:
    """Give ``options`` a parameter for each flag, since Typer reads a function's signature."""
    keyword, version = (
        inspect.Parameter.KEYWORD_ONLY,
        typer.Option(False, "--version", help="Print the version."),
    )
    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        *(_parameter(flag, name) for flag, name in FLAGS.items()),
        inspect.Parameter("version", keyword, default=version, annotation=bool),
    ]
    options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


_declare_flags()


def run(context: typer.Context) -> None:
    """Record a program, or a script with its launches.

    \b
        hpcenergy [OPTIONS] run -- PROGRAM-OR-SCRIPT ARGS

    For the options, see hpcenergy --help.
    """
    request: Request = context.obj
    if sbatch.is_sbatch(request.command):
        _submit(request.command, request.options)
    options = request.options
    if options.allocation:
        allocation.check_can_watch()
    member = None if options.allocation else ranks.member()
    record_and_merge(launch.prepare(request.command, options, member=member))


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
    """Record one rank, under any launcher.

    \b
        LAUNCHER hpcenergy --spool DIR [OPTIONS] exec -- PROGRAM ARGS
        hpcenergy merge DIR

    For the options, see hpcenergy --help.
    """
    launch.become_rank(context.obj.command, context.obj.options)
