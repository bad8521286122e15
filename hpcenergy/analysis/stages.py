"""Start-up, main loop and end, found with no marks.

Each source gives an activity that is steady while the loop runs: a GPU's power above its rest, its
utilization, the calls of a region, samples of stacks that recur, or a CPU's power above its least.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by
from hpcenergy.analysis.figures import breakdown, figure
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power.curve import VALUE
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.stacks import frames, rest
from hpcenergy.model.recording import Edge, Floats
from hpcenergy.model.results.figure import BreakdownKey, EnergyDomain
from hpcenergy.model.results.summary import STAGES, StageEntry
from hpcenergy.model.stored import StoredNode

if TYPE_CHECKING:
    from hpcenergy.analysis.node.energy import Contribution, NodeEnergy
    from hpcenergy.analysis.node.result import NodeResult
    from hpcenergy.analysis.stacks.attribute import SampledNode

#: A loop lasts so long, has so many readings or calls, and holds these parts of the activity and the time.
_LEAST_SECONDS, _LEAST_STEPS, _OF_ACTIVITY, _OF_TIME = 1.0, 8, 0.6, 0.1
#: How far its running sum may stray from a straight line, as a part of the whole.
_STEADY = 0.08
#: Power shows activity if it is this far above its rest on average.
_CLEAR = 0.08
_MOST_BINS, _MOST_EVENTS = 1 << 15, 500_000
#: A stack with fewer samples is counted with its caller.
_LEAST_SAMPLES = 5
#: The autocorrelation from which power has a period.
_PERIODIC = 0.5


class Activity(NamedTuple):
    seconds: Floats
    #: The running sum of the activity at those times.
    sums: Floats

    def quantiles(self, *parts: float) -> list[int]:
        return list(self.sums.searchsorted(np.array(parts) * self.sums[-1]).clip(0, len(self.sums) - 1))

    def part_in(self, begin: float, end: float) -> float:
        return float(np.diff(np.interp([begin, end], self.seconds, self.sums))[0] / self.sums[-1])


class Loop(NamedTuple):
    """Times are on the curves' clock."""

    begin: float
    end: float
    period: float | None = None


def steady_span(activity: Activity) -> Loop | None:
    """Find the span in which an activity is steady, by Page's CUSUM.

    With A(t) the running sum and r its rate between 40% and 90% of the whole, the span runs from the least of
    A(t) - r t / 2 to its most. An end is then cut off if its A(t) - 1.5 r t gains more than anywhere inside.
    """
    seconds, sums = activity
    if len(seconds) <= _LEAST_STEPS or sums[-1] <= 0:
        return None
    early, late = activity.quantiles(0.4, 0.9)
    if late - early < _LEAST_STEPS / 2:
        return None
    rate = (sums[late] - sums[early]) / (seconds[late] - seconds[early])
    slow, quick = sums - rate / 2 * seconds, sums - 1.5 * rate * seconds
    first, last = int(slow[: early + 1].argmin()), late + int(slow[late:].argmax())
    core = quick[early : late + 1]
    noise = 2 * (core - np.minimum.accumulate(core)).max() + 1e-3 * sums[-1]
    before, after = (
        first + int(quick[first : early + 1].argmax()),
        late + int(quick[late : last + 1].argmin()),
    )
    first = before if quick[before] - quick[first] > noise else first
    last = after if quick[last] - quick[after] > noise else last
    begin, end, own = float(seconds[first]), float(seconds[last]), sums[first : last + 1] - sums[first]
    strayed = np.abs(own - own[-1] * (seconds[first : last + 1] - begin) / (end - begin)).max()
    is_large = (
        end - begin >= _LEAST_SECONDS and last - first >= _LEAST_STEPS and own[-1] >= _OF_ACTIVITY * sums[-1]
    )
    return Loop(begin, end) if is_large and strayed <= _STEADY * own[-1] else None


