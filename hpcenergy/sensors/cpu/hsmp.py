"""CPU package power from the management processor of an EPYC, Milan or later. Every user may read it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Problem
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, chips, readable

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "hsmp"
INTERVAL_SECONDS = 0.1


def probe(machine: Machine) -> Found:
    """Find each socket's power."""
    paths = [f"{chip}/power1_input" for chip in chips(machine.sysfs, "amd_hsmp_hwmon")]
    # On an MI300A it includes the GPU, and amdsmi reads the same.
    if not paths or "MI300A" in machine.cpu_model:
        return Found()
    # Only their order tells which socket each one is.
    if len(paths) != len(machine.sockets) or not all(map(readable, paths)):
        return Found(problems=[Problem(SOURCE, "cpu", "HSMP does not give the power of every socket")])
    channels = [
        (
            machine.socket_sensor(SOURCE, "cpu", socket, {"power_instant": INTERVAL_SECONDS}),
            "power_instant",
            path,
            1e-6,
        )
        for socket, path in zip(machine.sockets, paths, strict=True)
    ]
    return Found([FileReader(SOURCE, INTERVAL_SECONDS, channels)])
