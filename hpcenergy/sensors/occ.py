"""The on-chip controller of IBM's POWER: the node, and each chip and its memory. Every user may read it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Domain, Problem
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import Channel, FileReader, chips, entries, read_int, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "occ"
INTERVAL_SECONDS = 0.1

_FILE = re.compile(r"(power|energy)\d+_label")
# Others, such as "Chip 0 Vdd" and "APSS 3", are rails inside these. The GPUs have a source of their own.
_LABEL = re.compile(r"System|Chip (?P<chip>\d+)(?P<memory> Memory)?")
_QUANTITIES = {"power": "power_instant", "energy": "energy"}


def _files(sysfs: str) -> dict[tuple[Domain, int], dict[str, str]]:
    """Find the file of each quantity, by domain and chip."""
    found: dict[tuple[Domain, int], dict[str, str]] = {}
    for folder in chips(sysfs, "ibmpowernv"):
        for name in filter(None, map(_FILE.fullmatch, entries(folder))):
            path = f"{folder}/{name[0].removesuffix('label')}input"
            # A board without the measuring chip still lists its sensors, which read 0.
            if (label := _LABEL.fullmatch(read_text(f"{folder}/{name[0]}"))) and read_int(path):
                domain: Domain = "ram" if label["memory"] else "cpu" if label["chip"] else "node"
                found.setdefault((domain, int(label["chip"] or 0)), {})[_QUANTITIES[name[1]]] = path
    return found


def probe(machine: Machine) -> Found:
    """Find the controller's sensors."""
    files = _files(machine.sysfs)
    # The chips have numbers such as 0 and 8.
    numbers = sorted({chip for domain, chip in files if domain != "node"})
    sockets = dict(zip(numbers, machine.sockets, strict=True)) if len(numbers) == len(machine.sockets) else {}
    channels: list[Channel] = []
    for (domain, chip), paths in files.items():
        periods = dict.fromkeys(paths, INTERVAL_SECONDS)
        if domain == "node":
            sensor = machine.node_sensor(SOURCE, "Node")
            sensor.period_seconds = periods
        elif sockets:
            sensor = machine.socket_sensor(SOURCE, domain, sockets[chip], periods)
        else:
            continue
        channels += [(sensor, quantity, path, 1e-6) for quantity, path in paths.items()]
    found = Found([FileReader(SOURCE, INTERVAL_SECONDS, channels)] if channels else [])
    if numbers and not sockets:
        found.problems.append(Problem(SOURCE, "cpu", "the OCC does not give the power of every socket"))
    return found
