"""Energy profiler for MPI and GPU jobs.

The public Python interface is the names in ``__all__``; every submodule is internal.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hpcenergy.annotate import add_counts, add_work, region
from hpcenergy.errors import Error

if TYPE_CHECKING:
    from hpcenergy.api.job import Job

__version__ = "0.1.0"
__all__ = ["Error", "__version__", "add_counts", "add_work", "load", "region"]


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Job:
    """Open a job file, or several as one job, for its summary and its traces."""
    # Imported here, so that a profiled program does not pay for NumPy and h5py.
    from hpcenergy.api.job import Job

    return Job([path, *more])
