"""Regions and work for Python programs. Everything here does nothing when not profiled."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# enum fencing in launch/common/rank_file.h, and FENCE_OR_EDGE in launch/hook/regions.c
_CANNOT_FENCE, _CAN_FENCE, _FENCED, _FENCE_OR_EDGE = 0, 1, 2, 5


# inspect.CO_COROUTINE, and that with CO_GENERATOR and CO_ASYNC_GENERATOR
_COROUTINE, _SUSPENDS = 0x80, 0x2A0


class _Call:
    """One entry into a region. The hook has one stack for a thread, whose generators and tasks take turns."""

    __slots__ = ("frame", "is_over", "region", "stack")

    def __init__(self, entered: region, frame: types.FrameType | None, stack: _Stack) -> None:
        #: ``frame`` is that of the generator whose ``with`` block this is, if it is one's.
        self.region, self.frame, self.stack, self.is_over = entered, frame, stack, False

    @property
    def is_suspended(self) -> bool:
        return self.frame is not None and self.frame.f_back is None


class _Stack:
    """A thread's calls."""

    def __init__(self) -> None:
        #: Until a generator or a task enters a region, only these are kept, which is quicker.
        self.plain: list[region] | None = []
        #: Those that were entered outside any asyncio task, and those that the hook has open.
        self.own: list[_Call] = []
        self.open: list[_Call] = []
        #: Those of tasks that have had to make way for each other. They are open only while their task runs.
        self.taking_turns: set[_Call] = set()

    def calls(self) -> list[_Call]:
        """List those that the running code may be in."""
        return self.own + [one for one in _of_task.get() if one.stack is self and not one.is_over]

    def enter(self, entered: region, frame: types.FrameType | None) -> _Call:
        call, is_in_task = _Call(entered, frame, self), _is_in_task()
        if is_in_task and frame and frame.f_code.co_flags & _COROUTINE:
            call.frame = None
        if self.plain is not None:
            self.own = [_Call(one, None, self) for one in self.plain]
            self.open, self.plain = self.own.copy(), None
        self.settle()
        entered._push(_hook())
        self.open.append(call)
        if not is_in_task:
            self.own.append(call)
            return call
        _follow_tasks()
        _of_task.set((*(one for one in _of_task.get() if not one.is_over), call))
        if self.taking_turns:
            self.taking_turns.add(call)
        return call

    def leave(self, left: region) -> None:
        # It may have been entered in another task, as an async generator's is when that is finalised.
        mine = [one for one in self.calls() if one.region is left]
        if mine := mine or [one for one in (*self.taking_turns, *self.open) if one.region is left]:
            self.end(next((one for one in reversed(mine) if not one.is_suspended), mine[-1]))

    def end(self, call: _Call) -> None:
        call.is_over = True
        self.taking_turns.discard(call)
        if call in self.own:
            self.own.remove(call)
        self.resume()

    def settle(self) -> None:
        """Open just the regions that the running code is in."""
        if self.plain is None:
            self.show([one for one in self.calls() if not one.is_suspended])

    def resume(self) -> None:
        """Open the running code's regions, and the last generator's, since that resumes unseen."""
        calls = self.calls()
        self.show([one for one in calls if not one.is_suspended or one.frame is calls[-1].frame])

    def show(self, calls: list[_Call]) -> None:
        while self.open != calls[: len(self.open)]:
            closed = self.open.pop()
            if not (closed.is_over or closed.frame or closed in calls or closed in self.own):
                self.taking_turns.add(closed)
            closed.region._pop(_hook())
        for call in calls[len(self.open) :]:
            call.region._push(_hook())
            self.open.append(call)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack = _Stack()


_thread = _Thread()
#: The calls that the running asyncio task has entered, after those of the tasks that started it.
_of_task = contextvars.ContextVar[tuple[_Call, ...]]("hpcenergy", default=())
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


def _is_in_task() -> bool:
    events = sys.modules.get("asyncio.events")
    # Another thread may be half way through the import.
    return events is not None and hasattr(events, "_get_running_loop") and bool(events._get_running_loop())


@functools.cache
def _follow_tasks() -> None:
    """Have asyncio open and close the regions of tasks that take turns. It has no public way to tell us."""
    kind = sys.modules["asyncio.events"].Handle
    run = kind._run

    def run_in_regions(handle: Any) -> None:
        stack = _thread.stack
        if stack.taking_turns and not stack.taking_turns.isdisjoint(handle._context.get(_of_task, ())):
            handle._context.run(stack.resume)
        run(handle)
        if stack.taking_turns:
            stack.show(list(itertools.takewhile(lambda one: one not in stack.taking_turns, stack.open)))

    kind._run = run_in_regions


def _suspendable(frame: types.FrameType) -> types.FrameType | None:
    """Return the generator or coroutine that a ``with`` block is in. A context manager is its user's."""
    if not frame.f_code.co_flags & _SUSPENDS:
        return None
    caller = frame.f_back
    if caller and frame.f_code.co_name == "__aenter__":
        return _suspendable(caller)
    if caller and caller.f_code.co_name in ("__enter__", "__aenter__") and caller.f_back:
        return _suspendable(caller.f_back)
    return frame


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
        frame, plain = sys._getframe(1), _thread.stack.plain
        if plain is None or frame.f_code.co_flags & _SUSPENDS or _is_in_task():
            _thread.stack.enter(self, _suspendable(frame))
        else:
            self._push(hook)
            plain.append(self)

    def __exit__(self, *exception: object) -> None:
        hook = _hook()
        if hook is None:
            return
        if (plain := _thread.stack.plain) is None:
            _thread.stack.leave(self)
        else:
            del plain[-1:]
            self._pop(hook)

    def _push(self, hook: ctypes.PyDLL | None) -> None:
        if hook and hook.hpcenergy_hook_push(self._label, self._fencing):
            self._wait()
            hook.hpcenergy_hook_push(self._label, _FENCED)

    def _pop(self, hook: ctypes.PyDLL | None) -> None:
        if hook and hook.hpcenergy_hook_pop(self._fencing):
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
        stack, entered = _thread.stack, []
        try:
            for one in held if _hook() else ():
                entered.append(stack.enter(one, None))
            item = resume(value)
        except StopIteration as stop:
            return stop.value
        finally:
            calls = stack.calls()
            calls = calls[calls.index(entered[0]) :] if entered and entered[0] in calls else []
            held = [call.region for call in calls]
            with contextlib.ExitStack() as closing:
                for call in calls:
                    closing.callback(stack.end, call)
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
        _thread.stack.settle()
        hook.hpcenergy_hook_add_work(float(amount))


def add_counts(*, flops: float, bytes: float) -> None:
    """Declare flops done and bytes moved in the innermost region, to place it on a roofline."""
    hook = _hook()
    if hook is not None:
        _thread.stack.settle()
        hook.hpcenergy_hook_add_counts(float(flops), float(bytes))
