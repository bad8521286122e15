import csv
import json
import math
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from hpcenergy.sensors.cpu import estimate
from support.hardware import FakeRapl, packages
from support.jobs import ROOT

LAPTOP = {"sys/class/dmi/id/chassis_type": "10\n"}
STATED = {
    f"sys/class/powercap/intel-rapl:0/{name}": text
    for name, text in {"name": "package-0", "energy_uj": "0", "constraint_0_max_power_uw": "15000000"}.items()
}


def reader_of(machine):
    (reader,) = estimate.probe(machine).readers
    return reader


def models(machine):
    return {sensor.covers[0]: sensor.model for sensor in reader_of(machine).sensors}


def set_ticks(machine, *cpus):
    lines = [f"cpu{cpu} {busy} 0 0 {idle} 0 0 0 0 {busy} 0\n" for cpu, (busy, idle) in enumerate(cpus)]
    Path(machine.procfs, "stat").write_text("".join(["cpu  1 0 0 1 0 0 0 0 0 0\n", *lines, "intr 5\n"]))


def cpu_loads(reader, last=False):
    return [reading.value for reading in reader.read(last) if reading.sensor.domain == "cpu"]


@pytest.fixture
def clock(monkeypatch):
    now = {"ns": 0}
    monkeypatch.setattr(time, "monotonic_ns", lambda: now["ns"])
    return now


@pytest.mark.parametrize(
    ("model", "watts", "exact"),
    [
        ("AMD EPYC 7763 64-Core Processor", 280, True),
        ("AMD EPYC 7H12 64-Core Processor", 280, True),
        ("AMD EPYC 9684X 96-Core Processor", 400, True),
        ("AMD EPYC 7A53 64-Core Processor", 280, False),
        ("Intel(R) Xeon(R) Platinum 8358 CPU @ 2.60GHz", 250, True),
        ("Intel(R) Xeon(R) Gold 6248R CPU @ 3.00GHz", 205, True),
        ("Intel(R) Xeon(R) Platinum 8480+", 350, True),
        ("Intel(R) Xeon(R) Platinum 8480CL", 350, False),
        ("INTEL(R) XEON(R) PLATINUM 8592+", 350, True),
        ("Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", 120, True),
        ("Intel(R) Xeon(R) CPU Max 9470", 350, True),
        ("Intel(R) Xeon(R) 6980P", 500, True),
        ("Grace", 250, False),
    ],
)
def test_server_processors_are_found_by_their_cpuinfo_names(model, watts, exact):
    chip = estimate.look_up(model)
    assert (chip.watts, chip.exact) == (watts, exact)


@pytest.mark.parametrize(
    "model", ["AMD EPYC", "Intel(R) Xeon(R) CPU @ 2.20GHz", "Intel(R) Xeon(R) W-6148", "Apple M2", ""]
)
def test_other_names_match_no_chip(model):
    assert estimate.look_up(model) is None


@pytest.mark.parametrize(
    ("node", "method", "full_watts"),
    [
        ({}, "280 W TDP (EPYC 7763)", 0.92 * 280),
        ({"threads": 2}, "280 W TDP (EPYC 7763)", 0.92 * 280),
        ({"options": {"tdp_watts": 100}, "flags": "hypervisor"}, "100 W TDP (given)", 92),
        ({"model": "AMD EPYC 8024P"}, "90 W TDP (EPYC 8024P)", 0.64 * 0.92 * 90),
        ({"model": "New", "cores": 30}, "~200 W TDP (guess from 30 cores)", 0.92 * 200),
        ({"model": "A64FX", "cores": 12}, "~40 W TDP (A64FX)", 0.92 * 40),
        ({"model": "Grace", "cores": 72, "gib": 128}, "~236 W TDP (Grace)", 0.92 * (250 - 14.44)),
        ({"model": "New", "files": LAPTOP}, "~30 W TDP (guess for a laptop)", 0.92 * 30),
        ({"model": "New", "files": LAPTOP | STATED}, "15 W TDP (as the processor states)", 0.92 * 15),
        ({"files": STATED}, "280 W TDP (EPYC 7763)", 0.92 * 280),
        ({"flags": "hypervisor", "threads": 2}, "8/128 of 280 W (EPYC 7763)", 0.92 * 17.5),
        ({"flags": "hypervisor", "model": "AMD EPYC"}, "~3.5 W x 4 vCPUs (guess)", 0.92 * 14),
    ],
)
def test_the_cpu_model_follows_the_rating_and_says_how(make_machine, node, method, full_watts):
    found = json.loads(json.dumps(models(make_machine(**node)), allow_nan=False))
    assert found["cpu:0"]["method"] == f"load x {method}"
    assert found["cpu:0"]["value"][-1] == pytest.approx(full_watts)
    for model in found.values():
        assert (model["load"][0], model["load"][-1]) == (0, 1)
        assert all(model[name] == sorted(model[name]) for name in ("load", "value", "high"))
        assert all(0 < a < b < c for a, b, c in zip(model["low"], model["value"], model["high"], strict=True))


