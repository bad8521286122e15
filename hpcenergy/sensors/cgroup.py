"""The limits that control groups put on the CPUs of this process's job."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hpcenergy.sensors.sysfs import cpu_list, read_text


def _folders(root: str, procfs: str, controller: str) -> Iterator[str]:
    """Yield the job's group and those above it.

    Version 1 has a tree for each controller. Version 2 has one tree, listed with no controller.
    """
    paths: dict[str, str] = {}
    for line in read_text(f"{procfs}/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), path)
    # Below the job, Slurm has narrower groups for a step and a task.
    levels = paths.get(controller, "").partition("/step_")[0].split("/")
    for depth in range(len(levels), 0, -1):
        yield "/".join([root, controller, *levels[:depth]])


def job_cpus(root: str, procfs: str) -> list[int]:
    """List the CPUs in the job's cpuset. The list is empty if there is no cpuset."""
    for controller, name in (("cpuset", "cpuset.effective_cpus"), ("", "cpuset.cpus.effective")):
        for folder in _folders(root, procfs, controller):
            if cpus := cpu_list(read_text(f"{folder}/{name}")):
                return cpus
    return []


def cpu_quota(root: str, procfs: str) -> float:
    """Return how many CPUs' worth of time the job may use, as in a container. It may be infinite."""
    limits = [read_text(f"{folder}/cpu.max").split() for folder in _folders(root, procfs, "")]
    limits += [
        [read_text(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")]
        for folder in _folders(root, procfs, "cpu")
    ]
    given = [[int(word) for word in words if word.isdecimal()] for words in limits]
    return min((pair[0] / pair[1] for pair in given if len(pair) == 2 and all(pair)), default=math.inf)
