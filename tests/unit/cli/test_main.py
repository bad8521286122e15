import shutil

import pytest

from support.jobs import ROOT
from support.repeats import as_json, command


@pytest.fixture(autouse=True)
def _with_broken_recording_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.toml").write_text("[defaults]\nno_such_option = 1\n")
    monkeypatch.setenv("HPCENERGY_CONFIG", "site.toml")


@pytest.mark.parametrize("folder", ["study", "run", "exec", "doctor", "roofline"])
def test_a_folder_that_is_named_like_a_command_is_a_folder(folder, tmp_path, capsys):
    (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "tests/data/job-v1.h5", folder)
    assert as_json(capsys, "scaling", folder)["points"][0]["files"] == [f"{folder}/job-v1.h5"]


def test_a_command_that_records_does_read_those_settings(capsys):
    assert "no_such_option" in command(capsys, "doctor", status=2).err
