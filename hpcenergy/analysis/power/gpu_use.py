"""Which of a node's GPUs the job used, through which ranks, and its part of hardware that others shared."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

import numpy as np

from hpcenergy.analysis.power import gpu_identity
from hpcenergy.analysis.power.meters import Meter
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import roles
from hpcenergy.model.facts import values_of_variable
from hpcenergy.model.recording import (
    FOREIGN_PROCESS,
    JOB_PROCESS,
    KNOWN_STRANGER,
    Floats,
    Node,
    Rank,
    SensorRecord,
)
from hpcenergy.model.sensor import is_uuid

#: Sources that may list a process on every GPU, whichever it uses (ROCm issue 2292).
_LISTS_EVERYWHERE = {"amdsmi"}
#: How often a GPU must be read during a rank's life before zero use, or a missing process, is evidence.
_LEAST_READINGS = 2


#: No program opens a GPU, works on it and leaves it in this time.
_BRIEF_NS = 400_000_000


def _readings_during(record: SensorRecord, quantity: str, rank: Rank) -> list[float]:
    """Return the readings of a rank's life. If they are too few, those at its ends count as well.

    A reading of the utilization is of the time before it, but a list of processes is of its moment only.
    """
    if quantity not in record.traces:
        return []
    time_ns, values = (
        column[np.isfinite(record.traces[quantity].values)] for column in record.traces[quantity]
    )
    inside = (time_ns > rank.begin_ns) & (time_ns < rank.end_ns)
    near = (time_ns > rank.begin_ns - _BRIEF_NS) & (time_ns < rank.end_ns + _BRIEF_NS)
    is_dense = quantity != "processes" or (np.diff(time_ns[near]) < _BRIEF_NS).all()
    return list(values[near if inside.sum() < _LEAST_READINGS and is_dense else inside])


def false_sightings(node: Node, choices: Sequence[set[str]]) -> set[tuple[str, int]]:
    """Find where a rank is listed on a card that it did not use, as pairs of sensor ID and position.

    ``choices`` has the GPUs that each rank's variables or its Kokkos chose. A listed card is ruled out if
    another listed one was chosen and it was not, or if another was busy and it stayed at rest.
    """
    records = [record for record in node.sensors if record.sensor.source in _LISTS_EVERYWHERE]
    found = set()
    for position in {user for record in records for user in record.users if user >= 0}:
        listed = [record for record in records if position in record.users]
        chosen = [record for record in listed if choices[position] & set(record.sensor.gpus)] or listed
        looks = {
            record.sensor.id: _readings_during(record, "utilization", node.ranks[position])
            for record in chosen
        }
        any_busy = any(map(any, looks.values()))
        used = {
            name for name, seen in looks.items() if any(seen) or len(seen) < _LEAST_READINGS or not any_busy
        }
        found |= {(record.sensor.id, position) for record in listed if record.sensor.id not in used}
    return found


class UseEvidence(Enum):
    """What shows whether the job used a GPU. The values are those of a summary's ``evidence``."""

    PROCESS_LIST = "process list"
    KOKKOS_DEVICE = "Kokkos device"
    TRACE = "kernel trace"
    UTILIZATION = "utilization"
    DEVICE_VARIABLES = "device variables"
    IN_DOUBT = "in doubt"
    UNUSED = "available but unused"
    UNAVAILABLE = "not available to the job"
    OPTION = "--gpus"


@dataclass(frozen=True)
class Use:
    """How the job used one GPU."""

    evidence: UseEvidence
    #: Positions in ``Node.ranks``. A GPU with none was not used.
    ranks: list[int]
    has_foreign_processes: bool
    #: The job's files that know of the GPU, and those in whose time it counts as used.
    known_to: frozenset[int]
    counted_by: frozenset[int] = frozenset()
    #: Whether the job was given it.
    is_available: bool = True


@dataclass
class _Choice:
    """What a rank's variables allow, and what its Kokkos took."""

    allowed: set[str] = field(default_factory=set)
    taken: set[str] = field(default_factory=set)
    explicit: bool = False


