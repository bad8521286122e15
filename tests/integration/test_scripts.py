"""Scripts and other commands that start launchers themselves."""

import os
import shlex
import sys

import numpy as np
import pytest

from hpcenergy.store.job_file.reader import JobFile
from support.jobs import (
    HPCENERGY,
    OUR_VARIABLES,
    PROGRAMS,
    assert_adds_up,
    calls,
    codes,
    need_program,
    regions,
)
from support.scripts import ONLY_GPUS, WORK, add_gpus, assert_drew, completed, gpu_joules, write_script
from support.traced_jobs import warning

TWO_NODES = ["salloc", "--quiet", "--nodes=2"]


def assert_steps_add_up(summary):
    parts = [*summary["steps"], summary["outside_steps"]]
    whole = sum(part["joules"]["value"] for part in parts if part["joules"])
    assert whole == pytest.approx(summary["energy"]["total"]["value"])
    assert_adds_up(summary)


@pytest.mark.parametrize(
    "words",
    [
        "./job.sh",
        "timeout 60 srun",
        "env X=1 /usr/bin/srun",
        "sh -c 'PATH=/usr/bin; exec srun \"$@\"' sh",
        f"{sys.executable} -c 'import subprocess, sys; subprocess.run([\"srun\", *sys.argv[1:]])'",
    ],
)
def test_an_srun_beneath_any_command_is_recorded_on_all_its_nodes_and_the_login_node_is_not(slurm, words):
    add_gpus(slurm, 200)
    write_script(slurm, 'srun "$@"')
    slurm.run(*TWO_NODES, HPCENERGY, *ONLY_GPUS, "run", "--", *shlex.split(f"{words} -N2 {WORK} 0 0.5"))
    summary = slurm.summary()
    job, [step] = summary["job"], summary["steps"]
    assert (job["nodes"], job["ranks"], job["gpus"], job["work"], job["complete"]) == (2, 2, 2, 200, True)
    assert {sensor["node"] for sensor in summary["sensors"]} == {"node1", "node2"}
    assert_drew(regions(summary)["solve"], 2 * 200, 0.5)
    assert (step["slurm_job_id"], step["slurm_step_id"]) == (summary["slurm"]["job_id"], "0")
    assert not codes(summary) & {"unrecorded_nodes", "unrecorded_step", "shared_gpu"}


def held_seconds(shell, name):
    """For how long a region had the GPU that its two ranks share. A busy machine starts them apart."""
    file = JobFile(str(shell.folder / "job.h5"))
    [node], region = file.nodes(), file.regions.names.index(name)
    ranks = [rank for rank in node.ranks if region in rank.events["region"]]
    assert len(ranks) == 2
    milliseconds = np.concatenate([np.arange(*rank.events["time_ns"], 10**6) for rank in ranks])
    alive = sum((rank.begin_ns <= milliseconds) & (milliseconds <= rank.end_ns) for rank in ranks)
    return np.sum(1e-3 / alive)


def test_each_launch_is_a_step_and_a_shell_that_waits_takes_nothing_from_regions(shell, mpirun):
    add_gpus(shell, 100, 400)
    launch = shlex.join(mpirun)
    script = f"{launch} --version; {launch} -n 2 {WORK} 0 1.2 mesh; sleep 0.5; {launch} -n 1 {WORK} 1 1.2"
    result = shell.hpcenergy("run", "--", write_script(shell, script))
    summary = shell.summary()
    assert [(step["ranks"], step["gpus"]) for step in summary["steps"]] == [(2, 1), (1, 1)]
    assert summary["steps"][1]["command"].endswith("holds_gpu.py 1 1.2")
    assert (summary["job"]["ranks"], summary["job"]["complete"]) == (2, True)
    assert summary["outside_steps"]["seconds"] > 0.5
    found = regions(summary)
    assert_drew(found["solve"], 400, 1.2)
    assert gpu_joules(found["mesh"]) == pytest.approx(100 * held_seconds(shell, "mesh"), rel=0.05)
    ram_watts = summary["energy"]["ram"]["value"] / summary["job"]["seconds"]
    assert found["solve"]["energy"]["ram"]["value"] / 1.2 == pytest.approx(ram_watts, rel=0.3)
    assert_steps_add_up(summary)
    assert "(the script itself)" in result.stderr


