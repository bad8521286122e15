"""A program's side of the test CUDA driver. Scripts of support.cuda.FakeCuda have it as ``gpu``."""

import contextlib
import ctypes
import os
import time
from ctypes import byref, c_double, c_int, c_uint64, c_void_p

driver = ctypes.CDLL("libcuda.so.1")
#: CUPTI's kind and direction for each sort of transfer.
TRANSFERS = {"to": (1, 1), "from": (1, 2), "within": (1, 8), "host": (1, 9), "fill": (2, 0), "peer": (22, 10)}
_KOKKOS_CUDA = 2 << 24
_Callback = ctypes.CFUNCTYPE(None, c_int)


def start():
    driver.cuInit(0)


def launch(name, seconds=1e-6, *, device=0, stream=7):
    return driver.fake_launch(name.encode(), device, stream, c_double(seconds))


def transfer(sort, seconds=1e-6, *, device=0, stream=7):
    driver.fake_transfer(*TRANSFERS[sort], device, stream, c_double(seconds))


def clear_counter():
    driver.cuMemsetD8Async(c_uint64(1 << 40), 0, ctypes.c_size_t(4), None)


def tell_of_memory(call):
    """Allocate the driver's ``word`` in one of three ways, or free it."""
    driver.fake_allocate({"pool": 598, "managed": 371, "VMM": 551, "free": 245}[call])


def fill_the_card():
    """So far that a save would take half a second."""
    variable("used_megabytes").value = 41_300


def register(integer):
    driver.cuMemHostRegister_v2(byref(integer), ctypes.c_size_t(4), 0)


def sync():
    driver.cuCtxSynchronize()


def _first_of(name):
    """A function as a program that was linked with it would find it: a preloaded library comes first."""
    return getattr(ctypes.CDLL(None), name, None)


def _as_a_runtime_finds(name):
    found = c_void_p()
    driver.cuGetProcAddress_v2(name.encode(), byref(found))
    return ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(found.value)


def begin_capture(stream=7, function="cuStreamBeginCapture"):
    _as_a_runtime_finds(function)(stream, 0)


def end_capture(stream=7):
    """Return the graph, or None if the capture was broken or had not begun."""
    end, graph = _as_a_runtime_finds("cuStreamEndCapture"), c_void_p()
    if end(c_void_p(stream), byref(graph)):
        return None
    driver.fake_instantiate(graph.value)
    return graph.value


def graph_of(*names, seconds=1e-6):
    begin_capture()
    for name in names:
        launch(name, seconds)
    return end_capture()


def while_loop(name, seconds, turns):
    """A graph with a while node, which runs one kernel so many times."""
    graph = graph_of(name, seconds=seconds)
    driver.fake_make_loop(graph, turns)
    driver.fake_instantiate(graph)
    return graph


def add_node(kind, child=0):
    """In a capture. The memory that a graph allocates is the ``buffer`` -4096 and those just after it."""
    driver.fake_add_node({"child": 100, "allocate": 101, "free": 102}[kind], child)


def set_kernel(graph, place, name, seconds, *, as_any_node=False):
    driver.fake_set_kernel(
        709 if as_any_node else 692, c_void_p(graph), place, name.encode(), c_double(seconds)
    )


def replay(graph):
    driver.fake_replay(graph)


def loaded_cuptis():
    with open("/proc/self/maps") as maps:
        return sorted({line.split(maxsplit=5)[-1].strip() for line in maps if "/libcupti" in line})


def variable(name):
    """One of the ``fake_`` integers of the driver, or of the libcupti that is loaded."""
    library = driver if hasattr(driver, f"fake_{name}") else ctypes.CDLL(loaded_cuptis()[0])
    return c_int.in_dll(library, f"fake_{name}")


def repeat(step, *, windows=1, then=0):
    """Call ``step`` quickly while traced and slowly while not, until so many windows have closed, and
    ``then`` more times. Return the number of calls."""
    start()
    opened, tracing, count = variable("windows"), variable("tracing"), 0
    while opened.value - tracing.value < windows or (then := then - 1) >= 0:
        step()
        count += 1
        if not tracing.value or count % 200 == 0:
            time.sleep(0.001)
    return count


def loop(step, seconds):
    """Call ``step`` and wait for the GPU, until the steps have taken so long without our pauses. Return
    their number."""
    count = 0
    while seconds > 0:
        begin = time.monotonic()
        step()
        sync()
        count, seconds = count + 1, seconds - min(time.monotonic() - begin, 0.03)
    return count


def start_profiler(*, by_dlopen=False):
    """Ask for CUPTI as torch.profiler does, or else as JAX and Proton do. Return CUPTI's result."""
    library = ctypes.CDLL("libcupti.so.13")
    subscribe = (not by_dlopen and _first_of("cuptiSubscribe")) or library.cuptiSubscribe
    return subscribe(byref(c_void_p()), _ignore, None)


@_Callback
def _ignore(_):
    pass


class Kokkos:
    """Calls the tool as Kokkos does, and counts the fences that it asks for."""

    class _Interface(ctypes.Structure):
        _fields_ = (("fence", _Callback), ("padding", c_void_p * 31))

    def __init__(self):
        start()
        self.fences = 0
        self._tool = ctypes.CDLL(os.environ["KOKKOS_TOOLS_LIBS"])
        self._interface = self._Interface(_Callback(self._fence))
        self._tool.kokkosp_init_library(0, c_uint64(20240906), 0, None)
        self._tool.kokkosp_provide_tool_programming_interface(1, self._interface)

    def _fence(self, _):
        self.fences += 1
        sync()

    @contextlib.contextmanager
    def region(self, label):
        self._tool.kokkosp_push_profile_region(label.encode())
        yield
        self._tool.kokkosp_pop_profile_region()

    def parallel_for(self, label, seconds=1e-6, *, launches=1):
        self._tool.kokkosp_begin_parallel_for(label.encode(), _KOKKOS_CUDA, byref(c_uint64()))
        for _ in range(launches):
            launch("cuda_parallel_launch", seconds)
        self._tool.kokkosp_end_parallel_for(c_uint64())
