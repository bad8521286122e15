"""Calibrating a GPU: driving it on a known schedule while reading its power."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from hpcenergy.analysis import calibration
from hpcenergy.errors import Error, one_line
from hpcenergy.model.profiles import Profile
from hpcenergy.sensors.nvidia.power import SampleBuffer
from hpcenergy.system import profiles

if TYPE_CHECKING:
    from hpcenergy.sensors.nvidia.device import Device


# The map is chaotic but bounded, so bits keep flipping and the power stays high. Single precision
# loads every kind of GPU, and one block a multiprocessor keeps clear of the power limit.
KERNEL = r"""
extern "C" __global__ void burn(float *out, int rounds) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    float x[8];
    #pragma unroll
    for (int k = 0; k < 8; k++) x[k] = 0.1f + 0.0001f * ((thread * 8 + k) % 9973);
    for (int i = 0; i < rounds; i++) {
        #pragma unroll
        for (int k = 0; k < 128; k++) x[k % 8] = fmaf(x[k % 8], x[k % 8], -1.9f);
    }
    out[thread] = x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7];
}
"""
_THREADS = 256
# Short enough for a display's watchdog, and for Ctrl-C.
_LONGEST_LAUNCH_SECONDS = 0.1
_WARM_UP_LAUNCHES, _WARM_UP_LAUNCH_SECONDS = 20, 0.01


@contextlib.contextmanager
def _cuda(doing: str) -> Iterator[None]:
    """Turn any failure of CuPy into an Error that says what it was doing.

    CuPy's errors, from the driver, the runtime and the compiler, share no base class.
    """
    try:
        yield
    except Exception as error:
        cause = one_line(error)[:300]
        raise Error(
            f"CuPy could not {doing} ({cause})", "check that it suits the CUDA version in nvidia-smi"
        ) from None


def import_cupy() -> Any:
    """Import CuPy, or raise an Error that says how to install it."""
    with _cuda("start"), contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module("cupy")
    raise Error("calibrate needs CuPy", "run pip install cupy-cuda12x, or cupy-cuda13x for CUDA 13")


def pci_addresses(cupy: Any) -> list[str]:
    """List the PCI addresses of the GPUs that CUDA sees, in its order, as sysfs spells them."""
    with _cuda("find a GPU"):
        count = cupy.cuda.runtime.getDeviceCount()
        return [str(cupy.cuda.Device(index).pci_bus_id).lower()[-12:] for index in range(count)]


class GpuLoad:
    """A kernel that keeps one GPU busy, and the record of when it ran."""

    def __init__(self, cupy: Any, cuda_index: int) -> None:
        #: When the kernel ran, in monotonic nanoseconds.
        self.spans: list[tuple[int, int]] = []
        with _cuda("build the kernel"):
            self._device = cupy.cuda.Device(cuda_index)
            self._device.use()
            self._blocks = int(self._device.attributes["MultiProcessorCount"])
            self._out = cupy.empty(self._blocks * _THREADS, dtype=np.float32)
            self._kernel = cupy.RawKernel(KERNEL, "burn")
            self._launch(1)  # The first launch compiles, so it is no measure of speed.
            self.spans.clear()
            self._rounds_per_second = 1e5
            for _ in range(_WARM_UP_LAUNCHES):
                rounds = self._rounds(_WARM_UP_LAUNCH_SECONDS)
                self._rounds_per_second = rounds / self._launch(rounds)

    def run(self, seconds: float) -> None:
        """Keep the GPU busy for about this long."""
        launches = int(seconds / _LONGEST_LAUNCH_SECONDS) + 1
        with _cuda("run the kernel"):
            for _ in range(launches):
                self._launch(self._rounds(seconds / launches))

    def _rounds(self, seconds: float) -> int:
        return min(max(int(seconds * self._rounds_per_second), 1), 2**31 - 1)

    def _launch(self, rounds: int) -> float:
        """Run the kernel once, and return the seconds that it took."""
        arguments = (self._out, np.int32(rounds))
        begin_ns = time.monotonic_ns()
        self._kernel((self._blocks,), (_THREADS,), arguments)
        self._device.synchronize()
        end_ns = time.monotonic_ns()
        self.spans.append((begin_ns, end_ns))
        return (end_ns - begin_ns) / 1e9


_POLL_SECONDS, _DRAIN_SECONDS = 0.002, 0.5
# The counter is up to 0.1 s old, which matters least once the GPU is idle.
_SETTLE_SECONDS = 0.3
_SOFTWARE_POWER_CAP, _SLOWDOWNS = 0x4, 0xE8


class GpuIdentity(TypedDict):
    """The GPU that was calibrated."""

    #: Its name, by which jobs find the profile.
    model: str
    #: Its UUID.
    uuid: str
    #: Its driver's version.
    driver: str | None


class Readings(TypedDict):
    """The raw record of a calibration, which can be saved as JSON. Times are monotonic nanoseconds."""

    #: The GPU that was read.
    gpu: GpuIdentity
    #: When the run ended, in UTC.
    date: str
    #: The most processes that held the GPU at once, ours included.
    processes: int
    #: Every bit of NVML's throttle reasons that was seen.
    throttle_reasons: int
    #: The begin and end of each stage, by its name.
    stages: dict[str, tuple[int, int]]
    #: The begin and end of each launch of the kernel.
    spans: list[tuple[int, int]]
    #: For each quantity, its (time, watts) pairs. "energy" is the counter, in joules.
    series: dict[str, list[tuple[int, float]]]


class Stage(NamedTuple):
    """One part of the calibration's schedule."""

    name: str
    title: str
    seconds: float
    #: The range of the lengths of both loads and pauses. Random lengths cannot beat with the updates.
    lengths: tuple[float, float] | None
    #: Polling jitters the buffer's timestamps, so the buffer has a stage without any.
    polled: bool


