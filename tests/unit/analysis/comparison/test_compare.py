import csv
import io
import re

import numpy as np
import pytest

from hpcenergy.analysis.comparison.compare import check, compare
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.render.text import compare_table
from hpcenergy.render.text.grids import as_markdown
from support.jobs import codes
from support.repeats import as_json, command, compare_text, noisy, recording, run
from support.synthetic import counter, covers, gpu, one_rank


def against(new, old=None, **options):
    return compare([("old", old or noisy(8, seed=9)), ("new", new)], **options)


def change(result, quantity="joules"):
    return result["groups"][1]["change"][quantity]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    for name, watts in {"old": 200, "new": 264}.items():
        (root / name).mkdir()
        for n in range(4):
            recording(5 + 0.01 * n, gpu_watts=watts, calls=[("solve", 1, 4)]).write(root / name / f"{n}.h5")
    (root / "empty").mkdir()
    return root


def test_a_planted_change_and_a_planted_block_of_slow_runs_are_recovered():
    new = noisy(64, 0.81, 0.92, seed=1)
    new[:16] = noisy(16, 0.81 * 1.5, 0.8, seed=2)
    result = against(new, noisy(64))
    old, group = result["groups"]
    assert (old["outliers"], old["change"]) == ([], None)
    assert group["outliers"] == [one.name for one in new[:16]]
    assert (group["runs"], group["without_outliers"]["runs"]) == (64, 48)
    for table in (group, group["without_outliers"]):
        assert covers(table["change"]["seconds"], -0.19)
        assert covers(table["change"]["joules"], 0.81 * 0.92 - 1)
        assert table["change"]["joules"]["high"] - table["change"]["joules"]["low"] < 0.02
    text = compare_text(result)
    assert all(words in text for words in ("With all runs", "Without outliers", "15.h5"))


def test_a_block_is_one_in_time_and_not_in_the_order_of_names():
    runs = noisy(16)
    slow = [1, 5, 9, 13]
    for n in slow:
        runs[n] = run(f"{n:02}.h5", time=1.5, begin=100 + n)
    assert against(runs)["groups"][1]["outliers"] == [f"{n:02}.h5" for n in slow]
    for n in slow:
        runs[n] = run(f"{n:02}.h5", time=1.5, begin=n)
    assert against(runs)["groups"][1]["outliers"] == []


def test_like_groups_are_said_not_to_be_told_apart():
    assert "The difference is within the noise." in compare_text(against(noisy(8))).splitlines()[0]


@pytest.mark.parametrize("count", [1, 2])
def test_too_few_runs_give_a_change_but_no_verdict(count):
    result = against(noisy(count, 2.0, noise=0))
    assert change(result)["value"] == pytest.approx(1, abs=0.05)
    assert change(result)["verdict"] == "too_few_runs"
    assert "too_few_runs" in codes(result)


def test_an_unresolved_region_gets_no_verdict_on_its_energy():
    solve, blink = against(noisy(8, power=1.3))["groups"][1]["regions"]
    assert solve["change"]["joules"]["verdict"] == "higher"
    assert blink["change"]["joules"]["verdict"] == "unresolved"
    assert check(against(noisy(8), region="blink"), 50)["outcome"] == "undecided"


def test_a_region_of_only_one_group_is_listed_without_a_change():
    new = noisy(4)
    for one in new:
        one.summary["regions"][1]["path"] = ["solve", "copy"]
    result = against(new)
    assert [region["change"]["joules"] for region in result["groups"][1]["regions"][1:]] == [None, None]
    assert "gone" in compare_text(result)


def test_an_estimate_stays_marked_and_its_range_hides_a_change_against_a_measurement():
    new = noisy(8, 1.1, cpu_watts=None)
    alike, unlike = against(new, noisy(8, seed=9, cpu_watts=None)), against(new)
    assert (change(alike)["basis"], change(alike)["verdict"]) == ("mixed", "higher")
    assert re.search(r"Energy +~[\d.]+ kJ .*\+\d", compare_text(alike))
    assert change(unlike)["verdict"] == "indistinguishable"
    assert "different_basis" in codes(unlike)


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ({"work": 5}, "different_work"),
        ({"hardware": ["H200"]}, "different_hardware"),
        ({"complete": False}, "incomplete"),
        ({"exit_code": 1}, "failed"),
        ({"perturbed": True}, "perturbed"),
    ],
)
def test_unlike_or_flawed_runs_are_warned_of_and_never_pass_the_check(job, code):
    result = against(noisy(8, 0.5, job=job))
    assert code in codes(result)
    assert check(result, 5)["outcome"] == "undecided"


def test_runs_of_different_scope_are_warned_of():
    new = [one._replace(summary=one.summary | {"scope": "node"}) for one in noisy(3)]
    assert "different_scope" in codes(against(new))


