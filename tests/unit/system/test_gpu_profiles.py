"""Which files in a folder of profiles are read."""

import json
import sys
from pathlib import Path

import pytest

from hpcenergy.errors import Error
from hpcenergy.system import profiles
from support.jobs import ROOT

EXAMPLE = json.loads((ROOT / "tests/data/profile-v1.json").read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    (folder := tmp_path / "hpcenergy/profiles").mkdir(parents=True)
    return folder


def profile(model, **changes):
    return EXAMPLE | {"model": model, **changes}


def write(path, model):
    path.write_text(json.dumps(profile(model)))


@pytest.mark.parametrize(
    "name",
    [
        "site.a100.json",
        "rtx.4090.json",
        "site.80.json",
        "site.0123456789ab.json",
        "big-gpu.a100.json",
        "big-gpu.0.json",
        "big-gpu.v2.1.json",
    ],
)
def test_a_profile_is_read_whatever_dots_its_name_has(folder, name):
    write(folder / "site.json", "Small GPU")
    write(folder / name, "Big GPU")
    assert {"Small GPU", "Big GPU"} <= profiles.GPU_FILES.load().keys()


def test_what_save_set_aside_stays_unread_after_the_newest_is_deleted(folder):
    for date in ("first", "second", "third"):
        newest, _ = profiles.GPU_FILES.save(profile("Big GPU", date=date))
    assert {path.name for path in folder.iterdir()} == {"big-gpu.json", "big-gpu.1.json", "big-gpu.2.json"}
    assert profiles.GPU_FILES.load()["Big GPU"]["date"] == "third"
    Path(newest).unlink()
    assert "Big GPU" not in profiles.GPU_FILES.load()


def test_a_profile_that_a_killed_save_left_half_renamed_stays_unread(folder):
    write(folder / "big-gpu.0123456789ab.json", "Big GPU")
    assert "Big GPU" not in profiles.GPU_FILES.load()


def test_a_file_that_a_save_renames_during_the_listing_stops_no_launch(folder, monkeypatch):
    monkeypatch.setattr("glob.glob", lambda _: [str(folder / "big-gpu.0123456789ab.json")])
    assert profiles.GPU_FILES.load() == {}


def test_a_damaged_profile_that_save_replaced_stops_no_launch(folder):
    (folder / "big-gpu.json").write_text("{")
    profiles.GPU_FILES.save(profile("Big GPU"))
    assert (folder / "big-gpu.1.json").read_text() == "{"
    assert "Big GPU" in profiles.GPU_FILES.load()


@pytest.mark.parametrize("name", ["rtx.4090.json", "site.a100.json"])
def test_any_other_damaged_profile_is_named(folder, name):
    write(folder / "site.json", "Small GPU")
    (folder / name).write_text("{")
    with pytest.raises(Error, match=f"{name} is not valid JSON"):
        profiles.GPU_FILES.load()
