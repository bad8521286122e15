"""Carrying out a study's runs, one at a time."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

from hpcenergy.errors import Error
from hpcenergy.experiments.study.folder import StudyFolder
from hpcenergy.experiments.study.plan import Plan, PlannedRun
from hpcenergy.model import secrets
from hpcenergy.wrapper import launch, supervise
from hpcenergy.wrapper.output_tap import Tap
from hpcenergy.wrapper.printed_lines import note_work_in_log

#: SIGUSR1 is the usual warning of a time limit.
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
#: Less than Slurm's usual 30 s from SIGTERM to SIGKILL.
_GRACE_SECONDS = 20.0
#: Past the time limit Slurm refuses new steps at once, but may take half a minute to send its signal.
_ALLOCATION_ENDED = re.compile(rb"srun: error: .*(already completing or completed|job \d+ has expired)")


class Result(NamedTuple):
    """How one run ended."""

    #: Why the run does not count, or None.
    problem: str | None
    log: str
    seconds: float


def rehearse(plan: Plan, here: bool) -> None:
    """Raise now any Error that a later run would be refused with.

    ``here`` is false if the runs will be on other machines, whose sensors cannot be checked.
    """
    with tempfile.TemporaryDirectory(prefix="hpcenergy-") as folder:
        for number, run in enumerate(plan.configurations()):
            options = plan.recording(run, os.path.join(folder, "job.h5"))
            if number or not here:
                options = options._replace(sensors=None)
            launch.prepare(plan.launch_line(run), options)


class Runner:
    """Carries out runs, and notices a signal to stop.

    Until it is closed, signals are blocked and it collects them itself, so that none can split a step.
    """

    def __init__(self, plan: Plan, folder: StudyFolder) -> None:
        self._plan, self._folder = plan, folder
        self._stopping = {number for number in _STOPPING if signal.getsignal(number) is not signal.SIG_IGN}
        self._mask: set[int] = set(
            signal.pthread_sigmask(signal.SIG_BLOCK, {*self._stopping, signal.SIGCHLD})
        )
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._stop = 0

    def stop_signal(self) -> int:
        """Return the signal that told the study to stop, or 0."""
        if not self._stop and (received := signal.sigtimedwait(self._stopping, 0)):
            self._stop = received.si_signo
        return self._stop

    def close(self) -> None:
        """Unblock the signals."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _start(self, command: list[str], log: int) -> int:
        child = os.fork()
        if child == 0:
            try:
                # Out of the terminal's reach: srun would answer one Ctrl-C with a question, in the log.
                os.setsid()
                os.dup2(log, 1)
                os.dup2(log, 2)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                supervise.become(command, self._mask)
            finally:
                os._exit(126)
        return child

    def _wait(self, child: int, tick: Callable[[], None]) -> supervise.Outcome:
        """Wait for the launcher, ending it if the study is told to stop."""
        deadline = None
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received = signal.sigtimedwait({*self._stopping, signal.SIGCHLD}, 1)
            if received and received.si_signo != signal.SIGCHLD:
                self._stop = self._stop or received.si_signo
            if self._stop and deadline is None:
                deadline = time.monotonic() + _GRACE_SECONDS
                _signal_group(child, signal.SIGTERM)
            elif deadline is not None and time.monotonic() > deadline:
                _signal_group(child, signal.SIGKILL)
            tick()
        return supervise.Outcome(os.waitstatus_to_exitcode(ended[1]), bool(self.stop_signal()))

    def _record(self, run: PlannedRun, log: int, tick: Callable[[], None]) -> str | None:
        """Record and merge one run. Return why it does not count, or None."""
        from hpcenergy.api.merge import merge_spool

        line, path = self._plan.launch_line(run), self._folder.recording(run)
        os.write(log, os.fsencode(f"$ {shlex.join(secrets.mask_words(line))}\n"))
        command, options, spool, *_ = launch.prepare(line, self._plan.recording(run, path))
        tap = Tap(spool, options, log)
        outcome = self._wait(self._start(command, log), tick)
        spool.note_exit(**outcome.as_metadata())
        tap.stop()
        tap.reap()
        note_work_in_log(spool)
        problem = f"exit status {outcome.status}" if outcome.status else None
        if not spool.files():
            spool.remove([])
            if _ALLOCATION_ENDED.search(os.pread(log, 1 << 20, 0)):
                self._stop = self._stop or signal.SIGTERM
            return problem or "nothing was recorded"
        merged = merge_spool(spool, path, keep=False)
        if merged.damaged_files:
            return problem or "its recording is damaged"
        if not merged.is_finished:
            return problem or "it was still running when its launcher ended"
        return problem

    def run(self, run: PlannedRun, tick: Callable[[], None]) -> Result:
        """Carry out one run, and file it as done or as failed. ``tick`` is called about once a second."""
        begin, path = time.monotonic(), self._folder.log(run)
        try:
            with open(path, "w+b") as log:
                try:
                    problem = self._record(run, log.fileno(), tick)
                except Error as error:
                    problem = error.cause
                    log.write(os.fsencode(f"hpcenergy: {error}\n"))
            # A program that was told to stop may well exit with 0, with part of its work done.
            if self.stop_signal():
                problem = "interrupted"
            if problem:
                path = self._folder.set_apart(run)
            else:
                self._folder.keep(run)
        except OSError as error:
            raise Error(
                f"cannot write in {self._folder.path}: {error.strerror}", "fix that, then run it again"
            ) from None
        return Result(problem, path, time.monotonic() - begin)


def _signal_group(child: int, number: int) -> None:
    with contextlib.suppress(PermissionError):
        try:
            os.killpg(child, number)
        except ProcessLookupError:  # It has not made its group yet.
            os.kill(child, number)
