"""Sensors of known power: an NVML library for the real pynvml, and a powercap tree."""

import functools
import math
import os
import re
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field, fields
from pathlib import Path

# NVML's error codes, and two worse things that a call can do.
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST, UNKNOWN = 3, 4, 6, 9, 15, 999
HANG, SEGFAULT = -1, -2


@dataclass
class Fault:
    """Calls whose C name starts with ``call`` ("*" for all) fail, in seconds since nvmlInit."""

    call: str
    outcome: int = UNKNOWN
    after_seconds: float = 0.0
    until_seconds: float = math.inf

    def line(self):
        return f"fault {self.call} {self.outcome} {self.after_seconds} {self.until_seconds}"


@dataclass
class FakeGpu:
    watts: float = 200.0
    #: With a period, power is ``watts`` while time.time() % period is in its first half, else this.
    low_watts: float = 0.0
    period_seconds: float = 0.0
    uuid: str | None = None  # by default from the index and the name of the host that loads it
    name: str = "NVIDIA H100 80GB HBM3"
    architecture: int = 9  # Volta 5, Ampere 7, Hopper 9
    limit_watts: float = 700.0
    buffer: bool = True  # each sample is the exact mean of the 20 ms before its stamp
    ignores_last_seen: bool = False
    counter: bool = True
    counter_watts: float | None = None  # for a counter that disagrees; 0 freezes it
    counter_step_seconds: float = 0.1  # as in the real driver; 0 makes it continuous
    instant: bool = True
    plain_power: bool = True
    utilization: int | None = 90  # None is unsupported, here and below
    clock_mhz: int = 1980
    celsius: int = 55
    throttle_reasons: int = 0
    pcie_bytes_per_second: float | None = 1e6
    pids: list[int] | None = None
    pid_file: Path | None = None  # programs append their pids; those still alive are listed
    #: Programs append the begin and end of each kernel, and the seconds of those before it, as doubles.
    #: Power is then ``watts`` during those and else ``low_watts``, and the utilization follows them too.
    work_file: Path | None = None
    #: Puts it on a superchip that draws this while the GPU draws ``watts``. On Hopper the counter
    #: is then the module's. For a GB200, give both GPUs the same and ``architecture=10``.
    module_watts: float | None = None
    module_buffer: bool = True
    ignores_scope: bool = False  # every scope of a field gives the GPU's own power
    gpu_scope: bool = True  # whether the power fields work in the GPU's own scope
    near_cpu: int | None = None
    mig: int = 0  # how many MIG devices
    faults: list[Fault] = field(default_factory=list)

    def lines(self):
        yield "gpu"
        for name in (f.name for f in fields(self)):
            value = getattr(self, name)
            if name == "faults":
                yield from (fault.line() for fault in value)
            elif isinstance(value, list):
                yield f"{name} {' '.join(map(str, value))} end"  # never blank, which means unsupported
            elif value is not None:
                yield f"{name} {int(value) if isinstance(value, bool) else value}"


@functools.cache
def _compiled_library():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        source = Path(__file__).with_name("fake_nvml.c")
        flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wl,-soname,libnvidia-ml.so.1"]
        subprocess.run(["cc", *flags, "-o", library, source, "-ldl", "-lm"], check=True)
        return library.read_bytes()


def nvml_symbols():
    """The names of all the functions that the library has."""
    source = Path(__file__).with_name("fake_nvml.c").read_text()
    return re.findall(r"^(?:int |const char \*)(nvml\w+)\(", source, re.MULTILINE)


