"""hpcenergy jobs, on jobs of known energy."""

import csv
import datetime
import io
import json
import os
import shutil
from pathlib import Path

import h5py
import pytest

import hpcenergy
from hpcenergy.analysis.comparison.jobs import Entry, _once
from hpcenergy.api import jobs as reading
from hpcenergy.api.open import StoredJob
from hpcenergy.render.report.jobs_page import jobs_page
from hpcenergy.render.text import jobs_table
from support.jobs import HPCENERGY, ROOT, codes
from support.repeats import as_json, command, ran
from support.synthetic import EPOCH_NS, Recording, estimate, gpu

HOSTILE = "=1|<b>\x1b[2J"


def write(path, start, seconds=10, watts=360, modelled=None, **job):
    begin = datetime.datetime.fromisoformat(start).timestamp() - EPOCH_NS / 1e9
    sensors = [gpu(power=([begin - 1 + n / 10 for n in range(10 * seconds + 20)], watts))] if watts else []
    if modelled:
        sensors.append(cpu := estimate(modelled / 2, modelled, modelled * 2, seconds))
        cpu.traces["load"].time_ns[:] += round(begin * 1e9)
    made = Recording(**{"run": str(path), "provenance": ran()} | job)
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    return made.node([made.rank(0, begin, begin + seconds)], sensors).write(path)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/hpcenergy/jobs.sqlite"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """1, 2 and 4 Wh, of which 1 Wh is estimated."""
    folder = tmp_path_factory.mktemp("project")
    write(folder / "a/b/c.h5", "2027-01-31T23:00", work=1e6, factors={"carbon": 100}, tags={"mesh": "fine"})
    write(folder / "a/failed/d.h5", "2027-02-01T01:00", modelled=360, exit_code=1, label=HOSTILE)
    bob = ran(user="bob", account="p1", job_name="night")
    write(folder / "e.1.h5", "2027-02-28T12:00", 40, command=["python", "train.py"], provenance=bob)
    return folder


def test_each_job_has_a_row_with_its_headline_and_the_totals_add_up(capsys, project):
    result = as_json(capsys, "jobs", project, project / "a", "--carbon", 500, "--pue", 2)
    assert result == hpcenergy.jobs(project, project / "a", carbon=500, pue=2)
    keys = "name", "user", "account", "program", "state"
    assert [(row["date"][:16], *map(row.get, keys)) for row in result["rows"]] == [
        ("2027-01-31T23:00", "c", "ada", None, "solver", "completed"),
        ("2027-02-01T01:00", HOSTILE, "ada", None, "solver", "failed"),
        ("2027-02-28T12:00", "night", "bob", "p1", "train.py", "completed"),
    ]
    for row in result["rows"]:
        assert row["joules"] == hpcenergy.load(row["file"]).summary()["energy"]["total"]
    assert result["rows"][0]["per_kilojoule"]["value"] == pytest.approx(1e6 / 3.6)
    total = result["total"]
    assert (total["kwh"]["value"], total["co2e_grams"]["value"]) == pytest.approx((0.007, 7))
    assert total["estimated_share"] == pytest.approx(1 / 7)


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("program", {"train.py": 4, "solver": 3}),
        ("user", {"bob": 4, "ada": 3}),
        ("account", {"p1": 4, None: 3}),
        ("mesh", {None: 6, "fine": 1}),
        ("tag", {None: 6, "mesh=fine": 1}),
        ("month", {"2027-01": 1, "2027-02": 6}),
        ("week", {"2027-W04": 1, "2027-W05": 2, "2027-W08": 4}),
    ],
)
def test_jobs_are_added_up_by_a_field_a_tag_or_a_period(project, by, expected):
    groups = hpcenergy.jobs(project, by=by)["groups"]
    assert [(one["keys"][by], round(one["kwh"]["value"] * 1000)) for one in groups] == list(expected.items())


@pytest.mark.parametrize(
    ("since", "until", "count"),
    [("2027-02", "2027-02", 2), (None, "2027-01-31", 1), ("2027-02-01T02:00", "2027", 1), ("2028", None, 0)],
)
def test_dates_include_their_whole_day_month_or_year(project, since, until, count):
    result = hpcenergy.jobs(project, since=since, until=until)
    assert len(result["rows"]) == count
    assert jobs_page(result, "project").lead[0].startswith(f"{count or 'No'} job")


def test_co2e_of_only_some_jobs_is_not_given_as_that_of_all(capsys, project):
    text = " ".join(command(capsys, "jobs", project).out.split())
    assert "3 jobs from 2027-01-31 to 2027-02-28 used 7.00 Wh" in text
    assert "14% of it is estimated. Those with a factor caused 100 mg of CO2e." in text
    assert "only 1 of 3 jobs" in text


def test_names_stay_text_in_every_form(capsys, project, monkeypatch):
    monkeypatch.setattr(jobs_table, "_ROWS_AT_ONCE", 2)
    for by in ([], ["--by", "name"]):
        table, markdown, latex, sheet = (
            command(capsys, "jobs", project, *by, "--format", form).out
            for form in ("table", "markdown", "latex", "csv")
        )
        assert all("night" in text and "\x1b" not in text for text in (table, markdown, latex, sheet))
        assert "<b>" not in markdown + latex
        assert [row["name"][:2] for row in csv.DictReader(io.StringIO(sheet))].count("'=") == 1
    command(capsys, "jobs", project, "-o", "jobs.html")
    assert "=1|&lt;b&gt;" in Path("jobs.html").read_text()


def test_damaged_and_foreign_files_are_named_and_copies_count_once(capsys):
    good = write("good.h5", "2027-01-01")
    shutil.copy(good, "z-copy.h5")
    os.symlink(good, "a-link.h5")
    write("early-merge.h5", "2027-01-01", 3, run=good)
    write("unmetered.h5", "2027-01-02", watts=None)
    Path("cut.h5").write_bytes(Path(good).read_bytes()[:-200])
    Path("text.h5").write_text("no")
    os.mkfifo("pipe.h5")
    os.symlink("absent", "dangling.h5")
    h5py.File("foreign.h5", "w").close()
    shutil.copytree(ROOT / "tests/data/spool-v4", "spool")
    out, err = command(capsys, "jobs", "--format", "json")
    result = json.loads(out)
    assert [row["file"] for row in result["rows"]] == ["good.h5", "unmetered.h5"]
    assert (result["rows"][1]["joules"], result["total"]["joules"]["value"]) == (None, pytest.approx(3600))
    assert {"no_energy", "copy", "unreadable", "unmerged"} <= codes(result)
    names = ["cut.h5", "text.h5", "pipe.h5", "dangling.h5", "foreign.h5", "spool"]
    assert (err.count("\n"), [name for name in names if name not in err]) == (len(names), [])


@pytest.mark.slow
def test_a_job_inside_another_recording_counts_once_and_one_beside_it_counts_too(shell):
    shell.hpcenergy(
        "-q", "-o", "outer.h5", "run", "--", HPCENERGY, "-q", "-o", "inner.h5", "run", "--", "true"
    )
    write("long.h5", "2027-01-01T10:00", 60, launcher="none")
    write("beside.h5", "2027-01-01T10:00:20", launcher="none")
    result = hpcenergy.jobs(".")
    assert sorted(row["name"] for row in result["rows"]) == ["beside", "long", "outer"]
    assert [(one["file"], one["code"]) for one in result["left_out"]] == [("inner.h5", "inside")]


def test_an_older_file_of_a_scripts_step_counts_in_the_script():
    script = {"run": "a", "begin": 0, "end": 60, "slurm_job_id": "7", "hosts": "n1", "is_nested": None}
    outer = Entry(**script, has_steps=True, boundary="", packed="", file="outer")
    step = outer._replace(run="b", begin=5, end=20, has_steps=False, file="step")
    other = step._replace(run="c", slurm_job_id="8", file="other")
    assert [one.file for one in _once([step, outer, other], [])] == ["outer", "other"]


def test_the_best_saving_is_that_of_the_first_finding():
    path = ROOT / "tests/data/h200-stacks/pyfr.h5"
    [row] = hpcenergy.jobs(path)["rows"]
    assert row["best_saving"] == hpcenergy.load(path).summary()["findings"][0]["saving"]
    assert (row["program"], row["user"], row["best_saving"]["value"] > 100) == ("pyfr", None, True)


def test_an_older_file_is_analysed_once_and_again_when_it_or_the_analysis_changes(cache, monkeypatch):
    write("current.h5", "2027-01-01")
    expected = hpcenergy.load(shutil.copy(ROOT / "tests/data/job-v1.h5", "old.h5")).summary()["energy"][
        "total"
    ]
    analysed, summary = [], StoredJob.summary
    monkeypatch.setattr(StoredJob, "summary", lambda job: analysed.append(job) or summary(job))

    def analyses():
        analysed.clear()
        assert hpcenergy.jobs(".")["rows"][0]["joules"] == expected
        return len(analysed)

    assert [analyses(), analyses()] == [1, 0]
    os.utime("old.h5", (1, 1))
    assert [analyses(), analyses()] == [1, 0]
    cache.write_bytes(b"damaged" * 1000)
    assert [analyses(), analyses()] == [1, 0]
    monkeypatch.setattr(reading, "analysis_digest", lambda: "the next release")
    assert [analyses(), analyses()] == [2, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert analyses() == 2


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("absent", "does not exist"),
        (".", "no job file"),
        ("PROJECT --by colour", "give program, user"),
        ("PROJECT --since 01/02/2027", "not a date"),
        ("PROJECT --since 2027-02-30", "not a date"),
        ("PROJECT --since 2028 --until 2027", "comes before"),
        ("PROJECT --pue 0", "--pue"),
        ("PROJECT -o jobs.txt", ".html"),
    ],
)
def test_bad_input_gets_one_line(capsys, project, words, told):
    out, err = command(capsys, "jobs", *words.replace("PROJECT", str(project)).split(), status=2)
    assert (out, err.count("\n"), told in err) == ("", 1, True)
