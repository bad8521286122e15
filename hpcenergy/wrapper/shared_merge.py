"""Merging a wide job on its own nodes, which would otherwise stand idle while one of them does it."""

from __future__ import annotations

import os
import signal
import subprocess

from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system.installation import own_environment, python_module
from hpcenergy.wrapper import allocation, merge_process
from hpcenergy.wrapper.allocation import for_our_srun
from hpcenergy.wrapper.launchers.grammar import Mpirun
from hpcenergy.wrapper.launchers.site_grammars import grammar_of

#: A smaller spool is merged here before a launcher has started twice.
LEAST_BYTES = 512 << 20
#: With more ranks, they would only wait for the one that writes.
_MOST_RANKS = 32
_TRIAL_SECONDS = 60
_TRIAL = "import sys; from mpi4py import MPI; sys.exit(MPI.COMM_WORLD.size != int(sys.argv[1]))"


def _launch_words(spool: SpoolFolder, ranks: int) -> list[str] | None:
    job = spool.job()
    command = job.get("command", [])
    if job.get("launcher") == "mpirun":
        family = grammar.family if isinstance(grammar := grammar_of(command[0]), Mpirun) else ""
        one_per_node = (
            ["--map-by", "ppr:1:node"] if family.startswith(("openmpi", "prrte")) else ["-ppn", "1"]
        )
        return [command[0], "-n", str(ranks), *one_per_node] if family else None
    if "SLURM_JOB_ID" not in os.environ:
        return None
    # The job's own kind of MPI start-up is the one most likely to work.
    kind = [word for word in command if word.startswith("--mpi=")][:1]
    options = ["--overlap", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL", "--quiet"]
    return ["srun", "--job-name=hpcenergy", f"--nodes={ranks}", f"--ntasks={ranks}", *options, *kind]


def _as_a_new_process() -> None:
    merge_process.end_with_parent(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_SETMASK, set())


def _succeeds(words: list[str], is_trial: bool) -> bool:
    environment = {os.fsencode(name): os.fsencode(value) for name, value in own_environment().items()}
    if words[0] == "srun":
        kind = {name: value for name, value in environment.items() if name == b"SLURM_MPI_TYPE"}
        environment = for_our_srun(environment) | kind
    environment.pop(b"_", None)  # With our own name here, the ranks would think that a shell started them.
    # Standard output is the job's.
    output = subprocess.DEVNULL if is_trial else 2
    try:
        with subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            preexec_fn=_as_a_new_process,
        ) as launcher:
            try:
                return launcher.wait(_TRIAL_SECONDS if is_trial else None) == 0
            finally:
                launcher.terminate()
    except (OSError, subprocess.SubprocessError):
        return False


def merged_on_allocation(spool: SpoolFolder, output: str, quiet: bool) -> bool:
    """Run ``hpcenergy merge`` under a launcher, if the job is wide and mpi4py works. True if that did it."""
    ranks = min(len(allocation.host_names()), _MOST_RANKS)
    if ranks < 2 or sum(map(os.path.getsize, spool.files())) < LEAST_BYTES or "spool_error" in spool.job():
        return False
    launcher = _launch_words(spool, ranks)
    merge = python_module("hpcenergy", "merge", spool.path, "-o", output.replace("%", "%%"))
    if quiet:
        merge.append("-q")
    return bool(
        launcher
        and _succeeds([*launcher, merge[0], "-c", _TRIAL, str(ranks)], is_trial=True)
        and (_succeeds([*launcher, *merge], is_trial=False) or not spool.exists())
    )
