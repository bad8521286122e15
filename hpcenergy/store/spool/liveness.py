"""Whether the processes that write a spool are recording, silent, or proved to have ended.

Silence proves nothing: a job may be suspended. Nor does a free lock, since some file systems keep locks to
their own node. What does is a process that is gone from this host, or a step that Slurm no longer lists.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hpcenergy.store.spool.format import END_BYTES

#: A live sampler writes every second.
QUIET_SECONDS = 2.5
_SLURM_SECONDS = 10


class Unended(NamedTuple):
    """A file that its sampler has not ended."""

    size: int
    changed: float
    #: Whether its sampler exists, or None if that cannot be told from here.
    is_alive: bool | None


def is_alive(name: str) -> bool | None:
    """Tell whether the process of a name like HOST.PID.TIME.rec exists. For another host, return None."""
    host, pid, *_ = *name.rsplit(".", 3), ""
    if host != os.uname().nodename:
        return None
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return b"hpcenergy" in file.read()
    return False


def _is_locked(fd: int) -> bool:
    try:
        os.lockf(fd, os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def unended(paths: Iterable[str]) -> dict[str, Unended]:
    """Find the files that do not end in an END frame."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if os.pread(file.fileno(), len(END_BYTES), max(0, status.st_size - len(END_BYTES))) != END_BYTES:
                alive = _is_locked(file.fileno()) or is_alive(os.path.basename(path))
                found[path] = Unended(status.st_size, status.st_mtime, alive)
    return found


def seem_to_record(paths: list[str]) -> bool:
    return any(
        time.time() - file.changed < QUIET_SECONDS if file.is_alive is None else file.is_alive
        for file in unended(paths).values()
    )


def wait_for_end(list_files: Callable[[], list[str]], has_exited: bool, was_srun: bool) -> bool:
    """Give the samplers a moment to end their files. Return False if some are still recording.

    Once the job ``has_exited``, no keeper starts a dead sampler again.
    """
    dead = (False, None) if has_exited and was_srun else (False,) if has_exited else ()
    paths = list_files()
    now = before = unended(paths)
    deadline = time.monotonic() + QUIET_SECONDS
    while True:
        now = {path: file for path, file in now.items() if file.is_alive not in dead}
        # File times come from another clock, so only a far older one shows that a sampler has stopped.
        if time.monotonic() > deadline or all(time.time() - file.changed > 600 for file in now.values()):
            break
        time.sleep(0.02)
        now = unended(now)
    # A sampler may have started meanwhile, in place of one that died.
    now |= unended(sorted(set(list_files()) - set(paths)))
    return all(not file.is_alive and before.get(path, ())[:2] == file[:2] for path, file in now.items())


def slurm_step(path: str) -> tuple[str, str] | None:
    """Return the Slurm job and the step in which a file's first rank ran."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        pattern = rb'"SLURM_JOB_ID": ?"(\d+)"(?:, ?"SLURM_STEP_ID": ?"(\d+)")?'
        if found := re.search(pattern, file.read(1 << 16)):
            return found[1].decode(), (found[2] or b"batch").decode()
    return None


def slurm_has_ended(steps: set[tuple[str, str]]) -> bool:
    """Tell whether Slurm lists these steps no more, as it would suspended ones. Step "" is any of its job."""
    import subprocess

    for job in {job for job, _ in steps}:
        asking = ["squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i"]
        # The user's own defaults for squeue could hide a step.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        try:
            said = subprocess.run(asking, capture_output=True, env=environment, timeout=_SLURM_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return False
        listed = {(job, line.rpartition(b".")[2].decode()) for line in said.stdout.split()}
        if (
            listed & steps
            or (listed and (job, "") in steps)
            or (said.returncode and b"Invalid job id" not in said.stderr)
        ):
            return False
    return bool(steps)
