"""Each joule counts once, whichever sensors overlap."""

import pytest

from support.jobs import assert_adds_up, codes, regions
from support.synthetic import Recording, counter, covers, cpu, estimate, gpu, joules, one_rank, sensor, steady


def meter(name, domain, parts, watts, source="cray", **fields):
    return sensor(f"n1:{name}", domain, parts.split(), source, energy=counter(watts, 10), **fields)


def parts(summary):
    return {name: round(figure["value"] / 10) for name, figure in summary["energy"].items() if figure}


def counted(summary):
    return sorted(f"{entry['source']} {entry['id']}" for entry in summary["sensors"] if entry["counted"])


def card(name="GPU-a", address="0000:01:00.0", watts=400, **fields):
    return gpu(name, power=steady(watts, 10), details={"pci_bus_id": address}, **fields)


def accelerator(position, watts, count):
    return meter(f"accel{position}", "gpu", f"accel:{position}", watts, details={"accelerators": count})


def test_four_ranks_count_their_node_once():
    recording = Recording()
    recording.node([recording.rank(n, 0, 10) for n in range(4)], [cpu(energy=counter(300, 10))])
    assert joules(recording.summary()) == pytest.approx(3000)


def superchip():
    module = meter("module0", "combined", "cpu:0 ram:0 accel:0", 600, "grace", details={"accelerators": 1})
    return one_rank(
        10, card(), meter("cpu0", "cpu", "cpu:0 ram:0", 150, "grace"), module, estimate(1, 2, 3, 10)
    )


def test_a_superchip_counts_whole_with_no_invented_split():
    summary = superchip().summary()
    assert parts(summary) == {"total": 600, "combined": 600}
    assert len(summary["sensors"]) == 3


def test_choosing_the_gpus_source_gives_the_parts_of_a_superchip():
    recording = superchip()
    recording.job["sensors"] = "gpu=nvml"
    summary = recording.summary()
    assert parts(summary) == {"total": 550, "gpu": 400, "cpu": 150}
    assert "includes_ram" in codes(summary)


def cray_node(node_watts):
    sensors = [accelerator(0, 416, 1), meter("cpus", "cpu", "cpu:0", 33), meter("rams", "ram", "ram:0", 64)]
    whole = meter("node", "node", "cpu:0 ram:0 accel:0 rest", node_watts)
    return one_rank(10, *sensors, whole, calls=[("solve", 0, 5)], gpus=[])


def test_the_rest_of_the_node_counts_only_in_scope_node():
    assert parts(cray_node(600).summary()) == {"total": 513, "gpu": 416, "cpu": 33, "ram": 64}
    summary = cray_node(600).summary(scope="node")
    assert parts(summary) == {"total": 600, "gpu": 416, "cpu": 33, "ram": 64, "other": 87}
    assert regions(summary)["solve"]["energy"]["other"]["value"] == pytest.approx(435)
    assert_adds_up(summary)


def test_parts_that_exceed_the_node_give_a_note_and_no_negative_rest():
    summary = cray_node(451).summary(scope="node")
    assert parts(summary) == {"total": 451, "combined": 451}
    assert "parts_exceed_node" in codes(summary)


def test_a_node_meter_measures_the_total_although_a_part_is_estimated():
    energy = one_rank(10, estimate(50, 100, 200, 10), meter("node", "node", "cpu:0 rest", 400)).summary(
        "node"
    )["energy"]
    assert energy["total"] == pytest.approx({"value": 4000, "low": 3800, "high": 4200, "basis": "measured"})
    assert (energy["other"]["value"], energy["other"]["basis"]) == (pytest.approx(3000), "mixed")
    assert covers(energy["other"], 2000)
    assert covers(energy["other"], 3500)


def test_accelerators_by_position_are_the_cards_in_pci_order():
    dead = card("GPU-a", "0000:c1:00.0", 0)
    sensors = [
        dead,
        card("GPU-b", "0000:03:00.0", 90, users=[]),
        accelerator(0, 90, 2),
        accelerator(1, 500, 2),
    ]
    summary = one_rank(10, *sensors).summary()
    assert (counted(summary), parts(summary)["gpu"]) == (["cray GPU-a"], 500)


def test_accelerators_that_cannot_be_placed_are_not_added_to_the_one_visible_card():
    summary = one_rank(10, card(), *(accelerator(n, 400, 4) for n in range(4))).summary()
    assert counted(summary) == ["nvml GPU-a"]


def test_a_meter_of_both_sockets_beats_a_measured_and_an_estimated_one():
    sensors = (
        cpu(0, energy=counter(100, 10, 0.05)),
        estimate(1, 2, 3, 10, socket=1),
        meter("cpus", "cpu", "cpu:0 cpu:1", 210),
    )
    assert counted(one_rank(10, *sensors).summary()) == ["cray n1:cpus"]


def test_of_three_sources_the_odd_one_out_is_replaced():
    sensors = [
        cpu(source=name, energy=counter(watts, 10))
        for name, watts in [("rapl", 40), ("perf", 100), ("cray", 102)]
    ]
    summary = one_rank(10, *sensors).summary()
    assert (counted(summary), parts(summary)["cpu"]) == (["perf n1:cpu0"], 100)
    assert "sensors_disagree" in codes(summary)


def test_two_sources_at_odds_are_both_inside_the_range():
    summary = one_rank(
        10, cpu(energy=counter(100, 10)), cpu(source="perf", energy=counter(160, 10))
    ).summary()
    assert joules(summary) == pytest.approx(1000)
    assert covers(summary["energy"]["cpu"], 1600)


def test_a_power_stuck_at_one_value_yields_to_a_source_that_moves():
    times, _ = steady(0, 10, 0.1)
    moving = sensor("GPU-a", "gpu", ["gpu:GPU-a"], "variorum", power=(times, 500 + 20 * (times % 1)))
    assert counted(one_rank(10, card(watts=90), moving).summary()) == ["variorum GPU-a"]


def test_a_shared_node_counts_whole_with_an_estimated_share_beside_it():
    recording = one_rank(10, cpu(energy=counter(320, 10)), facts={"SLURM_JOB_CPUS_PER_NODE": "24(x2)"})
    recording.nodes[0].machine = {"cpus": 128}
    summary = recording.summary()
    assert joules(summary) == pytest.approx(3200)
    assert (summary["job_share"]["cpu"]["value"], summary["job_share"]["cpu"]["basis"]) == (
        pytest.approx(600),
        "estimated",
    )
    assert "shared_node" in codes(summary)


@pytest.mark.parametrize(("busy", "others", "share"), [(128, 96, 0.25), (99, 99, 0.01), (128, 6, None)])
def test_strangers_that_keep_the_cpus_busy_make_a_node_shared(busy, others, share):
    recording = one_rank(10, cpu(energy=counter(320, 10)))
    recording.nodes[0].machine = {"cpus": 128, "busy_cpus": busy, "others_cpus": others}
    summary = recording.summary()
    assert (summary["job_share"] and summary["job_share"]["cpu"]["value"] / 3200) == pytest.approx(share)
    assert ("shared_node" in codes(summary)) == bool(share)


def test_the_same_pci_address_on_two_nodes_is_two_gpus():
    recording = one_rank(10, gpu("0000:c1:00.0", power=steady(300, 10)))
    recording.node([recording.rank(1, 0, 10)], [gpu("0000:c1:00.0", power=steady(300, 10))], host="n2")
    summary = recording.summary()
    assert (joules(summary), summary["job"]["gpus"]) == (pytest.approx(6000), 2)
