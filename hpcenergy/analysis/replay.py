"""The power that each replay read, the calls that it stands for, and the pauses that it caused."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import running_sum
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.model.recording import (
    GPU_COPY_KIND,
    GPU_KERNEL_KIND,
    OF_FADED_DATA,
    OF_ITS_COPIES,
    OF_THE_KERNEL,
    ROOT,
    Edge,
    Floats,
    Ints,
    Mask,
    Rank,
    RegionTree,
    Replay,
    Rows,
    Stretch,
)
from hpcenergy.model.sensor import Sensor

#: A repeat may take this part, and so many seconds, more or less than a call in the program.
_TIME_PART, _TIME_SECONDS = 0.15, 0.5e-6
#: How far two replays of one kernel differ, mostly through heat, and how far idle power may be off.
_REPEATABILITY, IDLE_ERROR = 0.025, 0.08
#: The cap acts from this part of the limit on. Matrix kernels drew up to this part more once it did not.
_AT_THE_CAP, _HIDDEN_BY_THE_CAP = 0.97, 0.4
#: Other work may run for this part of a stretch.
_MOST_FOREIGN = 0.01
#: The readings at a stretch's edges are left out, as they may hold what came before or after.
_EDGE_SECONDS = 0.02

#: The host sets the pace of these, so a repeat may take any time.
_COPIES_WITH_HOST = "(copy to GPU)", "(copy from GPU)"

_NOT_MEASURED = {
    "disturbed": "other work ran on the GPU meanwhile",
    "refused": "the driver refused to launch it again",
    "skipped": "--replay-skip names it",
    "no_memory": "there was no room for a copy of the GPU's memory",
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
    pauses: Intervals = field(default_factory=Intervals.of)

    #: The job's files to which the powers apply. Those of --kernel-power apply to all.
    inputs: frozenset[int] | None = None

    def named_in(self, regions: RegionTree) -> Replays:
        """Return the same, with each kernel's number in this tree."""
        if self.powers is None:
            return self
        kinds, of_calls = enumerate(regions.kinds), (GPU_KERNEL_KIND, GPU_COPY_KIND)
        numbers = {regions.names[number]: number for number, kind in kinds if kind in of_calls}
        named = [replace(one, name=numbers.get(one.replay.symbol, -1)) for one in self.powers.accepted]
        return replace(self, powers=replace(self.powers, accepted=named))


class GpuReadings(NamedTuple):
    """One GPU's side of a run with replays. Times are on the curve's clock."""

    sensor: Sensor
    curve: Curve
    origin_ns: int
    #: The spans in which the program's own work ran on it.
    busy: Intervals

    def mean_watts(self, stretch: Stretch) -> float | None:
        """Return the power in a stretch, or None if the sensor was too slow for it or was not read."""
        margin = max(self.curve.period, _EDGE_SECONDS)
        span = self._span(stretch).widened(-margin, -margin)
        if span.seconds < margin or self.curve.unread_seconds(span):
            return None
        return float(self.curve.during(span)[VALUE] / span.seconds)

    def is_disturbed(self, stretch: Stretch) -> bool:
        span = self._span(stretch)
        return self.busy.within(span).seconds > _MOST_FOREIGN * span.seconds

    def _span(self, stretch: Stretch) -> Intervals:
        return Intervals.of([stretch[:2]]).since(self.origin_ns)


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
    if any(one.role == OF_FADED_DATA for one in replay.stretches):
        return "repeating it turns its data into zeros or infinities, and copies could not make up for that"
    timed = [one for one in replay.stretches if one.calls and one.call_ns and one.role == OF_THE_KERNEL]
    copies = [one for one in replay.stretches if one.role == OF_ITS_COPIES]
    tolerance_ns = _TIME_PART * replay.call_ns + _TIME_SECONDS * 1e9
    tolerance_ns = np.inf if replay.symbol in _COPIES_WITH_HOST else tolerance_ns
    alike = [stretch for stretch in timed if abs(stretch.call_ns - replay.call_ns) <= tolerance_ns]
    if timed and not alike:
        return _why_unlike(replay.call_ns, timed[-1].call_ns)
    if replay.outcome != "repeated" or not timed:
        return _NOT_MEASURED.get(replay.outcome, "CUPTI did not time its repeats")
    alone = [stretch for stretch in alike if not gpu.is_disturbed(stretch)]
    if not alone or any(map(gpu.is_disturbed, copies)):
        return _NOT_MEASURED["disturbed"]
    read = [(stretch, watts) for stretch in alone if (watts := gpu.mean_watts(stretch))]
    copy_watts = gpu.mean_watts(copies[0]) if copies else idle_watts
    if not (read and idle_watts and copy_watts):
        return "the GPU's sensor is too slow for a replay, or was not read during it"

    # Of two stretches the first has no rests, and is the surer one unless it met the cap.
    cap_watts = _AT_THE_CAP * (gpu.sensor.limit_watts or np.inf)
    stretch, mean_watts = min(read, key=lambda pair: pair[1] >= cap_watts)
    # For each second of the kernel: the stretch's seconds, and those of the copies between its repeats.
    whole = max(_turn_ns(stretch) / stretch.call_ns, 1)
    copying = _turn_ns(copies[0]) / stretch.call_ns if copies else 0
    above_idle = (mean_watts - idle_watts) * whole - (copy_watts - idle_watts) * copying
    watts = max(idle_watts + above_idle, min(mean_watts, idle_watts))
    taken_out = IDLE_ERROR * idle_watts * (whole - copying - 1), _REPEATABILITY * copy_watts * copying
    error = math.hypot(_REPEATABILITY * watts, *taken_out)
    is_capped = mean_watts >= cap_watts
    hidden = _HIDDEN_BY_THE_CAP * watts * is_capped
    return KernelPower(
        replay, gpu.sensor.name, stretch.call_ns / 1e9, watts, error, error + hidden, is_capped
    )


