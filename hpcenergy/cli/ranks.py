"""Commands that share their work when a launcher starts them once a rank."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from hpcenergy.api import crew
from hpcenergy.api.crew import Crew
from hpcenergy.cli.console import say
from hpcenergy.wrapper import rank_identity


@contextlib.contextmanager
def launchers_crew(only_once: bool) -> Iterator[Crew | None]:
    """Give the crew of the launch that started us, if any. Work that is ``only_once`` must not repeat."""
    if not rank_identity.is_launched_directly() or (place := rank_identity.place()).size == 1:
        yield None
    elif world := rank_identity.offers_mpi() and crew.mpi_world():
        with crew.of_ranks(world) as ranks:
            yield ranks
    else:
        if only_once and place.rank:
            sys.exit(0)
        if only_once:
            say("mpi4py is missing, or does not fit this launcher, so rank 0 works alone")
        yield None
