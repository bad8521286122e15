"""NVIDIA GPUs: one reader a GPU, for its power, its module's power and its telemetry."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import Gpu, Problem, Sensor, is_uuid
from hpcenergy.sensors.base import PID, Found, Reading
from hpcenergy.sensors.grace import nvidia_gpus
from hpcenergy.sensors.nvidia.power import DRAIN_SECONDS, Getter, Power, Schedule, reading
from hpcenergy.sensors.sysfs import cpu_list, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine
    from hpcenergy.sensors.nvidia.device import Device
#: At first the processes are listed this often, so that even a short job shows whether it used a GPU.
_EAGER_SECONDS, _EAGER_NS = 0.2, 2 * 10**9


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


SOURCE = "nvml"
#: The PCIe counters have 32 bits, so a reading misses any whole wraps since the previous one.
PCIE_WRAP_BYTES = 2**32

# A program that ends between two ticks still needs its process list, but not once for each rank.
_LAST_TELEMETRY_SECONDS = 0.05
# The process list is slow to get, and seldom changes once the ranks are in it, or while the GPU is at rest.
_STEADY_PIDS_SECONDS = 5.0
# Heavy traffic can wrap to look like none. It is worth a check only on a GPU that is partly used.
_SPOT_CHECK_SECONDS = 3.0
_FULLY_USED_PERCENT = 98
# The PCIe counters take as long to read as the power does. After so many quiet readings they are read seldom.
_QUIET_READINGS, _QUIET_BYTES_PER_SECOND, _QUIET_PCIE_SECONDS = 8, 50e6, 9.0


def probe(machine: Machine) -> Found:
    """Find the NVIDIA GPUs that this process may use."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return Found()
    # Only now, so that a node with no driver does not spend 90 ms on importing pynvml.
    from hpcenergy.sensors.nvidia.device import open_devices

    devices, failures = open_devices(library)
    found = Found()
    modules = module_sensors(machine, devices, SOURCE)
    for device in devices:
        reader = NvmlReader(device, modules.get(device))
        found.readers.append(reader)
        found.gpus.append(Gpu(device.id, "cuda", device.mig_uuids()))
        if not is_uuid(device.id):
            failures.append(f"NVML gives no UUID for GPU {device.index}, so only its PCI address names it")
        if not any(sensor.period_seconds for sensor in reader.sensors):
            failures.append(f"NVML gives no power or energy for GPU {device.index} ({device.name})")
    found.problems = [Problem(SOURCE, "gpu", reason) for reason in failures]
    return found


