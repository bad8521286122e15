"""Dividing energy among sampled stacks, with samples that are made up, and with those of real programs."""

import numpy as np
import pytest

import hpcenergy
from hpcenergy.analysis.names import short_function
from hpcenergy.analysis.stacks.calls import function_name
from hpcenergy.cli.main import run
from hpcenergy.model.stacks import ThreadState
from support.jobs import ROOT
from support.sampled_jobs import sampled
from support.synthetic import Recording, counter, covers, cpu, gpu, steady

DATA = ROOT / "tests/data/h200-stacks"


def named(summary):
    return {row["name"]: row for row in summary["functions"]}


def joules(row, part="total", key="energy"):
    return row[key][part]["value"]


def job(seconds, threads, *sensors, seed=0, span=0.02, host="n1", recording=None, **fields):
    recording = recording or Recording()
    tree, rows = sampled(threads, seconds, span, seed)
    rank = recording.rank(0, 0, seconds, stack_samples=rows, **fields)
    return recording.node([rank], sensors, host, call_tree=tree)


def test_threads_that_run_share_the_cpu_and_one_that_is_blocked_gets_nothing():
    threads = [
        lambda time: "main;solve" if time < 6 else "main;read@libc.so.6 blocked",
        lambda time: "worker;solve" if time < 2 else "worker;spin" if time < 8 else "worker;wait blocked",
    ]
    summary = job(10, threads, cpu(energy=counter(100, 10))).summary()
    found = {name: round(joules(row)) for name, row in named(summary).items()}
    assert found == {"main": 300, "worker": 500, "solve": 400, "spin": 400, "read": 0}
    assert named(summary)["read"]["blocked_seconds"] == pytest.approx(4)
    assert summary["stacks"]["outside"]["(no thread ran)"]["total"]["value"] == pytest.approx(200)
    assert named(summary)["solve"]["energy"]["cpu"]["basis"] == "mixed"


def test_a_function_gets_the_power_of_its_own_time():
    times = np.arange(-1, 11, 0.1)
    energy = np.interp(times, [-1, 5, 11], [0, 600, 600 + 6 * 300])
    rows = named(job(10, [lambda time: "cool" if time < 5 else "hot"], cpu(energy=(times, energy))).summary())
    assert (joules(rows["cool"]), joules(rows["hot"])) == pytest.approx((500, 1500), rel=0.01)


def test_ranges_hold_the_truth_although_ranks_move_together():
    def stack(time):
        return "a" if time * 37.3 % 1 < 0.3 else "b"

    summaries = (
        job(4, [stack] * 8, cpu(energy=counter(100, 4)), seed=n, span=0.08).summary() for n in range(40)
    )
    figures = [named(summary)["a"]["energy"]["total"] for summary in summaries]
    assert sum(covers(figure, 120) for figure in figures) >= 36
    assert np.mean([figure["value"] for figure in figures]) == pytest.approx(120, rel=0.08)
    assert max(figure["high"] - figure["low"] for figure in figures) < 130


_DRIVER_S_THREAD = [lambda time: "poll@libcuda.so.1 blocked"]
_LOADER = [lambda time: "decode"]


def test_a_long_rest_goes_to_the_thread_that_feeds_the_gpu_and_not_to_one_that_waits_or_is_busy_beside_it():
    def feeder(time):
        return (
            "main;step;cuStreamSynchronize@libcuda.so.1"
            if time % 1 < 0.6
            else "main;save;write@libc.so.6 blocked"
        )

    times = np.arange(-1, 11, 0.02)
    watts = np.where((times - 0.01) % 1 < 0.6, 500.0, 100.0)
    sensor = gpu(power=(times, watts), utilization=(np.arange(0.95, 10), 0))
    summary = job(10, [feeder, *_DRIVER_S_THREAD, *_LOADER], sensor).summary()
    rows = named(summary)
    assert joules(rows["save"], "gpu") == pytest.approx(400, rel=0.06)
    assert joules(rows["step"], "gpu") == joules(rows["decode"], "gpu") == 0
    assert summary["stacks"]["outside"]["(GPU at work)"]["gpu"]["value"] == pytest.approx(3000, rel=0.02)


