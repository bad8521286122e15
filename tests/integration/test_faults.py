"""Whatever fails under hpcenergy, the program runs to its end, and the user learns what is missing."""

import contextlib
import os
import shutil
import stat

import pytest

from support.hardware import HANG, SEGFAULT, FakeGpu, FakeNvml, Fault
from support.jobs import HPCENERGY, calls, codes, wait_until
from support.processes import HEARTBEAT, STATUS, Job, Mounts, fill, kill

NOBODY = 65534


@pytest.fixture
def job(shell):
    with contextlib.closing(Job(shell)) as job:
        yield job


@pytest.fixture
def mounts(shell):
    with contextlib.closing(Mounts(shell)) as mounts:
        yield mounts


@pytest.fixture
def disk(shell, mounts):
    (shell.folder / "disk").mkdir()
    return mounts.tmpfs(shell.folder / "disk", "32m")


def use_nvml(shell, *gpus, **options):
    shell.env |= FakeNvml(shell.folder / "nvml", gpus or None, **options).env


def assert_the_rest_is_recorded(job):
    summary = job.shell.summary()
    assert calls(summary)["solve/step"] == sum(len(job.beats(rank)) for rank in range(len(job.ranks)))
    assert summary["energy"]["cpu"]["value"] > 0
    wait_until(lambda: not job.helpers())
    return summary


def spools(job):
    return [*job.shell.spools(), job.folder / "run.spool"]


def wait_for_spool_text(job, text):
    wait_until(lambda: any(text in path.read_bytes() for one in spools(job) for path in one.glob("*.rec")))


@pytest.mark.parametrize(("outcome", "why"), [(HANG, "hung"), (SEGFAULT, "crashed")])
def test_a_library_that_fails_to_start_costs_only_its_own_readings(shell, job, outcome, why):
    use_nvml(shell, faults=[Fault("nvmlInit", outcome)])
    job.start().run_for(0.1)
    if outcome == SEGFAULT:
        wait_for_spool_text(job, b"given up")
    told = job.finish()
    assert "nvml: " in told
    assert why in told
    assert "readings are missing" in told
    assert assert_the_rest_is_recorded(job)["energy"]["gpu"] is None


def test_a_call_that_hangs_mid_run_costs_only_that_gpus_readings(shell, job):
    use_nvml(shell, FakeGpu(uuid="GPU-hung", faults=[Fault("*", HANG, 1.5)]), FakeGpu(uuid="GPU-well"))
    job.start("--gpus", "all", "run", "--")
    wait_for_spool_text(job, b"GPU-hung hung")
    assert "GPU-hung hung, so readings are missing" in job.finish()
    summary = assert_the_rest_is_recorded(job)
    joules = {sensor["id"]: sensor["joules"] for sensor in summary["sensors"]}
    truth = 200 * summary["job"]["seconds"]
    assert joules["GPU-well"]["value"] == pytest.approx(truth, rel=0.05)
    assert joules["GPU-hung"]["low"] < 0.9 * truth < truth <= joules["GPU-hung"]["high"]


def test_a_library_that_keeps_crashing_mid_run_is_given_up_and_the_rest_goes_on(shell, job):
    use_nvml(shell, FakeGpu(faults=[Fault("nvmlDeviceGetSamples", SEGFAULT, 1.5)]))
    job.start("run", "--", env={"CUDA_VISIBLE_DEVICES": "0"})
    wait_for_spool_text(job, b"given up")
    assert "nvml: its library crashed" in job.finish()
    summary = assert_the_rest_is_recorded(job)
    assert summary["energy"]["gpu"]["value"] > 0
    assert not summary["job"]["complete"]


def test_a_crash_that_only_the_second_ranks_sampler_meets_is_reported(slurm, job):
    use_nvml(slurm, FakeGpu(), FakeGpu(faults=[Fault("*", SEGFAULT)]))
    # The second rank starts late, so that the first one's sampler is the leader.
    script = 'while [ $SLURM_PROCID = 1 -a ! -e beats-0 ]; do sleep 0.02; done; exec "$@"'
    confined = ["sh", "-c", f"export FAKE_NVML_VISIBLE=$SLURM_PROCID CUDA_VISIBLE_DEVICES=0; {script}", "sh"]
    line = ["srun", "-N1", "-n2", *confined, HPCENERGY, "--spool", "run.spool", "exec", "--", *HEARTBEAT]
    job.wrapper = slurm.start(*line)
    job.wait_for_ranks(2)
    wait_for_spool_text(job, b"given up")
    job.stop()
    job.wrapper.communicate(timeout=60)
    assert "nvml: its library crashed" in slurm.hpcenergy("merge", "run.spool").stderr


