import subprocess
import sys

from hpcenergy.sensors import registry
from hpcenergy.sensors.cpu import powercap
from hpcenergy.sensors.machine import Machine


def test_an_unexpected_exception_becomes_a_one_line_problem(monkeypatch):
    def broken(machine):
        raise RuntimeError("two\nlines")

    monkeypatch.setattr(powercap, "probe", broken)
    (problem,) = registry.probe("rapl", Machine()).problems
    assert problem[:3] == ("rapl", "cpu", "probing failed with RuntimeError: two lines")


def test_without_a_driver_nvml_is_silent_and_pynvml_is_never_imported():
    program = """
import ctypes, sys
from hpcenergy.model.option_values import SOURCES
from hpcenergy.sensors import base, machine, registry
def absent(name):
    raise OSError(name)
ctypes.CDLL = absent
assert "hpcenergy.sensors.nvidia.nvml" not in sys.modules
found = {name: registry.probe(name, machine.Machine()) for name in SOURCES}
assert found["nvml"] == base.Found() and found["estimate"].readers
assert not {"pynvml", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
