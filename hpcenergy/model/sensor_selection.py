"""The value of --sensors."""

from __future__ import annotations

from typing import NamedTuple

from hpcenergy.errors import Error

#: Of two sources that are otherwise as good for some hardware, the earlier is used.
SOURCES = [
    *("rapl", "perf", "amd_energy", "nvml", "amdsmi", "intel"),
    *("cray", "grace", "amdgpu", "hsmp", "occ", "acpi", "variorum", "estimate"),
]
#: Slurm's own accounting, which the wrapper asks for. No node has it as a sensor.
SLURM = "slurm"
_DOMAINS = ("gpu", "cpu", "ram", "node")


class Choice(NamedTuple):
    #: The sources to look for.
    probed: list[str]
    #: Those that the user named, and so must be there.
    required: list[str]
    #: The source that is to be used for a domain.
    for_domain: dict[str, str]
    asks_slurm: bool


def parse(text: str | None) -> Choice:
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
                f"--sensors cannot choose {SLURM}, which counts only where no meter does; drop {entry}"
            )
        if source not in [*SOURCES, SLURM]:
            raise Error(
                f"--sensors names {source!r}, which is not a source; use {', '.join([*SOURCES, SLURM])}"
            )
        if domain and domain not in _DOMAINS:
            raise Error(f"--sensors names {domain!r}, which is not a domain; use {', '.join(_DOMAINS)}")
        if domain:
            for_domain[domain] = source
        else:
            (only if source == name else excluded).append(source)
    required = list(dict.fromkeys([*only, *for_domain.values()]))
    if both := set(required) & set(excluded):
        raise Error(f"--sensors both asks for and excludes {min(both)}; drop one of the two")
    wanted = [
        name
        for name in [*SOURCES, SLURM]
        if name not in excluded and (not only or name in [*required, "estimate"])
    ]
    probed, required = ([name for name in names if name != SLURM] for names in (wanted, required))
    return Choice(probed, required, for_domain, SLURM in wanted)
