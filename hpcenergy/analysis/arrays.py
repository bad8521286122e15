"""Small operations on NumPy arrays that the whole analysis uses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcenergy.model.recording import Floats, Ints


def sums_by(keys: Ints, weights: NDArray[Any] | None, size: int) -> Floats:
    """For each key below ``size``, the sum of its weights, or its count."""
    return np.bincount(keys, weights, size).astype(float, copy=False)


def running_sum(steps: Floats) -> Floats:
    """Sums along the last axis that begin with 0."""
    sums = np.zeros((*steps.shape[:-1], steps.shape[-1] + 1))
    np.cumsum(steps, axis=-1, out=sums[..., 1:])
    return sums


def union(*knots: Floats) -> Floats:
    """Of sorted arrays, which a stable sort merges in one pass."""
    merged = np.sort(np.concatenate(knots), kind="stable")
    return merged.compress(np.append(True, merged[1:] != merged[:-1]))


def padded_sum(total: Floats, more: Floats) -> Floats:
    """The tree grows while a spool is read, so a later array may be longer. Reuses ``total``."""
    if more.shape[-1] > total.shape[-1]:
        total, more = more.astype(float), total
    total[..., : more.shape[-1]] += more
    return total


def ranges(firsts: Ints, afters: Ints) -> Ints:
    """The ranges, one after another."""
    lengths = afters - firsts
    return np.asarray(np.arange(lengths.sum()) + np.repeat(afters - np.cumsum(lengths), lengths))


def places(bounds: Floats, seconds: Floats) -> Ints:
    """How many bounds lie at or before each time. Of many sorted times, it is quicker to place the bounds."""
    if len(seconds) < 2 * len(bounds) or (seconds[1:] < seconds[:-1]).any():
        return np.searchsorted(bounds, seconds, "right")
    counts = np.diff(np.searchsorted(seconds, bounds), prepend=0, append=len(seconds))
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)
