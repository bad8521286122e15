"""Whose processes use the node's GPUs and CPUs."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from hpcenergy.sensors.cpu.estimate import read_ticks
from hpcenergy.sensors.machine import Machine
from hpcenergy.sensors.sysfs import entries
from hpcenergy.store.spool.writer import SpoolWriter


def read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def status(pid: int) -> list[bytes]:
    """Return the fields of a process's stat file that follow its name. There are none if it has gone."""
    return read(pid, "stat").rpartition(b")")[2].split()


def variables_of(pid: int) -> dict[bytes, bytes]:
    """Return what a process was started with. Only the user's own processes can be read."""
    return dict(entry.partition(b"=")[::2] for entry in read(pid, "environ").split(b"\0") if entry)


def rank_of(pid: int, ranks: dict[int, str]) -> str | None:
    """Name the file of the rank that a process is, or descends from."""
    while pid > 1 and pid not in ranks:
        pid = int((status(pid) or [b"0"] * 2)[1])
    return ranks.get(pid)


#: A list that does not change is read every 5 s.
_GONE_NS = 12 * 10**9
_MPS_SERVER = b"nvidia-cuda-mps"
#: The step of salloc's shell. Any other, like any other recording, is work of its own.
_SHELL_STEP = b"4294967290"


def _is_the_jobs(pid: int, theirs: dict[bytes, bytes]) -> bool:
    """Tell whether a process of no rank is a server that the job started beforehand, such as MPS or Ray."""
    job = os.environb.get(b"SLURM_JOB_ID")
    if theirs and read(pid, "comm").startswith(_MPS_SERVER):
        return theirs.get(b"SLURM_JOB_ID", job) == job
    is_apart = b"HPCENERGY_RANK_FILE" in theirs or theirs.get(b"SLURM_STEP_ID", _SHELL_STEP) != _SHELL_STEP
    return job is not None and theirs.get(b"SLURM_JOB_ID") == job and not is_apart


def _exists(pid: int) -> bool:
    """Tell whether a pid is in use in our namespace, also where /proc hides other users' processes."""
    try:
        return pid > 0 and os.getpgid(pid) >= 0
    except OSError:
        return False


class GpuProcesses:
    """Writes one record when a process is first seen on a GPU, and one when it has gone."""

    def __init__(self, spool: SpoolWriter, ranks: dict[int, str]) -> None:
        self._spool, self._ranks = spool, ranks
        self._last_seen: dict[tuple[str, int], int] = {}

    def saw(self, sensor: str, pid: int, time_ns: int) -> None:
        if (sensor, pid) not in self._last_seen:
            variables = variables_of(pid)
            self._spool.add_record(
                "gpu_process",
                sensor=sensor,
                pid=pid,
                time_ns=time_ns,
                rank=rank_of(pid, self._ranks),
                # A daemon has left its parents, and the rank may be another sampler's.
                rank_file=os.fsdecode(os.path.basename(variables.get(b"HPCENERGY_RANK_FILE", b""))),
                is_jobs=_is_the_jobs(pid, variables),
                exists=_exists(pid),
            )
        self._last_seen[sensor, pid] = time_ns

    def write_the_gone(self, last: bool) -> None:
        for (sensor, pid), time_ns in list(self._last_seen.items()):
            if last or time.monotonic_ns() - time_ns > _GONE_NS:
                self._spool.add_record("gpu_process_gone", sensor=sensor, pid=pid, time_ns=time_ns)
                del self._last_seen[sensor, pid]


#: The first look is after the program's start, so as not to delay that. The pauses grow up to the longest.
_FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0
_KERNEL_THREAD = 0x00200000
#: Places in what ``status`` returns.
_FLAGS, _USER_TICKS, _SYSTEM_TICKS, _START = 6, 11, 12, 19

#: A pid and its start, which together are never used twice.
_Process = tuple[int, bytes]


class OtherWork:
    """Looks at the processes in a thread of its own, since a read of /proc can hang."""

    def __init__(self, machine: Machine, spool: SpoolWriter, ranks: dict[int, str]) -> None:
        self._machine, self._spool, self._ranks = machine, spool, ranks
        self._is_jobs: dict[_Process, bool] = {}
        self._unwritten: dict[str, float] | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def write(self) -> None:
        """Write the totals so far, if they are new."""
        if totals := self._unwritten:
            self._unwritten = None
            self._spool.add_record("other_work", **totals)

    def _watch(self) -> None:
        pause, ticks_a_second = _FIRST_SECONDS, os.sysconf("SC_CLK_TCK")
        time.sleep(pause)
        begin, busy_at_begin, before, others = time.monotonic(), self._busy_ticks(), self._ticks(), 0
        while True:
            time.sleep(pause)
            pause, now = min(2 * pause, _LONGEST_SECONDS), self._ticks()
            gains = {process: ticks - before.get(process, 0) for process, ticks in now.items()}
            self._is_jobs = {one: self._belongs(one) for one in now if gains[one] or one in self._is_jobs}
            others += sum(gains[one] for one, is_jobs in self._is_jobs.items() if not is_jobs)
            before = now
            self._unwritten = {
                "seconds": time.monotonic() - begin,
                "busy_seconds": (self._busy_ticks() - busy_at_begin) / ticks_a_second,
                "other_seconds": others / ticks_a_second,
            }

    def _busy_ticks(self) -> int:
        return sum(busy for busy, _ in read_ticks(self._machine.procfs).values())

    def _ticks(self) -> dict[_Process, int]:
        """Read the CPU time of each process. The kernel's own threads work for whoever runs."""
        pids = [int(name) for name in entries(self._machine.process_folder) if name.isdecimal()]
        return {
            (pid, fields[_START]): int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])
            for pid in pids
            if (fields := status(pid)) and not int(fields[_FLAGS]) & _KERNEL_THREAD
        }

    def _belongs(self, process: _Process) -> bool:
        if process in self._is_jobs:
            return self._is_jobs[process]
        pid, job = process[0], os.environb.get(b"SLURM_JOB_ID")
        if pid == os.getpid() or rank_of(pid, self._ranks):
            return True
        theirs = variables_of(pid)
        if job and theirs:
            return theirs.get(b"SLURM_JOB_ID") == job
        # One that has just gone cannot be asked.
        return b"HPCENERGY_RANK_FILE" in theirs or (status(pid) or [b"Z"])[0] == b"Z"
