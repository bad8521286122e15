"""Regions and work for Python programs. Everything here does nothing when not profiled."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# enum fencing in launch/common/rank_file.h, and FENCE_OR_EDGE in launch/hook/regions.c
_CANNOT_FENCE, _CAN_FENCE, _FENCED, _FENCE_OR_EDGE = 0, 1, 2, 5


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[region] = []


_thread = _Thread()
_mpi_noted = False


@functools.cache
def _hook() -> ctypes.PyDLL | None:
    """Load the hook library. Return None if this process is not profiled."""
    path = os.environ.get("HPCENERGY_HOOK")
    if not path:
        return None
    try:
        # PyDLL keeps the GIL: the calls take nanoseconds, less than handing it over would.
        hook = ctypes.PyDLL(path)
    except OSError:
        return None
    hook.hpcenergy_hook_add_work.argtypes = [ctypes.c_double]
    hook.hpcenergy_hook_add_counts.argtypes = [ctypes.c_double] * 2
    # Python's exit handlers run before mpi4py finalises MPI.
    atexit.register(_note_mpi_world, hook)
    return hook


def _note_mpi_world(hook: ctypes.PyDLL) -> None:
    """Record this process's rank and the number of ranks, if mpi4py is running.

    It is tried at every call until it succeeds, since a program may start and end MPI at any point.
    """
    global _mpi_noted
    # Importing mpi4py.MPI would initialise MPI, so only look at what the program has loaded.
    mpi = sys.modules.get("mpi4py.MPI")
    # Another thread may be half way through the import.
    if mpi is not None and hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized():
        _mpi_noted = True
        hook.hpcenergy_hook_note(b"mpi4py_rank", b"%d" % mpi.COMM_WORLD.Get_rank())
        hook.hpcenergy_hook_note(b"mpi4py_size", b"%d" % mpi.COMM_WORLD.Get_size())


def _synchronize() -> None:
    """Wait for the GPU work of CuPy and PyTorch, without making either open a GPU."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and _cupy_can_wait(cupy):
        cupy.cuda.runtime.deviceSynchronize()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()


def _cupy_can_wait(cupy: Any) -> bool:
    """Tell whether CuPy has a GPU open and can safely wait for it."""
    try:
        has_context = cupy.cuda.runtime.is_hip or cupy.cuda.driver.ctxGetCurrent()
        # Waiting would break a graph that is being captured.
        return bool(has_context) and not cupy.cuda.get_current_stream().is_capturing()
    except RuntimeError:  # No driver, or CUDA has not been initialised.
        return False


class region:
    """A named region, as a context manager or a decorator.

    A recent CUDA driver times a region's work on the GPU, with no wait. Elsewhere, ``sync=True`` makes the
    region wait for CuPy and PyTorch at its edges, as often as ``--fence`` allows. A function given as
    ``sync`` is called at the edges in either case.

    A decorated generator or coroutine is in the region only while it runs, and each time that it
    resumes counts as a call.
    """

    __slots__ = ("_fencing", "_label", "_wait")

    def __init__(self, name: str, *, sync: bool | Callable[[], object] = False) -> None:
        if callable(name):
            raise TypeError('region needs a name: write @hpcenergy.region("name")')
        self._label = str(name).replace("\0", "\\x00").encode(errors="backslashreplace")
        self._wait = sync if callable(sync) else _synchronize
        self._fencing = _CAN_FENCE if callable(sync) else _FENCE_OR_EDGE if sync else _CANNOT_FENCE

    def __enter__(self) -> None:
        hook = _hook()
        if hook is None:
            return
        if not _mpi_noted:
            _note_mpi_world(hook)
        if hook.hpcenergy_hook_push(self._label, self._fencing):
            self._wait()
            hook.hpcenergy_hook_push(self._label, _FENCED)
        _thread.open.append(self)

    def __exit__(self, *exception: object) -> None:
        hook = _hook()
        if hook is None:
            return
        del _thread.open[-1:]
        if hook.hpcenergy_hook_pop(self._fencing):
            try:
                self._wait()
            finally:
                hook.hpcenergy_hook_pop(_FENCED)

    def __call__(self, function: _Function) -> _Function:
        import inspect  # Slow to import, and many programs decorate nothing.

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from _stepwise(self, function(*args, **kwargs)))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            return await _stepwise(self, function(*args, **kwargs))

        if inspect.isasyncgenfunction(function):
            raise TypeError("region cannot decorate an async generator: decorate the coroutine that reads it")
        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        return cast("_Function", functools.wraps(function)(wrapper))


@types.coroutine
def _stepwise(
    outer: region, steps: Generator[Any, Any, Any] | Coroutine[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Run ``steps`` in ``outer``. Its regions close while it is suspended, as other code runs then."""
    held = [outer]
    resume: Callable[[Any], Any] = steps.send
    value = None
    while True:
        depth = len(_thread.open)
        try:
            for one in held:
                one.__enter__()
            item = resume(value)
        except StopIteration as stop:
            return stop.value
        finally:
            held = _thread.open[depth:]
            with contextlib.ExitStack() as closing:
                for one in held:
                    closing.push(one)
        try:
            resume, value = steps.send, (yield item)
        except BaseException as error:
            resume, value = steps.throw, error


def add_work(amount: float) -> None:
    """Count work that this rank has done, such as cell iterations. Ranks are summed."""
    hook = _hook()
    if hook is not None:
        if not _mpi_noted:
            _note_mpi_world(hook)
        hook.hpcenergy_hook_add_work(float(amount))


def add_counts(*, flops: float, bytes: float) -> None:
    """Declare flops done and bytes moved in the innermost region, to place it on a roofline."""
    hook = _hook()
    if hook is not None:
        hook.hpcenergy_hook_add_counts(float(flops), float(bytes))
