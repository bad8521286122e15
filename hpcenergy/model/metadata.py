"""What is recorded about a job and its machines. Any key may be missing, as after a kill or an import."""

from __future__ import annotations

from typing import TypedDict

from hpcenergy.model.matches import Tally
from hpcenergy.model.options import StoredOptions
from hpcenergy.model.profiles import Profile
from hpcenergy.model.provenance import Provenance


class SlurmIds(TypedDict):
    """Slurm's names for the job. A variable that is not set gives None."""

    #: SLURM_JOB_ID.
    job_id: str | None
    #: SLURM_ARRAY_JOB_ID.
    array_job_id: str | None
    #: SLURM_ARRAY_TASK_ID.
    array_task_id: str | None
    #: SLURM_RESTART_COUNT.
    restart_count: str | None


class SlurmAnswer(TypedDict):
    """What one call of sstat gave."""

    #: When it was asked, since 1970.
    begin_ns: int
    #: When it had answered.
    end_ns: int
    #: For each running step: its id, the nodes that answered, their tasks, and their joules so far.
    steps: list[tuple[str, str, int, int]]


class SlurmCounters(TypedDict):
    """Slurm's own energy accounting."""

    #: The last part of AcctGatherEnergyType, such as "ipmi".
    plugin: str
    #: In time order.
    answers: list[SlurmAnswer]


class PhaseStart(TypedDict):
    """A line that started a phase."""

    #: The phase.
    name: str
    #: When the line arrived, since 1970.
    time_ns: int
    #: How early it may have been printed, if it waited in a buffer.
    earliest_ns: int


class LogMark(TypedDict):
    """Where a file ended before the job."""

    #: Its size.
    size: int
    #: When it had last changed, since 1970.
    changed_ns: int
    #: The CRC-32 of its last bytes.
    checksum: int


class JobMetadata(StoredOptions, total=False):
    """A job file's ``/job``, and the JSON files of a spool. It never holds the whole environment."""

    #: Tells this run from every other, so that a copy of a file is not counted twice.
    run: str
    #: The launch line.
    command: list[str]
    #: The kind of launcher, such as "srun"; "exec", "import", or "none" for a program or a script.
    launcher: str
    #: The full path of the job file that the spool is to become.
    output: str
    #: The Slurm job that the wrapper ran in.
    slurm: SlurmIds
    #: The nodes of that allocation, or of another scheduler's, as in "gpu[01-04]".
    allocated_hosts: str
    #: With a watcher on each of those nodes: when the command started.
    watched_from_ns: int
    #: Where each rank ran hpcenergy itself: a name for their launch.
    launch: str
    #: The same under ``exec``, for the launch that made the spool.
    exec_launch: str
    #: How many ranks that launch had.
    launch_size: int
    #: Those of them that named this job file.
    joined_ranks: list[int]
    #: When the wrapper started.
    begin_epoch_ns: int
    #: Of hpcenergy and Python.
    versions: dict[str, str]
    #: The calibrations that were installed, by GPU model.
    profiles: dict[str, Profile]
    #: Whether it came from another tool's trace.
    imported: bool
    #: What it ran.
    provenance: Provenance

    #: In time order. A phase lasts until the next starts.
    phase_starts: list[PhaseStart]
    #: What --work-pattern found. Where each rank ran hpcenergy itself, one for each that printed any.
    work_matches: list[Tally]
    #: For the log of --work-from and for standard output, if they held something already, by real path.
    log_marks: dict[str, LogMark]
    #: Whether the log of --work-from has been read.
    work_was_read: bool
    #: Why a pattern gave nothing, in words.
    output_problems: list[str]

    #: Present if the cluster has energy accounting.
    slurm_counters: SlurmCounters

    #: The launcher's exit status, as a shell gives it.
    exit_code: int
    #: Whether a signal ended the job.
    interrupted: bool
    #: Whether the script sent itself the signal that ended it, as ``trap 'kill 0' EXIT`` does.
    ended_itself: bool
    #: When the launcher ended.
    end_epoch_ns: int
    #: Why the end could not be written to the spool.
    spool_error: str | None
    #: The spool's files that are in a job file already, noted before they are removed.
    merged_files: list[str]


class MachineFacts(TypedDict, total=False):
    """A node's processor and memory."""

    #: The processor's name.
    cpu_model: str
    #: How many packages it has.
    sockets: int
    #: How many hardware threads are online.
    cpus: int
    #: How many of those share a core.
    threads_per_core: int
    #: How many of them the job may use.
    allowed_cpus: int
    #: How many are the job's: all threads of its cores, up to a container's quota of CPU time.
    held_cpus: int
    #: How many were busy on average. A job of under about two seconds has no such figure.
    busy_cpus: float
    #: How many of those ran processes that were not the job's.
    others_cpus: float
    #: The highest clock that the job's CPUs were allowed, where Linux says.
    cpu_limit_mhz: float
    #: The memory that the kernel manages, or 0 if unknown.
    ram_bytes: int
    #: Whether it is a virtual machine.
    virtual: bool
    #: The version of Linux.
    kernel: str
    #: Such as "x86_64".
    arch: str
