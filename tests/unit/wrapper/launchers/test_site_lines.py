"""The lines of the launchers that only some centres have."""

import shlex
from pathlib import Path

import pytest

from hpcenergy.errors import Error
from hpcenergy.experiments.study.plan import Plan, PlannedRun
from hpcenergy.model.options import Options
from hpcenergy.wrapper import launch
from hpcenergy.wrapper.launchers.grammar import NoProgramError
from hpcenergy.wrapper.launchers.launch_line import launcher_kind, named
from support.jobs import ROOT

from .lines import SHIM, executable, parsed, refusal, wrapped

TEXT = (ROOT / "tests/data/site-launch-lines.txt").read_text()
LINES = [line for line in TEXT.splitlines() if line and not line.startswith("#")]


@pytest.fixture
def pals(_login_node):
    for name in ("mpiexec", "mpirun"):
        Path("bin", name).symlink_to(executable(f"cray/pals/1.8/bin/{name}"))


def is_ours(word):
    return word == "--no-transfer" or word.startswith(("--job-name=", "--launcher="))


@pytest.mark.usefixtures("pals")
@pytest.mark.parametrize("marked", [line for line in LINES if "SHIM" in line])
def test_a_line_from_a_centres_guide_gets_the_shim_right_before_its_program(marked):
    # viewtool is only in its uenv's view.
    for name in ("app", "app2", "bind.sh", "python3", "apptainer", "singularity", "bash", "true"):
        executable(name if name == "app2" else f"bin/{name}")
    executable("app")
    line = parsed(marked.replace("SHIM ", ""))
    line.check_programs()
    expected = shlex.split(marked.replace("SHIM", shlex.join(SHIM)))
    if line.kind == "mpirun":
        assert line.wrapped(SHIM).count("--no-transfer") == 1
        expected = shlex.split(marked.replace("-- SHIM", "SHIM").replace("SHIM", shlex.join(SHIM)))
    # The shim goes into that file.
    assert line.is_multi_prog == ("--multi-prog" in marked)
    assert [word for word in line.wrapped(SHIM) if not is_ours(word)] == [
        word for word in expected if not is_ours(word)
    ]


@pytest.mark.parametrize("line", [*(line for line in LINES if "SHIM" not in line), "srun --env=x python"])
def test_a_line_that_starts_a_container_gets_the_form_that_works_in_one(line):
    assert "install it in the image" in refusal(line)
    assert "srun ... hpcenergy --spool DIR exec -- PROGRAM" in refusal(line)


@pytest.mark.parametrize("name", ["SLURM_CONTAINER", "SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_environment"])
def test_a_container_from_the_allocation_is_refused_unless_we_are_in_it_too(name, monkeypatch):
    monkeypatch.setenv(name, "image")
    assert name in refusal("srun ./solver")
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    assert parsed("srun ./solver").programs == [["./solver"]]


@pytest.mark.usefixtures("pals")
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("mpiexec --transfer -d8 ./solver", "mpiexec --no-transfer -d8 SHIM ./solver"),
        ("mpiexec --soft 1:4 -n 4 python", "mpiexec --no-transfer --soft 1:4 -n 4 SHIM python"),
        ("mpiexec -wdir run ./solver", "mpiexec --no-transfer -wdir run SHIM HERE/solver"),
        ("mpiexec --no-transfer -wdir run ./inner", "mpiexec --no-transfer -wdir run SHIM ./inner"),
        ("aprun -cc depth -ss -d8 -j 1 ./solver", "aprun -b -cc depth -ss -d8 -j 1 SHIM ./solver"),
        ("aprun -b -B ./solver : -N 2 python", "aprun -b -B SHIM ./solver : -N 2 SHIM python"),
        ("flux -p run -xN2 -o a=b a : b", "flux -p run --job-name=a -xN2 -o a=b SHIM a : b"),
        ("flux run --job-name x --new -- a", "flux run --job-name x --new -- SHIM a"),
        ("flux run './a&b'", "flux run --job-name=a_b SHIM './a&b'"),
        ("ibrun -n 4 -o 8 ./solver -o 1", "ibrun -n 4 -o 8 SHIM ./solver -o 1"),
        ("jsrun -h run -brs --smpiargs -gpu ./inner", "jsrun -h run -brs --smpiargs -gpu SHIM ./inner"),
        ("lrun -1 -vv --pack -M -gpu -T4 a : b", "lrun -1 -vv --pack -M -gpu -T4 SHIM a : b"),
    ],
)
def test_each_launchers_options_are_read_as_it_reads_them(line, expected, tmp_path):
    assert wrapped(line) == expected.replace("HERE", str(tmp_path))


@pytest.mark.usefixtures("pals")
@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("mpiexec -n 8 --ppn 4 a", ["mpirun,8"]),
        ("mpiexec --np 1 a : -n11 b", ["mpirun,12"] * 2),
        ("aprun --pes=6 a", ["aprun,6"]),
        ("mpiexec -n 2 a : b", []),
        ("mpiexec.hydra -n 2 a", []),
    ],
)
def test_the_shim_is_told_the_size_that_crays_launchers_keep_to_themselves(line, told):
    words = parsed(line).wrapped(SHIM)
    assert [word.partition("=")[2] for word in words if word.startswith("--launcher=")] == told


def test_pals_is_found_behind_a_sites_script_in_a_pbs_job(monkeypatch):
    executable("bin/mpiexec", "echo 'mpiexec version 1.8.0 revision 0'")
    monkeypatch.setenv("PBS_NODEFILE", "nodes")
    assert wrapped("mpiexec ./solver") == "mpiexec --no-transfer SHIM ./solver"


