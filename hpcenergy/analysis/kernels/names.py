"""What a kernel is called."""

from __future__ import annotations

import ctypes
import functools

from hpcenergy.model.recording import KOKKOS_WORK_KINDS, RegionTree


@functools.lru_cache(maxsize=4096)
def demangled(name: str) -> str:
    """Return a C++ symbol as it stands in the source, and any other name as it is."""
    if not name.startswith("_Z"):
        return name
    runtime = ctypes.CDLL("libstdc++.so.6")  # NumPy needs it too.
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(name.encode(errors="replace"), None, None, ctypes.byref(ctypes.c_int()))):
        return name
    text = ctypes.string_at(address).decode(errors="replace")
    runtime.free(ctypes.c_void_p(address))
    return text.removeprefix("void ")


def kernel_name(regions: RegionTree, region: int, name: int) -> str:
    """Name a GPU call by its ``region`` and ``name``: with its Kokkos label if it has one."""
    if regions.kinds[region] in KOKKOS_WORK_KINDS:
        return regions.names[region]
    return demangled(regions.names[name])
