"""Slurm's counters against ours, for what one real cluster does not show."""

import numpy as np
import pytest

import hpcenergy
from hpcenergy.wrapper.slurm_energy import pause_seconds, plugin_in
from support.jobs import assert_adds_up, codes
from support.synthetic import (
    Recording,
    counter,
    covers,
    cpu,
    estimate,
    gpu,
    joules,
    ns,
    sensor,
    steady,
    visible,
)

SECONDS = 1000


def answers(steps, times=range(0, SECONDS + 1, 100)):
    """``steps`` gives (step, hosts, tasks, joules) for a time."""
    return [{"begin_ns": int(ns(t)), "end_ns": int(ns(t)), "steps": steps(t)} for t in times]


def both(watts):
    return lambda t: [("1.0", "n[1-2]", 2, watts * t)]


def job(asked, plugin="pm_counters", more=lambda host: [], **node_fields):
    """Two nodes, each with a package of 100 W and a GPU of 200 W."""
    recording = Recording(slurm_counters={"plugin": plugin, "answers": asked})
    for number, host in enumerate(("n1", "n2")):
        sensors = [
            cpu(host=host, energy=counter(100, SECONDS, 1)),
            gpu(f"GPU-{host}", power=steady(200, SECONDS, 1)),
        ]
        rank = recording.rank(number, 0, SECONDS, [("solve", 0, 400)])
        recording.node([rank], sensors + more(host), host, **node_fields)
    return recording


def whole(recording, tmp_path):
    summary = hpcenergy.load(recording.write(tmp_path / "job.h5")).summary(scope="node")
    assert_adds_up(summary)
    return summary


@pytest.mark.parametrize(
    ("plugin", "slurm_watts", "own_watts", "node_watts"),
    [("ipmi", 1000, 600, 1000), ("xcc", 1000, 600, 1000), ("rapl", 210, 200, 600), ("gpu", 400, 400, 600)],
)
def test_each_plugin_is_set_against_what_it_covers(tmp_path, plugin, slurm_watts, own_watts, node_watts):
    summary = whole(job(answers(both(slurm_watts)), plugin), tmp_path)
    slurm = summary["slurm_energy"]
    assert (slurm["joules"]["value"], slurm["own_joules"]["value"]) == pytest.approx(
        (slurm_watts * 1000, own_watts * 1000)
    )
    assert (joules(summary), summary["energy"]["total"]["basis"]) == (
        pytest.approx(node_watts * 1000),
        "measured",
    )
    assert "sensors_disagree" not in codes(summary)


def test_the_range_has_the_age_of_a_slow_plugin_s_values_once():
    figure = job(answers(both(1000)), "ipmi").summary()["slurm_energy"]["joules"]
    assert (figure["low"], figure["high"]) == pytest.approx((970_000, 1_030_000))


def one_node(plugin, watts, sensors, script=False):
    asked = answers(lambda t: [("1.0", "n1", 1, watts * t)])
    recording = Recording(slurm_counters={"plugin": plugin, "answers": asked})
    gpus = visible(*(record.sensor.id for record in sensors))
    ranks = [recording.rank(0, 0, SECONDS, gpus=gpus, facts={"step": "0"} if script else {})]
    if script:
        ranks.append(recording.rank(1, 0, SECONDS, gpus=gpus, facts={"has_steps": True}))
    return recording.node(ranks, sensors)


@pytest.mark.parametrize(("script", "slurm_watts"), [(False, 280), (True, 280), (True, 200)])
def test_the_gpu_plugin_is_set_against_the_unused_gpus_too(script, slurm_watts):
    times = steady(0, SECONDS, 1)[0]
    used = gpu("GPU-a", power=(times, 200), processes=(times, 1))
    unused = gpu("GPU-b", users=(), power=(times, 80), processes=(times, 0))
    summary = one_node("gpu", slurm_watts, [used, unused], script).summary()
    own = summary["slurm_energy"]["own_joules"]
    assert (joules(summary), own["value"]) == pytest.approx((200_000, 280_000))
    assert covers(own, slurm_watts * SECONDS)
    assert "sensors_disagree" not in codes(summary)


@pytest.mark.parametrize("slurm_watts", [100, 400], ids=["polls in the rests", "polls in the work"])
@pytest.mark.parametrize(("plugin", "is_polled"), [("gpu", True), ("ipmi", True), ("xcc", False)])
def test_polls_30_s_apart_may_all_meet_one_phase_of_a_cycle(plugin, is_polled, slurm_watts):
    times = steady(0, SECONDS, 1)[0]
    summary = one_node(
        plugin, slurm_watts, [gpu(power=(times, np.where(times % 30 < 15, 400, 100)))]
    ).summary()
    assert covers(summary["slurm_energy"]["joules"], joules(summary)) == is_polled
    assert not is_polled or "sensors_disagree" not in codes(summary)


