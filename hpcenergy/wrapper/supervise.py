"""Running the launcher as if it had been started in our place."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.system import installation
from hpcenergy.system.installation import native_path
from hpcenergy.wrapper import caller_state

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
#: A shell must see us stop at Ctrl-Z, and a fault is our own.
_OUR_OWN = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}
_AWAITED = signal.valid_signals() - _OUR_OWN

#: A witness that is silent for this long has been stopped.
_WITNESS_SECONDS = 5.0
#: How often to look whether a rank has asked for the job's end.
_REQUEST_SECONDS = 0.25


class Outcome(NamedTuple):
    """How the launcher ended."""

    #: The launcher's exit code, or minus the signal that killed it.
    code: int
    #: Whether the job was told to stop.
    interrupted: bool
    #: Whether it died of a signal that it had sent to its own process group.
    ended_itself: bool = False

    @property
    def status(self) -> int:
        """The exit status as a shell gives it."""
        return self.code if self.code >= 0 else 128 - self.code

    def as_metadata(self) -> JobMetadata:
        """Describe the job's end, which is now, for its spool."""
        ending = JobMetadata(
            exit_code=self.status,
            interrupted=self.interrupted or (self.code < 0 and not self.ended_itself),
            end_epoch_ns=time.time_ns(),
        )
        if self.ended_itself:
            ending["ended_itself"] = True
        return ending


def _block(numbers: set[signal.Signals]) -> set[int]:
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, numbers))


def become(
    command: list[str], mask: set[int] | None = None, environment: dict[bytes, bytes] | None = None
) -> NoReturn:
    """Exec the command, undoing what Python did to the process when it started."""
    caller_state.restore_signals(_block(set()) if mask is None else mask)
    environment = environment or caller_state.environment()
    try:
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:  # A shell would run a script that has no #! line.
                raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.write(2, f"hpcenergy: cannot run {command[0]}: {error.strerror}\n".encode(errors="replace"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


class _Witness:
    """Tells a signal to us alone from one to the whole process group or job: see launch/witness.c."""

    def __init__(self) -> None:
        self._pid = 0
        # The job is already running. Without a witness, every signal is passed on.
        with contextlib.suppress(OSError, Error):
            questions, self._questions = os.pipe()
            self._answers, answers = os.pipe()
            actions = [(os.POSIX_SPAWN_DUP2, questions, 0), (os.POSIX_SPAWN_DUP2, answers, 1)]
            program = native_path("signal-witness")
            self._pid = os.posix_spawn(program, ["signal-witness"], {}, file_actions=actions)
            # Our copy of the questions' far end stays open, or asking a dead witness would be SIGPIPE.
            os.close(answers)

    def _sender(self, number: int) -> int:
        """Ask the witness for the pid that sent it this signal. Return -1 if that is unknown."""
        if self._pid:
            os.write(self._questions, bytes([number]))
            # Not select, which fails if the job was given a thousand descriptors.
            poll = select.poll()
            poll.register(self._answers, select.POLLIN)
            if poll.poll(_WITNESS_SECONDS * 1000) and (answer := os.read(self._answers, 4)):
                return int.from_bytes(answer, sys.byteorder, signed=True)
            self.dismiss()
        return -1

    def also_got(self, received: signal.struct_siginfo) -> bool:
        """Tell whether the witness got this signal too, from the same sender."""
        number = received.si_signo
        if self._sender(number) != received.si_pid:
            return False
        # Ordinary signals do not queue: two in quick succession may have been one to the witness.
        while number < signal.SIGRTMIN and signal.sigtimedwait({number}, 0):
            self._sender(number)
        return True

    def dismiss(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = 0


def _left_its_own_group(child: int) -> bool:
    """Tell whether the child has moved from our process group to another, as ``timeout`` does.

    Started in our place, it would have led this group, and would still be in it.
    """
    return os.getpid() == os.getpgrp() != os.getpgid(child)


def _pass_on(number: int, child: int) -> None:
    with contextlib.suppress(PermissionError):  # It has become another user, as under sudo.
        os.kill(child, number)


def run(
    command: list[str],
    requested_status: Callable[[], int | None] | None = None,
    started: Callable[[], None] = lambda: None,
    stand_ins: dict[int, int] | None = None,
    environment: dict[bytes, bytes] | None = None,
) -> Outcome:
    """Run the command to its end, and see that each signal reaches it once.

    Once ``requested_status`` gives one, the command is ended, and that is its status. Signals stay blocked
    afterwards, so that the job's data can be saved. A thread that ``started`` begins has them blocked too.
    ``stand_ins`` has what the command gets in place of some of our descriptors.
    """
    mask = _block(_AWAITED)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        child = os.fork()
    except OSError as error:
        raise Error(
            f"cannot start the job: {error.strerror}", "check `ulimit -u` and the free memory"
        ) from None
    if child == 0:
        signal.signal(signal.SIGCHLD, on_child)
        for fd, stand_in in (stand_ins or {}).items():
            os.dup2(stand_in, fd)
        become(command, mask, environment)
    # After the fork, so that the witness cannot have had a signal that the command has not.
    witness = _Witness()
    started()

    interrupted, status, own_signals = False, None, set()
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if requested_status is None or status is not None:
            received = signal.sigwaitinfo(_AWAITED)
        elif (status := requested_status()) is not None:
            _pass_on(signal.SIGTERM, child)
            continue
        elif waited := signal.sigtimedwait(_AWAITED, _REQUEST_SECONDS):
            received = waited
        else:
            continue
        number = received.si_signo
        if number == signal.SIGCHLD:
            continue
        if received.si_pid == child:  # As from `trap 'kill 0' EXIT`. It has had this signal, if it wants it.
            own_signals.add(number)
            witness.also_got(received)
            continue
        interrupted |= number in _ENDING and signal.getsignal(number) is not signal.SIG_IGN
        if not witness.also_got(received) or _left_its_own_group(child):
            _pass_on(number, child)
    witness.dismiss()
    while late := signal.sigtimedwait(_ENDING, 0):
        if late.si_pid == child:
            own_signals.add(late.si_signo)
        else:
            interrupted |= late.si_signo != signal.SIGHUP
    code = os.waitstatus_to_exitcode(ended[1]) if status is None else status
    return Outcome(code, interrupted, -code in own_signals & {signal.SIGTERM, signal.SIGINT})


def exit_like(outcome: Outcome) -> NoReturn:
    """End as the launcher did, so that the shell sees the same status."""
    if outcome.code < 0:
        number = -outcome.code
        installation.forbid_core_file()
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        os.kill(os.getpid(), number)
    os._exit(outcome.status)
