"""hpcenergy sbatch and --allocation, under real Slurm."""

import json
import os
import re
import signal
import sys

import pytest

from support.hardware import FakeRapl, packages
from support.jobs import HPCENERGY, OUR_VARIABLES, calls, codes, wait_until
from support.scripts import WORK, add_gpus, job_facts, write_script
from support.traced_jobs import warning

TWO_STEPS = f"""#SBATCH --nodes=2 --gpus-per-node=2
TIMEFORMAT=%R
(time srun --nodes=2 --gpus-per-task=1 --ntasks=2 {WORK} 0 2.5 mesh 2>&1) 2>>times
sleep 2
(time srun --nodes=1 --nodelist=node2 --ntasks=1 {WORK} 1 2.5 2>&1) 2>>times
"""


def submit(slurm, *words, wrapper=(HPCENERGY,), **options):
    return slurm.run(*wrapper, "sbatch", "--parsable", *words, **options).stdout.strip()


def log(slurm, job):
    return (slurm.folder / f"slurm-{job}.out").read_text()


def test_a_script_of_two_steps_and_a_pause_gives_the_steps_the_job_and_the_allocation(slurm):
    """Each node has GPUs of 100 and 400 W, and 60 W of CPU and RAM."""
    add_gpus(slurm, 100, 400)
    with FakeRapl(slurm.folder / "sys", *packages(50, 10)) as rapl:
        slurm.env |= rapl.env
        script = write_script(slurm, TWO_STEPS + "echo $EPOCHREALTIME >end")
        job = submit(slurm, script)
        assert job_facts(slurm, job)["ExitCode"] == "0:0"
    summary, whole = (slurm.summary(f"job-{job}.h5", "--scope", scope) for scope in ("job", "allocation"))

    def seconds_of(node, program):
        return sum(
            one["seconds"] for one in summary["ranks"] if (one["node"], one["program"]) == (node, program)
        )

    first, second = summary["steps"]
    for step, launch_seconds in zip(
        (first, second), (slurm.folder / "times").read_text().split(), strict=True
    ):
        assert 2.5 < step["seconds"] < float(launch_seconds)
    program = os.path.basename(sys.executable)
    on_nodes = [seconds_of("node1", program), seconds_of("node2", program) - second["seconds"]]
    assert first["joules"]["value"] == pytest.approx(160 * sum(on_nodes), rel=0.01)
    assert second["joules"]["value"] == pytest.approx(460 * second["seconds"], rel=0.01)
    steps = first["joules"]["value"] + second["joules"]["value"]
    assert summary["energy"]["total"]["value"] == pytest.approx(
        steps + 60 * seconds_of("node1", "job.sh"), rel=0.01
    )

    seconds = whole["job"]["seconds"]
    assert whole["job"]["begin_epoch_seconds"] + seconds == pytest.approx(
        float((slurm.folder / "end").read_text()), abs=0.3
    )
    assert whole["energy"]["total"]["value"] == pytest.approx(2 * 560 * seconds, rel=0.01)
    assert whole["outside_steps"]["joules"]["value"] == pytest.approx(2 * 560 * seconds - steps, rel=0.01)
    assert whole["outside_steps"]["seconds"] == pytest.approx(seconds - first["seconds"] - second["seconds"])
    assert [one["job"]["complete"] for one in (summary, whole)] == [True, True]
    assert [(step["slurm_job_id"], step["slurm_step_id"]) for step in whole["steps"]] == [
        (job, "1"),
        (job, "2"),
    ]
    assert (
        "(between and outside steps)"
        in slurm.hpcenergy("summarize", f"job-{job}.h5", "--scope=allocation").stdout
    )
    assert f"More: hpcenergy summarize job-{job}.h5" in log(slurm, job)


def test_the_allocation_has_only_the_gpus_that_the_job_was_given(slurm):
    add_gpus(slurm, 100, 400)
    job = submit(slurm, "-N2", "--gpus-per-node=1", "--wrap", "sleep 0.5")
    job_facts(slurm, job)
    whole = slurm.summary(f"job-{job}.h5", "--scope", "allocation")
    assert whole["energy"]["gpu"]["value"] == pytest.approx(200 * whole["job"]["seconds"], rel=0.05)
    assert "--scope allocation counts every node" in warning(
        slurm.summary(f"job-{job}.h5"), "unrecorded_nodes"
    )


