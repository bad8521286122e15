"""Who held a part of a node when, and the one rule by which its energy is divided among them.

With P(t) the part's power and n(t) the number of those who hold it, each holder gets

    E = the integral, over the time for which it holds the part, of P(t) / n(t)

Ranks, steps, phases, regions and kernels are all holders, in occupancies of their own.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by, union
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.model.recording import Floats, Ints, Mask


class Occupancy:
    """Intervals with their holders as labels, on a sorted grid of ``knots`` that has all their edges."""

    def __init__(self, knots: Floats, firsts: Ints, afters: Ints, labels: Ints, size: int) -> None:
        """Take each interval's first and last knot. Labels are below ``size``."""
        self.knots, self.labels, self.size = knots, labels, size
        self._firsts, self._afters = firsts, afters

    @classmethod
    def of(cls, held: Intervals, size: int = 1) -> Occupancy:
        order = np.argsort(edges := held.edges.astype(float), kind="stable")
        places = np.empty(len(edges), np.intp)
        places[order] = np.arange(len(edges))
        return Occupancy(edges[order], places[::2], places[1::2], held.labels, size)

    def __len__(self) -> int:
        return len(self.labels)

    def count(self, which: Mask | slice) -> Floats:
        """Count how many of some intervals lie between each two knots."""
        begun, ended = (sums_by(one[which], None, len(self.knots)) for one in (self._firsts, self._afters))
        return np.cumsum(begun - ended)[:-1]

    @cached_property
    def holders(self) -> Floats:
        """n(t) between each two knots, as 1 at least."""
        return np.maximum(self.count(slice(None)), 1)

    def holders_at(self, seconds: Floats) -> Floats:
        return np.asarray(np.concatenate([[1], self.holders, [1]])[self.knots.searchsorted(seconds, "right")])

    @cached_property
    def _edges(self) -> tuple[Floats, Floats]:
        return np.sort(self.knots[self._firsts]), np.sort(self.knots[self._afters])

    def holders_during(self, begin: float, end: float) -> int:
        """Count those who hold the part at any time between these two, as 1 at least."""
        return max(int(self._edges[0].searchsorted(end) - self._edges[1].searchsorted(begin, "right")), 1)

    def divide(self, steps: Floats) -> Floats:
        """Divide any quantity among the labels, given how much of it accrued between each two knots."""
        accrued = running_sum(steps / self.holders)
        return sums_by(self.labels, accrued[self._afters] - accrued[self._firsts], self.size)

    def one_share(self, curve: Curve) -> Curve:
        """Return the curve of P(t) / n(t), which a holder divides further among its own parts."""
        if len(self) == 1:
            return curve
        knots = union(curve.seconds, self.knots)
        joules = running_sum(np.diff(curve.at(knots)) / self.holders_at(knots[:-1]))
        return replace(curve, seconds=knots, joules=joules, unread=curve.unread_at(knots))


def divide(curve: Curve, occupancy: Occupancy) -> Floats:
    """Return each holder's joules: value, low and high as far as the curve goes (3, size)."""
    if not len(occupancy.knots):
        return np.zeros((3, occupancy.size))
    rows = [occupancy.divide(np.diff(np.interp(occupancy.knots, curve.seconds, row))) for row in curve.joules]
    return np.broadcast_to(rows, (3, occupancy.size)).copy()
