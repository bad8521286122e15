import csv
import io

import pytest

from hpcenergy.analysis.comparison.scaling import scaling
from hpcenergy.render.text import scaling_table
from hpcenergy.render.text.grids import as_markdown
from support.jobs import ROOT, codes
from support.repeats import as_json, command, noisy, recording, run
from support.synthetic import covers

PUBLISHED = list(csv.DictReader((ROOT / "tests/data/shock-box/shock-box.csv").read_text().splitlines()))


def values(result, key):
    return [point[key] and pytest.approx(point[key]["value"]) for point in result["points"]]


def sentences(result):
    return " ".join(scaling_table.text(result).split())


@pytest.fixture(scope="module")
def shock_box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shock-box")
    for n, row in enumerate(PUBLISHED):
        gpus, (ranks, kind, *_) = int(row["gpus"]), row["machine"].split()
        watts = [float(row[key]) for key in ("gpu_w_each", "cpu_package_w", "ram_w")]
        label = row["stage"] if gpus else f"{row['stage']} {kind}"
        job = recording(100 / float(row["mci_per_s"]), gpus, int(ranks), *watts, label=label, work=1e8)
        job.write(folder / f"{n:02}.h5")
    return folder


def test_the_published_shock_box_figures_are_reproduced(capsys, shock_box):
    points = as_json(capsys, "scaling", shock_box)["points"]
    for point, row in zip(points, PUBLISHED, strict=True):
        assert point["per_kilojoule"]["value"] / 1e6 == pytest.approx(float(row["mci_per_kj"]), rel=0.005)
        assert point["per_second"]["value"] / 1e6 == pytest.approx(float(row["mci_per_s"]))
    assert (points[3]["label"], round(100 * points[3]["parallel_efficiency"]["value"])) == (
        "copies-fixed",
        88,
    )


def test_the_table_gives_power_as_a_sum_in_80_columns(capsys, shock_box):
    text = command(capsys, "scaling", shock_box).out
    assert "180 x 2 + 170 + 20.0 = 550" in text
    assert "88%" in text
    assert all(len(line.split()) > 4 for line in text.splitlines() if line.startswith("Series"))
    assert max(map(len, text.splitlines())) <= 80


def test_a_file_named_twice_is_one_run_and_work_can_be_given(capsys, shock_box):
    file = shock_box / "00.h5"
    (point,) = as_json(capsys, "scaling", file, file, "--work", "2e8", "--work-unit", "steps")["points"]
    assert (point["runs"], point["unit"], point["per_second"]["value"]) == (1, "steps", pytest.approx(15e6))


def test_each_series_has_its_own_baseline_and_cpu_rows_scale_by_ranks():
    runs = [run(gpus=4, time=0.625), run(gpus=2), run(gpus=0, ranks=8, time=4), run(gpus=0, ranks=4, time=6)]
    result = scaling([*runs, run(gpus=4, job={"label": "other"})])
    assert values(result, "speedup") == [1, 1.6, 1, 1.5, 1]
    assert values(result, "parallel_efficiency") == [1, 0.8, 1, 0.75, 1]


def test_weak_scaling_is_detected_from_the_work_or_can_be_declared():
    detected = scaling([run(job={"work": 100}), run(gpus=2, time=1.25, job={"work": 200})])
    declared = scaling([run(), run(gpus=2, time=1.25)], weak=True)
    for result in (detected, declared):
        assert values(result, "parallel_efficiency") == [1, 0.8]
        assert (result["points"][1]["mode"], result["fastest"]["point"]) == ("weak", 1)
        assert "different_work" not in codes(result)


def test_work_that_fits_neither_kind_of_scaling_or_not_the_declared_one_is_warned_of():
    assert "different_work" in codes(scaling([run(job={"work": 1}), run(gpus=2, job={"work": 5})]))
    assert "scaling_mode" in codes(scaling([run(job={"work": 1}), run(gpus=2, job={"work": 1})], weak=True))