@pytest.mark.usefixtures("pals")
def test_a_program_that_only_shipping_would_bring_to_the_nodes_is_refused(monkeypatch):
    program = Path("solver").absolute()
    monkeypatch.setattr("hpcenergy.wrapper.launchers.program_search._SURELY_NODE_LOCAL", (str(Path.cwd()),))
    parsed(f"mpiexec {program}").check_programs()
    monkeypatch.chdir("run")
    assert "add --no-transfer if every node has it" in refusal(f"mpiexec {program}")
    assert "add -b if every node has it" in refusal(f"aprun {program}")
    parsed(f"aprun -b {program}").check_programs()
    parsed(f"mpiexec --no-transfer {program}").check_programs()
    monkeypatch.setenv("PALS_TRANSFER", "0")
    parsed(f"mpiexec {program}").check_programs()


@pytest.mark.usefixtures("pals")
@pytest.mark.parametrize("launcher", ["mpiexec --envnone", "aprun", "ibrun"])
def test_a_program_that_the_launcher_finds_on_our_path_is_found_whatever_the_ranks_path(launcher, tmp_path):
    assert parsed(f"{launcher} python").search_path == [str(tmp_path / "bin"), "."]


@pytest.mark.parametrize(
    "line",
    [
        "flux run --cwd=run ./inner",
        "flux run --env=PATH=/opt/bin elsewhere",
        "flux run --add-file=a {{tmpdir}}/a",
        "jsrun /mnt/bb/me/solver",
        "aprun -e PATH=/opt/bin elsewhere",
        "srun --uenv=tools /user-environment/bin/tool",
    ],
)
def test_a_program_that_only_the_nodes_may_have_is_let_through(line):
    parsed(line).check_programs()


@pytest.mark.usefixtures("pals")
@pytest.mark.parametrize(
    ("line", "hint", "starts_nothing"),
    [
        ("flux batch job.sh", "in the script instead: hpcenergy flux run", False),
        ("flux --parent alloc -N2", "flux alloc ... hpcenergy flux run", False),
        ("flux bulksubmit a ::: 1", "flux submit ... hpcenergy --spool DIR exec", False),
        ("flux exec a", "write: hpcenergy flux run", False),
        ("flux jobs -a", "hpcenergy flux run OPTIONS PROGRAM", True),
        ("flux --version", "hpcenergy flux run OPTIONS PROGRAM", True),
        ("flux run --dry-run ./solver", "starts no program", True),
        ("flux run -o job.h5 ./solver", "hpcenergy -o FILE flux run", False),
        ("flux run solver", "hpcenergy flux run OPTIONS sh -c", False),
        ("ibrun -o job.h5 ./solver", "put -o before ibrun", False),
        ("jsrun -f apps", "before each program", False),
        ("jsrun --erf_input places", "before each program", False),
        ("jsrun -i ./solver", "does not wait", False),
        ("jsrun -A 2", "starts no program", True),
        ("lrun --new 2 ./solver", "put -- before the program", False),
        ("mpiexec -configfile apps", "with --no-transfer", False),
    ],
)
def test_a_line_that_cannot_be_wrapped_gets_the_way_out(line, hint, starts_nothing):
    assert hint in refusal(line)
    with pytest.raises(Error) as caught:
        parsed(line).check_programs()
    assert isinstance(caught.value, NoProgramError) == starts_nothing


def test_llnls_srun_starts_a_flux_job_and_has_none_of_slurms_extras(monkeypatch):
    executable("bin/srun", "# slurm2flux")
    monkeypatch.setenv("SLURM_BCAST", "/tmp/a")
    line = parsed("srun -N1 --wait ./solver : x")
    assert (line.kind, line.programs, line.bcast) == ("flux", [["./solver", ":", "x"]], None)


def test_a_program_called_flux_is_no_launcher():
    executable("flux", "echo solving")
    executable("bin/flux", 'exec /usr/bin/flux "$@"')
    assert (launcher_kind("./flux"), launcher_kind("flux")) == (None, "flux")


def test_a_programs_name_survives_a_shell():
    assert named(SHIM, "python a.py")[1] == "--name=python%20a.py"


@pytest.mark.parametrize(
    ("line", "is_here"),
    [("mpirun a", True), ("mpirun --host=b a", False), ("flux run a", False), ("jsrun a", False)],
)
def test_sensors_are_checked_beforehand_only_on_a_machine_of_the_job(line, is_here):
    words = line.split()
    assert launch.runs_here(words, launcher_kind(words[0])) == is_here


def study_line(line):
    plan = Plan(line.split(), [2], {}, None, Options(), 1, 0, 0)
    return " ".join(plan.launch_line(PlannedRun(None, 2, 1)))


@pytest.mark.parametrize(
    "expected", ["flux run -n 2 a", "ibrun -np 2 a", "jsrun -n 2 a", "lrun -n2 a", "aprun -n 2 a"]
)
def test_a_study_adds_the_rank_count_in_each_launchers_own_way(expected):
    assert study_line(expected.partition(" -n")[0] + " a") == expected


@pytest.mark.parametrize(
    "line", ["flux run --tasks-per-node=4 a", "jsrun -a 6 a", "lrun -T4 a", "srun -ln4 a"]
)
def test_a_study_refuses_a_line_that_counts_its_ranks_in_another_way(line):
    with pytest.raises(Error, match="rank count of its own"):
        study_line(line)
