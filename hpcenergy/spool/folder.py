"""A run's spool folder: the samplers' files, and what the wrapper knows of the job."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import time
from typing import TYPE_CHECKING, NamedTuple

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata, SlurmCounters
from hpcenergy.spool.format import SUFFIX, Frame, latest_path
from hpcenergy.spool.writer import frame_bytes

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BEGIN, _SLURM, _END = "hpcenergy-job.json", "hpcenergy-slurm.json", "hpcenergy-exit.json"
_PRINTED = "hpcenergy-printed.json"
#: The launch file into which a rank under --replay writes the status with which the job is to end.
END_REQUEST = "end"

#: A live sampler writes every second.
_QUIET_SECONDS = 2.5
#: Among so many files is that of a node's first sampler, which records the ranks.
_FIRST_FILES = 32


def default_path(output: str, run: str) -> str:
    """Name the spool of a run that was given no --spool."""
    return f"{output}.{run}.spool"


def waiting_for(output: str) -> list[SpoolFolder]:
    """Find the spools that wait to become this output. The one that is most likely meant comes last.

    That is one of the Slurm job that we are in, or else the newest. An array's running tasks come first.
    """
    folder, name = os.path.split(output)
    paths = glob.glob(default_path(glob.escape(output), "*"))
    # An array's task records beside the name that all tasks share.
    if re.fullmatch(r"job-\d+_\d+\.h5", name):
        shared = glob.glob(default_path(os.path.join(glob.escape(folder), "job.h5"), "*"))
        paths += [one for one in shared if os.path.basename(SpoolFolder(one).job().get("output", "")) == name]

    def likelihood(spool: SpoolFolder) -> tuple[bool, bool, int]:
        job = spool.job()
        is_ours = "slurm" in job and job["slurm"]["job_id"] == os.environ.get("SLURM_JOB_ID", "")
        return is_ours, not ("shared_output" in job and spool.is_recording()), job.get("begin_epoch_ns", 0)

    return sorted(filter(SpoolFolder.exists, map(SpoolFolder, paths)), key=likelihood)


class _Unended(NamedTuple):
    """A file that its sampler has not ended."""

    size: int
    changed: float
    #: Whether its sampler holds the lock, or None where there are no locks.
    locked: bool | None


def _is_locked(fd: int) -> bool | None:
    """Tell whether another process has locked the file. Return None where there are no locks."""
    try:
        os.lockf(fd, os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError) or None
    return False


def _unended(paths: list[str]) -> dict[str, _Unended]:
    """Find the files that do not end in an END frame."""
    end = frame_bytes(Frame.END)
    found = {}
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            locked, status = _is_locked(file.fileno()), os.fstat(file.fileno())
            file.seek(max(0, status.st_size - len(end)))
            if file.read(len(end)) != end:
                found[path] = _Unended(status.st_size, status.st_mtime, locked)
    return found


def _is_ours(path: str) -> bool:
    """Tell whether a file's sampler ran on this host."""
    return os.path.basename(path).rsplit(".", 3)[0] == os.uname().nodename


def _surely_dead(path: str, file: _Unended, job: JobMetadata) -> bool:
    """Tell whether it is certain that a file's sampler is gone.

    Some file systems keep a lock to its own node, so a free one is not enough. But no rank outlives srun,
    and Slurm kills the samplers with the step.
    """
    if file.locked is not False or "exit_code" not in job:
        return False
    return job.get("launcher") == "srun" or _is_ours(path)


