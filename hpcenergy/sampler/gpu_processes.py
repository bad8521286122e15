"""The processes that GPUs list: whose they are, and from when to when they were seen."""

from __future__ import annotations

import os
import time

from hpcenergy.sampler import processes
from hpcenergy.spool.writer import SpoolWriter

#: A list that does not change is read every 5 s.
_GONE_NS = 12 * 10**9
_MPS_SERVER = b"nvidia-cuda-mps"
#: The step of salloc's shell. Any other, like any other recording, is work of its own.
_SHELL_STEP = b"4294967290"


def _is_the_jobs(pid: int, theirs: dict[bytes, bytes]) -> bool:
    """Tell whether a process of no rank is a server that the job started beforehand, such as MPS or Ray."""
    job = os.environb.get(b"SLURM_JOB_ID")
    if theirs and processes.read(pid, "comm").startswith(_MPS_SERVER):
        return theirs.get(b"SLURM_JOB_ID", job) == job
    is_apart = b"HPCENERGY_RANK_FILE" in theirs or theirs.get(b"SLURM_STEP_ID", _SHELL_STEP) != _SHELL_STEP
    return job is not None and theirs.get(b"SLURM_JOB_ID") == job and not is_apart


class GpuProcesses:
    """Writes one record when a process is first seen on a GPU, and one when it has gone."""

    def __init__(self, spool: SpoolWriter, ranks: dict[int, str]) -> None:
        self._spool, self._ranks = spool, ranks
        self._last_seen: dict[tuple[str, int], int] = {}

    def saw(self, sensor: str, pid: int, time_ns: int) -> None:
        if (sensor, pid) not in self._last_seen:
            variables = processes.variables(pid)
            self._spool.add_record(
                "gpu_process",
                sensor=sensor,
                pid=pid,
                time_ns=time_ns,
                rank=processes.rank_of(pid, self._ranks),
                # A daemon has left its parents, and the rank may be another sampler's.
                rank_file=os.fsdecode(os.path.basename(variables.get(b"HPCENERGY_RANK_FILE", b""))),
                is_jobs=_is_the_jobs(pid, variables),
            )
        self._last_seen[sensor, pid] = time_ns

    def write_the_gone(self, last: bool) -> None:
        for (sensor, pid), time_ns in list(self._last_seen.items()):
            if last or time.monotonic_ns() - time_ns > _GONE_NS:
                self._spool.add_record("gpu_process_gone", sensor=sensor, pid=pid, time_ns=time_ns)
                del self._last_seen[sensor, pid]
