"""Workers, helpers and servers that a rank starts, on GPUs of 100 and 400 W."""

import shutil
import sys

import pytest

from support.jobs import (
    BIN,
    HPCENERGY,
    PROGRAMS,
    assert_adds_up,
    calls,
    codes,
    need_program,
    regions,
)
from support.scripts import ONLY_GPUS, WORK, add_gpus, assert_drew, gpu_joules, write_script

WORKERS = [sys.executable, PROGRAMS / "workers.py"]


def assert_each_stage_has_its_own_gpu(summary, ranks=2):
    found = regions(summary)
    assert found["train"]["seconds"] == pytest.approx(2, rel=0.05)
    assert [gpu_joules(found[path]) for path in ("train/embed", "train/head")] == pytest.approx(
        [200, 800], rel=0.05
    )
    assert (summary["job"]["ranks"], summary["job"]["gpus"], summary["job"]["complete"]) == (ranks, 2, True)
    assert "shared_gpu" not in codes(summary)
    assert_adds_up(summary)


@pytest.mark.parametrize("lists_processes", [True, False])
def test_workers_with_a_local_rank_are_ranks(shell, lists_processes):
    add_gpus(shell, 100, 400, lists_processes=lists_processes)
    summary = shell.record("run", *WORKERS, "like_torchrun")
    assert_each_stage_has_its_own_gpu(summary)
    assert {0, 1} <= {rank["rank"] for rank in summary["ranks"]}
    rate = shell.summary("job.h5", "--region", "train")["efficiency"]["per_second"]["value"]
    assert rate == pytest.approx(100, rel=0.05)


def test_workers_of_a_real_torchrun_are_ranks(shell):
    if not shutil.which("torchrun"):
        pytest.skip("needs torchrun")
    add_gpus(shell, 100, 400)
    line = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python", *WORKERS, "worker"]
    # Its store listens on every interface, so it gets a network of its own.
    shell.run("unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh", HPCENERGY, "run", *line)
    assert_each_stage_has_its_own_gpu(shell.summary())


