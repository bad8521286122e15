"""A job's calls and power against time, in few enough pieces to draw or export.

The calls of Kokkos kernels that CUPTI traced are left out. Such a call is only the launch, and between
windows it leaves no events, so the calls do not show when the kernels ran.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hpcenergy.analysis.arrays import union
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.regions.calls import calls_and_edges
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, ROOT, Edge, Floats, Ints, Mask, Rank, RegionTree
from hpcenergy.model.results.figure import DOMAINS, EnergyDomain


def untimed_kernels(rank: Rank, regions: RegionTree) -> list[int]:
    """Return the Kokkos kernels and copies that have calls which were counted and not timed."""
    if not rank.gpu_traces:
        return []
    counted = np.unique(rank.totals["region"][rank.totals["own_ns"] == 0]).tolist()
    return [region for region in counted if regions.kinds[region] in KOKKOS_WORK_KINDS]


def launched_kernels(rank: Rank, regions: RegionTree) -> list[int]:
    """Return the Kokkos kernels and copies that were traced, or else counted."""
    launchers = np.unique(rank.gpu_calls["region"]).tolist()
    traced = {region for region in launchers if regions.kinds[region] in KOKKOS_WORK_KINDS}
    return sorted(traced.union(untimed_kernels(rank, regions)))


def without_regions(rank: Rank, left_out: list[int], regions: RegionTree) -> Rank:
    """Return a rank as if it had not entered these regions or their children. Their time is the parent's."""
    if not left_out:
        return rank
    kept_as, chosen = np.arange(len(regions)), set(left_out)
    for region, parent in enumerate(regions.parents):
        if region in chosen or kept_as[parent] != parent:
            kept_as[region] = kept_as[parent]
    is_kept = kept_as == np.arange(len(regions))
    events = rank.events[is_kept[rank.events["region"]] | (rank.events["edge"] >= Edge.PAUSE)]
    totals = rank.totals.copy()
    for count in ("calls", "unfenced_calls", "fenced_calls"):
        totals[count] *= is_kept[totals["region"]]
    for rows in (events, totals):
        rows["region"] = kept_as[rows["region"]]
    totals["own_ns"] *= totals["region"] != ROOT
    return dataclasses.replace(rank, events=events, totals=totals)


def _kept(begins_ns: Ints, ends_ns: Ints, span: tuple[int, int], room: int) -> tuple[Mask, int]:
    """Mark the calls that stay, and count those of the span that do not. A call's parents stay if it does."""
    kept = (ends_ns >= span[0]) & (begins_ns <= span[1])
    lengths, inside = ends_ns - begins_ns, int(kept.sum())
    if inside > room:
        limit = np.partition(lengths[kept], inside - room - 1)[inside - room - 1]
        ties = np.flatnonzero(kept & (lengths == limit))
        kept &= lengths > limit
        kept[ties[: room - kept.sum()]] = True
    return kept, inside - int(kept.sum())


