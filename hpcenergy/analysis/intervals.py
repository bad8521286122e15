"""Intervals of time: the one type for when a node, a rank, a step, a phase, a region or a kernel ran."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcenergy.analysis.arrays import ranges, running_sum, sums_by
from hpcenergy.model.recording import Ints, Mask

#: Nanoseconds since 1970 as integers, or seconds on a curve's clock as floats.
Times = NDArray[Any]
_Key = TypeVar("_Key")


class Intervals:
    """Half-open intervals, each with a label that says whose it is. They may overlap.

    They are *disjoint* if they are sorted and do not overlap, as ``union`` leaves them.
    """

    __slots__ = ("begins", "ends", "labels")

    def __init__(self, begins: Times, ends: Times, labels: Ints | int = 0) -> None:
        self.begins, self.ends = begins, ends
        self.labels: Ints = labels if isinstance(labels, np.ndarray) else np.full(len(begins), labels)

    @classmethod
    def of(cls, pairs: Iterable[Iterable[float]] = (), labels: Ints | int = 0) -> Intervals:
        """Make intervals of (begin, end), in the order given."""
        rows = np.array(list(pairs) or np.zeros((0, 2), np.int64))
        return cls(rows[:, 0], rows[:, 1], labels)

    @classmethod
    def joined(cls, several: Iterable[Intervals]) -> Intervals:
        """Put several together, in order of their begins."""
        parts = [one for one in several if len(one)] or [NEVER]
        whole = cls(*(np.concatenate([getattr(one, name) for one in parts]) for name in cls.__slots__))
        return whole.subset(np.argsort(whole.begins, kind="stable"))

    def __len__(self) -> int:
        return len(self.begins)

    def __getitem__(self, place: int) -> tuple[Any, Any]:
        return self.begins[place].item(), self.ends[place].item()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.begins.tolist(), self.ends.tolist(), strict=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Intervals) and np.array_equal(self.edges, other.edges)

    def __repr__(self) -> str:
        return f"Intervals.of({list(self)})"

    @property
    def edges(self) -> Times:
        """Each begin, followed by its end."""
        return np.stack([self.begins, self.ends], axis=1).ravel()

    @property
    def lengths(self) -> Times:
        return self.ends - self.begins

    @property
    def seconds(self) -> float:
        """The sum of the lengths."""
        return float(self.lengths.sum() / (1e9 if self.begins.dtype.kind == "i" else 1))

    def since(self, origin_ns: int) -> Intervals:
        """Turn nanoseconds since 1970 into seconds since an origin."""
        return Intervals((self.begins - origin_ns) / 1e9, (self.ends - origin_ns) / 1e9, self.labels)

    def widened(self, before: float, after: float) -> Intervals:
        return Intervals(self.begins - before, self.ends + after, self.labels)

    def subset(self, which: Mask | Ints) -> Intervals:
        return Intervals(self.begins[which], self.ends[which], self.labels[which])

    def labelled(self, labels: Ints | int) -> Intervals:
        return Intervals(self.begins, self.ends, labels)

    def relabelled(self, labels: Ints) -> Intervals:
        """Replace each label by its entry in ``labels``."""
        return self.labelled(labels[self.labels])

    def union(self, *others: Intervals) -> Intervals:
        """Return the time that lies in any of them, as disjoint intervals."""
        parts = [one for one in (self, *others) if len(one)] or [NEVER]
        begins, ends = (np.concatenate([getattr(one, name) for one in parts]) for name in ("begins", "ends"))
        has_time = ends > begins
        begins, ends = np.sort(begins[has_time], kind="stable"), np.sort(ends[has_time], kind="stable")
        is_apart = np.ones(len(begins) + 1, bool)
        is_apart[1:-1] = begins[1:] > ends[:-1]
        return Intervals(begins[is_apart[:-1]], ends[is_apart[1:]])

    def union_by_label(self) -> Intervals:
        """Return each label's own union."""
        times, places = np.unique(self.edges, return_inverse=True)
        # Each label gets a part of the axis to itself.
        count = max(len(times), 1)
        apart = Intervals(places[::2] + self.labels * count, places[1::2] + self.labels * count).union()
        return Intervals(times[apart.begins % count], times[apart.ends % count], apart.begins // count)

    def hulls(self) -> Intervals:
        """Return, for each label, the time from its first begin to its last end."""
        own = self.subset(np.argsort(self.labels, kind="stable"))
        labels, firsts = np.unique(own.labels, return_index=True)
        if not len(own):
            return own
        return Intervals(
            np.minimum.reduceat(own.begins, firsts), np.maximum.reduceat(own.ends, firsts), labels
        )

    def within(self, bounds: Intervals | tuple[float, float]) -> Intervals:
        """Keep what lies in disjoint bounds, with its labels. One that reaches over several is cut."""
        bounds = bounds if isinstance(bounds, Intervals) else Intervals.of([bounds])
        firsts = np.searchsorted(bounds.ends, self.begins, "right")
        afters = np.maximum(np.searchsorted(bounds.begins, self.ends), firsts)
        own, which = self.subset(np.arange(len(self)).repeat(afters - firsts)), ranges(firsts, afters)
        begins, ends = np.maximum(own.begins, bounds.begins[which]), np.minimum(own.ends, bounds.ends[which])
        return Intervals(begins, ends, own.labels).subset(ends > begins)

    def without(self, *holes: Intervals) -> Intervals:
        """Keep what lies in none of the holes."""
        gone = NEVER.union(*holes)
        if not (len(self) and len(gone)):
            return self
        first, last = min(self.begins.min(), gone.begins[0]), max(self.ends.max(), gone.ends[-1])
        return self.within(Intervals(np.append(first, gone.ends), np.append(gone.begins, last)))

    def contains(self, moments: Times) -> Mask:
        """Mark the moments that lie in these intervals, which must be disjoint."""
        return np.asarray(np.searchsorted(self.edges, moments, "right") % 2 == 1)

    def in_turns(self) -> Intervals:
        """Lay overlapping intervals one after another, so that each gets an equal part of every moment.

        They take one turn each between any two edges. Where many overlap, a turn reaches over several edges,
        which keeps the result to a few times as many intervals.
        """
        whole = Intervals.joined([self.subset(self.ends > self.begins)])
        if (whole.begins[1:] >= whole.ends[:-1]).all():
            return whole
        count = len(whole)
        knots, edges = np.unique(np.append(whole.begins, whole.ends), return_inverse=True)
        running = np.cumsum(
            sums_by(edges[:count], None, len(knots)) - sums_by(edges[count:], None, len(knots))
        )
        earned = running_sum(np.diff(knots) / np.maximum(running[:-1], 1))

        stride = int(np.ceil(running.sum() / (3 * count)))
        is_cut = (np.arange(len(knots)) % stride == 0) | (running == 0) | (np.roll(running, 1) == 0)
        cuts = knots[is_cut]
        parts = whole.within(Intervals(cuts[:-1], cuts[1:]))
        rounds = np.searchsorted(cuts, parts.begins, "right") - 1
        order = np.argsort(rounds, kind="stable")
        parts, rounds = parts.subset(order), rounds[order]
        lengths = np.interp(parts.ends, knots, earned) - np.interp(parts.begins, knots, earned)
        elapsed = running_sum(lengths)
        begins = cuts[rounds] + elapsed[:-1] - elapsed[np.searchsorted(rounds, rounds)]
        return Intervals(begins, begins + lengths, parts.labels)


NEVER = Intervals.of()


def union_of(pairs: Iterable[Iterable[float]]) -> Intervals:
    """Return the time that lies in any (begin, end), as disjoint intervals."""
    return Intervals.of(pairs).union()


def merge_into(known: dict[_Key, Intervals], more: Mapping[_Key, Intervals]) -> None:
    """Add to the time of each key."""
    for key, own in more.items():
        known[key] = known[key].union(own) if key in known else own