def test_a_script_s_own_work_between_its_steps_counts_and_does_not_rob_them(shell, mpirun):
    add_gpus(shell, 400)
    script = f"{WORK} 0 1.2 before; {shlex.join(mpirun)} -n 1 {WORK} 0 1.2; {WORK} 0 0.3 after"
    summary = shell.record(*ONLY_GPUS, "run", "--", write_script(shell, script))
    found = regions(summary)
    for name, seconds in {"before": 1.2, "solve": 1.2, "after": 0.3}.items():
        assert_drew(found[name], 400, seconds)
    assert gpu_joules(summary) == pytest.approx(400 * summary["job"]["seconds"], rel=0.01)
    assert_steps_add_up(summary)


def test_steps_that_run_at_once_each_have_their_own_gpu_and_share_the_node(slurm):
    add_gpus(slurm, 100, 400)
    step = f"srun --overlap -w node1 -N1 -n1 {WORK}"
    script = write_script(slurm, f"{step} 0 1.2 short & sleep 0.1; {step} 1 2.4 long & wait")
    slurm.run(*TWO_NODES, HPCENERGY, *ONLY_GPUS, "run", "--", script)
    summary = slurm.summary()
    steps = sorted(summary["steps"], key=lambda step: step["seconds"])
    assert [step["joules"]["value"] / step["seconds"] for step in steps] == pytest.approx(
        [100, 400], rel=0.01
    )
    assert "shared_gpu" not in codes(summary)


def test_an_mpirun_in_a_batch_job_is_one_step_although_it_starts_its_daemons_with_srun(slurm, mpirun):
    script = write_script(slurm, f"{shlex.join(mpirun)} -n 2 {WORK} none 0.1")
    completed(
        slurm, slurm.hpcenergy("sbatch", "--parsable", "-N2", "--ntasks-per-node=1", script).stdout.strip()
    )
    [path] = slurm.folder.glob("job-*.h5")
    summary = slurm.summary(path)
    assert [(step["nodes"], step["ranks"], step["slurm_step_id"]) for step in summary["steps"]] == [
        (2, 2, None)
    ]
    assert (calls(summary), summary["job"]["complete"]) == ({"solve": 2}, True)


def test_a_script_that_has_hpcenergy_lines_of_its_own_still_gets_their_files(shell, mpirun):
    script = write_script(shell, f"hpcenergy -q -o inner.h5 {shlex.join(mpirun)} -n 2 {WORK} none 0.1")
    summary = shell.record("run", "--", script)
    assert [step["ranks"] for step in summary["steps"]] == [2]
    assert calls(shell.summary("inner.h5")) == {"solve": 2}


def test_a_launch_that_cannot_be_wrapped_runs_as_it_is_and_the_result_says_what_is_missing(slurm):
    script = write_script(slurm, "srun -N2 true; srun -N2 --bcast --multi-prog none.conf; echo $?")
    bare = slurm.run(*TWO_NODES, script)
    result = slurm.run(*TWO_NODES, HPCENERGY, "run", "--", script)
    assert result.stdout == bare.stdout
    assert "INCOMPLETE" in result.stderr
    assert "none.conf' on other nodes are missing" in warning(slurm.summary(), "unrecorded_step")


def test_an_mpirun_that_cannot_be_wrapped_is_still_whole_on_one_node(shell):
    (shell.folder / "app").write_text(f"-n 2 {WORK} none 0.1\n")
    line = [need_program("mpiexec.mpich"), "-iface", "lo", "-configfile", "app"]
    summary = shell.record("run", "--", "env", *line)
    assert (calls(summary), summary["job"]["complete"]) == ({"solve": 2}, True)
    assert "are recorded as one" in warning(summary, "unrecorded_step")


@pytest.mark.parametrize(
    "words",
    [
        ["srun", "-N1", "true"],
        ["--no-preload", "run", "--", "env", "srun", "-N2", "true"],
    ],
)
def test_nodes_of_the_allocation_that_were_not_recorded_are_named_in_the_short_summary(slurm, words):
    slurm.run("sbatch", "--wait", "-N2", "-o", "log", "--wrap", shlex.join([HPCENERGY, *words]))
    log = " ".join((slurm.folder / "log").read_text().split())
    assert "hpcenergy: 1 node of 2 allocated" in log
    assert "may have been busy (node2). To count every node, submit with hpcenergy sbatch" in log


def test_a_login_node_never_passes_for_one_of_the_allocation_s(slurm):
    result = slurm.run(*TWO_NODES, HPCENERGY, "--no-preload", "run", "--", "sh", "-c", "srun -N2 true")
    assert "2 of the allocation's 2 nodes are not counted" in result.stderr
    assert "(node1, node2)" in warning(slurm.summary(), "unrecorded_nodes")


