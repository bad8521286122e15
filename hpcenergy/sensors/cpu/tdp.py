"""A processor's thermal design power (TDP), from its model name."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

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