@pytest.mark.parametrize(
    ("interpreter", "text"),
    [
        (
            "/bin/bash -eu",
            '#SBATCH -J own -N2\necho "$-" $LINENO "${0##*/}" $SLURM_JOB_NAME "$@"; cat; exit 3',
        ),
        (
            "/usr/bin/env python3",
            "# coding: latin-1\nimport os, sys\nprint(sys.argv[1:], os.environ['SLURM_JOB_NAME'])",
        ),
        ("/usr/bin/perl -w", 'print "$^W @ARGV\\n"; kill 9, $$;'),
        (
            "/bin/sh",
            'realpath "$(dirname $(scontrol show job $SLURM_JOB_ID | grep -oP "Command=\\K\\S+"))"',
        ),
    ],
)
def test_a_script_keeps_its_directives_arguments_name_output_and_status(slurm, interpreter, text):
    line = [
        "-t",
        "5",
        "--comm",
        "a b",
        "-Qk",
        write_script(slurm, text, interpreter=interpreter),
        "-o",
        "two words",
    ]
    outcomes = []
    for wrapper in ([], [HPCENERGY, "-q"]):
        job = (
            submit(slurm, *line, wrapper=wrapper)
            or slurm.run("squeue", "-h", "-t", "all", "-S", "-i", "-o", "%i").stdout.split()[0]
        )
        facts = job_facts(slurm, job)
        outcomes.append(
            [
                re.sub("hpcenergy: .*\n", "", log(slurm, job)),
                *(facts[key] for key in ("JobName", "ExitCode", "NumNodes", "TimeLimit")),
            ]
        )
    assert outcomes[0] == outcomes[1]
    assert slurm.summary(f"job-{job}.h5")["job"]["command"] == "./job.sh -o 'two words'"
    left = {path.name for path in slurm.folder.iterdir() if not path.name.startswith("slurm-")}
    assert left == {"job.sh", f"job-{job}.h5"}


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_a_script_gains_only_our_few_variables_and_leaves_nothing_behind(slurm, export):
    script = write_script(
        slurm,
        "compgen -e; grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd",
    )
    jobs = [
        submit(slurm, "--wait", "-N2", f"--export={export}", script, wrapper=one)
        for one in ([], [HPCENERGY, "-q", "--label=x"])
    ]
    bare, wrapped = (set(log(slurm, job).splitlines()) for job in jobs)
    assert bare ^ wrapped == OUR_VARIABLES
    assert slurm.summary(f"job-{jobs[1]}.h5")["job"]["label"] == "x"
    assert slurm.run("srun", "-N2", "ls", "/dev/shm").stdout.count("hpcenergy") == 0


def test_a_script_may_come_on_standard_input_and_wait_gives_its_status(slurm):
    result = slurm.hpcenergy("sbatch", "--wait", "--parsable", input="#!/bin/sh\nexit 4\n", status=4)
    assert job_facts(slurm, result.stdout.strip())["JobName"] == "sbatch"
    assert slurm.summary(f"job-{result.stdout.strip()}.h5")["job"]["exit_code"] == 4


def test_our_samplers_leave_every_cpu_and_gpu_to_the_job_s_steps(slurm):
    everything = "-N2 -n4 -c2 --gpus-per-node=2"
    step = f"timeout 20 srun --immediate=3 --exclusive {everything} printenv CUDA_VISIBLE_DEVICES"
    job = submit(slurm, "--wait", *everything.split(), "--wrap", step)
    assert log(slurm, job).startswith("0,1\n" * 4)


