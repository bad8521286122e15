"""The program that hpcenergy roofline records, once for each rank.

All ranks run the points in step, each point in the region roofline/SERIES/POINT.
A rank that lacks a device, or whose device fails, still goes through every step, with nothing to do.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hpcenergy.annotate import _hook, add_counts, region
from hpcenergy.errors import Error, one_line
from hpcenergy.roofline import cpu, gpu, plan
from hpcenergy.roofline.cpu import Cpu
from hpcenergy.roofline.gpu import Gpu
from hpcenergy.roofline.plan import MEMORIES, Counts, Plan, Point
from hpcenergy.wrapper.ranks import own_rank

_LOG_SECONDS = 10.0
_CLEAR_LINE = "\r\033[K"


def note(key: str, value: str) -> None:
    """Store a fact about this rank in the job file."""
    if hook := _hook():
        hook.hpcenergy_hook_note(key.encode(), value.encode(errors="replace"))


class Progress:
    """One rank's messages. Only the first rank shows progress, and every rank says what it skips."""

    def __init__(self, rank: int, quiet: bool) -> None:
        self._prefix = f"hpcenergy: rank {rank}: " if rank else "hpcenergy: "
        self._shows_progress = not rank and not quiet
        self._on_terminal = os.isatty(2)
        self._heading, self._due = "", 0.0

    def _write(self, text: str) -> None:
        if self._on_terminal:
            text = _CLEAR_LINE + text
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="replace"))

    def tell(self, text: str) -> None:
        """Print a line, if this rank shows progress."""
        if self._shows_progress:
            self._write(f"{self._prefix}{text}\n")

    def progress(self, heading: str, detail: str) -> None:
        """Show how far the run is.

        A terminal gets one changing line. A log gets a line for each heading, and one now and then.
        """
        if self._shows_progress and self._on_terminal:
            self._write(f"{heading}: {detail}"[:79])
        elif heading != self._heading or time.monotonic() >= self._due:
            self._heading, self._due = heading, time.monotonic() + _LOG_SECONDS
            self.tell(f"{heading}: {detail}")

    def finish(self) -> None:
        """Clear the changing line."""
        self._write("")

    def skip(self, what: str, why: str) -> None:
        """Say what is left out and why, both to the user and in the job file."""
        note("roofline_skipped", f"{what}: {why}")
        self._write(f"{self._prefix}skipped {what}: {why}\n")

    @contextlib.contextmanager
    def skipping(self, what: str) -> Iterator[None]:
        """Report any failure in the block as a skip, and go on.

        CuPy's errors, from the driver, the runtime and the compiler, share no base class.
        """
        try:
            yield
        except Error as error:
            self.skip(what, str(error))
        except Exception as error:
            self.skip(what, one_line(error)[:400])


_Value = TypeVar("_Value")


