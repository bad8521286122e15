"""The logs of nvidia-smi."""

import pytest

import hpcenergy
from support.repeats import command

HEADER = "timestamp, index, name, power.draw [W], utilization.gpu [%]\n"


def log(unit=" W", missing=()):
    """Two GPUs, at 300 and 100 W, for 10 s."""
    rows = [
        f"2026/03/01 12:00:{n / 2:06.3f}, {gpu}, NVIDIA H100, "
        f"{'[N/A]' if n in missing else f'{watts:.2f}{unit}'}, [N/A]\n"
        for n in range(21)
        for gpu, watts in enumerate([300, 100])
    ]
    return HEADER + "".join(rows)


@pytest.fixture
def imported(tmp_path, capsys):
    def run(text, status=0):
        (tmp_path / "gpu.csv").write_text(text)
        told = command(capsys, "import", tmp_path / "gpu.csv", "-o", tmp_path / "job.h5", status=status).err
        return told if status else hpcenergy.load(tmp_path / "job.h5").summary()

    return run


@pytest.mark.parametrize(
    "text",
    [log(), log(""), log(missing=[7]), log() + "2026/03/01 12:00:10.500, 0, NVIDIA H100, 3", log() + HEADER],
    ids=["units", "nounits", "not available", "killed", "header again"],
)
def test_each_form_gives_the_known_energy(imported, text):
    summary = imported(text)
    assert [one["joules"]["value"] for one in summary["sensors"]] == pytest.approx([3000, 1000])
    assert (summary["job"]["hardware"], summary["energy"]["cpu"]) == (["NVIDIA H100"], None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (log().removeprefix(HEADER), "no CSV header"),
        (log(missing=range(21)), "no power reading"),
        ("index, power.draw [W]\n0, 300 W\n", "no column timestamp"),
        (log().replace("power.draw", "power.limit"), "no column power.draw"),
        (log().replace("2026/03/01 12:00:01.000", "00:01.0"), "line 6"),
    ],
    ids=["header", "power", "time", "column", "stamp"],
)
def test_what_cannot_be_read_is_named(imported, text, cause):
    [line] = imported(text, 2).splitlines()
    assert cause in line
