"""AMD GPUs through sysfs: which dies share a sensor, and their power from the driver's hwmon files.

Both AMD sources take their IDs from here, so they agree. A GPU's ID is its PCI address.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Domain, Gpu, Problem, Sensor
from hpcenergy.sensors.base import Found
from hpcenergy.sensors.sysfs import FileReader, chips, entries, pci_address, read_int, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine


POLL_SECONDS = 0.1
#: AMD does not document the window behind the average power. An MI200's takes about 4 s to follow a step.
_AVERAGE_SECONDS, _MI200_AVERAGE_SECONDS = 1.0, 4.0

# PCI device numbers.
_TWO_DIES = {"0x7408", "0x740c"}
_MI200 = {*_TWO_DIES, "0x740f"}
_MI300A = "0x74a0"
_MI308X = "0x74a2"
_NAMES = dict.fromkeys(_TWO_DIES, "AMD Instinct MI250X/MI250") | {_MI300A: "AMD Instinct MI300A"}

_PARTITIONS = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}
_CPX_PARTITIONS = {_MI300A: 6, _MI308X: 4}  # one for each compute chiplet


@dataclass
class Device:
    """One PCI function that the amdgpu driver holds."""

    address: str
    folder: str
    chip: str  # its hwmon folder, or ""
    model: str

    def hwmon_int(self, name: str) -> int:
        """Read a number from one of its hwmon files. Return 0 if there is none."""
        return (read_int(f"{self.chip}/{name}") or 0) if self.chip else 0

    @property
    def consumer_apu(self) -> bool:
        """Whether it is a consumer APU. Of all amdgpu devices, only these have a north bridge voltage."""
        return bool(self.chip) and read_text(f"{self.chip}/in1_label") == "vddnb"

    @property
    def has_power(self) -> bool:
        """Whether it has the card's power sensor. On the second die, both files give 0 or an error."""
        return any(map(self.hwmon_int, ("power1_cap", "power1_average")))

    @property
    def gpu_ids(self) -> list[str]:
        """The IDs of its GPUs, one for each partition.

        Partitions have no PCI function, but the driver numbers them as if they did.
        """
        mode = read_text(f"{self.folder}/current_compute_partition")
        count = _PARTITIONS.get(mode, 1)
        if mode == "CPX":
            count = _CPX_PARTITIONS.get(self.model, count)
        return [self.address, *(f"{self.address[:-1]}{number}" for number in range(1, count))]


@dataclass
class Card:
    """What one power sensor sees: a card, or the package of an APU."""

    primary: Device
    gpu_ids: list[str]
    host_parts: list[str]  # the CPU and memory in an APU's package

    @property
    def domain(self) -> Domain:
        return "combined" if self.host_parts else "gpu"

    def sensor(self, source: str, period_seconds: dict[str, float]) -> Sensor:
        """Describe the card's sensor, as a source reads these quantities from it."""
        device = self.primary
        window = _MI200_AVERAGE_SECONDS if device.model in _MI200 else _AVERAGE_SECONDS
        return Sensor(
            id=device.address,
            domain=self.domain,
            source=source,
            covers=[*self.host_parts, *(f"gpu:{gpu}" for gpu in self.gpu_ids)],
            name=_NAMES.get(device.model) or read_text(f"{device.folder}/product_name") or "AMD GPU",
            period_seconds=period_seconds,
            average_seconds=window if "power_average" in period_seconds else 0.0,
            # Not from amdsmi, whose unit for the cap differs between releases.
            limit_watts=device.hwmon_int("power1_cap") / 1e6,
            details={"pci_bus_id": device.address},
        )


def survey(machine: Machine) -> tuple[list[Card], list[Gpu]]:
    """Find the cards that the job may draw on, and its GPUs in the order of ROCr's indices."""
    devices = _devices(machine.sysfs)
    if not devices:
        return [], []
    gpus = _usable_gpus(machine.sysfs, devices)
    usable = {gpu.id for gpu in gpus}
    parts = _host_parts(machine, devices)
    cards = []
    for dies in _group_dies(devices):
        primary = next((die for die in dies if die.has_power), dies[0])
        card = Card(primary, [gpu for die in dies for gpu in die.gpu_ids], parts.get(primary.address, []))
        # A job that has no GPU still runs on an APU's cores.
        if card.host_parts or usable.intersection(card.gpu_ids):
            cards.append(card)
    return cards, gpus


