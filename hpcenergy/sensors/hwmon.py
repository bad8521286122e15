"""Finding the kernel's hwmon chips, and polling a set of sysfs files together."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from hpcenergy.model.sensor import Sensor
from hpcenergy.sensors.base import Reading
from hpcenergy.sensors.sysfs import NumberFile, entries, read_text

#: A sensor, one of its quantities, the file that holds it, and the factor to the quantity's unit.
Channel = tuple[Sensor, str, str, float]


def chips(sysfs: str, name: str) -> list[str]:
    """List the folders of the chips with this name, by number. The numbers change from boot to boot."""
    root = f"{sysfs}/class/hwmon"
    folders = (f"{root}/{entry}" for entry in sorted(entries(root), key=len))
    # Drivers that use the older interface keep their files in the parent device.
    return [f for f in folders if (read_text(f"{f}/name") or read_text(f"{f}/device/name")) == name]


def power_meters(sysfs: str) -> list[str]:
    """List the folders that hold the files of the firmware's ACPI power meters."""
    # Linux 6.15 moved the files up from the device.
    folders = (folder for chip in chips(sysfs, "power_meter") for folder in (chip, f"{chip}/device"))
    return [folder for folder in folders if os.path.exists(f"{folder}/power1_average")]


def pci_address(chip: str) -> str:
    """Find the address of the device that a chip belongs to, such as ``0000:3a:00.0``."""
    return os.path.basename(os.path.realpath(f"{chip}/device"))


def readable(path: str) -> bool:
    """Tell whether a file can be read, by trying it."""
    try:
        NumberFile(path).close()
    except OSError:
        return False
    return True


class FileReader:
    """Reads a number from each of some files. Creating one raises OSError if any cannot be read."""

    def __init__(self, key: str, interval_seconds: float, channels: Iterable[Channel]) -> None:
        self.key = key
        self.interval_seconds = interval_seconds
        self._files = [(sensor, name, NumberFile(path), scale) for sensor, name, path, scale in channels]
        self.sensors = list({sensor.id: sensor for sensor, *_ in self._files}.values())

    def read(self, last: bool) -> list[Reading]:
        return [
            Reading(sensor, quantity, time.monotonic_ns(), file.read() * scale)
            for sensor, quantity, file, scale in self._files
        ]