def test_a_guessed_rating_has_a_wider_range(make_machine):
    known, guessed = (models(make_machine(model=name))["cpu:0"] for name in ("AMD EPYC 7763", "New"))
    assert guessed["high"][-1] / guessed["low"][-1] > 2 * known["high"][-1] / known["low"][-1]


def test_the_range_holds_published_rapl_readings(make_machine):
    model = models(make_machine(model="AMD EPYC 8024P 8-Core Processor", cores=8, threads=2))["cpu:0"]
    for load, watts in {0.1: 29, 0.3: 42, 0.5: 48, 0.9: 46}.items():  # from CodeCarbon
        assert np.interp(load, model["load"], model["low"]) < watts
        assert np.interp(load, model["load"], model["high"]) > watts


def test_the_shock_box_s_gpu_runs_come_within_15_percent(make_machine):
    """They are in no fit. Each GPU's rank keeps one core of its socket busy."""
    model = models(make_machine(model="Intel(R) Xeon(R) Gold 6326", sockets=2, cores=16, threads=2))["cpu:0"]
    with open(ROOT / "tests/data/shock-box/shock-box.csv", newline="") as file:
        runs = [run for run in csv.DictReader(file) if run["gpus"] != "0"]
    assert runs
    for run in runs:
        watts = np.interp([1 / 32, (int(run["gpus"]) > 1) / 32], model["load"], model["value"]).sum()
        assert watts == pytest.approx(float(run["cpu_package_w"]), rel=0.15)


@pytest.fixture(scope="module")
def benchmark():
    return SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/cpu_estimate.py"))


def test_with_each_cpu_left_out_the_fit_meets_its_targets(benchmark):
    packages, memories = benchmark.read([benchmark.DATA / "cpu-power/measurements.csv"])
    package = benchmark.score(
        packages, benchmark.left_out(packages, benchmark.fit_package, benchmark.package_watts)
    )
    ram = benchmark.score(memories, benchmark.left_out(memories, benchmark.fit_ram, benchmark.ram_watts))
    assert package.median_error <= 0.16
    assert ram.median_error <= 0.5
    assert min(package.held, ram.held) >= 0.9
    assert package.width <= 2.5


def test_the_cpus_that_were_set_aside_do_as_well_as_the_manual_says(benchmark):
    package, ram = benchmark.held_out_scores().values()
    assert package.held >= 0.84
    assert ram.held >= 0.9
    assert ram.median_error < 0.5
    assert package.width <= 2.5
    assert ram.width < 7


def test_an_older_xeon_may_idle_at_a_tenth_of_its_rating_or_at_over_half(make_machine):
    model = models(make_machine(model="Intel(R) Xeon(R) CPU E5-2698 v4 @ 2.20GHz"))["cpu:0"]
    assert model["low"][0] < 13.5 < 70 < model["high"][0]