def _devices(sysfs: str) -> list[Device]:
    driver = f"{sysfs}/bus/pci/drivers/amdgpu"
    addresses = [name for name in entries(driver) if ":" in name]
    folders = {pci_address(chip): chip for chip in chips(sysfs, "amdgpu")} if addresses else {}
    return [
        Device(name, f"{driver}/{name}", folders.get(name, ""), read_text(f"{driver}/{name}/device"))
        for name in addresses
    ]


def _group_dies(devices: list[Device]) -> list[list[Device]]:
    """Group the devices by card. No file names a die's partner, but the two are neighbours on the bus."""
    groups: list[list[Device]] = []
    for device in devices:
        last = groups[-1] if groups else []
        if (
            device.model in _TWO_DIES
            and [die.model for die in last] == [device.model]
            and not (last[0].has_power and device.has_power)
        ):
            last.append(device)
        else:
            groups.append([device])
    return groups


def _host_parts(machine: Machine, devices: list[Device]) -> dict[str, list[str]]:
    """Find the CPU and memory in each APU's package, by the APU's address."""
    apus = [device for device in devices if device.model == _MI300A or device.consumer_apu]
    sockets = [_nearest_socket(machine, apu) for apu in apus]
    if len(set(sockets)) < len(apus):  # The firmware gives no locality.
        sockets = list(range(len(apus)))
    # Only the MI300A has its memory in the package.
    return {
        apu.address: [f"cpu:{socket}", *([f"ram:{socket}"] if apu.model == _MI300A else [])]
        for apu, socket in zip(apus, sockets, strict=True)
    }


def _nearest_socket(machine: Machine, device: Device) -> int:
    first = read_text(f"{device.folder}/local_cpulist").replace(",", "-").partition("-")[0]
    return next((socket for socket, cpus in machine.socket_cpus.items() if first in map(str, cpus)), 0)


def _usable_gpus(sysfs: str, devices: list[Device]) -> list[Gpu]:
    """List the GPUs that this process may use.

    Cgroups do not confine sysfs. ROCr skips each GPU whose render node it cannot open.
    """
    listed = _kfd_gpus(sysfs) or [_pci_gpu(device) for device in devices]
    dri = os.path.join(os.path.dirname(sysfs), "dev/dri")
    if not any(name.startswith("renderD") for name in entries(dri)):
        return [gpu for gpu, _ in listed]
    # access() asks the device cgroup, and unlike open() does not wake the GPU.
    return [gpu for gpu, node in listed if not node or os.access(f"{dri}/{node}", os.R_OK | os.W_OK)]


def _kfd_gpus(sysfs: str) -> list[tuple[Gpu, str]]:
    """List the compute driver's GPUs with their render nodes. ROCr and amdsmi both follow this order."""
    root = f"{sysfs}/class/kfd/kfd/topology/nodes"
    listed = []
    for name in sorted(entries(root), key=len):
        lines = (line.partition(" ") for line in read_text(f"{root}/{name}/properties").splitlines())
        facts = {key: int(value) for key, _, value in lines if value.isdecimal()}
        if facts.get("simd_count") and "location_id" in facts:
            bus, slot = divmod(facts["location_id"] & 0xFFFF, 256)
            address = f"{facts.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}"
            minor = facts.get("drm_render_minor")
            listed.append((_gpu(address, facts.get("unique_id", 0)), f"renderD{minor}" if minor else ""))
    return listed


def _pci_gpu(device: Device) -> tuple[Gpu, str]:
    try:
        unique_id = int(read_text(f"{device.folder}/unique_id"), 16)
    except ValueError:
        unique_id = 0
    node = next((name for name in entries(f"{device.folder}/drm") if name.startswith("renderD")), "")
    return _gpu(device.address, unique_id), node


def _gpu(address: str, unique_id: int) -> Gpu:
    return Gpu(address, "rocm", [f"GPU-{unique_id:016x}"] if unique_id else [])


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
            channel = (card.sensor(SOURCE, {quantity: POLL_SECONDS}), quantity, f"{device.chip}/{name}", 1e-6)
            with suppress(OSError):
                return FileReader(f"{SOURCE}:{device.address}", POLL_SECONDS, [channel])
    return None
