"""The commands that record."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from typing import NoReturn

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.merge import merge_and_tell, warm_up
from hpcenergy.cli.record import Request
from hpcenergy.errors import Error
from hpcenergy.system import output_files
from hpcenergy.wrapper import apart, batch_script, launch, sbatch, shared_merge, supervise, watchers
from hpcenergy.wrapper.options import DEFAULT_OUTPUT, Options
from hpcenergy.wrapper.printed_lines import note_work_in_log


def run(context: typer.Context) -> None:
    """Record a program or a script, with every launch that it makes: run -- COMMAND."""
    request: Request = context.obj
    if sbatch.is_sbatch(request.command):
        _submit(request.command, request.options)
    _record(launch.prepare(request.command, request.options), request.options)


def _submit(command: list[str], options: Options) -> NoReturn:
    launch.check_runnable(command, "the command")
    outcome = sbatch.submit(command, options)
    if outcome.code == 0 and not options.quiet:
        name = "job-JOBID.h5" if options.output == DEFAULT_OUTPUT else options.output
        say(f"the job's energy goes to {name}, and its summary to the end of its log")
    supervise.exit_like(outcome)


def run_batch_script(words: list[str]) -> NoReturn:
    """Record a script that ``hpcenergy sbatch`` submitted. It has been queued, so it runs in any case."""
    try:
        command, shown, options = batch_script.started(words)
        own = "job-%A_%a.h5" if "SLURM_ARRAY_TASK_ID" in os.environ else "job-%j.h5"
        output = output_files.expand(own if options.output == DEFAULT_OUTPUT else options.output)
        logs = (
            log and os.path.abspath(output_files.expand(log))
            for log in (options.phase_log, options.work_from)
        )
        options = replace(options, phase_log=next(logs), work_from=next(logs))
        options = replace(options, output=output, spool=options.spool and output_files.expand(options.spool))
        try:
            watchers.check_possible()
            options = replace(options, allocation=True)
        except Error as error:
            options = replace(options, allocation=False)
            say(f"only the script and its steps are recorded: {str(error).partition(';')[0]}")
        prepared = launch.prepare(command, options, shown)
    except Exception as error:
        say(f"this job is not recorded: {error}")
        supervise.become(batch_script.bare_command(words))
    _record(prepared, options)


def _record(prepared: launch.Prepared, settings: Options) -> NoReturn:
    output = launch.own_output(settings.output)
    if prepared.moved_aside and not settings.quiet:
        say(f"the earlier {output} is now {prepared.moved_aside}")
    later = f"hpcenergy merge {shlex.quote(prepared.spool.path)}"

    def finish() -> None:
        note_work_in_log(prepared.spool)
        if not prepared.spool.exists():
            say(f"the spool {prepared.spool.path} vanished during the job, so nothing was recorded")
        elif not prepared.spool.files():
            prepared.spool.remove()
            say("nothing was recorded: no rank started, or no node could write to the spool")
        elif settings.merge:
            if not shared_merge.merged_on_allocation(prepared.spool, output, settings.quiet):
                merge_and_tell(prepared.spool, output, settings.quiet, keep=False)
        elif not settings.quiet:
            say(f"recorded; to write {output}, run: {later}")

    merge = apart.Apart(finish, "the merge")

    def started() -> None:
        if settings.merge:
            merge.get_ready(warm_up)

    if settings.allocation:
        outcome = launch.record_allocation(prepared, settings, say)
    else:
        outcome = launch.record(prepared, settings, started)
    # From here on nothing may change the job's exit status.
    if cause := merge.failure(is_as_forked="spool_error" not in prepared.spool.job()):
        say(f"{cause}; the recording is kept: {later}" if prepared.spool.exists() else cause)
    supervise.exit_like(outcome)


def exec_(context: typer.Context) -> None:
    """Record one rank under any launcher: --spool DIR exec -- PROGRAM."""
    launch.become_rank(context.obj.command, context.obj.options)
