"""Dividing a node's energy among its sampled stacks.

A sample stands for a span of its thread's time, and holds a part for that span. The threads that ran hold the
CPUs and the RAM. Those that feed a GPU hold it, and get its energy only while it rests.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import padded_sum, sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.occupancy import Occupancy, divide
from hpcenergy.analysis.regions.timeline import TreeIndex, innermost
from hpcenergy.analysis.stacks import frames, rest
from hpcenergy.model import roles
from hpcenergy.model.recording import STACK_SAMPLES, Edge, Floats, Ints, Mask, Rank, Rows
from hpcenergy.model.results.figure import EnergyDomain
from hpcenergy.model.stacks import PYTHON, CallTree, StackFrame, ThreadState
from hpcenergy.model.stored import Column, StoredNode, joined

if TYPE_CHECKING:
    from hpcenergy.analysis.node.energy import Contribution, NodeEnergy

#: Looks within this time are at one moment. Moments are told apart up to so many.
_MOMENT_NS, _MOMENTS = 20_000_000, 1 << 14
#: The row of ``StackTotals.joules`` after value, low and high.
DOUBT = 3


class InLoop(IntEnum):
    """The rows of ``StackTotals.in_loop``. All but the first are seconds."""

    GPU_RESTS = 0  # joules
    MAIN = 1  # of main threads that work, also while they are blocked
    RUNNING = 2
    READY = 3
    WORKERS = 4  # the part of RUNNING that is of other threads


def independent_samples(weights: Floats) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / max((weights**2).sum(), 1e-30))


def wilson(part: Floats, samples: float) -> tuple[Floats, Floats]:
    """Return the 95% Wilson interval of parts of a whole, as so many samples have found them."""
    z2 = 1.96**2 / max(samples, 1e-9)
    part = part.clip(0, 1)
    middle, reach = part + z2 / 2, np.sqrt(z2 * part * (1 - part) + z2**2 / 4)
    return (middle - reach) / (1 + z2), (middle + reach) / (1 + z2)


@dataclass
class StackTotals:
    """The last axis of each array of stacks is a stack's number in ``tree``."""

    tree: CallTree = field(default_factory=CallTree)
    #: Each stack's own value, low and high, and the doubt about its part in a GPU's rests.
    joules: dict[EnergyDomain, Floats] = field(default_factory=dict)
    #: The seconds for which threads ran in it, and those for which main threads were blocked in it; and
    #: how many samples those rest on.
    seconds: Floats = field(default_factory=lambda: np.zeros((3, 1)))
    #: The joules that are known to be no stack's: no thread ran, or a GPU worked.
    idle: dict[EnergyDomain, float] = field(default_factory=dict)
    working: dict[EnergyDomain, float] = field(default_factory=dict)
    samples: int = 0
    #: The seconds that each moment's samples stand for. Ranks move together, so they count as one.
    moments: Floats = field(default_factory=lambda: np.zeros(0))
    #: What findings rest on, for the time that they judge; and the moments behind its first two rows.
    in_loop: Floats = field(default_factory=lambda: np.zeros((len(InLoop), 1)))
    moments_in_loop: Floats = field(default_factory=lambda: np.zeros(2))

    def wanted_lines(self) -> list[StackFrame]:
        """List the frames whose lines are still to be looked up. Nobody changes those of a runtime."""
        return [frame for frame in self.tree.frames if frame.binary and not frames.is_runtime(frame)]

    def merge(self, other: StackTotals) -> None:
        if not other.samples:
            return
        numbers = self.tree.adopt(*other.tree.lists())

        def added(own: Floats, more: Floats) -> Floats:
            np.add.at((own := padded_sum(np.zeros((len(more), len(self.tree))), own)).T, numbers, more.T)
            return own

        for domain, joules in other.joules.items():
            self.joules[domain] = added(self.joules.get(domain, np.zeros((4, 1))), joules)
        self.seconds, self.in_loop = added(self.seconds, other.seconds), added(self.in_loop, other.in_loop)
        self.moments_in_loop = np.maximum(self.moments_in_loop, other.moments_in_loop)
        for own, more in ((self.idle, other.idle), (self.working, other.working)):
            own |= {domain: own.get(domain, 0) + joules for domain, joules in more.items()}
        self.samples += other.samples
        self.moments = padded_sum(self.moments, other.moments)


