"""Our own processes: where their compiled parts are, how to start one, and their resource limits."""

from __future__ import annotations

import os
import resource
import sys

from hpcenergy.errors import Error


def native_path(name: str) -> str:
    """Find an installed program, library or data file by its name."""
    # An editable install spreads the package over the source tree and site-packages.
    for folder in [*sys.modules["hpcenergy"].__path__, *(os.path.join(p, "hpcenergy") for p in sys.path)]:
        path = os.path.abspath(os.path.join(folder, "_native", name))
        if os.path.exists(path):
            return path
    raise Error(f"this installation lacks {name}", "install hpcenergy again with pip")


def python_module(module: str, *words: str) -> list[str]:
    """Make the command that runs a module with this interpreter."""
    return [sys.executable, "-m", module, *words]


def own_environment() -> dict[str, str]:
    """Make the environment for a Python process that must find the same packages as this one."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HPCENERGY_CALLER_")}
    return ours | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def lift_limits() -> None:
    """Raise this process's limits on memory and CPU time as far as they may go."""
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (hard, hard))


def is_memory_limited() -> bool:
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(soft != resource.RLIM_INFINITY for soft, _ in limits)


def forbid_core_file() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