def _choice(rank: Rank, all_gpus: list[str], any_listed: bool, is_mixed: bool) -> _Choice:
    # With no vendor's library, a node meter may still show GPUs. Then nothing is known of their use.
    if rank.gpus is None or not any_listed:
        return _Choice(set(all_gpus))
    # Of a runtime that a later release knows, any GPU may have been used.
    choice = _Choice({gpu.id for gpu in rank.gpus if gpu.runtime not in gpu_identity.VARIABLES})
    # Two sources may list the same GPU.
    names = [gpu.id for gpu in rank.gpus]
    gpus = [gpu for number, gpu in enumerate(rank.gpus) if gpu.id not in names[:number]]
    for runtime in {gpu.runtime for gpu in gpus} & gpu_identity.VARIABLES.keys():
        settings = {
            name: seen
            for name in gpu_identity.VARIABLES[runtime]
            if (seen := values_of_variable(rank.facts, rank.notes, name))
        }
        # CUDA numbers cards of different models by their speed, which is not known.
        is_by_speed = is_mixed and "PCI_BUS_ID" not in values_of_variable(
            rank.facts, rank.notes, "CUDA_DEVICE_ORDER"
        )
        if (
            runtime == "cuda"
            and is_by_speed
            and any(value[:1].isdecimal() for value in settings.get("CUDA_VISIBLE_DEVICES", ["0"]))
        ):
            choice.allowed.update(gpu.id for gpu in gpus if gpu.runtime == runtime)
            continue
        choice.explicit |= bool(settings)
        for values in itertools.product(*settings.values()):
            ids = gpu_identity.selected(gpus, runtime, dict(zip(settings, values, strict=True)))
            # With a worker for each GPU, frameworks give each the GPU of its number.
            if rank.facts.get("local_workers") == len(ids) and "LOCAL_RANK" in rank.facts:
                ids, choice.explicit = ids[rank.facts["LOCAL_RANK"] :][:1] or ids, True
            choice.allowed.update(ids)
            ordinals = [f"{gpu_identity.KOKKOS_NAMES.get(runtime)}:{ordinal}" for ordinal in range(len(ids))]
            choice.taken.update(
                i for i, o in zip(ids, ordinals, strict=True) if o in rank.notes.get("kokkos_device", [])
            )
    return choice


def _shown_absent(rank: Rank, records: list[SensorRecord], pids_match: bool) -> bool:
    """Tell whether a GPU's process list shows that a rank did not use it."""
    for record in records:
        processes, busy = (_readings_during(record, name, rank) for name in ("processes", "utilization"))
        # In a container the list may hold other pids, or none. Then only an idle GPU is proof.
        if len(processes) >= _LEAST_READINGS and (pids_match or not any(processes + busy)):
            return True
    return False


def _utilization(rank: Rank, records: list[SensorRecord]) -> list[float]:
    return max((_readings_during(record, "utilization", rank) for record in records), key=len, default=[])


def _began_to_work(rank: Rank, records: list[SensorRecord]) -> bool:
    """Tell whether a GPU was at rest when a rank began, and worked during its life."""
    for time_ns, percent in (
        record.traces["utilization"] for record in records if "utilization" in record.traces
    ):
        before = percent[time_ns <= rank.begin_ns]
        if len(before) and before[-1] == 0 and any(_utilization(rank, records)):
            return True
    return False


def _users(record: SensorRecord, gpu: str, choices: list[_Choice]) -> Iterator[int]:
    """List the ranks seen on one die. A card has one process list, so variables tell its dies apart."""
    dies = set(record.sensor.gpus)
    for user in record.users:
        narrowed = set() if user < 0 else dies & (choices[user].taken or choices[user].allowed)
        if gpu in (narrowed or dies):
            yield user


