"""The JSON that the first release printed for the files in tests/data, against what is printed now."""

import gzip
import json

import pytest

from hpcenergy.cli.main import run
from support.jobs import ROOT

DATA = ROOT / "tests/data"
with gzip.open(DATA / "golden-v1.json.gz") as file:
    GOLDEN = json.load(file)


def near(number):
    """The last digits of a fit depend on the machine's linear algebra."""
    return pytest.approx(number, rel=1e-6, abs=1e-9)


def differences(released, now, path=""):
    """The paths at which ``now`` lacks or changes something. It may have more keys."""
    if isinstance(released, dict) and isinstance(now, dict):
        for key, value in released.items():
            yield from differences(value, now[key], f"{path}/{key}") if key in now else [f"{path}/{key}"]
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        for number, pair in enumerate(zip(released, now, strict=True)):
            yield from differences(*pair, f"{path}/{number}")
    elif type(released) is not type(now) or released != (near(now) if isinstance(now, float) else now):
        yield f"{path}: {released!r:.200} is now {now!r:.200}"


@pytest.mark.parametrize("command", GOLDEN)
def test_a_command_prints_what_the_release_did(command, capsys, monkeypatch):
    monkeypatch.chdir(DATA)
    run([*command.split(), "--format", "json"])
    assert list(differences(GOLDEN[command], json.loads(capsys.readouterr().out))) == []


def test_the_check_sees_a_lost_key_a_changed_number_and_a_changed_type():
    released = {"a": 1.0, "b": [1, 2], "c": 1, "d": None}
    assert len(list(differences(released, {"a": 1.0001, "b": [1], "c": 1.0, "e": None}))) == 4
