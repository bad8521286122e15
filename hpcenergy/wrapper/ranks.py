"""Running as one of a launch's ranks: which rank this is, the file barrier, and sharing one spool."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from enum import Enum, auto
from typing import NamedTuple

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.store.spool import place
from hpcenergy.store.spool.folder import RUNNING_RANKS, SpoolFolder
from hpcenergy.system.installation import native_path

#: What launchers give each rank. With one of the first kind, MPI can find the others.
_MPI_RANK_VARIABLES = (
    b"OMPI_COMM_WORLD_RANK=",
    b"PMI_RANK=",
    b"PMIX_RANK=",
    b"PALS_RANKID=",
    b"ALPS_APP_PE=",
)
_RANK_VARIABLES = (*_MPI_RANK_VARIABLES, b"SLURM_PROCID=", b"FLUX_TASK_RANK=")
#: What tells one launch from another: the first row whose first variable is set.
_LAUNCH_NAMES = (
    ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    ("PALS_APID",),
    ("ALPS_APP_ID",),
    ("I_MPI_HYDRA_UUID",),
    ("FLUX_JOB_ID",),
    ("SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"),
)


class RankIdentity(NamedTuple):
    rank: int
    size: int
    local_rank: int


def own_rank() -> RankIdentity:
    """Find this process's rank and the number of ranks, by asking the shim, which knows each launcher."""
    answer = subprocess.run([native_path("hpcenergy-shim"), "--place"], capture_output=True, check=True)
    rank, size, local_rank = map(int, answer.stdout.split())
    return RankIdentity(max(rank, 0), max(size, 1), max(local_rank, 0))


def _own_variables(kinds: tuple[bytes, ...]) -> set[bytes]:
    return {one for one in map(b"=".join, os.environb.items()) if one.startswith(kinds)}


def is_in_a_launch() -> bool:
    return bool(_own_variables(_RANK_VARIABLES))


def _hydra_address() -> bytes:
    """Hydra names its launch in no variable. But each node's proxy is told where mpiexec listens."""
    pid = os.getppid()
    with contextlib.suppress(OSError, ValueError):
        while pid > 1:
            with open(f"/proc/{pid}/cmdline", "rb") as line, open(f"/proc/{pid}/stat", "rb") as status:
                if address := line.read().partition(b"\0--control-port\0")[2].partition(b"\0")[0]:
                    return address
                pid = int(status.read().rpartition(b")")[2].split()[1])
    return b""


def launch_key(size: int) -> str:
    """Return a name that all ranks of this launch find, on every node, and no other launch does."""
    get = os.environ.get
    # Under mpirun only some ranks are in a Slurm step, so Slurm's names come last.
    names = next((names for names in _LAUNCH_NAMES if names[0] in os.environ), ())
    own = ("MPI_LOCALNRANKS" in os.environ and _hydra_address()) or list(map(get, names))
    facts = size, get("SLURM_JOB_ID"), get("SLURM_RESTART_COUNT"), own
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def is_launched_directly() -> bool:
    """Tell whether a launcher started this very process. What a rank's script starts, other ranks may not."""
    if not (numbers := _own_variables(_RANK_VARIABLES)):
        return False
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as file:
            return not numbers.issubset(file.read().split(b"\0"))
    except OSError:  # Slurm's daemon is root's.
        return True


def has_replaced_a_shell() -> bool:
    """Tell whether this process was a shell. ``bash -c`` becomes its last command, and names that in $_."""
    return os.path.basename(os.environ.get("_", "")) == "hpcenergy"


def offers_mpi() -> bool:
    return bool(_own_variables(_MPI_RANK_VARIABLES))


#: The wait ends once no further rank has come for this long.
PATIENCE_SECONDS = 10


class BarrierResult(Enum):
    all_came = auto()
    #: Not all came, or none could leave a mark. This rank is to do the work.
    work_alone = auto()
    #: Not all came, and another that did is to do the work.
    stand_by = auto()