def test_a_spool_disk_that_stays_full_gives_the_first_part_and_the_reason(shell, mounts, disk, job):
    job.start("--spool", "disk/spool", "run", "--", prefix=mounts.prefix)
    wait_until(lambda: any(b"step" in path.read_bytes() for path in disk.glob("spool/*.rec")))
    fill(disk)
    (job.folder / "burst-0").touch()
    wait_until(lambda: not (job.folder / "burst-0").exists())
    assert "No space left on device" in job.finish()
    summary = shell.summary()
    assert (summary["job"]["complete"], summary["job"]["exit_code"]) == (False, STATUS)
    assert calls(summary)["solve"] == 1
    assert os.listdir(mounts.shm) == []


def test_a_full_output_disk_keeps_the_spool_for_a_merge_elsewhere(shell, mounts, disk, job):
    job.start("-o", "disk/job.h5", "run", "--", prefix=mounts.prefix).run_for(0.1)
    wait_until(lambda: any(b"step" in path.read_bytes() for path in disk.glob("*.spool/*.rec")))
    fill(disk)
    assert "cannot write disk/job.h5: No space left on device; the recording is kept" in job.finish()
    [spool] = disk.glob("*.spool")
    assert {path.name for path in disk.iterdir()} == {"filler", spool.name}
    shell.hpcenergy("merge", spool, "-o", "job.h5")
    assert calls(shell.summary())["solve"] == 1


def test_a_spool_disk_that_is_full_for_a_while_loses_no_call_even_of_a_rank_that_ends_meanwhile(
    mpirun, mounts, disk, job
):
    if "openmpi" in mpirun[0]:
        mpirun = [*mpirun, "--mca", "orte_abort_on_non_zero_status", "0"]
    job.start("--spool", "disk/spool", *mpirun, "-n", "2", ranks=2, prefix=mounts.prefix)
    filler = fill(disk)
    # More than the sampler will hold back for the disk.
    (job.folder / "burst-0").touch()
    wait_until(lambda: not (job.folder / "burst-0").exists())
    job.run_for(1.2)
    (job.folder / "stop-1").touch()
    assert job.ranks[1].gone(60)
    filler.unlink()
    job.stop()
    job.wrapper.wait(60)
    assert "spool: writes failed for a while (No space left on device)" in job.told()
    summary = assert_the_rest_is_recorded(job)
    assert calls(summary)["solve/burst"] == 200_000
    assert "unclosed" not in codes(summary)


def test_a_spool_that_vanishes_is_reported(job):
    job.start()
    [spool] = job.shell.spools()
    shutil.rmtree(spool)
    assert f"the spool {spool} vanished during the job" in job.finish()
    wait_until(lambda: not job.helpers())
    assert not list(job.folder.glob("job.h5*"))


def test_a_node_that_cannot_see_the_spool_runs_its_ranks_and_is_named(slurm, job):
    job.stop()
    # Each node has a /dev/shm of its own, and the batch script runs on the first.
    line = [HPCENERGY, "--spool", f"/dev/shm/{job.folder.name}", "srun", *HEARTBEAT]
    script = '#!/bin/sh\n"$@"\necho $? >draft; mv draft status\n'
    (job.folder / "batch").write_text(script)
    slurm.run("sbatch", "-N2", "-n2", "-o", "out", "-e", "err", "batch", *line)
    wait_until((job.folder / "status").exists)
    assert (job.folder / "status").read_text() == f"{STATUS}\n"
    assert (job.folder / "out").read_text() == "done\ndone\n"
    assert "not recording on node2, which cannot write to the spool" in job.told()
    summary = slurm.summary()
    assert (summary["job"]["complete"], summary["job"]["nodes"]) == (False, 1)
    assert any(w["code"] == "lost_node" and "node2" in w["message"] for w in summary["warnings"])


