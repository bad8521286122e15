"""Every number that the commands print for the real recordings in tests/data.

A change that moves one gives its reason in the commit: python -m pytest --write-golden -k golden
"""

import gzip
import json

import pytest

from hpcenergy.cli.main import run
from support.jobs import ROOT

DATA = ROOT / "tests/data"
FILE = DATA / "golden.json.gz"
GOLDEN = json.loads(gzip.decompress(FILE.read_bytes()))


def near(number):
    """The last digits of a fit depend on the machine's linear algebra."""
    return pytest.approx(number, rel=1e-6, abs=1e-9)


def differences(pinned, now, path=""):
    """The paths at which ``now`` lacks or changes something. It may have more keys."""
    if isinstance(pinned, dict) and isinstance(now, dict):
        for key, value in pinned.items():
            yield from differences(value, now[key], f"{path}/{key}") if key in now else [f"{path}/{key}"]
    elif isinstance(pinned, list) and isinstance(now, list) and len(pinned) == len(now):
        for number, pair in enumerate(zip(pinned, now, strict=True)):
            yield from differences(*pair, f"{path}/{number}")
    elif type(pinned) is not type(now) or pinned != (near(now) if isinstance(now, float) else now):
        yield f"{path}: {pinned!r:.200} is now {now!r:.200}"


def without_words(printed):
    """Messages are for people, and may be reworded. Their codes may not."""
    if isinstance(printed, dict):
        return {key: "" if key == "message" else without_words(value) for key, value in printed.items()}
    return list(map(without_words, printed)) if isinstance(printed, list) else printed


@pytest.mark.parametrize("command", GOLDEN)
def test_a_command_prints_the_golden_numbers(command, capsys, monkeypatch, request):
    monkeypatch.chdir(DATA)
    run([*command.split(), "--format", "json"])
    printed = without_words(json.loads(capsys.readouterr().out))
    found = list(differences(GOLDEN[command], printed))
    if found and request.config.getoption("--write-golden"):
        GOLDEN[command] = printed
        FILE.write_bytes(gzip.compress(json.dumps(GOLDEN).encode(), mtime=0))
    else:
        assert found == []


def test_every_recording_is_pinned():
    named = {word for command in GOLDEN for word in command.split()}
    assert {str(path.relative_to(DATA)) for path in DATA.rglob("*.h5")} - named == set()


def test_the_check_sees_a_lost_key_a_changed_number_and_a_changed_type():
    pinned = {"a": 1.0, "b": [1, 2], "c": 1, "d": None}
    assert len(list(differences(pinned, {"a": 1.0001, "b": [1], "c": 1.0, "e": None}))) == 4