def file_barrier(me: RankIdentity, beside: str) -> BarrierResult:
    """Wait for the other ranks, beside a path that all of them see, or else in the current folder.

    MPI's start waits for every rank, so a command that only some ranks run would hang there. Each rank
    therefore leaves a mark in a folder. The rank that sees all marks, or gives up waiting, renames that
    folder. Only one rename can succeed, so all ranks get the same result.
    """
    key = repr([os.getcwd(), sys.argv[1:], launch_key(me.size)]).encode()
    name = ".hpcenergy-ranks-" + hashlib.sha256(key).hexdigest()[:12]
    folder = os.path.dirname(os.path.abspath(beside))
    barrier, mark = os.path.join(folder if os.access(folder, os.W_OK) else ".", name), str(me.rank)
    shutil.rmtree(f"{barrier}.all", ignore_errors=True)  # Left by a launch that was killed.
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(barrier)
        os.close(os.open(os.path.join(barrier, mark), os.O_CREAT))
    except OSError:
        return BarrierResult.work_alone
    # If the folder vanishes, another rank has decided.
    with contextlib.suppress(FileNotFoundError):
        if not _barrier_fills(barrier, me.size):
            os.rename(barrier, given_up := f"{barrier}.{mark}")
            shutil.rmtree(given_up, ignore_errors=True)
            return BarrierResult.work_alone
        os.rename(barrier, f"{barrier}.all")
    try:
        os.unlink(os.path.join(f"{barrier}.all", mark))
    except FileNotFoundError:
        return BarrierResult.stand_by
    with contextlib.suppress(OSError):
        os.rmdir(f"{barrier}.all")
    return BarrierResult.all_came


def _barrier_fills(barrier: str, size: int) -> bool:
    seen, deadline = 0, 0.0
    while (count := len(os.listdir(barrier))) < size:
        if count > seen:
            seen, deadline = count, time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


# One job from ranks that each run hpcenergy: ``srun -n 4 hpcenergy -o a.h5 run -- prog``.
#
# Ranks of one launch that name one job file share a spool, and the last to leave it merges it. None waits for
# another, since some may name other files, or not run hpcenergy at all. So a rank may come when the spool is
# closed. It starts the next one, whose merge takes in the ranks of the first: see ``api/merge.py``.

#: How long a merge waits for that of an earlier spool, which may have been killed.
_MERGE_SECONDS = 60


class Member(NamedTuple):
    """This process, as one of a launch's ranks."""

    launch: str
    rank: int
    size: int

    @property
    def mark(self) -> str:
        """The name of its launch file, which holds what it knows of the job."""
        return f"rank-{self.rank}"


def member() -> Member | None:
    """Return this process's launch and rank, if a launcher has started it beside others."""
    if is_in_a_launch() and (own := own_rank()).size > 1:
        return Member(launch_key(own.size), own.rank, own.size)
    return None


def _spools(output: str, me: Member) -> dict[int, SpoolFolder]:
    """Find this launch's spools by their numbers, in order."""
    paths = place.named_for(output, f"{me.launch}-*")
    return {int(path.rpartition("-")[2].partition(".")[0]): SpoolFolder(path) for path in sorted(paths)}


def _enter(spool: SpoolFolder, me: Member) -> bool:
    # A rank that runs hpcenergy once more starts another job.
    if os.path.exists(spool.launch_file(me.mark)):
        return False
    try:
        open(os.path.join(spool.path, RUNNING_RANKS, str(me.rank)), "x").close()
    except (FileNotFoundError, FileExistsError):
        return False
    spool.add_launch_file(me.mark, "")
    spool.printed_file = os.path.basename(spool.launch_file(me.mark))
    return True


