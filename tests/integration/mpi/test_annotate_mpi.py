"""Annotated mpi4py programs: mpiexec -n 2 python -m pytest --with-mpi tests/integration/mpi

Each test finishes its collective calls before it asserts, so a failure leaves no rank waiting.
"""

import json
import os
import sys

import pytest

from hpcenergy.store.job_file.reader import JobFile
from support.jobs import BIN, HPCENERGY, Shell, calls

pytestmark = pytest.mark.mpi(min_size=2)

# MPI starts after the first region and ends before Python does.
PROGRAM = """
import hpcenergy

with hpcenergy.region("start"):
    from mpi4py import MPI
with hpcenergy.region("reduce"):
    hpcenergy.add_work(MPI.COMM_WORLD.allreduce(1) * 10 + MPI.COMM_WORLD.rank)
MPI.Finalize()
"""


@pytest.fixture
def comm():
    # The import initialises MPI, which collecting tests must not do.
    from mpi4py import MPI

    return MPI.COMM_WORLD


def outside_this_job():
    """The start of a command that does not see the launcher that started pytest."""
    ours = ("PMI", "HYDRA_", "MPI_LOCAL")
    return ["env", *(f"--unset={name}" for name in os.environ if name.startswith(ours))]


def worlds(folder):
    """What mpi4py said in each of the launcher's ranks."""
    file = JobFile(str(folder / "job.h5"))
    ranks = [rank for host in file.hosts for rank in file.node(host).ranks]
    return {rank.number: rank.notes["mpi4py_rank"] + rank.notes["mpi4py_size"] for rank in ranks}


def test_rank_and_size_are_recorded_and_work_is_summed(comm, shell):
    if comm.rank == 0:
        launch = [BIN / "mpiexec", "-iface", "lo", "-n", 2, sys.executable, "-c", PROGRAM]
        shell.run(*outside_this_job(), HPCENERGY, "run", "--", *launch)
        summary = json.loads(shell.hpcenergy("summarize", "job.h5", "--format", "json").stdout)
        assert worlds(shell.folder) == {0: [0, 2], 1: [1, 2]}
        assert calls(summary) == {"start": 2, "reduce": 2}
        assert summary["efficiency"]["work"] == 41


def test_ranks_that_run_as_separate_worlds_are_recorded_as_such(comm, tmp_path):
    shell = Shell(comm.bcast(tmp_path))
    # With no way to reach its launcher MPICH runs alone, as it does under the wrong srun --mpi.
    program = [*outside_this_job(), sys.executable, "-c", PROGRAM]
    result = shell.hpcenergy("--spool", "spool", "exec", "--", *program, status=None)
    assert comm.allgather(result.returncode) == [0] * comm.size, result.stderr
    if comm.rank == 0:
        shell.hpcenergy("merge", "spool", "-o", "job.h5")
        assert worlds(shell.folder) == {rank: [0, 1] for rank in range(comm.size)}
