"""The list of sources, and probing one without putting the others at risk."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from hpcenergy.errors import one_line
from hpcenergy.model.sensor import REST, Domain, Problem
from hpcenergy.sensors.base import Found, Reader

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

#: For each of ``model.option_values.SOURCES``: its module, and what is missing if it fails.
_TABLE: dict[str, tuple[str, Domain]] = {
    "rapl": ("cpu.powercap", "cpu"),
    "perf": ("cpu.perf", "cpu"),
    "amd_energy": ("cpu.amd_energy", "cpu"),
    "nvml": ("nvidia.nvml", "gpu"),
    "amdsmi": ("amdsmi", "gpu"),
    "intel": ("intel_gpu", "gpu"),
    "cray": ("cray", "node"),
    "grace": ("grace", "cpu"),
    "amdgpu": ("amdgpu", "gpu"),
    "hsmp": ("cpu.hsmp", "cpu"),
    "occ": ("occ", "cpu"),
    "acpi": ("acpi", "node"),
    "variorum": ("variorum.source", "node"),
    "estimate": ("cpu.estimate", "cpu"),
}

#: Slow to read, so unless it is asked for it waits for the others and takes what they leave.
LAST_RESORT = "variorum"


def probe(name: str, machine: Machine) -> Found:
    """Import a source and probe it. Any failure becomes a Problem."""
    module, domain = _TABLE[name]
    try:
        found: Found = import_module(f"hpcenergy.sensors.{module}").probe(machine)
    except Exception as error:
        return Found(problems=[Problem(name, domain, f"probing failed with {one_line(error)}")])
    return found


def release(reader: Reader) -> None:
    """Close a reader that will not be read. Only one that runs a process has a ``close``."""
    getattr(reader, "close", lambda: None)()


def left_over(found: Found, others: Iterable[Found]) -> Found:
    """Keep only the readers that measure something which no other source does, and release the rest."""
    sensors = [s for other in others for reader in other.readers for s in reader.sensors]
    measured = [s for s in sensors if s.period_seconds and not s.model]
    covered = {part for s in measured for part in ([REST] if s.domain == "node" else s.covers)}
    kept = []
    for reader in found.readers:
        if any(set(sensor.covers) - covered for sensor in reader.sensors):
            kept.append(reader)
        else:
            release(reader)
    return Found(kept, found.gpus, found.problems)
