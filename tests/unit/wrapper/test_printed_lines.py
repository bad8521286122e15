"""Which printed lines count, and how sure their times are."""

import os
import time

import pytest

from hpcenergy import Error
from hpcenergy.model.matches import work_in
from hpcenergy.model.options import Options
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system.work import log_marks
from hpcenergy.wrapper import printed_lines
from hpcenergy.wrapper.followed_files import Followed
from hpcenergy.wrapper.output_tap import Tap
from hpcenergy.wrapper.printed_lines import STDERR, STDOUT, WORK_LOG, PrintedLines, note_work_in_log


@pytest.mark.parametrize(
    ("seconds", "earliest"),
    [([1, 2, 3], 4), ([], 0), ([0.1, 0.2, 0.3], 0.3)],
    ids=["steady", "silent", "stopped"],
)
def test_the_last_burst_may_be_a_buffer_unless_lines_came_steadily(tmp_path, monkeypatch, seconds, earliest):
    noted, clock = [], [0]
    monkeypatch.setattr(time, "time_ns", lambda: round(clock[0] * 1e9))
    monkeypatch.setattr(SpoolFolder, "note_printed", lambda _, found: noted.append(found))
    lines = PrintedLines(SpoolFolder(str(tmp_path)), Options(phases={"run": "^Step", "end": "^Loop"}))
    for clock[0], data in [(0, b"Step\n"), *((at, b"50\n") for at in seconds), (4, b"200\nLoop\nbye\n")]:
        lines.add(STDOUT, data, time.time_ns())
    lines.finish()
    assert noted[-1]["phase_starts"][1] == {"name": "end", "time_ns": 4e9, "earliest_ns": earliest * 1e9}


PATTERN = r"did (\d+)"


def did(*amounts):
    return "".join(f"did {amount}\n" for amount in amounts)


def work_noted(spool, is_sum=None, launches=(1,)):
    tallies = spool.job().get("work_matches")
    return tallies and work_in(tallies, is_sum, launches)


def follow_log(folder, earlier, *changes):
    """Each change is a mode of ``open`` and a text, after which the log is looked at."""
    log, spool = folder / "log", SpoolFolder(str(folder))
    log.write_text(earlier)
    lines = PrintedLines(spool, Options(work_pattern=PATTERN, work_from=str(log)))
    lines.follow({WORK_LOG: Followed(str(log))}, time.time_ns())
    for number, (mode, text) in enumerate(changes):
        with open(log, mode) as file:
            file.write(text)
        os.utime(log, (number + 1, number + 1))
        lines.look()
    lines.finish()
    return spool


@pytest.mark.parametrize(
    ("earlier", "changes", "work"),
    [
        (did(900), [("a", did(500))], 500),
        (did(1, 1), [("a", did(1, 1, 1))], 3),
        (did(*range(1, 21)), [("a", did(*range(21, 41)))], 20),
        (did(*range(1, 21)), [("w", ""), ("a", did(*range(1, 41)))], 40),
        ("", [("w", did(70)), ("w", ""), ("a", did(30))], 100),
    ],
    ids=["appended", "parts", "restarted", "overwritten", "overwritten by each launch"],
)
def test_only_this_jobs_lines_of_a_log_count(tmp_path, earlier, changes, work):
    assert work_noted(follow_log(tmp_path, earlier, *changes)) == work


def test_a_log_that_may_have_lost_a_line_gives_no_work(tmp_path):
    spool = follow_log(tmp_path, "", ("w", "starting"), ("w", ""), ("w", ""), ("a", did(30)))
    with pytest.raises(Error, match="overwrote"):
        work_noted(spool)


def test_a_log_that_goes_on_from_a_checkpoint_gives_no_work(tmp_path):
    head = "the first job's header\n" * 500
    spool = follow_log(tmp_path, head + did(1501), ("w", head), ("a", did(3001)))
    assert work_noted(spool) is None
    assert "continued an earlier one's log" in spool.job()["output_problems"][0]


@pytest.mark.parametrize(
    ("mode", "text", "work"), [("a", did(2), 2), ("w", did(1, 1), 2), ("w", did(4, 4, 4), 12)]
)
def test_a_log_that_is_read_after_the_job_begins_where_the_job_did(tmp_path, mode, text, work):
    log, spool = tmp_path / "log", SpoolFolder(str(tmp_path))
    log.write_text(did(1, 1))
    os.utime(log, (1, 1))
    spool.create({"work_from": str(log), "work_pattern": PATTERN, "log_marks": log_marks(str(log))})
    with open(log, mode) as file:
        file.write(text)
    note_work_in_log(spool)
    assert work_noted(spool, is_sum=True) == work


def test_what_standard_error_repeats_counts_once(tmp_path):
    spool = SpoolFolder(str(tmp_path))
    lines = PrintedLines(spool, Options(work_pattern=PATTERN, phases={name: f"^{name}" for name in "abc"}))
    for source, data in (STDOUT, b"a\nb\ndid 5\n"), (STDERR, b"a\nb\ndid 5\nc\n"):
        lines.add(source, data, time.time_ns())
    lines.finish()
    assert ([start["name"] for start in spool.job()["phase_starts"]], work_noted(spool)) == (
        ["a", "b", "c"],
        5,
    )


def test_the_time_after_the_last_allowed_start_is_a_phase_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(printed_lines, "MOST_STARTS", 3)
    lines = PrintedLines(spool := SpoolFolder(str(tmp_path)), Options(phases={"a": "^a", "b": "^b"}))
    lines.add(STDOUT, b"a\nb\n" * 3, time.time_ns())
    lines.finish()
    assert [start["name"] for start in spool.job()["phase_starts"]] == ["a", "b", "a", "(not watched)"]


def test_a_file_is_caught_up_after_two_million_lines(tmp_path):
    spool = SpoolFolder(str(tmp_path))
    with open(tmp_path / "log", "wb", buffering=0) as log:
        tap = Tap(spool, Options(work_pattern=PATTERN, phases={"a": "^setup", "b": "^solve"}), log.fileno())
        log.write(b"setup\n" + b"123456\n" * 2_000_000 + b"solve\ndid 5000\n")
        tap.stop()
        tap.reap()
    assert ([start["name"] for start in spool.job()["phase_starts"]], work_noted(spool)) == (["a", "b"], 5000)
