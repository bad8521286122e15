"""NVML's calls in our units, with every error turned into None in one place.

Importing this module imports pynvml, which is slow.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
import struct
from collections.abc import Callable
from typing import Any

import pynvml

from hpcenergy.model.sensor import SensorDetails

# Numbers from nvml.h. Older releases of pynvml lack some of the names.
_INVALID_ARGUMENT, _NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND = 2, 3, 4, 6
_DRIVER_NOT_LOADED, _FUNCTION_NOT_FOUND = 9, 13
#: Errors that may pass: a timeout, "in use", no memory, "not ready" and "unknown".
_PASSING_ERRORS = {10, 19, 20, 27, 999}
_POWER_SAMPLES, _MODULE_POWER_SAMPLES, _CLOCK_SM, _TEMPERATURE_GPU = 0, 7, 1, 0
_FIELD_POWER_AVERAGE, _FIELD_POWER_INSTANT, _FIELD_PCIE_TX, _FIELD_PCIE_RX = 185, 186, 197, 198
_SCOPE_GPU, _SCOPE_MODULE = 0, 1
_AMPERE, _HOPPER = 7, 9
# By nvmlValueType_t: the union's member, and a whole nvmlSample_t.
_VALUE_MEMBERS = dict(enumerate(["dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal"]))
_SAMPLE_FORMATS = dict(enumerate(["Qd", "QI4x", "QQ", "QQ", "Qq", "Qi4x"]))
_SAMPLE_BYTES = 16
_MOST_SAMPLES = 1024  # the ring holds about 120
_CPU_MASK_WORDS = 16
_MOST_GPUS = 64

_GA100_BOARDS = re.compile(r"\bA(100|800|30)X?\b")


def _call_library(library: ctypes.CDLL, *names: str, args: tuple[Any, ...] = ()) -> None:
    """Call the first of these C functions that the driver has, where pynvml knows only one of them."""
    function = next((getattr(library, name) for name in names if hasattr(library, name)), None)
    if status := function(*args) if function else _FUNCTION_NOT_FOUND:
        raise pynvml.NVMLError(status)


def _start(library: ctypes.CDLL) -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_FunctionNotFound:
        _call_library(library, "nvmlInit_v2")


def open_devices(library: ctypes.CDLL) -> tuple[list[Device], list[str]]:
    """Open the GPUs that this process may use, in NVML's order. Also say why any others cannot be read."""
    try:
        _start(library)
    except pynvml.NVMLError as error:
        # Clusters often put the library on nodes that have no GPU.
        absent = error.value == _DRIVER_NOT_LOADED
        return [], [] if absent else [f"NVML did not start: {error}"]
    count = None
    with contextlib.suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount()
    devices, failures = [], []
    for index in range(_MOST_GPUS if count is None else count):
        try:
            devices.append(Device(library, index))
        except pynvml.NVMLError as error:
            # A GPU that belongs to another job is hidden from CUDA too.
            if error.value == _NO_PERMISSION:
                continue
            # With no count, the list ends at the first index that NVML refuses.
            if count is not None or error.value != _INVALID_ARGUMENT:
                failures.append(f"NVML cannot open GPU {index}: {error}")
            if count is None:
                break
    return devices, failures


