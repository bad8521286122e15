"""hpcenergy calibrate --cpu: real loads on this machine's CPUs, with counters of known power."""

import json
import shutil

import pytest

from hpcenergy.experiments.calibration.cpu import busy_counts, curve
from support.hardware import FakeRapl, packages
from support.jobs import ROOT, watts
from support.machines import FakeNode
from support.shapes import RESULTS, assert_is

QUICKLY = ["calibrate", "--cpu", "--force", "--speed", 4]
VERSION_1 = ROOT / "tests/data/cpu-profile-v1.json"


def machine(shell, name, *zones):
    node = FakeNode(shell.folder / name).cpus(1, 2)
    shell.env |= node.env | {"XDG_CONFIG_HOME": shell.folder / "config"}
    return FakeRapl(node.root, *zones)


def install(shell, text):
    folder = shell.folder / "config/hpcenergy/profiles/cpu"
    folder.mkdir(parents=True)
    (folder / "site.json").write_text(text)


@pytest.mark.parametrize("ram_watts", [11, None])
def test_what_one_user_measured_serves_jobs_that_cannot_read_the_counters(shell, ram_watts):
    with machine(shell, "open", *packages(77, ram_watts)):
        printed = shell.hpcenergy(*QUICKLY, "--format", "json").stdout
    profile = assert_is(json.loads(printed), RESULTS["calibrate --cpu"])
    assert {one["work"] for one in profile["measurements"]} == {"idle", "waiting", "memory", "arithmetic"}
    assert (profile["package"]["load"], bool(profile["ram"])) == ([0, 0.5, 1], bool(ram_watts))

    machine(shell, "closed", *packages(77, ram_watts, root_only=True))
    summary = shell.record("run", "--", "sleep", 0.5)
    package = summary["energy"]["cpu"]
    assert (watts(summary, "cpu"), package["basis"]) == (pytest.approx(77, rel=0.1), "estimated")
    assert package["high"] / package["low"] < 1.8
    assert sum("calibration of" in one["message"] for one in summary["warnings"]) == (2 if ram_watts else 1)

    # The job file has the curve that it was recorded with.
    shutil.rmtree(shell.folder / "config")
    assert shell.summary("job.h5", "--scope", "node")["energy"]["cpu"] == package


@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}"])
def test_a_profile_of_version_1_is_used(shell, space):
    machine(shell, "closed")
    install(shell, VERSION_1.read_text().replace("AMD ", "AMD" + space))
    assert watts(shell.record("run", "--", "true"), "cpu") == pytest.approx(77, rel=0.05)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"package": {"load": [0, 1], "value": [5], "low": [4], "high": [6]}}, "no valid package"),
        ({"ram": {"load": [1, 0], "value": [5, 5], "low": [4, 4], "high": [6, 6]}}, "no valid ram"),
        ({"format_version": "1"}, "format version '1'"),
        ({"threads": "many"}, "no valid threads"),
    ],
)
def test_a_damaged_profile_is_named_before_the_launch(shell, change, says):
    machine(shell, "closed")
    install(shell, json.dumps(json.loads(VERSION_1.read_text()) | change))
    line = shell.refused("run", "--", "true")
    assert all(words in line for words in ("site.json", says, "calibrate --cpu"))


@pytest.mark.parametrize(
    ("zones", "says"),
    [
        ([], "no power counter"),
        (packages(77, root_only=True), "chmod"),
        (packages(77, frozen=True), "no usable readings"),
    ],
)
def test_without_a_working_counter_nothing_is_saved(shell, zones, says):
    machine(shell, "sys", *zones)
    assert says in shell.hpcenergy(*QUICKLY[:-1], 20, status=2).stderr.splitlines()[-1]
    assert not list(shell.folder.glob("config/**/*.json"))


def test_a_part_of_a_node_and_a_busy_node_are_refused(shell):
    rapl = machine(shell, "sys", *packages(77))
    with shell.start("sh", "-c", "while :; do :; done") as stranger:
        try:
            assert "--force" in shell.refused("calibrate", "--cpu")
        finally:
            stranger.kill()
    FakeNode(rapl.root).job_cpus(1)
    assert "only 1 of the 2 CPUs" in shell.refused(*QUICKLY)


def test_the_loads_go_from_one_core_to_every_thread():
    assert [busy_counts(128, 2), busy_counts(72, 1), busy_counts(1, 1)] == [
        [1, 16, 32, 64, 128],
        [1, 18, 36, 72],
        [1],
    ]


def test_a_range_holds_every_kind_of_work_with_a_margin():
    found = curve([(0, 50), (4, 100), (4, 200), (4, 180)], 4)
    assert found == {"load": [0, 1], "value": [50, 160], "low": [45, 90], "high": [55, 220]}
