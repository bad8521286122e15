"""Energy profiler for MPI and GPU jobs.

The public Python interface is the names in ``__all__``; every submodule is internal. Only what a
profiled program needs is imported at once, so that it does not pay for NumPy and h5py.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hpcenergy.annotate import add_counts, add_work, region
from hpcenergy.errors import Error

if TYPE_CHECKING:
    from hpcenergy.api.job import Job
    from hpcenergy.model.results.summary import Summary
else:

    def __getattr__(name: str) -> object:
        if name != "Summary":
            raise AttributeError(f"module 'hpcenergy' has no attribute {name!r}")
        from hpcenergy.model.results.summary import Summary

        return Summary


__version__ = "0.1.0"
__all__ = ["Error", "Summary", "__version__", "add_counts", "add_work", "load", "region"]


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Job:
    """Open a job file, or several as one job, for its summary and its traces."""
    from hpcenergy.api.job import Job

    return Job([path, *more])
