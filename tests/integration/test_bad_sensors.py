"""Drivers, libraries and meters that misbehave as real ones have, through the real command line."""

import csv
import json
import sys
from dataclasses import replace

import pytest

from support.amd import Die, FakeAmdSmi, add_amdgpu, mi250x
from support.hardware import FakeGpu, FakeNvml, Fault, nvml_symbols
from support.jobs import codes, watts
from support.machines import FakeNode

SLEEP = ["run", "--", "sleep", "1.5"]
#: No GPU can be found without one of each pair.
ESSENTIAL = [
    ("nvmlInitWithFlags", "nvmlInit_v2"),
    ("nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetHandleByIndex"),
]


@pytest.fixture
def node(shell):
    node = FakeNode(shell.folder / "sys")
    shell.env |= node.env
    return node.cpus(1, 8)


def amd(shell, node, dies, **options):
    shell.env |= add_amdgpu(node.root, dies) | FakeAmdSmi(shell.folder / "rocm", dies, **options).env


def eight_cards(**options):
    return [Die(f"0000:{0x10 + n:02x}:00.0", 60 + 40 * n, limit_watts=500, **options) for n in range(8)]


@pytest.mark.parametrize("symbol", nvml_symbols())
def test_a_driver_that_lacks_a_function_loses_only_that_call(shell, symbol):
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(200, pids=[]), FakeGpu(100)], missing=[symbol]).env
    summary = shell.record("--gpus", "all", "run", "--", "sleep", "0.3")
    assert (summary["job"]["gpus"], watts(summary, "gpu")) == (2, pytest.approx(300, rel=0.02))


@pytest.mark.parametrize("symbols", ESSENTIAL)
def test_a_driver_whose_gpus_cannot_be_opened_is_not_taken_for_a_node_without_any(shell, symbols):
    shell.env |= FakeNvml(shell.folder / "nvml", missing=set(symbols) & set(nvml_symbols())).env
    assert {"sensor_problem", "unmeasured"} <= codes(shell.record("run", "--", "true"))


def test_a_failed_sensor_shows_in_every_table_and_page_made_from_its_run(shell):
    shell.hpcenergy("-o", "sound.h5", "run", "--", "true", env=FakeNvml(shell.folder / "sound").env)
    shell.env |= FakeNvml(shell.folder / "nvml", faults=[Fault("nvmlInit")]).env
    study = shell.hpcenergy(
        "study", "--ranks", "1,2", "--repeats", 1, "--warm-ups", 0, "-o", "out", "--", "mpiexec", "true"
    )
    failed = next(shell.folder.glob("out/*.h5"))
    texts = {"study": study.stdout + study.stderr}
    for words in (["scaling", "out"], ["compare", "sound.h5", failed], ["summarize", failed]):
        texts[words[0]] = shell.hpcenergy(*words).stdout
        warnings = json.loads(shell.hpcenergy(*words, "--format", "json").stdout)["warnings"]
        assert {"sensor_problem", "unmeasured"} <= {warning["code"] for warning in warnings}
        rows = csv.DictReader(shell.hpcenergy(*words, "--format", "csv").stdout.splitlines())
        assert any("unmeasured" in (row["warnings"] or "") for row in rows)
    for name in (failed, "out"):
        shell.hpcenergy("report", name, "-o", "page.html")
        texts[name] = (shell.folder / "page.html").read_text()
    for name, text in texts.items():
        assert "NVML did not start" in " ".join(text.split()), name
        assert "CPU only" not in text, name


def test_an_amd_library_that_is_not_thread_safe_gives_each_card_its_own_power(shell, node):
    amd(shell, node, eight_cards(), shares_table=True)
    summary = shell.record("--sensors", "amdsmi", "--gpus", "all", *SLEEP)
    assert watts(summary, "gpu") == pytest.approx(1600, rel=0.02)
    assert "impossible_reading" not in codes(summary)


def test_a_process_that_amdsmi_lists_on_every_card_counts_only_its_own(shell, node):
    pids = shell.folder / "pids"
    first, *others = eight_cards(pid_file=pids)
    amd(shell, node, [replace(first, watts=400), *others])
    program = f"import os, time; print(os.getpid(), file=open('{pids}', 'a'), flush=True); time.sleep(2)"
    summary = shell.record("run", "--", sys.executable, "-c", program, env={"ROCR_VISIBLE_DEVICES": 0})
    assert (summary["job"]["gpus"], watts(summary, "gpu")) == (1, pytest.approx(400, rel=0.02))


@pytest.mark.parametrize(
    "fault", [{"counter_watts": 0.005}, {"counter_watts": 0, "counter_jitter_joules": 60}]
)
@pytest.mark.parametrize("sources", ["auto", "amdsmi"])
def test_an_amd_counter_that_creeps_or_jitters_yields_to_the_power(shell, node, fault, sources):
    amd(shell, node, [Die("0000:10:00.0", 250, **fault)])
    summary = shell.record("--sensors", sources, "--gpus", "all", "run", "--", "sleep", 2)
    assert watts(summary, "gpu") == pytest.approx(250, rel=0.02)
    assert codes(summary) & {"dead_sensor", "impossible_reading", "sensors_disagree"}


def test_a_cray_whose_accelerators_are_not_in_pci_order_gives_the_card_with_the_address(shell, node):
    shell.env |= add_amdgpu(node.root, mi250x((400, 92, 90, 88)))
    with node.cray(node=900, accel0=92, accel1=400, accel2=88, accel3=90):
        summary = shell.record(*SLEEP, env={"ROCR_VISIBLE_DEVICES": "0,1"})
    assert watts(summary, "gpu") == pytest.approx(400, rel=0.08)


def test_a_grace_hopper_s_module_counts_although_the_gpu_s_own_field_fails(shell, node):
    node.cpus(1, 8, model="Grace")
    gpu = FakeGpu(400, module_watts=600, module_buffer=False, gpu_scope=False)
    shell.env |= FakeNvml(shell.folder / "nvml", [gpu]).env
    assert watts(shell.record(*SLEEP), "combined") == pytest.approx(600, rel=0.08)


def test_a_meter_that_reads_unknown_for_a_moment_has_a_gap(shell, node):
    def reading(seconds):
        return 4294967295000 if seconds % 1 > 0.8 else 200 * 10**6

    files = {
        "power1_oem_info": "Grace Power Socket 0",
        "power1_average": reading,
        "power1_average_interval": 50,
    }
    with node.cpus(1, 8, model="Grace").hwmon("power_meter", files):
        summary = shell.record(*SLEEP)
    assert watts(summary) == pytest.approx(200, rel=0.01)
    assert {"impossible_reading", "gap"} <= codes(summary)


def test_an_a64fx_that_shows_six_packages_is_one_chip(shell, node):
    (shell.folder / "site.toml").write_text("[tdp]\nA64FX = 160\n")
    one = FakeNode(shell.folder / "one").cpus(1, 48, model="A64FX", gib=32)
    six = FakeNode(shell.folder / "six").cpus(6, 48, model="A64FX", gib=32)
    models = []
    for machine in (one, six):
        shell.hpcenergy("run", "--", "true", env=machine.env | {"HPCENERGY_CONFIG": "site.toml"})
        summary = shell.summary()
        models.append([sensor["covers"] for sensor in summary["sensors"]])
        assert watts(summary, "cpu") <= 160
        assert watts(summary, "ram") < 15
    assert models == [[["cpu:0"], ["ram:0"]]] * 2
