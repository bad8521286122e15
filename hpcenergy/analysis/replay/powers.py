"""The power that each replay read, and whether it can stand for the program's own calls."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.spans import Spans
from hpcenergy.model.recording import GPU_KERNEL_KIND, Floats, RegionTree
from hpcenergy.model.replay import Replay, Stretch
from hpcenergy.model.sensor import Sensor

#: A repeat may take this part, and so many seconds, more or less than a call in the program.
_TIME_PART, _TIME_SECONDS = 0.15, 0.5e-6
#: How far two replays of one kernel differ, mostly through heat, and how far idle power may be off.
_REPEATABILITY, IDLE_ERROR = 0.025, 0.08
#: The cap acts from this part of the limit on. Matrix kernels drew up to this part more once it did not.
_AT_THE_CAP, _HIDDEN_BY_THE_CAP = 0.97, 0.25
#: Other work may run for this part of a stretch.
_MOST_FOREIGN = 0.01
#: The readings at a stretch's edges are left out, as they may hold what came before or after.
_EDGE_SECONDS = 0.02

_NOT_MEASURED = {
    "disturbed": "other work ran on the GPU meanwhile",
    "refused": "the driver refused to launch it again",
    "skipped": "--replay-skip names it",
    "no_memory": "the GPU had no room for a copy of its memory",
    "not_saved": "the GPU's memory could not be saved",
    "faulted": "it faulted when it was repeated",
    "hung": "it hung when it was repeated",
    "not_restored": "the GPU's memory could not be put back",
}


@dataclass(frozen=True)
class KernelPower:
    """What a replay read of one kind of work: the calls of a kernel with about one grid and one time."""

    replay: Replay
    #: The GPU's model.
    model: str
    #: The time of a repeat, and the GPU's power during one, with how far that may be too high or too low.
    repeat_seconds: float
    watts: float
    down_watts: float
    up_watts: float
    is_capped: bool
    #: The region that holds the kernel's name in the job at hand, or -1.
    name: int = -1


class Rejection(NamedTuple):
    replay: Replay
    #: A clause about the kernel.
    reason: str


@dataclass
class KernelPowers:
    """All that some replays gave."""

    accepted: list[KernelPower] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    #: By the GPU's model: its power while it rested between replays.
    idle_watts: dict[str, float] = field(default_factory=dict)


@dataclass
class Replays:
    """What a job's analysis needs to know of replays, which may be those of another run."""

    powers: KernelPowers | None = None
    #: When the job itself was paused. Its other ranks then wait for the one that replays.
    pauses: Spans = field(default_factory=list)

    def named_in(self, regions: RegionTree) -> Replays:
        """Return the same, with each kernel's number in this tree."""
        if self.powers is None:
            return self
        kinds = enumerate(regions.kinds)
        numbers = {regions.names[number]: number for number, kind in kinds if kind == GPU_KERNEL_KIND}
        named = [replace(one, name=numbers.get(one.replay.symbol, -1)) for one in self.powers.accepted]
        return replace(self, powers=replace(self.powers, accepted=named))


class GpuReadings(NamedTuple):
    """One GPU's side of a run with replays. Times are on the curve's clock."""

    sensor: Sensor
    curve: Curve
    origin_ns: int
    #: The spans in which the program's own work ran on it.
    busy: Floats

    def mean_watts(self, stretch: Stretch) -> float | None:
        """Return the power in a stretch, or None if the sensor was too slow for it or was not read."""
        margin = max(self.curve.period, _EDGE_SECONDS)
        span = self._span(stretch) + np.array([margin, -margin])
        if np.diff(span)[0] < margin or self.curve.unread_seconds(span):
            return None
        return float(self.curve.during(span)[VALUE] / np.diff(span)[0])

    def is_disturbed(self, stretch: Stretch) -> bool:
        begin, end = self._span(stretch)
        return bool(np.diff(self.busy.clip(begin, end)).sum() > _MOST_FOREIGN * (end - begin))

    def _span(self, stretch: Stretch) -> Floats:
        return np.array([(time_ns - self.origin_ns) / 1e9 for time_ns in stretch[:2]])


def add_replays(powers: KernelPowers, replays: list[Replay], gpu: GpuReadings | None) -> None:
    """Judge the replays of one GPU, which is None if it gave no readings."""
    if gpu is None:
        powers.rejected += [Rejection(replay, "its GPU's power was not read") for replay in replays]
        return
    rests = [one for replay in replays for one in replay.stretches if not one.calls]
    read = [watts for rest in rests if not gpu.is_disturbed(rest) and (watts := gpu.mean_watts(rest))]
    idle_watts = min(read) if read else gpu.sensor.details.get("idle_watts")
    if idle_watts:
        powers.idle_watts.setdefault(gpu.sensor.name, idle_watts)
    for replay in replays:
        verdict = _judge(replay, gpu, idle_watts)
        if isinstance(verdict, str):
            powers.rejected.append(Rejection(replay, verdict))
        else:
            powers.accepted.append(verdict)


def _judge(replay: Replay, gpu: GpuReadings, idle_watts: float | None) -> KernelPower | str:
    """Return a replay's power, or the reason why it has none."""
    timed = [stretch for stretch in replay.stretches if stretch.calls and stretch.call_ns]
    tolerance_ns = _TIME_PART * replay.call_ns + _TIME_SECONDS * 1e9
    alike = [stretch for stretch in timed if abs(stretch.call_ns - replay.call_ns) <= tolerance_ns]
    if timed and not alike:
        return _why_unlike(replay.call_ns, timed[-1].call_ns)
    if replay.outcome != "repeated" or not timed:
        return _NOT_MEASURED.get(replay.outcome, "CUPTI did not time its repeats")
    if not (alone := [stretch for stretch in alike if not gpu.is_disturbed(stretch)]):
        return _NOT_MEASURED["disturbed"]
    read = [(stretch, watts) for stretch in alone if (watts := gpu.mean_watts(stretch))]
    if not (read and idle_watts):
        return "the GPU's sensor is too slow for a replay, or was not read during it"

    # The first stretch has no rests, and is the surer one unless it met the cap.
    cap_watts = _AT_THE_CAP * (gpu.sensor.limit_watts or np.inf)
    stretch, mean_watts = min(read, key=lambda pair: pair[1] >= cap_watts)
    busy = min(stretch.calls * stretch.call_ns / (stretch.end_ns - stretch.begin_ns), 1)
    watts = max(idle_watts + (mean_watts - idle_watts) / busy, min(mean_watts, idle_watts))
    error = float(np.hypot(_REPEATABILITY * watts, IDLE_ERROR * idle_watts * (1 - busy) / busy))
    is_capped = mean_watts >= cap_watts
    hidden = _HIDDEN_BY_THE_CAP * watts * is_capped
    return KernelPower(
        replay, gpu.sensor.name, stretch.call_ns / 1e9, watts, error, error + hidden, is_capped
    )


def _why_unlike(loop_ns: int, repeat_ns: int) -> str:
    times = f"a repeat took {repeat_ns / 1e3:,.1f} us, and a call in the program {loop_ns / 1e3:,.1f} us"
    if repeat_ns < loop_ns / 5:
        return f"{times}, so it found no work to do"
    if repeat_ns < loop_ns:
        return f"{times}, as when its data stays in the cache"
    return f"{times}, as when repeating it changes its data"
