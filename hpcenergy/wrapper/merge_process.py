"""Merging an ended job in a process of its own, whose crash cannot change the job's exit status.

A wide job is merged on its own nodes, which would otherwise stand idle.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from typing import NoReturn

from hpcenergy.errors import Error
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import installation
from hpcenergy.system.installation import own_environment, python_module
from hpcenergy.wrapper import allocation
from hpcenergy.wrapper.allocation import for_our_srun
from hpcenergy.wrapper.launchers.grammar import Mpirun
from hpcenergy.wrapper.launchers.site_grammars import grammar_of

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
    installation.forbid_core_file()
    installation.lift_limits()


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


def _run_child(work: Callable[[], None], causes: int) -> NoReturn:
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


def _warm_up_and_wait(warm_up: Callable[[], None], channel: socket.socket) -> bool:
    """Warm up silently, since the job is running. Return True once the parent asks for the merge."""
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    warm_up()
    os.dup2(stderr, 2)
    return _receives_byte(channel, _PATIENCE_MS) and bool(channel.send(b"!"))


def _receives_byte(channel: socket.socket, milliseconds: int) -> bool:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    return bool(poll.poll(milliseconds) and channel.recv(1))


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
                if not warm_up or _warm_up_and_wait(warm_up, theirs):
                    _run_child(self._work, theirs.fileno())
            finally:
                os._exit(1)
        theirs.close()
        return child, ours

    def run(self, may_reuse_child: bool) -> str | None:
        """Merge, and return why that failed, or None.

        ``may_reuse_child`` is False if we have learnt something since the fork that the early child lacks.
        """
        answered = False
        if self._early:
            child, channel = self._early
            with contextlib.suppress(OSError):
                answered = (
                    may_reuse_child
                    and bool(channel.send(b"!", socket.MSG_NOSIGNAL))
                    and _receives_byte(channel, _ANSWER_MS)
                )
            if not answered:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        try:
            child, channel = self._early if self._early and answered else self._fork(None)
        except OSError as error:
            return f"the merge could not start ({error.strerror})"
        if not (code := _wait(child)):
            return None
        with contextlib.suppress(OSError):
            if cause := channel.recv(_CAUSE_BYTES, socket.MSG_DONTWAIT):
                return cause.decode(errors="replace")
        how = f"was ended by {signal.strsignal(-code)!r}" if code < 0 else f"crashed with status {code}"
        return f"the merge {how}, perhaps for lack of memory"


#: A smaller spool is merged here before a launcher has started twice.
LEAST_BYTES = 512 << 20
#: With more ranks, they would only wait for the one that writes.
_MOST_RANKS = 32
_TRIAL_SECONDS = 60
_TRIAL = "import sys; from mpi4py import MPI; sys.exit(MPI.COMM_WORLD.size != int(sys.argv[1]))"


def _launch_words(spool: SpoolFolder, ranks: int) -> list[str] | None:
    job = spool.job()
    command = job.get("command", [])
    if job.get("launcher") == "mpirun":
        family = grammar.family if isinstance(grammar := grammar_of(command[0]), Mpirun) else ""
        one_per_node = (
            ["--map-by", "ppr:1:node"] if family.startswith(("openmpi", "prrte")) else ["-ppn", "1"]
        )
        return [command[0], "-n", str(ranks), *one_per_node] if family else None
    if "SLURM_JOB_ID" not in os.environ:
        return None
    # The job's own kind of MPI start-up is the one most likely to work.
    kind = [word for word in command if word.startswith("--mpi=")][:1]
    options = ["--overlap", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL", "--quiet"]
    return ["srun", "--job-name=hpcenergy", f"--nodes={ranks}", f"--ntasks={ranks}", *options, *kind]


def _prepare_launcher() -> None:
    end_with_parent(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_SETMASK, set())


def _succeeds(words: list[str], is_trial: bool) -> bool:
    environment = {os.fsencode(name): os.fsencode(value) for name, value in own_environment().items()}
    if words[0] == "srun":
        kind = {name: value for name, value in environment.items() if name == b"SLURM_MPI_TYPE"}
        environment = for_our_srun(environment) | kind
    environment.pop(b"_", None)  # With our own name here, the ranks would think that a shell started them.
    # Standard output is the job's.
    output = subprocess.DEVNULL if is_trial else 2
    try:
        with subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            preexec_fn=_prepare_launcher,
        ) as launcher:
            try:
                return launcher.wait(_TRIAL_SECONDS if is_trial else None) == 0
            finally:
                launcher.terminate()
    except (OSError, subprocess.SubprocessError):
        return False


def merged_on_allocation(spool: SpoolFolder, output: str, quiet: bool) -> bool:
    """Run ``hpcenergy merge`` under a launcher, if the job is wide and mpi4py works. True if that did it."""
    ranks = min(len(allocation.host_names()), _MOST_RANKS)
    if ranks < 2 or sum(map(os.path.getsize, spool.files())) < LEAST_BYTES or "spool_error" in spool.job():
        return False
    launcher = _launch_words(spool, ranks)
    merge = python_module("hpcenergy", "merge", spool.path, "-o", output.replace("%", "%%"))
    if quiet:
        merge.append("-q")
    return bool(
        launcher
        and _succeeds([*launcher, merge[0], "-c", _TRIAL, str(ranks)], is_trial=True)
        and (_succeeds([*launcher, *merge], is_trial=False) or not spool.exists())
    )
