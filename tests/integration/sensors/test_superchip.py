"""Each test runs the real pynvml on the test library, in a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from support.hardware import FakeGpu, FakeNvml
from support.machines import FakeNode

PROGRAM = """
import json, sys
from hpcenergy.sensors import machine
from hpcenergy.sensors.nvidia import nvml
report = []
for reader in nvml.probe(machine.Machine(sys.argv[1])).readers:
    readings = [*reader.read(False), *reader.read(True)]
    for sensor in reader.sensors:
        values = {r.quantity: r.value for r in readings if r.sensor is sensor}
        report.append({"id": sensor.id.rpartition(":")[2], "covers": sensor.covers, **values})
json.dump(report, sys.stdout)
"""


@pytest.fixture
def node(tmp_path):
    return FakeNode(tmp_path / "sys").cpus(sockets=2, model="Grace", package_ids=[36, 2364])


def run(node, *gpus, **env):
    library = FakeNvml(node.root.with_name("lib"), gpus)
    command = [sys.executable, "-W", "error", "-c", PROGRAM, node.root]
    return json.loads(subprocess.check_output(command, env=os.environ | library.env | env))


def superchip(uuid="GPU-a", **options):
    return FakeGpu(watts=400, module_watts=600, uuid=uuid, **options)


def test_a_gh200_has_a_second_sensor_which_owns_the_energy_counter(node):
    gpu, module = run(node, superchip())
    assert (gpu["power"], module["power"]) == (400, 600)
    assert (module["id"], module["covers"]) == ("module0", ["cpu:0", "ram:0", "gpu:GPU-a"])
    assert ("energy" in gpu, "energy" in module) == (False, True)


@pytest.mark.parametrize(("instant", "quantity"), [(True, "power_instant"), (False, "power_average")])
def test_a_module_without_a_buffer_is_polled(node, instant, quantity):
    gpu, module = run(node, superchip(module_buffer=False, instant=instant))
    assert (gpu["power"], module[quantity]) == (400, 600)
    assert quantity not in gpu


def test_a_driver_that_ignores_the_scope_gives_no_module(node):
    assert [sensor["id"] for sensor in run(node, FakeGpu(uuid="GPU-a", ignores_scope=True))] == ["GPU-a"]


def test_both_gpus_of_a_gb200_report_one_module(node):
    report = run(node, *(superchip(f"GPU-{name}", architecture=10) for name in "abcd"))
    assert [sensor["id"] for sensor in report[1::2]] == ["module0", "module0", "module1", "module1"]
    assert report[5]["covers"] == report[7]["covers"] == ["cpu:1", "ram:1", "gpu:GPU-c", "gpu:GPU-d"]


@pytest.mark.parametrize(
    ("pci_sockets", "near_cpu"),
    [([1, 1, 0, 0], None), ([], 1), ([None, None], None)],
    ids=["numa", "nvml", "pci"],
)
def test_a_process_confined_to_one_gpu_finds_its_socket(node, pci_sockets, near_cpu):
    for socket in pci_sockets:
        node.nvidia_gpu(socket)
    _, module = run(node, superchip(), superchip("GPU-b", near_cpu=near_cpu), FAKE_NVML_VISIBLE="1")
    assert module["id"] == "module1"
