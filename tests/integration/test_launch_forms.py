"""Several programs in a job, containers, --bcast, and the launchers that are reached through exec."""

import os
import shutil
import sys

import pytest

from support.hardware import FakeGpu, FakeNvml
from support.jobs import HPCENERGY, PROGRAMS, Shell, assert_adds_up, calls, codes, need_program, watts


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("forms")).compile("one_region.c")


def programs(summary):
    return [(program["name"], program["ranks"]) for program in summary["programs"]]


@pytest.fixture
def one_gpu(shell):
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(300)]).env | {"HPCENERGY_GPUS": "all"}


@pytest.mark.usefixtures("one_gpu")
def test_multi_prog_gives_energy_by_program_and_keeps_slurms_own_syntax(slurm, program):
    (slurm.folder / "job.conf").write_text(
        f"# coupled\n0 {program} ocean\n\n1-2 {program} 'air %t' \\\n %o\n* echo %t\n"
    )
    line = ["srun", "-N", 1, "-n", 4, "--label", "--multi-prog", "job.conf", "extra"]
    bare = sorted(slurm.run(*line).stdout.splitlines())
    assert sorted(slurm.hpcenergy(*line).stdout.splitlines()) == bare
    summary = slurm.summary()
    assert programs(summary) == [("one_region ocean", 1), ("one_region air %t", 2), ("echo %t", 1)]
    ocean, air, _ = (program["joules"]["value"] for program in summary["programs"])
    assert sum(program["joules"]["value"] for program in summary["programs"]) == pytest.approx(
        summary["energy"]["total"]["value"], rel=0.02
    )
    assert air > ocean > 0
    assert "one_region ocean" in slurm.hpcenergy("summarize", "job.h5").stdout
    assert not slurm.spools()


def test_colon_segments_give_energy_by_program(shell, launcher, program):
    summary = shell.record(*launcher, "-n", 1, program, "ocean", ":", "-n", 2, program, "air")
    assert programs(summary) == [("one_region ocean", 1), ("one_region air", 2)]
    assert (calls(summary), summary["job"]["ranks"], summary["job"]["complete"]) == (
        {"ocean": 1, "air": 2},
        3,
        True,
    )
    assert_adds_up(summary)


def test_a_missing_multi_prog_file_is_refused(slurm):
    assert "nothing.conf" in slurm.refused("srun", "--multi-prog", "nothing.conf")
    assert not list(slurm.folder.iterdir())


def test_bcast_ships_the_users_program(slurm, program):
    line = ["srun", "-N", 2, "--bcast=/dev/shm/shipped", program, "solve"]
    assert (
        slurm.run("salloc", "-Q", "-N", 2, HPCENERGY, *line).stdout.splitlines()
        == ["/dev/shm/shipped solve"] * 2
    )
    assert (calls(slurm.summary()), programs(slurm.summary())) == ({"solve": 2}, [("one_region", 2)])
    assert "sbatch or salloc" in slurm.refused(*line)


def test_a_container_option_of_srun_is_refused_with_the_form_that_works(slurm, program):
    assert "exec -- PROGRAM" in slurm.refused("srun", "--container-image=ubuntu", program)


def bubblewrap(program):
    """Nothing of the host but its libraries and the program: no hook, no /dev/shm and no variable."""
    system = [word for path in ("/usr", "/lib", "/lib64", program) for word in ("--ro-bind-try", path, path)]
    return [need_program("bwrap"), "--clearenv", "--unshare-pid", "--proc", "/proc", "--dev", "/dev", *system]


def apptainer(program, folder):
    if not shutil.which("apptainer"):
        pytest.skip("needs Apptainer")
    for name in ("usr", "etc", "tmp", "dev", "proc", "sys", "var/tmp", "root"):
        (folder / "image" / name).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "lib", "lib64"):
        (folder / "image" / name).symlink_to(f"usr/{name}")
    return [
        "apptainer",
        "--silent",
        "exec",
        "--cleanenv",
        "--contain",
        "-B",
        f"/usr,{program}",
        folder / "image",
    ]


@pytest.mark.usefixtures("one_gpu")
@pytest.mark.parametrize("in_script", [False, True], ids=["on the line", "in a script"])
@pytest.mark.parametrize("runtime", ["bwrap", "apptainer"])
def test_regions_arrive_from_a_container_with_a_cleared_environment(slurm, program, runtime, in_script):
    container = bubblewrap(program) if runtime == "bwrap" else apptainer(program, slurm.folder)
    # As root, Apptainer wants every capability; a user namespace is how it runs for everyone else.
    script = ["bash", "-c", '"$@"; exit $?', "script"] * in_script
    prefix = ["unshare", "--map-root-user"] * (runtime == "apptainer" and os.geteuid() == 0)
    result = slurm.hpcenergy("-q", "srun", "-N", 1, "-n", 2, *script, *prefix, *container, program, "solve")
    assert (result.stdout, result.stderr) == (f"{program} solve\n" * 2, "")
    summary = slurm.summary()
    assert (calls(summary), summary["job"]["complete"]) == ({"solve": 2}, True)
    assert watts(summary, "gpu") == pytest.approx(300)


@pytest.mark.usefixtures("one_gpu")
def test_a_container_that_cannot_be_bound_into_is_silent_and_explained(shell, program):
    # An option that hpcenergy does not follow, in front of a root without the hook.
    runtime, _, *rest = bubblewrap(program)
    result = shell.hpcenergy("-q", "run", "--", runtime, *rest, "--remount-ro", "/dev", program, "solve")
    assert (result.stdout, result.stderr) == (f"{program} solve\n", "")
    summary = shell.summary()
    assert (calls(summary), watts(summary, "gpu")) == ({}, pytest.approx(300))
    assert "container" in codes(summary)


@pytest.mark.parametrize(
    "names",
    [
        ("PMI_RANK", "PMI_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        ("PALS_RANKID", "NOT_GIVEN"),
        ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
        ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ],
    ids=lambda names: names[0],
)
def test_exec_takes_the_rank_from_each_launchers_variables_before_slurms(shell, names):
    command = [HPCENERGY, "--spool", "s", "exec", "--", "true"]
    ranks = [shell.start(*command, env={names[0]: rank, names[1]: 2, "SLURM_PROCID": 0}) for rank in (0, 1)]
    assert [(rank.communicate()[1], rank.returncode) for rank in ranks] == [("", 0)] * 2
    assert [rank["rank"] for rank in shell.summary("s")["ranks"]] == [0, 1]


def test_declared_flops_and_bytes_are_summed_over_children_and_ranks(shell):
    summary = shell.record("mpiexec", "-n", 2, sys.executable, PROGRAMS / "declares.py")
    assert [(region["flops"], region["bytes"]) for region in summary["regions"]] == [
        (2e20 + 62, 28),
        (60, 24),
        (None, None),
    ]