def infer_gpu_use(node: Node) -> dict[str, Use]:
    """Judge, for each of a node's GPUs, whether the job used it and through which ranks."""
    records: dict[str, list[SensorRecord]] = {}
    for record in node.sensors:
        for gpu in record.sensor.gpus:
            records.setdefault(gpu, []).append(record)
    for rank in node.ranks:
        for visible in rank.gpus or []:
            records.setdefault(visible.id, [])

    any_listed = any(rank.gpus for rank in node.ranks)
    is_mixed = (
        len({r.sensor.name for r in node.sensors if r.sensor.source == "nvml" and r.sensor.domain == "gpu"})
        > 1
    )
    choices = [_choice(rank, list(records), any_listed, is_mixed) for rank in node.ranks]
    traced = [{trace.gpu for trace in rank.gpu_traces} & records.keys() for rank in node.ranks]
    for choice, gpus in zip(choices, traced, strict=True):
        choice.allowed, choice.taken = choice.allowed | gpus, gpus or choice.taken
    false = false_sightings(node, [choice.taken or choice.allowed for choice in choices])
    users = {
        gpu: {u for r in found for u in _users(r, gpu, choices) if (r.sensor.id, u) not in false}
        for gpu, found in records.items()
    }
    seen = {user for found in users.values() for user in found if user >= 0}
    working = [(n, choice) for n, choice in enumerate(choices) if not roles.is_bystander(node.ranks[n])]
    pids_match = bool(seen) or any(KNOWN_STRANGER in record.users for record in node.sensors)

    def rests_while_another_works(gpu: str, n: int) -> bool:
        readings = _utilization(node.ranks[n], records[gpu])
        others = (_utilization(node.ranks[n], records[other]) for other in choices[n].allowed)
        return len(readings) >= _LEAST_READINGS and not any(readings) and any(map(any, others))

    uses = {}
    for gpu, found in records.items():
        listed = users[gpu] & seen
        allowed = [n for n, choice in working if gpu in choice.allowed]
        unseen = [n for n in allowed if n not in seen]
        if JOB_PROCESS in users[gpu]:
            # A server of the job's, such as MPS, works for ranks that the list does not show.
            clients = [
                n for n in unseen if gpu in (choices[n].taken or {gpu}) and not roles.is_script(node.ranks[n])
            ]
            listed |= set(clients or ([] if listed or any(choices[n].taken for n in allowed) else allowed))
        reported = {n for n in unseen if gpu in choices[n].taken}
        possible = {
            n
            for n in unseen
            if not choices[n].taken
            and not _shown_absent(node.ranks[n], found, pids_match)
            and not rests_while_another_works(gpu, n)
        }
        if listed or reported:
            evidence = (
                UseEvidence.PROCESS_LIST
                if listed
                else UseEvidence.TRACE
                if any(traced[n] for n in reported)
                else UseEvidence.KOKKOS_DEVICE
            )
        elif any(choices[n].explicit and len(choices[n].allowed) == 1 for n in possible):
            evidence = UseEvidence.DEVICE_VARIABLES
        elif any(_began_to_work(node.ranks[n], found) for n in possible):
            evidence = UseEvidence.UTILIZATION
        elif possible:
            evidence = UseEvidence.IN_DOUBT
        elif any(gpu in choice.allowed for choice in choices):
            evidence = UseEvidence.UNUSED
        else:
            evidence = UseEvidence.UNAVAILABLE
        known_to = {n for record in found for n in record.inputs}
        known_to |= {rank.input_index for rank in node.ranks if any(one.id == gpu for one in rank.gpus or [])}
        is_shared = FOREIGN_PROCESS in users[gpu] and bool(seen)
        ranks, is_available = sorted(listed | reported | possible), evidence is not UseEvidence.UNAVAILABLE
        uses[gpu] = Use(evidence, ranks, is_shared, frozenset(known_to), is_available=is_available)
    return uses


def apply_overrides(
    observed: dict[str, Use], node: Node, overrides: Sequence[list[str] | None]
) -> tuple[dict[str, Use], set[str]]:
    """Decide in which files' time each GPU counts, and for which ranks.

    ``overrides`` has each file's entries of --gpus, or None where the evidence decides. The entries
    that named a GPU are returned too.
    """
    positions: dict[int, list[int]] = {}
    for position, rank in enumerate(node.ranks):
        positions.setdefault(rank.input_index, []).extend([] if roles.is_bystander(rank) else [position])
    by_evidence = {index for index in positions if overrides[index] is None}
    uses, matched = {}, set()
    for gpu, use in observed.items():
        ranks = [position for position in use.ranks if node.ranks[position].input_index in by_evidence]
        is_overruled = not by_evidence or (use.ranks and not ranks)
        evidence = UseEvidence.OPTION if is_overruled else use.evidence
        counted_by = use.known_to & by_evidence if ranks else frozenset()
        uses[gpu] = replace(use, evidence=evidence, ranks=ranks, counted_by=counted_by)
    for index in sorted(positions.keys() - by_evidence):
        known = [gpu for gpu in _by_address(observed, node) if index in observed[gpu].known_to]
        for number, gpu in enumerate(known):
            if naming := {entry for entry in overrides[index] or [] if _names(entry, gpu, number)}:
                use, seen = uses[gpu], [n for n in observed[gpu].ranks if n in positions[index]]
                evidence = use.evidence if use.ranks else UseEvidence.OPTION
                ranks = sorted(use.ranks + (seen or positions[index]))
                uses[gpu] = replace(use, evidence=evidence, ranks=ranks, counted_by=use.counted_by | {index})
                matched |= naming
    return uses, matched


