import pytest

from hpcenergy.sensors import grace
from support.machines import FakeNode, probe_node, sensors_of, short_id


@pytest.fixture
def node(tmp_path):
    return FakeNode(tmp_path).cpus(model="Grace")


def watts(node):
    (reader,) = probe_node(grace, node).readers
    return {short_id(r.sensor): round(r.value, 3) for r in reader.read(False)}


@pytest.mark.parametrize("in_device", [True, False])
def test_the_module_and_the_socket_are_read_and_the_inner_rails_are_not(node, in_device):
    assert watts(node.grace(150, 600, in_device=in_device)) == {"module0": 600, "cpu0": 150}
    module, cpu = sensors_of(probe_node(grace, node)).values()
    assert (module.domain, module.covers) == ("combined", ["cpu:0", "ram:0", "accel:0"])
    assert (cpu.domain, cpu.covers) == ("cpu", ["cpu:0", "ram:0"])


@pytest.mark.parametrize(("gpus_per_module", "covered"), [(1, ["accel:1"]), (2, ["accel:2", "accel:3"])])
def test_a_module_covers_its_own_gpus(tmp_path, gpus_per_module, covered):
    node = FakeNode(tmp_path).cpus(sockets=2, model="Grace", package_ids=[36, 2364])
    module = sensors_of(probe_node(grace, node.grace(150, 600, gpus_per_module=gpus_per_module)))["module1"]
    assert module.covers == ["cpu:1", "ram:1", *covered]
    assert module.details == {"accelerators": 2 * gpus_per_module}


def test_a_card_in_a_slot_is_not_part_of_the_module(node):
    node.power_meter("Module Power Socket 0", 600)
    node.nvidia_gpu(address="0002:01:00.0").nvidia_gpu(address="0009:01:00.0")
    assert sensors_of(probe_node(grace, node))["module0"].covers == ["cpu:0", "ram:0", "accel:1"]


def test_a_module_meter_is_ignored_where_there_is_no_gpu(node):
    node.grace(150, 300, gpus_per_module=0).write("bus/pci/devices/0000:00:00.0/class", "0x060400")
    assert watts(node) == {"cpu0": 150}


@pytest.mark.parametrize(
    "label", ["TH500 Power Socket 0", "Total Power socket 0", "Total Power socket 0 in uW"]
)
def test_other_names_for_the_socket_are_known_and_meters_that_read_0_are_skipped(node, label):
    assert watts(node.grace(0, 0).power_meter(label, 90)) == {"cpu0": 90}


@pytest.mark.parametrize("interval_ms", [50, 1000])
def test_polling_follows_the_firmwares_window(node, interval_ms):
    (reader,) = probe_node(grace, node.grace(150, interval_ms=interval_ms)).readers
    (sensor,) = reader.sensors
    assert sensor.period_seconds == {"power_average": interval_ms / 1000}
    assert reader.interval_seconds == sensor.average_seconds == interval_ms / 1000


def test_a_grace_without_working_meters_says_why(node):
    assert probe_node(grace, node).problems[0].fix == "sudo modprobe acpi_power_meter"
    found = probe_node(grace, node.grace(0))
    assert (found.readers, found.problems[0].reason) == ([], "Grace's power meters give no reading")
