"""Running a prepared job, merging it, and telling the user. It loads no Typer, so a batch job starts soon."""

from __future__ import annotations

import importlib
import os
import shlex
from typing import TYPE_CHECKING, NoReturn

from hpcenergy.cli.console import progress, say, tell
from hpcenergy.errors import Error
from hpcenergy.model.options import DEFAULT_OUTPUT, TASK_OUTPUT
from hpcenergy.store.spool import folder as spool_folder
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import output_files
from hpcenergy.wrapper import allocation, launch, merge_process, ranks, sbatch, supervise
from hpcenergy.wrapper.merge_process import MergeProcess
from hpcenergy.wrapper.printed_lines import note_work_in_log

if TYPE_CHECKING:
    from hpcenergy.api.pool import Pool


def warm_up() -> None:
    """Load what a merge needs. That takes longer than a short job's merge does."""
    for module in ("numpy.ma", "numpy.random", "hpcenergy.render.text.summary_table"):
        importlib.import_module(module)
    importlib.import_module("hpcenergy.api.merge").analysis_digest()


def say_where(wanted: str, written: str, moved_aside: str | None) -> None:
    if written != wanted:
        say(f"{wanted} is not a job file of ours, so it stays, and the job file is {written}")
    if moved_aside:
        say(f"the earlier {wanted} is now {moved_aside}")


def say_what_moved(prepared: launch.Prepared) -> None:
    if prepared.moved_aside and not prepared.options.quiet:
        say(f"the earlier {prepared.options.output} is now {prepared.moved_aside}")


def say_what_waits(output: str) -> None:
    """Tell of spools that killed jobs have left where their user would not look."""
    for spool in spool_folder.abandoned_near(output):
        if spool.files():
            command = f"hpcenergy merge {shlex.quote(spool.path)}"
            say(f"the recording of an earlier job was never merged; to get its job file, run: {command}")
        else:
            spool.remove([])


def merge_and_tell(
    spool: SpoolFolder, wanted: str, quiet: bool, keep: bool, pool: Pool | None = None
) -> None:
    """Merge a spool, say what became of it, and print the short summary."""
    from hpcenergy.api.merge import merge_spool
    from hpcenergy.render.text import summary_table

    merged = merge_spool(
        spool, wanted, keep, iter if quiet else lambda hosts: progress(hosts, "merging nodes"), pool
    )
    summary, output, moved_aside = merged.written
    if not merged.is_finished:
        say(f"the job is still recording, so {output} holds its data so far and the spool stays")
    elif merged.damaged_files:
        say(
            f"{merged.damaged_files[0]} is damaged; the part before the damage is merged, and the spool stays"
        )
    elif not (merged.end_is_proved or keep):
        say(f"the job may only be suspended, so its spool stays; once it has ended, remove {spool.path}")
    say_where(wanted, output, None if quiet else moved_aside)
    if not quiet:
        tell(summary_table.short(summary, output))
    elif not summary["job"]["complete"]:
        say(f"the recording is incomplete; see hpcenergy summarize {shlex.quote(output)}")


def run_batch_script(words: list[str]) -> NoReturn:
    """Record a script that ``hpcenergy sbatch`` submitted. It has been queued, so it runs in any case."""
    try:
        shown, options = sbatch.stored_settings(words)
        if options.output == DEFAULT_OUTPUT:
            options = options._replace(
                output=TASK_OUTPUT if "SLURM_ARRAY_TASK_ID" in os.environ else "job-%j.h5"
            )
        options = launch.with_codes_expanded(options)
        output_files.make_folder_of(options.output)
        try:
            allocation.check_can_watch()
            options = options._replace(allocation=True)
        except Error as error:
            options = options._replace(allocation=False)
            say(f"only the script and its steps are recorded: {error.cause}")
        prepared = launch.prepare(sbatch.bare_command(words), options, shown)
    except Exception as error:
        say(f"this job is not recorded: {error}")
        supervise.become(sbatch.bare_command(words))
    record_and_merge(prepared)


def record_and_merge(prepared: launch.Prepared) -> NoReturn:
    """Run a prepared job, merge its spool, and exit as the job did."""
    options, spool, member = prepared.options, prepared.spool, prepared.member
    say_what_moved(prepared)

    def later() -> str:
        """Put the spool in sight, and return the command that merges it."""
        if not options.spool and len(spool.job().get("joined_ranks", [])) >= (member.size if member else 0):
            spool.bring_out()
        return f"hpcenergy merge {shlex.quote(spool.path)}"

    def finish() -> None:
        launch.find_again(prepared)
        spool.wait_for_mending()
        note_work_in_log(spool)
        if not spool.exists():
            say(f"the spool {spool.path} vanished during the job, so nothing was recorded")
        elif not spool.files():
            spool.remove([])
            say("nothing was recorded: no rank started, or no node could write to the spool")
        elif not options.merge:
            spool.wait_for_samplers()
            command = later()
            if not options.quiet:
                say(f"recorded; to write {options.output}, run: {command}")
        elif member:
            ranks.wait_for_earlier_merges(options.output, spool, member)
            merge_and_tell(spool, options.output, options.quiet, keep=False)
        elif not merge_process.merged_on_allocation(spool, options.output, options.quiet):
            merge_and_tell(spool, options.output, options.quiet, keep=False)
        say_what_waits(options.output)

    merge = MergeProcess(finish)

    def get_ready() -> None:
        if options.merge and not member:
            merge.get_ready(warm_up)

    outcome, is_last = launch.record(prepared, say, get_ready)
    # From here on nothing may change the job's exit status.
    if is_last and (cause := merge.run(may_reuse_child="spool_error" not in spool.job())):
        say(f"{cause}; the recording is kept: {later()}" if spool.exists() else cause)
    supervise.exit_like(outcome)