def _by_address(gpus: Iterable[str], node: Node) -> list[str]:
    """Put GPUs in the order of their PCI addresses, which is what the indices of --gpus count."""
    addresses = {
        gpu: record.sensor.details["pci_bus_id"] or ""
        for record in node.sensors
        if "pci_bus_id" in record.sensor.details
        for gpu in record.sensor.gpus
    }
    return sorted(gpus, key=lambda gpu: addresses.get(gpu, ""))


def _names(entry: str, gpu: str, number: int) -> bool:
    """Tell whether an entry of --gpus names the GPU that has this ID and this index."""
    return entry in ("all", str(number)) or (is_uuid(entry) and gpu.startswith(entry))


#: Some sites keep a few cores back for the system.
_WHOLE_NODE = 0.85
#: The system's own services stay below this part of the node, or else below this many CPUs.
_NOISE, _NOISE_CPUS = 0.1, 0.75


def held_cpus(node: Node) -> int | None:
    """Return how many of the node's CPUs the job was given, or None if it had them all."""
    cpus, threads = node.machine.get("cpus", 0), node.machine.get("threads_per_core", 1)
    if (confined := node.machine.get("held_cpus", cpus)) < _WHOLE_NODE * cpus:
        return confined
    facts = node.ranks[0].facts
    # The job's list, such as "24(x2),16", does not say which entry is this node's. The step's count does.
    counts = set(re.findall(r"(?:^|,)(\d+)", facts.get("SLURM_JOB_CPUS_PER_NODE", "")))
    allowed = node.machine.get("allowed_cpus", cpus)
    count = int(counts.pop()) if len(counts) == 1 else facts.get("SLURM_CPUS_ON_NODE", allowed)
    # Some sites have Slurm count cores, not threads, so that number may be the whole node.
    return count if 0 < count < _WHOLE_NODE * cpus and count * threads != cpus else None


def part_of_node(node: Node) -> tuple[float, str] | None:
    """Estimate the job's part of a node that it shared, and say what shows that it did."""
    cpus, others = node.machine.get("cpus", 0), node.machine.get("others_cpus", 0)
    if held := held_cpus(node):
        return held / cpus, f"The job held {held} of {cpus} CPUs"
    if others < max(_NOISE * cpus, _NOISE_CPUS):
        return None
    own = max(node.machine.get("busy_cpus", 0) - others, 1)
    return own / (own + others), f"Other processes kept {others:.0f} of {cpus} CPUs busy"


def job_fraction(node: Node, meter: Meter, uses: list[Use], warnings: Warnings) -> Floats | None:
    """Estimate the job's part of a meter as value, low and high, or None if it was not shared."""
    if meter.sensor.domain != "gpu":
        if not (shared := part_of_node(node)):
            return None
        part, reason = shared
        warnings.add("shared_node", f"{reason}, so its share of the packages and RAM is estimated", node.host)
        # The others may have been busier than the job, or idle.
        return np.array([part, part / 2, 1.0])

    used = [use for use in uses if use.ranks]
    if not used:
        return None
    if any(use.has_foreign_processes for use in used):
        reason, part = "Other processes used a GPU", 0.5
    elif meter.sensor.details.get("mig"):
        reason, part = "The job had MIG slices of a GPU", _mig_part(node, meter, used[0])
    elif len(used) < len(uses):
        reason, part = "The job used only some of the dies behind one GPU sensor", len(used) / len(uses)
    else:
        return None
    warnings.add("shared_gpu", f"{reason}, so the job's share of it is estimated", meter.id)
    return np.array([part, 0.0 if any(use.has_foreign_processes for use in used) else part / 2, 1.0])


def _mig_part(node: Node, meter: Meter, use: Use) -> float:
    ranks = [node.ranks[position] for position in use.ranks]
    slices = {name for rank in ranks for gpu in rank.gpus or [] if gpu.id == meter.id for name in gpu.aliases}
    seen = (values_of_variable(rank.facts, rank.notes, "CUDA_VISIBLE_DEVICES") for rank in ranks)
    lists = [value for values in seen for value in values or [""]]
    held = {name for value in lists for name in value.split(",")}
    return min(len(held) / max(len(slices), 2), 1.0)