@pytest.mark.parametrize("to", ["--batch", "--full", "--quiet"])
def test_a_signal_reaches_the_script_and_its_ranks_as_without_us(slurm, to):
    program = slurm.compile("checkpoint.c")
    script = write_script(slurm, f"trap 'echo script' USR1; srun {program} & until wait; do :; done; wait")
    outcomes = []
    for wrapper in ([], [HPCENERGY, "-q"]):
        for path in [*slurm.folder.glob("signals.*"), *slurm.folder.glob("stop")]:
            path.unlink()
        job = submit(slurm, "-N2", script, wrapper=wrapper)
        wait_until(lambda: len(list(slurm.folder.glob("signals.*"))) == 2)
        slurm.run("scancel", to, "--signal=USR1", job)
        wait_until(
            lambda job=job: (
                log(slurm, job) or all(path.read_bytes() for path in slurm.folder.glob("signals.*"))
            )
        )
        slurm.run("sleep", 0.3)
        (slurm.folder / "stop").touch()
        status = job_facts(slurm, job)["ExitCode"]
        outcomes.append(
            [
                status,
                log(slurm, job),
                [signal.SIGUSR1 in one.read_bytes() for one in slurm.folder.glob("signals.*")],
            ]
        )
    assert outcomes[0] == outcomes[1]
    assert slurm.summary(f"job-{job}.h5", "--scope=allocation")["job"]["complete"]


def test_a_requeued_job_keeps_each_attempt_and_tells_them_apart(slurm):
    """Slurm ends a job in the same way at its time limit."""
    script = write_script(slurm, f"srun {WORK} none 0; touch up; [ $SLURM_RESTART_COUNT ] || srun sleep 100")
    job = submit(slurm, "-N2", script)
    wait_until((slurm.folder / "up").exists)
    slurm.run("sleep", 1.5)
    slurm.run("scontrol", "requeue", job)
    wait_until(lambda: slurm.run("squeue", "-h", "-j", job, "-o", "%t").stdout == "PD\n")
    # Slurm may refuse a launch in the same second in which it revoked the job's credential.
    slurm.run("sleep", 2)
    slurm.run("scontrol", "update", f"job={job}", "StartTime=now")
    assert job_facts(slurm, job)["JobState"] == "COMPLETED"
    files = [f"job-{job}.1.h5", f"job-{job}.h5"]
    attempts = [slurm.summary(name) for name in files]
    assert [(one["slurm"]["restart_count"], one["job"]["complete"]) for one in attempts] == [
        (0, False),
        (1, True),
    ]
    assert [len(one["steps"]) for one in attempts] == [2, 1]
    assert "2 attempts are summed" in warning(slurm.summary(*files), "requeued")


def test_each_task_of_an_array_has_a_file_of_its_own(slurm):
    job = submit(slurm, "--wait", "--array=3,7", "--wrap", f"srun {WORK} none 0 task$SLURM_ARRAY_TASK_ID")
    for number in "37":
        summary = slurm.summary(f"job-{job}_{number}.h5")
        assert (summary["slurm"]["array_job_id"], summary["slurm"]["array_task_id"]) == (job, number)
        assert calls(summary) == {f"task{number}": 1}


def task(number):
    return {"SLURM_JOB_ID": 40 + number, "SLURM_ARRAY_JOB_ID": 40, "SLURM_ARRAY_TASK_ID": number}


def labels(shell):
    return {path.name: shell.summary(path)["job"]["label"] for path in shell.folder.glob("job*")}


def test_tasks_with_no_output_each_name_and_recover_their_own(shell):
    for number in (1, 2):
        told = shell.hpcenergy("--label", number, "run", "true", env=task(number)).stderr
        assert f"summarize job-40_{number}.h5" in told
    shell.hpcenergy("--label", 3, "--no-merge", "run", "true", env=task(3))
    with shell.start(
        HPCENERGY, "--label", 4, "run", "sh", "-c", "touch up; cat", env=task(4), stdin=-1
    ) as running:
        wait_until((shell.folder / "up").exists)
        assert shell.summary("job-40_3.h5")["job"]["label"] == "3"
        shell.hpcenergy("merge", "job-40_3.h5")
        running.communicate()
    assert labels(shell) == {f"job-40_{number}.h5": str(number) for number in (1, 2, 3, 4)}


