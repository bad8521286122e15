"""What to measure, and the arithmetic that every kernel does.

A kernel reads pairs of numbers, turns each pair for some rounds, and writes it back in place:

    x += SHEAR * y
    y -= SHEAR * x

That is one FMA a number a round. The pair moves on an ellipse, so random data stay random and finite
however long the chain is, and zeros stay zero. Rounding errors do not grow as under a chaotic map, so
NumPy can tell whether every round was done. Writing in place spares a CPU the hidden read of an output
array, so the bytes that are counted are the bytes that move.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcenergy.errors import Error

#: Flops a byte.
STREAMING, COMPUTE = 0.25, 512.0
_INTENSITIES = [STREAMING, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, COMPUTE]
_PARTIAL_LOADS = [0.67, 0.33]

#: The likeliest to fail comes last, since a fault can spoil the GPU's context for all that follows.
MEMORIES = ["device", "pinned", "managed", "system"]


class Plan(NamedTuple):
    """The options of hpcenergy roofline that the worker needs."""

    on: str = "both"
    precisions: tuple[str, ...] = ("fp64", "fp32")
    #: The GPU's. It uses the first when it runs together with the CPU.
    memories: tuple[str, ...] = ("device",)
    data: str = "random"
    #: Of a point; 0 leaves the choice to the worker.
    seconds: float = 0.0
    quiet: bool = False

    def words(self) -> list[str]:
        """Write the plan as the worker's arguments, which ``from_words`` reads."""
        lists = [",".join(self.precisions), ",".join(self.memories)]
        return [self.on, *lists, self.data, repr(self.seconds), "quiet" if self.quiet else "progress"]

    @classmethod
    def from_words(cls, words: list[str]) -> Plan:
        on, precisions, memories, data, seconds, progress = words
        lists = tuple(precisions.split(",")), tuple(memories.split(","))
        return cls(on, *lists, data, float(seconds), progress == "quiet")


class Point(NamedTuple):
    """One measurement: an intensity in flops per byte, at a fraction of full speed."""

    intensity: float
    load: float = 1.0

    def __str__(self) -> str:
        return f"intensity {self.intensity:g} load {self.load:g}"


def roof() -> list[Point]:
    """List the points at full load, from streaming to compute."""
    return [Point(intensity) for intensity in _INTENSITIES]


def roof_and_inside(ridge: float) -> list[Point]:
    """List the points at full load, and some at partial load.

    ``ridge`` is the intensity at which memory and arithmetic are both at their limit.

    On the plane of compute load against memory load, an intensity is a ray from the origin. Those of the
    two ends and three around the ridge fan out evenly. Each full load precedes its fractions.
    """
    middle = 2.0 ** round(math.log2(min(max(ridge, 4 * STREAMING), COMPUTE / 4)))
    rays = {STREAMING, middle / 2, middle, middle * 2, COMPUTE}
    return [
        Point(intensity, load)
        for intensity in sorted({*_INTENSITIES, *rays})
        for load in [1.0, *(_PARTIAL_LOADS if intensity in rays else [])]
    ]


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
