"""Each template, as the command prints it, through real sbatch. test_launchers.py runs the plain job."""

import json
import re
import sys

import pytest

import hpcenergy
from support.jobs import ROOT, wait_until


def submit(slurm, name, *words, options=(), env=None):
    (slurm.folder / "batch").write_text(slurm.hpcenergy("template", name).stdout)
    return slurm.run("sbatch", "--parsable", *options, "batch", *words, env=env).stdout.strip()


def statuses(slurm, job):
    """One for each task of an array, once all have ended."""
    wait_until(lambda: not slurm.run("squeue", "-h", "-j", job).stdout, 150)
    return [
        int(code)
        for code in re.findall(r"\bExitCode=(\d+)", slurm.run("scontrol", "show", "job", job).stdout)
    ]


def log(slurm, job):
    return (slurm.folder / f"slurm-{job}.out").read_text()


def summary(path):
    return hpcenergy.load(path).summary()


def test_template_lists_the_templates_and_prints_each_as_it_is(shell):
    listed = dict(line.split(maxsplit=1) for line in shell.hpcenergy("template").stdout.splitlines())
    assert list(listed) == ["ab", "job", "long", "scaling", "scaling-cpu", "steps"]
    assert shell.hpcenergy("template", "job").stdout == (ROOT / "slurm/job.sbatch").read_text()
    assert "choose from ab, job" in shell.refused("template", "jobs")


def test_the_scaling_template_studies_the_euler_solver_as_one_mpi_world(slurm):
    pytest.importorskip("mpi4py")
    euler = [sys.executable, ROOT / "examples/euler.py", "--cells", 16, "--steps", 2]
    job = submit(slurm, "scaling", "--mpi=pmi2", *euler, env={"REPEATS": 1})
    assert statuses(slurm, job) == [0], log(slurm, job)
    for ranks, nodes in ((1, 1), (2, 1), (4, 2)):
        found = summary(slurm.folder / f"scaling/n{ranks}-r1.h5")
        assert (found["job"]["ranks"], found["job"]["nodes"]) == (ranks, nodes)
        # Separate worlds would each solve the whole problem, and each print it.
        assert found["efficiency"]["work"] == 16**2 * 2
        printed = (slurm.folder / f"scaling/logs/n{ranks}-r1.log").read_text()
        assert re.findall(r"(\d+) rank\(s\)", printed) == [str(ranks)]
    assert slurm.hpcenergy("scaling", "scaling").stdout in log(slurm, job)


def test_the_template_for_cpu_nodes_asks_for_no_gpu_and_hands_on_its_input(slurm):
    (slurm.folder / "in.txt").write_text("the input\n")
    job = submit(slurm, "scaling-cpu", "cat", options=["--input=in.txt"], env={"REPEATS": 1, "RANKS": 2})
    assert statuses(slurm, job) == [0], log(slurm, job)
    assert "gpu" not in (slurm.folder / "batch").read_text().lower()
    assert (slurm.folder / "scaling/logs/n2-r1.log").read_text().count("the input") == 2


def test_the_array_template_alternates_the_programs_and_sets_failures_apart(slurm):
    for side in "ab":
        task = "$SLURM_ARRAY_TASK_ID"
        (slurm.folder / side).write_text(f'#!/bin/bash\necho {side} >>"$1{task}"\n[ {side}{task} != b2 ]\n')
        (slurm.folder / side).chmod(0o755)
    job = submit(slurm, "ab", "./a", "./b", "order", options=["--array=1-2", "--ntasks-per-node=1"])
    assert sorted(statuses(slurm, job)) == [0, 1]
    assert [(slurm.folder / f"order{task}").read_text() for task in (1, 2)] == ["a\nb\n", "b\na\n"]
    folder = slurm.folder / f"ab-{job}"
    files = sorted(str(path.relative_to(folder)) for path in folder.glob("*/*.h5"))
    assert files == ["a/a-1.h5", "a/a-2.h5", "b/b-1.h5", "uncounted/b-2.h5"]
    assert summary(folder / "b/b-1.h5")["job"]["label"] == "b"


def test_the_array_template_takes_two_whole_commands(slurm):
    tell = ["sh", "-c", 'echo "$#: $*" >>told', "sh"]
    words = [*tell, "one word", "--versus", *tell, "two", "words"]
    job = submit(slurm, "ab", *words, options=["--array=1", "--ntasks-per-node=1"])
    assert statuses(slurm, job) == [0], log(slurm, job)
    assert (slurm.folder / "told").read_text() == "1: one word\n2: two words\n"
    assert re.search(r"^b\b", slurm.hpcenergy("compare", f"ab-{job}").stdout)


def test_the_steps_template_sums_the_steps_up_to_the_first_that_fails(slurm):
    job = submit(slurm, "steps", "sleep 0.1", "sleep 0.1; exit 3", "touch skipped")
    assert statuses(slurm, job) == [3]
    folder = slurm.folder / f"energy-{job}"
    steps = [summary(path)["job"]["seconds"] for path in folder.glob("step-*.h5")]
    assert len(steps) == 2
    assert json.loads((folder / "total.json").read_text())["job"]["seconds"] == pytest.approx(sum(steps))
    assert not (slurm.folder / "skipped").exists()


def test_the_steps_template_keeps_a_requeued_job_s_attempts_apart(slurm):
    (slurm.folder / "batch").write_text(slurm.hpcenergy("template", "steps").stdout)
    attempts = "bash batch true; SLURM_RESTART_COUNT=1 bash batch true"
    slurm.run("salloc", "-N1", "sh", "-c", attempts)
    totals = [json.loads(path.read_text()) for path in slurm.folder.glob("energy-*/total.json")]
    assert sorted((one["slurm"]["restart_count"], len(one["steps"])) for one in totals) == [(0, 1), (1, 1)]


def test_the_scaling_template_needs_no_slurm_ntasks(shell):
    (shell.folder / "batch").write_text(
        shell.hpcenergy("template", "scaling").stdout.replace("exec hpcenergy", "echo")
    )
    env = {"SLURM_JOB_NUM_NODES": 2, "SLURM_NTASKS_PER_NODE": 3}
    assert "--ranks 6,1,2,4 " in shell.run("bash", "batch", "./solver", env=env).stdout


def test_the_long_template_lets_the_ranks_save_and_writes_the_result_when_warned(slurm):
    program = 'trap ">saved$SLURM_PROCID; exit 0" TERM; >ready$SLURM_PROCID; while :; do sleep 1; done'
    job = submit(slurm, "long", "bash", "-c", program)
    wait_until(lambda: len(list(slurm.folder.glob("ready*"))) == 2)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert statuses(slurm, job) == [0], log(slurm, job)
    assert len(list(slurm.folder.glob("saved*"))) == 2
    assert summary(slurm.folder / f"energy-{job}.h5")["job"]["complete"]
    assert "1 node, 2 ranks" in log(slurm, job)
