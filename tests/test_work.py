"""The amount of work: from --work, from the program, or from its log."""

import sys

import pytest

from hpcenergy import Error
from hpcenergy.api.work import parse_work, works_in_log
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
    assert "FLOP/kJ" in table
    assert recorded.summary()["efficiency"]["work"] == 1000


def test_a_regions_efficiency_is_over_its_own_energy(recorded):
    summary = recorded.summary("job.h5", "--region", "flux")
    joules = regions(summary)["solve/flux"]["energy"]["total"]["value"]
    assert summary["efficiency"]["per_kilojoule"]["value"] == pytest.approx(1000 / (joules / 1000))


def test_of_several_matches_in_a_log_the_last_counts_or_their_sum(recorded):
    assert "2 matches" in recorded.hpcenergy("summarize", "job.h5", *FROM_LOG).stderr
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
        ([*FROM_LOG[:3], r"(\w+) 1"], "run.log, line 2: --work-pattern caught 'step'"),
        (["--region", "absent"], "it has 'solve', 'flux'"),
    ],
)
def test_bad_work_gets_one_line(recorded, words, hint):
    assert hint in recorded.refused("summarize", "job.h5", *words)


@pytest.mark.parametrize(
    ("text", "work"), [("5e8", 5e8), (" 2**3 ", 8), ("2*3^2", 18), ("(64+2)^2/4", 1089), ("1_000", 1000)]
)
def test_work_may_be_arithmetic(text, work):
    assert parse_work(text) == work


@pytest.mark.parametrize(
    "text",
    ["", "0", "1-2", "1/0", "nan", "1e999", "9^9^9", "1,000", "True", "2j", "len('a')", "-" * 9000 + "1"],
    ids=lambda text: text[:10],
)
def test_anything_else_is_not_work(text):
    with pytest.raises(Error, match="not a positive number"):
        parse_work(text)


@pytest.mark.parametrize(
    ("log", "pattern", "works"),
    [
        (b"grid 64 x 32, 10 steps\n", r"(\d+) x (\d+), (\d+)", [20480]),
        (b"cells: 1,048,576\n", r"cells: (\S+)", [1048576]),
        (b"cells: 1.5D+08\n", r"cells: (\S+)", [1.5e8]),
        (b"cells: 12.\n", r"cells: (\d+)", [12]),
        (b"cells,100,200\n", r"cells,(\d+),", [100]),
        (b"cells: 12   \r\ncells: 13\rcells: 14", r"^cells: (\d+)$", [12, 13, 14]),
        (b"\xff caf\xe9\ncells: 12\n", r"cells: (\d+)", [12]),
        ("cells: 12\n".encode("utf-8-sig"), r"^cells: (\d+)", [12]),
        ("cells: 12\n".encode("utf-16"), r"^cells: (\d+)", [12]),
    ],
)
def test_logs_are_read_as_programs_and_editors_write_them(tmp_path, log, pattern, works):
    (tmp_path / "log").write_bytes(log)
    assert works_in_log(str(tmp_path / "log"), pattern) == works


@pytest.mark.parametrize("number", ["1,048,576", "1.5e9", "2e+09"])
@pytest.mark.parametrize("pattern", [r"did (\d+)", r"(\d+) cells"])
def test_a_pattern_that_catches_part_of_a_number_is_refused(tmp_path, number, pattern):
    (tmp_path / "log").write_text(f"did {number} cells\n")
    with pytest.raises(Error, match="only part of"):
        works_in_log(str(tmp_path / "log"), pattern)