def test_with_a_full_dev_shm_the_job_is_recorded_through_tmp(mounts, job):
    fill(mounts.shm)
    job.start(prefix=mounts.prefix).run_for(0.1)
    folder = job.keepers()[0].words[1]
    assert folder.startswith("/tmp/")
    job.finish()
    assert assert_the_rest_is_recorded(job)["job"]["complete"]
    assert not os.path.exists(folder)


def test_with_no_node_local_room_at_all_the_program_runs_bare(mounts, job):
    fill(mounts.shm)
    mounts.run("mount", "--bind", job.folder, job.folder)
    mounts.run("mount", "--rbind", "/tmp", "/tmp")
    mounts.run("mount", "-o", "remount,bind,ro", "/tmp")
    told = job.start(prefix=mounts.prefix).finish()
    assert "has no room in /dev/shm or /tmp" in told
    assert "nothing was recorded" in told


def test_a_dev_shm_that_fills_after_the_start_costs_only_the_regions(shell, mounts, job):
    (job.folder / "wait").touch()
    job.start(prefix=mounts.prefix)
    fill(mounts.shm)
    (job.folder / "wait").unlink()
    job.run_for(0.1)
    assert "Regions are missing, as /dev/shm had no room" in job.finish()
    summary = shell.summary()
    assert not summary["job"]["complete"]
    assert summary["energy"]["cpu"]["value"] > 0
    wait_until(lambda: os.listdir(mounts.shm) == ["filler"])


def test_node_local_files_are_private_whatever_the_umask_and_go_with_the_job(mounts, job):
    job.start(prefix=mounts.prefix, umask=0)
    [folder] = mounts.shm.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.geteuid())
    helpers = job.helpers()
    assert len(helpers) == 2
    job.finish()
    assert all(helper.gone(60) for helper in helpers)
    assert os.listdir(mounts.shm) == []


def test_the_next_run_clears_what_a_kill_left_but_not_a_live_runs_files(mounts, job):
    def next_run():
        mounts.run(HPCENERGY, "-o", "next.h5", "--no-merge", "run", "--", "true")

    job.start(prefix=mounts.prefix)
    [folder] = mounts.shm.iterdir()
    next_run()
    assert folder.exists()
    kill(*job.helpers())
    next_run()
    assert folder.exists(), "its rank is still running"
    kill(*job.ranks)
    job.wrapper.wait(60)
    next_run()
    wait_until(lambda: os.listdir(mounts.shm) == [])


def test_planted_names_are_neither_used_nor_cleared(shell, mounts, job):
    # Under exec the name follows from the spool's path, so a first run gives it away.
    line = ["--spool", "run.spool", "exec", "--"]
    found = mounts.run(HPCENERGY, *line, "ls", "/dev/shm").stdout.strip()
    wait_until(lambda: not job.helpers())
    shutil.rmtree(job.folder / "run.spool")
    target = job.folder / "target"
    target.mkdir(0o700)
    (target / "precious").touch()
    ours, stale = found.removesuffix("-0"), found.rsplit("-", 2)[0] + "-stale"
    for stem in (ours, stale):
        (mounts.shm / f"{stem}-0").symlink_to(target)
        for name, owner, mode in ((f"{stem}-1", NOBODY, 0o700), (f"{stem}-2", os.geteuid(), 0o777)):
            (mounts.shm / name).mkdir()
            (mounts.shm / name / "precious").touch()
            (mounts.shm / name).chmod(mode)
            os.chown(mounts.shm / name, owner, owner)
    planted = set(mounts.shm.iterdir())

    job.start(*line, prefix=mounts.prefix).run_for(0.1)
    assert job.keepers()[0].words[1] == f"/dev/shm/{ours}-3"
    job.finish()
    shell.hpcenergy("merge", "run.spool")
    assert assert_the_rest_is_recorded(job)["job"]["complete"]
    assert set(mounts.shm.iterdir()) == planted
    for path in planted:
        assert os.listdir(target if path.is_symlink() else path) == ["precious"]
