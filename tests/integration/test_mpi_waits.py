"""--mpi under real Open MPI and MPICH, from C, Fortran and mpi4py."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.system.installation import native_path
from support.jobs import BIN, PROGRAMS, assert_adds_up, codes, need, need_program

STEP = {"step": 2, "step/MPI_Sendrecv": 2, "step/MPI_Barrier": 2, "MPI_Finalize": 2}


def calls(summary):
    """Those of MPI and of regions. The one phase, if MPI was seen, lies within the job."""
    for phase in (one for one in summary["regions"] if one["kind"] == "phase"):
        assert (phase["path"], phase["calls"]) == (["MPI_Init to MPI_Finalize"], 1)
        assert 0 < phase["seconds"] < summary["job"]["seconds"]
    return {"/".join(one["path"]): one["calls"] for one in summary["regions"] if one["kind"] != "phase"}


def findings(summary):
    return {finding["code"]: finding["evidence"] for finding in summary["findings"]}


def worlds(shell):
    file = JobFile(str(shell.folder / "job.h5"))
    ranks = [rank for host in file.hosts for rank in file.node(host).ranks]
    return {rank.number: rank.notes["mpi_rank"] + rank.notes["mpi_size"] for rank in ranks}


def compiler(name, mpirun):
    return need_program(name + Path(mpirun[0]).suffix)


def test_waits_show_by_region_and_rank_and_a_users_tool_still_gets_its_calls(shell, mpirun):
    mpicc = compiler("mpicc", mpirun)
    tool = shell.compile("mpi_waits.c", "-DTOOL", "-shared", "-fPIC", compiler=mpicc)
    tool = tool.rename(shell.folder / "tool.so")
    program = shell.compile("mpi_waits.c", compiler=mpicc)
    result = shell.hpcenergy("--mpi", *mpirun, "-n", 2, program, env={"LD_PRELOAD": tool})
    assert result.stdout == "tool saw 2\n" * 2
    assert "in blocking MPI calls" in result.stderr

    summary = shell.summary()
    # The tool's own MPI_Allreduce is part of the barrier.
    assert calls(summary) == STEP
    assert worlds(shell) == {0: [0, 2], 1: [1, 2]}
    assert_adds_up(summary)
    waits = [region for region in summary["regions"] if region["kind"] == "mpi"]
    joules = sum(region["energy"]["total"]["value"] for region in waits)
    assert joules > 0
    assert sum(rank["mpi_joules"]["value"] for rank in summary["ranks"]) == pytest.approx(joules)
    assert all(0 < rank["mpi_seconds"] < rank["seconds"] for rank in summary["ranks"])
    assert findings(summary)["mpi_wait"]["joules"]["value"] == pytest.approx(joules)
    assert "separate_worlds" not in findings(summary)


@pytest.mark.parametrize(
    "front",
    [
        ["env", "LD_PRELOAD=./tool.so"],
        ["bash", "-c", 'export LD_PRELOAD=./tool.so:$LD_PRELOAD; timeout 60 "$0"; exit $?'],
    ],
    ids=["in place of ours", "ahead of ours"],
)
def test_a_tool_that_a_script_preloads_works_and_hides_no_call(shell, mpirun, front):
    mpicc = compiler("mpicc", mpirun)
    shell.compile("mpi_waits.c", "-DTOOL", "-shared", "-fPIC", compiler=mpicc).rename(
        shell.folder / "tool.so"
    )
    program = shell.compile("mpi_waits.c", compiler=mpicc)
    assert shell.hpcenergy("--mpi", *mpirun, "-n", 2, *front, program).stdout == "tool saw 2\n" * 2
    assert calls(shell.summary()) == STEP


def test_every_way_to_start_a_program_keeps_us_in_front_and_shows_it_its_own_preload(shell):
    stub = "int MPI_Barrier(int comm) { return comm; }"
    shell.run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "tool.so", input=stub)
    program = shell.compile("starts_programs.c", "-ldl"), "./tool.so"
    bare = shell.run(*program).stdout
    assert bare.count(" last ./tool.so tool.so\n") == 10
    # With two interposers, each start passes through both.
    recorded = shell.hpcenergy("--mpi", "--roctx", "run", "--", *program).stdout
    assert recorded == bare.replace(" tool.so", " libhpcenergy-interpose.so")


def test_nothing_of_ours_is_put_back_for_a_container_or_where_it_is_not_wanted(shell):
    (shell.folder / "docker").symlink_to(shutil.which("grep"))
    look = "-c hpcenergy-interpose /proc/self/maps"
    starts = [
        "LD_PRELOAD=libm.so.6 grep",
        "LD_PRELOAD=libm.so.6 ./docker",
        "LD_PRELOAD=libm.so.6:$LD_PRELOAD ./docker",
        "LD_PRELOAD= grep",
        "env -i LD_PRELOAD=libm.so.6 grep",
        "LD_PRELOAD=libasan.so.missing grep",
    ]
    script = "".join(f"{start} {look}; " for start in starts) + "true"
    found = shell.hpcenergy("--mpi", "run", "--", "sh", "-c", script).stdout.split()
    assert [count != "0" for count in found] == [True, False, False, False, False, False]
    assert "cannot see into a container" in str(shell.summary()["warnings"])


def test_fortran_calls_count_once(shell, mpirun):
    need_program("gfortran")
    shell.run(compiler("mpif90", mpirun), PROGRAMS / "mpi_waits.f90", "-o", "waits")
    summary = shell.record("--mpi", *mpirun, "-n", 2, "./waits")
    assert calls(summary) == {"MPI_Allreduce": 2, "MPI_Barrier": 2, "MPI_Finalize": 2}
    assert summary["regions"][-1]["kind"] == "phase"
    assert worlds(shell) == {0: [0, 2], 1: [1, 2]}


def run_collectives(shell, launch):
    """Returns what mpi4py says of its library."""
    program = [sys.executable, "-m", "mpi4py", PROGRAMS / "mpi_collectives.py"]
    result = shell.hpcenergy("--mpi", "run", "--", *launch, "-n", 2, *program)
    made = ["Allreduce", "Allgatherv", "Gatherv", "Scatterv", "Alltoallv", "Reduce_scatter", "Sendrecv"]
    assert calls(shell.summary()) == {f"MPI_{name}": 2 for name in [*made, "Finalize"]}
    assert worlds(shell) == {0: [0, 2], 1: [1, 2]}
    return result.stdout


def test_mpi4py_finds_the_mpich_of_its_environment(shell):
    assert "MPICH" in run_collectives(shell, [BIN / "mpiexec", "-iface", "lo"])


def test_mpi4py_gets_right_answers_from_the_systems_mpi(shell, mpirun):
    if "openmpi" in mpirun[0]:
        shell.env["MPI4PY_LIBMPI"], library = "libmpi.so.40", "Open MPI"
    else:
        path = next(Path("/usr/lib").glob("*/libmpich.so.12"), None)
        need(path, "Debian's MPICH")
        # mpi4py's wheel asks for it by another name.
        (shell.folder / "libmpi.so.12").symlink_to(path)
        shell.env |= {"MPI4PY_LIBMPI": "libmpi.so.12", "LD_LIBRARY_PATH": shell.folder}
        library = shell.run("/usr/bin/mpichversion").stdout.split()[2]
    assert library in run_collectives(shell, mpirun)


@pytest.mark.parametrize("options", [["--mpi"], []])
def test_mpich_under_srun_without_pmi_is_found_to_be_separate_worlds(slurm, options):
    annotation = "" if options else "import hpcenergy; hpcenergy.add_work(1)"
    program = [sys.executable, "-c", f"from mpi4py import MPI; {annotation}"]
    result = slurm.hpcenergy(*options, "srun", "--mpi=none", "-n", 2, *program)
    assert "2 ranks each ran alone" in result.stderr


def test_a_program_without_mpi_keeps_its_own_stub_and_finds_no_mpi(shell):
    stub = "int MPI_Barrier(int comm) { return comm + 1; } int f(void) { return 2 * MPI_Barrier(20); }"
    shell.run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "stub.so", input=stub)
    program = "import ctypes as c; print(c.CDLL('./stub.so').f(), hasattr(c.CDLL(None), 'MPI_Init'))"
    assert shell.hpcenergy("--mpi", "run", sys.executable, "-c", program).stdout == "42 False\n"


def test_no_mpi_call_is_unknown_and_not_zero(shell):
    summary = shell.record("--mpi", "run", "true")
    assert "no_mpi" in codes(summary)
    assert "clears LD_PRELOAD" in str(summary["warnings"])
    assert (summary["ranks"][0]["mpi_seconds"], summary["findings"]) == (None, [])


def test_the_interposer_is_loaded_only_on_request(shell):
    assert "interpose" not in shell.hpcenergy("run", "printenv", "LD_PRELOAD").stdout
    assert "--no-preload" in shell.refused("--mpi", "--no-preload", "run", "true")


def test_the_interposer_needs_no_glibc_newer_than_2_17(shell):
    library = native_path("libhpcenergy-interpose.so")
    needs = shell.run(need_program("readelf"), "--version-info", library).stdout
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 17
