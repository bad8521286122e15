"""The one rule for totals: which of a node's sensors are added up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.power.integrate import integrate
from hpcenergy.analysis.power.match_accelerators import is_known_by_position, is_unplaced
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Floats, Node
from hpcenergy.model.sensor import Part, Sensor
from hpcenergy.model.sensor_selection import SOURCES


@dataclass(eq=False)
class Meter:
    """A sensor that gave usable readings."""

    id: str
    sensor: Sensor
    curve: Curve

    @cached_property
    def parts(self) -> set[Part]:
        return set(self.sensor.parts)


def build_meters(node: Node, origin_ns: int, end_ns: int, warnings: Warnings) -> list[Meter]:
    """Make a meter of each sensor that gave readings. The dies of one package become one meter."""
    groups: dict[tuple[str, str], list[tuple[Sensor, Curve]]] = {}
    for record in node.sensors:
        sensor, curve = record.sensor, integrate(record, origin_ns, end_ns, warnings)
        if curve:
            groups.setdefault((sensor.details.get("sum_with", sensor.id), sensor.source), []).append(
                (sensor, curve)
            )
    counters = {
        (r.sensor.id, r.sensor.source): r.traces["energy"].values
        for r in node.sensors
        if "energy" in r.traces
    }
    found = []
    for (name, source), dies in groups.items():
        readings = [counters.get((sensor.id, source)) for sensor, _ in dies]
        distinct = [
            curve
            for n, (_, curve) in enumerate(dies)
            if not any(_mirrors(readings[n], r) for r in readings[:n])
        ]
        found.append(Meter(name, dies[0][0], curves.add(distinct)))
    return found


def _mirrors(one: Floats | None, other: Floats | None) -> bool:
    """Tell whether two dies show the same package counter, which may tick between two reads."""
    if one is None or other is None:
        return False
    length = min(len(one), len(other))
    return bool(np.mean(one[:length] == other[:length]) >= 0.5)


def by_preference(meters: list[Meter], for_domain: dict[str, str]) -> list[Meter]:
    """Return the meters that may count, best first.

    Measured comes before estimated. Then a meter that contains others comes before them, since it also sees
    the losses between them. Then one that knows its GPU by address, and then the finer one in time. A source
    that the user chose for a domain rules out every other meter of those parts.
    """
    usable = [meter for meter in meters if not is_unplaced(meter.sensor)]
    asked = [meter for meter in usable if for_domain.get(meter.sensor.domain) == meter.sensor.source]

    def is_overruled(meter: Meter) -> bool:
        rivals = (one for one in asked if (one.sensor.domain == "node") == (meter.sensor.domain == "node"))
        return meter not in asked and any(one.parts & meter.parts for one in rivals)

    def merit(meter: Meter) -> tuple[bool, int, bool, float, int]:
        source = meter.sensor.source
        # Two packages read apart are no worse than the two read as one.
        kinds = len({part.kind for part in meter.parts})
        return (
            bool(meter.sensor.model),
            -kinds,
            is_known_by_position(meter.sensor),
            meter.curve.period,
            SOURCES.index(source) if source in SOURCES else 0,
        )

    return sorted((meter for meter in usable if not is_overruled(meter)), key=merit)


def select_disjoint(candidates: list[Meter], wanted: set[Part]) -> list[Meter]:
    """Choose meters that cover as much of ``wanted`` as can be and share no part. The best come first."""

    def greedy(first: list[Meter]) -> list[Meter]:
        chosen: list[Meter] = []
        covered: set[Part] = set()
        for meter in [*first, *candidates]:
            if meter.parts & wanted and not meter.parts & covered:
                chosen.append(meter)
                covered |= meter.parts
        return chosen

    def measured(chosen: list[Meter]) -> int:
        return sum(len(meter.parts & wanted) for meter in chosen if not meter.sensor.model)

    # A good meter of one socket must not shut out the only meter that also sees the other.
    wide = [[meter] for meter in candidates if len(meter.parts) > 1 and not meter.sensor.model]
    return max(map(greedy, [[], *wide]), key=measured)
