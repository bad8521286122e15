import math
import os
import time

import pytest

from hpcenergy.sensors import sysfs
from hpcenergy.sensors.cpu import powercap
from hpcenergy.sensors.machine import Machine
from support.hardware import FakeRapl, Zone, packages

HOST = os.uname().nodename


def probe(rapl):
    return powercap.probe(Machine(str(rapl.root)))


def joules(reader):
    return {r.sensor.id.removeprefix(f"{HOST}:"): r.value for r in reader.read(False)}


def watts(root, *zones):
    rapl = FakeRapl(root, *zones)
    (reader,) = probe(rapl).readers
    before = joules(reader)
    rapl.set_elapsed(1.0)
    return {name: round(value - before[name], 3) for name, value in joules(reader).items()}


def test_a_node_without_powercap_finds_nothing_and_says_nothing(tmp_path):
    found = probe(FakeRapl(tmp_path))
    assert (found.readers, found.problems) == ([], [])


def test_overlapping_zones_are_skipped(tmp_path):
    assert watts(
        tmp_path,
        Zone("intel-rapl-mmio:0", "package-0", 3.7),
        Zone("intel-rapl-mmio:0:0", "dram", 1),
        Zone("intel-rapl:0", "package-0", 3.8),
        Zone("intel-rapl:0:0", "core", 0.8),
        Zone("intel-rapl:0:1", "uncore", 0.2),
        Zone("intel-rapl:1", "psys", 9.6),
    ) == {"cpu0": 3.8}


def test_the_socket_comes_from_the_name_and_dram_follows_its_parent(tmp_path):
    assert watts(
        tmp_path,
        Zone("intel-rapl:0", "package-0", 100),
        Zone("intel-rapl:1", "psys", 300),
        Zone("intel-rapl:2", "package-1", 110),
        Zone("intel-rapl:2:0", "dram", 11),
        Zone("intel-rapl:a", "package-2", 120),
        Zone("intel-rapl:a/intel-rapl:a:0", "dram", 12),
    ) == {"cpu0": 100, "cpu1": 110, "ram1": 11, "cpu2": 120, "ram2": 12}


def test_each_socket_has_its_own_dram(tmp_path):
    found = watts(tmp_path, *packages(100, 4, sockets=4))
    assert sum(value for name, value in found.items() if name.startswith("ram")) == 16


def test_each_die_is_a_sensor_that_names_its_socket(tmp_path):
    rapl = FakeRapl(
        tmp_path,
        Zone("intel-rapl:0", "package-0-die-0", 68),
        Zone("intel-rapl:1", "package-0-die-1", 68),
        Zone("intel-rapl:1:0", "dram", 5),
    )
    assert [(s.id, s.covers, s.details) for s in probe(rapl).readers[0].sensors] == [
        (f"{HOST}:cpu0.die0", ["cpu:0"], {"die": 0, "sum_with": f"{HOST}:cpu0"}),
        (f"{HOST}:cpu0.die1", ["cpu:0"], {"die": 1, "sum_with": f"{HOST}:cpu0"}),
        (f"{HOST}:ram0.die1", ["ram:0"], {"die": 1, "sum_with": f"{HOST}:ram0"}),
    ]


def test_one_die_does_not_pass_for_a_socket_whose_other_is_refused(tmp_path):
    dies = [Zone(f"intel-rapl:{die}", f"package-0-die-{die}", 68, root_only=die == 1) for die in (0, 1)]
    assert probe(FakeRapl(tmp_path, *dies)).readers == []


def test_counters_stay_raw_and_each_has_its_own_range(tmp_path):
    rapl = FakeRapl(
        tmp_path,
        Zone("intel-rapl:0", "package-0", 2, start_joules=262143),
        Zone("intel-rapl:0:0", "dram", 1, wrap_joules=65712.999613),
    )
    (reader,) = probe(rapl).readers
    assert [sensor.wrap_joules for sensor in reader.sensors] == [262143.999938, 65712.999613]
    rapl.set_elapsed(1.0)
    assert joules(reader)["cpu0"] == pytest.approx(1.000062)


@pytest.mark.parametrize("text", ["", "nonsense\n", None])
def test_a_failed_read_is_nan_and_the_next_one_works(tmp_path, text):
    rapl = FakeRapl(tmp_path, *packages(2))
    (reader,) = probe(rapl).readers
    counter = rapl.counter_path(rapl.zones[0])
    if text is None:
        counter.unlink()
    else:
        counter.write_text(text)
    assert math.isnan(joules(reader)["cpu0"])
    rapl.set_elapsed(1.0)
    assert joules(reader)["cpu0"] == 3


def test_root_only_counters_give_one_problem_with_a_fix(tmp_path):
    found = probe(FakeRapl(tmp_path, *packages(100, 10, sockets=2, root_only=True)))
    (problem,) = found.problems
    assert found.readers == []
    assert (problem.domain, problem.reason) == ("cpu", "RAPL counters are readable by root only")
    assert problem.fix == f"sudo chmod a+r {tmp_path}/class/powercap/intel-rapl:*/energy_uj"


def test_a_kernel_file_stays_open_between_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(sysfs, "ROOT", str(tmp_path))
    path = tmp_path / "energy"
    path.write_text("1 J\n")
    number = sysfs.NumberFile(str(path))
    path.write_text("2 J\n")
    path.unlink()
    assert [number.read(), number.read()] == [2, 2]


def test_a_running_test_tree_advances_all_but_frozen_counters(tmp_path):
    zones = Zone("intel-rapl:0", "package-0", 100), Zone("intel-rapl:0:0", "dram", 10, frozen=True)
    with FakeRapl(tmp_path, *zones) as rapl:
        (reader,) = probe(rapl).readers
        while joules(reader)["cpu0"] < 3:
            time.sleep(0.005)
        assert joules(reader)["ram0"] == 1
