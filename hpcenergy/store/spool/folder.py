"""A run's spool folder: the samplers' files, and what the wrapper knows of the job."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import time
from typing import TYPE_CHECKING

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata, SlurmCounters
from hpcenergy.model.provenance import Provenance
from hpcenergy.store.spool import liveness, place
from hpcenergy.store.spool.format import SUFFIX, latest_path, launch_file

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BEGIN, _SLURM, _END = "hpcenergy-job.json", "hpcenergy-slurm.json", "hpcenergy-exit.json"
_PRINTED, _RAN, _OUTPUTS = "hpcenergy-printed.json", "hpcenergy-ran.json", ".outputs"
#: The launch file into which a rank under --replay writes the status with which the job is to end.
END_REQUEST = "end"
#: The launch file that names the wrapper's host and process.
_WRAPPER = "wrapper"
#: The launch file that each rank touches under exec.
_LAUNCHED = "launched"
#: Inside a launcher, this folder has a file for each rank whose command is running.
RUNNING_RANKS = "hpcenergy-running"

#: Under exec, a run with another label or work than the spool's has a folder in it whose name begins so.
_OTHER_RUN = "hpcenergy-run-"

#: Among so many files is that of a node's first sampler, which records the ranks.
_FIRST_FILES = 32
#: Thousands of jobs may share a folder, so only the oldest spools are looked at.
_MOST_SUSPECTS = 4
_ABANDONED_SECONDS = 3600


def waiting_for(output: str) -> list[SpoolFolder]:
    """Find the spools that wait to become this output. The one that is most likely meant comes last.

    That is one of the Slurm job that we are in, or else the newest.
    """
    folder, name = os.path.split(output)
    paths = place.named_for(output)
    # An earlier release named the spool of an array's task for job.h5.
    if re.fullmatch(r"job-\d+_\d+\.h5", name):
        shared = place.named_for(os.path.join(folder, "job.h5"))
        paths += [one for one in shared if os.path.basename(SpoolFolder(one).job().get("output", "")) == name]

    def likelihood(spool: SpoolFolder) -> tuple[bool, int]:
        job = spool.job()
        is_ours = "slurm" in job and job["slurm"]["job_id"] == os.environ.get("SLURM_JOB_ID", "")
        return is_ours, job.get("begin_epoch_ns", 0)

    return sorted(filter(SpoolFolder.exists, map(SpoolFolder, paths)), key=likelihood)


def _changed(*paths: str) -> float:
    times = [0.0]
    for path in paths:
        with contextlib.suppress(OSError):
            times.append(os.path.getmtime(path))
    return max(times)


def abandoned_near(output: str) -> list[SpoolFolder]:
    """Find what killed jobs have left out of sight, in or above this job file's folder."""
    suspects = map(SpoolFolder, sorted(place.out_of_sight(output), key=_changed)[:_MOST_SUSPECTS])
    return [spool for spool in suspects if spool.is_abandoned()]


