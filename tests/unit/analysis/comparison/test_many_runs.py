"""Which runs are repeats, what they are set against, and how sentences, plots and papers show that."""

import re
import shutil
from pathlib import Path

import pytest

import hpcenergy
from hpcenergy.analysis.comparison.compare import compare
from hpcenergy.analysis.comparison.scaling import scaling
from hpcenergy.render.report import files
from hpcenergy.render.report.compare_page import compare_page
from hpcenergy.render.report.study_page import study_page
from hpcenergy.render.text import compare_table, scaling_table
from hpcenergy.render.text.grids import as_latex
from support.jobs import codes
from support.repeats import as_json, command, compare_text, noisy, ran, recording, run
from support.synthetic import Recording, estimate


def of(runs, line="./solver", folder="", provenance=None, **job):
    for one in runs:
        one.summary["job"] |= {"command": line, **job}
        one.summary["provenance"] = provenance
    return [one._replace(folder=folder) for one in runs]


def rows(result):
    return [(scaling_table.series_of(one), one["ranks"], one["runs"]) for one in result["points"]]


def words(text):
    return " ".join(text.split())


def plot(page, name):
    return next(one for one in page.plots if one.name == name)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("old", "new"):
        Path(name).mkdir()


def test_files_that_were_moved_aside_links_and_copies_are_no_further_runs(here):
    for name, seconds in (("old/a", 4), ("new/job.1", 9), ("new/job", 2), ("new/mesh", 2), ("new/mesh.2", 2)):
        output = "/runs/job.h5" if "job" in name else f"/{name}.h5"
        recording(seconds, run=name, output=output).write(f"{name}.h5")
    Path("new/a-link.h5").symlink_to("job.h5")
    shutil.copy("new/mesh.h5", "new/z-copy.h5")
    shutil.copy("old/a.h5", "new/from-old.h5")
    result = hpcenergy.compare("old", "new")
    assert sorted(result["groups"][1]["files"]) == ["new/job.h5", "new/mesh.2.h5", "new/mesh.h5"]
    assert "superseded" in codes(result)
    assert len(hpcenergy.load_runs("new/job.h5", "new/job.1.h5")) == 2


def test_two_studies_are_set_against_each_other_size_by_size(here, capsys):
    for folder, times in (("old", {1: 8, 2: 5, 4: 4}), ("new", {1: 4, 2: 6})):
        for gpus, seconds in times.items():
            for n in range(3):
                made = recording(seconds + n / 1000, gpus, provenance=ran(("input", "si.in", folder)))
                made.write(f"{folder}/{gpus}-{n}.h5")
    result = as_json(capsys, "compare", "old", "new", "--fail-above", 5, status=1)
    assert [(one["name"], one["against"], one["runs"]) for one in result["groups"]] == [
        ("old on 1 GPU", None, 3), ("new on 1 GPU", 0, 3),
        ("old on 2 GPUs", None, 3), ("new on 2 GPUs", 2, 3),
    ]  # fmt: skip
    expected = pytest.approx([-0.5, 0.2], abs=0.001)
    assert [one["change"]["joules"]["value"] for one in result["groups"][1::2]] == expected
    assert [one["outcome"] for one in result["check"]["groups"]] == ["pass", "regression"]
    assert "left out (old on 4 GPUs)" in words(text := compare_text(result))
    assert "The runs differ in the input si.in." in text

    result = as_json(capsys, "scaling", "old", "new")
    assert rows(result) == [("old", 1, 3), ("old", 2, 3), ("old", 4, 3), ("new", 1, 3), ("new", 2, 3)]
    assert [one["joules_change"]["value"] for one in result["points"][3:]] == expected


def test_a_variant_is_set_against_the_same_variant_of_the_first_folder():
    def study(time):
        return [*of(noisy(3, time), label="plain"), *of(noisy(3, time / 2), label="fused")]

    groups = compare([("old", study(1)), ("new", study(0.8))])["groups"]
    assert [(one["name"], one["against"]) for one in groups] == [
        ("old plain", None), ("new plain", 0), ("old fused", None), ("new fused", 2),
    ]  # fmt: skip


