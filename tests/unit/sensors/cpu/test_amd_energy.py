from hpcenergy.sensors.cpu import amd_energy
from support.machines import FakeNode, counter_watts, probe_node, sensors_of


def test_sockets_are_read_and_their_cores_are_not(tmp_path):
    node = FakeNode(tmp_path).cpus(sockets=2).amd_energy(120)
    assert counter_watts(amd_energy, node) == {"cpu0": 120, "cpu1": 120}
    assert sensors_of(probe_node(amd_energy, node))["cpu1"].covers == ["cpu:1"]


def test_root_only_counters_are_a_problem_with_a_fix(tmp_path):
    found = probe_node(amd_energy, FakeNode(tmp_path).cpus().amd_energy(120, root_only=True))
    (problem,) = found.problems
    assert not found.readers
    assert list(tmp_path.glob(problem.fix.removeprefix(f"sudo chmod a+r {tmp_path}/")))
