"""hpcenergy after the launcher, where people put other profilers."""

import pytest

from support.jobs import HPCENERGY, calls, codes, watts
from support.scripts import WORK, add_gpus, write_script

RUN = f"{HPCENERGY} -o a.h5 run --"
RANK = "rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}\n"


def files(shell):
    assert not [*shell.folder.glob("*spool"), *shell.folder.parent.glob(f".*spools/{shell.folder.name}*")]
    return sorted(path.name for path in shell.folder.glob("*.h5"))


def test_the_ranks_are_one_job_and_another_launch_is_another(shell, launcher):
    add_gpus(shell, 200)
    for _ in range(2):
        told = shell.run(*launcher, "-n", 3, *RUN.split(), *WORK.split(), 0, 0.5).stderr
        assert told.count("More: hpcenergy summarize") >= 1
    assert files(shell) == ["a.1.h5", "a.h5"]
    for summary in map(shell.summary, files(shell)):
        job = summary["job"]
        assert (job["complete"], job["ranks"], job["work"], calls(summary)) == (True, 3, 300, {"solve": 3})
        assert watts(summary, "gpu") == pytest.approx(200, rel=0.05)


def test_a_rank_that_comes_after_the_others_have_ended_is_added(slurm):
    wait = "[ $rank = 0 ] || until [ -e a.h5 ]; do sleep 0.1; done\n"
    program = "sh -c 'echo did 5; exit $0' $((rank * 3))"
    options = "--work-pattern 'did (\\d+)' --work-matches sum"
    script = write_script(slurm, f"{RANK}{wait}{HPCENERGY} {options} -o a.h5 run -- {program}")
    slurm.run("srun", "-N2", script, status=3)
    job = slurm.summary("a.h5")["job"]
    assert files(slurm) == ["a.h5"]
    assert (job["complete"], job["nodes"], job["ranks"], job["work"], job["exit_code"]) == (True, 2, 2, 10, 3)


def test_other_names_are_other_jobs_and_none_waits_for_a_rank_that_does_not_come(slurm):
    text = f"{RANK}[ $rank = 3 ] || {HPCENERGY} -o $((rank / 2)).h5 run -- {WORK} none 0"
    slurm.run("timeout", 60, "srun", "-N2", "-n4", write_script(slurm, text))
    summaries = [slurm.summary(name) for name in files(slurm)]
    assert [(one["job"]["complete"], one["job"]["ranks"]) for one in summaries] == [(True, 2), (True, 1)]
    assert all("some_ranks" in codes(one) for one in summaries)


def test_two_commands_of_each_rank_are_two_jobs(slurm):
    slurm.run("srun", "-N1", "-n2", write_script(slurm, f"{RUN} {WORK} none 1 a; {RUN} {WORK} none 1 b"))
    assert [calls(slurm.summary(name)) for name in files(slurm)] == [{"a": 2}, {"b": 2}]
