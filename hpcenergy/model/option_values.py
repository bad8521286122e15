"""The values of --pue, --carbon, --price, --gpus, --sensors and the KEY=VALUE options."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypedDict

from hpcenergy.errors import Error
from hpcenergy.model.sensor import is_uuid


class Factors(TypedDict, total=False):
    #: The facility's energy over that of its computers.
    pue: float
    #: Grams of CO2e per kWh.
    carbon: float
    #: Money per kWh.
    price: float


_LEAST_AND_EXAMPLE = {"pue": (1, 1.2), "carbon": (0, 350), "price": (0, 0.25)}


def checked_factors(given: Mapping[str, object]) -> Factors:
    """Take the factors from among options or settings, and refuse one that cannot be."""
    found = Factors()
    for name, (least, example) in _LEAST_AND_EXAMPLE.items():
        if (value := given.get(name)) is not None:
            try:
                number = float(value)  # type: ignore[arg-type]
            except (TypeError, ValueError):
                number = math.nan
            if not least <= number < 1e12:
                raise Error(
                    f"--{name} {value} is not a number of {least} or more", f"write it like {example}"
                )
            found[name] = number  # type: ignore[literal-required]
    return found


def parse_gpus(text: str | None) -> list[str] | None:
    """Return the entries of --gpus, or None to judge by the evidence."""
    if text is None or text == "auto":
        return None
    entries = [entry.strip() for entry in text.split(",")]
    if text not in ("all", "none") and not all(e.isdecimal() or is_uuid(e) for e in entries):
        raise Error(
            f"--gpus {text!r} is not understood", "give auto, all, none, or indices or UUIDs like 0,2"
        )
    return entries


#: Of two sources that are otherwise as good for some hardware, the earlier is used.
SOURCES = [
    *("rapl", "perf", "amd_energy", "nvml", "amdsmi", "intel"),
    *("cray", "grace", "amdgpu", "hsmp", "occ", "acpi", "variorum", "estimate"),
]
#: Slurm's own accounting, which the wrapper asks for. No node has it as a sensor.
SLURM = "slurm"
_DOMAINS = ("gpu", "cpu", "ram", "node")


class SensorChoice(NamedTuple):
    #: The sources to look for.
    probed: list[str]
    #: Those that the user named, and so must be there.
    required: list[str]
    #: The source that is to be used for a domain.
    for_domain: dict[str, str]
    asks_slurm: bool


def parse_sensors(text: str | None) -> SensorChoice:
    """Read the value of --sensors.

    ``a,b`` is only these, ``-a`` is all but this, and ``gpu=a`` is this one for that domain. The estimate
    stays as the last resort unless it is excluded by name.
    """
    only: list[str] = []
    excluded: list[str] = []
    for_domain = {}
    for entry in filter(None, (entry.strip().lower() for entry in (text or "").split(","))):
        if entry == "auto":
            continue
        domain, _, name = entry.rpartition("=")
        source = name if domain else name.lstrip("-^!")
        if source == SLURM and domain:
            raise Error(
                f"--sensors cannot choose {SLURM}, which counts only where no meter does", f"drop {entry}"
            )
        if source not in [*SOURCES, SLURM]:
            raise Error(
                f"--sensors names {source!r}, which is not a source", f"use {', '.join([*SOURCES, SLURM])}"
            )
        if domain and domain not in _DOMAINS:
            raise Error(f"--sensors names {domain!r}, which is not a domain", f"use {', '.join(_DOMAINS)}")
        if domain:
            for_domain[domain] = source
        else:
            (only if source == name else excluded).append(source)
    required = list(dict.fromkeys([*only, *for_domain.values()]))
    if both := set(required) & set(excluded):
        raise Error(f"--sensors both asks for and excludes {min(both)}", "drop one of the two")
    wanted = [
        name
        for name in [*SOURCES, SLURM]
        if name not in excluded and (not only or name in [*required, "estimate"])
    ]
    probed, required = ([name for name in names if name != SLURM] for names in (wanted, required))
    return SensorChoice(probed, required, for_domain, SLURM in wanted)


_KEY = re.compile(r"\w[\w.+ -]{0,49}")


def parse_pairs(texts: Iterable[str], option: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, _, value = text.partition("=")
        if not (_KEY.fullmatch(key) and value):
            raise Error(f"{option} {text!r} is not a short name, = and a value", f"write it like {example}")
        if key in pairs:
            raise Error(f"{option} gives {key} twice", "give each name once")
        pairs[key] = value
    return pairs


def value_order(value: str) -> list[tuple[float, str]]:
    """Sort by the numbers in a text, so that 900 comes before 1200, and 2x before 10x."""
    parts = re.split(r"((?:^-)?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,2})?)", value)
    return [(float(part), "") if place % 2 else (0.0, part) for place, part in enumerate(parts)]
