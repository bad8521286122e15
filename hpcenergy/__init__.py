"""Energy profiler for MPI and GPU jobs.

The public Python interface is the names in ``__all__``; every submodule is internal. Only what a
profiled program needs is imported at once, so that it does not pay for NumPy and h5py.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from hpcenergy.annotate import add_counts, add_work, region
from hpcenergy.errors import Error

if TYPE_CHECKING:
    from datetime import date

    from typing_extensions import Unpack

    from hpcenergy.api.job import Job
    from hpcenergy.api.open import ReadOptions
    from hpcenergy.api.runs import Runs
    from hpcenergy.model.results.comparison import Comparison, Scaling
    from hpcenergy.model.results.jobs import Jobs
    from hpcenergy.model.results.summary import Summary
else:

    def __getattr__(name: str) -> object:
        modules = {"Comparison": "comparison", "Jobs": "jobs", "Scaling": "comparison", "Summary": "summary"}
        if name not in modules:
            raise AttributeError(f"module 'hpcenergy' has no attribute {name!r}")
        return getattr(import_module(f"hpcenergy.model.results.{modules[name]}"), name)


__version__ = "0.2.0"
__all__ = [
    "Comparison", "Error", "Jobs", "Scaling", "Summary", "__version__", "add_counts", "add_work", "compare",
    "jobs", "load", "load_runs", "region", "scaling",
]  # fmt: skip

_Path = str | os.PathLike[str]
#: Wherever paths are taken, a list of them will do too.
_Paths = _Path | Iterable[_Path]


def _listed(*given: _Paths) -> list[_Path]:
    return [path for one in given for path in ([one] if isinstance(one, str | os.PathLike) else one)]


def _tags(by: str | Sequence[str]) -> Sequence[str]:
    return [by] if isinstance(by, str) else by


def load(path: _Paths, *more: _Paths) -> Job:
    """Open a job file, or several as one job, for its summary and its traces."""
    from hpcenergy.api.job import Job

    if not (paths := _listed(path, *more)):
        raise Error("the list of job files is empty", "give at least one")
    return Job(paths)


def load_runs(*paths: _Paths, kernel_power: _Path | None = None, **options: Unpack[ReadOptions]) -> Runs:
    """Open job files, or folders of them, each as a run of its own. The options are ``Job.summary``'s."""
    from hpcenergy.api.runs import Runs

    return Runs(_listed(*paths), options, kernel_power)


def compare(
    *paths: _Paths,
    by: str | Sequence[str] = (),
    fail_above: float | None = None,
    kernel_power: _Paths = (),
    **options: Unpack[ReadOptions],
) -> Comparison:
    """Return what ``hpcenergy compare --format json`` prints, with the same paths and options."""
    from hpcenergy.api.runs import comparison_of, plain

    return plain(comparison_of(_listed(*paths), _tags(by), fail_above, _listed(kernel_power), **options)[0])


def scaling(
    *paths: _Paths, by: str | Sequence[str] = (), weak: bool | None = None, **options: Unpack[ReadOptions]
) -> Scaling:
    """Return what ``hpcenergy scaling --format json`` prints, with the same paths and options."""
    from hpcenergy.api.runs import plain, scaling_of

    return plain(scaling_of(_listed(*paths), _tags(by), weak, **options)[0])


def jobs(
    *paths: _Paths,
    by: str | Sequence[str] = (),
    since: str | date | None = None,
    until: str | date | None = None,
    pue: float | None = None,
    carbon: float | None = None,
    price: float | None = None,
) -> Jobs:
    """Return what ``hpcenergy jobs --format json`` prints, with the same paths and options."""
    from hpcenergy.api.jobs import jobs_under
    from hpcenergy.model.option_values import checked_factors

    factors = checked_factors({"pue": pue, "carbon": carbon, "price": price})
    result = jobs_under(_listed(*paths) or ["."], _tags(by), since, until, factors)
    return {**result, "rows": list(result["rows"])}
