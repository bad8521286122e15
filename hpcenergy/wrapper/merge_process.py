"""Merging a job in a process of its own, whose crash cannot change the job's exit status."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from hpcenergy.errors import Error
from hpcenergy.system import limits

#: A Ctrl-C this soon after the job's end was still meant for the job.
_REPEAT_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
#: The work's own account of its failure is cut to this, which a socket holds without a reader.
_CAUSE_BYTES = 4096
#: A child that got ready early gives its memory back after this. A longer job can spare the time.
_PATIENCE_MS = 60_000
_ANSWER_MS = 3000


def end_with_parent(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def _prepare_child() -> None:
    """End with the parent, be the first to go when memory runs out, and shed the program's soft limits."""
    end_with_parent(signal.SIGKILL)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    limits.forbid_core_file()
    limits.lift()


def _allow_interrupt() -> None:
    earliest = time.monotonic() + _REPEAT_SECONDS

    def interrupt(*_: object) -> None:
        if time.monotonic() >= earliest:
            # The parent passes on a Ctrl-C that we also got, and that must not stop the cleaning up.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def _be_child(work: Callable[[], None], causes: int) -> NoReturn:
    status = 1
    try:
        _allow_interrupt()
        work()
        status = 0
    except BaseException as error:
        cause = error.cause if isinstance(error, Error) else f"the merge stopped ({error!r})"
        os.write(causes, cause.encode(errors="backslashreplace")[:_CAUSE_BYTES])
    finally:
        os._exit(status)


def _is_called(warm_up: Callable[[], None], line: socket.socket) -> bool:
    """Get ready in silence, since the job is running, and wait for the word."""
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warm_up()
    os.dup2(stderr, 2)
    return _hears(line, _PATIENCE_MS) and bool(line.send(b"!"))


def _hears(line: socket.socket, milliseconds: int) -> bool:
    poll = select.poll()
    poll.register(line, select.POLLIN)
    return bool(poll.poll(milliseconds) and line.recv(1))


def _wait(child: int) -> int:
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if signal.sigwaitinfo({signal.SIGCHLD, signal.SIGINT}).si_signo == signal.SIGINT:
            os.kill(child, signal.SIGINT)
    return os.waitstatus_to_exitcode(ended[1])


class MergeProcess:
    """A child process that merges. Signals must be as ``supervise.run`` sets and leaves them."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._early: tuple[int, socket.socket] | None = None

    def get_ready(self, warm_up: Callable[[], None]) -> None:
        """Start the child now, so that what it must load is loaded while the launcher starts."""
        with contextlib.suppress(OSError):
            self._early = self._fork(warm_up)

    def _fork(self, warm_up: Callable[[], None] | None) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        if (child := os.fork()) == 0:
            try:
                ours.close()
                _prepare_child()
                if not warm_up or _is_called(warm_up, theirs):
                    _be_child(self._work, theirs.fileno())
            finally:
                os._exit(1)
        theirs.close()
        return child, ours

    def run(self, is_as_forked: bool) -> str | None:
        """Merge, and return why that failed, or None.

        A child that got ready early is used only if our own memory ``is_as_forked``, in all that it needs.
        """
        answered = False
        if self._early:
            child, line = self._early
            with contextlib.suppress(OSError):
                answered = (
                    is_as_forked and bool(line.send(b"!", socket.MSG_NOSIGNAL)) and _hears(line, _ANSWER_MS)
                )
            if not answered:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        try:
            child, line = self._early if self._early and answered else self._fork(None)
        except OSError as error:
            return f"the merge could not start ({error.strerror})"
        if not (code := _wait(child)):
            return None
        with contextlib.suppress(OSError):
            if cause := line.recv(_CAUSE_BYTES, socket.MSG_DONTWAIT):
                return cause.decode(errors="replace")
        how = f"was ended by {signal.strsignal(-code)!r}" if code < 0 else f"crashed with status {code}"
        return f"the merge {how}, perhaps for lack of memory"
