"""hpcenergy merge."""

from __future__ import annotations

import importlib
import os
import shlex
from typing import Annotated

import typer

from hpcenergy.api.crew import Crew
from hpcenergy.cli.console import progress, say, tell
from hpcenergy.cli.ranks import launchers_crew
from hpcenergy.errors import Error
from hpcenergy.spool import folder as spool_folder
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.system import output_files
from hpcenergy.wrapper.printed_lines import note_work_in_log


def warm_up() -> None:
    """Load what a merge needs. That takes longer than a short job's merge does."""
    for module in ("numpy.ma", "numpy.random", "hpcenergy.render.text.summary_table"):
        importlib.import_module(module)
    importlib.import_module("hpcenergy.api.merge").analysis_digest()


def merge_and_tell(
    spool: SpoolFolder, output: str, quiet: bool, keep: bool, crew: Crew | None = None
) -> None:
    """Merge a spool, say what became of it, and print the short summary."""
    from hpcenergy.api.merge import merge_spool
    from hpcenergy.render.text import summary_table

    job = spool.job()
    merged = merge_spool(
        spool, output, keep, iter if quiet else lambda hosts: progress(hosts, "merging nodes"), crew
    )
    summary, moved_aside = merged.written
    if "shared_output" in job and os.path.abspath(output) == job["output"]:
        output_files.share_name(output, job["shared_output"])
    if not merged.is_finished:
        say(f"the job is still recording, so {output} holds its data so far and the spool stays")
    elif merged.damaged_files:
        say(
            f"{merged.damaged_files[0]} is damaged; the part before the damage is merged, and the spool stays"
        )
    if moved_aside and not quiet:
        say(f"the earlier {output} is now {moved_aside}")
    if not quiet:
        tell(summary_table.short(summary, output))
    elif not summary["job"]["complete"]:
        say(f"the recording is incomplete; see hpcenergy summarize {shlex.quote(output)}")


def merge(
    spool: Annotated[str, typer.Argument(help="A spool folder, or the job file that it waits to become.")],
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="By default, the name given when recording."),
    ] = None,
    keep_spool: Annotated[bool, typer.Option("--keep-spool", help="Do not remove the spool.")] = False,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Print no summary.")] = False,
) -> None:
    """Turn a spool into a job file; this also recovers a killed job.

    Under srun or mpirun, the ranks share the work.
    """
    with launchers_crew(spool, only_once=True) as crew:
        _merge(spool, output, keep_spool, quiet, crew)


def _merge(spool: str, output: str | None, keep_spool: bool, quiet: bool, crew: Crew | None) -> None:
    folder = SpoolFolder(spool)
    if not folder.exists():
        waiting = spool_folder.waiting_for(spool)
        if not waiting:
            raise Error(f"{spool} is not a spool; give the folder that a job recorded into")
        folder = waiting[-1]
        output = output or (None if "shared_output" in folder.job() else spool)
    if folder.is_half_removed():
        folder.remove()
        say(f"{folder.path} was merged already, and what was left of it is now removed")
        return
    path = output_files.expand(output) if output else folder.job().get("output", "job.h5")
    output_files.check_writable(path)
    if not folder.is_recording():
        note_work_in_log(folder)
    merge_and_tell(folder, path, quiet, keep_spool, crew)
