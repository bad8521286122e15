"""Doing what follows a job in a process of its own, whose crash cannot change the job's exit status."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from hpcenergy.errors import Error
from hpcenergy.system import limits

#: A Ctrl-C this soon after the job's end was still meant for the job.
_REPEAT_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
#: The work's own account of its failure is cut to this, which a pipe holds without a reader.
_CAUSE_BYTES = 4096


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


def _be_child(work: Callable[[], None], name: str, causes: int) -> NoReturn:
    status = 1
    try:
        _prepare_child()
        _allow_interrupt()
        work()
        status = 0
    except BaseException as error:
        cause = str(error).partition(";")[0] if isinstance(error, Error) else f"{name} stopped ({error!r})"
        os.write(causes, cause.encode(errors="backslashreplace")[:_CAUSE_BYTES])
    finally:
        os._exit(status)


def _wait(child: int) -> int:
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if signal.sigwaitinfo({signal.SIGCHLD, signal.SIGINT}).si_signo == signal.SIGINT:
            os.kill(child, signal.SIGINT)
    return os.waitstatus_to_exitcode(ended[1])


def failure_of(work: Callable[[], None], name: str) -> str | None:
    """Do some work, and say why it failed if it did. Signals must be as ``supervise.run`` leaves them."""
    try:
        causes, childs_end = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        if (child := os.fork()) == 0:
            _be_child(work, name, childs_end)
    except OSError as error:
        return f"{name} could not start ({error.strerror})"
    if not (code := _wait(child)):
        return None
    with contextlib.suppress(BlockingIOError):
        return os.read(causes, _CAUSE_BYTES).decode(errors="replace")
    how = f"was ended by {signal.strsignal(-code)!r}" if code < 0 else f"crashed with status {code}"
    return f"{name} {how}, perhaps for lack of memory"
