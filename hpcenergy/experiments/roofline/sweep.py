"""Running the points, each in the region roofline/SERIES/POINT, on all ranks in step.

A rank that lacks a device, or whose device fails, still goes through every step, with nothing to do.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from hpcenergy.annotate import add_counts, region
from hpcenergy.errors import Error
from hpcenergy.experiments.roofline import plan
from hpcenergy.experiments.roofline.arithmetic import Counts
from hpcenergy.experiments.roofline.cpu import Cpu
from hpcenergy.experiments.roofline.gpu import Gpu
from hpcenergy.experiments.roofline.plan import Point
from hpcenergy.experiments.roofline.progress import Progress
from hpcenergy.experiments.roofline.ranks import RankGroup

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
