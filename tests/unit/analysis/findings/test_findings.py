"""Each finding, on jobs where it holds and on their nearest neighbours where it does not."""

import numpy as np
import pytest

from hpcenergy.model import roles
from hpcenergy.render.text import summary_table
from support.synthetic import Recording, counter, cpu, estimate, gpu, steady, visible

SLURM = {"SLURM_JOB_ID": "1"}


def card(name="GPU-a", users=(0,), seconds=30, watts=500, **telemetry):
    """Each quantity is a number, or a function of the time."""
    times = np.arange(0, seconds + 0.5)
    telemetry = {"utilization": 97, "processes": len(users), "clock": 1400} | telemetry
    series = {key: (times, value(times) if callable(value) else value) for key, value in telemetry.items()}
    moments, _ = steady(watts, seconds)
    power = moments, watts(moments) if callable(watts) else watts
    return gpu(name, users, power=power, limit_watts=700, **series)


def on_gpus(*cards, ranks=1, seconds=30, facts=SLURM):
    recording, seen = Recording(), visible(*(record.sensor.id for record in cards))
    members = [recording.rank(n, 0, seconds, gpus=seen, facts=facts) for n in range(ranks)]
    return recording.node(members, cards).summary()


def on_cpus(*schedules, seconds=30, **fields):
    recording = Recording()
    ranks = [recording.rank(n, 0, seconds, calls, **fields) for n, calls in enumerate(schedules)]
    kinds = recording.regions.kinds
    kinds[:] = [
        "mpi" if n.startswith("MPI_") else k for n, k in zip(recording.regions.names, kinds, strict=True)
    ]
    return recording.node(ranks, [cpu(energy=counter(100, seconds))]).summary()


def found(summary):
    return {finding["code"]: finding["evidence"] for finding in summary["findings"]}


def steps(name, length, count=30):
    return [(name, n, n + length) for n in range(count)]


def spare(**fields):
    return card("GPU-b", (), watts=70, utilization=0, **fields)


def test_ranks_share_the_energy_of_the_moments_they_live_in():
    recording = Recording()
    ranks = [recording.rank(1, 0, 5, [("a", 1, 4)]), recording.rank(0, 0, 10, [("a", 1, 3)])]
    summary = recording.node(
        ranks, [cpu(energy=counter(100, 10)), card(users=[1], seconds=10, watts=200)]
    ).summary()
    assert [(rank["rank"], rank["seconds"], rank["mpi_joules"]) for rank in summary["ranks"]] == [
        (0, 10, None),
        (1, 5, None),
    ]
    assert [rank["joules"]["value"] for rank in summary["ranks"]] == pytest.approx([2750, 250])
    [region] = summary["regions"]
    assert (region["seconds_min"], region["seconds"], region["seconds_max"]) == (2, 2.5, 3)


def test_traffic_that_wraps_the_counters_is_a_lower_bound_and_shows_in_both_forms():
    wrapped = np.random.default_rng(0).uniform(0, 2**32, 31)
    summary = on_gpus(card(utilization=65, pcie_rx=wrapped, pcie_tx=1e8))
    assert found(summary).keys() == {"pcie_traffic"}
    assert [found(summary)["pcie_traffic"][key] for key in ("direction", "lower_bound")] == ["to_gpu", True]
    for text in summary_table.full(summary), summary_table.short(summary, "job.h5"):
        assert "waits for copies to or from the host for 35%" in " ".join(text.split())
        assert max(map(len, text.splitlines())) <= 80


def test_spot_checks_find_traffic_that_aliases_to_nothing():
    evidence = found(on_gpus(card(utilization=65, pcie_rx=1e7, pcie_rx_rate=8.6e9)))["pcie_traffic"]
    assert (evidence["bytes_per_second"], evidence["lower_bound"]) == (8.6e9, False)


def test_a_busy_gpu_at_low_power_is_under_used():
    [finding] = on_gpus(card(utilization=99, watts=250, pcie_tx=3e9))["findings"]
    assert (finding["code"], finding["saving"]) == ("pcie_traffic", None)
    assert "sends at least 3.0 GB/s" in finding["message"]


@pytest.mark.parametrize(
    "telemetry",
    [
        {"pcie_rx": 0.25e9, "pcie_tx": 0.25e9, "watts": 300},
        {"pcie_rx": 3e9, "utilization": 98},
        {"pcie_rx": 3e9, "utilization": lambda t: 60 * (t < 5), "watts": lambda t: 100 + 400 * (t < 4.5)},
        {"pcie_rx": np.nan, "utilization": np.nan, "throttle_reasons": np.nan},
        {"throttle_reasons": 0x1 | 0x2},
        {"throttle_reasons": lambda t: 0x4 * (t % 10 == 0)},
        {"utilization": lambda t: 90 * (t > 25), "watts": lambda t: 100 + 400 * (t > 25)},
    ],
    ids=[
        "clean",
        "well used",
        "brief use",
        "unread",
        "clock settings",
        "rare cap",
        "late start",
    ],
)
def test_a_healthy_gpu_has_no_findings(telemetry):
    assert not found(on_gpus(card(**telemetry)))


