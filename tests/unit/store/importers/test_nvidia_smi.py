"""The logs of nvidia-smi."""

import time
import tracemalloc
from datetime import datetime, timedelta

import pytest

import hpcenergy
from hpcenergy.model import stored
from hpcenergy.store.importers import log_lines, nvidia_smi
from support.jobs import codes
from support.repeats import as_json, command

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
    def run(text, status=0, words=()):
        (tmp_path / "gpu.csv").write_text(text)
        told = command(
            capsys, "import", tmp_path / "gpu.csv", "-o", tmp_path / "job.h5", *words, status=status
        ).err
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
        (
            log().removeprefix(HEADER).replace("[N/A]", "700.00 W").replace("100.00", "300.00"),
            "2 columns look",
        ),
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


PLAIN, INDEXED = "timestamp, power.draw [W]\n", "timestamp, index, power.draw [W]\n"
NOON = datetime(2026, 5, 12, 12)
#: NOON in UTC.
NOON_SECONDS = 1_778_587_200


def rows(seconds, watts=(250,), form="{stamp}, {gpu}, {watts:.2f} W", start=NOON, apart=0.0):
    """A query at each time, whose rows are so many seconds apart."""
    return "".join(
        form.format(stamp=f"{at:%Y/%m/%d %H:%M:%S.%f}"[:-3], at=at, gpu=gpu, watts=power) + "\n"
        for second in seconds
        for gpu, power in enumerate(watts)
        for at in [start + timedelta(seconds=second + gpu * apart)]
    )


def unnamed(seconds, watts=(250,), apart=0.0):
    return rows(seconds, watts, "{stamp}, {watts:.2f} W", apart=apart)


def in_turn(*logs):
    return "".join(map("".join, zip(*(log.splitlines(keepends=True) for log in logs), strict=True)))


def figures(summary):
    """The joules, nodes, GPUs and steps."""
    job = summary["job"]
    return round(summary["energy"]["total"]["value"]), job["nodes"], job["gpus"], len(summary["steps"])


