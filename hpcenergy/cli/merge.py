"""hpcenergy merge, and sharing a command's work when a launcher starts it once per rank."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from hpcenergy.cli.console import say
from hpcenergy.cli.supervised_job import merge_and_tell
from hpcenergy.errors import Error
from hpcenergy.store.spool import folder as spool_folder
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import output_files
from hpcenergy.wrapper import ranks
from hpcenergy.wrapper.printed_lines import note_work_in_log
from hpcenergy.wrapper.ranks import BarrierResult, file_barrier

if TYPE_CHECKING:
    from hpcenergy.api.pool import Pool


@contextlib.contextmanager
def launchers_pool(path: str, only_once: bool) -> Iterator[Pool | None]:
    """Give the pool of the launch that started us, if all its ranks run this command on this ``path``.

    Work that is ``only_once`` must not repeat.
    """
    # A shell may have run an MPI program before us, and a rank cannot start MPI twice.
    is_from_shell = ranks.has_replaced_a_shell()
    may_share = ranks.offers_mpi() and not is_from_shell
    if not (may_share or only_once) or not ranks.is_launched_directly():
        yield None
        return
    from hpcenergy.api import pool

    me = ranks.own_rank()
    barrier = file_barrier(me, path) if me.size > 1 else BarrierResult.work_alone
    if barrier is BarrierResult.all_came and may_share and (world := pool.mpi_world()):
        with pool.of_ranks(world) as shared:
            yield shared
        return
    if only_once and barrier is not BarrierResult.work_alone:
        if barrier is BarrierResult.stand_by or me.rank:
            sys.exit(0)
        if is_from_shell:
            say("rank 0 works alone; to share the work, let the launcher start hpcenergy without a shell")
        else:
            say("mpi4py is missing, or does not fit this launcher, so rank 0 works alone")
    yield None


def merge(
    spool: Annotated[str, typer.Argument(help="A spool folder, or the job file that it waits to become.")],
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="By default, the name given when recording."),
    ] = None,
    keep_spool: Annotated[bool, typer.Option("--keep-spool", help="Do not remove the spool.")] = False,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Print no summary.")] = False,
) -> None:
    """Make a job file from a spool, also of a killed job.

    Under srun or mpirun, the ranks share the work.
    """
    with launchers_pool(spool, only_once=True) as pool:
        _merge(spool, output, keep_spool, quiet, pool)


def _merge(spool: str, output: str | None, keep_spool: bool, quiet: bool, pool: Pool | None) -> None:
    if not (runs := SpoolFolder(spool).runs()):
        if not (runs := spool_folder.waiting_for(spool)[-1:]):
            raise Error(f"{spool} is not a spool", "give the folder that a job recorded into")
        output = output or spool
    # A later run moves an earlier one's job file aside.
    for run in [run for run in runs if run.files()] or runs:
        _merge_run(run, output, keep_spool, quiet, pool)


def _merge_run(
    folder: SpoolFolder, output: str | None, keep_spool: bool, quiet: bool, pool: Pool | None
) -> None:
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
