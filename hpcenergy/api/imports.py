"""Turning other tools' traces into job files."""

from __future__ import annotations

import os

from hpcenergy.api.merge import Written, write_job
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.store.importers.assemble import ForeignTrace, assemble
from hpcenergy.store.importers.assemble import find as find_traces
from hpcenergy.system import output_files

__all__ = ["ForeignTrace", "find_traces", "import_trace"]


def import_trace(
    trace: ForeignTrace, path: str, response: tuple[float, float] | None, given: JobMetadata
) -> Written:
    """Write one run as a job file. ``response`` is its GPU sensor's delay and time constant in ms."""
    metadata, regions, nodes = assemble(
        trace, {"delay_ms": response[0], "tau_ms": response[1]} if response else None
    )
    folder = os.path.dirname(path) or "."
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}", "give -o another") from None
    output_files.check_writable(path)
    return write_job(path, {**metadata, **given}, regions, nodes)
