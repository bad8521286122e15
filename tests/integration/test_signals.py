"""Signals do to a job under hpcenergy what they do to the same launch without it."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import termios
from signal import SIGABRT, SIGHUP, SIGINT, SIGRTMIN, SIGTERM, SIGUSR1, SIGUSR2

import pytest

from support.jobs import HPCENERGY, wait_until


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # Tests that run in the background or under nohup ignore these.
    for number in (SIGINT, SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Job:
    """tests/programs/checkpoint.c, launched on a terminal of its own."""

    def __init__(self, shell, line, ranks):
        self.shell, self.ranks, self.screen = shell, ranks, b""
        self.terminal, device = pty.openpty()
        self.process = shell.start(
            *line,
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(device)

    def signals(self):
        """What each rank has had."""
        return sorted(list(path.read_bytes()) for path in self.shell.folder.glob("signals.*"))

    def wait_for(self, number):
        wait_until(lambda: sum(number in had for had in self.signals()) == self.ranks)

    def shows(self, text):
        with contextlib.suppress(OSError):
            while select.select([self.terminal], [], [], 0)[0]:
                self.screen += os.read(self.terminal, 4096)
        return text in self.screen

    def to_process(self, number):
        self.process.send_signal(number)

    def to_group(self, number):
        os.killpg(self.process.pid, number)

    def ctrl_c(self):
        os.write(self.terminal, b"\x03")

    def flush(self, marker=SIGUSR2):
        """A signal to the wrapper alone takes the longest way, so a duplicate would arrive before it."""
        self.to_process(marker)
        self.wait_for(marker)

    def stop(self):
        (self.shell.folder / "stop").touch()


def outcome(shell, line, act, ranks):
    """The exit status, and each rank's signals."""
    for path in [*shell.folder.glob("signals.*"), *shell.folder.glob("stop")]:
        path.unlink()
    job = Job(shell, line, ranks)
    try:
        wait_until(lambda: len(job.signals()) == ranks)
        act(job)
        return job.process.wait(60), job.signals()
    finally:
        job.stop()
        job.process.kill()
        job.process.wait()
        os.close(job.terminal)


def both(shell, launcher, act):
    """The outcomes of the bare and the wrapped launch. The job file must be written."""
    ranks = 2 if launcher else 1
    line = [*launcher, *(["-n", ranks] if launcher else []), shell.compile("checkpoint.c")]
    bare = outcome(shell, line, act, ranks)
    wrapped = outcome(shell, [HPCENERGY, "-q", "run", *line], act, ranks)
    assert shell.summary()["job"]["ranks"] == ranks
    return bare, wrapped


@pytest.mark.parametrize("send", [Job.to_process, Job.to_group])
def test_each_signal_reaches_a_plain_program_once(shell, send):
    numbers = [SIGTERM, SIGUSR1, SIGINT, SIGHUP, SIGABRT, SIGRTMIN]

    def act(job):
        for number in numbers:
            send(job, number)
            job.wait_for(number)
        job.flush()
        job.stop()

    bare, wrapped = both(shell, [], act)
    assert wrapped == bare == (0, [[*numbers, SIGUSR2]])


def test_a_burst_of_queued_signals_to_the_group_is_not_added_to(shell):
    def act(job):
        for _ in range(20):
            job.to_group(SIGRTMIN)
        wait_until(lambda: len(job.signals()[0]) >= 20)
        # A lower number would overtake those that are still queued.
        job.flush(SIGRTMIN + 1)
        job.stop()

    bare, wrapped = both(shell, [], act)
    assert wrapped == bare == (0, [[SIGRTMIN] * 20 + [SIGRTMIN + 1]])


@pytest.mark.parametrize("send", [Job.to_process, Job.to_group])
def test_sigusr1_reaches_each_rank_once(shell, launcher, send):
    def act(job):
        send(job, SIGUSR1)
        job.wait_for(SIGUSR1)
        # MPICH's launcher passes on no other harmless signal.
        if "mpich" in launcher[0]:
            job.to_process(SIGTERM)
            job.wait_for(SIGTERM)
        else:
            job.flush()
        job.stop()

    bare, wrapped = both(shell, launcher, act)
    assert wrapped == bare
    assert [had.count(SIGUSR1) for had in wrapped[1]] == [1, 1]


@pytest.mark.parametrize("send", [Job.to_process, Job.to_group])
def test_sigterm_does_what_the_launcher_makes_of_it(shell, launcher, send):
    def act(job):
        send(job, SIGTERM)
        if launcher != ["srun"]:
            job.wait_for(SIGTERM)
            job.stop()

    bare, wrapped = both(shell, launcher, act)
    assert wrapped == bare
    # srun answers SIGTERM by killing its tasks outright.
    assert wrapped[1] == [[] if launcher == ["srun"] else [SIGTERM]] * 2


