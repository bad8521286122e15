"""Job scripts, and sensors of known power for them."""

import os
import re
import shlex
import sys

from support.hardware import FakeGpu, FakeNvml
from support.jobs import PROGRAMS, wait_until

#: Followed by the GPU, the seconds and the region.
WORK = shlex.join([sys.executable, str(PROGRAMS / "holds_gpu.py")])
ONLY_GPUS = ["--sensors", "nvml,-estimate"]


def write_script(shell, text, name="job.sh", interpreter="/bin/bash"):
    path = shell.folder / name
    path.write_text(f"#!{interpreter}\n{text}\n")
    path.chmod(0o755)
    return f"./{name}"


def add_gpus(shell, *watts, lists_processes=True):
    """Give every node these GPUs, which holds_gpu.py can take."""
    files = [shell.folder / f"gpu{number}.pids" for number in range(len(watts))]
    for file in files:
        # Each node of the test cluster has its own /dev/shm, which goes with the cluster.
        file.symlink_to(f"/dev/shm/gpu-{os.urandom(6).hex()}") if "SLURM_CONF" in shell.env else file.touch()
    gpus = [
        FakeGpu(one, pid_file=file if lists_processes else None)
        for one, file in zip(watts, files, strict=True)
    ]
    shell.env |= FakeNvml(shell.folder / "nvml", gpus).env
    shell.env["PYTHONPATH"] = PROGRAMS


def job_facts(slurm, job):
    """What scontrol says of a job, once it has ended."""
    wait_until(lambda: not slurm.run("squeue", "-h", "-j", job).stdout, 150)
    return dict(re.findall(r"(\S+?)=(\S*)", slurm.run("scontrol", "show", "job", job).stdout))


def gpu_joules(entry):
    return entry["energy"]["gpu"]["value"]


def assert_drew(region, watts, seconds):
    """Hold a region that slept to its GPUs' power. On a busy machine, it wakes late."""
    assert 0.99 * seconds < region["seconds_max"] < seconds + 0.3
    assert 0.95 * watts * seconds < gpu_joules(region) < 1.05 * watts * region["seconds_max"]


def completed(slurm, job):
    """Wait until a job has ended well. `sbatch --wait` would look only after 2, 10 and 42 s."""
    wait_until(lambda: not slurm.run("squeue", "-h", "-j", job).stdout, 150)
    assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job).stdout
    return job