class Device:
    """One GPU, as NVML sees it. A reading that NVML cannot give is None."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.index = index
        self._may_recover = False
        self._handle = pynvml.c_nvmlDevice_t()
        names = "nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetHandleByIndex"
        _call_library(library, *names, args=(index, ctypes.byref(self._handle)))
        #: Its UUID, or its PCI address if the driver has no UUIDs.
        self.id = self._identify()
        self.name: str = self._get("nvmlDeviceGetName") or "NVIDIA GPU"
        self.mig: bool = bool((self._get("nvmlDeviceGetMigMode") or [0])[0])
        self._get_samples = getattr(library, "nvmlDeviceGetSamples", None)
        self._ring = ctypes.create_string_buffer(_MOST_SAMPLES * _SAMPLE_BYTES)

    def _identify(self) -> str:
        try:
            return str(pynvml.nvmlDeviceGetUUID(self._handle))
        except pynvml.NVMLError as error:
            # After any other error another sampler may get the UUID, and the GPU would count twice.
            if error.value in (_NOT_SUPPORTED, _FUNCTION_NOT_FOUND) and (address := self.pci_address()):
                return address
            raise

    def offers(self, get: Callable[[], object]) -> bool:
        """Tell whether one of the methods below is worth calling again: it works, or its error may pass."""
        self._may_recover = False
        return get() is not None or self._may_recover

    def details(self) -> SensorDetails:
        pci = self._get("nvmlDeviceGetPciInfo")
        return {
            "driver": self._call("nvmlSystemGetDriverVersion"),
            "pci_bus_id": None if pci is None else pci.busId,
            "index": self.index,
            "mig": self.mig,
        }

    def pci_address(self) -> str:
        """Return the PCI address as sysfs spells it, or "" if it is unknown."""
        pci = self._get("nvmlDeviceGetPciInfo")
        return "" if pci is None else f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"

    def near_cpus(self) -> list[int]:
        """List the CPUs that NVML names as nearest to the GPU."""
        words = self._get("nvmlDeviceGetCpuAffinity", args=(_CPU_MASK_WORDS,)) or []
        return [64 * n + bit for n, word in enumerate(words) for bit in range(64) if word >> bit & 1]

    def is_hopper(self) -> bool:
        return bool(self._get("nvmlDeviceGetArchitecture") == _HOPPER)

    def mig_uuids(self) -> list[str]:
        slots = (self.mig and self._get("nvmlDeviceGetMaxMigDeviceCount")) or 0
        children = (self._get("nvmlDeviceGetMigDeviceHandleByIndex", args=(i,)) for i in range(slots))
        uuids = (self._call("nvmlDeviceGetUUID", args=(child,)) for child in children if child is not None)
        return [uuid for uuid in uuids if uuid]

    def averages_power(self) -> bool:
        """Tell whether ``plain_watts`` is a 1 s mean. If unknown, say yes, which claims less resolution."""
        architecture = self._get("nvmlDeviceGetArchitecture")
        if architecture is not None and architecture < _AMPERE:
            return False
        return not (architecture == _AMPERE and _GA100_BOARDS.search(self.name))

    def power_samples(self, after_us: int, kind: int = _POWER_SAMPLES) -> list[tuple[int, float]] | None:
        """Read the samples after a time from the driver's ring, as (epoch microseconds, watts).

        This bypasses pynvml, which asks the driver twice and builds a slow object for each sample.
        """
        if self._get_samples is None:
            return None
        value_type, count = ctypes.c_uint(), ctypes.c_uint(_MOST_SAMPLES)
        status = self._get_samples(
            self._handle,
            kind,
            ctypes.c_ulonglong(after_us),
            ctypes.byref(value_type),
            ctypes.byref(count),
            self._ring,
        )
        if status == _NOT_FOUND or status in _PASSING_ERRORS:
            return []
        if status != 0 or value_type.value not in _SAMPLE_FORMATS:
            return None
        filled = self._ring.raw[: count.value * _SAMPLE_BYTES]
        samples = struct.iter_unpack(_SAMPLE_FORMATS[value_type.value], filled)
        return [(stamp, milliwatts / 1000) for stamp, milliwatts in samples if stamp]

    def instant_watts(self) -> float | None:
        return self._field_watts(_FIELD_POWER_INSTANT, _SCOPE_GPU)

    def module_samples(self, after_us: int) -> list[tuple[int, float]] | None:
        return self.power_samples(after_us, _MODULE_POWER_SAMPLES)

    def module_watts(self, average: bool) -> float | None:
        return self._field_watts(_FIELD_POWER_AVERAGE if average else _FIELD_POWER_INSTANT, _SCOPE_MODULE)

    def has_module_field(self, average: bool) -> bool:
        """Tell whether NVML gives the power of the GPU's whole module.

        A driver that ignored the scope would give the GPU's own power, so an equal value does not count.
        """
        field = _FIELD_POWER_AVERAGE if average else _FIELD_POWER_INSTANT
        of_module, of_gpu = self._fields((field, _SCOPE_MODULE), (field, _SCOPE_GPU))
        return bool(of_module) and of_module != of_gpu

    def plain_watts(self) -> float | None:
        """Read NVML's usual power figure, which may be a mean: see ``averages_power``."""
        return self._thousandths("nvmlDeviceGetPowerUsage")

    def limit_watts(self) -> float | None:
        return self._thousandths("nvmlDeviceGetEnforcedPowerLimit")

    def joules(self) -> float | None:
        return self._thousandths("nvmlDeviceGetTotalEnergyConsumption")

    def utilization_percent(self) -> float | None:
        rates = self._get("nvmlDeviceGetUtilizationRates")
        return None if rates is None else float(rates.gpu)

    def clock_mhz(self) -> float | None:
        return self._number("nvmlDeviceGetClockInfo", args=(_CLOCK_SM,))

    def celsius(self) -> float | None:
        return self._number("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV", args=(_TEMPERATURE_GPU,))

    def throttle_reasons(self) -> float | None:
        return self._number(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        )

    def pcie_counters(self) -> list[int] | None:
        """Read the counters of bytes sent and received."""
        sent, received = self._fields(_FIELD_PCIE_TX, _FIELD_PCIE_RX)
        return None if sent is None or received is None else [sent, received]

    def pcie_bytes_per_second(self, direction: int) -> float | None:
        """Measure the PCIe rate: sent for direction 0, received for 1. The call sleeps for 20 ms."""
        kilobytes = self._number("nvmlDeviceGetPcieThroughput", args=(direction,))
        return None if kilobytes is None else kilobytes * 1000

    def pids(self) -> list[int] | None:
        processes = self._get(
            "nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetComputeRunningProcesses_v2"
        )
        return None if processes is None else [process.pid for process in processes]

    def _call(self, *names: str, args: tuple[Any, ...] = ()) -> Any:
        """Call the first of these functions that works. NVML renames them from release to release."""
        for name in names:
            try:
                return getattr(pynvml, name)(*args)
            except Exception as error:  # A pynvml that mismatches its driver raises more than NVMLError.
                self._may_recover |= isinstance(error, pynvml.NVMLError) and error.value in _PASSING_ERRORS
        return None

    def _get(self, *names: str, args: tuple[Any, ...] = ()) -> Any:
        return self._call(*names, args=(self._handle, *args))

    def _number(self, *names: str, args: tuple[Any, ...] = ()) -> float | None:
        value = self._get(*names, args=args)
        return None if value is None else float(value)

    def _thousandths(self, name: str) -> float | None:
        value = self._number(name)
        return None if value is None else value / 1000

    def _field_watts(self, field: int, scope: int) -> float | None:
        (milliwatts,) = self._fields((field, scope))
        return None if milliwatts is None else milliwatts / 1000

    def _fields(self, *ids: int | tuple[int, int]) -> list[int | None]:
        """Read some fields in one call, which succeeds even when some of them fail."""
        fields = self._get("nvmlDeviceGetFieldValues", args=(ids,))
        if fields is None:
            return [None] * len(ids)
        return [
            int(getattr(field.value, _VALUE_MEMBERS[field.valueType]))
            if field.nvmlReturn == 0 and field.valueType in _VALUE_MEMBERS
            else None
            for field in fields
        ]