@pytest.mark.parametrize(("watts", "busy", "resting_seconds"), [(340, 60, 16), (105, 100, 0)])
def test_utilization_finds_rests_that_are_too_short_for_the_power_and_tells_light_work_from_rest(
    watts, busy, resting_seconds
):
    def feeder(time):
        return "start" if time < 2 else "check" if time * 977 % 1 < 0.4 else "cudaDeviceSynchronize"

    times, seconds = np.arange(-1, 43, 0.02), np.arange(0.5, 42)
    sensor = gpu(
        power=(times, np.where(times < 2, 100.0, watts)), utilization=(seconds, (seconds > 2) * busy)
    )
    rows = named(job(42, [feeder], sensor).summary())
    assert joules(rows["start"], "gpu") == pytest.approx(200, rel=0.05)
    assert joules(rows["check"], "gpu") == pytest.approx(100 * resting_seconds, rel=0.15, abs=5)
    assert joules(rows["cudaDeviceSynchronize"], "gpu") == 0


def test_a_gpu_that_was_never_seen_to_rest_is_blamed_on_nobody():
    summary = job(5, _LOADER, gpu(power=steady(300, 5), utilization=steady(100, 5, 1))).summary()
    assert joules(named(summary)["decode"], "gpu") == 0


def test_nodes_files_and_windows_add_up(tmp_path):
    threads = [lambda time: "main;a;a;b" if time * 3 % 1 < 0.5 else "main;b"]
    recording = job(6, threads, cpu(energy=counter(100, 6)), span=0.32)
    job(6, [lambda time: "other;b"], cpu(host="n2", energy=counter(50, 6)), host="n2", recording=recording)
    later = job(6, [lambda time: "zz;b"], cpu(energy=counter(100, 6)), recording=Recording(run="later"))
    paths = [recording.write(tmp_path / "a.h5"), later.write(tmp_path / "b.h5")]

    loaded = hpcenergy.load(paths[0])
    whole = named(loaded.summary())
    assert joules(whole["b"], key="self_energy") == pytest.approx(900)
    assert joules(whole["a"]) < joules(whole["main"]) == pytest.approx(600)
    parts = [named(loaded.summary(begin=begin, end=begin + 2)) for begin in (0, 2, 4)]
    assert sum(joules(part["a"]) for part in parts) == pytest.approx(joules(whole["a"]))
    together = named(hpcenergy.load(paths).summary())
    assert [joules(together[name]) for name in ("main", "zz", "other")] == pytest.approx([300, 300, 300])


def test_a_thread_that_waits_for_a_core_counts_only_where_none_is_known_to_run():
    recording = job(
        4,
        [lambda time: "runs" if time < 2 else "naps blocked", lambda time: "ready"],
        cpu(energy=counter(100, 4)),
    )
    rows = recording.nodes[0].ranks[0].stack_samples
    rows["state"][rows["thread"] != rows["pid"]] = ThreadState.READY
    found = named(recording.summary())
    assert (joules(found["runs"]), joules(found["ready"])) == pytest.approx((200, 200))


@pytest.mark.parametrize(
    ("symbol", "name", "short"),
    [
        ("__fft_base_MOD_forward._omp_fn.2", "fft_base::forward", "fft_base::forward"),
        ("fft_base_mp_forward_", "fft_base::forward", "fft_base::forward"),
        ("_QMfft_basePforward", "fft_base::forward", "fft_base::forward"),
        ("_ZN2ns4Pair7computeEii.cold", "ns::Pair::compute(int, int)", "Pair::compute"),
        ("_ZZ4stepvENKUlvE_clEv", "step()::{lambda()#1}::operator()() const", "lambda in step"),
        ("zgemm_", "zgemm_", "zgemm_"),
        ("memcpy@@GLIBC_2.14", "memcpy", "memcpy"),
    ],
)
def test_names_are_demangled(symbol, name, short):
    assert (function_name(symbol), short_function(name)) == (name, short)


@pytest.mark.parametrize(
    ("faulty", "mended", "kind", "name", "shown"),
    [
        ("euler-stray-copy", "euler", "lines", "examples/euler.py:166", "host in euler.py:166"),
        ("pyfr", "pyfr-mended", "functions", "NaNCheckPlugin.__call__", "nancheck.py"),
    ],
)
def test_real_programs_faults_are_named_with_what_they_cost(capsys, faulty, mended, kind, name, shown):
    before, after = (hpcenergy.load(DATA / f"{file}.h5").summary() for file in (faulty, mended))
    (row,) = (row for row in before[kind] if row["name"] == name)
    assert covers(row["energy"]["total"], joules(before) - joules(after))
    assert joules(row) > (joules(before) - joules(after)) / 2
    assert run(["summarize", str(DATA / f"{faulty}.h5")]) == 0
    assert shown in " ".join(capsys.readouterr().out.split())