def longest_calls(rank: Rank, span: tuple[int, int], room: int) -> tuple[Rank, int]:
    """Keep calls for about ``room`` events of a trace, and count those of the span that had no room."""
    (found, begins, ends), on_gpus = calls_and_edges(rank), rank.gpu_calls
    for_gpus = min(len(on_gpus), max(room // 2, room - 2 * len(found)))
    kept, lost = _kept(found["begin_ns"], found["end_ns"], span, (room - for_gpus) // 2)
    gpu_kept, gpu_lost = _kept(on_gpus["time_ns"], on_gpus["end_ns"], span, room - 2 * int(kept.sum()))
    events = np.delete(rank.events, np.append(begins[~kept], ends[~kept & (ends >= 0)]))
    return replace(rank, events=events, gpu_calls=on_gpus[gpu_kept]), lost + gpu_lost


STEPS = 4000

#: Knots this close are one moment, and the power between them is rounding.
_INSTANT = 1e-6


@dataclass
class PowerBand:
    """One domain, with an entry for each step. Watts are NaN where the job was on no node."""

    mean: Floats
    #: The sums of each node's least and most in the step, so no peak or dip lies outside them.
    least: Floats
    most: Floats
    #: Whether a sensor had a gap in the step.
    unread: Mask


@dataclass
class Power:
    #: The edges of the steps, in seconds from the job's start.
    edges: Floats
    domains: dict[EnergyDomain, PowerBand]


class _Steps:
    def __init__(self, size: int) -> None:
        self.joules, self.least, self.most = np.zeros((3, size))
        self.live, self.unread = np.zeros((2, size), bool)

    def add(self, curve: Curve, running: Floats, edges: Floats) -> None:
        """Add a stretch of one node's curve to the steps, for the time in which the job was running."""
        knots = union(curve.seconds, running, edges)
        lengths, joules = np.diff(knots), np.diff(curve.at(knots)[VALUE])
        kept = (np.searchsorted(running, knots[:-1], "right") % 2 == 1) & (lengths > _INSTANT)
        steps = np.clip(np.searchsorted(edges, knots[:-1][kept], "right") - 1, 0, len(self.live) - 1)
        watts = joules[kept] / lengths[kept]
        firsts = np.flatnonzero(np.diff(steps, prepend=-1))
        touched = steps[firsts]
        self.joules[touched] += np.add.reduceat(joules[kept], firsts)
        before = np.where(self.live[touched], self.least[touched], np.inf)
        self.least[touched] = np.minimum(before, np.minimum.reduceat(watts, firsts))
        self.most[touched] = np.maximum(self.most[touched], np.maximum.reduceat(watts, firsts))
        self.live[touched] = True
        self.unread[steps[curve.unread_at(knots)[kept]]] = True

    def add_node(self, other: _Steps) -> None:
        for name, theirs in vars(other).items():
            getattr(self, name)[:] += theirs

    def halve(self) -> None:
        """Merge neighbours, which frees the second half."""
        self.least[~self.live] = np.inf
        merges = {"joules": np.add, "least": np.minimum, "most": np.maximum}
        for name, merge in (merges | {"live": np.maximum, "unread": np.maximum}).items():
            merged = merge(getattr(self, name)[::2], getattr(self, name)[1::2])
            setattr(self, name, np.append(merged, np.zeros_like(merged)))
        self.least[~self.live] = 0

    def series(self, edges: Floats) -> PowerBand:
        """Return the steps up to the last edge, as watts."""
        size = len(edges) - 1
        mean = self.joules[:size] / np.diff(edges)
        # A node that ran for part of a step drew nothing of the job's in the rest.
        rows = mean, np.minimum(self.least[:size], mean), self.most[:size]
        mean, least, most = (np.where(self.live[:size], row, np.nan) for row in rows)
        return PowerBand(mean, least, most, self.unread[:size])


class PowerSeries:
    """Sums the counted power of nodes that are added one at a time, and keeps none of them."""

    def __init__(self, begin_ns: int, seconds: float) -> None:
        """Start at the job's beginning, with steps that suit a job of this many seconds."""
        self._begin_ns = begin_ns
        self._step, self._end = max(seconds / STEPS, 1e-4), 0.0
        self._domains: dict[EnergyDomain, _Steps] = {}

    def add(self, stretches: Iterable[NodeEnergy]) -> None:
        """Add a node. If it ends later than the steps reach, they are made longer."""
        own: dict[EnergyDomain, _Steps] = {}
        for energy in stretches:
            running_ns = energy.spans.edges
            offset = (running_ns[0] - self._begin_ns) / 1e9
            running = (running_ns - running_ns[0]) / 1e9
            self._end = max(self._end, offset + running[-1])
            while self._end > self._step * STEPS + _INSTANT:
                self._step *= 2
                for steps in (*self._domains.values(), *own.values()):
                    steps.halve()
            edges = np.arange(STEPS + 1) * self._step - offset
            for domain in dict.fromkeys(one.domain for one in energy.contributions):
                curve = curves.add([one.curve for one in energy.contributions if one.domain == domain])
                own.setdefault(domain, _Steps(STEPS)).add(curve, running, edges)
            del energy  # before the next is read
        for domain, steps in own.items():
            self._domains.setdefault(domain, _Steps(STEPS)).add_node(steps)

    def result(self) -> Power:
        size = min(max(math.ceil((self._end - _INSTANT) / self._step), 1), STEPS)
        edges = np.append(np.arange(size) * self._step, max(self._end, _INSTANT))
        return Power(edges, {d: self._domains[d].series(edges) for d in DOMAINS if d in self._domains})