STAGES = [
    Stage("idle", "idle", 2.5, None, True),
    Stage("steps", "long steps", 8.0, (0.5, 1.1), True),
    Stage("bursts", "bursts, for the sample buffer", 11.0, (0.003, 0.04), False),
    Stage("polled_bursts", "bursts, for the polled fields", 9.0, (0.005, 0.05), True),
]


class _Watcher(threading.Thread):
    """A thread that reads the GPU's power while the main thread waits for the GPU."""

    def __init__(self, device: Device) -> None:
        super().__init__(daemon=True)
        plain = "power_average" if device.averages_power() else "power_instant"
        offered = [(plain, device.plain_watts), ("power_instant", device.instant_watts)]
        self._fields = {quantity: get for quantity, get in offered if get() is not None}
        present = device.power_samples(0)
        self._buffer = None if present is None else SampleBuffer(device.power_samples, present)
        if not self._fields and not present:
            raise Error(f"NVML gives no power for GPU {device.index}", "hpcenergy doctor lists what is here")
        self.series: dict[str, list[tuple[int, float]]] = {name: [] for name in ["power", *self._fields]}
        self.polling = False
        self.done = threading.Event()

    def run(self) -> None:
        due = 0.0
        while not self.done.wait(_POLL_SECONDS if self.polling else 0.1):
            if self.polling:
                self._poll()
            if time.monotonic() >= due:
                due = time.monotonic() + _DRAIN_SECONDS
                self._drain()
        self._drain()

    def _poll(self) -> None:
        for quantity, get in self._fields.items():
            if (watts := get()) is not None:
                self.series[quantity].append((time.monotonic_ns(), watts))

    def _drain(self) -> None:
        if self._buffer:
            self.series["power"] += self._buffer.drain()


def _devices() -> list[Device]:
    advice = "run calibrate on a GPU node, as in: srun --gpus 1 hpcenergy calibrate"
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        raise Error("there is no NVIDIA driver here", advice) from None
    from hpcenergy.sensors.nvidia.device import open_devices

    devices, failures = open_devices(library)
    if not devices:
        raise Error(str(failures[0]) if failures else "there is no NVIDIA GPU here", advice)
    return devices


def _choose(devices: list[Device], addresses: list[str], index: int | None) -> tuple[Device, int]:
    """Choose the GPU to calibrate. Return it with CUDA's number for it, which need not be NVML's."""
    if len(devices) == len(addresses) == 1:
        return devices[0], 0
    for cuda_index, address in enumerate(addresses):
        for device in devices:
            if device.pci_address() == address and index in (None, device.index):
                return device, cuda_index
    which = "any of the GPUs" if index is None else f"GPU {index}"
    raise Error(f"CUDA does not see {which}", "check CUDA_VISIBLE_DEVICES")


