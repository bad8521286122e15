"""A study's files. A run is done exactly when its job file lies directly in the folder."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
from collections.abc import Iterator

from hpcenergy.errors import Error
from hpcenergy.experiments.study.plan import Plan, PlannedRun, masked
from hpcenergy.system import output_files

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
                f"{self.path} holds job files and no readable {_PLAN}; give -o a new folder"
            ) from None
        for name, value in identity.items():
            if earlier.get(name) != value:
                raise Error(
                    f"{self.path} holds another study, with {name.replace('_', ' ')} "
                    f"{json.dumps(earlier.get(name))}; repeat its command, or give -o a new folder"
                )

    def make(self, *names: str) -> None:
        try:
            os.makedirs(self._at(*names), exist_ok=True)
        except OSError as error:
            raise Error(
                f"cannot make {self._at(*names)!r}: {error.strerror}; give -o another folder"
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
                    f"a study is running in {self.path}; wait for it, or give -o a new folder"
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