def test_the_workers_of_each_node_s_parent_are_ranks(slurm):
    add_gpus(slurm, 100, 400)
    summary = slurm.record("srun", "-N2", *WORKERS, "like_torchrun")
    assert (summary["job"]["ranks"], summary["job"]["gpus"], summary["job"]["complete"]) == (4, 4, True)
    assert regions(summary)["train"]["seconds"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("options", [[], ["--max-events", 0]])
def test_multiprocessing_s_workers_are_ranks_by_the_gpus_that_they_hold(shell, options):
    add_gpus(shell, 100, 400)
    summary = shell.record(*options, "run", *WORKERS, "pool", "spawn")
    assert_each_stage_has_its_own_gpu(summary)


def test_a_parent_that_has_used_a_gpu_itself_does_not_rob_its_workers(shell):
    add_gpus(shell, 100, 400)
    script = write_script(
        shell, f"{WORK} 0 1.2 prepare; sleep 0.6; {WORK} 0 2 train/embed & {WORK} 1 2 train/head; wait"
    )
    summary = shell.record("run", script)
    assert_each_stage_has_its_own_gpu(summary)
    assert_drew(regions(summary)["prepare"], 100, 1.2)


def test_programs_that_run_one_after_another_stay_one_rank(shell):
    add_gpus(shell, 100, 400)
    summary = shell.record("run", write_script(shell, f"{WORK} 1 1.2 first; {WORK} 1 1.2 second"))
    assert [rank["rank"] for rank in summary["ranks"]] == [0]


@pytest.mark.parametrize("how", ["one", "several"])
def test_spawned_mpi_workers_are_ranks(shell, how):
    pytest.importorskip("mpi4py")
    add_gpus(shell, 100, 400)
    summary = shell.record(BIN / "mpiexec", "-iface", "lo", "-n", 1, *WORKERS, "spawn", how)
    assert_each_stage_has_its_own_gpu(summary, ranks=3)
    assert summary["job"]["work"] == 200


@pytest.mark.parametrize("mpirun", ["openmpi"], indirect=True)
def test_a_c_program_s_spawned_workers_are_recorded(shell, mpirun):
    """Debian's MPICH cannot spawn. The test above has PyPI's."""
    program = shell.compile("mpi_spawn.c", compiler=need_program("mpicc.openmpi"))
    line = [*mpirun, "-n", 2, program]
    result = shell.hpcenergy(*line)
    assert result.stdout == shell.run(*line).stdout == "worker of 2 got a b\n"
    assert (calls(shell.summary()), shell.summary()["job"]["ranks"]) == ({"spawned": 2}, 4)


def test_loaders_with_no_gpu_get_no_gpu_energy(shell):
    add_gpus(shell, 100, 400)
    summary = shell.record("run", *WORKERS, "loaders")
    found = regions(summary)
    assert [gpu_joules(found[name]) for name in ("train", "load_batch")] == pytest.approx([800, 0], rel=0.05)
    assert found["load_batch"]["energy"]["cpu"]["value"] > 0
    assert summary["job"]["ranks"] == 1


def test_a_helper_thread_s_range_is_part_of_the_region_that_waits_for_it(shell):
    add_gpus(shell, 100, 400)
    summary = shell.record("run", *WORKERS, "threads")
    found = regions(summary)
    assert calls(summary) == {
        "backward": 3,
        "backward/MmBackward": 1,
        "backward/MmBackward/gemm": 1,
        "setup": 1,
        "monitor": 1,
    }
    for form in ("perfetto", "trace-v1"):
        shell.hpcenergy("export", "job.h5", "--format", form)
    assert found["backward"]["seconds"] == pytest.approx(1.5 + 0.1, abs=0.08)
    assert gpu_joules(found["backward"]) == pytest.approx(600 + 400 * 0.1 * 2 / 3, rel=0.05)
    assert_adds_up(summary)


def test_a_server_that_the_script_detached_is_the_job_s(shell):
    add_gpus(shell, 100, 400)
    summary = shell.record(*ONLY_GPUS, "run", write_script(shell, f"setsid -f {WORK} 1 2.2 serve; sleep 2.6"))
    assert gpu_joules(summary) == pytest.approx(400 * summary["job"]["seconds"], rel=0.01)
    assert (calls(summary), summary["job"]["work"], summary["job_share"]) == ({"serve": 1}, 100, None)


@pytest.mark.parametrize(
    ("name", "server_job", "is_ours"),
    [
        ("nvidia-cuda-mps-server", None, True),
        ("raylet", 7, True),
        ("raylet", 8, False),
        ("nvidia-cuda-mps-server", 8, False),
    ],
)
def test_a_server_that_was_started_before_us_is_the_job_s_unless_it_is_another_job_s(
    shell, name, server_job, is_ours
):
    add_gpus(shell, 400)
    shutil.copy(shutil.which("cat"), shell.folder / name)
    with shell.start(f"./{name}", stdin=-1, env={"SLURM_JOB_ID": server_job} if server_job else {}) as server:
        (shell.folder / "gpu0.pids").write_text(f"{server.pid}\n")
        summary = shell.record(*ONLY_GPUS, "run", "sh", "-c", f"{WORK} 0 1.2", env={"SLURM_JOB_ID": 7})
    assert ("shared_gpu" not in codes(summary), summary["job_share"] is None) == (is_ours, is_ours)


def test_a_gpu_that_lists_only_the_job_s_mps_server_counts_for_its_clients(shell):
    add_gpus(shell, 400)
    shutil.copy(shutil.which("cat"), shell.folder / "nvidia-cuda-mps-server")
    with shell.start("./nvidia-cuda-mps-server", stdin=-1) as server:
        (shell.folder / "gpu0.pids").write_text(f"{server.pid}\n")
        summary = shell.record("run", "sh", "-c", f"{WORK} none 1.2")
    assert_drew(regions(summary)["solve"], 400, 1.2)
