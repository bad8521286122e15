"""Which entries of a GPU's process list are not to be believed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpcenergy.model.recording import Node, Rank, SensorRecord

#: Sources that may list a process on every GPU, whichever it uses (ROCm issue 2292).
_LISTS_EVERYWHERE = {"amdsmi"}
#: How often a GPU must have been seen at rest for that to mean much.
_LOOKS = 2


def _utilization(record: SensorRecord, rank: Rank) -> list[float]:
    if "utilization" not in record.traces:
        return []
    time_ns, values = record.traces["utilization"]
    return list(values[(time_ns > rank.begin_ns) & (time_ns < rank.end_ns) & np.isfinite(values)])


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
        looks = {record.sensor.id: _utilization(record, node.ranks[position]) for record in chosen}
        any_busy = any(map(any, looks.values()))
        used = {name for name, seen in looks.items() if any(seen) or len(seen) < _LOOKS or not any_busy}
        found |= {(record.sensor.id, position) for record in listed if record.sensor.id not in used}
    return found
