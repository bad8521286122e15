"""Where several sources read the same hardware: catching one that is wrong, and filling its gaps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis.arrays import union
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import AGREEMENT, GUESSED, HIGH, LOW, VALUE
from hpcenergy.analysis.power.integrate import SLOW_COUNTER
from hpcenergy.analysis.power.match_accelerators import is_known_by_position
from hpcenergy.analysis.power.select_sensors import Meter
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Floats

#: For less than this part of the time, a sensor's own nearby readings are a better guess than a model.
_MOSTLY = 0.5


def _ratio(one: Meter, other: Meter, spans: Floats) -> float:
    """Return the other's energy over this one's while both were read, or 1 if they agree."""
    knots = union(one.curve.seconds, other.curve.seconds, spans.ravel())
    both = ~one.curve.unread_at(knots) & ~other.curve.unread_at(knots)
    both &= np.searchsorted(spans.ravel(), knots[:-1], "right") % 2 == 1
    first, second = (float(np.diff(meter.curve.at(knots)[VALUE])[both].sum()) for meter in (one, other))
    slack = sum(meter.curve.period * meter.curve.seen_watts[1] for meter in (one, other))
    differ = abs(first - second) > AGREEMENT * max(first, second) + slack
    return second / first if differ and first > 0 else 1.0


def _is_flat(meter: Meter) -> bool:
    return meter.curve.seen_watts[1] - meter.curve.seen_watts[0] < 1e-3


def _yields(one: Meter, other: Meter, ratio: float) -> bool:
    """Tell whether this is plainly the wrong one of two meters at odds. ``ratio`` is as in ``_ratio``."""
    if (one.curve.quantity == "energy") != (other.curve.quantity == "energy"):
        if one.curve.quantity == "energy" and ratio * SLOW_COUNTER > 1:
            return True
        if other.curve.quantity == "energy" and ratio < SLOW_COUNTER:
            return False
    return _is_flat(one) and not _is_flat(other)


def _soundest(measured: list[Meter], spans: Floats, warnings: Warnings) -> Meter:
    """Choose the first meter that most others agree with.

    In a tie, one that knows its GPU only by position loses, as it may be reading another. So does a counter
    that lags far behind a power, and a meter that never changes.
    """
    ratios = [[1.0 if other is one else _ratio(one, other, spans) for other in measured] for one in measured]
    dissents = [[(other, r) for other, r in zip(measured, row, strict=True) if r != 1] for row in ratios]

    def doubts(n: int) -> tuple[int, bool, bool]:
        one, dissent = measured[n], dissents[n]
        return len(dissent), is_known_by_position(one.sensor), any(_yields(one, o, r) for o, r in dissent)

    best = min(range(len(measured)), key=doubts)
    meter, dissent = measured[best], dissents[best]
    # A tie leaves no way to know which is right.
    open_question = len(dissent) >= len(measured) - len(dissent) and not all(
        _is_flat(other) and not _is_flat(meter) for other, _ in dissent
    )
    for other, ratio in dissent:
        message = f"{other.sensor.source} gives {ratio:.0%} of the energy that {meter.sensor.source} does"
        verdict = f"{meter.sensor.source} is used" + (", and the range covers both" if open_question else "")
        warnings.add("sensors_disagree", message, meter.id, verdict + ".")
    if open_question:
        joules = np.broadcast_to(meter.curve.joules, (3, len(meter.curve.seconds))).copy()
        joules[LOW] *= min(ratios[best])
        joules[HIGH] *= max(ratios[best])
        return replace(meter, curve=replace(meter.curve, joules=joules))
    return meter


def reconcile(chosen: Meter, candidates: list[Meter], spans: Floats, warnings: Warnings) -> Meter:
    """Return the meter to count for the parts that ``chosen`` covers, with its gaps filled by others.

    ``candidates`` come best first.
    """
    if chosen.sensor.model:
        return chosen
    same = [meter for meter in candidates if meter.parts == chosen.parts]
    measured = [meter for meter in same if not meter.sensor.model]
    meter = _soundest(measured, spans, warnings) if len(measured) > 1 else chosen
    seconds = float(np.diff(spans).sum())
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
    if unread > 1.5 * meter.curve.period:
        warnings.add("gap", "Readings have gaps, which widen the range", meter.id)
        if unread > GUESSED * seconds:
            meter = replace(meter, curve=replace(meter.curve, bases=meter.curve.bases | {"estimated"}))
    return meter
