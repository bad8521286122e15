"""Real Flux where it is installed, and stand-ins for the launchers that only their centres have."""

import importlib.util
import shutil
import sys

import pytest

from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system.installation import native_path
from support.jobs import BIN, HPCENERGY, Shell, calls, need, need_program

# Starts two ranks on one node, whatever size it tells them. OPTIONS are all the words that it may be given.
STAND_IN = """#!/bin/sh
ships={ships}
while case " {options} " in *" $1 "*) true ;; *) false ;; esac; do
    case $1 in --no-transfer | -b) ships= ;; esac
    shift
done
program=$1
shift
if [ "$ships" ]; then cp "$program" shipped && program=./shipped; fi
for rank in 0 1; do
    env {variables} "$program" "$@" &
done
wait
"""
JSM = "JSM_NAMESPACE_RANK=$rank JSM_NAMESPACE_SIZE=3 JSM_NAMESPACE_LOCAL_RANK=$rank"
PALS = "PALS_RANKID=$rank PALS_LOCAL_RANKID=$rank"
# What a launcher inherits when an mpirun has started it.
OUTER = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"
FLUX = "FLUX_TASK_RANK=$rank FLUX_JOB_SIZE=3 FLUX_TASK_LOCAL_ID=$rank"
# The launcher's path and options, each of which asks for three ranks; its variables; the job's launcher.
LAUNCHERS = {
    "pals": ("pals/1.8/mpiexec -n 3 --ppn 3 -d 8 --no-vni", PALS, "mpirun"),
    "aprun of pals": ("aprun -n 3 -cc depth", f"{PALS} ALPS_APP_PE=$rank {OUTER}", "aprun"),
    "aprun of alps": ("aprun -n 3", "ALPS_APP_PE=$rank", "aprun"),
    "ibrun": ("ibrun -n 3 -o 0", "PMI_RANK=$rank PMI_SIZE=3 MPI_LOCALRANKID=$rank SLURM_PROCID=0", "ibrun"),
    "jsrun": ("jsrun -n 3 -a 1 -g 1", JSM, "jsrun"),
    "lrun": ("lrun -N1 -T3", JSM, "lrun"),
    "flux": ("flux run -n 3", f"{FLUX} {OUTER}", "flux"),
    "an unknown srun on flux": ("srun -n 3", FLUX, "srun"),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("sites")).compile("one_region.c")


def stand_in(shell, line, variables):
    path, *options = line.split()
    file = shell.folder / "site" / path
    file.parent.mkdir(parents=True)
    known = " ".join([*options, "--no-transfer", "-b", "--job-name=solver"])
    ships = "yes" if file.name in ("mpiexec", "aprun") else ""
    file.write_text(STAND_IN.format(ships=ships, options=known, variables=variables))
    file.chmod(0o755)
    return [file, *options]


def ranks(summary):
    return [rank["rank"] for rank in summary["ranks"]]


@pytest.mark.parametrize("name", LAUNCHERS)
def test_each_launchers_ranks_are_recorded_with_their_number_and_the_jobs_size(shell, program, name):
    line, variables, kind = LAUNCHERS[name]
    shutil.copy(program, shell.folder / "solver")
    launcher = stand_in(shell, line, variables)
    result = shell.hpcenergy("-q", "--spool", "s", "--no-merge", *launcher, "./solver", "solve", "a b")
    assert [line.rpartition("/")[2] for line in result.stdout.splitlines()] == ["solver solve a b"] * 2
    summary = shell.summary("s")
    assert (ranks(summary), calls(summary)) == ([0, 1], {"solve": 2})
    assert "Nothing was recorded of 1 rank: 2" in str(summary["warnings"])
    assert SpoolFolder(str(shell.folder / "s")).job()["launcher"] == kind


@pytest.mark.parametrize("name", ["pals", "ibrun", "jsrun", "an unknown srun on flux"])
def test_each_launchers_local_rank_is_read(shell, name):
    line, variables, _ = LAUNCHERS[name]
    launcher = stand_in(shell, line, variables)
    places = shell.run(*launcher, native_path("hpcenergy-shim"), "--place").stdout.splitlines()
    assert sorted(place.split()[::2] for place in places) == [["0", "0"], ["1", "1"]]


def test_the_rooflines_ranks_find_each_other_where_pals_gives_no_size(shell):
    need((BIN / "mpiexec").exists() and importlib.util.find_spec("mpi4py"), "mpi4py with its mpiexec")
    # MPI needs PMI_SIZE, so only the question to the shim goes without it.
    script = """
import os
from hpcenergy.roofline import worker
os.environ["PALS_RANKID"] = os.environ["PMI_RANK"]
worker.own_rank = lambda: (int(os.environ["PMI_RANK"]), 1, 0)
group = worker.RankGroup()
assert (group.size, group.gather(group.rank)) == (2, [0, 1])
"""
    shell.run(BIN / "mpiexec", "-n", 2, sys.executable, "-c", script)


