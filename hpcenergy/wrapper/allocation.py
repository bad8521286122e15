"""What the scheduler has given to the job that we are in."""

from __future__ import annotations

import contextlib
import os
import subprocess

from hpcenergy.model.hostlist import expand_hosts
from hpcenergy.model.metadata import SlurmIds

_FLUX_SECONDS = 5


def slurm_ids() -> SlurmIds:
    get = os.environ.get
    return SlurmIds(
        job_id=get("SLURM_JOB_ID"),
        array_job_id=get("SLURM_ARRAY_JOB_ID"),
        array_task_id=get("SLURM_ARRAY_TASK_ID"),
        restart_count=get("SLURM_RESTART_COUNT"),
    )


def slurm_hostlists() -> list[str]:
    """Return the nodes of each component of a Slurm job. Only a heterogeneous job has several."""
    lists: list[str] = []
    while hosts := os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(hosts)
    return lists or os.environ.get("SLURM_JOB_NODELIST", "").split()


def hostlist() -> str:
    """Return the allocation's nodes under Slurm, PBS, LSF or Flux as a list in Slurm's form, or nothing."""
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        if lists := slurm_hostlists():
            return ",".join(lists)
        if path := os.environ.get("PBS_NODEFILE"):
            with open(path) as file:
                return ",".join(dict.fromkeys(file.read().split()))
        if pairs := os.environ.get("LSB_MCPU_HOSTS"):
            return ",".join(pairs.split()[::2])
        if "FLUX_URI" in os.environ:
            asking = ["flux", "getattr", "hostlist"]
            return subprocess.run(
                asking, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_FLUX_SECONDS
            ).stdout.strip()
    return ""


def host_names() -> set[str]:
    return set(expand_hosts(hostlist()))
