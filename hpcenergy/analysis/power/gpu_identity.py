"""Which physical GPU a device variable or an accelerator's number stands for."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power.curve import AGREEMENT
from hpcenergy.analysis.power.integrate import integrate
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Node, SensorRecord
from hpcenergy.model.sensor import Gpu, Part, Sensor

VARIABLES = {
    "cuda": ["CUDA_VISIBLE_DEVICES"],
    "rocm": ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"],
    "level_zero": ["ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"],
}

#: What the hook calls each runtime in its note of Kokkos's device, such as ``hip:0``.
KOKKOS_NAMES = {"cuda": "cuda", "rocm": "hip"}


def selected(gpus: list[Gpu], runtime: str, variables: Mapping[str, str]) -> list[str]:
    """Return the IDs of the GPUs that a program of this runtime gets, in the order of its ordinals.

    A GPU comes once for each of its tiles or MIG devices that is a device to the program.
    """
    select = {"cuda": _cuda, "rocm": _rocm, "level_zero": _level_zero}[runtime]
    return [gpu.id for gpu in select([gpu for gpu in gpus if gpu.runtime == runtime], variables)]


def _index(text: str, count: int) -> int | None:
    short_number = text.isascii() and text.isdigit() and len(text) < 10
    return int(text) if short_number and int(text) < count else None


def _match(entry: str, gpus: list[Gpu]) -> Gpu | None:
    if (index := _index(entry, len(gpus))) is not None:
        return gpus[index]
    # The old form of a MIG name is MIG-GPU-UUID/instance/slice.
    name = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
    if not name.startswith(("GPU-", "MIG-")):
        return None
    found = [gpu for gpu in gpus if any(n.lower().startswith(name.lower()) for n in (gpu.id, *gpu.aliases))]
    return found[0] if len(found) == 1 else None


def _narrow(gpus: list[Gpu], value: str | None, *, repeat_ends: bool = False) -> list[Gpu]:
    """Apply a list of devices as CUDA and ROCm do: it ends at the first entry that names no one device."""
    if value is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in value.split(","):
        gpu = _match(entry.strip(), gpus)
        if gpu is None or (repeat_ends and gpu in chosen):
            break
        chosen.append(gpu)
    return chosen


def _cuda(gpus: list[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    return _narrow(gpus, variables.get("CUDA_VISIBLE_DEVICES"))


def _rocm(gpus: list[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    """Select as ROCm does: ROCr filters first, and HIP or OpenCL then indexes what remains."""
    first, *others = (variables.get(name) for name in VARIABLES["rocm"])
    remaining = _narrow(gpus, first and first.upper(), repeat_ends=True)
    second = next(filter(None, others), None)
    chosen = _narrow(remaining, second)
    if second == first:
        # Slurm can put one list in all of them. Read twice, "2,3" would leave nothing, yet those
        # are the job's GPUs, and a program that does not go through HIP gets them.
        chosen = chosen + remaining
    return list({gpu.id: gpu for gpu in chosen}.values())


def _level_zero(cards: list[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    """Select as Intel's runtime does: it skips entries that name nothing, and keeps the cards' order."""
    composite = variables.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    devices = cards if composite else [card for card in cards for _ in range(len(card.aliases) or 1)]
    mask = variables.get("ZE_AFFINITY_MASK", "")
    if mask in ("", "default"):
        return devices
    chosen = set()
    for entry in mask.split(","):
        device, dot, tile = entry.strip().partition(".")
        index = _index(device, len(devices))
        if index is None:
            continue
        # CARD.TILE means something only where the devices are cards.
        if not dot or (composite and _index(tile, len(devices[index].aliases) or 1) is not None):
            chosen.add(index)
    return [devices[index] for index in sorted(chosen)]


def is_known_by_position(sensor: Sensor) -> bool:
    """Tell whether a sensor's GPU is a matter of matching, since the source gives it no address."""
    return sensor.domain != "node" and "accelerators" in sensor.details