def test_a_task_that_asks_for_the_default_name_gets_it(shell):
    shell.hpcenergy("-o", "job.h5", "--label", "asked", "run", "true", env=task(1))
    assert labels(shell) == {"job.h5": "asked"}


def test_a_tasks_spool_that_an_earlier_release_left_is_found_by_the_tasks_name(shell):
    shell.hpcenergy("-o", "job.h5", "--label", "old", "--no-merge", "run", "true", env=task(3))
    [begun] = shell.folder.glob("job.h5.*.spool/hpcenergy-job.json")
    names = {"output": str(shell.folder / "job-40_3.h5"), "shared_output": str(shell.folder / "job.h5")}
    begun.write_text(json.dumps(json.loads(begun.read_text()) | names))
    assert shell.summary("job-40_3.h5")["job"]["label"] == "old"
    shell.hpcenergy("merge", "job-40_3.h5")
    assert labels(shell) == {"job-40_3.h5": "old"}


def test_a_heterogeneous_job_is_watched_in_every_component(slurm):
    job = submit(slurm, "-N1", ":", "-N1", write_script(slurm, f"srun --het-group=1 {WORK} none 0.2"))
    job_facts(slurm, job)
    whole = slurm.summary(f"job-{job}.h5", "--scope=allocation")
    assert (whole["job"]["nodes"], whole["job"]["complete"], calls(whole)) == (2, True, {"solve": 1})


@pytest.mark.parametrize("form", ["line", "salloc"])
def test_a_line_in_a_script_or_in_salloc_records_the_allocation_too(slurm, form):
    line = '[ -n "$HPCENERGY_RANK_FILE" ] || exec hpcenergy --allocation run -- bash "$0" "$@"\n'
    script = write_script(slurm, line * (form == "line") + f"srun -N1 {WORK} none $1")
    salloc = ["salloc", "-N2", HPCENERGY, "--allocation", "run", "--"]
    slurm.run(*(salloc if form == "salloc" else ["sbatch", "--wait", "-N2"]), script, 0.2)
    whole = slurm.summary("job.h5", "--scope=allocation")
    assert {sensor["node"] for sensor in whole["sensors"]} == {"node1", "node2"}
    assert (whole["job"]["complete"], len(whole["steps"]), "unrecorded_nodes" in codes(whole)) == (
        True,
        1,
        False,
    )


def test_a_job_that_cannot_be_recorded_runs_all_the_same(slurm):
    (slurm.folder / "file").touch()
    job = submit(slurm, "--wait", "--wrap", "echo ran", wrapper=[HPCENERGY, "-o", "file/%j.h5"])
    assert "this job is not recorded: cannot write file/" in log(slurm, job)
    assert log(slurm, job).endswith("\nran\n")


def test_a_script_that_submits_itself_again_is_recorded_again(slurm):
    script = write_script(slurm, '[ "$1" ] || hpcenergy --label again sbatch --parsable "$0" again >next')
    submit(slurm, "--wait", script)
    job = (slurm.folder / "next").read_text().strip()
    job_facts(slurm, job)
    assert (
        json.loads(slurm.hpcenergy("summarize", f"job-{job}.h5", "--format=json").stdout)["job"]["label"]
        == "again"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sbatch", "missing.sh"], "cannot read the script missing.sh"),
        (["sbatch", "plain"], "make its first line #!/bin/bash"),
        (["sbatch", "-o", "run.h5", "plain"], "put -o before sbatch"),
        (["sbatch", "-N", "2"], "names no script"),
        (["--allocation", "run", "true"], "needs a Slurm job"),
        (["--allocation", "doctor"], "is not for doctor"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(slurm, words, cause):
    (slurm.folder / "plain").write_text("echo\n")
    assert cause in slurm.refused(*words)


def test_the_allocation_is_not_guessed_from_a_job_that_did_not_record_it(shell):
    shell.hpcenergy("run", "true")
    assert "submit it with hpcenergy sbatch" in shell.refused("summarize", "job.h5", "--scope", "allocation")
