"""What a frame is: a call of MPI or of a GPU's runtime, other code of the system's, or the user's own."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

import numpy as np

from hpcenergy.model.recording import Mask
from hpcenergy.model.stacks import KERNEL, PYTHON, CallTree, StackFrame

_MPI_LIBRARY = re.compile(
    r"lib(mpi|open-pal|open-rte|pmi|uc[pst]\b|fabric|psm|mca_)|mca_|MPI\.(\w+\.)?cpython"
)
_MPI_START_OR_END = re.compile(
    r"p?mpi_(init|finalize)|ompi_mpi_(init|finalize)|MPII?R?_(Init|Finalize)", re.I
)
_GPU_LIBRARY = re.compile(r"lib(cuda|cudart|nvidia-\w+|amdhip64|hsa-runtime64|ze_\w+|OpenCL)\b")
_GPU_FUNCTION = re.compile(r"(cu|cuda|hip|ze)[A-Z]")
_GPU_WAIT = re.compile(r"(cu|cuda|hip|ze)[A-Z]\w*(Synchronize|Query)|clFinish|clWaitForEvents")
_PYTHON_WAIT = re.compile(r"(\w+\.)*(synchronize|block_until_ready)$")
_GPU_COPY = re.compile(r"(cu|cuda|hip)Memcpy|zeCommandListAppendMemoryCopy|clEnqueue(Read|Write)")
_GPU_LAUNCH = re.compile(r"(cu|cuda|hip)\w*Launch|zeCommandListAppendLaunch|clEnqueueNDRange")
_IO_CALL = re.compile(
    r"_*(GI_+)?(libc_)?(p?(read|write)v?|f(read|write|open|close|flush|sync|datasync)|open(at)?)(64)?$"
)
_IO_LIBRARY = re.compile(r"lib(hdf5|p?netcdf|adios2)|mca_(io|fbtl|fcoll)_")
_IO_PACKAGE = re.compile(
    r".*/(h5py|netCDF4|zarr|PIL|torch/utils/data)/|.*/(torch/serialization|_?npyio(_impl)?)\.py$"
)
_OPENMP = re.compile(r"lib[gi]?omp5?\b")
_THREADED_BLAS = re.compile(r"lib(scipy_)?openblas")
_YIELD = re.compile(r"_*sched_yield$")
#: Netlib's library has its full version in its name. A routine that has time of its own is Netlib's too.
_REFERENCE_BLAS = re.compile(r"libblas\.so\.3\.\d")
_LEVEL_3 = re.compile(r"[sdcz](gemm|symm|hemm|syr2?k|her2?k|trmm|trsm)_$")
_C_LIBRARY = re.compile(r"lib(c|pthread|dl|rt)\b|ld-|\[vdso")
_RUNTIME_LIBRARY = re.compile(
    r"lib(m|mvec|stdc\+\+|c\+\+|gcc_s|gfortran|[gi]?omp5?|event\w*|hpcenergy)\b|(lib)?python\d"
)
_SYSTEM_HEADER = re.compile(r"/usr/(lib|include)/|.*/include/c\+\+/|.*/lib/(gcc|clang)/")
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_STANDARD_LIBRARY = re.compile(r"<frozen |.*/lib(64)?/python3\.\d+/")


def is_mpi(frame: StackFrame) -> bool:
    """Names vary, and tail calls hide them, so the library counts too. A user's mpi_exchange does not."""
    is_linked_in = frame.function.startswith(("MPI_", "PMPI_", "pmpi_", "MPIR_", "MPID"))
    return frame.library != PYTHON and bool(is_linked_in or _MPI_LIBRARY.match(frame.library))


def starts_or_ends_mpi(frame: StackFrame) -> bool:
    return is_mpi(frame) and bool(_MPI_START_OR_END.match(frame.function))


def is_gpu_runtime(frame: StackFrame) -> bool:
    return frame.library != PYTHON and bool(
        _GPU_LIBRARY.match(frame.library) or _GPU_FUNCTION.match(frame.function)
    )


def waits_for_gpu(frame: StackFrame) -> bool:
    return bool((_PYTHON_WAIT if frame.library == PYTHON else _GPU_WAIT).match(frame.function))


