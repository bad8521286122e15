"""Which of a node's GPUs the job used, and through which ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis.power import visible_devices
from hpcenergy.model.recording import FOREIGN_PROCESS, Node, Rank, SensorRecord

IN_DOUBT = "in doubt"

#: How often the process list must have been read during a rank's life for absence to mean much.
_LOOKS = 2


@dataclass
class Use:
    """A GPU with no ranks was not used."""

    evidence: str
    ranks: list[int] = field(default_factory=list)  # positions in Node.ranks
    has_foreign_processes: bool = False


@dataclass
class _Choice:
    """What a rank's variables allow, and what its Kokkos took."""

    allowed: set[str] = field(default_factory=set)
    taken: set[str] = field(default_factory=set)
    explicit: bool = False


def _choice(rank: Rank, all_gpus: list[str], any_listed: bool) -> _Choice:
    # With no vendor's library, a node meter may still show GPUs. Then nothing is known of their use.
    if rank.gpus is None or not any_listed:
        return _Choice(set(all_gpus))
    choice = _Choice()
    # Two sources may list the same GPU.
    names = [gpu.id for gpu in rank.gpus]
    gpus = [gpu for number, gpu in enumerate(rank.gpus) if gpu.id not in names[:number]]
    for runtime in {gpu.runtime for gpu in gpus}:
        # What the program's own processes saw outranks what the shim saw before a binding script.
        settings = {
            name: rank.notes.get(name) or [rank.facts[name]]
            for name in visible_devices.VARIABLES[runtime]
            if name in rank.notes or name in rank.facts
        }
        choice.explicit |= bool(settings)
        for values in itertools.product(*settings.values()):
            ids = visible_devices.selected(gpus, runtime, dict(zip(settings, values, strict=True)))
            choice.allowed.update(ids)
            ordinals = [
                f"{visible_devices.KOKKOS_NAMES.get(runtime)}:{ordinal}" for ordinal in range(len(ids))
            ]
            choice.taken.update(
                i for i, o in zip(ids, ordinals, strict=True) if o in rank.notes.get("kokkos_device", [])
            )
    return choice


def _shown_absent(rank: Rank, records: list[SensorRecord], pids_match: bool) -> bool:
    for record in records:
        if "processes" not in record.traces:
            continue
        during = {
            quantity: values[(time_ns > rank.begin_ns) & (time_ns < rank.end_ns) & np.isfinite(values)]
            for quantity, (time_ns, values) in record.traces.items()
            if quantity in ("processes", "utilization")
        }
        # In a container the list may hold other pids, or none. Then only an idle GPU is proof.
        if len(during["processes"]) >= _LOOKS and (pids_match or not any(map(np.any, during.values()))):
            return True
    return False


def gpus_of(record: SensorRecord) -> list[str]:
    return [part.removeprefix("gpu:") for part in record.sensor.covers if part.startswith("gpu:")]


def _users(record: SensorRecord, gpu: str, choices: list[_Choice]) -> Iterator[int]:
    """A card with two dies has one process list. A rank's variables say which die it was on."""
    dies = set(gpus_of(record))
    for user in record.users:
        narrowed = set() if user == FOREIGN_PROCESS else dies & (choices[user].taken or choices[user].allowed)
        if gpu in (narrowed or dies):
            yield user


def infer_gpu_use(node: Node) -> dict[str, Use]:
    records: dict[str, list[SensorRecord]] = {}
    for record in node.sensors:
        for gpu in gpus_of(record):
            records.setdefault(gpu, []).append(record)
    for rank in node.ranks:
        for visible in rank.gpus or []:
            records.setdefault(visible.id, [])

    any_listed = any(rank.gpus for rank in node.ranks)
    choices = [_choice(rank, list(records), any_listed) for rank in node.ranks]
    users = {gpu: {u for r in found for u in _users(r, gpu, choices)} for gpu, found in records.items()}
    seen = set().union(*users.values()) - {FOREIGN_PROCESS}
    uses = {}
    for gpu, found in records.items():
        listed = users[gpu] - {FOREIGN_PROCESS}
        unseen = [n for n, choice in enumerate(choices) if gpu in choice.allowed and n not in seen]
        reported = {n for n in unseen if gpu in choices[n].taken}
        possible = {
            n for n in unseen if not choices[n].taken and not _shown_absent(node.ranks[n], found, bool(seen))
        }
        if listed or reported:
            evidence = "process list" if listed else "Kokkos device"
        elif any(choices[n].explicit and len(choices[n].allowed) == 1 for n in possible):
            evidence = "device variables"
        elif possible:
            evidence = IN_DOUBT
        elif any(gpu in choice.allowed for choice in choices):
            evidence = "available but unused"
        else:
            evidence = "not available to the job"
        uses[gpu] = Use(
            evidence, sorted(listed | reported | possible), FOREIGN_PROCESS in users[gpu] and bool(seen)
        )
    return uses


def override(uses: dict[str, Use], entries: list[str], node: Node) -> set[str]:
    """Indices count a node's GPUs in the order of their PCI addresses. Returns the entries that matched."""
    addresses = {
        gpu: r.sensor.details["pci_bus_id"] or ""
        for r in node.sensors
        if "pci_bus_id" in r.sensor.details
        for gpu in gpus_of(r)
    }
    matched = {"all", "none"}
    for index, gpu in enumerate(sorted(uses, key=lambda gpu: addresses.get(gpu, ""))):
        naming = {
            e for e in entries if e in ("all", str(index)) or (e.startswith("GPU-") and gpu.startswith(e))
        }
        ranks = (uses[gpu].ranks or list(range(len(node.ranks)))) if naming else []
        uses[gpu] = Use("--gpus", ranks, uses[gpu].has_foreign_processes)
        matched |= naming
    return matched
