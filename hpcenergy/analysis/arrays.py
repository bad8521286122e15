"""Small operations on NumPy arrays that the whole analysis uses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcenergy.model.recording import Floats, Ints


def sums_by(keys: Ints, weights: NDArray[Any] | None, size: int) -> Floats:
    """Sum the weights of each key below ``size``, or count the keys if there are no weights."""
    return np.bincount(keys, weights, size).astype(float, copy=False)


def running_sum(steps: Floats) -> Floats:
    """Return the cumulative sums along the last axis, with a 0 in front."""
    sums = np.zeros((*steps.shape[:-1], steps.shape[-1] + 1))
    np.cumsum(steps, axis=-1, out=sums[..., 1:])
    return sums


def union(*knots: Floats) -> Floats:
    """Merge sorted arrays into one with no repeats. A stable sort does that in one pass."""
    merged = np.sort(np.concatenate(knots), kind="stable")
    return merged.compress(np.append(True, merged[1:] != merged[:-1]))


def padded_sum(total: Floats, more: Floats) -> Floats:
    """Add two arrays whose last axes may differ in length, reusing ``total`` if it is the longer.

    The region tree grows while a spool is read, so a later array may be longer.
    """
    if more.shape[-1] > total.shape[-1]:
        total, more = more.astype(float), total
    total[..., : more.shape[-1]] += more
    return total


def ranges(firsts: Ints, afters: Ints) -> Ints:
    """Return the integers of each range from first to after, one range after another."""
    lengths = afters - firsts
    return np.asarray(np.arange(lengths.sum()) + np.repeat(afters - np.cumsum(lengths), lengths))


def places(bounds: Floats, seconds: Floats) -> Ints:
    """Count the bounds at or before each time.

    For many sorted times it is quicker to place the bounds among them.
    """
    if len(seconds) < 2 * len(bounds) or (seconds[1:] < seconds[:-1]).any():
        return np.searchsorted(bounds, seconds, "right")
    counts = np.diff(np.searchsorted(seconds, bounds), prepend=0, append=len(seconds))
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def rows(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    """Go through columns row by row, as Python's numbers. Those are large, so few are made at once."""
    chunk = 1 << 16
    for at in range(0, len(columns[0]), chunk):
        yield from zip(*(column[at : at + chunk].tolist() for column in columns), strict=True)