def _open(index: int | None, force: bool) -> tuple[Device, GpuLoad, list[int]]:
    """Open a GPU that can be calibrated. Return it, its load, and the pids of other processes on it."""
    devices = _devices()
    if index is not None and index not in [device.index for device in devices]:
        numbers = ", ".join(str(device.index) for device in devices)
        raise Error(f"there is no GPU {index} here", f"give --gpu one of: {numbers}")
    # Before CUDA starts, since a container's pids do not tell which of them is ours.
    users = {device: device.pids() or [] for device in devices}
    cupy = import_cupy()
    device, cuda_index = _choose(devices, pci_addresses(cupy), index)
    if device.mig:
        raise Error(
            f"GPU {device.index} is split by MIG, and its parts share a sensor", "calibrate a whole one"
        )
    if users[device] and not force:
        pids = ", ".join(map(str, users[device][:5]))
        raise Error(
            f"GPU {device.index} is in use (pid {pids})", "wait, choose another --gpu, or give --force"
        )
    return device, GpuLoad(cupy, cuda_index), users[device]


def _drive(load: GpuLoad, stage: Stage, speed: float) -> None:
    """Switch the load on and off at random for the length of a stage."""
    if stage.lengths is None:
        time.sleep(stage.seconds / speed)
        return
    end = time.monotonic() + stage.seconds / speed
    while time.monotonic() < end:
        load.run(random.uniform(*stage.lengths) / speed)
        time.sleep(random.uniform(*stage.lengths) / speed)


def measure(index: int | None, force: bool, tell: Callable[[str], None], speed: float = 1.0) -> Readings:
    """Run the known load on a GPU and record its readings.

    ``index`` is NVML's, or None for the first GPU that CUDA sees. ``speed`` shortens the schedule.
    """
    device, load, others = _open(index, force)
    tell(f"calibrating GPU {device.index}, {device.name}")
    watcher = _Watcher(device)
    stages, counter, throttle_reasons, processes = {}, [], 0, len(others) + 1

    def read_counter() -> None:
        time.sleep(_SETTLE_SECONDS / speed)
        if (joules := device.joules()) is not None:
            counter.append((time.monotonic_ns(), joules))

    watcher.start()
    try:
        read_counter()
        for number, stage in enumerate(STAGES):
            left = sum(later.seconds for later in STAGES[number:]) / speed
            tell(f"{number + 1} of {len(STAGES)}: {stage.title} ({left:.0f} s left)")
            watcher.polling = stage.polled
            begin_ns = time.monotonic_ns()
            _drive(load, stage, speed)
            stages[stage.name] = (begin_ns, time.monotonic_ns())
            throttle_reasons |= int(device.throttle_reasons() or 0)
            processes = max(processes, len(device.pids() or []))
        read_counter()
    finally:
        watcher.done.set()
        watcher.join(5)
    return {
        "gpu": {"model": device.name, "uuid": device.id, "driver": device.details()["driver"]},
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "processes": processes,
        "throttle_reasons": throttle_reasons,
        "stages": stages,
        "spans": load.spans,
        "series": watcher.series | {"energy": counter},
    }


def profile_of(readings: Readings) -> Profile:
    """Work out a GPU's profile from the readings of a calibration."""
    origin_ns = readings["spans"][0][0]
    series = {}
    for quantity, pairs in readings["series"].items():
        rows = np.array([((ns - origin_ns) / 1e9, value) for ns, value in pairs]).reshape(-1, 2)
        series[quantity] = rows if quantity in ("power", "energy") else calibration.fresh_values(rows)
    stages = {
        name: ((begin_ns - origin_ns) / 1e9, (end_ns - origin_ns) / 1e9)
        for name, (begin_ns, end_ns) in readings["stages"].items()
    }
    spans = (np.array(readings["spans"]) - origin_ns) / 1e9
    measured = calibration.analyse(calibration.CalibrationData([spans], stages, series))
    if readings["processes"] > 1:
        measured["warnings"].append("Another process was on the GPU, which may have skewed these figures")
    if readings["throttle_reasons"] & (_SOFTWARE_POWER_CAP | _SLOWDOWNS):
        measured["warnings"].append("The GPU was throttled, which may have skewed these figures")
    return {**profiles.HEADER, **readings["gpu"], "date": readings["date"], **measured}
