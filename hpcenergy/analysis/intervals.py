"""Labelled stretches of time, in arrays. Spans are sorted rows of (begin, end) that do not overlap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import ranges, running_sum, sums_by
from hpcenergy.model.recording import Floats, Ints, Mask


class Pieces(NamedTuple):
    """Stretches of time with a number for each. Each array has the shape (pieces,)."""

    begins: Floats
    ends: Floats
    labels: Ints

    @classmethod
    def of(cls, spans: Floats, label: int) -> Pieces:
        return cls(spans[:, 0], spans[:, 1], np.full(len(spans), label))

    @classmethod
    def joined(cls, several: Iterable[Pieces]) -> Pieces:
        """Put several sets of pieces into one, in order of their begins."""
        empty = cls.of(np.zeros((0, 2)), 0)
        whole = cls(*map(np.concatenate, zip(empty, *several, strict=True)))
        return whole.subset(np.argsort(whole.begins, kind="stable"))

    @property
    def lengths(self) -> Floats:
        return self.ends - self.begins

    def subset(self, which: Mask | Ints) -> Pieces:
        return Pieces(self.begins[which], self.ends[which], self.labels[which])

    def relabelled(self, labels: Ints) -> Pieces:
        """Replace each label by its entry in ``labels``."""
        return self._replace(labels=labels[self.labels])

    def within(self, spans: Floats) -> Pieces:
        """Keep what lies in the spans, cutting a piece that reaches over several."""
        firsts = np.searchsorted(spans[:, 1], self.begins, "right")
        afters = np.maximum(np.searchsorted(spans[:, 0], self.ends), firsts)
        cut, bounds = (
            self.subset(np.arange(len(firsts)).repeat(afters - firsts)),
            spans[ranges(firsts, afters)],
        )
        return Pieces(np.maximum(cut.begins, bounds[:, 0]), np.minimum(cut.ends, bounds[:, 1]), cut.labels)

    def spans(self) -> Floats:
        """Return the spans in which any piece lies."""
        return union(np.c_[self.begins, self.ends])


def union(*several: Floats) -> Floats:
    """Make spans of rows of (begin, end) that may overlap, be empty or be out of order."""
    rows = np.concatenate([np.zeros((0, 2)), *several])
    rows = rows[rows[:, 1] > rows[:, 0]]
    if not len(rows):
        return rows
    begins, ends = np.sort(rows[:, 0], kind="stable"), np.sort(rows[:, 1], kind="stable")
    breaks = np.flatnonzero(begins[1:] > ends[:-1])
    return np.asarray(np.c_[begins[np.append(0, breaks + 1)], ends[np.append(breaks, -1)]])


def lie_in(moments: Floats, spans: Floats) -> Mask:
    return np.asarray(np.searchsorted(spans.ravel(), moments, "right") % 2 == 1)


def outside(spans: Floats) -> Floats:
    """Return the spans of all other time."""
    return np.concatenate([[-np.inf], spans.ravel(), [np.inf]]).reshape(-1, 2)


def common(first: Floats, second: Floats) -> Floats:
    """Return the time that lies in both sets of spans."""
    return Pieces.of(first, 0).within(second).spans()


def without(spans: Floats, *holes: Floats) -> Floats:
    return common(spans, outside(union(*holes)))


def in_turns(pieces: Pieces) -> Pieces:
    """Lay overlapping pieces one after another, so that each gets an equal part of every moment.

    They take one turn each between any two edges. Where many overlap, a turn reaches over several edges,
    which keeps the result to a few times as many pieces.
    """
    pieces = Pieces.joined([pieces.subset(pieces.ends > pieces.begins)])
    if (pieces.begins[1:] >= pieces.ends[:-1]).all():
        return pieces
    count = len(pieces.labels)
    knots, edges = np.unique(np.append(pieces.begins, pieces.ends), return_inverse=True)
    running = np.cumsum(sums_by(edges[:count], None, len(knots)) - sums_by(edges[count:], None, len(knots)))
    earned = running_sum(np.diff(knots) / np.maximum(running[:-1], 1))

    stride = int(np.ceil(running.sum() / (3 * count)))
    is_cut = (np.arange(len(knots)) % stride == 0) | (running == 0) | (np.roll(running, 1) == 0)
    cuts = knots[is_cut]
    parts = pieces.within(np.c_[cuts[:-1], cuts[1:]])
    rounds = np.searchsorted(cuts, parts.begins, "right") - 1
    order = np.argsort(rounds, kind="stable")
    parts, rounds = parts.subset(order), rounds[order]
    lengths = np.interp(parts.ends, knots, earned) - np.interp(parts.begins, knots, earned)
    elapsed = running_sum(lengths)
    begins = cuts[rounds] + elapsed[:-1] - elapsed[np.searchsorted(rounds, rounds)]
    return Pieces(begins, begins + lengths, parts.labels)