class SpoolFolder:
    """The folder in which one run is recorded until it is merged."""

    def __init__(self, path: str) -> None:
        self.path = path
        #: Where ``note_printed`` writes.
        self.printed_file = _PRINTED
        self._begun: JobMetadata = {}
        self._unwritten: JobMetadata = {}

    @property
    def is_exposed(self) -> bool:
        """Whether it is beside its job file, where the job may harm it."""
        return place.as_beside(self.path) == os.path.abspath(self.path)

    def _folders(self) -> list[str]:
        second = place.as_beside(self.path)
        return [self.path, second] if second and not self.is_exposed else [self.path]

    def _glob(self, pattern: str) -> list[str]:
        return [
            path for one in self._folders() for path in glob.glob(os.path.join(glob.escape(one), pattern))
        ]

    def files(self) -> list[str]:
        """List the samplers' files."""
        return sorted(self._glob("*" + SUFFIX))

    def has_job(self) -> bool:
        """Tell whether the job's metadata has been written."""
        return os.path.exists(os.path.join(self.path, _BEGIN))

    def exists(self) -> bool:
        """Tell whether the folder holds any part of a run."""
        return self.has_job() or bool(self.files())

    def other_run(self, name: str) -> SpoolFolder:
        return SpoolFolder(os.path.join(self.path, _OTHER_RUN + name))

    def runs(self) -> list[SpoolFolder]:
        """List the runs that this folder holds, from the first to the last."""
        runs = filter(SpoolFolder.exists, [self, *map(SpoolFolder, self._glob(_OTHER_RUN + "*"))])
        return sorted(runs, key=lambda run: _changed(run.launch_file(_LAUNCHED)))

    @property
    def outputs_folder(self) -> str:
        """Where the hook links to each file into which the job has redirected its output."""
        return os.path.join(os.path.abspath(self.path), self.printed_file + _OUTPUTS)

    def create(self, job: JobMetadata) -> None:
        """Make the folder, and write what is known of the job at its start."""
        self._begun = job
        try:
            self._make()
            self._write(_BEGIN, job)
        except OSError as error:
            raise Error(
                f"cannot write the spool {self.path}: {error.strerror}", "give --spool a writable folder"
            ) from None

    def _make(self) -> None:
        home = os.path.dirname(self.path)
        while os.path.basename(home) == place.HOME and not os.path.isdir(self.path):
            with contextlib.suppress(FileExistsError):
                os.mkdir(home, 0o700)  # The job's own folder may be private.
            # Another job that ends now removes the home, if that is empty.
            with contextlib.suppress(FileNotFoundError):
                os.mkdir(self.path)
        os.makedirs(self.path, exist_ok=True)

    def note_wrapper(self) -> None:
        self.add_launch_file(_WRAPPER, f"{os.uname().nodename}.{os.getpid()}..")

    def note_launch(self) -> None:
        """Tell a merge that is under way that more ranks are about to record."""
        with contextlib.suppress(Error):
            self.add_launch_file(_LAUNCHED, "")

    def launch_file(self, name: str) -> str:
        return launch_file(os.path.abspath(self.path), name)

    def _launch_text(self, name: str) -> str:
        with contextlib.suppress(OSError, ValueError), open(self.launch_file(name)) as file:
            return file.read()
        return ""

    def joined_ranks(self) -> set[int]:
        """Return the ranks that have entered this spool, where each ran hpcenergy itself."""
        return {
            int(path.rpartition("-")[2].partition(".")[0]) for path in self._glob("hpcenergy-rank-*.launch")
        }

    def rank_files(self) -> list[str]:
        """List all that those ranks have written."""
        return [*self.files(), *self._glob("*.latest"), *self._glob("hpcenergy-rank-*.launch")]

    def requested_status(self) -> int | None:
        """Return the status with which a rank has asked for the job to end, if one has."""
        return int(text) if (text := self._launch_text(END_REQUEST).strip()).isdecimal() else None

    def add_launch_file(self, name: str, text: str) -> str:
        """Write a file that the launcher must read, and return its path. It may hold a secret."""
        path = self.launch_file(name)
        try:
            os.makedirs(self.path, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(os.fsencode(text))
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}", "give --spool a writable folder") from None
        return path

    def note_exit(self, **fields: Unpack[JobMetadata]) -> None:
        """Write how the job ended. If that fails, keep it in memory for ``job``."""
        try:
            if self._begun and self.is_exposed:
                self._make()
                self._write(_BEGIN, self._begun)
            self._write(_END, fields)
        except OSError as error:
            self._unwritten = fields | {"spool_error": error.strerror}

    def note_slurm_counters(self, counters: SlurmCounters) -> None:
        with contextlib.suppress(OSError):
            self._write(_SLURM, {"slurm_counters": counters})

    def note_provenance(self, provenance: Provenance) -> None:
        with contextlib.suppress(OSError):
            self._write(_RAN, {"provenance": provenance})

    def note_printed(self, found: JobMetadata) -> None:
        """Add what was found in the job's output."""
        with contextlib.suppress(OSError):
            self._write(self.printed_file, self._read(self.printed_file) | found)

    def slurm_job_id(self) -> str | None:
        """Return the Slurm job that the first ranks run in, once one has been recorded."""
        steps = filter(None, map(liveness.slurm_step, self.files()[:_FIRST_FILES]))
        return next((job for job, _ in steps), None)

    def job(self) -> JobMetadata:
        """Read what is known of the job. A kill or a full disk may have left any file out."""
        return self._read(_BEGIN, _RAN, _SLURM, _PRINTED, _END) | self._unwritten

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
        """Tell whether any sampler seems to be recording, without waiting for its next write."""
        return liveness.seem_to_record(self.files())

    def wait_for_samplers(self) -> bool:
        """Give the samplers a moment to end their files. Return False if some are still recording."""
        job = self.job()
        # No rank outlives srun, and Slurm kills the samplers with the step.
        return liveness.wait_for_end(self.files, "exit_code" in job, job.get("launcher") == "srun")

    def wait_for_mending(self) -> None:
        """Give the samplers a moment, if the job's last act was to remove their files."""
        deadline = time.monotonic() + liveness.QUIET_SECONDS
        while self.is_exposed and not self.files() and time.monotonic() < deadline:
            time.sleep(0.02)

    def end_is_proved(self) -> bool:
        """Tell whether it is certain that samplers which are silent will never write again."""
        if "exit_code" in self.job():
            return True
        unended = liveness.unended(self.files())
        elsewhere = [path for path, file in unended.items() if file.is_alive is None]
        if any(file.is_alive for file in unended.values()):
            return False
        return not elsewhere or liveness.slurm_has_ended(
            set(filter(None, map(liveness.slurm_step, elsewhere)))
        )

    def is_abandoned(self) -> bool:
        """Tell whether no process seems to be left that would merge this spool."""
        if (is_alive := liveness.is_alive(self._launch_text(_WRAPPER))) or self.is_recording():
            return False
        if is_alive is False:
            return True
        job = self.job()
        if slurm_job := "slurm" in job and job["slurm"]["job_id"]:
            return liveness.slurm_has_ended({(slurm_job, "")})
        return bool(files := self.files()) and time.time() - _changed(self.path, *files) > _ABANDONED_SECONDS

    def sizes(self) -> dict[str, int]:
        """Return what there is to read, to be compared with what is there afterwards."""
        sizes = {}
        for path in self.files():
            with contextlib.suppress(OSError):
                sizes[path] = os.path.getsize(path)
        return sizes

    def bring_out(self) -> None:
        """Move an ended job's spool to where its user sees it."""
        target = place.as_visible(self.path)
        with contextlib.suppress(OSError):
            if target and not self.is_recording():
                for path in self._glob("*"):
                    os.rename(path, os.path.join(self.path, os.path.basename(path)))
                os.rename(self.path, target)
                self._remove_folders()
                self.path = target

    def is_half_removed(self) -> bool:
        """Tell whether all that is here was merged, by a merge that was killed while it removed the spool."""
        merged = self.job().get("merged_files")
        return merged is not None and set(map(os.path.basename, self.files())) <= set(merged)

    def remove(self, merged: list[str]) -> None:
        """Remove these samplers' files. Unless another launch has begun since, the rest goes too."""
        job, last_write = self.job(), _changed(*merged)
        with contextlib.suppress(OSError):
            self._write(_END, job | {"merged_files": [os.path.basename(path) for path in merged]})
        _unlink([*map(latest_path, merged), *merged])
        is_reused = 0 < last_write < _changed(self.launch_file(_LAUNCHED))
        _unlink([os.path.join(self.path, name) for name in (_SLURM, _PRINTED, _END)])
        if is_reused or self.files():
            with contextlib.suppress(OSError):  # What is left is another run.
                self._write(_BEGIN, self._read(_BEGIN) | {"run": os.urandom(6).hex()})
            return
        _unlink([*self._glob("hpcenergy-*.json.*.tmp"), *self._glob("hpcenergy-*.launch")])
        _unlink([os.path.join(self.path, name) for name in (_RAN, _BEGIN)])
        _unlink(self._glob(f"hpcenergy-*{_OUTPUTS}/*"))
        for folder in (os.path.join(self.path, RUNNING_RANKS), *self._glob(f"hpcenergy-*{_OUTPUTS}")):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._remove_folders()

    def _remove_folders(self) -> None:
        home = os.path.dirname(os.path.abspath(self.path))
        folders = self._folders()
        if os.path.basename(home) == place.HOME or os.path.basename(self.path).startswith(_OTHER_RUN):
            folders.append(home)
        for folder in folders:
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _unlink(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