def starts_or_ends(frame: StackFrame) -> bool:
    """Tell whether a frame is never part of a main loop."""
    return frame.file.startswith("<frozen importlib") or starts_or_ends_mpi(frame)


def copies(frame: StackFrame) -> bool:
    return frame.library != PYTHON and bool(_GPU_COPY.match(frame.function))


def launches(frame: StackFrame) -> bool:
    return frame.library != PYTHON and bool(_GPU_LAUNCH.match(frame.function))


def does_io(frame: StackFrame) -> bool:
    if frame.library == PYTHON:
        return bool(_IO_PACKAGE.match(frame.file))
    return bool(_IO_LIBRARY.match(frame.library) or (is_c_library(frame) and _IO_CALL.match(frame.function)))


def may_poll(frame: StackFrame) -> bool:
    return bool(_OPENMP.match(frame.library) or _THREADED_BLAS.match(frame.library)) or is_mpi(frame)


def is_level_3_blas(frame: StackFrame) -> bool:
    return bool(_LEVEL_3.match(frame.function))


def is_reference_blas(frame: StackFrame) -> bool:
    """Tell whether the innermost frame of a stack shows that it is in the reference BLAS."""
    is_linked_in = is_level_3_blas(frame) and not frame.library.startswith("lib")
    return is_linked_in or bool(_REFERENCE_BLAS.match(frame.library))


def is_c_library(frame: StackFrame) -> bool:
    return bool(_C_LIBRARY.match(frame.library))


def is_runtime(frame: StackFrame) -> bool:
    """Tell whether a frame only serves its callers: it is of the kernel, a language, MPI or a GPU."""
    is_basic = frame.library == KERNEL or is_c_library(frame) or _RUNTIME_LIBRARY.match(frame.library)
    return bool(is_basic or is_mpi(frame) or is_gpu_runtime(frame))


def is_system_header(file: str) -> bool:
    return bool(_SYSTEM_HEADER.match(file))


def package_of(frame: StackFrame) -> str | None:
    """Name the installed package of a Python frame. The standard library is "", and a script has none."""
    if found := _PACKAGE.match(frame.file):
        return found[1]
    return "" if _STANDARD_LIBRARY.match(frame.file) else None


def library_name(frame: StackFrame) -> str:
    """Python's code goes by its package, or else by its file."""
    if frame.library != PYTHON:
        return frame.library or frame.function
    package = package_of(frame)
    return os.path.basename(frame.file) if package is None else f"{package or 'standard library'} (Python)"


def ending_in(tree: CallTree, test: Callable[[StackFrame], bool]) -> Mask:
    """Mark the stacks whose last frame passes a test."""
    return np.array(list(map(test, tree.frames)))[tree.leaves]


def spinning(tree: CallTree) -> Mask:
    """Mark the stacks in which a running thread only waits: in OpenMP's runtime, or in OpenBLAS's pool."""
    found = [False] * len(tree)
    for stack, (parent, leaf) in enumerate(zip(tree.parents, tree.leaves, strict=True)):
        frame, caller = tree.frames[leaf], tree.frames[tree.leaves[parent]]
        gives_way = frame.library == KERNEL or _YIELD.match(frame.function)
        found[stack] = bool(
            _OPENMP.match(frame.library)
            or frame.function == "blas_thread_server"
            or (gives_way and _THREADED_BLAS.match(caller.library))
            or (found[parent] and (frame.library == KERNEL or is_c_library(frame)))
        )
    return np.array(found)


def stacks_with(tree: CallTree, *tests: Callable[[StackFrame], bool]) -> Mask:
    """Mark the stacks with a frame that passes the first test, a later one that passes the next, etc."""
    passes = [
        [bool(position) and test(frame) for position, frame in enumerate(tree.frames)] for test in tests
    ]
    passed = [0] * len(tree)
    for stack, (parent, leaf) in enumerate(zip(tree.parents, tree.leaves, strict=True)):
        count = passed[parent]
        passed[stack] = count + (count < len(tests) and passes[count][leaf])
    return np.asarray(np.array(passed) == len(tests))
