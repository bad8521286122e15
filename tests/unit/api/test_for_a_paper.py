"""Windows, footprints, tags, work from logs and the Python interface, on jobs of known power."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import hpcenergy
from support.jobs import ROOT, Shell, assert_adds_up, regions
from support.repeats import as_json, command, recording
from support.synthetic import gpu, one_rank, steady

CLOCKS = {"900": (20, 100), "1200": (12, 180), "1500": (13, 300), "10000": (10, 400)}
WORK = {"work_pattern": r"did (\d+)"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """100 W for a minute, and then 400 W for two."""
    times, _ = steady(0, 180, 0.1)
    power = gpu(power=(times, np.where(times <= 60, 100.0, 400.0)))
    made = one_rank(180, power, calls=[("setup", 0, 60), ("solve", 60, 180)])
    return made.write(tmp_path_factory.mktemp("paper") / "job.h5")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for clock, (seconds, watts) in CLOCKS.items():
        for n in range(3):
            recording(seconds + n / 100, gpu_watts=watts, tags={"mhz": clock}).write(
                folder / f"{clock}-{n}.h5"
            )
            (folder / f"{clock}-{n}.log").write_text("did 1000000 cells\n")
    return folder


@pytest.mark.parametrize(
    ("words", "seconds", "joules"),
    [("--from 1m", 120, 48_000), ("--to 30", 30, 3000), ("--from -150 --to -1.5m", 60, 15_000)],
)
def test_a_window_has_the_energy_and_the_regions_of_its_time(capsys, job, words, seconds, joules):
    summary = as_json(capsys, "summarize", job, *words.split())
    assert summary["job"]["seconds"] == pytest.approx(seconds)
    assert summary["energy"]["total"]["value"] == pytest.approx(joules, rel=0.002)
    assert sum(one["seconds"] for one in regions(summary).values()) == pytest.approx(seconds)
    assert_adds_up(summary)


def test_a_footprint_has_only_the_factors_that_were_given(capsys, job):
    bare = as_json(capsys, "summarize", job)["footprint"]
    assert bare["kwh"]["value"] == pytest.approx(0.015, rel=0.002)
    assert [bare[key] for key in ("facility_kwh", "co2e_grams", "cost")] == [None] * 3
    assert "CPU" in " ".join(bare["left_out"])
    full = as_json(capsys, "summarize", job, "--pue", 1.2, "--carbon", 50, "--price", 0.25)["footprint"]
    values = [full[key]["value"] for key in ("facility_kwh", "co2e_grams", "cost")]
    assert values == pytest.approx([0.018, 0.9, 0.0045], rel=0.002)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("summarize JOB --from 100 --to 50", "--from"),
        ("summarize JOB --from 1h", "--from"),
        ("summarize JOB --to soon", "soon"),
        ("summarize JOB --carbon -5", "--carbon"),
        ("summarize JOB --pue 0.5", "--pue"),
        ("summarize JOB --price nan", "--price"),
        ("scaling SWEEP --by ghz", "they have mhz"),
        ("scaling SWEEP --work-pattern never(\\d+)", "never"),
        ("scaling SWEEP --work-pattern (\\d+) --work-from 900-0.log", "several runs"),
    ],
)
def test_bad_input_gets_one_line_with_the_cause(capsys, job, sweep, words, cause):
    filled = [{"JOB": job, "SWEEP": sweep}.get(word, word) for word in words.split()]
    [line] = command(capsys, *filled, status=2).err.splitlines()
    assert cause in line


def test_runs_group_by_a_tag_in_numeric_order_with_the_best_trade_offs(capsys, sweep):
    result = as_json(capsys, "scaling", sweep, "--by", "mhz", "--work-pattern", WORK["work_pattern"])
    assert [(one["tags"]["mhz"], one["best_trade_off"], one["work"]) for one in result["points"]] == [
        ("900", False, 1e6), ("1200", True, 1e6), ("1500", False, 1e6), ("10000", True, 1e6),
    ]  # fmt: skip
    assert hpcenergy.scaling(sweep, by="mhz", **WORK) == result
    text = command(capsys, "scaling", sweep, "--by", "mhz").out
    assert text.startswith("mhz=1200 on 1 GPU uses 18% less energy than mhz=900 (17 to 19%)")


def test_one_folder_is_compared_by_a_tag_in_python_as_by_the_command(capsys, sweep):
    result = hpcenergy.compare(sweep, by="mhz")
    assert [one["name"] for one in result["groups"]] == [f"mhz={clock}" for clock in CLOCKS]
    assert result == as_json(capsys, "compare", sweep, "--by", "mhz")
    assert r"\begin{tabular}" in command(capsys, "compare", sweep, "--by", "mhz", "--format", "latex").out


def test_runs_under_different_power_limits_are_flagged(tmp_path):
    for limit in (400, 700):
        card = gpu(power=steady(300, 10))
        card.sensor.limit_watts = limit
        one_rank(10, card).write(tmp_path / f"{limit}.h5")
    warnings = hpcenergy.compare(tmp_path / "400.h5", tmp_path / "700.h5")["warnings"]
    assert any("400 W" in one["message"] and "700 W" in one["message"] for one in warnings)


def test_columns_go_into_pandas_and_add_up(job, sweep):
    table = pd.DataFrame(hpcenergy.load_runs(sweep, **WORK).runs())
    assert table.groupby("tag_mhz").joules.min().to_dict() == pytest.approx(
        {int(clock): seconds * (watts + 120) for clock, (seconds, watts) in CLOCKS.items()}
    )
    assert list(pd.DataFrame(hpcenergy.load_runs(job).regions()).name) == ["setup", "solve"]
    assert pd.DataFrame(hpcenergy.load_runs(job).kernels()).empty
    real = hpcenergy.load([ROOT / "tests/data/euler-h100/cells4096.h5"])
    power = pd.DataFrame(real.power())
    assert set(power.basis) >= {"measured", "estimated"}
    assert power.watts @ power.seconds == pytest.approx(real.summary()["energy"]["total"]["value"])


def test_the_methods_state_the_hardware_the_sensor_and_what_is_estimated(capsys):
    text = command(capsys, "summarize", ROOT / "tests/data/euler-h100/cells4096.h5", "--methods").out
    for fact in ("H100", "driver 580", "NVML", "RAM energy was not measured", "first rank's start"):
        assert fact in " ".join(text.split())


def test_the_example_notebook_runs(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    names = {}
    for cell in json.loads((ROOT / "examples/analysis.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["largest"].name.iloc[0] == "peclet::flow::ibm_rbgs"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.slow
def test_latex_tables_compile_and_fit_a_page(capsys, tmp_path, sweep):
    odd = one_rank(10, gpu(power=steady(300, 10)), calls=[("\\input{x} $a_b$ & 5% `q` --x ~#^", 1, 9)])
    lines = [
        ["summarize", odd.write(tmp_path / "odd.h5")],
        ["summarize", ROOT / "tests/data/h100-replays/train.h5"],
        *([name, sweep, "--by", "mhz", "--work", "1e9"] for name in ("compare", "scaling")),
    ]
    tables = "\n".join(command(capsys, *line, "--format", "latex").out for line in lines)
    start = r"\documentclass{article}\setlength{\textwidth}{6.5in}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{tables}\n\\end{{document}}\n")
    log = Shell(tmp_path).run("pdflatex", "-halt-on-error", "paper.tex").stdout
    assert "Overfull \\hbox" not in log
