"""AMD GPUs through the driver's hwmon files, which give power but no energy counter."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Problem
from hpcenergy.sensors.amd.cards import POLL_SECONDS, Card, survey
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.hwmon import FileReader

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "amdgpu"

# In microwatts, best first. The MI300 has only the first, and the MI200 only the second.
_FILES = {"power1_input": "power_instant", "power1_average": "power_average"}


def probe(machine: Machine) -> Found:
    """Find the AMD GPUs whose power the driver's files give."""
    cards, gpus = survey(machine)
    found = Found(gpus=gpus)
    for card in cards:
        if reader := _reader(card):
            found.readers.append(reader)
        else:
            reason = f"the amdgpu driver gives no power for GPU {card.primary.address}"
            found.problems.append(Problem(SOURCE, card.domain, reason))
    return found


def _reader(card: Card) -> FileReader | None:
    device = card.primary
    for name, quantity in _FILES.items():
        if device.hwmon_int(name) > 0:
            channel = (card.sensor(SOURCE, quantity), quantity, f"{device.chip}/{name}", 1e-6)
            with suppress(OSError):
                return FileReader(f"{SOURCE}:{device.address}", POLL_SECONDS, [channel])
    return None
