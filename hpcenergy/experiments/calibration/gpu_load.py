"""A steady load on an NVIDIA GPU, through CuPy, that is switched on for a chosen time."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcenergy.errors import Error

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
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise Error(
            f"CuPy could not {doing} ({cause}); check that it suits the CUDA version in nvidia-smi"
        ) from None


def import_cupy() -> Any:
    """Import CuPy, or raise an Error that says how to install it."""
    with _cuda("start"), contextlib.suppress(ModuleNotFoundError):
        return importlib.import_module("cupy")
    raise Error("calibrate needs CuPy; run pip install cupy-cuda12x, or cupy-cuda13x for CUDA 13")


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
