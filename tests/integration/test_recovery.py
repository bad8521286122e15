"""However a job is killed, all but its last moments can be read."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

import hpcenergy
from hpcenergy.store.spool import folder as spool_folder
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.store.spool.format import FRAME, MAGIC, Frame
from support.hardware import FakeNvml
from support.jobs import HPCENERGY, PROGRAMS, assert_adds_up, calls, codes, regions, wait_until
from support.processes import HEARTBEAT, Job, Process, kill

TWO_NODES = ["srun", "-N2", "-n2"]
TAIL_SECONDS = 2
#: So that a recording of the start alone would not pass.
LONGER_THAN_THE_TAIL = TAIL_SECONDS + 0.3


@pytest.fixture
def job(shell):
    shell.env |= FakeNvml(shell.folder / "nvml").env
    with contextlib.closing(Job(shell)) as job:
        yield job


def spools(job):
    return job.shell.spools()


def summary_in(folder):
    return hpcenergy.load(folder / "job.h5").summary()


def tail_lost(job, rank, node=None):
    """Seconds of the rank's work that are past its last recorded call or its node's last reading."""
    recording = hpcenergy.load(job.folder / "job.h5")
    recorded = recording.calls(node)
    last_call = recorded["begin_ns"][recorded["rank"] == rank].max()
    [power] = [trace for key, trace in recording.traces(node).items() if key[1:] == ("nvml", "power")]
    return job.beats(rank)[-1] - min(last_call, power.time_ns[-1]) / 1e9


def assert_recovered(job, nodes=(None,), open_regions=True):
    summary = summary_in(job.folder)
    assert not summary["job"]["complete"]
    assert calls(summary)["solve"] == len(nodes)
    assert bool(regions(summary)["solve"]["unclosed"]) == open_regions
    assert_adds_up(summary)
    for rank, node in enumerate(nodes):
        assert tail_lost(job, rank, node) <= TAIL_SECONDS
    assert not spools(job)
    return summary


def slurm_id(process):
    entries = Path(f"/proc/{process.pid}/environ").read_text().split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)["SLURM_JOB_ID"]


def test_a_normal_job_is_complete_and_leaves_nothing_though_its_step_is_cleared_at_once(slurm, job):
    job.start("srun", "-N2", "--ntasks-per-node=2", "--gpus-per-task=1", ranks=4).confine()
    folders = {keeper.words[1] for keeper in job.keepers()}
    assert len(folders) == 2
    job.run_for(0.2)
    job.finish()
    summary = slurm.summary()
    assert summary["job"]["complete"]
    assert calls(summary)["solve/step"] == sum(len(job.beats(rank)) for rank in range(4))
    left = slurm.run(*TWO_NODES, "find", "/dev/shm", "-maxdepth", "1").stdout.split()
    assert not folders & set(left)


@pytest.mark.parametrize(("status", "complete"), [(0, True), (3, False)])
def test_a_job_that_ends_well_with_no_exit_handler_lacks_only_its_last_second(shell, status, complete):
    program = f"import os, time; time.sleep(1.2); os._exit({status})"
    words = "--no-merge", "--spool", "spool", "run", "--", sys.executable, "-c", program
    shell.hpcenergy(*words, status=status)
    # As if Slurm had killed the sampler with the step, before it saw the rank end.
    (file,) = shell.folder.glob("spool/*.rec")
    data, offset, ticks = file.read_bytes(), len(MAGIC) + 1, []
    while offset < len(data):
        length, _, kind = FRAME.unpack_from(data, offset)
        offset += FRAME.size + length
        ticks += [offset] * (kind == Frame.CLOCK)
    file.write_bytes(data[: ticks[-2]])
    summary = hpcenergy.load(shell.folder / "spool").summary()
    assert summary["job"]["complete"] == complete
    assert ("short_tail" if complete else "lost_node") in codes(summary)


def test_scancel_of_a_step_still_writes_the_job_file(slurm, job):
    job.start(*TWO_NODES, ranks=2).confine().run_for(LONGER_THAN_THE_TAIL)
    slurm.run("scancel", f"{slurm_id(job.ranks[0])}.0")
    assert job.wrapper.wait(60) > 128
    assert_recovered(job, ["node1", "node2"])


def test_the_wrapper_outlives_scancel_of_its_batch_job_and_records_the_interruption(slurm, job):
    (job.folder / "batch").write_text('#!/bin/sh\necho $$ >wrapper\nexec "$@"\n')
    batch = slurm.run("sbatch", "--parsable", "-N2", "-n2", "batch", HPCENERGY, "srun", *HEARTBEAT).stdout
    job.wait_for_ranks(2).confine().run_for(LONGER_THAN_THE_TAIL)
    wrapper = Process(int((job.folder / "wrapper").read_text()))
    slurm.run("scancel", batch.strip())
    assert wrapper.gone(60)
    [spool] = spools(job) or [None]
    if spool:  # A loaded machine can use up the cluster's short KillWait.
        assert SpoolFolder(str(spool)).job()["interrupted"]
        slurm.hpcenergy("merge", "job.h5")
    summary = assert_recovered(job, ["node1", "node2"])
    assert any("interrupted by a signal" in warning["message"] for warning in summary["warnings"])


def test_a_lost_node_is_named_and_costs_only_its_own_tail(slurm, job):
    job.start(*TWO_NODES, ranks=2).confine().run_for(LONGER_THAN_THE_TAIL)
    kill(job.ranks[1], *job.helpers(job.ranks[1].node))
    job.run_for(0.5)
    job.stop()
    job.wrapper.wait(60)
    summary = assert_recovered(job, ["node1", "node2"])
    [lost] = [warning["message"] for warning in summary["warnings"] if warning["code"] == "lost_node"]
    assert "(node2)" in lost
    assert tail_lost(job, 0, "node1") < 0.5
    recorded = hpcenergy.load(job.folder / "job.h5").calls("node1")
    assert list(recorded["path"]).count("solve/step") == len(job.beats(0))


def test_a_killed_rank_under_mpirun_loses_nothing(mpirun, job):
    job.start(*mpirun, "-n", "1").run_for(0.3)
    kill(*job.ranks)
    assert job.wrapper.wait(60) != 0
    assert calls(assert_recovered(job))["solve/step"] >= len(job.beats())


def test_a_killed_sampler_is_replaced_and_the_job_recorded_to_its_end(job):
    job.start().run_for(0.3)
    [first] = job.samplers()
    kill(first)
    wait_until(lambda: len(list(spools(job)[0].glob("*.rec"))) == 2)
    job.run_for(LONGER_THAN_THE_TAIL)
    job.finish()
    assert "lost_node" in codes(assert_recovered(job, open_regions=False))


def test_a_killed_keeper_costs_no_data(shell, job):
    job.start().run_for(0.1)
    [keeper] = job.keepers()
    kill(keeper)
    job.run_for(0.1)
    job.finish()
    summary = shell.summary()
    assert summary["job"]["complete"]
    assert calls(summary)["solve/step"] == len(job.beats())
    wait_until(lambda: not job.helpers())


def test_a_killed_launcher_still_gives_the_job_file(slurm, job):
    job.start(*TWO_NODES, ranks=2).confine().run_for(LONGER_THAN_THE_TAIL)
    children = Path(f"/proc/{job.wrapper.pid}/task/{job.wrapper.pid}/children").read_text().split()
    [srun] = [process for process in job.naming_the_spool() if str(process.pid) in children]
    kill(srun)
    assert job.wrapper.wait(60) == -signal.SIGKILL
    assert (job.folder / "job.h5").exists()
    assert all(rank.gone(60) for rank in job.ranks)
    if spools(job):  # Slurm may take longer to end the ranks than the wrapper waits.
        slurm.hpcenergy("merge", "job.h5")
    assert_recovered(job, ["node1", "node2"])


def test_the_program_outlives_a_killed_wrapper_and_merge_recovers_all_of_it(shell, job):
    job.start()
    kill(Process(job.wrapper.pid))
    job.run_for(0.3)
    job.stop()
    assert job.ranks[0].gone(60)
    assert (job.folder / "out").read_text() == "done\n"
    shell.hpcenergy("merge", "job.h5")
    assert calls(assert_recovered(job, open_regions=False))["solve/step"] == len(job.beats())


def test_after_everything_is_killed_summarize_finds_the_spool_and_merge_recovers_it(slurm, job):
    job.start(*TWO_NODES, ranks=2).run_for(LONGER_THAN_THE_TAIL)
    allocation = slurm_id(job.ranks[0])
    kill(Process(job.wrapper.pid), *job.naming_the_spool(), *job.ranks)
    slurm.run("scancel", allocation)
    assert not (job.folder / "job.h5").exists()
    before = slurm.summary()
    assert "unmerged_spool" in codes(before)
    slurm.hpcenergy("merge", "job.h5")
    assert assert_recovered(job, ["node1", "node2"])["energy"] == before["energy"]


@pytest.mark.parametrize("line", [["run", "--"], ["srun", "-n1"]], ids=["here", "srun"])
def test_nobody_waits_for_samplers_that_are_known_to_be_dead(slurm, job, line, monkeypatch):
    job.start("--no-merge", *line)
    kill(*job.ranks, *job.helpers())
    job.wrapper.wait(60)
    assert "hpcenergy merge" in job.told()
    assert not (job.folder / "job.h5").exists()
    monkeypatch.setattr(spool_folder.time, "sleep", lambda _: pytest.fail("it waited"))
    assert SpoolFolder(str(*spools(job))).wait_for_samplers()


def test_a_running_job_can_be_summarized_and_merged_and_still_ends_complete(shell, job):
    job.start().run_for(0.1)
    early = wait_until(lambda: (summary := shell.summary())["regions"] and summary)
    assert not early["job"]["complete"]
    assert "the spool stays" in shell.hpcenergy("merge", "job.h5").stderr
    assert spools(job)
    job.finish()
    summary = shell.summary()
    assert summary["job"]["complete"]
    assert calls(early)["solve/step"] < calls(summary)["solve/step"] == len(job.beats())
    assert not spools(job)


def test_merge_keeps_the_spool_of_a_suspended_job(shell, job):
    job.start()
    [sampler] = job.samplers()
    sampler.send(signal.SIGSTOP)
    assert "the spool stays" in shell.hpcenergy("merge", "job.h5").stderr
    sampler.send(signal.SIGCONT)
    job.finish()
    assert calls(shell.summary())["solve/step"] == len(job.beats())


@pytest.mark.parametrize(
    ("call", "name"), [("fsync", ""), ("link", "job.h5"), ("replace", "exit.json"), ("unlink", "exit.json")]
)
def test_a_killed_merge_loses_nothing_and_the_next_one_clears_up(shell, call, name):
    shell.hpcenergy("--no-merge", "run", "--", sys.executable, PROGRAMS / "phases.py", 0.02)
    whole = summary_in(shell.folder)
    other_jobs_draft = shell.folder / ".job.h5.0123456789ab.tmp"
    other_jobs_draft.touch()
    shell.run(sys.executable, PROGRAMS / "killed_merge.py", call, name, status=-signal.SIGKILL)
    assert summary_in(shell.folder)["energy"] == whole["energy"]
    shell.hpcenergy("merge", "job.h5")
    assert summary_in(shell.folder)["energy"] == whole["energy"]
    # The first merge's file, if it got that far, has moved aside.
    assert set(os.listdir(shell.folder)) - {"job.1.h5"} == {"job.h5", other_jobs_draft.name}
