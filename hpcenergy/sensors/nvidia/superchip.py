"""NVML's module scope: a superchip's Grace, its memory, its GPUs and their regulators as one."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Sensor
from hpcenergy.sensors.grace import nvidia_gpus
from hpcenergy.sensors.nvidia.power import Getter
from hpcenergy.sensors.sysfs import cpu_list, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine
    from hpcenergy.sensors.nvidia.device import Device


def polled_module_power(device: Device) -> tuple[str, Getter] | None:
    """Choose the best polled quantity of a GPU's module, and its getter. Return None if it has none."""
    for quantity, average in (("power_instant", False), ("power_average", True)):
        if device.has_module_field(average):
            return quantity, partial(device.module_watts, average)
    return None


def module_sensors(machine: Machine, devices: list[Device], source: str) -> dict[Device, Sensor]:
    """Describe the module's sensor for each GPU that is on a module.

    Both GPUs of a GB200 get one, with equal IDs: another sampler may be the one to read either, and may see
    only that one.
    """
    members = [
        device
        for device in devices
        if any(watts for _, watts in device.module_samples(0) or []) or polled_module_power(device)
    ]
    sockets = {device: _socket(machine, device, members) for device in members}
    return {
        device: Sensor(
            id=machine.part_id("module", socket),
            domain="combined",
            source=source,
            covers=[
                f"cpu:{socket}",
                f"ram:{socket}",
                *(f"gpu:{d.id}" for d in members if sockets[d] == socket),
            ],
            name="Superchip module",
        )
        for device, socket in sockets.items()
    }


def _socket(machine: Machine, device: Device, visible: list[Device]) -> int:
    """Find the socket whose module holds this GPU."""
    # nvmlDeviceGetNumaNodeId will not do: it names the node of the GPU's own memory.
    address = device.pci_address()
    local_cpus = cpu_list(read_text(f"{machine.sysfs}/bus/pci/devices/{address}/local_cpulist"))
    for cpus in (local_cpus, device.near_cpus()):
        near = [socket for socket, members in machine.socket_cpus.items() if set(members) & set(cpus)]
        if len(near) == 1:
            return near[0]
    gpus = nvidia_gpus(machine.sysfs) or []
    position, count = (
        (gpus.index(address), len(gpus)) if address in gpus else (visible.index(device), len(visible))
    )
    return machine.sockets[position * len(machine.sockets) // count]
