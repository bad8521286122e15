"""Joining the records of one sensor that several samplers, or several job steps, have read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.model.column import Column
from hpcenergy.model.recording import SensorRecord
from hpcenergy.model.stored import READING, StoredSensor


def _splice(pieces: list[Column], mark_restarts: bool) -> Column:
    """Join pieces of one trace. Where they overlap, the one that began first is used."""
    whole = Column(READING)
    for piece in sorted(filter(len, pieces), key=lambda piece: piece.blocks[0].earliest_ns):
        if whole.blocks:
            last_ns = whole.blocks[-1].latest_ns
            piece = piece.after(last_ns)
            if mark_restarts and piece.blocks:
                whole += Column.of(np.array([(last_ns, np.inf)], READING))
        whole += piece
    return whole


def splice_sensors(sensors: list[StoredSensor], restarted: bool = False) -> list[StoredSensor]:
    """Give each sensor once. With ``restarted``, all counters started anew between its records."""
    groups: dict[tuple[str, str], list[StoredSensor]] = {}
    for one in sensors:
        groups.setdefault((one.record.sensor.id, one.record.sensor.source), []).append(one)
    return [group[0] if len(group) == 1 else _join(group, restarted) for group in groups.values()]


def splice_records(records: list[SensorRecord]) -> list[SensorRecord]:
    return [one.whole() for one in splice_sensors(list(map(StoredSensor.of, records)))]


def _join(group: list[StoredSensor], restarted: bool) -> StoredSensor:
    records = [one.record for one in group]
    # Samplers that are confined to different GPUs each know of only some that a module holds.
    covers = list(dict.fromkeys(part for record in records for part in record.sensor.covers))
    sensor = replace(records[0].sensor, covers=covers)
    traces = {
        quantity: _splice(
            [one.traces[quantity] for one in group if quantity in one.traces],
            mark_restarts=quantity == "energy" and (restarted or sensor.counts_from_open),
        )
        for quantity in dict.fromkeys(quantity for one in group for quantity in one.traces)
    }
    users = sorted({user for record in records for user in record.users})
    inputs = frozenset(n for record in records for n in record.inputs)
    return StoredSensor(SensorRecord(sensor, {}, users, inputs), traces)
