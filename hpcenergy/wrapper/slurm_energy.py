"""Asking Slurm for its own energy accounting: rarely, and in a thread for which the job never waits."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import threading
import time

from hpcenergy.model.metadata import SlurmAnswer, SlurmCounters
from hpcenergy.model.slurm import PLUGINS, expand_hosts
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.wrapper import caller_state

_CONFIG = ["scontrol", "show", "config"]
_STEP = re.compile(r"^([^|\n]+)\|([^|\n]+)\|(\d+)\|(\d+)$", re.MULTILINE)

_FIRST_SECONDS = 1.0
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 600.0
_PATIENCE_SECONDS, _LAST_PATIENCE_SECONDS = 10.0, 0.5
_MOST_FAILURES = 3
_STACK_BYTES = 4 << 20
#: An ensemble may run thousands at once, and a few are enough to cover its nodes.
_MOST_STEPS = 64


def pause_seconds(elapsed: float, nodes: int, answer_seconds: float, age_seconds: float) -> float:
    """Choose the time until the next query, which goes to the controller and to each node."""
    growing = min(elapsed / 4, _LONGEST_PAUSE_SECONDS)
    return max(_SHORTEST_PAUSE_SECONDS, growing, nodes / 10, 100 * answer_seconds, 2 * age_seconds)


def plugin_in(config: str) -> str:
    """Name the plugin whose counters sstat gives, or return "" if it gives none."""
    found = dict(re.findall(r"^(AcctGatherEnergyType|JobAcctGatherType) *= *(\S+)", config, re.MULTILINE))
    names = [
        re.sub(r"\w+/", "", found.get(key, "none")) for key in ("AcctGatherEnergyType", "JobAcctGatherType")
    ]
    return "" if {"none", "(null)"} & set(names) else names[0]


class SlurmCommands:
    """Runs Slurm's commands, one at a time. Another thread can cut that short."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def output(self, command: list[str]) -> str | None:
        """Return what a command printed, or None if it failed."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired), contextlib.ExitStack() as stack:
            with self._lock:
                if self._is_closed:
                    return None
                process = self._process = stack.enter_context(
                    subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.DEVNULL,
                        env=caller_state.environment(),
                    )
                )
            stack.callback(process.kill)
            printed = process.communicate(timeout=_PATIENCE_SECONDS)[0]
            return None if process.returncode else printed.decode(errors="replace")
        return None

    def plugin(self) -> str | None:
        """Name the cluster's energy plugin. Return "" if it has none, and None if Slurm does not say."""
        config = self.output(_CONFIG)
        return None if config is None else plugin_in(config)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()


class Accounting:
    """Keeps the energy counters of a job's steps in its spool."""

    def __init__(self, spool: SpoolFolder) -> None:
        self._spool, self._commands, self._ended = spool, SlurmCommands(), threading.Event()
        self._has_counters = False
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        threading.stack_size(_STACK_BYTES)  # and not the program's limit, which may be more than all memory
        with contextlib.suppress(RuntimeError):  # No more threads are allowed.
            self._thread.start()

    def stop(self, is_hurried: bool) -> None:
        """Allow a moment for a last query, which the step of a batch script can still answer."""
        self._ended.set()
        if self._has_counters and not is_hurried:
            self._thread.join(_LAST_PATIENCE_SECONDS)
        self._commands.close()
        if self._thread.is_alive():
            self._thread.join(_LAST_PATIENCE_SECONDS)

    def _wait_for_job(self) -> str | None:
        """Return the job's id once it runs. On a login node, only its ranks know it."""
        pause = _FIRST_SECONDS
        while not self._ended.wait(pause):
            if job := os.environ.get("SLURM_JOB_ID") or self._spool.slurm_job_id():
                return job
            pause = min(1.1 * pause, _SHORTEST_PAUSE_SECONDS)
        return None

    def _ask(self, job: str) -> SlurmAnswer | None:
        begin_ns = time.time_ns()
        printed = self._commands.output(
            ["sstat", "-nPa", "-j", job, "-o", "JobID,Nodelist,NTasks,ConsumedEnergyRaw"]
        )
        if printed is None:
            return None
        steps = [
            (step, hosts, int(tasks), int(joules)) for step, hosts, tasks, joules in _STEP.findall(printed)
        ]
        return {"begin_ns": begin_ns, "end_ns": time.time_ns(), "steps": steps[:_MOST_STEPS]}

    def _follow(self) -> None:
        job = self._wait_for_job()
        plugin = job and self._commands.plugin()
        if not job or not plugin or plugin not in PLUGINS:
            return
        counters: SlurmCounters = {"plugin": plugin, "answers": []}
        begin, failures, self._has_counters = time.monotonic(), 0, True
        while failures < _MOST_FAILURES:
            is_last, asked = self._ended.is_set(), time.monotonic()
            answer = self._ask(job)
            answer_seconds = time.monotonic() - asked
            failures = 0 if answer else failures + 1
            if answer and answer["steps"]:
                counters["answers"].append(answer)
                self._spool.note_slurm_counters(counters)
            if is_last:
                return
            nodes = sum(len(expand_hosts(hosts)) for _, hosts, _, _ in answer["steps"]) if answer else 0
            self._ended.wait(pause_seconds(asked - begin, nodes, answer_seconds, PLUGINS[plugin].age_seconds))
