"""Slurm's own accounting: real Slurm, whose pm_counters plugin reads files of known power."""

import json
import os
import shutil

import pytest

from hpcenergy.store.job_file.reader import JobFile
from support.hardware import FakeGpu, FakeNvml
from support.jobs import Shell, assert_adds_up, slurm_cluster, watts
from support.machines import FakeNode
from support.scripts import completed, write_script

NODE_WATTS = 500
WHOLE_NODES = ["srun", "-N", 2, "--exclusive"]


@pytest.fixture(scope="module")
def accounting(tmp_path_factory):
    blade = FakeNode(tmp_path_factory.mktemp("blade")).cray(node=NODE_WATTS)
    with blade, slurm_cluster(PM_COUNTERS=str(blade.root / "cray/pm_counters")) as env:
        yield env


def on_small_nodes(shell, cluster):
    """Each has 100 W of packages, 20 W of RAM and a GPU of 200 W, and no meter that we can read."""
    shell.env |= cluster | FakeNode(shell.folder / "sys").cpus(1, 4).hsmp(100).env
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(200)]).env | {"HPCENERGY_RAM_WATTS": 20}
    return shell


def count_questions(shell):
    """Put scripts in front of Slurm's commands, and return a function that lists the calls."""
    (shell.folder / "bin").mkdir()
    (shell.folder / "asked").touch()
    for name in ("scontrol", "sstat"):
        script = shell.folder / "bin" / name
        script.write_text(
            f'#!/bin/sh\necho {name} >>{shell.folder}/asked\n$HANG\nexec {shutil.which(name)} "$@"\n'
        )
        script.chmod(0o755)
    shell.env["PATH"] = f"{shell.folder}/bin:{shell.run('printenv', 'PATH').stdout.strip()}"
    return lambda: (shell.folder / "asked").read_text().split()


def until_asked(shell):
    """A program whose ranks end together after the third sstat. Slow answers make the questions rarer."""
    text = f"grep -m 3 sstat <(tail -n +1 --pid $$ -f {shell.folder}/asked); sleep 1.5"
    return write_script(shell, text, "waits.sh")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, accounting):
    shell = on_small_nodes(Shell(tmp_path_factory.mktemp("job")), accounting)
    asked = count_questions(shell)
    return shell, shell.hpcenergy(*WHOLE_NODES, until_asked(shell)).stderr, asked()


def test_slurm_s_figure_stands_beside_the_total(recorded):
    shell, said, _ = recorded
    summary = shell.summary()
    slurm = summary["slurm_energy"]
    seconds = 2 * summary["job"]["seconds"] * slurm["seen_fraction"]
    assert (slurm["plugin"], slurm["covers"], slurm["counted"]) == ("pm_counters", "node", False)
    assert slurm["joules"]["low"] <= NODE_WATTS * seconds <= slurm["joules"]["high"]
    assert (watts(summary), slurm["own_joules"]["value"]) == pytest.approx((640, 320 * seconds), rel=0.02)
    shell.hpcenergy("report", "job.h5", "-o", "page.html")
    for text in (
        said,
        shell.hpcenergy("summarize", "job.h5").stdout,
        (shell.folder / "page.html").read_text(),
    ):
        assert "accounting (pm_counters) saw" in text


def test_it_gives_scope_node_where_no_meter_does(recorded):
    shell, *_ = recorded
    summary = shell.summary("job.h5", "--scope", "node")
    total, truth = summary["energy"]["total"], 2 * NODE_WATTS * summary["job"]["seconds"]
    assert total["value"] == pytest.approx(truth, rel=0.04)
    assert total["low"] <= truth <= total["high"]
    assert (watts(summary, "gpu"), summary["slurm_energy"]["counted"]) == (pytest.approx(400, rel=0.02), True)
    assert_adds_up(summary)


def test_slurm_is_asked_rarely(recorded):
    shell, _, asked = recorded
    assert asked.count("scontrol") == 1
    assert 3 <= asked.count("sstat") <= 2 + shell.summary()["job"]["seconds"] / 5


def test_the_steps_of_a_batch_script_count_each_node_once(shell, accounting):
    count_questions(on_small_nodes(shell, accounting))
    script = write_script(shell, f"srun -N 2 {until_asked(shell)}")
    job = shell.hpcenergy("-o", "job.h5", "sbatch", "--parsable", "-N", 2, "--exclusive", script).stdout
    completed(shell, job.strip())
    answers = JobFile(str(shell.folder / "job.h5")).metadata["slurm_counters"]["answers"]
    assert max(len(answer["steps"]) for answer in answers) >= 3
    assert watts(shell.summary("job.h5", "--scope", "allocation")) == pytest.approx(2 * NODE_WATTS, rel=0.05)


def test_a_cluster_without_accounting_is_asked_once_and_nothing_is_said(shell, cluster):
    asked = count_questions(on_small_nodes(shell, cluster))
    assert "Slurm" not in shell.hpcenergy(*WHOLE_NODES, "sleep", 3).stderr
    assert (asked(), shell.summary()["slurm_energy"]) == (["scontrol"], None)


def test_a_controller_that_hangs_is_not_waited_for(shell, accounting):
    asked = count_questions(on_small_nodes(shell, accounting))
    hang = f"eval echo $$ >{shell.folder}/pid; exec sleep 600"
    assert shell.record(*WHOLE_NODES, "sleep", 2.5, env={"HANG": hang})["job"]["complete"]
    assert asked() == ["scontrol"]
    assert not os.path.exists(f"/proc/{int((shell.folder / 'pid').read_text())}")


def test_it_can_be_turned_off(shell, accounting):
    asked = count_questions(on_small_nodes(shell, accounting))
    shell.hpcenergy("--sensors", "-slurm", *WHOLE_NODES, "sleep", 2)
    assert asked() == []


def test_doctor_says_what_the_cluster_accounts_for(shell, accounting, cluster):
    assert (
        "(pm_counters) measures the whole nodes"
        in shell.hpcenergy("doctor", "--", "srun", env=accounting).stdout
    )
    report = json.loads(shell.hpcenergy("doctor", "--format", "json", "--", "srun", env=cluster).stdout)
    assert report["slurm_energy"] == {"plugin": None, "covers": None}