def share_cpus(allowed: list[list[int]]) -> list[list[int]]:
    """Give each CPU to one of the ranks that may use it, keeping neighbours together."""
    wanted: dict[tuple[int, ...], list[int]] = {}
    sets = [set(cpus) for cpus in allowed]
    for one in sorted(set().union(*sets)):
        wanted.setdefault(tuple(rank for rank, cpus in enumerate(sets) if one in cpus), []).append(one)
    shares: list[list[int]] = [[] for _ in allowed]
    for ranks, cpus in wanted.items():
        for number, one in enumerate(cpus):
            shares[ranks[number * len(ranks) // len(cpus)]].append(one)
    return shares


def share_gpus(visible: list[list[str]]) -> list[str | None]:
    """Give each rank a GPU of its own, or None. The ranks with the least choice choose first."""
    shares: list[str | None] = [None] * len(visible)
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):
        shares[rank] = next((gpu for gpu in visible[rank] if gpu not in shares), None)
    return shares


class RankGroup:
    """All the ranks of a run, kept in step through mpi4py.

    Every rank must make the same calls in the same order, from its main thread.
    """

    def __init__(self) -> None:
        self.rank, self.size, _ = own_rank()
        #: Why the ranks cannot reach each other, if so.
        self.problem: str | None = None
        self._world: Any = None
        # Cray's launchers may give a rank its number alone. Then only MPI knows of the others.
        is_untold = self.size == 1 and ("PALS_RANKID" in os.environ or "ALPS_APP_PE" in os.environ)
        if self.size == 1 and not is_untold:
            return
        advice = "build it for this MPI: pip install --no-binary mpi4py mpi4py"
        try:
            world = importlib.import_module("mpi4py.MPI").COMM_WORLD
        except (ImportError, RuntimeError):  # The second is for want of an MPI library.
            self.problem = f"several ranks need mpi4py, which is missing or does not load; {advice}"
            return
        if is_untold and world.Get_rank() != self.rank:
            self.problem = f"mpi4py does not see the other ranks; {advice}"
        elif is_untold or world.Get_size() == self.size:
            self._world, self.rank, self.size = world, world.Get_rank(), world.Get_size()
        else:
            self.problem = f"mpi4py sees {world.Get_size()} of {self.size} ranks; {advice}"

    def wait(self) -> None:
        """Wait until every rank has come this far."""
        if self._world is not None:
            request = self._world.Ibarrier()
            # MPI's own wait spins, on a CPU that another rank may be measuring.
            while not request.Test():
                time.sleep(0.002)

    def gather(self, value: _Value) -> list[_Value]:
        """Collect a value from every rank, in the ranks' order."""
        self.wait()
        return [value] if self._world is None else list(self._world.allgather(value))

    def gather_on_node(self, value: _Value) -> tuple[list[_Value], int]:
        """Collect a value from every rank on this node. Also return this rank's position among them."""
        here = socket.gethostname()
        near = [entry for entry in self.gather((here, self.rank, value)) if entry[0] == here]
        return [entry[2] for entry in near], [entry[1] for entry in near].index(self.rank)

    def abort(self) -> None:
        """End all the ranks, which would otherwise wait for this one for ever."""
        if self._world is not None:
            self._world.Abort(1)


Device = Cpu | Gpu

_SETTLE_SECONDS = 0.4
_TRIAL_SECONDS = 0.1


@dataclass
class _Series:
    name: str
    device: Device
    #: Bytes a second at full load, for each intensity.
    rates: dict[float, float] = field(default_factory=dict)


@contextlib.contextmanager
def _within(series: str, name: str) -> Iterator[None]:
    with region("roofline"), region(series), region(name):
        yield


class Sweep:
    """One rank's part in measuring the references and the series of points."""

    def __init__(
        self, group: RankGroup, progress: Progress, devices: dict[str, Device], data: str, seconds: float
    ) -> None:
        self._group, self._progress, self._devices = group, progress, devices
        self._data, self._seconds = data, seconds
        self._warm_up_seconds = max(min(seconds, _SETTLE_SECONDS), 0.4 * seconds)
        self._second_thread = ThreadPoolExecutor(1)
        #: How many points this rank has measured, references aside.
        self.measured = 0

    def _hold(self, series: str, name: str, run: Callable[[float], Counts]) -> float:
        """Warm up, then run a load inside its region. Return the bytes that it moved per second."""
        with _within(series, "warm-up"):
            run(self._warm_up_seconds)
        with _within(series, name):
            begin = time.monotonic()
            counts = run(self._seconds)
            seconds = time.monotonic() - begin
            add_counts(flops=counts.flops, bytes=counts.bytes)
        return counts.bytes / seconds

    @contextlib.contextmanager
    def _allocated(
        self, memories: dict[str, str], precision: str, names: dict[str, str]
    ) -> Iterator[list[_Series]]:
        """Allocate memory on the devices in ``memories``, and yield a series for each one that got it."""
        ready = []
        with contextlib.ExitStack() as stack:
            for kind, memory in memories.items():
                if device := self._devices.get(kind):
                    stack.callback(device.release)
                    with self._progress.skipping(names[kind]):
                        device.allocate(precision, memory, self._data)
                        ready.append(_Series(names[kind], device))
            yield ready

    def references(self) -> None:
        """Measure the idle machine, and plain streaming on each device."""

        def rest(seconds: float) -> Counts:
            time.sleep(seconds)
            return Counts(0, 0)

        self._progress.progress("references", "idle, and plain streaming")
        self._group.wait()
        self._hold("reference", "idle", rest)
        for kind, memory in (("gpu", "device"), ("cpu", "system")):
            names = {device.name: device.reference_name for device in self._devices.values()}
            self._group.wait()
            with self._allocated({kind: memory}, "fp64", names) as ready:
                self._group.wait()
                for series in ready:
                    with self._progress.skipping(series.name):
                        self._hold("reference", series.name, series.device.run_reference)

    def series(self, memories: dict[str, str], precision: str, position: str) -> None:
        """Measure every point of one series, on one device or on both at once.

        ``memories`` has an entry for each device that is to run, with the GPU's first.
        """
        company = "together" if len(memories) > 1 else "alone"
        names = {
            kind: f"{kind} {precision} {memory} {self._data} {company}" for kind, memory in memories.items()
        }
        heading = f"[{position}] {next(iter(names.values()))}"
        self._group.wait()
        with self._allocated(memories, precision, names) as ready:
            running = {kind for kinds in self._group.gather([s.device.name for s in ready]) for kind in kinds}
            if running != set(memories):
                for series in ready:
                    self._progress.skip(series.name, "the other device could not run")
                return
            points = plan.roof() if company == "together" else plan.roof_and_inside(self._ridge(ready))
            for number, point in enumerate(points):
                left = (len(points) - number) * (self._warm_up_seconds + self._seconds)
                self._progress.progress(heading, f"point {number + 1} of {len(points)}, {left:.0f} s left")
                self._point(ready, point)

    def _ridge(self, ready: list[_Series]) -> float:
        """Estimate the intensity at which memory and arithmetic are both at their limit.

        It takes the median over the ranks, since all must run the same points.
        """
        ridges = []
        for series in ready:
            # A failure here comes again at the points, which report it.
            with contextlib.suppress(Exception), _within(series.name, "warm-up"):
                rates = []
                for intensity in (plan.STREAMING, plan.COMPUTE):
                    series.device.tune(intensity)
                    begin = time.monotonic()
                    counts = series.device.run(intensity, min(_TRIAL_SECONDS, self._seconds))
                    rates.append(counts.bytes / (time.monotonic() - begin))
                ridges.append(plan.COMPUTE * rates[1] / rates[0])
        ridges = sorted(ridge for found in self._group.gather(ridges) for ridge in found)
        return ridges[len(ridges) // 2] if ridges else 1.0

    def _point(self, ready: list[_Series], point: Point) -> None:
        """Check the kernels for one point, and then measure it on all of the ready devices at once."""
        sound = []
        for series in ready:
            # Checked first, so that a wrong kernel leaves no point behind.
            with self._progress.skipping(f"{series.name}, {point}"), _within(series.name, "warm-up"):
                if point.load < 1 and point.intensity not in series.rates:
                    raise Error("the full load failed")
                series.device.tune(point.intensity)
                series.device.check(point.intensity)
                sound.append(series)
        passed = {name for names in self._group.gather([series.name for series in sound]) for name in names}
        if len(passed) < len(ready):
            for series in sound:
                self._progress.skip(f"{series.name}, {point}", "the other device could not run")
            return
        beside = [self._second_thread.submit(self._measure, series, point) for series in sound[1:]]
        self.measured += sum(self._measure(series, point) for series in sound[:1])
        self.measured += sum(future.result() for future in beside)

    def _measure(self, series: _Series, point: Point) -> bool:
        """Measure one point on one device, and tell whether that worked."""
        with self._progress.skipping(f"{series.name}, {point}"):
            pace = point.load * series.rates[point.intensity] if point.load < 1 else None
            run = functools.partial(series.device.run, point.intensity, bytes_per_second=pace)
            rate = self._hold(series.name, str(point), run)
            series.rates.setdefault(point.intensity, rate)
            return True
        return False


def _open_devices(plan: Plan, group: RankGroup, progress: Progress) -> dict[str, Device]:
    """Open this rank's share of the node's GPUs and CPUs."""
    cupy, addresses = None, list[str]()
    if plan.on != "cpu":
        with progress.skipping("gpu"):
            cupy, addresses = gpu.find()
    near, me = group.gather_on_node((sorted(os.sched_getaffinity(0)), addresses, cpu.free_bytes()))
    cpus, visible, free = map(list, zip(*near, strict=True))
    # Half of what is free, for all of a node's ranks, and for both devices when they run at once.
    host_bytes = min(free) // 2 // len(near) // (2 if plan.on == "together" else 1)
    devices: dict[str, Device] = {}
    if addresses:
        with progress.skipping("gpu"):
            if (address := share_gpus(visible)[me]) is None:
                raise Error("a node has more ranks than GPUs, so some ranks have none")
            devices["gpu"] = opened = gpu.Gpu(cupy, addresses.index(address), host_bytes)
            for precision, peak in opened.peaks.items():
                note(f"roofline_peak_gpu_{precision}", repr(peak))
    if plan.on != "gpu":
        with progress.skipping("cpu"):
            if not (mine := share_cpus(cpus)[me]):
                raise Error("a node has more ranks than CPUs, so some ranks have none")
            devices["cpu"] = Cpu(mine, host_bytes)
    return devices


def _schedule(plan: Plan, present: set[str]) -> list[tuple[dict[str, str], str]]:
    """List the series to run, each as the memory of every device in it and the precision."""
    runs = [{"cpu": "system"}] if "cpu" in present else []
    for memory in MEMORIES:
        if "gpu" in present and memory in plan.memories:
            runs.append({"gpu": memory})
            if plan.on == "together" and "cpu" in present and memory == plan.memories[0]:
                runs.append({"gpu": memory, "cpu": "system"})
    return [(memories, precision) for memories in runs for precision in plan.precisions]


def measure(plan: Plan, group: RankGroup) -> bool:
    """Run the whole plan on this rank, and tell whether there is anything to show."""
    progress = Progress(group.rank, plan.quiet)
    if group.problem:
        if group.rank:
            return True
        progress.skip("every rank but the first", group.problem)
    devices = _open_devices(plan, group, progress)
    present = {kind for kinds in group.gather(list(devices)) for kind in kinds}
    if not present:
        return False
    if plan.on == "together" and len(present) < 2 and not group.rank:
        progress.skip("together", "it needs both a GPU and a CPU")
    # A CPU's power may be known only once a second, and without a GPU there is time to spare.
    seconds = plan.seconds or (1.0 if "gpu" in present else 2.0)
    whose = " on the first rank" if group.size > 1 else ""
    progress.tell(f"measuring {' and '.join(map(str, devices.values()))}{whose}, {seconds:g} s per point")
    sweep, schedule = Sweep(group, progress, devices, plan.data, seconds), _schedule(plan, present)
    sweep.references()
    for number, (memories, precision) in enumerate(schedule):
        sweep.series(memories, precision, f"{number + 1}/{len(schedule)}")
    progress.finish()
    return any(group.gather(sweep.measured))


def main() -> int:
    # A point that Ctrl-C cuts short has no counts, and there is nothing to tidy.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    plan, group = Plan.from_words(sys.argv[1:]), RankGroup()
    try:
        return 0 if measure(plan, group) else 1
    except Exception:
        traceback.print_exc()
        group.abort()
        return 1


if __name__ == "__main__":
    sys.exit(main())
