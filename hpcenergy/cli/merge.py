"""hpcenergy merge."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.ranks import launchers_pool
from hpcenergy.cli.supervised_job import merge_and_tell
from hpcenergy.errors import Error
from hpcenergy.store.spool import folder as spool_folder
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import output_files
from hpcenergy.wrapper.printed_lines import note_work_in_log

if TYPE_CHECKING:
    from hpcenergy.api.pool import Pool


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
    with launchers_pool(spool, only_once=True) as pool:
        _merge(spool, output, keep_spool, quiet, pool)


def _merge(spool: str, output: str | None, keep_spool: bool, quiet: bool, pool: Pool | None) -> None:
    folder = SpoolFolder(spool)
    if not folder.exists():
        waiting = spool_folder.waiting_for(spool)
        if not waiting:
            raise Error(f"{spool} is not a spool", "give the folder that a job recorded into")
        folder = waiting[-1]
        output = output or spool
    if folder.is_half_removed():
        folder.remove(folder.files())
        say(f"{folder.path} was merged already, and what was left of it is now removed")
        return
    path = output_files.expand(output) if output else folder.job().get("output", "job.h5")
    if not output:  # The job may have removed it.
        output_files.make_folder_of(path)
    output_files.check_writable(path)
    if not folder.is_recording():
        note_work_in_log(folder)
    merge_and_tell(folder, path, quiet, keep_spool, pool)
