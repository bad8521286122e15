import math

import pytest

from hpcenergy.model.sensor import Sensor
from hpcenergy.sensors import cray, grace, intel_gpu, sysfs
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.cpu import amd_energy, perf
from support.machines import FakeNode, probe_node


def test_chips_are_found_by_name_in_either_layout_and_in_order_of_number(tmp_path):
    node = FakeNode(tmp_path)
    for n in range(12):
        node.hwmon("wanted" if n in (2, 10) else "other", {}, in_device=n == 10)
    assert sysfs.chips(str(tmp_path), "wanted") == [f"{tmp_path}/class/hwmon/hwmon{n}" for n in (2, 10)]


def test_files_are_scaled_and_a_failed_read_is_not_a_number(tmp_path):
    FakeNode(tmp_path).write("a", 3000).write("b", 1)
    sensor = Sensor("x", "gpu", "test", [])
    channels = [(sensor, "energy", f"{tmp_path}/a", 1e-3), (sensor, "clock", f"{tmp_path}/b", 1)]
    reader = sysfs.FileReader("test", 0.1, channels)
    (tmp_path / "b").unlink()
    energy, clock = reader.read(False)
    assert reader.sensors == [sensor]
    assert energy.value == 3
    assert math.isnan(clock.value)


@pytest.mark.parametrize("source", [amd_energy, cray, grace, intel_gpu, perf])
def test_a_source_without_its_hardware_finds_nothing_and_says_nothing(tmp_path, source):
    node = FakeNode(tmp_path).cpus().hwmon("k10temp", {}).power_meter("Meter measures total domain", 300)
    assert probe_node(source, node) == Found()
