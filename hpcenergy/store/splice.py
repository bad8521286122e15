"""Joining the records of one sensor that several samplers, or several job steps, have read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.model.recording import SensorRecord, Trace


def _splice(pieces: list[Trace], mark_restarts: bool) -> Trace:
    """Join pieces of one trace. Where they overlap, the one that began first is used."""
    first, *rest = sorted(pieces, key=lambda piece: int(piece.time_ns[0]))
    times, values = [first.time_ns], [first.values]
    for piece in rest:
        later = piece.time_ns > times[-1][-1]
        if not later.any():
            continue
        if mark_restarts:
            times.append(times[-1][-1:])
            values.append(np.array([np.inf]))
        times.append(piece.time_ns[later])
        values.append(piece.values[later])
    return Trace(np.concatenate(times), np.concatenate(values))


def splice_sensors(records: list[SensorRecord]) -> list[SensorRecord]:
    groups: dict[tuple[str, str], list[SensorRecord]] = {}
    for record in records:
        groups.setdefault((record.sensor.id, record.sensor.source), []).append(record)
    return [group[0] if len(group) == 1 else _join(group) for group in groups.values()]


def _join(group: list[SensorRecord]) -> SensorRecord:
    # Samplers that are confined to different GPUs each know of only some that a module holds.
    covers = list(dict.fromkeys(part for record in group for part in record.sensor.covers))
    sensor = replace(group[0].sensor, covers=covers)
    traces = {
        quantity: _splice(
            [record.traces[quantity] for record in group if quantity in record.traces],
            mark_restarts=quantity == "energy" and sensor.counts_from_open,
        )
        for quantity in dict.fromkeys(quantity for record in group for quantity in record.traces)
    }
    users = sorted({user for record in group for user in record.users})
    return SensorRecord(sensor, traces, users, frozenset(n for record in group for n in record.inputs))