@pytest.fixture
def cscs_srun(slurm):
    """Real srun, behind a stand-in for the plugins: a view adds to PATH, and an environment contains."""
    file = slurm.folder / "site/srun"
    file.parent.mkdir()
    file.write_text(
        """#!/bin/sh
case $1 in --job-name=*) shift ;; esac
option=$1
shift
case $option in
--view=*) PATH=$PWD/view:$PATH exec srun -N2 "$@" ;;
--environment=*) exec srun -N2 bwrap --ro-bind / / --dev-bind /dev /dev --bind "$PWD" "$PWD" "$@" ;;
esac
"""
    )
    file.chmod(0o755)
    return file


def test_a_program_that_only_the_view_has_is_recorded(slurm, cscs_srun, program):
    (slurm.folder / "view").mkdir()
    shutil.copy(program, slurm.folder / "view/viewtool")
    summary = slurm.record(cscs_srun, "--view=tools", "viewtool", "solve")
    assert (ranks(summary), calls(summary), summary["job"]["nodes"]) == ([0, 1], {"solve": 2}, 2)


def test_the_advice_for_a_container_records_the_job(slurm, cscs_srun, program):
    need_program("bwrap")
    line = [cscs_srun, "--environment=image"]
    assert "srun ... hpcenergy --spool DIR exec -- PROGRAM" in slurm.refused(*line, program)
    slurm.run(*line, HPCENERGY, "--spool", "DIR", "exec", "--", program, "solve")
    summary = slurm.record("merge", "DIR", "-o", "job.h5")
    assert (ranks(summary), calls(summary), summary["job"]["nodes"]) == ([0, 1], {"solve": 2}, 2)


@pytest.fixture
def flux(shell):
    """Runs a command in a new Flux instance of two brokers, which talk through local sockets."""
    if not shutil.which("flux"):
        pytest.skip("needs flux")
    return lambda *words, **options: shell.run("flux", "start", "--test-size=2", *words, **options)


def test_flux_run_records_each_rank_and_keeps_the_jobs_name_and_status(shell, flux, program):
    line = ["flux", "run", "-N2", "-n", 2, "--output={{name}}.out", "sh", "-c", f"{program} solve; exit 7"]
    flux(HPCENERGY, *line, status=7, env={"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1})
    summary = shell.summary()
    assert (ranks(summary), calls(summary), summary["job"]["exit_code"]) == ([0, 1], {"solve": 2}, 7)
    assert (shell.folder / "sh.out").read_text() == f"{program} solve\n" * 2


@pytest.mark.parametrize("command", ["batch", "alloc", "submit"])
def test_the_advice_for_fluxs_other_commands_records_the_job(shell, flux, program, command):
    advice = shell.refused("flux", command, "-n2", program)
    if command == "submit":
        assert "flux submit ... hpcenergy --spool DIR exec -- PROGRAM" in advice
        line = f"flux submit -n2 hpcenergy --spool DIR exec -- {program} solve"
        flux("sh", "-ec", f"{line}; flux queue drain; hpcenergy merge DIR -o job.h5")
    else:
        assert "hpcenergy flux run OPTIONS PROGRAM" in advice
        wrap = "--wrap" if command == "batch" else ""
        flux(
            "sh", "-ec", f"flux {command} -n2 {wrap} hpcenergy flux run -n2 {program} solve; flux queue drain"
        )
    summary = shell.summary()
    assert (ranks(summary), calls(summary)) == ([0, 1], {"solve": 2})


@pytest.fixture
def llnl_srun(shell, flux):
    """LLNL's own script, under the name and in the form in which its package installs it."""
    script = shutil.which("slurm2flux") or shutil.which("slurm2flux.pl")
    if not script:
        pytest.skip("needs slurm2flux of flux-wrappers")
    return shutil.copy(script, shell.folder / "srun")


def test_llnls_srun_records_each_rank_through_its_shell(shell, flux, llnl_srun, program):
    line = [llnl_srun, "-N2", "-n2", "--mpi=none", program, "two words"]
    result = flux(HPCENERGY, "-q", "--spool", "a spool's (name)", *line)
    assert result.stdout == f"{program} two words\n" * 2
    summary = shell.summary()
    assert (ranks(summary), calls(summary)) == ([0, 1], {"two words": 2})
    assert summary["job"]["complete"]


def test_the_doctor_reaches_nodes_through_llnls_srun(flux, llnl_srun):
    assert "The hook loads." in flux(HPCENERGY, "doctor", "--", llnl_srun, "-N2", "-n2").stdout
