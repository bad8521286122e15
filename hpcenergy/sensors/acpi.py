"""The firmware's ACPI power meter, which on most servers reads the whole node at its power supplies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Problem
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, power_meters, read_int, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "acpi"
#: A read runs firmware code, and may ask the board's controller.
INTERVAL_SECONDS = 1.0
#: A mean over more than this says little of when the energy was spent. Some servers have 300 s.
_LONGEST_WINDOW_SECONDS = 30


def probe(machine: Machine) -> Found:
    """Find the node's power meter."""
    # A Grace has one for each of its parts, which have their own source.
    folders = [
        folder
        for folder in ([] if machine.is_grace else power_meters(machine.sysfs))
        if "socket" not in read_text(f"{folder}/power1_oem_info").lower()
    ]
    if not folders:
        return Found()
    path = f"{folders[0]}/power1_average"
    window = (read_int(f"{folders[0]}/power1_average_interval") or 0) / 1000
    if len(folders) > 1:
        return _refused(f"there are {len(folders)} ACPI power meters, and nothing says what each one covers")
    if window > _LONGEST_WINDOW_SECONDS:
        reason = f"the ACPI power meter gives means of {window:.0f} s, which is too slow"
        return _refused(reason, f"echo 1000 | sudo tee {path}_interval")
    if not read_int(path):
        return _refused("the ACPI power meter gives no reading")
    sensor = machine.node_sensor(SOURCE, "ACPI power meter")
    sensor.period_seconds, sensor.average_seconds = {"power_average": INTERVAL_SECONDS}, window
    return Found([FileReader(SOURCE, INTERVAL_SECONDS, [(sensor, "power_average", path, 1e-6)])])


def _refused(reason: str, fix: str = "") -> Found:
    return Found(problems=[Problem(SOURCE, "node", reason, fix)])