def test_a_path_that_shares_no_size_with_the_first_is_still_compared():
    groups = compare([("a", noisy(3)), ("b", noisy(3)), ("wide", noisy(3, gpus=2))])["groups"]
    assert [(one["name"], one["against"]) for one in groups] == [("a", None), ("b", 0), ("wide", 0)]


def test_a_folder_for_each_size_or_for_each_run_is_one_series():
    sizes = [*of(noisy(2), folder="n1"), *of(noisy(2, gpus=2), folder="n2")]
    assert rows(scaling(sizes)) == [("", 1, 2), ("", 2, 2)]
    assert rows(scaling([one._replace(folder=one.name) for one in noisy(3)])) == [("", 1, 3)]


def test_unlike_programs_are_no_repeats_and_no_scaling():
    lines = ["python a.py", "python b.py", "./solver -n 1", "./solver -n 20"]
    result = scaling([*(one for line in lines for one in of(noisy(2), line)), *of([run(gpus=2)], "lmp")])
    assert rows(result) == [
        ("a.py", 1, 2), ("b.py", 1, 2), ("lmp", 2, 1), ("solver -n 1", 1, 2), ("solver -n 20", 1, 2),
    ]  # fmt: skip
    assert "scaling" not in scaling_table.text(result) + " ".join(study_page(result, "runs").facts)


def test_runs_that_differ_in_a_seed_a_log_or_their_devices_are_repeats():
    runs = [
        of(
            [one],
            f"./solver --seed={n} -log run{n}",
            provenance=ran(variables={"CUDA_VISIBLE_DEVICES": str(n)}),
        )[0]
        for n, one in enumerate(noisy(3))
    ]
    assert rows(scaling(runs)) == [("", 1, 3)]


@pytest.mark.parametrize(("growth", "runs"), [(1.01, [3]), (2, [1, 1, 1])])
def test_labelled_runs_with_their_own_arguments_are_repeats_only_if_their_times_are_alike(growth, runs):
    given = [of([run(time=growth**n)], f"./solver {n}", label="a")[0] for n in range(3)]
    assert [one["runs"] for one in scaling(given)["points"]] == runs


@pytest.mark.parametrize(
    ("before", "after", "names", "difference"),
    [
        (
            ran(("program", "a/s", "1")),
            ran(("program", "b/s", "2")),
            ["version 1", "version 2"],
            "the build of s",
        ),
        (
            ran(),
            ran(variables={"OMP_PLACES": "cores"}),
            ["solver", "solver OMP_PLACES=cores"],
            "the variables (none, then OMP_PLACES=cores)",
        ),
    ],
)
def test_builds_and_variables_that_share_a_folder_are_kept_apart(before, after, names, difference):
    runs = [*of(noisy(3), provenance=before), *of(noisy(3, 2), provenance=after, begin_epoch_seconds=9)]
    assert rows(scaling(runs)) == [(name, 1, 3) for name in names]
    assert compare([("both", runs)])["groups"][1]["differences"] == [difference]
    assert rows(scaling([*runs[:3], run()])) == [("", 1, 4)]


def test_where_work_differs_every_sentence_card_and_legend_says_per_unit_of_work():
    small, big = (
        of(noisy(4, noise=0), label="small", work=1),
        of(noisy(4, 5.6, noise=0), label="big", work=16),
    )
    huge = of(noisy(4, 20, noise=0), label="huge", work=32)
    scaled, compared = scaling(small + big + huge), compare([("sweep", small + big + huge)])
    assert compared["groups"][1]["change"]["joules"]["value"] == pytest.approx(4.6)
    for page in (study_page(scaled, "sweep"), compare_page(compared, [small, big, huge])):
        assert re.match(
            r"big( on 1 GPU)? uses 65(\.0)?% less energy per unit of work than small", page.lead[0]
        )
        assert all("per unit of work" in card.name for card in page.headlines)
        points = plot(page, "trade-off").data["trade_offs"]
        assert [one["value"] for one in points] == [3.2, 1.12, 2]
        assert points[0]["kind"].endswith("per unit of work")
    assert "A change is per unit of work" in words(scaling_table.text(scaled))
    assert "per unit of work" not in scaling_table.text(scaling(small + of(noisy(4), label="b", work=1)))


