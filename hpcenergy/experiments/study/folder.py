"""A study's files, and its batch script. A run is done exactly when its job file lies in the folder."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import NoReturn

from hpcenergy.errors import Error
from hpcenergy.experiments.study.plan import Plan, PlannedRun, masked
from hpcenergy.model import secrets
from hpcenergy.system import output_files
from hpcenergy.wrapper import supervise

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
            if earlier.get(name) != value:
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

    def write(self, name: str, text: str) -> str:
        """Write a whole file into the folder, and return its path."""
        self.make()
        with output_files.draft_of(self._at(name)) as draft:
            with open(draft, "w") as file:
                file.write(text)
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


def script(words: list[str]) -> str:
    """Write a batch script that runs hpcenergy with these words, in this folder."""
    return (
        "#!/bin/bash\n"
        "#SBATCH --job-name=study\n"
        f"cd {_quoted(os.getcwd())} || exit\n"
        f"exec {' '.join(map(_quoted, [*_this_installation(), *words]))}\n"
    )


def submit(sbatch: list[str], words: list[str], folder: StudyFolder) -> NoReturn:
    """Become sbatch. The script is kept in the study's folder, unless it holds a secret."""
    if secrets.mask_words(words) == words:
        supervise.become([*sbatch, os.path.abspath(folder.write("study.sbatch", script(words)))])
    folder.make()
    with tempfile.TemporaryFile() as file:
        os.pwrite(file.fileno(), script(words).encode(), 0)
        os.dup2(file.fileno(), 0)
    supervise.become(sbatch)