class NvmlReader:
    """Reads one GPU's power and telemetry, and its module's power if it is on one."""

    def __init__(self, device: Device, module: Sensor | None = None) -> None:
        self.key = f"{SOURCE}:{device.id}"
        self._device = device
        self._schedule = Schedule()

        gauges = {
            "utilization": device.utilization_percent,
            "clock": device.clock_mhz,
            "temperature": device.celsius,
            "throttle_reasons": device.throttle_reasons,
        }
        self._gauges = {quantity: get for quantity, get in gauges.items() if device.offers(get)}
        self._has_pcie = device.offers(device.pcie_counters)
        self._pcie: list[int] | None = None
        self._pcie_ns = self._quiet_readings = 0
        self._started = False
        self._spot_direction = 1
        self._has_pids = device.offers(device.pids)
        self._pids: list[int] | None = None
        self._pids_unchanged = False
        self._eager_until_ns = time.monotonic_ns() + _EAGER_NS * self._has_pids

        self._sensor = self._describe()
        joules = device.joules if device.offers(device.joules) else None
        # A GH200's energy counter is that of its whole module.
        gpu_joules, module_joules = (None, joules) if module and device.is_hopper() else (joules, None)
        self._scopes = [Power(self._sensor, device.power_samples, _choose_polled_power(device), gpu_joules)]
        if module:
            self._scopes.append(
                Power(module, device.module_samples, polled_module_power(device), module_joules)
            )
        self.sensors = [scope.sensor for scope in self._scopes]
        self.interval_seconds = self._interval()

    def read(self, last: bool) -> Iterator[Reading]:
        now_ns = time.monotonic_ns()
        for scope in self._scopes:
            yield from scope.read(last, seldom=self._interval() == DRAIN_SECONDS)
        is_eager = now_ns < self._eager_until_ns
        self.interval_seconds = min(self._interval(), _EAGER_SECONDS) if is_eager else self._interval()
        wants_processes = is_eager and self._schedule.due("eager", 0 if last else _EAGER_SECONDS)
        if self._schedule.due("telemetry", _LAST_TELEMETRY_SECONDS if last else DRAIN_SECONDS):
            yield from self._telemetry(last)
        elif wants_processes:
            yield from self._processes()
        if last:
            for scope in self._scopes:
                yield from scope.read_past(now_ns)

    def _describe(self) -> Sensor:
        device = self._device
        details = device.details()
        if self._has_pcie:
            details["pcie_wrap_bytes"] = PCIE_WRAP_BYTES
        return Sensor(
            id=device.id,
            domain="gpu",
            source=SOURCE,
            covers=[f"gpu:{device.id}"],
            name=device.name,
            limit_watts=device.limit_watts() or 0.0,
            details=details,
        )

    def _interval(self) -> float:
        return min(scope.interval_seconds for scope in self._scopes)

    def _reading(self, quantity: str, value: float | None) -> Reading:
        return reading(self._sensor, quantity, value)

    def _processes(self) -> Iterator[Reading]:
        pids = self._device.pids()
        self._pids, self._pids_unchanged = pids, pids is not None and pids == self._pids
        count = self._reading("processes", None if pids is None else float(len(pids)))
        yield count
        yield from (count._replace(quantity=PID, value=float(pid)) for pid in pids or [])

    def _telemetry(self, last: bool) -> Iterator[Reading]:
        # The program waits for the first reading and for the last.
        awaited, self._started = last or not self._started, True
        gauges = {quantity: self._reading(quantity, get()) for quantity, get in self._gauges.items()}
        at_rest = "utilization" in gauges and gauges["utilization"].value == 0
        steady = self._pids_unchanged and (bool(self._pids) or at_rest)
        if self._has_pids and (last or not steady or self._schedule.due("pids", _STEADY_PIDS_SECONDS)):
            yield from self._processes()
        yield from gauges.values()
        is_quiet = self._quiet_readings >= _QUIET_READINGS
        if self._has_pcie and self._schedule.due("counters", _QUIET_PCIE_SECONDS * (is_quiet and not last)):
            yield from self._pcie_bytes()
        partly_used = "utilization" in gauges and 0 < gauges["utilization"].value < _FULLY_USED_PERCENT
        if partly_used and not awaited and self._schedule.due("pcie", _SPOT_CHECK_SECONDS):
            yield from self._pcie_spot_check()

    def _pcie_spot_check(self) -> Iterator[Reading]:
        """Measure the PCIe rate in one direction. The two directions take turns."""
        rate = self._device.pcie_bytes_per_second(self._spot_direction)
        if rate is not None:
            yield self._reading(["pcie_tx_rate", "pcie_rx_rate"][self._spot_direction], rate)
        self._spot_direction ^= 1

    def _pcie_bytes(self) -> Iterator[Reading]:
        """Read the bytes sent and received since the previous call."""
        counters, now_ns = self._device.pcie_counters(), time.monotonic_ns()
        self._quiet_readings += 1
        for i, quantity in enumerate(["pcie_tx", "pcie_rx"]):
            if counters is None:
                yield self._reading(quantity, None)
            elif self._pcie is None:
                yield self._reading(quantity, 0.0)  # marks where the next reading's span begins
            else:
                moved = counters[i] - self._pcie[i]
                moved = moved if moved >= 0 else moved % PCIE_WRAP_BYTES
                self._quiet_readings *= moved * 1e9 < _QUIET_BYTES_PER_SECOND * (now_ns - self._pcie_ns)
                yield self._reading(quantity, float(moved))
        self._pcie, self._pcie_ns = counters or self._pcie, now_ns


def _choose_polled_power(device: Device) -> tuple[str, Getter] | None:
    if device.instant_watts() is not None:
        return "power_instant", device.instant_watts
    if device.offers(device.plain_watts):
        return "power_average" if device.averages_power() else "power_instant", device.plain_watts
    return None