TEN, LATER = range(11), range(86_400, 86_411)
TWO = rows(TEN, (250, 150))
CARD = "{stamp}, 0, GPU-%s, {watts:.2f} W"
CARDS = "timestamp, index, uuid, power.draw [W]\n"
SHAPES = {
    "appended, no index": ("".join(PLAIN + unnamed(range(n, n + 11)) for n in (0, 14, 28)), (7500, 1, 1, 3)),
    "appended a day later": (INDEXED + rows(TEN) + INDEXED + rows(LATER), (5000, 1, 1, 2)),
    "appended out of order": (INDEXED + rows(LATER) + INDEXED + rows(TEN), (5000, 1, 1, 2)),
    "appended, other fields": (INDEXED + rows(TEN) + PLAIN + unnamed(LATER[::5]), (5000, 1, 1, 2)),
    "appended, fewer GPUs": (INDEXED + TWO + INDEXED + rows(LATER), (6500, 2, 3, 2)),
    "joined to itself": ((INDEXED + TWO) * 2, (4000, 1, 2, 1)),
    "reversed": (INDEXED + rows(TEN[::-1]), (2500, 1, 1, 1)),
    "header for each query": ("".join(INDEXED + rows([n], (250, 150)) for n in TEN), (4000, 1, 2, 1)),
    "no index, equal GPUs": (PLAIN + unnamed(TEN, (250,) * 4, 0.002), (10_006, 1, 4, 1)),
    "no index, quick": (PLAIN + unnamed([n / 50 for n in range(51)], (250, 150), 0.005), (402, 1, 2, 1)),
    "column gpu": ("timestamp,gpu,power.draw\n" + rows(TEN, (200, 200), apart=0.5), (4200, 1, 2, 1)),
    "no header": (rows(TEN, (250, 150), "{stamp}, 98 %, 512 MiB, 60, {watts:.2f} W"), (4000, 1, 2, 1)),
    "no header or units": (rows(TEN, (250.5, 149.5), "{gpu}, {stamp}, 700.00, {watts:.2f}"), (4000, 1, 2, 1)),
    "nodes in turn": (INDEXED + TWO + INDEXED + rows(TEN, (100, 100)), (6000, 2, 4, 1)),
    "nodes by card": (
        CARDS + in_turn(rows(TEN, form=CARD % "a1"), rows(TEN, (150,), CARD % "b2")),
        (4000, 2, 2, 1),
    ),
    "one card, two loggers": (
        CARDS + in_turn(rows(TEN, form=CARD % "a1"), rows([n + 0.004 for n in TEN], form=CARD % "a1")),
        (2501, 1, 1, 1),
    ),
    "nodes by name": (
        f"host, {INDEXED}" + in_turn(*(rows(TEN, form=n + ", {stamp}, 0, 250 W") for n in "ab")),
        (5000, 2, 2, 1),
    ),
    "nodes by label": (
        f"0: {INDEXED}1: {INDEXED}" + in_turn(*(rows(TEN, form=n + ": {stamp}, 0, 250 W") for n in "01")),
        (5000, 2, 2, 1),
    ),
    "torn, then a header": (INDEXED + rows(TEN)[:-7] + INDEXED + rows([11]), (2750, 1, 1, 1)),
    "torn, then a row": (INDEXED + rows(TEN)[:-7] + rows([11]), (2750, 1, 1, 1)),
    "torn, then a new line": (INDEXED + rows(TEN)[:-7] + "\n" + rows([11]), (2750, 1, 1, 1)),
    "torn, then a message": (INDEXED + rows(TEN)[:-7] + "slurmstepd: error: TIME LIMIT\n", (2250, 1, 1, 1)),
    "a row made a comment": (INDEXED + rows(TEN) + "# " + rows([11]), (2500, 1, 1, 1)),
    "rows twice, no index": (PLAIN + in_turn(unnamed(TEN), unnamed(TEN)), (2500, 1, 1, 1)),
    "messages": (
        f"+ nvidia-smi --query-gpu=timestamp,index,power.draw\n{INDEXED}{rows(range(5))}"
        f"GPU is lost, reboot, sorry\nstep 3, power draw is high\n{rows(range(5, 11))}WARNING: infoROM\n",
        (2500, 1, 1, 1),
    ),
    "a title with a time": ("Started, 2026-05-12 11:59:58\n" + INDEXED + rows(TEN), (2500, 1, 1, 1)),
    "decimal commas": (
        "index;timestamp;power.draw\n" + rows(TEN, form="0;{stamp};250.5").replace(".", ","),
        (2505, 1, 1, 1),
    ),
    "other columns fail": (
        "timestamp, serial, power.draw [W], power.draw.instant [W], temperature.gpu\n"
        + rows(TEN, form="{stamp}, [N/A], {watts} W, [N/A], [Unknown Error]"),
        (2500, 1, 1, 1),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_log_gives_its_energy_nodes_gpus_and_steps(imported, shape):
    text, expected = SHAPES[shape]
    summary = imported(text)
    assert (figures(summary), codes(summary)) == (expected, set())


@pytest.mark.parametrize("stalls", [(3, 17, 26), (9, 19, 29)], ids=["irregular", "regular"])
def test_a_stall_is_bridged_and_widens_the_range(imported, stalls):
    summary = imported(PLAIN + unnamed(n + 3 * sum(n > stall for stall in stalls) for n in range(40)))
    assert figures(summary) == (48 * 250, 1, 1, 1)
    total = summary["energy"]["total"]
    assert total["low"] < 0.85 * total["value"] < 1.15 * total["value"] < total["high"]


@pytest.mark.parametrize(("percent", "expected"), [(99, (2500, 1, 1, 1)), (0, (3200, 1, 2, 1))])
def test_a_gpu_that_rests_while_another_works_does_not_count(imported, percent, expected):
    first, second = (rows(TEN, form="{stamp}, " + rest) for rest in (f"0, 250, {percent}", "1, 70, 0"))
    summary = imported("timestamp, index, power.draw, utilization.gpu\n" + in_turn(first, second))
    assert figures(summary) == expected


@pytest.mark.parametrize(
    ("column", "model", "words", "joules"),
    [
        ("power.draw", "NVIDIA H100", [], 1700),
        ("power.draw", "NVIDIA H100", ["--response", "0,0"], 1550),
        ("power.draw", "NVIDIA A100-SXM4-40GB", [], 1550),
        ("power.draw.instant", "NVIDIA H100", [], 1550),
    ],
)
def test_only_a_mean_of_the_last_second_is_moved_back_in_time(imported, column, model, words, joules):
    # So the mean follows a step from 100 to 400 W at 1 s.
    lines = (
        rows([n / 10], [min(max(30 * n - 200, 100), 400)], "{stamp}, {watts}, " + model) for n in range(51)
    )
    summary = imported(f"timestamp, {column}, name\n" + "".join(lines), words=words)
    assert figures(summary)[0] == joules


def test_appended_runs_stay_apart_in_an_export(imported, tmp_path, capsys):
    imported(SHAPES["appended a day later"][0])
    command(capsys, "export", tmp_path / "job.h5", "--format", "trace-v1", "-o", tmp_path / "v1")
    command(capsys, "import", tmp_path / "v1", "-o", tmp_path / "back.h5")
    assert figures(hpcenergy.load(tmp_path / "back.h5").summary()) == (5000, 1, 1, 2)


def test_a_long_silence_with_no_header_is_not_filled_in_and_is_pointed_out(imported):
    summary = imported(unnamed([*TEN, *LATER]))
    assert figures(summary) == (5000, 1, 1, 2)
    assert "silent for 86,390 s" in summary["warnings"][0]["message"]


def test_a_query_that_lacks_a_row_gives_no_reading_to_the_wrong_gpu(imported):
    text = unnamed(range(5), (250, 150), 0.001) + unnamed([5], [150]) + unnamed(TEN[6:], (250, 150), 0.001)
    joules = [one["joules"]["value"] for one in imported(PLAIN + text)["sensors"]]
    assert joules == pytest.approx([2500, 1500], abs=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (INDEXED * 2 + in_turn(rows(TEN), rows([n + 0.4 for n in TEN])), "tells their nodes apart"),
        (INDEXED + in_turn(rows(TEN), rows([n + 0.01 for n in TEN])), "nodes apart"),
        (PLAIN + unnamed([n / 100 for n in TEN], (250, 150), 0.005), "no column says which is which"),
        (PLAIN + "".join(unnamed([n * 0.015], [300 + n**3 % 41]) for n in range(40)), "which is which"),
        (INDEXED + rows(TEN, form="{at:%d.%m.%Y %H:%M}, 0, 250 W"), "line 2: '12.05.2026 12:00, 0, 250 W'"),
        (INDEXED + rows(TEN).replace(".00 W", ",00 W"), "separate the cells by semicolons"),
        (INDEXED + rows([0]), "readings at two moments"),
        (PLAIN + unnamed(TEN) + rows(LATER), "line 17: the rows around it have other columns"),
    ],
    ids=[
        "nodes",
        "nodes at once",
        "GPUs with no pause",
        "like GPUs with no pause",
        "date",
        "decimal commas",
        "one query",
        "other fields",
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(imported, text, cause):
    [line] = imported(text, 2).splitlines()
    assert cause in line


@pytest.fixture(params=["UTC0", "CET-1CEST,M3.5.0,M10.5.0/3"])
def _any_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("_any_zone")
@pytest.mark.parametrize(
    ("change", "step"), [(datetime(2026, 3, 29, 2), 3600), (datetime(2026, 10, 25, 3), -3600)]
)
def test_a_change_of_summer_time_gives_the_time_that_passed(imported, change, step):
    seconds = [n + step * (n >= 0) for n in range(-600, 601, 60)]
    assert figures(imported(INDEXED + rows(seconds, start=change))) == (1200 * 250, 1, 1, 1)


@pytest.mark.parametrize(
    "stamps",
    [
        [f"2026-05-12T17:30:{n:02}+05:30" for n in TEN],
        [f"{NOON_SECONDS + n}.0" for n in TEN],
        [f"{NOON_SECONDS + n}000" for n in TEN],
    ],
    ids=["zone", "seconds", "milliseconds"],
)
def test_times_with_a_zone_or_since_1970_are_exact(imported, stamps):
    job = imported(PLAIN + "".join(f"{stamp},250\n" for stamp in stamps))["job"]
    assert (job["begin_epoch_seconds"], job["seconds"]) == (NOON_SECONDS, 10)


def test_the_logs_of_two_nodes_add_up_even_with_one_name(tmp_path, capsys):
    for node, watts in ("a", 250), ("b", 150):
        (tmp_path / node).mkdir()
        (tmp_path / node / "gpu.out").write_text(INDEXED + rows(TEN, [watts]))
        command(capsys, "import", tmp_path / node, "-o", tmp_path / f"{node}.h5")
    summary = as_json(capsys, "summarize", tmp_path / "a.h5", tmp_path / "b.h5")
    assert figures(summary)[:3] == (4000, 2, 2)


def test_a_longer_log_needs_hardly_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(log_lines, "BLOCK_LINES", 500)
    monkeypatch.setattr(stored, "BLOCK_ROWS", 500)
    monkeypatch.setattr(stored, "PIECE_ROWS", 500)
    peaks = []
    for count in 1000, 1000, 6000:
        lines = (f"{NOON_SECONDS + n}, 0, 250 W\n" for n in range(count))
        (tmp_path / "gpu.csv").write_text(INDEXED + "".join(lines))
        tracemalloc.start()
        [node] = nvidia_smi.read(tmp_path / "gpu.csv").nodes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (len(node.sensors[0].traces["power_average"]), len(node.ranks)) == (count, 1)
    # Less than the readings themselves would take.
    assert peaks[2] - peaks[1] < 5000 * stored.READING.itemsize
