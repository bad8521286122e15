"""Which of a node's sensors are added up, and checking one against another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcenergy.analysis.arrays import union
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import AGREEMENT, GUESSED, HIGH, LOW, VALUE, Curve
from hpcenergy.analysis.power.gpu_identity import is_known_by_position, is_unplaced
from hpcenergy.analysis.power.integrate import SLOW_COUNTER, integrate
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.option_values import SOURCES
from hpcenergy.model.recording import Floats, Node
from hpcenergy.model.sensor import Part, Sensor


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


#: For less than this part of the time, a sensor's own nearby readings are a better guess than a model.
_MOSTLY = 0.5


def _ratio(one: Meter, other: Meter, spans: Intervals) -> float:
    """Return the other's energy over this one's while both were read, or 1 if they agree."""
    knots = union(one.curve.seconds, other.curve.seconds, spans.edges)
    both = ~one.curve.unread_at(knots) & ~other.curve.unread_at(knots)
    both &= spans.contains(knots[:-1])
    first, second = (float(np.diff(meter.curve.at(knots)[VALUE])[both].sum()) for meter in (one, other))
    slack = sum(meter.curve.period * meter.curve.seen_watts[1] for meter in (one, other))
    differ = abs(first - second) > AGREEMENT * max(first, second) + slack
    return second / first if differ and first > 0 else 1.0


def _is_flat(meter: Meter) -> bool:
    return meter.curve.seen_watts[1] - meter.curve.seen_watts[0] < 1e-3


def _is_wrong(one: Meter, other: Meter, ratio: float) -> bool:
    """Tell whether this is clearly the wrong one of two meters that disagree. See ``_ratio``."""
    if (one.curve.quantity == "energy") != (other.curve.quantity == "energy"):
        if one.curve.quantity == "energy" and ratio * SLOW_COUNTER > 1:
            return True
        if other.curve.quantity == "energy" and ratio < SLOW_COUNTER:
            return False
    return _is_flat(one) and not _is_flat(other)


def _most_agreed(measured: list[Meter], spans: Intervals, warnings: Warnings) -> Meter:
    """Choose the first meter that most others agree with.

    In a tie, one that knows its GPU only by position loses, as it may be reading another. So does a counter
    that lags far behind a power, and a meter that never changes.
    """
    ratios = [[1.0 if other is one else _ratio(one, other, spans) for other in measured] for one in measured]
    dissents = [[(other, r) for other, r in zip(measured, row, strict=True) if r != 1] for row in ratios]

    def doubts(n: int) -> tuple[int, bool, bool]:
        one, dissent = measured[n], dissents[n]
        return len(dissent), is_known_by_position(one.sensor), any(_is_wrong(one, o, r) for o, r in dissent)

    best = min(range(len(measured)), key=doubts)
    meter, dissent = measured[best], dissents[best]
    # A tie leaves no way to know which is right.
    is_tie = len(dissent) >= len(measured) - len(dissent) and not all(
        _is_flat(other) and not _is_flat(meter) for other, _ in dissent
    )
    for other, ratio in dissent:
        message = f"{other.sensor.source} gives {ratio:.0%} of the energy that {meter.sensor.source} does"
        verdict = f"{meter.sensor.source} is used" + (", and the range covers both" if is_tie else "")
        warnings.add("sensors_disagree", message, meter.id, verdict + ".")
    if is_tie:
        joules = np.broadcast_to(meter.curve.joules, (3, len(meter.curve.seconds))).copy()
        joules[LOW] *= min(ratios[best])
        joules[HIGH] *= max(ratios[best])
        return replace(meter, curve=replace(meter.curve, joules=joules))
    return meter


def reconcile(chosen: Meter, candidates: list[Meter], spans: Intervals, warnings: Warnings) -> Meter:
    """Return the meter to count for the parts that ``chosen`` covers, with its gaps filled by others.

    ``candidates`` come best first.
    """
    if chosen.sensor.model:
        return chosen
    same = [meter for meter in candidates if meter.parts == chosen.parts]
    measured = [meter for meter in same if not meter.sensor.model]
    meter = _most_agreed(measured, spans, warnings) if len(measured) > 1 else chosen
    seconds = spans.seconds
    for other in (other for other in same if other.sensor is not meter.sensor):
        unread = meter.curve.unread_seconds(spans)
        if unread <= max(1.5 * meter.curve.period, _MOSTLY * seconds if other.sensor.model else 0):
            continue
        patched = curves.patch(meter.curve, other.curve)
        if patched.unread_seconds(spans) < unread - meter.curve.period:
            message = f"Where {meter.sensor.source} gave no readings, {other.sensor.source} is used instead"
            warnings.add("sensor_replaced", message, meter.id)
            meter = replace(meter, curve=patched)

    unread = meter.curve.unread_seconds(spans)
    if has_gap := unread > 1.5 * meter.curve.period:
        warnings.add("gap", "Readings have gaps, which widen the range", meter.id)
    # An average of several seconds has not yet shown the job's end.
    is_slow = meter.curve.quantity == "power_average" and meter.sensor.average_seconds > 2
    if (has_gap or is_slow) and unread > GUESSED * seconds:
        meter = replace(meter, curve=replace(meter.curve, bases=meter.curve.bases | {"estimated"}))
    return meter