class SpoolFolder:
    """The folder in which one run is recorded until it is merged."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._unwritten: JobMetadata = {}

    def files(self) -> list[str]:
        """List the samplers' files."""
        return sorted(glob.glob(os.path.join(glob.escape(self.path), "*" + SUFFIX)))

    def has_job(self) -> bool:
        """Tell whether the job's metadata has been written."""
        return os.path.exists(os.path.join(self.path, _BEGIN))

    def exists(self) -> bool:
        """Tell whether the folder holds any part of a run."""
        return self.has_job() or bool(self.files())

    def create(self, job: JobMetadata) -> None:
        """Make the folder, and write what is known of the job at its start."""
        try:
            os.makedirs(self.path, exist_ok=True)
            self._write(_BEGIN, job)
        except OSError as error:
            raise Error(
                f"cannot write the spool {self.path}: {error.strerror}; give --spool a writable folder"
            ) from None

    def launch_file(self, name: str) -> str:
        return os.path.abspath(os.path.join(self.path, f"hpcenergy-{name}.launch"))

    def requested_status(self) -> int | None:
        """Return the status with which a rank has asked for the job to end, if one has."""
        with contextlib.suppress(OSError, ValueError), open(self.launch_file(END_REQUEST)) as file:
            return int(file.read())
        return None

    def add_launch_file(self, name: str, text: str) -> str:
        """Write a file that the launcher must read, and return its path."""
        path = self.launch_file(name)
        try:
            with open(path, "wb") as file:
                file.write(os.fsencode(text))
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}; give --spool a writable folder") from None
        return path

    def note_exit(self, **fields: Unpack[JobMetadata]) -> None:
        """Write how the job ended. If that fails, keep it in memory for ``job``."""
        try:
            self._write(_END, fields)
        except OSError as error:
            self._unwritten = fields | {"spool_error": error.strerror}

    def note_slurm_counters(self, counters: SlurmCounters) -> None:
        with contextlib.suppress(OSError):
            self._write(_SLURM, {"slurm_counters": counters})

    def note_printed(self, found: JobMetadata) -> None:
        """Add what was found in the job's output."""
        with contextlib.suppress(OSError):
            self._write(_PRINTED, self._read(_PRINTED) | found)

    def slurm_job_id(self) -> str | None:
        """Return the Slurm job that the first ranks run in, once one has been recorded."""
        for path in self.files()[:_FIRST_FILES]:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if found := re.search(rb'"SLURM_JOB_ID": ?"(\d+)"', file.read(1 << 16)):
                    return found[1].decode()
        return None

    def job(self) -> JobMetadata:
        """Read what is known of the job. A kill or a full disk may have left any file out."""
        return self._read(_BEGIN, _SLURM, _PRINTED, _END) | self._unwritten

    def _read(self, *names: str) -> JobMetadata:
        job: JobMetadata = {}
        for name in names:
            with contextlib.suppress(OSError, ValueError, TypeError), open(f"{self.path}/{name}") as file:
                job.update(json.load(file))
        return job

    def _write(self, name: str, fields: JobMetadata) -> None:
        path = os.path.join(self.path, name)
        draft = f"{path}.{os.urandom(6).hex()}.tmp"
        try:
            with open(draft, "w") as file:
                json.dump(fields, file)
            os.replace(draft, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def is_recording(self) -> bool:
        """Tell whether any sampler seems to be at work, without waiting for its next write."""
        return any(
            file.locked
            or (time.time() - file.changed < _QUIET_SECONDS and not (file.locked is False and _is_ours(path)))
            for path, file in _unended(self.files()).items()
        )

    def wait_for_samplers(self) -> bool:
        """Give the samplers a moment to end their files. Return False if some are still recording."""
        job, paths = self.job(), self.files()
        now = before = _unended(paths)
        deadline = time.monotonic() + _QUIET_SECONDS
        while True:
            now = {path: file for path, file in now.items() if not _surely_dead(path, file, job)}
            # File times come from another clock, so only a far older one is taken at its word.
            if time.monotonic() > deadline or all(time.time() - file.changed > 600 for file in now.values()):
                break
            time.sleep(0.02)
            now = _unended(list(now))
        # A sampler may have started meanwhile, in place of one that died.
        now |= _unended(sorted(set(self.files()) - set(paths)))
        return all(not file.locked and before.get(path, ())[:2] == file[:2] for path, file in now.items())

    def is_half_removed(self) -> bool:
        """Tell whether all that is here was merged, by a merge that was killed while it removed the spool."""
        merged = self.job().get("merged_files")
        return merged is not None and set(map(os.path.basename, self.files())) <= set(merged)

    def remove(self) -> None:
        """Remove our own files, and the folder if nothing else is in it."""
        files = self.files()
        with contextlib.suppress(OSError):
            self._write(_END, self.job() | {"merged_files": [os.path.basename(path) for path in files]})
        drafts = glob.glob(os.path.join(glob.escape(self.path), "hpcenergy-*.json.*.tmp"))
        drafts += glob.glob(os.path.join(glob.escape(self.path), "hpcenergy-*.launch"))
        for path in [
            *map(latest_path, files),
            *files,
            *drafts,
            *(os.path.join(self.path, name) for name in (_SLURM, _PRINTED, _END, _BEGIN)),
        ]:
            with contextlib.suppress(OSError):
                os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(self.path)
