"""The amount of work: from --work, from the program, or from its log."""

import sys

import pytest

from support.jobs import PROGRAMS, Shell, regions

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
    summary = recorded.summary("job.h5", "--region", "flux")
    joules = regions(summary)["solve/flux"]["energy"]["total"]["value"]
    assert summary["efficiency"]["per_kilojoule"]["value"] == pytest.approx(1000 / (joules / 1000))


def test_of_several_matches_in_a_log_the_last_counts_or_their_sum(recorded):
    assert "2 matches" in recorded.hpcenergy("summarize", "job.h5", *FROM_LOG).stdout
    assert recorded.summary("job.h5", *FROM_LOG)["efficiency"]["work"] == 40
    assert recorded.summary("job.h5", *FROM_LOG, "--work-matches", "sum")["efficiency"]["work"] == 340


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
