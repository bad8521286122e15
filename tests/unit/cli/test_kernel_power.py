"""Replayed powers as the commands show them, and files that do not fit each other."""

import csv
import io
import json
import re

import pytest

from hpcenergy.cli.main import run
from support.jobs import ROOT
from support.replayed_jobs import CYCLE, replayed, undisturbed
from support.synthetic import gpu, one_rank, steady

CHEAPER = CYCLE | {"solve/hot": (0.5, 400)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    other_gpu = undisturbed()
    other_gpu.nodes[0].sensors[0].sensor.name = "H100"
    jobs = {
        "replay": replayed(),
        "job": undisturbed(),
        "cheaper-replay": replayed(CHEAPER),
        "cheaper": undisturbed(CHEAPER),
        "capped": replayed(CYCLE | {"solve/hot": (0.5, 699)}),
        "rejected": replayed(repeats={"solve/hot": (0.01, 130)}),
        "untraced": one_rank(5, gpu(power=steady(300, 5))),
        "other-kernels": undisturbed({"solve/else": (0.5, 300)}),
        "other-gpu": other_gpu,
    }
    path = tmp_path_factory.mktemp("replays")
    for name, job in jobs.items():
        job.write(path / f"{name}.h5")
    return path


@pytest.fixture
def printed(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def of(line, status=0):
        assert run(line.split()) == status
        return capsys.readouterr()[status != 0]

    return of


@pytest.mark.parametrize("files", ["replay.h5", "job.h5 --kernel-power replay.h5"])
def test_the_summary_gives_watts_and_energy_per_call_and_the_agreement(printed, files):
    text = printed(f"summarize {files}")
    assert re.search(r"^hot .* (59\d|60\d) W +(29\d|30\d) mJ +replay", text, re.M)
    assert re.search(r"predict 46\d W for the loop, and 46\d W was measured", " ".join(text.split()))
    hot, *_ = csv.DictReader(io.StringIO(printed(f"summarize {files} --kernels --format csv")))
    assert (float(hot["joules_per_call"]), hot["resolution"]) == (pytest.approx(0.3, rel=0.01), "replayed")


@pytest.mark.parametrize(("name", "is_above"), [("train", True), ("flow", False)])
def test_a_power_above_the_gpu_s_limit_is_explained(printed, name, is_above):
    text = " ".join(printed(f"summarize {ROOT}/tests/data/h100-replays/{name}.h5 -v").split())
    assert ("more than the GPU's limit of 700 W" in text) == is_above


def test_shares_say_when_they_leave_out_the_replays(printed):
    text = " ".join(printed(f"summarize {ROOT}/tests/data/h100-replays/flow.h5").split())
    assert "ibm_rbgs, with 14% of the GPU energy without the replays." in text
    applied = " ".join(printed("summarize job.h5 --kernel-power replay.h5").split())
    assert "of the GPU energy." in applied
    assert "without the replays" not in applied


def test_a_capped_and_a_rejected_replay_are_explained(printed):
    assert "hot [cap]" in printed("summarize capped.h5")
    assert "- hot: Its replay was rejected: a repeat took 10.0 us" in printed("summarize rejected.h5 -v")


@pytest.mark.parametrize(
    ("job", "powers", "cause"),
    [
        ("job", "missing", "cannot read missing.h5"),
        ("replay", "job", "job.h5 was not recorded with --replay"),
        ("job", "rejected", "no replay in rejected.h5 gave a power"),
        ("untraced", "replay", "record it with --kernels"),
        ("other-gpu", "replay", "was replayed on H200"),
        ("other-kernels", "replay", "replay the same program at the same size"),
    ],
)
def test_files_that_do_not_fit_are_refused_in_one_line(printed, job, powers, cause):
    [line] = printed(f"summarize {job}.h5 --kernel-power {powers}.h5", status=2).splitlines()
    assert cause in line


@pytest.mark.parametrize(
    "files",
    [
        "replay.h5 cheaper-replay.h5",
        "job.h5 cheaper.h5 --kernel-power replay.h5 --kernel-power cheaper-replay.h5",
    ],
)
def test_compare_shows_which_kernel_became_cheaper(printed, files):
    kernels = json.loads(printed(f"compare {files} --format json"))["groups"][1]["kernels"]
    changes = {one["name"]: one["change"] for one in kernels}
    assert changes["hot"]["value"] == pytest.approx(-1 / 3, abs=0.01)
    assert changes["hot"]["high"] < 0 < changes["cool"]["high"]
    assert changes["hot"]["verdict"] != changes["cool"]["verdict"] == changes["warm"]["verdict"]
    assert re.search(r"hot +(\d+ mJ +)+-3[234]\.\d%", printed(f"compare {files}"))
    assert ",hot," in printed(f"compare {files} --format csv")


def test_compare_takes_one_replay_or_one_for_each_group(printed):
    assert "--kernel-power" in printed(
        "compare job.h5 cheaper.h5" + " --kernel-power replay.h5" * 3, status=2
    )


def test_the_report_has_the_powers_and_perfetto_the_pauses(printed, folder):
    printed("report job.h5 --kernel-power replay.h5 -o job.html")
    assert "Replays give the power of 100%" in (folder / "job.html").read_text()
    printed("export replay.h5 -o replay.json")
    events = json.loads((folder / "replay.json").read_text())["traceEvents"]
    assert {f"replay of {name}" for name in ("hot", "cool", "warm")} <= {one.get("name") for one in events}