class RegionChoice(NamedTuple):
    """What --region chose: regions with their descendants, or else the time of phases."""

    tree: TreeIndex
    regions: Mask
    phases: Intervals


def _in_regions(events: Column, time_ns: Ints, choice: RegionChoice) -> Mask:
    """Mark the times at which any lane was in a chosen region. One that kept only totals is in none."""
    lanes: dict[int, Mask] = {}
    for piece in events.pieces():
        is_in = choice.regions[innermost(piece, choice.tree)] & (piece["edge"] != Edge.PAUSE)
        for lane in np.unique(piece["lane"]).tolist():
            own = np.flatnonzero(piece["lane"] == lane)
            last = piece["time_ns"][own].searchsorted(time_ns, "right") - 1
            lanes[lane] = np.where(last >= 0, is_in[own[last]], lanes.get(lane, False))
    return np.asarray(np.any([choice.phases.contains(time_ns), *lanes.values()], axis=0))


class SampledNode:
    """A node's samples. Intervals are on the curves' clock, with the samples' positions as labels."""

    def __init__(
        self, node: StoredNode, energy: NodeEnergy, gpus: list[rest.Gpu], left_out: Intervals
    ) -> None:
        self._node, self._energy, self.tree = node, energy, node.node.call_tree or CallTree()
        own = [one.columns[STACK_SAMPLES.name].whole() for one in node.ranks]
        self._rows: Rows = joined(own, STACK_SAMPLES.dtype)
        self._ranks = np.arange(len(own)).repeat(list(map(len, own)))
        lives = np.array([self._life(one.rank) for one in node.ranks]).reshape(-1, 2)[self._ranks].T
        begins, ends = (self._rows[end].clip(*lives) for end in ("begin_ns", "end_ns"))
        spans = Intervals(begins, ends, np.arange(len(self._rows)))
        spans = spans.subset(~left_out.contains(self._rows["time_ns"])).without(left_out)
        self._spans = energy.seconds(spans.within(energy.spans))
        self._seconds = sums_by(self._spans.labels, self._spans.lengths, len(self._rows))
        self._stacks, self._is_main = self._rows["stack"], self._rows["thread"] == self._rows["pid"]
        self._runs = self._rows["state"] != ThreadState.BLOCKED
        #: Each sample's rows of ``StackTotals.joules``.
        self._joules: dict[EnergyDomain, Floats] = {}
        self._totals = StackTotals(self.tree)
        self._at, self._resting = (self._rows["time_ns"] - energy.origin_ns) / 1e9, np.zeros(len(self._rows))
        by_part = {id(gpu.part): gpu for gpu in gpus}
        for one in energy.contributions if self._spans else ():
            joules = self._joules.setdefault(one.domain, np.zeros((4, len(self._rows))))
            if gpu := by_part.get(id(one)):
                joules += (resting := self._of_gpu(gpu))
                self._resting += resting[0]
            elif one.domain != "gpu":
                joules += self._of_host(one)

    @staticmethod
    def _life(rank: Rank) -> tuple[int, int]:
        """A worker's life is known only from its first use of a GPU on."""
        return (
            (0, 2**62) if roles.role(rank) in (roles.WORKER, roles.HELPERS) else (rank.begin_ns, rank.end_ns)
        )

    def _of(self, samples: Mask) -> Intervals:
        return self._spans.subset(samples[self._spans.labels])

    @cached_property
    def _on_cores(self) -> Intervals:
        """A thread that waits for a core stands for what ran only where no sample saw that."""
        running = self._of(self._rows["state"] == ThreadState.RUNNING)
        return Intervals.joined(
            [running, self._of(self._rows["state"] == ThreadState.READY).without(running)]
        )

    def _of_host(self, one: Contribution) -> Floats:
        idle = one.curve.during(self._of(self._is_main).union().without(self._on_cores))[0]
        self._totals.idle[one.domain] = self._totals.idle.get(one.domain, 0) + idle
        joules = divide(one.curve, Occupancy.of(self._on_cores, len(self._rows)))
        return np.pad(joules, ((0, 1), (0, 0)))

    @cached_property
    def _calls_gpu(self) -> Mask:
        """The driver's own threads are in it too, but were not sent there by the program."""
        calls = frames.stacks_with(
            self.tree, lambda frame: not frames.is_runtime(frame), frames.is_gpu_runtime
        )
        return np.asarray(calls[self._stacks])

    @cached_property
    def _waits_for_gpu(self) -> Mask:
        return np.asarray(frames.stacks_with(self.tree, frames.waits_for_gpu)[self._stacks])

    def _feeders(self, position: int) -> Intervals:
        """Return what held a rank's GPU: threads that call its runtime, or else its process's main thread.

        One that runs comes before one that is blocked, and of those, a main thread comes first.
        """
        own, threads, pids = self._ranks == position, self._rows["thread"], self._rows["pid"]
        feeds = own & np.isin(threads, threads[own & self._calls_gpu])
        listed = own & np.isin(pids, self._node.ranks[position].rank.notes.get("gpu_pids", []))
        holds = next((one for one in (feeds, listed) if one.any()), own)
        if holds is own and own.any():
            distinct, which = np.unique(pids[own], return_inverse=True)
            # A script only waits for its program, which it has started later.
            work = sums_by(which, (self._seconds * self._runs)[own], len(distinct))
            holds = own & (pids == distinct[::-1][work[::-1].argmax()])
        main = self._is_main & own & np.isin(pids, pids[holds])
        feeds = feeds if feeds.any() else main
        found = NEVER
        for chosen in (feeds & self._runs, feeds & main, feeds & self._calls_gpu, main, feeds):
            found = Intervals.joined([found, self._of(chosen).without(found)])
        return found

    def _of_gpu(self, gpu: rest.Gpu) -> Floats:
        one, _, utilization, watts = gpu
        size, joules = len(self._rows), np.zeros((4, len(self._rows)))
        # A script or a helper shares a GPU that nothing else is known to use.
        feeding = Intervals.joined(map(self._feeders, one.ranks)).within(self._energy.seconds(one.spans))
        if not feeding:
            return joules
        if watts is not None:
            blamable = feeding.subset(~self._waits_for_gpu[feeding.labels])
            only_waiting = feeding.without(blamable)
            held, waited = (_seconds_held(own, size) for own in (blamable, only_waiting))
            some = np.flatnonzero(held + waited)
            found = rest.rest_joules(
                one.curve, utilization, watts, self._at[some], held[some], (held + waited)[some]
            )
            # A sample's moment may draw more than the span that it stands for.
            most = divide(one.curve, Occupancy.of(blamable, size))[:, some]
            part = np.minimum(found[0] / np.maximum(most[0], 1e-30), 1)
            joules[:, some] = [*(most * part), found[1]]
        working = one.curve.during(feeding.union())[0] - joules[0].sum()
        self._totals.working[one.domain] = self._totals.working.get(one.domain, 0) + working
        return joules

    def of_working_main_threads(self) -> tuple[Floats, Ints]:
        """Return the times and stacks of their samples, in order. A script's own thread only waits."""
        _, threads = np.unique(self._rows["thread"], return_inverse=True)
        work = sums_by(threads, self._seconds * (self._runs & self._is_main), len(threads))
        own = np.flatnonzero(
            (work[threads] > work.max(initial=0) / 4) & (self._seconds > 0) & (self._stacks > 0)
        )
        own = own[np.argsort(self._at[own], kind="stable")]
        return self._at[own], self._stacks[own].astype(np.intp)

    def add_loop(self, span: tuple[float, float]) -> None:
        """Fill in ``StackTotals.in_loop``."""
        inside, states = (self._at >= span[0]) & (self._at <= span[1]), self._rows["state"]
        seconds, is_running = self._seconds * inside, states == ThreadState.RUNNING
        works = np.isin(self._rows["thread"], self._rows["thread"][self._runs & inside])
        marks = [self._is_main & works, is_running, states == ThreadState.READY, is_running & ~self._is_main]
        rows = np.array([self._resting * inside, *(seconds * marks)])
        self._totals.in_loop = np.array([sums_by(self._stacks, row, len(self.tree)) for row in rows])
        _, moments = np.unique(self._rows["time_ns"] // _MOMENT_NS, return_inverse=True)
        self._totals.moments_in_loop = np.array(
            [independent_samples(sums_by(moments, row, len(moments))) for row in rows[:2]]
        )

    def totals(self, choice: RegionChoice | None = None) -> StackTotals:
        totals, counts = self._totals, self._seconds > 0
        if choice:
            times = self._rows["time_ns"]
            for position, one in enumerate(self._node.ranks):
                counts[self._ranks == position] &= _in_regions(
                    one.events, times[self._ranks == position], choice
                )
            totals.idle, totals.working = {}, dict.fromkeys(totals.working, 0.0)

        def by_stack(rows: Floats) -> Floats:
            return np.array([sums_by(self._stacks[counts], row[counts], len(self.tree)) for row in rows])

        totals.joules = {domain: by_stack(joules) for domain, joules in self._joules.items()}
        seconds = self._seconds * np.array([self._runs, self._is_main & ~self._runs])
        totals.seconds = by_stack(np.array([*seconds, seconds.any(axis=0)]))
        totals.samples = int((counts & (self._runs | self._is_main)).sum())
        moments = self._rows["time_ns"] // _MOMENT_NS % _MOMENTS
        weights = self._seconds * counts * (self._runs | self._is_main)
        totals.moments = sums_by(moments, weights, _MOMENTS if totals.samples else 0)
        return totals

    @cached_property
    def _is_in_mpi(self) -> Mask | None:
        """Mark the samples of time in MPI. That is unknown if most running threads had no native stack."""
        stacks, tree = self._stacks, self.tree
        is_native = frames.stacks_with(tree, lambda frame: frame.library != PYTHON)[stacks]
        if 2 * (is_native & self._runs).sum() < self._runs.sum():
            return None
        is_in = frames.stacks_with(tree, frames.is_mpi)[stacks] & self._is_main
        is_in |= frames.stacks_with(tree, lambda frame: not frames.is_runtime(frame), frames.is_mpi)[stacks]
        is_in &= ~frames.stacks_with(tree, frames.starts_or_ends_mpi)[stacks]
        # MPI may start a daemon, such as orted, which only waits in its library.
        _, pids = np.unique(self._rows["pid"], return_inverse=True)
        work = self._seconds * self._runs
        is_in &= (
            sums_by(pids, work, len(pids))[pids]
            >= sums_by(self._ranks, work, len(self._node.ranks))[self._ranks] / 20
        )
        return np.asarray(is_in)

    def mpi_times(self, span: tuple[float, float] = (-np.inf, np.inf)) -> dict[int, Floats]:
        """Return each rank's ``RankTotals.sampled_mpi`` by position, if running threads had stacks."""
        if not (spans := self._spans.within(span)) or (is_in := self._is_in_mpi) is None:
            return {}
        joules, found = sum(self._joules.values(), np.zeros((4, len(self._rows))))[:3], {}
        order = np.argsort(ranks := self._ranks[spans.labels], kind="stable")
        positions, firsts = np.unique(ranks[order], return_index=True)
        for position, places in zip(positions.tolist(), np.split(order, firsts[1:]), strict=True):
            own = spans.subset(places)
            inside, main = own.subset(is_in[own.labels]), own.subset(self._is_main[own.labels])
            found[position] = np.r_[
                inside.union().seconds,
                own.union().seconds,
                independent_samples(main.lengths) * own.union().seconds / max(main.seconds, 1e-9),
                joules[:, np.unique(inside.labels)].sum(axis=1),
            ]
        return found


def _seconds_held(spans: Intervals, size: int) -> Floats:
    held = Occupancy.of(spans, size)
    return held.divide(np.diff(held.knots)) if spans else np.zeros(size)
