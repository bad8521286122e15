"""However a job's nodes are shared among processes or MPI ranks, the file and its summary are the same."""

import json
import shutil
import sys

import h5py
import pytest

from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.wrapper import merge_process
from support.jobs import HPCENERGY, Shell, codes, need_program
from support.spools import wide_spool

NODES = 11
#: The command, with batches of two or three of these small nodes, and chunks that each has several of.
SMALL = """
import os, sys
from hpcenergy.api import pool
from hpcenergy.cli import main
from hpcenergy.store.job_file import layout
from hpcenergy.wrapper import merge_process
pool.BATCH_BYTES, merge_process.LEAST_BYTES = 20_000, 0
layout.CHUNK_ROWS, layout.FILTERS["chunks"] = 64, (64,)
def read(*given, real=pool._read):
    open(f"read-by-{os.getpid()}", "w").close()
    return real(*given)
pool._read = read
main.main()
"""


def contents(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, one: found.update({name: one[:].tobytes()} if hasattr(one, "dtype") else {})
        )
    return found


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("alone"))
    wide_spool(shell.folder / "spool", NODES)
    shell.hpcenergy("merge", "spool", "--keep-spool")
    assert "shared_gpu" in codes(shell.summary())
    return shell


@pytest.fixture
def spool(shell, alone):
    return shutil.copytree(alone.folder / "spool", shell.folder / "spool")


def readers(shell):
    return len([path.unlink() for path in shell.folder.glob("read-by-*")])


def with_mpi(shell, launcher):
    """mpi4py finds the MPICH of our environment by itself, which Hydra and Slurm can both start."""
    shell.env |= {"MPI4PY_LIBMPI": "libmpi.so.40"} if "openmpi" in launcher[0] else {"SLURM_MPI_TYPE": "pmi2"}
    return launcher


def test_children_write_the_same_file_which_h5dump_reads(shell, alone, spool):
    shell.run(sys.executable, "-c", SMALL, "merge", "spool", "-o", "job.h5")
    assert readers(shell) > 1
    assert contents(shell.folder / "job.h5") == contents(alone.folder / "job.h5")
    dumped = shell.run(need_program("h5dump"), "-p", "-d", "/samples/power/value", "job.h5").stdout
    assert "DEFLATE" in dumped
    assert "200, 200" in dumped


def test_ranks_share_a_merge_and_an_analysis(shell, alone, spool, launcher):
    line = *with_mpi(shell, launcher), "-n", 3, sys.executable, "-c", SMALL
    said = shell.run(*line, "merge", "spool", "-o", "job.h5").stderr
    assert (readers(shell), said.count(f"{NODES} nodes"), spool.exists()) == (3, 1, False)
    assert contents(shell.folder / "job.h5") == contents(alone.folder / "job.h5")
    printed = shell.run(*line, "summarize", "job.h5", "--scope", "node", "--format", "json").stdout
    assert (readers(shell), json.loads(printed)) == (3, alone.summary("job.h5", "--scope", "node"))


@pytest.fixture
def hydra(shell):
    return with_mpi(shell, [need_program("mpiexec.mpich"), "-iface", "lo", "-n", 2])


def test_a_rank_s_trouble_is_one_line_and_the_spool_stays(shell, spool, hydra):
    next(spool.glob("n4.*")).write_bytes(b"hpcenergy spool\n\x63")
    said = shell.run(*hydra, sys.executable, "-c", SMALL, "merge", "spool", "-o", "job.h5", status=2).stderr
    assert ("newer hpcenergy" in said, said.count("\n")) == (True, 1)
    assert (spool.exists(), list(shell.folder.glob("*.h5")), list(shell.folder.glob(".*"))) == (True, [], [])


def test_without_mpi4py_rank_0_merges_alone(shell, alone, spool, hydra):
    shell.env["MPI4PY_LIBMPI"] = "/nowhere/libmpi.so"
    assert "rank 0 works alone" in shell.run(*hydra, HPCENERGY, "merge", "spool", "-o", "job.h5").stderr
    assert (shell.summary(), len(list(shell.folder.glob("*.h5")))) == (alone.summary(), 1)