PYTHON = f"{sys.executable} -c 'import os, subprocess, sys; "
CHANGES_OF_PRELOAD = [
    "LD_PRELOAD= $LINE",
    "unset LD_PRELOAD; timeout 60 ./inner.sh",
    "export LD_PRELOAD=libz.so.1; nice $LINE",
    'env -i PATH=$PATH SLURM_CONF=$SLURM_CONF LINE="$LINE" bash inner.sh',
    PYTHON + 'subprocess.run(sys.argv[1:], env={k: os.environ[k] for k in ("PATH", "SLURM_CONF")})\' $LINE',
    PYTHON + 'os.environ["LD_PRELOAD"] = "libz.so.1"; os.system(os.environ["LINE"])\'',
    "unset LD_PRELOAD; awk 'BEGIN { system(\"printenv LD_PRELOAD\") }'; perl -e 'print `$ENV{LINE}`'",
]


def test_launches_are_recorded_after_ld_preload_is_set_or_cleared(slurm):
    slurm.env["LINE"] = "srun -N2 echo ran"
    write_script(slurm, "printenv LD_PRELOAD; $LINE", "inner.sh")
    script = write_script(slurm, "\n".join(f"({line})" for line in CHANGES_OF_PRELOAD))
    assert slurm.hpcenergy("run", script).stdout == slurm.run(script).stdout
    summary = slurm.summary()
    assert [step["nodes"] for step in summary["steps"]] == [2] * len(CHANGES_OF_PRELOAD)
    assert summary["job"]["complete"]


def test_a_program_that_starts_no_launchers_gets_the_environment_that_it_was_given(shell):
    line = "env -i A=1 /usr/bin/env; unset LD_PRELOAD; grep -c hpcenergy /proc/self/maps; true"
    assert shell.hpcenergy("run", "--", "bash", "-c", line).stdout == "A=1\n0\n"


@pytest.mark.parametrize("scheduler", ["PBS_NODEFILE", "LSB_MCPU_HOSTS"])
def test_other_schedulers_allocations_are_guarded_too(shell, scheduler):
    here = os.uname().nodename
    (shell.folder / "nodes").write_text(f"{here}.cluster\n{here}.cluster\nother.cluster\n")
    shell.env[scheduler] = "nodes" if scheduler == "PBS_NODEFILE" else f"{here} 4 other 4"
    summary = shell.record("run", "true")
    assert summary["job"]["allocated_nodes"] == 2
    assert "(other)" in warning(summary, "unrecorded_nodes")


def test_a_job_that_the_command_submits_is_said_to_be_left_out(slurm):
    summary = slurm.record("run", "--", "env", "sbatch", "--wait", "--wrap", f"{WORK} none 0")
    assert (calls(summary), "hpcenergy sbatch" in warning(summary, "submitted")) == ({}, True)


@pytest.mark.parametrize("word", ["salloc", "qsub", "ssh", "mpirun_rsh"])
def test_no_advice_would_measure_the_wrong_machine(shell, word):
    assert "run --" not in shell.refused(word, "./solver")


def test_a_launcher_runs_even_if_our_package_has_gone_meanwhile(shell, mpirun):
    (shell.folder / "shadow").mkdir()
    start = "import sys; from hpcenergy.cli.main import main; sys.path.insert(0, 'shadow'); main()"
    script = f"echo 'raise ImportError' >shadow/shlex.py; {shlex.join(mpirun)} -n 2 echo ran"
    assert shell.run(sys.executable, "-c", start, "run", write_script(shell, script)).stdout == "ran\nran\n"


def test_the_state_that_a_followed_launcher_gives_its_ranks_is_unchanged(shell, launcher):
    program = shell.compile(PROGRAMS / "process_state.c")
    script = write_script(
        shell, f"trap '' HUP; umask 027; exec 9</dev/null; {shlex.join(launcher)} -n 1 {program} 'a b'"
    )

    def state(*wrapper):
        shell.run(*wrapper, script, env={"LC_ALL": "C"})
        lines = (shell.folder / "state").read_text("latin-1").splitlines()
        return {line.partition("=")[0] if line.startswith("variable ") else line for line in lines}

    assert state() ^ state(HPCENERGY, "run") == {f"variable {name}" for name in OUR_VARIABLES}
