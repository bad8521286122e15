"""The resource limits that a job script sets for its program, and that would stop our own work."""

from __future__ import annotations

import resource


def lift() -> None:
    """Raise this process's limits on memory and CPU time as far as they may go."""
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (hard, hard))


def is_memory_limited() -> bool:
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(soft != resource.RLIM_INFINITY for soft, _ in limits)


def forbid_core_file() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