def test_time_that_slurm_did_not_see_is_marked_and_widens_the_range(tmp_path):
    summary = whole(job(answers(both(1000), range(0, 501, 100))), tmp_path)
    total = summary["energy"]["total"]
    assert (total["value"], total["basis"]) == (pytest.approx(1e6), "mixed")
    assert summary["slurm_energy"]["seen_fraction"] == pytest.approx(0.5)
    assert covers(total, 0.9e6)


def test_steps_that_share_nodes_count_once_and_one_on_other_nodes_not_at_all():
    def steps(t):
        return [("1.batch", "n1", 1, 500 * t), ("1.extern", "n[1-3]", 3, 1300 * t), *both(1000)(t)]

    assert job(answers(steps)).summary()["slurm_energy"]["joules"]["value"] == pytest.approx(1e6)


@pytest.mark.parametrize(
    "wrong",
    [
        ("1.0", "n[1-2]", 2, 2**64 - 2),
        ("1.0", "n[1-2]", 2, 0),
        ("1.0", "n1", 1, 250_000),
        ("1.0", "n[1-2]", 1, 9),
    ],
    ids=["no value", "zero", "a node did not answer", "a task has ended"],
)
def test_one_bad_answer_costs_only_its_own_time(tmp_path, wrong):
    summary = whole(job(answers(lambda t: [wrong] if t == 500 else both(1000)(t))), tmp_path)
    assert (joules(summary), summary["slurm_energy"]["seen_fraction"]) == pytest.approx((1e6, 0.8))


def test_a_shared_node_or_a_counter_that_never_moves_gives_nothing(tmp_path):
    for recording in (job(answers(both(1000)), machine={"cpus": 64, "held_cpus": 8}), job(answers(both(0)))):
        summary = whole(recording, tmp_path)
        assert (summary["slurm_energy"], joules(summary)) == (None, pytest.approx(600_000))


def test_a_node_s_own_meter_comes_first(tmp_path):
    def meter(host):
        return [sensor(f"{host}:node", "node", ["cpu:0", "rest"], "acpi", energy=counter(480, SECONDS, 1))]

    summary = whole(job(answers(both(1000)), more=meter), tmp_path)
    slurm = summary["slurm_energy"]
    assert (joules(summary), slurm["own_joules"]["value"]) == pytest.approx((960_000, 960_000))
    assert not slurm["counted"]


def test_a_figure_far_below_the_measured_parts_is_not_the_node(tmp_path):
    summary = whole(job(answers(both(300))), tmp_path)
    assert joules(summary) == pytest.approx(600_000)
    assert {"sensors_disagree", "parts_exceed_node"} <= codes(summary)


def test_slurm_s_node_outranks_an_estimate_that_is_too_high(tmp_path):
    recording = Recording(
        slurm_counters={"plugin": "ipmi", "answers": answers(lambda t: [("1.0", "n1", 1, 150 * t)])}
    )
    recording.node([recording.rank(0, 0, SECONDS)], [estimate(100, 200, 300, SECONDS)])
    assert joules(whole(recording, tmp_path)) == pytest.approx(150_000)


@pytest.mark.parametrize(
    ("energy", "gather", "plugin"),
    [
        ("acct_gather_energy/ipmi", "jobacct_gather/cgroup", "ipmi"),
        ("acct_gather_energy/gpu,acct_gather_energy/ipmi", "jobacct_gather/linux", "gpu,ipmi"),
        ("acct_gather_energy/none", "jobacct_gather/linux", ""),
        ("(null)", "jobacct_gather/linux", ""),
        ("acct_gather_energy/rapl", "(null)", ""),
    ],
)
def test_the_plugin_is_read_from_the_configuration(energy, gather, plugin):
    assert plugin_in(f"AcctGatherEnergyType    = {energy}\nJobAcctGatherType       = {gather}\n") == plugin


@pytest.mark.parametrize(("hours", "nodes", "most"), [(1, 4, 30), (168, 4, 1100), (1, 10_000, 4)])
def test_a_long_or_wide_job_asks_seldom(hours, nodes, most):
    elapsed = asked = 0
    while elapsed < hours * 3600:
        elapsed, asked = elapsed + pause_seconds(elapsed, nodes, 0.01, 0.1), asked + 1
    assert asked <= most
