"""The nodes that the scheduler has given to the job, and a sampler on each of them.

The samplers are in a Slurm step that takes nothing from the job's own steps. Their watchers end when their
standard input does, so they cannot outlive us.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import tempfile
import time

from hpcenergy.errors import Error
from hpcenergy.model.metadata import SlurmIds
from hpcenergy.model.slurm import expand_hosts
from hpcenergy.wrapper import caller_state
from hpcenergy.wrapper.shim_words import for_launcher, shim_word

_FLUX_SECONDS = 5


def slurm_ids() -> SlurmIds:
    get = os.environ.get
    return SlurmIds(
        job_id=get("SLURM_JOB_ID"),
        array_job_id=get("SLURM_ARRAY_JOB_ID"),
        array_task_id=get("SLURM_ARRAY_TASK_ID"),
        restart_count=get("SLURM_RESTART_COUNT"),
    )


def slurm_hostlists() -> list[str]:
    """Return the nodes of each component of a Slurm job. Only a heterogeneous job has several."""
    lists: list[str] = []
    while hosts := os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{len(lists)}"):
        lists.append(hosts)
    return lists or os.environ.get("SLURM_JOB_NODELIST", "").split()


def hostlist() -> str:
    """Return the allocation's nodes under Slurm, PBS, LSF or Flux as a list in Slurm's form, or nothing."""
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        if lists := slurm_hostlists():
            return ",".join(lists)
        if path := os.environ.get("PBS_NODEFILE"):
            with open(path) as file:
                return ",".join(dict.fromkeys(file.read().split()))
        if pairs := os.environ.get("LSB_MCPU_HOSTS"):
            return ",".join(pairs.split()[::2])
        if "FLUX_URI" in os.environ:
            asking = ["flux", "getattr", "hostlist"]
            return subprocess.run(
                asking, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_FLUX_SECONDS
            ).stdout.strip()
    return ""


def host_names() -> set[str]:
    return set(expand_hosts(hostlist()))


#: From this version on, a step with --overlap holds no CPU, memory or GPU.
_OLDEST_SLURM = (22, 5)
#: From this one on, a step can do without one of a Slingshot node's few network slots. Other networks ignore
#: it.
_HAS_NO_VNI = (23, 2, 1)
_START_SECONDS, _END_SECONDS = 30.0, 10.0
#: srun's other variables say how the job's own steps are to be laid out.
_KEPT = re.compile(rb"SLURM_(CONF|CONF_SERVER|CLUSTER_NAME|WORKING_CLUSTER|JWT|HET_SIZE|JOB_ID\w*)")
_GPU_COUNT = re.compile(rb"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)")
_OPTIONS = [
    *("--job-name=hpcenergy", "--overlap", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"),
    *("--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--export=ALL", "--quiet"),
]


def for_our_srun(environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Keep the variables that an srun of ours may have. No job that we are a part of is to record it."""
    theirs = (b"SLURM_", b"SRUN_", b"LD_PRELOAD")
    kept = {
        name: value
        for name, value in environment.items()
        if _KEPT.fullmatch(name) or not name.startswith(theirs)
    }
    return kept | {b"HPCENERGY_RANK_FILE": b""}