def test_rows_with_and_without_work_are_not_ranked():
    result = scaling([run(job={"work": 1}), run(gpus=2)])
    assert "different_work" in codes(result)
    assert "not ranked" in sentences(result)


def test_a_clear_lead_is_marked_and_a_tie_is_said():
    result = scaling(noisy(5) + noisy(5, 320 / 520, gpus=2, seed=1))
    assert result["fastest"] == {"point": 1, "verdict": "clear", "tied_with": []}
    assert result["most_frugal"]["verdict"] == "indistinguishable"
    assert "In energy, the lead over 2 GPUs is within the noise." in sentences(result)


def test_single_runs_establish_no_lead():
    result = scaling([run(), run(gpus=2, time=0.5)])
    assert result["fastest"]["verdict"] == result["most_frugal"]["verdict"] == "too_few_runs"
    assert sentences(result).count("To be sure, make 3 or more runs") == 1


def test_ranges_cover_repeats_and_measurement_and_parts_sum_to_the_total():
    (point,) = scaling(noisy(4, noise=0.05, cpu_watts=None, job={"work": 1e6}))["points"]
    assert point["seconds"]["low"] < point["seconds"]["value"] < point["seconds"]["high"]
    assert all(covers(point["energy"]["total"], joules) for joules in (2750, 3650))
    assert point["per_kilojoule"]["basis"] == point["energy_delay"]["basis"] == "mixed"
    for key in ("energy", "watts"):
        total, *parts = (one["value"] for one in point[key].values() if one)
        assert sum(parts) == pytest.approx(total)


def test_a_region_gives_its_own_time_and_energy():
    runs = [run(job={"work": 80}), run(gpus=2, job={"work": 80})]
    result = scaling(runs, region="solve")
    assert values(result, "per_second") == [10, 10]
    assert values(result, "energy_delay")[0] == 320 * 8 * 8
    assert scaling(runs, region="blink")["most_frugal"]["verdict"] == "unresolved"


def test_a_run_that_died_early_is_neither_fastest_nor_a_baseline():
    died = run(time=0.01, job={"exit_code": 1})
    result = scaling([died, run(gpus=2), run(gpus=4, time=0.5)])
    assert values(result, "speedup") == [None, 1, 2]
    assert result["fastest"]["point"] == 2
    assert "failed" in codes(result)
    died.summary["regions"].clear()
    assert len(scaling([died, run(gpus=2)], region="solve")["points"]) == 1


def test_runs_without_energy_give_only_time():
    runs = [run(job={"work": 1}), run(gpus=2, time=0.5, job={"work": 1})]
    for one in runs:
        one.summary["energy"] = one.summary["energy_as_read"] = dict.fromkeys(one.summary["energy"])
    result = scaling(runs)
    assert (values(result, "speedup"), values(result, "per_kilojoule")) == ([1, 2], [None, None])
    assert all(
        [scaling_table.text(result), scaling_table.csv(result), as_markdown(scaling_table.blocks(result))]
    )


def test_labels_stay_text_and_large_figures_fit():
    job = {"label": "=1|<b>\x1b[2J\n" + "long" * 40, "work": 1e15, "work_unit": "@[a](b)" * 9}
    result = scaling([run(time=1e3, power=1e3, gpus=gpus, cpu_watts=None, job=job) for gpus in (1, 2)])
    text, markdown = scaling_table.text(result), as_markdown(scaling_table.blocks(result))
    assert max(map(len, text.splitlines())) <= 80
    assert "~" in text
    assert "\x1b" not in text + markdown
    assert not any(markup in markdown for markup in ("<b>", "1|", "[a]"))
    row = next(csv.DictReader(io.StringIO(scaling_table.csv(result))))
    assert (row["label"][:3], row["unit"][:2], row["basis"]) == ("'=1", "'@", "mixed")
