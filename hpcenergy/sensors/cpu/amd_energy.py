"""CPU package energy from AMD's amd_energy driver, which some sites load in place of powercap."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Problem
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, chips, entries, read_text, readable

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "amd_energy"
INTERVAL_SECONDS = 0.1

# The other labels, "EcoreNNN", are parts of a socket.
_SOCKET = re.compile(r"Esocket(\d+)")


def probe(machine: Machine) -> Found:
    """Find the driver's energy counter for each socket."""
    counters = {
        int(label[1]): f"{chip}/{name.removesuffix('_label')}_input"
        for chip in chips(machine.sysfs, "amd_energy")
        for name in entries(chip)
        if name.endswith("_label") and (label := _SOCKET.fullmatch(read_text(f"{chip}/{name}")))
    }
    # The driver widens the register to 64 bits, so the counter does not wrap.
    channels = [
        (machine.socket_sensor(SOURCE, "cpu", socket, {"energy": INTERVAL_SECONDS}), "energy", path, 1e-6)
        for socket, path in sorted(counters.items())
        if readable(path)
    ]
    found = Found(readers=[FileReader(SOURCE, INTERVAL_SECONDS, channels)] if channels else [])
    if len(channels) < len(counters):
        fix = (
            f"sudo chmod a+r {shlex.quote(machine.sysfs)}/devices/platform/amd_energy*/hwmon/*/energy*_input"
        )
        found.problems.append(Problem(SOURCE, "cpu", "amd_energy counters are readable by root only", fix))
    return found
