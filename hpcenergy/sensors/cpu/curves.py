"""Package and RAM power against load, as fitted to published measurements. See docs/estimates.md."""

from __future__ import annotations

import math
import re
from typing import Literal, NamedTuple

from hpcenergy.sensors.cpu import tdp


class Range(NamedTuple):
    """A likeliest value, with the lowest and highest that are plausible."""

    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> Range:
        return Range(self.value * factor, self.low * factor, self.high * factor)

    def times(self, other: Range) -> Range:
        return Range(self.value * other.value, self.low * other.low, self.high * other.high)


#: Points by load, with straight lines between them.
Curve = dict[float, Range]
#: A Xeon E3, E5 or E7; a Xeon Scalable 1 or 2; an EPYC or a later Xeon; or one that was not measured.
Family = Literal["xeon_e", "early_scalable", "recent", "other"]


class PackageFit(NamedTuple):
    """Each tuple is for: nothing busy, a quarter of the cores, every core, and every thread."""

    #: Fractions of the TDP.
    older: tuple[float, ...]
    recent: tuple[float, ...]
    #: Multiplies them for a small chip.
    small: float
    #: Multiply them for the ends of the range.
    low: tuple[float, ...]
    high: tuple[float, ...]


class RamFit(NamedTuple):
    """The power of a socket's memory."""

    #: With ``USUAL_SOCKET_GIB``, at load 0 and load 1.
    idle_watts: float
    busy_watts: float
    #: Power grows as this power of the size.
    size_exponent: float
    #: Multiplies it for a Xeon Scalable 1 or 2 at AWS, where the counters read far more than elsewhere.
    at_aws: float
    #: Multiply it for the ends of the range.
    low: float
    high: float


# As benchmarks/cpu_estimate.py prints them.
PACKAGE = PackageFit(
    older=(0.16, 0.33, 0.70, 0.92),
    recent=(0.43, 0.57, 0.84, 0.92),
    small=0.65,
    low=(0.58, 0.42, 0.56, 0.64),
    high=(1.64, 1.72, 1.47, 1.47),
)
RAM = RamFit(idle_watts=8.62, busy_watts=16.74, size_exponent=0.39, at_aws=4.09, low=0.36, high=2.01)

USUAL_SOCKET_GIB = 128
_SMALL_BELOW_WATTS = 120


def family(cpu_model: str) -> Family:
    if "EPYC" in cpu_model.upper():
        return "recent"
    if re.search(r"\bXeon\b.* E[357]-", cpu_model, re.IGNORECASE):
        return "xeon_e"
    number = tdp.XEON.search(cpu_model)
    if not number:
        return "other"
    # The second digit is the generation.
    return "recent" if number[1][1] >= "3" else "early_scalable"


def is_small(cpu_model: str, tdp_watts: float) -> bool:
    """Tell whether this is one of the small server chips, which stay far below their rating."""
    return tdp_watts < _SMALL_BELOW_WATTS and family(cpu_model) != "other"


def package_curve(kind: Family, small: bool, threads_per_core: int, fit: PackageFit = PACKAGE) -> Curve:
    """Return a package's power as a fraction of its TDP."""
    # The scheduler fills idle cores before second threads. Without SMT, the last point replaces the third.
    loads = [0.0, 0.25 / threads_per_core, 1 / threads_per_core, 1.0]
    curve = {}
    for load, older, recent, low, high in zip(loads, fit.older, fit.recent, fit.low, fit.high, strict=True):
        # A family that was never measured lies between the two, and its range holds both.
        both = [older, recent] if kind == "other" else [recent if kind == "recent" else older] * 2
        share = Range(math.sqrt(both[0] * both[1]), min(both) * low, max(both) * high)
        curve[load] = share.scaled(fit.small if small else 1.0)
    return curve


def ram_curve(kind: Family, is_at_aws: bool, socket_gib: float, fit: RamFit = RAM) -> Curve:
    """Return the watts of a socket's memory."""
    factor = (socket_gib / USUAL_SOCKET_GIB) ** fit.size_exponent
    factor *= fit.at_aws if is_at_aws and kind == "early_scalable" else 1.0
    spread = Range(1.0, fit.low, fit.high).scaled(factor)
    return {0.0: spread.scaled(fit.idle_watts), 1.0: spread.scaled(fit.busy_watts)}
