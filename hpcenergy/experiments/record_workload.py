"""Recording a workload of our own, through the same shim and samplers as a user's job."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator

from hpcenergy.errors import Error
from hpcenergy.model.options import Options
from hpcenergy.store.spool.reader import SpoolReader
from hpcenergy.wrapper import launch


@contextlib.contextmanager
def recorded(launcher: list[str], program: list[str], options: Options) -> Iterator[tuple[SpoolReader, int]]:
    """Record a program, and yield its spool and its exit status. The spool is removed afterwards."""
    try:
        # Other nodes must see it too, which /tmp would not do.
        folder = tempfile.TemporaryDirectory(
            prefix="hpcenergy-", suffix=".spool", dir="." if launcher else None
        )
    except OSError as error:
        raise Error(
            f"cannot write here: {error.strerror}", "change to a folder that every node can write to"
        ) from None
    with folder as path:
        options = options._replace(output=f"{path}/job.h5", spool=options.spool or f"{path}/spool")
        prepared = launch.prepare([*launcher, *program], options)
        status = launch.record_workload(prepared)
        prepared.spool.wait_for_samplers()
        yield SpoolReader(prepared.spool), status