@pytest.mark.parametrize("how", ["usr1", "ctrl_c"])
def test_a_signal_reaches_the_ranks_of_a_script_s_launcher_as_without_us(shell, launcher, how):
    def act(job):
        job.to_group(SIGUSR1)
        job.wait_for(SIGUSR1)
        if how == "ctrl_c":
            job.ctrl_c()
            wait_until(lambda: job.shows(b"one more") or all(len(had) > 1 for had in job.signals()))
        job.stop()

    script = 'trap : USR1 INT; "$@"; exit 3'
    bare, wrapped = both(shell, ["bash", "-c", script, "bash", *launcher], act)
    assert wrapped == bare
    assert [had.count(SIGUSR1) for had in wrapped[1]] == [1, 1]


def test_ctrl_c_twice_reaches_a_plain_program_twice(shell):
    def act(job):
        job.ctrl_c()
        job.wait_for(SIGINT)
        job.flush(SIGUSR1)
        job.ctrl_c()
        wait_until(lambda: job.signals()[0][-1] == SIGINT)
        job.flush()
        job.stop()

    bare, wrapped = both(shell, [], act)
    assert wrapped == bare == (0, [[SIGINT, SIGUSR1, SIGINT, SIGUSR2]])


def test_one_ctrl_c_only_makes_srun_print_its_status(slurm):
    def act(job):
        job.ctrl_c()
        wait_until(lambda: job.shows(b"one more within 1 sec"))
        job.flush()
        job.stop()

    bare, wrapped = both(slurm, ["srun"], act)
    assert wrapped == bare == (0, [[SIGUSR2]] * 2)


def test_one_ctrl_c_makes_mpirun_tell_each_rank_once(shell, mpirun):
    number = SIGINT if "mpich" in mpirun[0] else SIGTERM

    def act(job):
        job.ctrl_c()
        job.wait_for(number)
        job.stop()

    bare, wrapped = both(shell, mpirun, act)
    assert wrapped == bare
    assert wrapped[1] == [[number]] * 2


def test_a_second_ctrl_c_ends_the_job_as_it_would_without_us(shell, launcher):
    def act(job):
        job.ctrl_c()
        if launcher == ["srun"]:
            # The two must come within a second, which load can prevent.
            wait_until(lambda: job.shows(b"one more") and (job.ctrl_c() or job.shows(b"sending Ctrl-C")))
        else:
            job.wait_for(SIGINT if "mpich" in launcher[0] else SIGTERM)
            job.ctrl_c()

    bare, wrapped = both(shell, launcher, act)
    if "mpich" in launcher[0]:
        # Hydra itself exits with 0 about once in 50 tries on a busy machine.
        assert {wrapped[0], bare[0]} <= {0, 255}
        assert wrapped[1] == bare[1]
    else:
        assert wrapped[0] == bare[0] != 0


def test_a_ctrl_c_that_just_misses_the_job_does_not_stop_the_merge(shell):
    def act(job):
        job.stop()
        wait_until(
            lambda: (
                any(any(one.glob("*exit.json")) for one in shell.spools()) or job.process.poll() is not None
            )
        )
        job.ctrl_c()

    line = [HPCENERGY, "run", shell.compile("checkpoint.c")]
    assert outcome(shell, line, act, 1) == (0, [[]])
    assert shell.summary()["job"]["complete"]


def batch_outcome(slurm, script, act):
    """Each rank's signals. ``act`` gets a function that runs scancel and waits for its signal."""
    for path in [*slurm.folder.glob("signals.*"), *slurm.folder.glob("stop")]:
        path.unlink()

    def signals():
        return [list(path.read_bytes()) for path in slurm.folder.glob("signals.*")]

    def scancel(number, *options):
        slurm.run("scancel", *options, job)
        wait_until(lambda: all(number in had for had in signals()))

    job = slurm.run("sbatch", "--parsable", "-N2", input=f"#!/bin/sh\n{script}").stdout.strip()
    try:
        wait_until(lambda: len(signals()) == 2)
        act(scancel)
    finally:
        (slurm.folder / "stop").touch()
        wait_until(lambda: not slurm.run("squeue", "-h", "-j", job).stdout)
    return signals()


@pytest.mark.parametrize("whom", [[], ["--batch"]], ids=["steps", "batch"])
def test_scancels_sigusr1_reaches_each_rank_once(slurm, whom):
    def act(scancel):
        scancel(SIGUSR1, "--signal=USR1", *whom)
        scancel(SIGUSR2, "--signal=USR2", "--batch")

    program = slurm.compile("checkpoint.c")
    for wrapper in ("", "hpcenergy"):
        assert batch_outcome(slurm, f'exec {wrapper} srun "{program}"', act) == [[SIGUSR1, SIGUSR2]] * 2
    assert slurm.summary()["job"]["complete"]


def test_scancel_gives_each_rank_one_sigterm_and_the_job_file_is_written(slurm):
    def act(job):
        slurm.run("scancel", "--name=checkpoint")
        job.wait_for(SIGTERM)
        job.stop()

    bare, wrapped = both(slurm, ["srun", "-N2"], act)
    assert wrapped == bare
    assert wrapped[1] == [[SIGTERM]] * 2