@pytest.mark.parametrize(
    "telemetry",
    [{"pcie_rx": lambda t: 4e9 * (t < 12)}, {"pcie_rx": 1e8, "pcie_rx_rate": lambda t: 25e9 * (t == 20)}],
    ids=["start-up", "one burst"],
)
def test_traffic_that_does_not_last_is_not_blamed_for_a_gpu_s_rests(telemetry):
    assert found(on_gpus(card(utilization=60, **telemetry))).keys() == {"gpu_waits_for_launches"}


def test_a_short_job_has_no_findings():
    bad = card(users=(0, 1), seconds=5, watts=250, pcie_rx=3e9, throttle_reasons=0x24)
    assert not found(on_gpus(bad, spare(seconds=5), ranks=2, seconds=5))
    assert not found(on_cpus(steps("a", 0.9, 5), steps("a", 0.1, 5), seconds=5))


@pytest.mark.parametrize(("reasons", "code"), [(0x4, "power_throttling"), (0x48, "thermal_throttling")])
def test_throttling_names_its_cause(reasons, code):
    findings = found(on_gpus(card(throttle_reasons=reasons)))
    assert findings.keys() == {code}
    assert (findings[code]["fraction"], findings[code]["clock_mhz"]) == (1, 1400)


def test_a_findings_amounts_have_fitting_units():
    summary = on_gpus(card(seconds=900), spare(seconds=900), seconds=900)
    assert "stood idle for 15.0 min, and drew 63.0 kJ" in summary["findings"][0]["message"]


def test_an_idle_gpu_is_a_finding_only_if_it_was_allocated():
    [finding] = on_gpus(card(), spare())["findings"]
    assert (finding["evidence"]["joules"], finding["saving"]["value"]) == pytest.approx((70 * 30, 70 * 30))
    assert not found(on_gpus(card(), spare(), facts={}))
    assert not found(on_gpus(card(), spare(), facts=SLURM | {"CUDA_VISIBLE_DEVICES": "0"}))


def test_ranks_are_piled_only_while_another_gpu_is_idle():
    both = card(users=(0, 1))
    evidence = found(on_gpus(both, spare(), ranks=2))["ranks_piled"]
    assert (evidence["ranks"], evidence["idle_gpus"]) == ([0, 1], ["GPU-b"])
    assert not found(on_gpus(both, ranks=2))
    assert not found(on_gpus(both, card("GPU-b", (2, 3)), ranks=4))
    assert not found(on_gpus(both, spare(), ranks=2, facts={"CUDA_VISIBLE_DEVICES": "0"}))


def test_uneven_waits_name_the_busiest_rank():
    summary = on_cpus(steps("MPI_Wait", 0.6), steps("MPI_Wait", 0.1))
    assert found(summary)["load_imbalance"]["busiest_rank"] == 1
    assert [rank["mpi_joules"]["value"] for rank in summary["ranks"]] == pytest.approx([900, 150])
    assert found(summary)["mpi_wait"]["fraction"] == pytest.approx(0.35)


def test_even_waits_and_waits_at_start_up_are_no_imbalance():
    assert found(on_cpus(steps("MPI_Wait", 0.5), steps("MPI_Wait", 0.5))).keys() == {"mpi_wait"}
    assert found(on_cpus([("MPI_Bcast", 0, 9)], [("MPI_Bcast", 8.9, 9)])).keys() == {"mpi_wait"}


def test_uneven_region_times_name_the_innermost_region():
    slow, fast = (steps("step", length) + steps("step/flux", length) for length in (0.9, 0.3))
    assert found(on_cpus(slow, fast))["load_imbalance"]["region"] == ["step", "flux"]
    assert not found(on_cpus(steps("flux", 0.9), steps("flux", 0.85)))
    assert not found(on_cpus([("read", 0, 9)], [("read", 0, 1)]))


@pytest.mark.parametrize(("ranks", "size", "holds"), [(2, "1", True), (2, "2", False), (1, "1", False)])
def test_separate_worlds_need_several_ranks_of_size_one(ranks, size, holds):
    summary = on_cpus(*[[]] * ranks, seconds=1, notes={"mpi4py_size": [int(size)]})
    assert ("separate_worlds" in found(summary)) == holds


@pytest.mark.parametrize(("load", "scope"), [(0.001, "job"), (0.001, "allocation"), (0.5, "job")])
def test_a_node_that_was_held_and_did_nothing_would_save_all_its_energy(load, scope):
    """A busy one may have got its work through ssh."""
    made = Recording(watched_from_ns=0)
    made.node([made.rank(0, 0, 30)], [cpu(energy=counter(200, 30))])
    gauge = estimate(1, 2, 3, 30)
    gauge.traces["load"].values[:] = load
    gauge.sensor.id = "n2:cpu0"
    watcher = made.rank(-1, 0, 30, facts={"role": roles.WATCHER})
    made.node([watcher], [cpu(host="n2", energy=counter(80, 30)), gauge], host="n2", machine={"cpus": 64})
    findings = made.summary(scope)["findings"]
    assert [(one["code"], one["place"], round(one["saving"]["value"])) for one in findings] == [
        ("node_idle", "n2", 2400)
    ] * (load < 0.1)