def test_a_failed_run_is_left_out_where_there_are_sound_ones():
    result = against([*noisy(3), run("died.h5", 0.01, job={"exit_code": 9})])
    assert result["groups"][1]["runs"] == 3
    assert "left out (died.h5)" in compare_text(result)


def test_runs_without_energy_give_only_time():
    new = noisy(4, 2.0)
    for one in new:
        one.summary["energy"] = one.summary["energy_as_read"] = dict.fromkeys(one.summary["energy"])
    result = against(new)
    assert (change(result), change(result, "seconds")["verdict"]) == (None, "higher")
    assert check(result, 5)["outcome"] == "undecided"
    assert all([compare_text(result), compare_table.csv(result), as_markdown(compare_table.blocks(result))])


@pytest.mark.parametrize(
    ("old", "new", "limit", "status"),
    [
        ("old", "new", 5, 1),
        ("old", "new", 30, 0),
        ("new", "old", 0, 0),
        ("old", "new", 20, 3),
        ("old/0.h5", "old/1.h5", 50, 3),
    ],
)
def test_the_exit_status_tells_a_regression_from_a_pass_and_from_doubt(
    capsys, folders, old, new, limit, status
):
    told = command(capsys, "compare", folders / old, folders / new, "--fail-above", limit, status=status).err
    assert ("cannot be judged" in told) == (status == 3)


@pytest.mark.parametrize("name", ["compare", "scaling"])
def test_a_part_of_a_region_s_name_is_reported_as_the_whole_name(capsys, folders, name):
    words = [name, folders / "old", folders / "new", "--region"]
    assert as_json(capsys, *words, "OLV") == as_json(capsys, *words, "solve")


@pytest.mark.slow
def test_the_command_gives_the_same_result_each_time(capsys, folders, shell):
    words = ["compare", folders / "old", folders / "new", "--region", "solve"]
    result = as_json(capsys, *words)
    assert change(result)["value"] == pytest.approx(0.2)
    assert result["groups"][0]["seconds"]["value"] == pytest.approx(3)
    assert shell.hpcenergy(*words, "--format", "csv").stdout == compare_table.csv(result) + "\n"


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["old"], "nothing to compare"),
        (["old", "empty"], "holds no job file"),
        (["old", "absent.h5"], "absent.h5"),
        (["old", "new", "--region", "flux"], "0.h5: the job has no region"),
        (["old", "new", "--fail-above", "nan"], "not a percentage"),
    ],
)
def test_bad_input_gets_one_line(capsys, folders, monkeypatch, words, told):
    monkeypatch.chdir(folders)
    out, err = command(capsys, "compare", *words, status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert told in err


def test_names_stay_text_and_the_table_fits():
    name = "=1|<b>\x1b[2J\n" + "long" * 40
    new = noisy(4, 3e4, 50, cpu_watts=None)
    for one in new:
        one.summary["regions"][1]["path"] = [name]
    result = compare([("old", noisy(4, 1e3, noise=0.5)), (name, new)])
    text, markdown = compare_text(result), as_markdown(compare_table.blocks(result))
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text + markdown
    assert "<b>" not in markdown
    assert "=1\\|" in markdown
    assert list(csv.DictReader(io.StringIO(compare_table.csv(result))))[-1]["path"].startswith("'=1")


def copies(summary, count):
    return [RunSummary(f"{n}.h5", summary) for n in range(count)]


def width(old, new, count, region):
    figure = change(against(copies(new, count), copies(old, count), region=region))
    return figure["high"] - figure["low"]


def polled(seconds, **fields):
    """A region of this length between idle stretches, seen through a sensor that changes every 0.1 s."""
    times = np.arange(-1, seconds + 3, 0.1)
    power = times, np.where((times > 1) & (times < 1 + seconds), 300, 90)
    calls = [("solve", 1, 1 + seconds), ("solve/blink", 2, 2.01)]
    return one_rank(seconds + 2, gpu(power=power, **fields), calls=calls).summary()


def test_the_error_at_a_regions_edges_shrinks_with_repeats_but_never_to_nothing():
    one, many, endless = (width(polled(2.7), polled(2.2), count, "solve") for count in (1, 32, 400))
    assert 0.25 * one < endless < many < 0.4 * one


def test_an_error_that_every_run_shares_does_not_shrink_with_repeats():
    old, new = polled(2.7), polled(2.2)
    assert width(old, new, 32, "blink") == pytest.approx(width(old, new, 1, "blink"))
    old, new = (polled(seconds, energy=counter(400, seconds + 2)) for seconds in (2.7, 2.2))
    assert "sensors_disagree" in codes(old)
    assert width(old, new, 32, "solve") == pytest.approx(width(old, new, 1, "solve"))
