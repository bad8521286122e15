"""CPU package and DRAM energy from the RAPL counters in the kernel's powercap tree."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Problem, Sensor
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, Zone, read_int, readable, zones

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "rapl"
INTERVAL_SECONDS = 0.1


def probe(machine: Machine) -> Found:
    """Find the RAPL counters that this user can read."""
    present = zones(machine.sysfs)
    refused = [zone for zone in present if not readable(zone.counter)]
    # Some of a socket's dies would pass for the whole socket.
    incomplete = {(zone.domain, zone.socket) for zone in refused}
    channels = [
        (_sensor(zone, machine), "energy", zone.counter, 1e-6)
        for zone in present
        if (zone.domain, zone.socket) not in incomplete
    ]
    found = Found(readers=[FileReader(SOURCE, INTERVAL_SECONDS, channels)] if channels else [])
    if refused:
        domain = min(zone.domain for zone in refused)  # "cpu" if any is: one problem, as one fix does
        fix = f"sudo chmod a+r {shlex.quote(machine.sysfs)}/class/powercap/intel-rapl:*/energy_uj"
        found.problems.append(Problem(SOURCE, domain, "RAPL counters are readable by root only", fix))
    return found


def _sensor(zone: Zone, machine: Machine) -> Sensor:
    sensor = machine.socket_sensor(SOURCE, zone.domain, zone.socket, {"energy": INTERVAL_SECONDS})
    sensor.wrap_joules = (read_int(f"{zone.folder}/max_energy_range_uj") or 0) / 1e6
    if zone.die is not None:
        sensor.details = {"die": zone.die, "sum_with": sensor.id}
        sensor.id += f".die{zone.die}"
    return sensor
