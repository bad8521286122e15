"""NVIDIA Grace and its superchips, from the firmware's ACPI power meters."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Literal, NamedTuple

from hpcenergy.model.sensor import Problem, Sensor
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, entries, power_meters, read_int, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "grace"

# Early firmware calls the socket TH500, and some says "Total Power socket 0 in uW".
# The "CPU", "SysIO" and "SoC" meters are rails inside the socket.
_LABEL = re.compile(r"(module|grace|th500|total) power socket (\d+)\b", re.IGNORECASE)
# The firmware averages over 50 ms or 1 s.
_SHORTEST_MS, _LONGEST_MS = 50, 1000
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Meter(NamedTuple):
    domain: Literal["combined", "cpu"]
    socket: int
    folder: str

    @property
    def path(self) -> str:
        return f"{self.folder}/power1_average"


def probe(machine: Machine) -> Found:
    """Find the power meters of each Grace socket and superchip module."""
    meters = _meters(machine.sysfs)
    if not meters:
        if not machine.is_grace or machine.virtual:
            return Found()
        reason, fix = "Grace's power meters have no driver", "sudo modprobe acpi_power_meter"
        return Found(problems=[Problem(SOURCE, "cpu", reason, fix)])

    sockets = max(len(machine.sockets), *(meter.socket + 1 for meter in meters))
    gpus = nvidia_gpus(machine.sysfs)
    found = Found()
    sensors: dict[str, tuple[Sensor, Meter]] = {}
    for meter in meters:
        sensor = _sensor(machine, meter)
        if meter.domain == "combined":
            positions = _module_positions(gpus, meter.socket, sockets)
            if not positions:
                continue  # with no GPU, a module is two sockets, and each has its own meter
            sensor.covers += [f"accel:{n}" for n in positions]
            sensor.details = {"accelerators": sockets if gpus is None else len(gpus)}
        # Some firmware lists meters that always read 0.
        if read_int(meter.path):
            sensors.setdefault(sensor.id, (sensor, meter))
    if sensors:
        interval = min(sensor.period_seconds["power_average"] for sensor, _ in sensors.values())
        channels = [(sensor, "power_average", meter.path, 1e-6) for sensor, meter in sensors.values()]
        found.readers.append(FileReader(SOURCE, interval, channels))
    else:
        found.problems.append(Problem(SOURCE, "cpu", "Grace's power meters give no reading"))
    return found


def nvidia_gpus(sysfs: str) -> list[str] | None:
    """List the PCI addresses of all the node's GPUs, whoever may use them.

    Return None if the bus is hidden.
    """
    root = f"{sysfs}/bus/pci/devices"
    addresses = entries(root)
    gpus = [
        address
        for address in addresses
        if read_text(f"{root}/{address}/class").startswith(_DISPLAY_CLASS)
        and read_text(f"{root}/{address}/vendor") == _NVIDIA
    ]
    return gpus if addresses else None


def _module_positions(gpus: list[str] | None, socket: int, sockets: int) -> list[int]:
    """Find which of the GPUs are on a socket's module: one on GH200, two on GB200."""
    if gpus is None:
        return [socket]
    # A module's own GPUs are in its PCI domains 8 and 9, which tells them from cards in slots.
    own = [n for n, address in enumerate(gpus) if address[3] in "89"] or list(range(len(gpus)))
    each = len(own) // sockets
    return own[socket * each : (socket + 1) * each]


def _meters(sysfs: str) -> list[Meter]:
    return sorted(
        Meter("combined" if label[1].lower() == "module" else "cpu", int(label[2]), folder)
        for folder in power_meters(sysfs)
        if (label := _LABEL.match(read_text(f"{folder}/power1_oem_info")))
    )


def _sensor(machine: Machine, meter: Meter) -> Sensor:
    window_ms = read_int(f"{meter.folder}/power1_average_interval") or _SHORTEST_MS
    module = meter.domain == "combined"
    return Sensor(
        id=machine.part_id("module" if module else "cpu", meter.socket),
        domain=meter.domain,
        source=SOURCE,
        covers=[f"cpu:{meter.socket}", f"ram:{meter.socket}"],
        name="Superchip module" if module else "Grace and its memory",
        period_seconds={"power_average": min(max(window_ms, _SHORTEST_MS), _LONGEST_MS) / 1000},
        average_seconds=window_ms / 1000,
    )
