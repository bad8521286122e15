"""Phases and work from what an unchanged program prints, sweeps, and a job that is still running."""

import os
import pty
import re
import signal
import sys
import time
from pathlib import Path

import pytest

import hpcenergy
from support.hardware import FakeGpu, FakeNvml
from support.jobs import HPCENERGY, assert_adds_up, codes, regions, wait_until
from support.processes import Process, kill

PHASES = ["--phase", "hot=^hot", "--phase", "cool=^cool"]
#: Prints as the GPU's power steps between its two levels.
IN_STEP = """
import time
for name, at in (("hot", 0), ("cool", 2), ("done", 0)):
    time.sleep((at - time.time()) % 4)
    print(name, "did 500 steps", flush=True)
"""


def test_a_phases_energy_is_within_2_percent_of_the_known_one(slurm):
    slurm.env |= FakeNvml(slurm.folder / "nvml", [FakeGpu(500, low_watts=200, period_seconds=4)]).env
    options = [*PHASES, "--phase", "end=^done", "--work-pattern", r"did (\d+)", "--work-matches", "sum"]
    result = slurm.hpcenergy(*options, "--gpus", "all", "srun", "-n", 1, sys.executable, "-c", IN_STEP)
    assert result.stdout == "".join(f"{name} did 500 steps\n" for name in ("hot", "cool", "done"))
    summary = slurm.summary("job.h5", "--region", "hot")
    joules = [regions(summary)[name]["energy"]["gpu"]["value"] for name in ("hot", "cool")]
    assert joules == pytest.approx([1000, 400], rel=0.02)
    assert summary["efficiency"]["per_second"]["value"] == pytest.approx(1500 / 2, rel=0.02)
    assert_adds_up(summary)


@pytest.mark.parametrize("into", ["pipe", "file", "terminal"])
def test_the_output_arrives_unchanged_and_in_the_same_kind_of_place(shell, into):
    script = r"test -t 1 && printf T; test -f /dev/stdout && printf F; printf '\377\0\nhot\nno end'; exit 3"
    line = [*PHASES, "run", "sh", "-c", script]
    if into == "pipe":
        printed = shell.hpcenergy(*line, status=3, text=False).stdout
    elif into == "file":
        with open(shell.folder / "out", "wb") as file:
            shell.hpcenergy(*line, status=3, stdout=file)
        printed = (shell.folder / "out").read_bytes().removeprefix(b"F")
    else:
        ours, theirs = pty.openpty()
        shell.hpcenergy(*line, status=3, stdout=theirs)
        printed = os.read(ours, 99).replace(b"\r\n", b"\n")
        assert printed[:1] == b"T"
        printed = printed[1:]
    assert printed == b"\377\0\nhot\nno end"
    summary = shell.summary()
    assert (list(regions(summary)), "no_phase" in codes(summary)) == (["hot"], True)


def test_a_buffered_log_widens_the_range(shell):
    program = (
        "import time\nlog = open('log', 'w')\nlog.write('hot\\n'); "
        "time.sleep(1); log.write('x\\n'); log.close()"
    )
    summary = shell.record(*PHASES[:2], "--phase-log", "log", "run", sys.executable, "-c", program)
    hot = regions(summary)["hot"]
    assert hot["seconds"] < 1 < hot["seconds_max"]
    assert "blurred_phase" in codes(summary)


def test_a_pattern_that_takes_for_ever_does_not_hold_the_job(shell):
    result = shell.hpcenergy("--phase", "p=(a+)+$", "run", "sh", "-c", f"yes {'a' * 60}b | head -n 50000")
    assert len(result.stdout) == 62 * 50_000
    assert "took too long" in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--phase solve", "--phase"),
        ("--phase a=(", "regular expression"),
        ("--tag x", "--tag"),
        ("--pue 0", "--pue"),
    ],
)
def test_bad_options_are_refused_before_the_job_runs(shell, words, cause):
    assert cause in shell.refused(*words.split(), "run", "touch", "ran")
    assert not (shell.folder / "ran").exists()


def test_a_study_sweeps_a_parameter_and_each_run_has_its_own_work(slurm):
    study = ["study", "--sweep", "n=30,4", "--repeats", 1, "--warm-ups", 0, "-o", "sweep"]
    slurm.hpcenergy("--work-pattern", r"did (\d+)", *study, "--", "srun", "-n", 1, "echo", "did {n}")
    points = hpcenergy.scaling(slurm.folder / "sweep")["points"]
    assert [(one["tags"], one["work"]) for one in points] == [({"n": "4"}, 4), ({"n": "30"}, 30)]
    assert [one["name"] for one in hpcenergy.compare(slurm.folder / "sweep")["groups"]] == ["n=4", "n=30"]