def _turn_ns(stretch: Stretch) -> float:
    return (stretch.end_ns - stretch.begin_ns) / stretch.calls


def _why_unlike(loop_ns: int, repeat_ns: int) -> str:
    times = f"a repeat took {repeat_ns / 1e3:,.1f} us, and a call in the program {loop_ns / 1e3:,.1f} us"
    if repeat_ns < loop_ns / 5:
        return f"{times}, so it found no work to do"
    if repeat_ns < loop_ns:
        return f"{times}, as when its data stays in the cache"
    return f"{times}, as when repeating it changes its data"


#: A call is of a replay's kind if its grid and its time are within these parts, and so many seconds.
#: launch/hook/replay/plan.c cuts the kinds, a little more finely in time.
_GRID_PART, _MATCH_PART, _MATCH_SECONDS = 0.12, 0.18, 1e-6


class CallPowers(NamedTuple):
    """Each array has the shape (calls,), and is 0 where no replay stands for the call."""

    is_known: Mask
    is_capped: Mask
    repeat_seconds: Floats
    watts: Floats
    down_watts: Floats
    up_watts: Floats


def match_calls(
    powers: list[KernelPower],
    idle_watts: float,
    names: Ints,
    blocks: Ints,
    seconds: Floats,
    is_interrupted: Mask,
) -> CallPowers:
    """Give calls the powers of their kinds.

    The ``seconds`` of a call that another process has interrupted hold the switches between the two, so it
    goes by its grid, and has the nearest kind's power as it is.
    """
    chosen, nearest = np.full(len(names), len(powers)), np.full(len(names), np.inf)
    order = np.argsort(names, kind="stable")
    for number, power in enumerate(powers):
        first, after = np.searchsorted(names, [power.name, power.name + 1], sorter=order)
        own, loop_seconds = order[first:after], power.replay.call_ns / 1e9
        apart = np.abs(seconds[own] - loop_seconds)
        fits = np.abs(blocks[own] - power.replay.blocks) <= _GRID_PART * power.replay.blocks
        fits &= (apart <= _MATCH_PART * loop_seconds + _MATCH_SECONDS) | is_interrupted[own]
        fits &= apart < nearest[own]
        chosen[own[fits]], nearest[own[fits]] = number, apart[fits]

    table = [(one.repeat_seconds, one.watts, one.down_watts, one.up_watts, one.is_capped) for one in powers]
    repeat_seconds, watts, down, up, is_capped = np.array([*table, (0,) * 5], float)[chosen].T
    is_known = chosen < len(powers)
    # A call that takes another time than a repeat may draw the same power, or the same energy.
    ratio = np.minimum(repeat_seconds / np.maximum(seconds, 1e-9), 1 + 2 * _MATCH_PART)
    change = (watts - idle_watts) * (np.sqrt(ratio) - 1) * (is_known & ~is_interrupted)
    return CallPowers(
        is_known, is_capped > 0, repeat_seconds, watts + change, np.hypot(down, change), np.hypot(up, change)
    )


def without_pauses(rank: Rank, pauses: Intervals, tree: TreeIndex) -> Rank:
    """Return the rank as if it had left all regions for each pause, from its last event in that pause on."""
    if not len(rank.events):
        return rank
    spans = pauses.edges.reshape(-1, 2).clip(rank.begin_ns, rank.end_ns)
    lanes = [rank.events[rank.events["lane"] == lane] for lane in np.unique(rank.events["lane"])]
    events = np.concatenate([_cut_lane(lane, spans, rank.end_ns, tree) for lane in lanes])
    return replace(rank, events=events, totals=_cut_totals(rank, spans))


def _cut_lane(events: Rows, spans: Ints, end_ns: int, tree: TreeIndex) -> Rows:
    lasts = np.searchsorted(events["time_ns"], spans[:, 1]) - 1
    before = events[lasts]
    is_leaving = np.isin(before["edge"], [Edge.END, Edge.FORCED_END])
    regions = np.where(is_leaving, tree.parents[before["region"]], before["region"])
    is_cut = (lasts >= 0) & (regions != ROOT) & (before["edge"] != Edge.PAUSE)

    pairs = before[:, None].repeat(2, axis=1)
    pairs["edge"] = Edge.RESUME
    pairs["time_ns"] = np.c_[np.maximum(spans[:, 0], before["time_ns"]), spans[:, 1]]
    # What was open when we ended the job stays closed.
    pairs["region"] = np.c_[np.zeros_like(regions), regions * (spans[:, 1] < end_ns)]
    return np.insert(events, (lasts[is_cut] + 1).repeat(2), pairs[is_cut].ravel())


def _cut_totals(rank: Rank, spans: Ints) -> Rows:
    """Shorten the times in each bin by the part of it that was paused."""
    totals = rank.totals.copy()
    ends_ns, bins = np.unique(totals["time_ns"], return_inverse=True)
    bounds, edges = np.append(0, ends_ns - rank.begin_ns), (spans - rank.begin_ns).ravel()
    paused = np.interp(bounds, edges, running_sum(np.diff(edges) * (1.0 - np.arange(len(edges) - 1) % 2)))
    totals["own_ns"] = totals["own_ns"] * (1 - np.diff(paused) / np.maximum(np.diff(bounds), 1))[bins]
    return totals