def join_spool(output: str, job: JobMetadata, me: Member, given: str | None) -> tuple[SpoolFolder, bool]:
    """Enter the launch's open spool, or make one. Also tell whether this rank made it."""
    job = job | {"launch": me.launch, "launch_size": me.size}
    while True:
        spools = {0: SpoolFolder(given)} if given else _spools(output, me)
        for _, spool in sorted(spools.items()):
            if spool.job().get("launch") == me.launch and _enter(spool, me):
                return spool, False
        path = given or place.choose(output, f"{me.launch}-{max(spools, default=0) + 1}", job["command"][0])
        # It appears with its first rank in it, or not at all.
        draft = SpoolFolder(f"{os.path.normpath(path)}.{os.urandom(4).hex()}")
        draft.create(job)
        try:
            os.mkdir(os.path.join(draft.path, RUNNING_RANKS))
            _enter(draft, me)
            os.rename(draft.path, path)
        except OSError as error:
            shutil.rmtree(draft.path, ignore_errors=True)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise Error(
                    f"cannot write the spool {path}: {error.strerror}", "give -o another folder"
                ) from None
            if given and not (SpoolFolder(given).job().get("launch") == me.launch and _is_open(given, me)):
                given = None  # It is closed, and the other ranks are running, so it is too late to refuse.
        else:
            draft.path = path
            return draft, True


def _is_open(path: str, me: Member) -> bool:
    is_new = not os.path.exists(SpoolFolder(path).launch_file(me.mark))
    return is_new and os.path.isdir(os.path.join(path, RUNNING_RANKS))


def leave_spool(spool: SpoolFolder, me: Member, ending: JobMetadata, closes: bool) -> bool:
    """Note how this rank ended. If it is the last one, note how the job did, and return True."""
    running = os.path.join(spool.path, RUNNING_RANKS)
    spool.note_printed(ending)
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(running, str(me.rank)))
    try:
        os.rmdir(running)  # This succeeds for one rank, and then no other can enter.
    except FileNotFoundError:
        if "exit_code" in spool.job() or not spool.is_exposed or spool.is_recording():
            return False  # Otherwise the job has removed it.
    except OSError:
        return False
    with contextlib.suppress(Error):
        spool.note_wrapper()
    note_ranks(spool)
    if not closes and len(spool.job().get("joined_ranks", [])) < me.size:
        with contextlib.suppress(OSError):
            os.mkdir(running)
    return True


def note_ranks(spool: SpoolFolder) -> None:
    """Write how the job ended, and what it printed, from what each of its ranks has noted."""
    ranks: dict[int, JobMetadata] = {}
    for number in sorted(spool.joined_ranks()):
        ranks[number] = {}
        with contextlib.suppress(OSError, ValueError), open(spool.launch_file(f"rank-{number}")) as file:
            ranks[number] = json.load(file)
    noted = list(ranks.values())
    job: JobMetadata = {
        "joined_ranks": list(ranks),
        "exit_code": max((one.get("exit_code", 0) for one in noted), default=0),
        "interrupted": any(one.get("interrupted") for one in noted),
        "end_epoch_ns": max((one.get("end_epoch_ns", 0) for one in noted), default=0) or time.time_ns(),
    }
    if begins := [one["begin_epoch_ns"] for one in noted if "begin_epoch_ns" in one]:
        job["begin_epoch_ns"] = min(begins)
    if starts := next(filter(None, (one.get("phase_starts") for one in noted)), None):
        job["phase_starts"] = starts
    if tallies := [tally for one in noted for tally in one.get("work_matches", [])]:
        # All ranks have followed the same log.
        job["work_matches"] = (
            [max(tallies, key=lambda one: one["matches"])] if spool.job().get("work_from") else tallies
        )
    if any("work_was_read" in one for one in noted):
        job["work_was_read"] = True
    # Most ranks print nothing, so only what all of them have met is a problem.
    problems = [one.get("output_problems", []) for one in noted] or [[]]
    if common := [text for text in problems[0] if all(text in others for others in problems)]:
        job["output_problems"] = common
    spool.note_exit(**job)


def wait_for_earlier_merges(output: str, spool: SpoolFolder, me: Member) -> None:
    def is_merging(other: SpoolFolder) -> bool:
        return bool(place.as_visible(other.path)) and not os.path.isdir(f"{other.path}/{RUNNING_RANKS}")

    spools = _spools(output, me)
    own = next(
        (n for n, one in spools.items() if os.path.basename(one.path) == os.path.basename(spool.path)), 0
    )
    earlier, deadline = [one for n, one in spools.items() if n < own], time.monotonic() + _MERGE_SECONDS
    while any(one.has_job() and is_merging(one) for one in earlier) and time.monotonic() < deadline:
        time.sleep(0.05)