def test_the_first_sentence_says_that_all_of_the_energy_is_estimated(here, capsys):
    for folder, seconds in (("old", 4), ("new", 2)):
        made = Recording()
        made.node([made.rank(0, 0, seconds)], [estimate(50, 100, 150, seconds)]).write(f"{folder}/job.h5")
    for name in ("compare", "scaling"):
        assert (
            "less estimated energy than old" in words(command(capsys, name, "old", "new").out).split(". ")[0]
        )


def test_plots_of_few_noisy_runs_show_what_the_table_says():
    wild = [run(time=time, job={"label": "wild", "work": 1}) for time in (0.5, 2.5)]
    result = scaling([*of(noisy(3), label="best", work=1), *wild, *of(noisy(3, 3), label="slow", work=1)])
    page = study_page(result, "runs")
    points = plot(page, "trade-off").data["trade_offs"]
    assert [one["kind"].split()[0] for one in points] == ["best", "not", "beaten"]
    assert [one["beaten"] for one in result["points"]] == [False, False, True]
    assert [one.get("is_open") for one in points] == [None, True, None]
    assert points[1]["value"] < points[1]["high"] < 5 * points[2]["value"]

    result = scaling([run(job={"work": 1}), run(gpus=2, job={"work": 1})])
    result["points"][0]["per_kilojoule"]["high"] = None
    unbounded = plot(study_page(result, "runs"), "energy").data["energy1"][0]
    assert unbounded["is_open"]
    assert unbounded["high"] > unbounded["value"]


def test_round_off_gets_no_axis_of_its_own():
    old, new = noisy(3, noise=0), noisy(3, power=1 + 1e-14, noise=0)
    page = compare_page(compare([("old", old), ("new", new)]), [old, new])
    ticks = re.findall(r">([^<>]*\d[^<>]*)</text>", files.image(page, ".svg", "change").decode())
    assert "0.5" in ticks
    assert not any("e" in tick or "000" in tick for tick in ticks)


def test_a_papers_table_is_one_table_with_plain_numbers_and_its_legend():
    runs = [*noisy(2, 0.01, noise=0.2, cpu_watts=None), *noisy(2, 0.007, noise=0.2, gpus=2, cpu_watts=None)]
    result = scaling(of(runs, label="a long name of a series", work=1e9))
    assert all(one["energy"]["total"]["low"] > 0 for one in result["points"])
    latex = as_latex(scaling_table.blocks(result, for_paper=True))
    assert latex.count(r"\begin{tabular}") == 1
    assert not re.search(r"0\.000|\b0 to |kWh", latex)
    assert r"{$\sim$ marks what is estimated" in latex
    assert "kWh" in as_latex(scaling_table.blocks(scaling(noisy(3, 1000)), for_paper=True))


def test_a_groups_name_is_shown_whole():
    result = compare(
        [(f"/scratch/ada/strong-scaling-{name}", noisy(3, noise=0.3)) for name in ("old", "new")]
    )
    for text in (compare_text(result), as_latex(compare_table.blocks(result, for_paper=True))):
        assert "strong-scaling-old (3 runs)" in text
        assert "Regions of strong-scaling-new" in text


@pytest.mark.parametrize(("name", "key"), [("scaling", "points"), ("compare", "groups")])
def test_many_runs_get_a_footprint_and_a_methods_paragraph(here, capsys, name, key):
    recording(90).write("old/job.h5")
    recording(45).write("new/job.h5")
    found = as_json(capsys, name, "old", "new", "--pue", 1.5, "--carbon", 100)[key]
    assert [one["footprint"]["co2e_grams"]["value"] for one in found] == pytest.approx([1.2, 0.6])
    assert "CO2e" in command(capsys, name, "old", "new", "--carbon", 100).out
    text = words(command(capsys, name, "old", "new", "--methods").out)
    assert all(fact in text for fact in ("solver on 1 GPU, with 1 run of each", "NVML", "medians"))