class FakeNvml:
    """A library in ``folder``, which a process started with ``env`` finds.

    ``faults`` apply to the calls that take no GPU, such as nvmlInit. The library lacks the
    functions named in ``missing``. FAKE_NVML_VISIBLE=1,3 confines a process to those GPUs.
    """

    def __init__(self, folder, gpus=None, *, faults=(), missing=()):
        self.folder = Path(folder).absolute()
        self.gpus = [FakeGpu()] if gpus is None else list(gpus)
        search_path = [str(self.folder), os.environ.get("LD_LIBRARY_PATH")]
        self.env = {"LD_LIBRARY_PATH": ":".join(filter(None, search_path))}

        code = _compiled_library()
        for name in missing:
            assert f"{name}\0".encode() in code, f"the library has no {name}"
            code = code.replace(f"{name}\0".encode(), f"_{name[1:]}\0".encode())
        lines = [f"origin_seconds {time.time() - 1000}", *(fault.line() for fault in faults)]
        lines += [line for gpu in self.gpus for line in gpu.lines()]
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "libnvidia-ml.so.1").write_bytes(code)
        (self.folder / "libnvidia-ml.so.1.conf").write_text("\n".join(lines) + "\n")

    def uuid(self, index=0, host=None):
        digest = 2166136261  # FNV-1a, as in fake_nvml.c
        for byte in f"{index}/{host or os.uname().nodename}".encode():
            digest = (digest ^ byte) * 16777619 % 2**32
        return self.gpus[index].uuid or f"GPU-{digest:08x}-0000-4000-8000-{index:012x}"

    def mig_uuid(self, index=0, child=0, host=None):
        return f"MIG-{child}{self.uuid(index, host)[len('GPU-0') :]}"


@dataclass
class Zone:
    """A powercap zone, such as ``Zone("intel-rapl:0:0", "dram", 10)``."""

    folder: str
    name: str
    watts: float
    wrap_joules: float = 262143.999938
    start_joules: float = 1.0
    root_only: bool = False
    frozen: bool = False


def packages(cpu_watts, ram_watts=None, sockets=1, **options):
    """The zones of an ordinary node. The watts are for each socket."""
    zones = []
    for socket in range(sockets):
        zones.append(Zone(f"intel-rapl:{socket}", f"package-{socket}", cpu_watts, **options))
        if ram_watts is not None:
            zones.append(Zone(f"intel-rapl:{socket}:0", "dram", ram_watts, **options))
    return zones


class MovingFiles:
    """Inside a ``with`` block, a thread keeps calling ``set_elapsed``."""

    def _run(self):
        begin = time.monotonic()
        while not self._stop.wait(0.005):
            self.set_elapsed(time.monotonic() - begin)

    def __enter__(self):
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()


def replace_text(path, text):
    draft = path.with_name("draft")
    with open(draft, "w") as file:
        # With its space allocated, ext4 does not start a disk write at the rename.
        os.posix_fallocate(file.fileno(), 0, len(text))
        file.write(text)
    draft.replace(path)


class FakeRapl(MovingFiles):
    """A sysfs tree in ``root``, whose counters advance inside a ``with`` block."""

    def __init__(self, root, *zones):
        self.root = Path(root).absolute()
        self.zones = zones
        self.env = {"HPCENERGY_SYSFS": str(self.root)}
        for zone in zones:
            folder = self.counter_path(zone).parent
            folder.mkdir(parents=True)
            (folder / "name").write_text(f"{zone.name}\n")
            (folder / "max_energy_range_uj").write_text(f"{round(zone.wrap_joules * 1e6)}\n")
            if zone.root_only:
                self.counter_path(zone).mkdir()  # no mode would keep root from reading a file
        self.set_elapsed(0.0)

    def counter_path(self, zone):
        return self.root / "class/powercap" / zone.folder / "energy_uj"

    def set_elapsed(self, seconds):
        """Show the counters as they are after so long. For use without the thread."""
        for zone in self.zones:
            if not zone.root_only:
                joules = zone.start_joules + (0 if zone.frozen else zone.watts * seconds)
                replace_text(self.counter_path(zone), f"{round(joules % zone.wrap_joules * 1e6)}\n")


def working_gpus(folder, count=1):
    """The environment for tests/programs/gpu_loop.py, which runs in this folder."""
    gpus = [
        FakeGpu(500, 120, pid_file=folder / f"pids.{n}", work_file=folder / f"work.{n}") for n in range(count)
    ]
    return FakeNvml(folder / "nvml", gpus).env | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
