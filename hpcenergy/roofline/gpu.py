"""The GPU's side, through CuPy. Every call comes from one thread."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcenergy.errors import Error
from hpcenergy.roofline import plan
from hpcenergy.roofline.plan import Counts

VECTOR_BYTES = 16
#: Vectors a thread, and threads a block.
SHAPES = [(1, 256), (2, 128), (2, 256), (2, 512), (4, 128), (4, 256)]

SOURCE = r"""
template <typename Real> struct alignas(16) Vector { Real at[16 / sizeof(Real)]; };

// A block takes one tile. All of a thread's loads are in flight before its first FMA.
template <typename Real, int vectors>
__device__ __forceinline__ void rotate(Vector<Real> *data, int rounds, Real shear) {
    const int lanes = 16 / sizeof(Real);
    Vector<Real> *mine = data + (unsigned long long)blockIdx.x * blockDim.x * vectors + threadIdx.x;
    Vector<Real> v[vectors];
    #pragma unroll
    for (int k = 0; k < vectors; k++) v[k] = mine[k * blockDim.x];
    #pragma unroll 16
    for (int i = 0; i < rounds; i++) {
        #pragma unroll
        for (int k = 0; k < vectors; k++) {
            #pragma unroll
            for (int x = 0; x < lanes; x += 2) {
                v[k].at[x] += shear * v[k].at[x + 1];
                v[k].at[x + 1] -= shear * v[k].at[x];
            }
        }
    }
    #pragma unroll
    for (int k = 0; k < vectors; k++) mine[k * blockDim.x] = v[k];
}

// Uniform within half of `range` from zero, by a hash of the index.
template <typename Real> __device__ __forceinline__ void fill(Real *data, Real range) {
    unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x, bits = i + 1;
    for (int k = 0; k < 3; k++) {
        bits *= 0x9e3779b97f4a7c15ull;
        bits ^= bits >> 31;
    }
    data[i] = range == 0 ? 0 : range * (Real)(long long)bits * (Real)5.421010862427522e-20;
}

#define ROTATE(name, Real, vectors) \
    extern "C" __global__ void rotate_##name##_##vectors(Vector<Real> *data, int rounds, Real shear) { \
        rotate<Real, vectors>(data, rounds, shear); \
    }
#define KERNELS(name, Real) \
    ROTATE(name, Real, 1) ROTATE(name, Real, 2) ROTATE(name, Real, 4) \
    extern "C" __global__ void fill_##name(Real *data, Real range) { fill(data, range); }