def test_a_running_job_says_so_and_gives_its_present_power(shell):
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(300)]).env
    with shell.start(
        HPCENERGY, "--gpus", "all", "run", "sh", "-c", "touch on; while test -e on; do sleep .1; done"
    ):
        try:
            wait_until((shell.folder / "on").exists)
            time.sleep(2.5)
            text, summary = shell.hpcenergy("summarize", "job.h5").stdout, shell.summary()
        finally:
            (shell.folder / "on").unlink()
    assert ("RUNNING" in text, "INCOMPLETE" in text) == (True, False)
    assert re.search(r"now\sdraws\s3\d\d\sW", text)
    assert summary["job"]["running"]


def test_the_variables_of_phases_and_tags_keep_their_spaces(shell):
    shell.env |= {"HPCENERGY_PHASE": "run=^ *Step \nend=^Loop time\n", "HPCENERGY_TAG": "mesh=very fine"}
    summary = shell.record("run", "sh", "-c", "echo Steps; echo ' Step 1'; echo Loop time")
    assert {name: one["calls"] for name, one in regions(summary).items()} == {"run": 1, "end": 1}
    assert summary["job"]["tags"] == {"mesh": "very fine"}


@pytest.mark.parametrize("killed", [[0], [1], [0, 1]], ids=["search", "copy", "both"])
def test_the_job_and_its_output_go_on_if_what_watches_them_is_killed(shell, killed):
    script = "echo a; read go; seq 100000; sleep 0.3; echo b; exit 7"
    line = HPCENERGY, "--phase", "a=^a", "--phase", "b=^b", "run", "--", "sh", "-c", script
    with shell.start(*line, stdin=-1) as job:
        assert job.stdout.readline() == "a\n"
        wait_until(lambda: any(shell.spools()[0].glob("*printed.json")))
        children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        kill(*(Process(int(children[place])) for place in killed))
        stdout, _ = job.communicate("go\n")
    assert (job.returncode, stdout.split()) == (7, [*map(str, range(1, 100_001)), "b"])
    phases = {name: one["seconds_max"] for name, one in regions(shell.summary()).items()}
    assert "b" not in phases
    assert phases["(not watched)"] > 0.3


def test_the_output_is_still_watched_if_hpcenergy_is_killed(shell):
    line = (
        HPCENERGY,
        "--phase",
        "a=^a",
        "--phase",
        "b=^b",
        "run",
        "--",
        "sh",
        "-c",
        "echo a; read go; echo b; sleep 0.1",
    )
    with shell.start(*line, stdin=-1) as job:
        assert job.stdout.readline() == "a\n"
        job.send_signal(signal.SIGKILL)
        assert job.communicate("go\n")[0] == "b\n"
    assert {"a", "b"} <= regions(shell.summary()).keys()


@pytest.mark.parametrize("into", [">/dev/full", "| head -1", "1</dev/null"])
def test_a_write_fails_as_it_would_without_us(shell, into):
    script = f'"$@" seq 1000000 {into}; echo ${{PIPESTATUS[0]}}'
    results = [
        shell.run("bash", "-c", script, "bash", *wrapper)
        for wrapper in ([], [HPCENERGY, "-q", "--phase", "a=^a", "run", "--"])
    ]
    assert results[0].stdout.split()[-1] != "0"
    assert (results[1].stdout, results[1].stderr.split("hpcenergy: ")[0]) == (
        results[0].stdout,
        results[0].stderr,
    )


def test_the_end_waits_for_a_slow_reader_and_the_last_line_is_found(shell):
    start = (
        "import hpcenergy.cli.main as m, hpcenergy.wrapper.output_tap as t; t._DRAIN_SECONDS = 1; m.main()"
    )
    job = "yes '' | head -100000; echo did 5; touch ended"
    with shell.start(
        sys.executable, "-c", start, "--work-pattern", r"did (\d+)", "run", "--", "sh", "-c", job
    ) as slow:
        wait_until((shell.folder / "ended").exists)
        time.sleep(2.5)
        assert len(slow.communicate()[0]) == 100_006
    assert shell.summary()["job"]["work"] == 5


def test_a_slow_search_does_not_hold_the_job_up(shell):
    """The search is stopped, and 20 MB go by."""
    job = "echo; read go; yes step 1234 | head -c 20000000; echo did 5; touch ended"
    with shell.start(
        HPCENERGY, "--work-pattern", r"did (\d+)", "run", "--", "sh", "-c", job, stdin=-1
    ) as job:
        job.stdout.readline()
        search = Process(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[0]))
        search.send(signal.SIGSTOP)
        print(file=job.stdin, flush=True)
        assert job.stdout.read(20_000_006).endswith("did 5\n")
        search.send(signal.SIGCONT)
        job.communicate()
    assert shell.summary()["job"]["work"] == 5
