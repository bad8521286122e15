"""The amount of work: from --work, from the program, or from its log."""

import subprocess
import sys

import pytest

from support.jobs import PROGRAMS, Shell, need_program, regions
from support.traced_jobs import warning

PHASES = [sys.executable, PROGRAMS / "phases.py", 0.2]
FROM_LOG = ["--work-from", "run.log", "--work-pattern", r"cells: (\d+)"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A shell whose job.h5 is of a program that adds 1000 units of work."""
    shell = Shell(tmp_path_factory.mktemp("work"))
    shell.hpcenergy("run", *PHASES)
    (shell.folder / "run.log").write_text("cells: 300\nstep 1\ncells: 40\n")
    return shell


def test_work_given_when_recording_outranks_the_programs_and_is_shown_in_mci(shell):
    result = shell.hpcenergy("--work", "1024^2*500", "run", *PHASES)
    summary = shell.summary()
    efficiency, work = summary["efficiency"], 1024**2 * 500
    assert (efficiency["work"], efficiency["unit"]) == (work, "CI")
    assert efficiency["per_second"]["value"] == pytest.approx(work / summary["job"]["seconds"])
    kilojoules = summary["energy"]["total"]["value"] / 1000
    assert efficiency["per_kilojoule"]["value"] == pytest.approx(work / kilojoules)
    shown = result.stderr.partition("Efficiency: ")[2].partition(" MCI/s")[0]
    assert float(shown) == pytest.approx(efficiency["per_second"]["value"] / 1e6, rel=0.01)
    assert shell.summary("job.h5", "--work", 7)["efficiency"]["work"] == 7


def test_add_work_is_summed_over_ranks(shell, mpirun):
    assert shell.record(*mpirun, "-n", 3, *PHASES)["efficiency"]["work"] == 3000


def test_a_job_without_work_has_no_efficiency(shell):
    assert shell.record("run", "true")["efficiency"] is None


def test_work_given_afterwards_has_its_own_unit_and_leaves_the_file_alone(recorded):
    table = recorded.hpcenergy("summarize", "job.h5", "--work", "5e12", "--work-unit", "FLOP").stdout
    assert "GFLOP/W" in table
    assert recorded.summary()["efficiency"]["work"] == 1000


def test_a_regions_efficiency_is_over_its_own_energy(recorded):
    summary = recorded.summary("job.h5", "--region", "flux", "--work", 1000)
    joules = regions(summary)["solve/flux"]["energy"]["total"]["value"]
    assert summary["efficiency"]["per_kilojoule"]["value"] == pytest.approx(1000 / (joules / 1000))


def test_a_region_in_which_no_work_was_added_has_no_efficiency(recorded):
    summary = recorded.summary("job.h5", "--region", "flux")
    assert summary["efficiency"] is None
    assert "give --work 1000" in warning(summary, "no_efficiency")


def test_of_several_matches_in_a_log_the_last_counts_or_their_sum_as_the_user_says(recorded):
    summary = recorded.summary("job.h5", *FROM_LOG)
    assert summary["efficiency"] is None
    assert "2 matches" in warning(summary, "no_efficiency")
    for choice, work in ("last", 40), ("sum", 340):
        assert recorded.summary("job.h5", *FROM_LOG, "--work-matches", choice)["efficiency"]["work"] == work


def test_a_regions_work_is_what_any_thread_added_inside_it(shell):
    program = """
import threading
from hpcenergy import add_work, region
add_work(1)
with region("warmup"):
    add_work(3000)
with region("timed"):
    with region("step"):
        add_work(600)
    (helper := threading.Thread(target=add_work, args=[400])).start()
    helper.join()
raise SystemExit(1)
"""
    whole = shell.record("run", "--", sys.executable, "-c", program, status=1)
    assert whole["efficiency"]["work"] == 4001
    found = {name: (one["work"], one["flops"]) for name, one in regions(whole).items()}
    assert found == {"warmup": (3000, None), "timed": (1000, None), "timed/step": (600, None)}
    speed = shell.summary("job.h5", "--region", "timed")["efficiency"]["per_second"]["value"]
    assert speed == pytest.approx(1000 / regions(whole)["timed"]["seconds"])


def test_work_and_phases_are_found_in_the_files_that_a_scripts_launches_print_to(shell):
    need_program("mpiexec.mpich")
    (shell.folder / "b.out").write_text("end\ndid 7777 cells\n")
    script = """set -x
cat >input <<<'did 9999 cells'
mpiexec.mpich -n 1 printf 'solve\\ndid %d cells\\n' 500 >a.out
mpiexec.mpich -n 1 echo did 300 cells >>b.out
"""
    options = "--phase", "solve=^solve", "--phase", "end=^end", "--work-pattern", r"did (\d+) cells"
    summary = shell.record(*options, "run", "--", "bash", "-c", script)
    assert (summary["efficiency"]["work"], list(regions(summary))) == (800, ["solve"])
    assert shell.spools() == []


def test_standard_error_is_searched_and_both_streams_arrive_as_they_were_written(shell):
    script = "for i in `seq 200`; do echo out $i; echo err $i >&2; done; echo did 5 >&2"
    line = "-q", "--phase", "a=^err", "--work-pattern", r"did (\d+)", "run", "--", "sh", "-c", script
    for options in {}, {"stderr": subprocess.STDOUT}:
        bare, result = shell.run("sh", "-c", script, **options), shell.hpcenergy(*line, **options)
        assert (result.stdout, result.stderr) == (bare.stdout, bare.stderr)
        summary = shell.summary()
        assert (summary["efficiency"]["work"], list(regions(summary))) == (5, ["a"])


def test_a_spool_that_is_used_again_with_other_work_gives_two_job_files(shell):
    for label, work in ("old", 500), ("new", 2000):
        shell.hpcenergy("--label", label, "--work", work, "--spool", "spool", "exec", "--", "true")
    assert shell.summary("spool")["job"]["label"] == "new"
    shell.hpcenergy("merge", "spool")
    jobs = [shell.summary(name)["job"] for name in ("job.1.h5", "job.h5")]
    assert [(job["label"], job["work"], job["ranks"]) for job in jobs] == [("old", 500, 1), ("new", 2000, 1)]
    assert not (shell.folder / "spool").exists()


def test_the_log_may_be_a_pipe(recorded):
    words = ["summarize", "job.h5", "--format=json", "--work-from=/dev/stdin", *FROM_LOG[2:]]
    assert '"work": 55.0' in recorded.hpcenergy(*words, input="cells: 55\n").stdout


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["--work", "-3"], "not a positive number"),
        (["--work", "5", *FROM_LOG], "use one of them"),
        (FROM_LOG[:2], "go together"),
        (["--work-from", "absent.log", *FROM_LOG[2:]], "cannot read absent.log"),
        ([*FROM_LOG[:3], "cells: ("], "not a regular expression"),
        ([*FROM_LOG[:3], r"zones: (\d+)"], r"no line of run.log matches 'zones: (\d+)'"),
        ([*FROM_LOG[:3], r"(\w+) 1"], "run.log, line 2: --work-pattern matched 'step'"),
        (["--region", "absent"], "it has 'solve', 'flux'"),
    ],
)
def test_bad_work_gets_one_line(recorded, words, hint):
    assert hint in recorded.refused("summarize", "job.h5", *words)