def _period(activity: Activity, loop: Loop) -> float | None:
    """Return the first lag at which the autocorrelation of an evenly spaced activity has a high peak."""
    first, last = activity.seconds.searchsorted([loop.begin, loop.end])
    steps = np.diff(activity.sums[first : last + 1])
    if steps.std() < _CLEAR * steps.mean():
        return None
    likeness = np.fft.irfft(np.abs(np.fft.rfft(steps - steps.mean(), 2 * len(steps))) ** 2)
    likeness = likeness[: len(steps) // 4] / likeness[0]
    before, at, after = likeness[:-2], likeness[1:-1], likeness[2:]
    has_dipped = np.minimum.accumulate(at) < 0
    peaks = np.flatnonzero(has_dipped & (at >= _PERIODIC) & (at > before) & (at >= after))
    # A quicker rhythm that the sensor is too slow for can look like one of a few readings.
    if not len(peaks) or (peak := peaks[0]) < 4:
        return None
    lag = peak + 1 + (before - after)[peak] / (2 * (before - 2 * at + after)[peak])
    return float(lag * (activity.seconds[1] - activity.seconds[0]))


def _above(parts: list[Contribution], watts: float | None, span: Loop) -> Activity | None:
    """Return power above some ``watts``, or else above its least, if it clearly is."""
    step = max(*(one.curve.period for one in parts), (span.end - span.begin) / _MOST_BINS, 0.01)
    seconds = np.arange(span.begin, span.end, step)
    if len(seconds) <= _LEAST_STEPS:
        return None
    power = (
        np.diff(sum(np.interp(seconds, one.curve.seconds, one.curve.joules[VALUE]) for one in parts)) / step
    )
    watts = float(power.min()) if watts is None else watts
    above = (power - watts).clip(0)
    is_clear = above @ above > _CLEAR * watts * above.sum() and np.percentile(power, 1) < 1.5 * watts
    return Activity(seconds, running_sum(above)) if is_clear else None


def _busy(gpus: list[rest.Gpu], span: Loop) -> Activity | None:
    """A reading of the utilization is of a moment before it, and stands for the time around it."""
    if not (read := [gpu.utilization for gpu in gpus if len(gpu.utilization.seconds) > 1]):
        return None
    times = read[0].seconds
    seconds = np.r_[span.begin, ((times[1:] + times[:-1]) / 2).clip(span.begin, span.end), span.end]
    sums = running_sum(sum(np.interp(times, one.seconds, one.busy) for one in read) * np.diff(seconds))
    is_new = np.append(True, np.diff(seconds) > 0)
    return Activity(seconds[is_new], sums[is_new]) if sums[-1] > 0 else None


def _calls(node: StoredNode, energy: NodeEnergy, span: Loop) -> Activity | None:
    """Count the calls of the region with the most time, among those that one rank entered often."""
    rank = next((one for one in node.ranks if len(one.events) > 2 * _LEAST_STEPS), None)
    if rank is None or len(rank.totals) or len(rank.events) > _MOST_EVENTS:
        return None
    events = rank.events.whole()
    seconds = (events["time_ns"] - energy.origin_ns) / 1e9
    begins, ends = (
        (events["edge"] == edge) & (seconds >= span.begin) & (seconds <= span.end)
        for edge in (Edge.BEGIN, Edge.END)
    )
    size = int(events["region"].max()) + 1
    calls, closed = (sums_by(events["region"][own], None, size) for own in (begins, ends))
    times = sums_by(events["region"], seconds * ends - seconds * begins, size) * (calls == closed)
    if not (times := times * (calls > _LEAST_STEPS)).any():
        return None
    own = events["region"] == times.argmax()
    edges = np.unique(np.append(seconds[own & begins], seconds[own & ends].max()))
    return Activity(edges, np.arange(len(edges), dtype=float))


def _recurring(sampled: SampledNode, span: Loop) -> Activity | None:
    """Mark the samples whose stack is met in both halves of the time in which most stacks recur."""
    tree, (times, stacks) = sampled.tree, sampled.of_working_main_threads()
    inside = (times > span.begin) & (times < span.end)
    times, stacks = times[inside], stacks[inside]
    index = TreeIndex.of_parents(np.array(tree.parents, np.intp))
    groups = index.nearest(index.with_descendants(sums_by(stacks, None, len(tree))) >= _LEAST_SAMPLES)[stacks]
    groups[frames.stacks_with(tree, frames.starts_or_ends)[stacks]] = 0
    if len(np.unique(groups)) < 2:
        return None
    counts = np.maximum(sums_by(groups, None, len(tree)), 1)
    means = sums_by(groups, times, len(tree)) / counts
    spread = np.sqrt(sums_by(groups, (times - means[groups]) ** 2, len(tree)) / counts)
    edges = np.r_[times[0], (times[1:] + times[:-1]) / 2, times[-1]]
    weighted = Activity(edges, running_sum(spread[groups] * (groups > 0) * np.diff(edges)))
    early, middle, late = edges[weighted.quantiles(0.3, 0.6, 0.9)]
    halves = [groups[(times > begin) & (times < end)] for begin, end in ((early, middle), (middle, late))]
    recurs = np.isin(groups, np.intersect1d(*halves)) & (groups > 0)
    # A rare stack may miss one half by chance.
    is_rare = np.isin(groups, np.union1d(*halves)) & (counts[groups] < 4 * _LEAST_SAMPLES) & (groups > 0)
    recurs |= is_rare & ((is_rare & ~recurs).sum() < recurs.sum() / 2)
    found = Activity(edges, running_sum(recurs * np.diff(edges)))
    loop = steady_span(found)
    return found if loop and weighted.part_in(loop.begin, loop.end) >= _OF_ACTIVITY else None


def find_loop(
    node: StoredNode, energy: NodeEnergy, gpus: list[rest.Gpu], sampled: SampledNode | None
) -> tuple[Loop | None, tuple[float, float]]:
    """Return a node's main loop, if it has one, and the time in which to look for waste.

    With no loop, that is the time in which its GPUs did nine tenths of their work, or else its longest step.
    """
    span = Loop(*max(energy.seconds(energy.spans), key=lambda one: one[1] - one[0]))
    watts = [gpu.resting_watts for gpu in gpus]
    power = (
        _above([gpu.part for gpu in gpus], None if None in watts else sum(filter(None, watts)), span)
        if gpus
        else None
    )
    busy, calls = _busy(gpus, span), _calls(node, energy, span)

    def activities() -> Iterator[Activity | None]:
        yield from (power, busy if power is None else None, calls)
        yield _recurring(sampled, span) if sampled else None
        cpus = [one for one in energy.contributions if one.domain == "cpu" and not one.meter.sensor.model]
        # Others on the node would lend it their loop.
        is_own = cpus and not gpus and all(one.job_fraction is None for one in cpus)
        yield _above(cpus, None, span) if is_own else None

    for activity in filter(None, activities()):
        if not (loop := steady_span(activity)):
            continue
        begin, end, _ = loop
        # The readings nearest to the loop may be of time inside it.
        has_gpu_work = not busy or busy.part_in(begin - 1, end + 1) >= _OF_ACTIVITY or activity is not power
        if has_gpu_work and end - begin >= max(_OF_TIME * energy.spans.seconds, span.end - end):
            period = _period(activity, loop) if activity is power else None
            if calls and not period and calls.part_in(begin, end) >= _OF_ACTIVITY and steady_span(calls):
                period = (end - begin) / (calls.part_in(begin, end) * calls.sums[-1])
            return Loop(begin, end, period), (begin, end)
    if working := power or busy:
        first, last = working.seconds[working.quantiles(0.05, 0.95)].tolist()
        return None, (first, last) if last > first else span[:2]
    return None, span[:2]


@dataclass
class StageTotals:
    """Each node divides its energy at the edges of its own loop."""

    #: The begin, the end and the period of each node's loop, in seconds since the epoch. No period is 0.
    loops: list[tuple[float, float, float]] = field(default_factory=list)
    #: How many nodes had ranks.
    nodes: int = 0
    #: For each domain: value, low and high of each stage, and then of the nodes that have no loop.
    joules: dict[EnergyDomain, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, energy: NodeEnergy, loop: Loop | None) -> StageTotals:
        totals = cls(nodes=any(energy.lives))
        cuts = [0, 0, 0, 0, 2**62]
        if loop:
            origin = energy.origin_ns / 1e9
            totals.loops.append((origin + loop.begin, origin + loop.end, loop.period or 0))
            cuts[1:4] = (*(energy.origin_ns + round(edge * 1e9) for edge in loop[:2]), 2**62)
        spans = [Intervals.of([pair]).within(energy.spans) for pair in pairwise(cuts)]
        for one in energy.contributions:
            joules = np.array([energy.joules(one.curve, own) if own else np.zeros(3) for own in spans])
            totals.joules[one.domain] = totals.joules.get(one.domain, 0) + joules
        return totals

    def merge(self, other: StageTotals) -> None:
        self.loops += other.loops
        self.nodes += other.nodes
        for domain, joules in other.joules.items():
            self.joules[domain] = self.joules.get(domain, 0) + joules


#: A job has a loop if this part of its nodes have one, with edges this near to the usual ones.
_AGREEING, _NEAR = 0.75, 0.1


def stage_entries(totals: NodeResult) -> list[StageEntry]:
    if not (stages := totals.stages).loops:
        return []
    loops = np.array(stages.loops)
    begin, end, period = np.median(loops, axis=0).tolist()
    agrees = (np.abs(loops[:, :2] - [begin, end]) <= _NEAR * (end - begin)).all(axis=1)
    if agrees.sum() < _AGREEING * stages.nodes:
        return []
    origin_ns = totals.spans[0][0]
    spans, cuts = totals.spans.since(origin_ns), [0, begin - origin_ns / 1e9, end - origin_ns / 1e9, np.inf]
    times = [spans.within(pair).seconds for pair in pairwise(cuts)]
    entries = []
    for stage, (name, seconds) in enumerate(zip(STAGES, times, strict=True)):
        # Of a node with no loop, only the sum is known.
        rows: dict[BreakdownKey, Floats] = {
            domain: joules[stage] + joules[3] * [seconds / sum(times), 0, 1]
            for domain, joules in stages.joules.items()
        }
        rows |= {"total": np.sum(list(rows.values()), axis=0)} if rows else {}
        figures = {
            key: figure(row, totals.total_bases if key == "total" else totals.domains[key].bases)
            for key, row in rows.items()
        }
        entries.append(
            StageEntry(
                name=name,
                begin_seconds=round(max(cuts[stage], 0), 6),
                seconds=round(seconds, 6),
                energy=breakdown(figures),
                period_seconds=(period or None) if stage == 1 else None,
            )
        )
    return entries
