"""The commands that record."""

from __future__ import annotations

from typing import NoReturn

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.record import Request
from hpcenergy.cli.supervised_job import record_and_merge
from hpcenergy.wrapper import (
    inside_launcher,
    launch,
    sbatch,
    supervise,
    watchers,
)
from hpcenergy.wrapper.options import DEFAULT_OUTPUT, Options


def run(context: typer.Context) -> None:
    """Record a program or a script, with every launch that it makes: run -- COMMAND."""
    request: Request = context.obj
    if sbatch.is_sbatch(request.command):
        _submit(request.command, request.options)
    options = request.options
    if options.allocation:
        watchers.check_possible()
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
