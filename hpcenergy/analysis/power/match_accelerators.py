"""Some sources know a GPU only as the node's Nth accelerator. Which GPU is that?"""

from __future__ import annotations

from dataclasses import replace

from hpcenergy.model.recording import Node, SensorRecord
from hpcenergy.model.sensor import Sensor


def _gpu_parts(sensor: Sensor) -> list[str]:
    return [part for part in sensor.covers if part.startswith("gpu:")]


def is_unplaced(sensor: Sensor) -> bool:
    """It may or may not contain a GPU that another sensor reads, so it cannot be added to any."""
    return sensor.domain != "node" and any(part.startswith("accel:") for part in sensor.covers)


def match_accelerators(node: Node) -> Node:
    """Turn the parts ``accel:N`` into ``gpu:ID`` where that is sure."""
    if not any(is_unplaced(record.sensor) for record in node.sensors):
        return node
    known = [record.sensor for record in node.sensors if _gpu_parts(record.sensor)]
    addressed = sorted(
        (s for s in known if s.details.get("pci_bus_id")), key=lambda s: s.details["pci_bus_id"].lower()
    )
    cards: dict[str, Sensor] = {}
    for sensor in addressed:
        if sensor.domain == "gpu" or not any(s.domain == "gpu" for s in addressed):
            cards.setdefault(min(_gpu_parts(sensor)), sensor)

    def placed(record: SensorRecord) -> SensorRecord:
        sensor = record.sensor
        if not is_unplaced(sensor):
            return record
        positions = [int(part[6:]) for part in sensor.covers if part.startswith("accel:")]
        # A job that is confined to some of the cards cannot tell their positions by counting.
        twins = [other for other in known if other.id == sensor.id][:1]
        if not twins and max(positions) < len(cards) == sensor.details.get("accelerators"):
            twins = [list(cards.values())[position] for position in positions]
        if known and not twins:
            return record
        gpus = [part for twin in twins for part in _gpu_parts(twin)]
        covers = [part for part in sensor.covers if not part.startswith("accel:")]
        covers += gpus or [f"gpu:{node.host}:accel{position}" for position in positions]
        name = twins[0].id if len(twins) == 1 and twins[0].domain == sensor.domain else sensor.id
        return replace(record, sensor=replace(sensor, id=name, covers=covers))

    return replace(node, sensors=[placed(record) for record in node.sensors])
