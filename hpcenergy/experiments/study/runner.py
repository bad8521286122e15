"""A study's folder and batch script, and carrying out its runs. A run is done once its job file is there."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from hpcenergy.errors import Error
from hpcenergy.experiments.study.plan import Plan, PlannedRun, masked
from hpcenergy.experiments.study.standard_input import StandardInput
from hpcenergy.experiments.study.versions import Versions
from hpcenergy.model import secrets
from hpcenergy.model.provenance import Provenance
from hpcenergy.system import output_files
from hpcenergy.wrapper import caller_state, launch, supervise
from hpcenergy.wrapper.output_tap import Tap
from hpcenergy.wrapper.printed_lines import note_work_in_log
from hpcenergy.wrapper.survey import STUDY_SECONDS, Survey

_PLAN, _LOCK = "study.json", ".lock"
_LOGS, _RUNNING, _FAILED, _WARM_UP = "logs", "running", "failed", "warm-up"


class StudyFolder:
    """The folder that holds a study's plan, logs and job files."""

    def __init__(self, path: str) -> None:
        self.path = path

    def _at(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def has_results(self) -> bool:
        return bool(glob.glob(os.path.join(glob.escape(self.path), "*.h5")))

    def is_done(self, run: PlannedRun) -> bool:
        return os.path.exists(self._at(f"{run.name}.h5"))

    def provenance(self) -> dict[str, list[Provenance | None]]:
        """Read what the counted runs ran, by the name of their configuration."""
        from hpcenergy.api.open import provenance_in

        found: dict[str, list[Provenance | None]] = {}
        for path in sorted(glob.glob(os.path.join(glob.escape(self.path), "*.h5"))):
            found.setdefault(re.sub(r"-?r\d+\.h5$", "", os.path.basename(path)), []).append(
                provenance_in(path)
            )
        return found

    def set_aside(self) -> str:
        """Move all runs so far to a folder of their own, which is a study too. Return its path."""
        name = next(name for n in itertools.count(1) if not os.path.lexists(self._at(name := f"earlier-{n}")))
        self.make(name)
        try:
            shutil.copy(self._at(_PLAN), self._at(name))
            for entry in sorted(os.listdir(self.path), key=lambda entry: entry.endswith(".h5")):
                if entry.endswith(".h5") or entry in (_LOGS, _FAILED, _WARM_UP):
                    os.rename(self._at(entry), self._at(name, entry))
        except OSError as error:
            raise Error(
                f"cannot write in {self.path}: {error.strerror}", "fix that, then run it again"
            ) from None
        self.make(_LOGS)
        return self._at(name)

    def log(self, run: PlannedRun) -> str:
        """Return the path of a run's log."""
        return self._at(_LOGS, f"{run.name}.log")

    def recording(self, run: PlannedRun) -> str:
        """Return the path of a run's job file while the run does not count yet."""
        return self._at(_RUNNING, f"{run.name}.h5")

    def check(self, plan: Plan) -> None:
        """Raise Error if the folder holds the results of another study.

        Until a run has counted, the plan may change: the first try often has a typo.
        """
        if not self.has_results():
            return
        identity = plan.identity()
        try:
            with open(self._at(_PLAN)) as file:
                # An older study lacks some keys, and may hold secrets.
                earlier = masked({**identity, "sweeps": {}, **json.load(file)})
        except (OSError, ValueError, TypeError, AttributeError):
            raise Error(
                f"{self.path} holds job files and no readable {_PLAN}", "give -o a new folder"
            ) from None
        for name, value in identity.items():
            # An earlier release stored False where --work-matches was not given.
            if earlier.get(name) != value and (name, earlier.get(name), value) != ("work_sum", False, None):
                raise Error(
                    f"{self.path} holds another study, with {name.replace('_', ' ')} "
                    f"{json.dumps(earlier.get(name))}",
                    "repeat its command, or give -o a new folder",
                )

    def make(self, *names: str) -> None:
        try:
            os.makedirs(self._at(*names), exist_ok=True)
        except OSError as error:
            raise Error(
                f"cannot make {self._at(*names)!r}: {error.strerror}", "give -o another folder"
            ) from None

    def write(self, name: str, text: str | bytes) -> str:
        """Write a whole file into the folder, and return its path."""
        self.make()
        with output_files.draft_of(self._at(name)) as draft:
            with open(draft, "wb") as file:
                file.write(os.fsencode(text))
            os.replace(draft, self._at(name))
        return self._at(name)

    @contextlib.contextmanager
    def taken(self, plan: Plan) -> Iterator[None]:
        """Make the folder ready for this plan's runs, and lock it against other studies."""
        self.check(plan)
        self.make()
        output_files.check_writable(self._at(_LOCK))
        with open(self._at(_LOCK), "w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise Error(
                    f"a study is running in {self.path}", "wait for it, or give -o a new folder"
                ) from None
            except OSError:
                pass  # Some parallel file systems have no locks.
            self.write(_PLAN, json.dumps(plan.identity(), indent=2) + "\n")
            self.make(_LOGS)
            self.make(_RUNNING)
            self._clear_running()  # of what a killed study left
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    os.rmdir(self._at(_RUNNING))

    def _move(self, path: str, *folder: str) -> str:
        self.make(*folder)
        target = self._at(*folder, os.path.basename(path))
        output_files.move_aside(target)
        os.rename(path, target)
        return target

    def _clear_running(self) -> None:
        for name in os.listdir(self._at(_RUNNING)):
            self._move(self._at(_RUNNING, name), _FAILED)

    def keep(self, run: PlannedRun) -> None:
        """Move a run's job file to where it counts as done, or to the warm-ups."""
        self._move(self.recording(run), *([_WARM_UP] if run.warm_up else []))
        self._clear_running()

    def set_apart(self, run: PlannedRun) -> str:
        """Move a failed run's files out of the results, and return the new path of its log."""
        self._clear_running()
        return self._move(self.log(run), _FAILED)


def sbatch_command(options: str) -> list[str]:
    """Make the sbatch command from the value of --sbatch."""
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise Error(f"--sbatch: {str(error).lower()}", "quote its words as for a shell") from None
    if words and not words[0].startswith("-"):
        raise Error(
            f"--sbatch takes sbatch's options, not {words[0]!r}", "write it like '--nodes=2 --time=30'"
        )
    if not shutil.which("sbatch"):
        raise Error("sbatch was not found", "load Slurm's module, or drop --sbatch to run the study here")
    return ["sbatch", *words]


def _quoted(word: str) -> str:
    """Quote a word for bash, on one line.

    sbatch looks for directives at the start of lines, even inside quotes.
    """
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def _this_installation() -> list[str]:
    folder, name = os.path.split(os.path.abspath(sys.argv[0]))
    if name == "hpcenergy-python":
        return [os.path.join(folder, "hpcenergy")]
    return [sys.executable, "-m", "hpcenergy"]


def script(words: list[str], stdin: str | None) -> str:
    """Write a batch script that runs hpcenergy with these words, in this folder."""
    return (
        "#!/bin/bash\n"
        "#SBATCH --job-name=study\n"
        f"cd {_quoted(os.getcwd())} || exit\n"
        f"exec {' '.join(map(_quoted, [*_this_installation(), *words]))}"
        f"{f' < {_quoted(stdin)}' if stdin else ''}\n"
    )


def submit(sbatch: list[str], words: list[str], folder: StudyFolder, stdin: StandardInput) -> NoReturn:
    """Become sbatch. The script is kept in the study's folder, unless it holds a secret."""
    path = stdin.path
    if not path and (piped := stdin.text()):
        path = folder.write("stdin.txt", piped)
    text = script(words, path)
    if secrets.mask_words(words) == words:
        supervise.become([*sbatch, os.path.abspath(folder.write("study.sbatch", text))])
    folder.make()
    with tempfile.TemporaryFile() as file:
        os.pwrite(file.fileno(), text.encode(), 0)
        os.dup2(file.fileno(), 0)
    supervise.become(sbatch)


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

    def __init__(self, plan: Plan, folder: StudyFolder, stdin: StandardInput, versions: Versions) -> None:
        self._plan, self._folder, self._stdin, self._versions = plan, folder, stdin, versions
        #: What has changed since the study started. No further run may count then.
        self.changes: list[str] = []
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

    def _start(self, command: list[str], variables: dict[str, str], stdin: int, log: int) -> int:
        environment = caller_state.environment() | {
            os.fsencode(k): os.fsencode(v) for k, v in variables.items()
        }
        child = os.fork()
        if child == 0:
            try:
                # Out of the terminal's reach: srun would answer one Ctrl-C with a question, in the log.
                os.setsid()
                os.dup2(log, 1)
                os.dup2(log, 2)
                os.dup2(stdin, 0)
                supervise.become(command, self._mask, environment)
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
        variables = self._plan.variables(run)
        shown = [*(f"{name}={value}" for name, value in variables.items()), *line]
        os.write(log, os.fsencode(f"$ {shlex.join(secrets.mask_words(shown))}\n"))
        with self._stdin.opened() as stdin:
            survey = Survey(line, variables, stdin, STUDY_SECONDS)
            command, options, spool, *_ = launch.prepare(line, self._plan.recording(run, path), survey=survey)
            tap = Tap(spool, options, log)
            outcome = self._wait(self._start(command, variables, stdin, log), tick)
            spool.note_exit(**outcome.as_metadata())
            spool.note_provenance(ran := survey.result(has_ended=True))
        tap.stop()
        tap.reap()
        note_work_in_log(spool)
        problem = f"exit status {outcome.status}" if outcome.status else None
        if not problem and (changes := self._versions.add(run, ran)):
            self.changes, problem = changes, "it is of another version"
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