def is_unplaced(sensor: Sensor) -> bool:
    """Tell whether a sensor may contain a GPU that another reads, so that it cannot be added to any."""
    return sensor.domain != "node" and any(part.kind == "accel" for part in sensor.parts)


def _joules(node: Node, record: SensorRecord) -> float | None:
    """Return a sensor's energy from the first rank's start to the last one's end, if it gave any."""
    begin_ns, end_ns = min(rank.begin_ns for rank in node.ranks), max(rank.end_ns for rank in node.ranks)
    curve = integrate(record, begin_ns, end_ns, Warnings())
    return float(curve.during(Intervals.of([(0, (end_ns - begin_ns) / 1e9)]))[0]) if curve else None


def _agree(one: float, other: float) -> bool:
    return abs(one - other) <= AGREEMENT * max(one, other)


def _in_source_order(node: Node, cards: list[Sensor], source: str) -> list[Sensor]:
    """Put the cards in the order in which a source numbers them.

    That is PCI order, unless the energies contradict it and all fit another. A card with no readings of its
    own takes the place that is left.
    """
    by_position = {
        int(part.name): joules
        for record in node.sensors
        if (record.sensor.source, record.sensor.domain) == (source, cards[0].domain)
        for part in record.sensor.parts
        if part.kind == "accel" and (joules := _joules(node, record))
    }
    if sorted(by_position) != list(range(len(cards))):
        return cards
    own = []
    for card in cards:
        records = (record for record in node.sensors if record.sensor.id == card.id)
        own.append(next(filter(None, (_joules(node, record) for record in records)), 0.0))
    misfits = [n for n, joules in enumerate(own) if not _agree(joules, by_position[n])]
    free, ordered = set(misfits), list(cards)
    for n in sorted(misfits, key=lambda n: -own[n]):
        if not own[n]:
            place = n if n in free else min(free)
        elif fitting := [place for place in free if _agree(own[n], by_position[place])]:
            place = max(fitting, key=by_position.__getitem__)
        else:
            return cards
        ordered[place] = cards[n]
        free.remove(place)
    return ordered


def match_accelerators(node: Node) -> Node:
    """Return the node with the parts ``accel:N`` turned into ``gpu:ID``, where that is sure."""
    if not any(is_unplaced(record.sensor) for record in node.sensors):
        return node
    known = [record.sensor for record in node.sensors if record.sensor.gpus]
    addressed = [sensor for sensor in known if sensor.details.get("pci_bus_id")]
    cards: dict[str, Sensor] = {}
    for sensor in sorted(addressed, key=lambda sensor: str(sensor.details["pci_bus_id"]).lower()):
        if sensor.domain == "gpu" or not any(other.domain == "gpu" for other in addressed):
            cards.setdefault(min(sensor.gpus), sensor)

    @functools.cache
    def cards_of(source: str) -> list[Sensor]:
        return _in_source_order(node, list(cards.values()), source)

    def placed(record: SensorRecord) -> SensorRecord:
        sensor = record.sensor
        if not is_unplaced(sensor):
            return record
        positions = [int(part.name) for part in sensor.parts if part.kind == "accel"]
        # A job that is confined to some of the cards cannot tell their positions by counting.
        twins = [other for other in known if other.id == sensor.id][:1]
        if not twins and max(positions) < len(cards) == sensor.details.get("accelerators"):
            twins = [cards_of(sensor.source)[position] for position in positions]
        if known and not twins:
            return record
        gpus = [gpu for twin in twins for gpu in twin.gpus] or [f"{node.host}:accel{n}" for n in positions]
        parts = [
            *(part for part in sensor.parts if part.kind != "accel"),
            *(Part("gpu", gpu) for gpu in gpus),
        ]
        name = sensor.id
        if len(twins) == 1 and twins[0].domain == sensor.domain:
            # An APU's socket goes with its GPU.
            name, parts = twins[0].id, twins[0].parts if twins[0].details.get("pci_bus_id") else parts
        return replace(record, sensor=replace(sensor, id=name, covers=[str(part) for part in parts]))

    return replace(node, sensors=[placed(record) for record in node.sensors])
