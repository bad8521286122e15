"""Some sources know a GPU only as the node's Nth accelerator. Which GPU is that?"""

from __future__ import annotations

from dataclasses import replace

from hpcenergy.model.recording import Node, SensorRecord
from hpcenergy.model.sensor import Part, Sensor


def is_unplaced(sensor: Sensor) -> bool:
    """Tell whether a sensor may contain a GPU that another reads, so that it cannot be added to any."""
    return sensor.domain != "node" and any(part.kind == "accel" for part in sensor.parts)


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

    def placed(record: SensorRecord) -> SensorRecord:
        sensor = record.sensor
        if not is_unplaced(sensor):
            return record
        positions = [int(part.name) for part in sensor.parts if part.kind == "accel"]
        # A job that is confined to some of the cards cannot tell their positions by counting.
        twins = [other for other in known if other.id == sensor.id][:1]
        if not twins and max(positions) < len(cards) == sensor.details.get("accelerators"):
            twins = [list(cards.values())[position] for position in positions]
        if known and not twins:
            return record
        gpus = [gpu for twin in twins for gpu in twin.gpus] or [f"{node.host}:accel{n}" for n in positions]
        parts = [
            *(part for part in sensor.parts if part.kind != "accel"),
            *(Part("gpu", gpu) for gpu in gpus),
        ]
        name = twins[0].id if len(twins) == 1 and twins[0].domain == sensor.domain else sensor.id
        return replace(record, sensor=replace(sensor, id=name, covers=[str(part) for part in parts]))

    return replace(node, sensors=[placed(record) for record in node.sensors])
