"""Intel's discrete GPUs, from the energy counters of the i915 and xe drivers."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Gpu, Problem, Sensor
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, chips, entries, pci_address, read_text, readable

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "intel"
INTERVAL_SECONDS = 0.1

# Integrated graphics are always here, and the CPU package's counter includes them.
_INTEGRATED = "0000:00:02.0"
# The whole card; failing that, in xe, the GPU's package, which is inside it.
_COUNTERS = ("energy1_input", "energy2_input")


def probe(machine: Machine) -> Found:
    """Find Intel's discrete GPUs and their energy counters."""
    cards = {pci_address(chip): chip for driver in ("i915", "xe") for chip in chips(machine.sysfs, driver)}
    cards.pop(_INTEGRATED, None)
    found, channels = Found(), []
    for address, chip in sorted(cards.items()):
        tiles = _count_tiles(f"{chip}/device")
        found.gpus.append(Gpu(address, "level_zero", [f"{address}.{n}" for n in range(tiles) if tiles > 1]))
        counter = next(filter(readable, (f"{chip}/{name}" for name in _COUNTERS)), None)
        if counter:
            channels.append((_sensor(address), "energy", counter, 1e-6))
        else:
            found.problems.append(Problem(SOURCE, "gpu", f"Intel GPU {address} has no readable counter"))
    if channels:
        found.readers.append(FileReader(SOURCE, INTERVAL_SECONDS, channels))
    return found


def _count_tiles(device: str) -> int:
    """Count a card's tiles. xe gives each a folder, and i915 a chip whose counter is part of the card's."""
    names = entries(device) + [read_text(f"{device}/hwmon/{n}/name") for n in entries(f"{device}/hwmon")]
    return sum(bool(re.fullmatch(r"(tile|i915_gt)\d+", name)) for name in names)


def _sensor(address: str) -> Sensor:
    # Both drivers widen the register to 64 bits, so the counter does not wrap.
    return Sensor(
        id=address,
        domain="gpu",
        source=SOURCE,
        covers=[f"gpu:{address}"],
        name="Intel GPU",
        period_seconds={"energy": INTERVAL_SECONDS},
        details={"pci_bus_id": address},
    )
