"""A job's counted power against time, in few enough steps to draw, with its peaks and dips."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import union
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.model.recording import Floats, Mask
from hpcenergy.model.results.figure import DOMAINS, EnergyDomain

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
            running_ns = np.ravel(energy.spans)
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
