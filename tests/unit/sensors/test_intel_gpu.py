import pytest

from hpcenergy.model.sensor import Gpu
from hpcenergy.sensors import intel_gpu
from hpcenergy.sensors.base import Found
from support.machines import FakeNode, counter_watts, probe_node, sensors_of

FIRST, SECOND = "0000:18:00.0", "0001:0c:00.0"


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_cards_count_once_in_pci_order_and_name_their_tiles(tmp_path, driver):
    node = FakeNode(tmp_path).intel_gpu(SECOND, 100, driver=driver)
    node.intel_gpu(FIRST, 500, tiles=2, driver=driver)
    found = probe_node(intel_gpu, node)
    assert found.gpus == [
        Gpu(FIRST, "level_zero", [f"{FIRST}.0", f"{FIRST}.1"]),
        Gpu(SECOND, "level_zero", []),
    ]
    sensor = sensors_of(found)[FIRST]
    assert (sensor.covers, sensor.details) == ([f"gpu:{FIRST}"], {"pci_bus_id": FIRST})
    assert counter_watts(intel_gpu, node) == {FIRST: 500, SECOND: 100}


def test_the_package_stands_in_for_a_missing_card_counter(tmp_path):
    node = FakeNode(tmp_path).intel_gpu(FIRST, 100, driver="xe", card_counter=False)
    assert counter_watts(intel_gpu, node) == {FIRST: 80}


def test_a_card_with_no_counter_is_listed_and_reported(tmp_path):
    found = probe_node(intel_gpu, FakeNode(tmp_path).intel_gpu(FIRST, 100, card_counter=False))
    assert (len(found.gpus), found.readers) == (1, [])
    assert FIRST in found.problems[0].reason


def test_integrated_graphics_are_left_to_the_cpu_package(tmp_path):
    assert probe_node(intel_gpu, FakeNode(tmp_path).intel_gpu("0000:00:02.0", 10)) == Found()
