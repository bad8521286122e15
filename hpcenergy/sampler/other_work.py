"""How busy other people's processes keep the node's CPUs while the job runs."""

from __future__ import annotations

import os
import threading
import time

from hpcenergy.sampler import processes
from hpcenergy.sensors.cpu.load import read_ticks
from hpcenergy.sensors.machine import Machine
from hpcenergy.sensors.sysfs import entries
from hpcenergy.spool.writer import SpoolWriter

#: The first look is after the program's start, so as not to delay that. The pauses grow up to the longest.
_FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 60.0
_KERNEL_THREAD = 0x00200000
#: Places in ``processes.status``.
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
            if (fields := processes.status(pid)) and not int(fields[_FLAGS]) & _KERNEL_THREAD
        }

    def _belongs(self, process: _Process) -> bool:
        if process in self._is_jobs:
            return self._is_jobs[process]
        pid, job = process[0], os.environb.get(b"SLURM_JOB_ID")
        if pid == os.getpid() or processes.rank_of(pid, self._ranks):
            return True
        theirs = processes.variables(pid)
        if job and theirs:
            return theirs.get(b"SLURM_JOB_ID") == job
        # One that has just gone cannot be asked.
        return b"HPCENERGY_RANK_FILE" in theirs or (processes.status(pid) or [b"Z"])[0] == b"Z"
