"""hpcenergy merge."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import shlex
from collections.abc import Iterator
from typing import Annotated

import typer

from hpcenergy.cli.console import progress, say, tell
from hpcenergy.errors import Error
from hpcenergy.spool import folder as spool_folder
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.system import output_files


def _draft_mark(spool: SpoolFolder) -> str:
    return "hpcenergy-" + hashlib.sha256(os.fsencode(os.path.realpath(spool.path))).hexdigest()[:12]


@contextlib.contextmanager
def _marked_draft(spool: SpoolFolder, output: str) -> Iterator[str]:
    """A draft named after its spool, so that what a kill leaves can be told from another job's draft."""
    marked = os.path.join(os.path.dirname(output), _draft_mark(spool))
    draft = marked
    try:
        with output_files.draft_of(marked) as draft:
            yield draft
    except Error as error:  # The user knows only the output's name.
        raise Error(str(error).replace(draft, output).replace(marked, output)) from None


def _clear_drafts(spool: SpoolFolder, output: str) -> None:
    for folder in {os.path.dirname(path) for path in (output, spool.job().get("output", output))}:
        for path in glob.glob(os.path.join(glob.escape(folder), f".*{_draft_mark(spool)}.*.tmp")):
            with contextlib.suppress(OSError):
                os.unlink(path)


def merge_spool(spool: SpoolFolder, output: str, quiet: bool, keep: bool) -> None:
    from hpcenergy.api import job
    from hpcenergy.render.text import cells, summary_table
    from hpcenergy.store.spool_reader import SpoolReader

    finished = spool.wait_for_samplers()
    reader = SpoolReader(spool)
    with _marked_draft(spool, output) as draft:
        written = job.merge(reader, draft, iter if quiet else lambda hosts: progress(hosts, "merging nodes"))
        moved_aside = output_files.put_in_place(draft, output)
    if finished:
        _clear_drafts(spool, output)
    if not finished:
        say(f"the job is still recording, so {output} holds its data so far and the spool stays")
    elif reader.damaged_files:
        say(f"{reader.damaged_files[0]} is damaged; what precedes the damage is merged, and the spool stays")
    elif not keep:
        spool.remove()
    if moved_aside and not quiet:
        say(f"the earlier {output} is now {moved_aside}")
    if not quiet:
        tell(summary_table.short(written.summary, cells.printable(shlex.quote(output))))
    elif not written.summary["job"]["complete"]:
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
    """Turn a spool into a job file; this also recovers a killed job."""
    folder = SpoolFolder(spool)
    if not folder.exists():
        waiting = spool_folder.waiting_for(spool)
        if not waiting:
            raise Error(f"{spool} is not a spool; give the folder that a job recorded into")
        folder, output = waiting[-1], output or spool
    if folder.is_half_removed():
        folder.remove()
        say(f"{folder.path} was merged already, and what was left of it is now removed")
        return
    path = output_files.expand(output) if output else folder.job().get("output", "job.h5")
    output_files.check_writable(path)
    merge_spool(folder, path, quiet, keep_spool)
