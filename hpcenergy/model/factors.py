"""What turns kilowatt-hours into a footprint. None of it is ever assumed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypedDict

from hpcenergy.errors import Error


class Factors(TypedDict, total=False):
    #: The facility's energy over that of its computers.
    pue: float
    #: Grams of CO2e per kWh.
    carbon: float
    #: Money per kWh.
    price: float


_LEAST_AND_EXAMPLE = {"pue": (1, 1.2), "carbon": (0, 350), "price": (0, 0.25)}


def checked(given: Mapping[str, object]) -> Factors:
    """Take the factors from among options or settings, and refuse one that cannot be."""
    found = Factors()
    for name, (least, example) in _LEAST_AND_EXAMPLE.items():
        if (value := given.get(name)) is not None:
            try:
                number = float(value)  # type: ignore[arg-type]
            except (TypeError, ValueError):
                number = math.nan
            if not least <= number < 1e12:
                raise Error(f"--{name} {value} is not a number of {least} or more; write it like {example}")
            found[name] = number  # type: ignore[literal-required]
    return found
