"""The arithmetic that every kernel does, and its check.

A kernel reads pairs of numbers, turns each pair for some rounds, and writes it back in place:

    x += SHEAR * y
    y -= SHEAR * x

That is one FMA a number a round. The pair moves on an ellipse, so random data stay random and finite
however long the chain is, and zeros stay zero. Rounding errors do not grow as under a chaotic map, so
NumPy can tell whether every round was done. Writing in place spares a CPU the hidden read of an output
array, so the bytes that are counted are the bytes that move.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcenergy.errors import Error

#: Its mantissa is full, as a real operand's would be.
SHEAR = 0.7390851332151607
TYPES: dict[str, type[np.floating[Any]]] = {"fp64": np.float64, "fp32": np.float32}


class Counts(NamedTuple):
    """The work that a kernel did."""

    flops: float
    #: Read plus written.
    bytes: float


def rounds_for(intensity: float, precision: str) -> int:
    """Compute how many rounds give this many flops per byte.

    A number is read once and written once, and gets two flops per round.
    """
    return round(intensity * int(np.dtype(TYPES[precision]).itemsize))


def check(before: NDArray[Any], after: NDArray[Any], rounds: int, data: str) -> None:
    """Raise Error unless a kernel's result agrees with NumPy's. Each row of the arrays is a pair."""
    shear = float(before.dtype.type(SHEAR))
    turn = np.linalg.matrix_power(np.array([[1, shear], [-shear, 1 - shear * shear]]), rounds)
    with np.errstate(all="ignore"):
        expected = before.astype(np.float64) @ turn.T
        error, spread = np.abs(after - expected).max(), expected.std()
    if not error <= 8 * np.finfo(before.dtype).eps * (rounds + 4):
        raise Error(f"its result differs from NumPy's by {error:.2g}")
    if after.any() if data == "zeros" else not 0.1 < spread < 10:
        raise Error(f"its data did not stay {data}")