@pytest.mark.parametrize(
    ("node", "busy_watts"),
    [
        ({"sockets": 2, "gib": 256}, 14.44),
        ({"sockets": 2, "gib": 512}, 14.44 * 2**0.57),
        ({"gib": 64, "flags": "hypervisor"}, 14.44 * 2**0.57 / 4),
        (
            {
                "gib": 128,
                "model": "Intel(R) Xeon(R) Platinum 8275CL",
                "files": {"sys/class/dmi/id/sys_vendor": "Amazon EC2"},
            },
            14.44,
        ),
    ],
)
def test_ram_grows_slowly_with_its_size_and_a_guest_has_a_slice(make_machine, node, busy_watts):
    assert models(make_machine(**node))["ram:0"]["value"][-1] == pytest.approx(busy_watts, abs=0.01)


def flat(watts):
    return {"load": [0, 1], "value": [watts] * 2, "low": [watts - 1] * 2, "high": [watts + 1] * 2}


def profile(watts, gib=256, model="AMD EPYC 7763 64-Core Processor", threads=4):
    return {
        "model": model,
        "threads": threads,
        "ram_gib": gib,
        "date": "2026",
        "package": flat(watts),
        "ram": flat(9),
    }


@pytest.mark.parametrize(
    ("options", "package_watts", "is_ram_calibrated"),
    [
        ({"cpu_profiles": [profile(70, 1024), profile(77, 250)]}, 77, True),
        ({"cpu_profiles": [profile(70, 1024)]}, 70, False),
        ({"cpu_profiles": [profile(70, model="AMD EPYC 7713"), profile(70, threads=8)]}, 0.92 * 280, False),
        ({"cpu_profiles": [profile(77)], "tdp_table": {"7763": 200}}, 77, True),
        ({"cpu_profiles": [profile(77)], "tdp_watts": 200, "ram_watts": 30}, 0.92 * 200, False),
    ],
    ids=["nearest memory", "other memory", "other processors", "site's table", "user's figures"],
)
def test_a_profile_serves_only_its_own_kind_of_node(make_machine, options, package_watts, is_ram_calibrated):
    found = models(make_machine(options=options))
    assert found["cpu:0"]["value"][-1] == pytest.approx(package_watts)
    assert ("calibration" in found["ram:0"]["method"]) == is_ram_calibrated


def test_given_ram_watts_are_for_the_node(make_machine):
    assert models(make_machine(sockets=2, options={"ram_watts": 50}))["ram:1"]["value"] == [25, 25]


def test_ram_of_unknown_size_is_not_given_zero_watts(make_machine):
    assert list(models(make_machine(gib=0))) == ["cpu:0"]


def test_load_is_by_socket_and_since_the_previous_reading(make_machine):
    machine = make_machine(sockets=2, cores=1)
    reader = reader_of(machine)
    set_ticks(machine, (100, 900), (200, 800))
    assert cpu_loads(reader) == [0.1, 0.2]
    set_ticks(machine, (200, 900), (225, 875))
    assert cpu_loads(reader) == [1.0, 0.25]


def test_a_read_before_the_ticks_move_invents_no_load(make_machine, clock):
    machine = make_machine(cores=1)
    reader = reader_of(machine)
    set_ticks(machine, (700, 300))
    reader.read(False)
    set_ticks(machine, (700, 301))
    assert cpu_loads(reader) == []
    assert cpu_loads(reader, last=True) == [0.7]
    set_ticks(machine, (709, 301))
    assert cpu_loads(reader) == [0.9]


def test_ticks_that_never_move_or_cannot_be_read_give_nan(make_machine, clock):
    machine = make_machine(cores=1)
    reader = reader_of(machine)
    assert math.isnan(*cpu_loads(reader))
    set_ticks(machine, (0, 0))
    clock["ns"] += 10**9
    assert math.isnan(*cpu_loads(reader))


def test_a_socket_that_only_powercap_names_takes_the_load_of_the_node(make_machine):
    machine = make_machine(cores=2)
    FakeRapl(machine.sysfs, *packages(50, sockets=2, root_only=True))
    set_ticks(machine, (100, 0), (0, 100))
    assert cpu_loads(reader_of(machine)) == [0.5, 0.5]
