"""CPU package and DRAM energy from the RAPL counters in the kernel's powercap tree."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Literal, NamedTuple

from hpcenergy.sensors.base import Found, Problem, Sensor
from hpcenergy.sensors.hwmon import FileReader, readable
from hpcenergy.sensors.sysfs import entries, read_int, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "rapl"
INTERVAL_SECONDS = 0.1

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
    """The package and DRAM zones, readable or not. A folder's number says nothing of its socket."""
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


def probe(machine: Machine) -> Found:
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
    sensor = Sensor(
        id=machine.part_id(zone.domain, zone.socket),
        domain=zone.domain,
        source=SOURCE,
        covers=[f"{zone.domain}:{zone.socket}"],
        name=machine.cpu_model if zone.domain == "cpu" else "DRAM",
        period_seconds={"energy": INTERVAL_SECONDS},
        wrap_joules=(read_int(f"{zone.folder}/max_energy_range_uj") or 0) / 1e6,
    )
    if zone.die is not None:
        sensor.details = {"die": zone.die, "sum_with": sensor.id}
        sensor.id += f".die{zone.die}"
    return sensor