@functools.cache
def _slurm_version() -> tuple[int, ...]:
    try:
        said = subprocess.run(["srun", "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError as error:
        raise Error(f"--allocation cannot run srun: {error.strerror}", "load Slurm's module") from None
    version = re.search(rb"(\d+)\.(\d+)\.(\d+)", said)
    return tuple(map(int, version.groups())) if version else ()


def check_can_watch() -> None:
    """Raise Error unless we are in a job of a Slurm that can have watchers."""
    if not ("SLURM_JOB_ID" in os.environ and slurm_hostlists()):
        raise Error(
            "--allocation needs a Slurm job", "use it in sbatch or salloc, or write: hpcenergy sbatch FILE"
        )
    if _slurm_version() < _OLDEST_SLURM:
        raise Error("--allocation needs Slurm 22.05 or later, or our step would block yours", "leave it out")


def _all_gpus(group: int | None) -> list[str]:
    """Ask for all GPUs that the job holds.

    A step gets what the job asked for, which is less if that was by task, or the job has whole nodes.
    """
    if group is None and not any(name.startswith(("SLURM_GPUS", "SLURM_JOB_GPUS")) for name in os.environ):
        return []
    job = os.environ["SLURM_JOB_ID" if group is None else f"SLURM_JOB_ID_HET_GROUP_{group}"]
    asking = ["scontrol", "--details", "show", "job", job]
    said = subprocess.run(
        asking, stdin=subprocess.DEVNULL, capture_output=True, timeout=_START_SECONDS
    ).stdout
    # For the id of an array or of a heterogeneous job, all of its parts are shown.
    own = b"".join(one for one in said.split(b"\n\n") if one.startswith(f"JobId={job} ".encode()))
    counts = [
        (sum(map(int, _GPU_COUNT.findall(held))), len(expand_hosts(hosts.decode())))
        for hosts, held in re.findall(rb" Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", own)
    ]
    total = sum(gpus * nodes for gpus, nodes in counts)
    if not total:
        return []
    # Only one of Slurm's ways to select nodes knows --gpus.
    return [f"--gres=gpu:{counts[0][0]}" if len({gpus for gpus, _ in counts}) == 1 else f"--gpus={total}"]


class Watchers:
    """The srun of each of the job's components."""

    def __init__(self, settings: list[str]) -> None:
        """Start the watchers, and wait for their first readings. ``trouble`` says if some have none."""
        self._sruns: list[subprocess.Popen[bytes]] = []
        self.trouble = ""
        os.register_at_fork(after_in_child=self._close_inputs)
        try:
            self._start(settings)
        except (OSError, subprocess.TimeoutExpired) as error:
            self.trouble = str(error)

    def _start(self, settings: list[str]) -> None:
        shim = for_launcher([*settings, shim_word("role", "watcher")], "srun")
        environment = for_our_srun(caller_state.environment())
        network = ["--network=no_vni"] if _slurm_version() >= _HAS_NO_VNI else []
        sizes = [len(expand_hosts(hosts)) for hosts in slurm_hostlists()]
        with tempfile.TemporaryFile("a+b") as said:
            for group, size in enumerate(sizes):
                where = [f"--nodes={size}", f"--ntasks={size}"]
                if len(sizes) > 1:
                    where.append(f"--het-group={group}")
                where += [*network, *_all_gpus(group if len(sizes) > 1 else None)]
                self._sruns.append(
                    subprocess.Popen(
                        ["srun", *_OPTIONS, *where, *shim, "hpcenergy"],
                        stdin=subprocess.PIPE,
                        stdout=said,
                        stderr=said,
                        env=environment,
                        start_new_session=True,
                    )
                )
            # Each node gives one line: an empty one once it is ready, or else the shim's reason.
            deadline, lines = time.monotonic() + _START_SECONDS, [b"srun did not start them in time"]
            while time.monotonic() < deadline:
                have_ended = all(srun.poll() is not None for srun in self._sruns)
                lines = os.pread(said.fileno(), 1 << 24, 0).splitlines()
                if have_ended or sum(not one or one.startswith(b"hpcenergy:") for one in lines) >= sum(sizes):
                    break
                time.sleep(0.02)
        if lines.count(b"") < sum(sizes):
            self.trouble = next(filter(None, lines), b"srun did not start them in time").decode(
                errors="replace"
            )

    def _close_inputs(self) -> None:
        for srun in self._sruns:
            assert srun.stdin
            srun.stdin.close()

    def stop(self) -> None:
        """Let the watchers take their last readings and end."""
        self._close_inputs()
        deadline = time.monotonic() + _END_SECONDS
        for srun in self._sruns:
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(max(deadline - time.monotonic(), 0))
            srun.terminate()
