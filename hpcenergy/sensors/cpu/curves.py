"""A processor's TDP, and package and RAM power against load as fitted to published measurements."""

from __future__ import annotations

import math
import os
import re
from typing import Literal, NamedTuple

_TABLE = os.path.join(os.path.dirname(__file__), "tdp.csv")
_EPYC = re.compile(r"\bEPYC (\d\w\w\d)([A-Z]*)\b", re.IGNORECASE)
XEON = re.compile(r"\bXeon\b.*? (E5-\d{4}|\d{4})([A-Z]*\+?(?: v\d)?)(?![\w.])", re.IGNORECASE)


class Chip(NamedTuple):
    """A processor in the table of ratings."""

    name: str
    watts: float
    cores: int  # 0 if unknown, as is threads
    threads: int
    #: False for a figure that stands for a family, comes from a sibling or was never published.
    exact: bool


def look_up(cpu_model: str) -> Chip | None:
    """Find a processor, or a close relative of it, in the table."""
    chips = _chips()
    for family, pattern in (("EPYC", _EPYC), ("Xeon", XEON)):
        if match := pattern.search(cpu_model):
            stem = f"{family} {match[1].upper()}"
            name = stem + match[2].upper().replace(" V", " v")
            if name in chips:
                return chips[name]
            # Parts made for one customer, such as the 8480C, are close to the listed one.
            sibling = chips.get(stem) or chips.get(f"{stem}+")
            return sibling and sibling._replace(name=name, exact=False)
    return chips.get(cpu_model)


def _chips() -> dict[str, Chip]:
    with open(_TABLE, encoding="ascii") as file:
        rows = [line.strip().split(",") for line in file if not line.startswith("#")]
    return {
        name: Chip(name, float(watts.lstrip("~")), int(cores or 0), int(threads or 0), watts[0] != "~")
        for name, watts, cores, threads in rows
    }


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
    number = XEON.search(cpu_model)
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
