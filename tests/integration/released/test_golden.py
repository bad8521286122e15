"""The JSON that the first release printed for the files in tests/data, against what is printed now."""

import gzip
import json
import re

import pytest

from hpcenergy.cli.main import run
from support.jobs import ROOT

DATA = ROOT / "tests/data"
with gzip.open(DATA / "golden-v1.json.gz") as file:
    GOLDEN = json.load(file)

#: The release fitted one power to each region, so a slow first call or a ramp inside a call could put
#: its neighbours far outside their ranges. Mending that changed how a GPU's energy is divided among
#: regions, and nothing else. Only a changed value is let through here (": " follows it), not a lost key.
_FIGURE = r"(value|low|high|resolution|quartiles/\d): "
REFITTED = re.compile(
    rf"/(regions/\d+/(self_)?energy|outside_regions)/(gpu|total)/{_FIGURE}"
    rf"|/groups/\d+/regions/\d+/(joules|watts)/{_FIGURE}"
    r"|/regions/\d+/advice"
)
REFITTED_WITH_ONE_REGION = re.compile(rf"/efficiency/per_kilojoule/{_FIGURE}")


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


def without_words(printed):
    """Messages are for people, and may be reworded. Their codes may not."""
    if isinstance(printed, dict):
        return {key: "" if key == "message" else without_words(value) for key, value in printed.items()}
    return list(map(without_words, printed)) if isinstance(printed, list) else printed


def without_unresolved_warnings(printed):
    return printed | {"warnings": [w for w in printed["warnings"] if w["code"] != "unresolved"]}


def differences_outside_the_fit(command, released, now):
    """Every file here has a fit, unless its GPU is left out."""
    released, now = without_words(released), without_words(now)
    if "--gpus none" in command:
        return list(differences(released, now))
    exempt = [REFITTED, REFITTED_WITH_ONE_REGION] if "--region" in command else [REFITTED]
    if command.startswith("summarize"):
        released, now = without_unresolved_warnings(released), without_unresolved_warnings(now)
    return [found for found in differences(released, now) if not any(rule.match(found) for rule in exempt)]


@pytest.mark.parametrize("command", GOLDEN)
def test_a_command_prints_what_the_release_did(command, capsys, monkeypatch):
    monkeypatch.chdir(DATA)
    run([*command.split(), "--format", "json"])
    assert differences_outside_the_fit(command, GOLDEN[command], json.loads(capsys.readouterr().out)) == []


def test_totals_calls_times_and_other_domains_are_not_exempt():
    def printed(number):
        energy = {"gpu": {"value": number}, "cpu": {"value": number}}
        regions = [{"calls": number, "seconds": number, "energy": energy}]
        return {"energy": energy, "regions": regions, "warnings": []}

    found = differences_outside_the_fit("summarize", printed(1.0), printed(2.0))
    assert [difference.split(":")[0] for difference in found] == [
        "/energy/gpu/value",
        "/energy/cpu/value",
        "/regions/0/calls",
        "/regions/0/seconds",
        "/regions/0/energy/cpu/value",
    ]


def test_the_check_sees_a_lost_key_a_changed_number_and_a_changed_type():
    released = {"a": 1.0, "b": [1, 2], "c": 1, "d": None}
    assert len(list(differences(released, {"a": 1.0001, "b": [1], "c": 1.0, "e": None}))) == 4