KERNELS(fp64, double)
KERNELS(fp32, float)
"""

#: FP64 and FP32 FMAs a clock a multiprocessor, by compute capability: the table of instruction
#: throughput in NVIDIA's CUDA programming guide.
_LANES = {
    "60": (32, 64),
    "61": (4, 128),
    "70": (32, 64),
    "75": (2, 64),
    "80": (32, 64),
    "86": (2, 128),
    "89": (2, 128),
    "90": (64, 128),
    "100": (64, 128),
    "120": (2, 128),
}


def peaks(capability: str, multiprocessors: int, hertz: float) -> dict[str, float]:
    """Compute the peak flops per second without tensor cores, by precision.

    It is empty for an unknown GPU.
    """
    if capability not in _LANES or not hertz:
        return {}
    each = zip(("fp64", "fp32"), _LANES[capability], strict=True)
    return {precision: 2 * lanes * multiprocessors * hertz for precision, lanes in each}


NO_CUPY = "CuPy is not installed", "run pip install cupy-cuda12x, or cupy-cuda13x for CUDA 13"

_MOST_BYTES = {"device": 4 << 30, "managed": 4 << 30, "pinned": 1 << 30, "system": 1 << 30}
_TILE_BYTES = max(vectors * threads for vectors, threads in SHAPES) * VECTOR_BYTES
# Long beside the gap between launches, and short beside the response of the power sensor.
_LAUNCH_SECONDS = 0.002
_LAUNCHES_IN_FLIGHT = 4
_FILL_THREADS = 256
_PAGE_BYTES = 4096
# cudaMemcpyDefault, and cudaHostAllocPortable | cudaHostAllocMapped
_ANY_DIRECTION, _MAPPED = 4, 3


def find() -> tuple[Any, list[str]]:
    """Import CuPy. Return it with the PCI addresses of the GPUs that it sees, in its order."""
    try:
        cupy = importlib.import_module("cupy")
    except ModuleNotFoundError:
        raise Error(*NO_CUPY) from None
    advice = "run on a GPU node, as in: hpcenergy roofline -- srun --gpus 1"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise Error(f"CuPy finds no GPU ({error})", advice) from None
    if not count:
        raise Error("CuPy finds no GPU", advice)
    return cupy, [str(cupy.cuda.Device(index).pci_bus_id) for index in range(count)]


class _Launch(NamedTuple):
    rounds: int
    #: How much of the buffer it turns, in bytes.
    size: int
    vectors: int
    threads: int


class Gpu:
    """One GPU, as a device that runs the roofline's kernels."""

    name = "gpu"
    reference_name = "gpu copy"

    def __init__(self, cupy: Any, index: int, host_bytes: int) -> None:
        """Open the GPU and build its kernels. ``host_bytes`` is the most host memory that it may allocate."""
        self._cuda, self._runtime, self._host_bytes = cupy.cuda, cupy.cuda.runtime, host_bytes
        self._device = cupy.cuda.Device(index)
        self._device.use()
        self._attributes = self._device.attributes
        multiprocessors = int(self._attributes["MultiProcessorCount"])
        capability = "" if self._runtime.is_hip else str(self._device.compute_capability)
        self.peaks = peaks(capability, multiprocessors, 1e3 * self._attributes.get("ClockRate", 0))
        # Every launch is a multiple of this, so that each multiprocessor gets the same work.
        self._granule = multiprocessors * _TILE_BYTES
        module = cupy.RawModule(code=SOURCE)
        names = [f"fill_{precision}" for precision in plan.TYPES]
        names += [f"rotate_{precision}_{vectors}" for precision in plan.TYPES for vectors, _ in SHAPES]
        self._kernels = {name: module.get_function(name) for name in names}
        # Waiting on these sleeps. Spinning would take a core from the CPU's kernel, and add to its power.
        self._events = [cupy.cuda.Event(block=True, disable_timing=True) for _ in range(_LAUNCHES_IN_FLIGHT)]
        self._launches: dict[float, _Launch] = {}
        self._address = self._size = self._position = 0
        self._precision = self._data = ""
        self._free: Callable[[int], object] | None = None
        self._system_memory: NDArray[np.uint8] | None = None

    def __str__(self) -> str:
        return f"the GPU at {self._device.pci_bus_id}"

    def allocate(self, precision: str, memory: str, data: str) -> None:
        """Allocate and fill a buffer in this kind of memory, larger than the cache."""
        if memory == "system" and not self._attributes.get("PageableMemoryAccess"):
            raise Error("this GPU cannot address system memory", "--memory pinned is the nearest")
        limits = [_MOST_BYTES[memory]]
        if memory in ("device", "managed"):
            limits.append(self._runtime.memGetInfo()[0] // 2)
        # An integrated GPU's memory is the host's.
        if memory != "device" or self._attributes.get("Integrated"):
            limits.append(self._host_bytes - _PAGE_BYTES)
        size = min(limits) // self._granule * self._granule
        if size < max(4 * self._attributes.get("L2CacheSize", 0), self._granule):
            raise Error(f"{max(size, 0) >> 20} MiB of data would fit in the cache", "free some memory")
        if memory == "device":
            self._address, self._free = self._runtime.malloc(size), self._runtime.free
        elif memory == "managed":
            self._address, self._free = self._runtime.mallocManaged(size), self._runtime.free
        elif memory == "pinned":
            self._address, self._free = self._runtime.hostAlloc(size, _MAPPED), self._runtime.freeHost
        else:
            # The CPU touches it first, as it would a program's own arrays.
            self._system_memory = np.ones(size + _PAGE_BYTES, np.uint8)
            start = self._system_memory.ctypes.data
            self._address = start + -start % _PAGE_BYTES
        self._size, self._position, self._launches = size, 0, {}
        self._precision, self._data = precision, data
        spread = plan.TYPES[precision](data == "random")
        blocks = size // spread.itemsize // _FILL_THREADS
        self._kernels[f"fill_{precision}"]((blocks,), (_FILL_THREADS,), (np.uint64(self._address), spread))
        self._device.synchronize()

    def release(self) -> None:
        # After a fault every call fails, and that has been reported.
        with contextlib.suppress(RuntimeError):
            self._device.synchronize()
            if self._free:
                self._free(self._address)
        self._free = self._system_memory = None

    def _next_part(self, size: int) -> int:
        """Return the address for the next launch.

        Launches go round the buffer, so that none finds its data in the cache.
        """
        start = self._position if self._position + size <= self._size else 0
        self._position = start + size
        return self._address + start

    def _launch(self, launch: _Launch, address: int | None = None) -> None:
        shear = plan.TYPES[self._precision](plan.SHEAR)
        self._kernels[f"rotate_{self._precision}_{launch.vectors}"](
            (launch.size // (launch.vectors * launch.threads * VECTOR_BYTES),),
            (launch.threads,),
            (np.uint64(address or self._next_part(launch.size)), np.int32(launch.rounds), shear),
        )

    def _seconds(self, launch: _Launch, repeats: int = 3) -> float:
        """Measure how long a launch takes."""
        begin, end = self._cuda.Event(), self._cuda.Event()
        self._launch(launch)  # Keeps the GPU busy while the timed ones are queued.
        begin.record()
        for _ in range(repeats):
            self._launch(launch)
        end.record()
        end.synchronize()
        return max(float(self._cuda.get_elapsed_time(begin, end)) / 1e3 / repeats, 1e-6)

    def tune(self, intensity: float) -> None:
        """Find the size of a launch at this intensity, and then its fastest shape."""
        if intensity in self._launches:
            return
        launch = _Launch(plan.rounds_for(intensity, self._precision), self._granule, *SHAPES[0])
        for _ in range(4):
            granules = round(launch.size / self._granule * _LAUNCH_SECONDS / self._seconds(launch))
            launch = launch._replace(size=min(max(granules, 1) * self._granule, self._size))
        shaped = [launch._replace(vectors=vectors, threads=threads) for vectors, threads in SHAPES]
        self._launches[intensity] = min(shaped, key=self._seconds)

    def _repeat(self, enqueue: Callable[[], object], seconds: float, interval: float = 0.0) -> int:
        """Queue work again and again for some seconds, and return how many times.

        One starts every ``interval`` seconds on average, or back to back if that is 0.
        """
        begin = time.monotonic()
        end, count = begin + seconds, 0
        for event in itertools.cycle(self._events):
            if count >= len(self._events):
                event.synchronize()
            enqueue()
            event.record()
            count += 1
            # A regular rhythm could beat with the sensor's.
            due = min(begin + (count + random.uniform(-0.5, 0.5)) * interval, end)
            if (pause := due - time.monotonic()) > 0:
                time.sleep(pause)
            if time.monotonic() >= end:
                event.synchronize()
                break
        return count

    def run(self, intensity: float, seconds: float, bytes_per_second: float | None = None) -> Counts:
        """Run the kernel at an intensity that was tuned, at full speed or at the given rate."""
        launch = self._launches[intensity]
        interval = 2 * launch.size / bytes_per_second if bytes_per_second else 0.0
        size = self._repeat(lambda: self._launch(launch), seconds, interval) * launch.size
        return Counts(2 * launch.rounds * size // np.dtype(plan.TYPES[self._precision]).itemsize, 2 * size)

    def run_reference(self, seconds: float) -> Counts:
        """Run a plain copy from one half of the buffer to the other."""
        half = self._size // 2
        copy = self._address + half, self._address, half, _ANY_DIRECTION, self._cuda.get_current_stream().ptr
        return Counts(0, 2 * half * self._repeat(lambda: self._runtime.memcpyAsync(*copy), seconds))

    def _sample(self, address: int, size: int) -> NDArray[Any]:
        """Copy to the host the pairs of some tiles, spread from the first tile to the last."""
        self._device.synchronize()
        tiles = np.empty((8, _TILE_BYTES), np.uint8)
        for number, tile in enumerate(tiles):
            offset = (size // _TILE_BYTES - 1) * number // (len(tiles) - 1) * _TILE_BYTES
            self._runtime.memcpy(tile.ctypes.data, address + offset, _TILE_BYTES, _ANY_DIRECTION)
        self._device.synchronize()
        numbers: NDArray[Any] = tiles.view(plan.TYPES[self._precision])
        return numbers.reshape(-1, 2)

    def check(self, intensity: float) -> None:
        """Raise Error unless the kernel gives the right result."""
        launch = self._launches[intensity]
        address = self._next_part(launch.size)
        before = self._sample(address, launch.size)
        self._launch(launch, address)
        plan.check(before, self._sample(address, launch.size), launch.rounds, self._data)
