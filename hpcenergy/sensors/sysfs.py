"""Reading the kernel's files: single values, hwmon chips and RAPL zones."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from hpcenergy.model.sensor import Sensor
from hpcenergy.sensors.base import Reading

ROOT = "/sys"


def read_text(path: str) -> str:
    """Read a file's text without surrounding space. Return "" if it cannot be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def read_int(path: str) -> int | None:
    try:
        return int(read_text(path))
    except ValueError:
        return None


def entries(folder: str) -> list[str]:
    """List the names in a folder, sorted. The list is empty if the folder cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def cpu_list(text: str) -> list[int]:
    """Expand a list of CPUs such as ``0-3,64``. Any other text gives an empty list."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    except ValueError:
        return []
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


class NumberFile:
    """A file that starts with an integer and is read many times a second.

    Creating one raises OSError if the file cannot be read: modes do not tell, as a driver or a
    security module may refuse only the read itself.
    """

    def __init__(self, path: str) -> None:
        self._descriptor: int | None = None
        self._path = path
        # The kernel makes the text anew at each read from offset 0. Elsewhere the file may be
        # replaced, and an open descriptor would keep showing the old one.
        self._keep_open = path.startswith(ROOT + "/")
        self._bytes()

    def read(self) -> float:
        """Read the number. Return NaN if the read failed or gave none."""
        try:
            return float(int(self._bytes().split()[0]))
        except (OSError, ValueError, IndexError):
            return math.nan

    def _bytes(self) -> bytes:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        try:
            return os.pread(self._descriptor, 64, 0)
        except OSError:
            # A zone that goes away and returns, as with CPU hotplug, needs a new descriptor.
            self.close()
            raise
        finally:
            if not self._keep_open:
                self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    __del__ = close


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


# AMD's zones have this name too. "intel-rapl-mmio:N" repeats a package, and does not match.
_TOP_ZONE = re.compile(r"intel-rapl:[0-9a-f]+")
# The package contains "core" and "uncore", and "psys" overlaps everything.
_PACKAGE = re.compile(r"package-(\d+)(?:-die-(\d+))?")


class Zone(NamedTuple):
    folder: str
    domain: Literal["cpu", "ram"]
    socket: int
    die: int | None

    @property
    def counter(self) -> str:
        return f"{self.folder}/energy_uj"


def zones(sysfs: str) -> list[Zone]:
    """List the package and DRAM zones, readable or not. A folder's number says nothing of its socket."""
    root = f"{sysfs}/class/powercap"
    names = entries(root)
    found: dict[tuple[int, int, str], Zone] = {}
    for top in filter(_TOP_ZONE.fullmatch, names):
        package = _PACKAGE.fullmatch(read_text(f"{root}/{top}/name"))
        if not package:
            continue
        socket, die = int(package[1]), int(package[2]) if package[2] else None
        found.setdefault((socket, die or 0, "cpu"), Zone(f"{root}/{top}", "cpu", socket, die))
        # The kernel shows a child both beside and inside its parent; a copied tree may have either.
        for folder in (root, f"{root}/{top}"):
            for child in entries(folder):
                if child.startswith(f"{top}:") and read_text(f"{folder}/{child}/name") == "dram":
                    found.setdefault((socket, die or 0, "ram"), Zone(f"{folder}/{child}", "ram", socket, die))
    return [found[key] for key in sorted(found)]