#: The command, which waits only briefly for other ranks.
IMPATIENT = """
from hpcenergy.cli import main
from hpcenergy.wrapper import ranks
ranks.PATIENCE_SECONDS = 1
main.main()
"""


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("if [ $PMI_RANK = 1 ]; then hpcenergy merge spool -o 1.h5; fi; true", ["1.h5"]),
        ('[ $PMI_RANK = 0 ] || exec "$@" merge spool -o 1.h5', ["1.h5"]),
        ('exec "$@" merge spool$PMI_RANK -o $PMI_RANK.h5', ["0.h5", "1.h5"]),
        ('MPI4PY_LIBMPI=/nowhere exec "$@" merge spool$PMI_RANK -o $PMI_RANK.h5', ["0.h5", "1.h5"]),
        ('"$1" -c "from mpi4py import MPI"; hpcenergy merge spool -o job.h5', ["job.h5"]),
    ],
)
def test_a_merge_in_the_ranks_own_script_is_done_once_and_does_not_hang(shell, spool, hydra, script, files):
    for rank in "01":
        shutil.copytree(spool, f"{spool}{rank}")
    shell.run(*hydra, "bash", "-c", script, "bash", sys.executable, "-c", IMPATIENT)
    assert sorted(path.name for path in shell.folder.glob("*.h5")) == files
    assert not list(shell.folder.glob(".*"))


@pytest.mark.parametrize(
    ("script", "prints"),
    [
        ("[ $PMI_RANK = 0 ] || hpcenergy summarize spool", 1),
        ('[ $PMI_RANK = 0 ] || exec "$@" summarize spool', 1),
        ('"$1" -c "from mpi4py import MPI"; hpcenergy summarize spool', 2),
    ],
)
def test_a_summary_in_the_ranks_own_script_is_printed_by_each_that_asks(shell, spool, hydra, script, prints):
    printed = shell.run(*hydra, "bash", "-c", script, "bash", sys.executable, "-c", IMPATIENT).stdout
    assert printed.count(f"{NODES} nodes") == prints


def test_of_the_ranks_that_have_the_command_one_merges(shell, spool, hydra):
    merge = sys.executable, "-c", IMPATIENT.replace("= 1", "= 4"), "merge", "spool", "--keep-spool"
    shell.run(*hydra, *merge, "-o", "job.h5", ":", "-n", 1, "true")
    assert sorted(path.name for path in shell.folder.iterdir()) == ["job.h5", "spool"]


@pytest.mark.parametrize("mpi4py_works", [True, False])
def test_the_wrapper_merges_a_wide_job_on_its_allocation_or_else_here(slurm, mpi4py_works):
    with_mpi(slurm, ["srun"])
    slurm.env |= {"_": HPCENERGY} | ({} if mpi4py_works else {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"})
    line = sys.executable, "-c", SMALL, "srun", "-N2", "sh", "-c", "echo out; exit 3"
    result = slurm.run("salloc", "-Q", "-N2", *line, status=3)
    assert (result.stdout, result.stderr.count("2 nodes, 2 ranks")) == ("out\nout\n", 1)
    assert "works alone" not in result.stderr
    # The launched merge is the plain command, which leaves no such mark.
    assert bool(readers(slurm)) != mpi4py_works
    assert (slurm.summary()["job"]["exit_code"], slurm.spools()) == (3, [])


def test_the_merge_under_mpirun_asks_for_one_worker_on_each_node(shell, mpirun):
    """Each MPI's own launcher must take the words, and this machine is one node."""
    spool = SpoolFolder(str(shell.folder / "spool"))
    spool.create({"launcher": "mpirun", "command": mpirun})
    _, *words = merge_process._launch_words(spool, 1)
    assert words[2:] == (["--map-by", "ppr:1:node"] if "openmpi" in mpirun[0] else ["-ppn", "1"])
    assert shell.run(*mpirun, *words, "echo", "ran").stdout == "ran\n"
