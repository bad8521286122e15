"""Commands that share their work when a launcher starts them once per rank."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpcenergy.cli.console import say
from hpcenergy.wrapper import ranks as rank_identity
from hpcenergy.wrapper.ranks import Answer, file_barrier

if TYPE_CHECKING:
    from hpcenergy.api.pool import Pool


@contextlib.contextmanager
def launchers_pool(path: str, only_once: bool) -> Iterator[Pool | None]:
    """Give the pool of the launch that started us, if all its ranks run this command on this ``path``.

    Work that is ``only_once`` must not repeat.
    """
    # A shell may have run an MPI program before us, and a rank cannot start MPI twice.
    is_from_shell = rank_identity.has_replaced_a_shell()
    may_share = rank_identity.offers_mpi() and not is_from_shell
    if not (may_share or only_once) or not rank_identity.is_launched_directly():
        yield None
        return
    from hpcenergy.api import pool

    place = rank_identity.place()
    answer = file_barrier(place, path) if place.size > 1 else Answer.work_alone
    if answer is Answer.all_came and may_share and (world := pool.mpi_world()):
        with pool.of_ranks(world) as ranks:
            yield ranks
        return
    if only_once and answer is not Answer.work_alone:
        if answer is Answer.stand_by or place.rank:
            sys.exit(0)
        if is_from_shell:
            say("rank 0 works alone; to share the work, let the launcher start hpcenergy without a shell")
        else:
            say("mpi4py is missing, or does not fit this launcher, so rank 0 works alone")
    yield None
