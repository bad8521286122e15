"""A sampler on every node of a Slurm job, in a step that takes nothing from the job's own steps.

The watchers end when their standard input does, so they cannot outlive us.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
import time

from hpcenergy.errors import Error
from hpcenergy.model.hostlist import expand_hosts
from hpcenergy.wrapper import allocation, caller_state
from hpcenergy.wrapper.shim_words import for_launcher, shim_word

#: From this version on, a step with --overlap holds no CPU, memory or GPU.
_OLDEST_SLURM = (22, 5)
_START_SECONDS, _END_SECONDS = 30.0, 10.0
#: srun's other variables say how the job's own steps are to be laid out.
_KEPT = re.compile(rb"SLURM_(CONF|CONF_SERVER|CLUSTER_NAME|WORKING_CLUSTER|JWT|HET_SIZE|JOB_ID\w*)")
_OPTIONS = [
    *("--job-name=hpcenergy", "--overlap", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"),
    *("--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--export=ALL", "--quiet"),
]


def is_kept_for_srun(name: bytes) -> bool:
    """Tell whether an srun of ours may have this variable."""
    return bool(_KEPT.fullmatch(name)) or not name.startswith((b"SLURM_", b"SRUN_", b"LD_PRELOAD"))


def check_possible() -> None:
    """Raise Error unless we are in a job of a Slurm that can have watchers."""
    if not ("SLURM_JOB_ID" in os.environ and allocation.slurm_hostlists()):
        raise Error(
            "--allocation needs a Slurm job; use it in sbatch or salloc, or write: hpcenergy sbatch FILE"
        )
    try:
        said = subprocess.run(["srun", "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError as error:
        raise Error(f"--allocation cannot run srun: {error.strerror}; load Slurm's module") from None
    version = re.search(rb"(\d+)\.(\d+)", said)
    if not version or (int(version[1]), int(version[2])) < _OLDEST_SLURM:
        raise Error("--allocation needs Slurm 22.05 or later, or our step would block yours; leave it out")


class Watchers:
    """The srun of each of the job's components."""

    def __init__(self, settings: list[str]) -> None:
        """Start the watchers, and wait for their first readings. ``trouble`` says if some have none."""
        self._sruns: list[subprocess.Popen[bytes]] = []
        self.trouble = ""
        try:
            self._start(settings)
        except OSError as error:
            self.trouble = str(error)

    def _start(self, settings: list[str]) -> None:
        shim = for_launcher([*settings, shim_word("role", "watcher")], "srun")
        environment = {
            name: value for name, value in caller_state.environment().items() if is_kept_for_srun(name)
        }
        sizes = [len(expand_hosts(hosts)) for hosts in allocation.slurm_hostlists()]
        with tempfile.TemporaryFile("a+b") as said:
            for group, size in enumerate(sizes):
                where = [f"--nodes={size}", f"--ntasks={size}", *[f"--het-group={group}"] * (len(sizes) > 1)]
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

    def stop(self) -> None:
        """Let the watchers take their last readings and end."""
        for srun in self._sruns:
            assert srun.stdin
            srun.stdin.close()
        deadline = time.monotonic() + _END_SECONDS
        for srun in self._sruns:
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(max(deadline - time.monotonic(), 0))
            srun.terminate()
