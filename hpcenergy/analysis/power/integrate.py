"""From a sensor's raw readings to its curve: unwrapping, integrating, and bridging gaps."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hpcenergy.analysis.arrays import running_sum, sums_by, union
from hpcenergy.analysis.power.curve import (
    HIGH,
    LEAST_WATTS,
    LOW,
    Curve,
    Response,
    Samples,
    fresh_samples,
    impossible_powers,
    impossible_steps,
    patch,
)
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Floats, Mask, SensorRecord
from hpcenergy.model.sensor import PowerModel, Sensor

#: Best first.
POWER_QUANTITIES = ["power", "power_instant", "power_average"]

#: Readings further apart than this many periods have a gap between them.
_GAP_PERIODS = 2.5
#: A sensor that shows nothing for this long is dead, and not just slower than a brief job.
_DEAD_SECONDS = 0.5
#: A counter that stands still for this long has stopped.
_FROZEN_SECONDS = 2.0
#: A counter and the integral of power may differ by this much without a warning.
_AGREEMENT = 0.05
#: Polled power aliases, but hardly so far that a counter with less than this part of it is right.
SLOW_COUNTER = 0.5
#: With less than this part, the counter is broken beyond doubt.
_BROKEN_COUNTER = 0.1
#: If more than this part of a counter's steps are impossible, the others are not to be trusted either.
_ERRATIC = 0.25
#: A power limit holds only on average. In bursts of 1 ms, matrix products drew over 1,000 W on 700 W GPUs.
_OVERSHOOT = 1.55

_OWNERS = {"gpu": "GPU's ", "cpu": "CPU's ", "ram": "memory's ", "combined": "module's "}


@dataclass
class _Steps:
    """The joules in each stretch between knots. NaN is a stretch that nothing is known about."""

    seconds: Floats
    joules: Floats
    period: float
    quantity: str
    samples: Samples | None = None


@dataclass
class _Context:
    record: SensorRecord
    origin_ns: int
    end_seconds: float
    warnings: Warnings

    @property
    def sensor(self) -> Sensor:
        return self.record.sensor

    def readings(self, quantity: str) -> tuple[Floats, Floats]:
        time_ns, values = self.record.traces[quantity]
        return (time_ns - self.origin_ns) / 1e9, values

    def warn(self, code: str, message: str, advice: str = "") -> None:
        self.warnings.add(code, message, self.sensor.id, advice)

    def warn_of(self, code: str, fault: str) -> None:
        """Warn in a sentence that first names the source, and the part unless it is the whole node."""
        self.warn(code, f"A {_OWNERS.get(self.sensor.domain, '')}{self.sensor.source} {fault}")


def integrate(record: SensorRecord, origin_ns: int, end_ns: int, warnings: Warnings) -> Curve | None:
    """Turn a sensor's readings into a curve from ``origin_ns`` to ``end_ns``, or None if it gave none."""
    context = _Context(record, origin_ns, (end_ns - origin_ns) / 1e9, warnings)
    if record.sensor.model:
        return _estimate(context, record.sensor.model)
    power, counter = _power_steps(context), _counter_steps(context)
    if power and counter:
        return _reconcile(context, power, counter)
    steps = power or counter
    return _fill(context, steps) if steps else None


def _estimate(context: _Context, model: PowerModel) -> Curve:
    seconds, load = (
        context.readings("load") if "load" in context.record.traces else (np.zeros(0), np.zeros(0))
    )
    period = context.sensor.period_seconds.get("load", 1.0)
    # The sampler's ticks may have slowed down.
    period *= max(round(2 * float(np.median(np.diff(seconds))) / period) / 2, 1) if len(seconds) > 4 else 1
    # Each reading is the mean since the one before. The first says nothing of the job.
    knots = np.concatenate(
        [[min([0.0, *seconds[:1]]) - 1e-3], seconds, [max([context.end_seconds, *seconds[-1:]]) + 1e-3]]
    )
    load = np.append(load, np.nan)
    load[0] = np.nan
    known = np.isfinite(load)
    usual = np.interp(knots[1:], knots[1:][known], load[known]) if known.any() else np.full(len(load), 0.5)
    loads = [usual, np.where(known, load, 0.0), np.where(known, load, 1.0)]
    lines = model["value"], model["low"], model["high"]
    watts = np.array([np.interp(at, model["load"], line) for at, line in zip(loads, lines, strict=True)])
    seen = float(watts[0].min()), float(watts[0].max())
    possible = min(model["value"]), max(model["value"])
    joules = running_sum(watts * np.diff(knots))
    return Curve(knots, joules, period, seen, possible, np.zeros(len(load), bool), "load", {"estimated"})


def _usable_powers(context: _Context, watts: Floats, period: float) -> Mask:
    """Mark the readings that count, and warn of the others."""
    failed, impossible = np.isnan(watts), impossible_powers(context.sensor, watts)
    good: Mask = ~failed & ~impossible
    if good.any():
        if failed.any():
            context.warn("missing_samples", "Some power readings failed, which widens the range")
        if impossible.any():
            context.warn_of("impossible_reading", "sensor gave impossible powers, which are left out")
    elif watts[~failed].any():
        context.warn_of("impossible_reading", "sensor gave only impossible powers, so it is ignored")
    elif len(watts) * period >= _DEAD_SECONDS:
        fault = "failed at every read of its power" if failed.all() else "always read 0 W"
        context.warn_of("dead_sensor", f"sensor {fault}, so it is ignored")
    return good


def _power_steps(context: _Context) -> _Steps | None:
    """Integrate the best kind of power reading by trapezoids, with the lesser kinds in its gaps."""
    seconds, watts, periods, broken = np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0)
    used: dict[str, float] = {}
    samples = None
    for quantity in filter(context.record.traces.__contains__, POWER_QUANTITIES):
        times, values = context.readings(quantity)
        period = context.sensor.period_seconds.get(quantity, 1.0)
        if quantity == "power_average":
            times = times - context.sensor.average_seconds / 2
        good = _usable_powers(context, values, period)
        if not good.any():
            continue
        response = None if used else Response.of(context.sensor, quantity)
        if response:
            samples = fresh_samples(times[good], values[good], response, period)
            times = times - response.delay
        broken = np.append(broken, times[~good])
        if len(seconds):
            after = np.clip(np.searchsorted(seconds, times), 0, len(seconds) - 1)
            nearest = np.minimum(abs(seconds[after] - times), abs(seconds[np.maximum(after - 1, 0)] - times))
            good &= nearest > period / 2
        used[quantity] = good.sum() * period
        seconds, watts = np.append(seconds, times[good]), np.append(watts, values[good])
        periods = np.append(periods, np.full(good.sum(), period))
        if len(used) > 1:
            order = np.argsort(seconds, kind="stable")
            seconds, watts, periods = seconds[order], watts[order], periods[order]
    if not used:
        return None

    # The first and the last reading also stand for half a period beyond them.
    lengths = np.diff(seconds)
    joules = np.where(lengths <= _GAP_PERIODS * np.maximum(periods[1:], periods[:-1]), lengths, np.nan)
    after_failure = np.searchsorted(seconds, broken)
    joules[after_failure[(after_failure > 0) & (after_failure < len(seconds))] - 1] = np.nan
    joules *= (watts[1:] + watts[:-1]) / 2
    if samples:
        # What the exponential has yet to show is its time constant times its rise.
        joules += samples.response.tau * np.diff(watts)
    joules = np.concatenate([watts[:1] * periods[0] / 2, joules, watts[-1:] * periods[-1] / 2])
    seconds = np.concatenate([seconds[:1] - periods[0] / 2, seconds, seconds[-1:] + periods[-1] / 2])

    quantity = [name for name, covered in used.items() if covered >= 0.05 * sum(used.values())][-1]
    period = context.sensor.period_seconds.get(quantity, 1.0)
    if quantity == "power_average":
        period = max(period, 2 * context.sensor.average_seconds)
    return _Steps(seconds, joules, period, quantity, samples if quantity == next(iter(used)) else None)


def _counter_steps(context: _Context) -> _Steps | None:
    if "energy" not in context.record.traces:
        return None
    seconds, values = context.readings("energy")
    failed = np.isnan(values)
    if failed.all():
        context.warn_of("dead_sensor", "energy counter failed at every read, so it is ignored")
        return None
    if failed.any():
        context.warn(
            "missing_samples", "Some reads of an energy counter failed; the next good one covers each"
        )
    seconds, values = seconds[~failed], values[~failed]
    with np.errstate(invalid="ignore"):
        joules = np.diff(values)
    joules[~np.isfinite(joules)] = np.nan
    wrap = context.sensor.wrap_joules
    joules[joules < 0] += wrap
    _mark_impossible(context, seconds, joules)
    known_seconds = np.diff(seconds)[~np.isnan(joules)].sum()
    if np.nansum(joules) <= LEAST_WATTS * known_seconds:
        if known_seconds and seconds[-1] - seconds[0] >= _DEAD_SECONDS:
            how = "hardly" if np.nansum(joules) else "never"
            context.warn_of("dead_sensor", f"energy counter {how} moved, so it is ignored")
        return None
    steps = _Steps(seconds, joules, context.sensor.period_seconds.get("energy", 1.0), "energy")
    _mark_frozen(context, steps)
    if wrap:
        _mark_hidden_wraps(context, steps, wrap)
    return steps if (steps.joules > 0).any() else None


def _mark_impossible(context: _Context, seconds: Floats, joules: Floats) -> None:
    impossible = impossible_steps(context.sensor, seconds, joules)
    if not impossible.any():
        return
    if impossible.sum() > max(2, _ERRATIC * len(joules)):
        context.warn_of("impossible_reading", "energy counter kept jumping or going back, so it is ignored")
        joules[:] = np.nan
        return
    context.warn_of("impossible_reading", "energy counter jumped or went back, and those steps are left out")
    # Either end of such a step may be the wrong reading, which then spoils its other step too.
    joules[np.convolve(impossible, [1, 1, 1])[1:-1] > 0] = np.nan


def _mark_frozen(context: _Context, steps: _Steps) -> None:
    least_joules = LEAST_WATTS * np.maximum(np.diff(steps.seconds), min(steps.period, 0.1))
    still = np.concatenate([[False], steps.joules <= least_joules, [False]])
    runs = np.flatnonzero(still[1:] != still[:-1]).reshape(-1, 2)
    lengths = np.diff(steps.seconds[runs])[:, 0]
    for (first, after), length in zip(
        runs[lengths >= _FROZEN_SECONDS], lengths[lengths >= _FROZEN_SECONDS], strict=True
    ):
        context.warn("frozen_sensor", f"A {context.sensor.source} energy counter stood still for a while")
        moving = steps.joules > 0
        usual_watts = np.median(steps.joules[moving] / np.maximum(np.diff(steps.seconds)[moving], 1e-3))
        if after < len(steps.joules) and steps.joules[after] > usual_watts * length / 2:
            # It caught up, so the energy is known and only its timing is not.
            stretch = np.diff(steps.seconds[first : after + 2])
            steps.joules[first : after + 1] = steps.joules[first : after + 1].sum() * stretch / stretch.sum()
        else:
            # The steps on either side were counted only in part.
            steps.joules[max(first - 1, 0) : after + 1] = np.nan


def _mark_hidden_wraps(context: _Context, steps: _Steps, wrap: float) -> None:
    lengths = np.diff(steps.seconds)
    long = lengths > _GAP_PERIODS * steps.period
    regular = np.isfinite(steps.joules) & ~long & (lengths >= steps.period / 2)
    most_watts = 1.5 * (steps.joules[regular] / lengths[regular]).max() if regular.any() else 1000.0
    with np.errstate(invalid="ignore"):
        hidden = long & (steps.joules + wrap <= (context.sensor.limit_watts or most_watts) * lengths)
    if hidden.any():
        context.warn("hidden_wrap", "An energy counter went unread for long enough to wrap unseen")
        steps.joules[hidden] = np.nan


def _fill(context: _Context, steps: _Steps, *also: float) -> Curve:
    """Extend to the whole recording, and to the times in ``also``. What is unknown gets its
    neighbours' power and a wide range."""
    seconds, joules = steps.seconds, steps.joules
    begin, end = min([0.0, *also]), max([context.end_seconds, *also])
    if seconds[0] > begin:
        seconds, joules = np.append(begin, seconds), np.append(np.nan, joules)
    if seconds[-1] < end:
        seconds, joules = np.append(seconds, end), np.append(joules, np.nan)
    lengths, unread = np.diff(seconds), np.isnan(joules)

    # Two reads of a counter in quick succession say little about power.
    sound: Mask = ~unread & (lengths >= min(steps.period, 0.1) * 0.49)
    if not sound.any():
        sound = ~unread & (lengths > 0)
    watts = joules[sound] / lengths[sound]
    # Taking out the response also sharpens the noise.
    shown = steps.samples.watts if steps.samples else watts
    seen = float(shown.min()), float(shown.max())
    # A moment's power can lie outside anything that a slow sensor has shown.
    least = min(seen[0] / 4, context.sensor.details.get("idle_watts") or np.inf)
    possible = least, max(seen[1], _OVERSHOOT * context.sensor.limit_watts or 2 * seen[1])
    rows = joules[None]
    if unread.any():
        middles = seconds[:-1] + lengths / 2
        guesses: list[Floats | float] = [np.interp(middles, middles[sound], watts), *possible]
        rows = np.array([np.where(unread, guess * lengths, joules) for guess in guesses])
    curve = Curve(
        seconds,
        running_sum(rows),
        steps.period,
        seen,
        possible,
        unread,
        steps.quantity,
        samples=steps.samples,
    )
    if steps.samples:
        curve.lag_error = steps.samples.response.delay_error + steps.samples.response.tau_error
    return curve


def _reconcile(context: _Context, power: _Steps, counter: _Steps) -> Curve:
    """Make one curve of power and a counter.

    The finer of the two gives the shape. The other checks it, and fills its gaps.
    """
    curve = _fill(context, power, counter.seconds[0], counter.seconds[-1])
    refresh = context.sensor.details.get("counter_refresh_seconds", 0.1)
    jitter = refresh * curve.seen_watts[1]
    counted = np.isfinite(counter.joules)
    has_gap = np.diff(curve.unread_up_to(counter.seconds)) > 0
    integrals = np.diff(curve.at(counter.seconds)[0])
    clean = counted & ~has_gap
    if power.quantity == "power_average" and 2 * clean.sum() < counted.sum():
        clean = (
            counted  # A slow average has not yet shown most of a short job, but still tells a dead counter.
        )
    by_power, by_counter = float(integrals[clean].sum()), float(counter.joules[clean].sum())
    is_polled = power.quantity != "power"
    counter_leads = is_polled and counter.period <= power.period

    excess = abs(by_counter - by_power) - 2 * jitter
    if counter_leads:
        # Allow for the chance in what the polls caught, and for what an average blurs at the two ends.
        misses = (counter.joules - integrals)[clean]
        excess -= 4 * float(misses.std()) * len(misses) ** 0.5 if clean.any() else 0
        excess -= power.period * (curve.seen_watts[1] - curve.seen_watts[0])
    ratio = by_counter / by_power if excess > 0 and by_power > 0 else 1.0
    far = ratio != 1 and excess > _AGREEMENT * by_power
    if ratio < _BROKEN_COUNTER:
        context.warn_of("dead_sensor", "energy counter moved far too slowly for its power, so it is ignored")
        return curve
    # Polled power aliases, so there the counter is the better witness. The buffer does not.
    trust_counter = is_polled and ratio >= SLOW_COUNTER
    if far:
        context.warn(
            "sensors_disagree",
            f"The {context.sensor.source} energy counter gives {ratio:.0%} of the integral of its power",
            f"The {'counter' if trust_counter else 'power'} is used, and the range covers both.",
        )
    if not trust_counter and far:
        return _scaled(curve, 1.0, ratio)
    if trust_counter and counter_leads:
        led = _fill(context, counter)
        # An unread moment at either end is not worth the power's coarser resolution.
        led = patch(led, curve) if led.unread_up_to(led.seconds)[-1] > 2 * counter.period else led
        return _scaled(led, 1.0, 1 / ratio) if far else led
    if trust_counter and ratio != 1:
        curve = _scaled(curve, ratio, 1.0 if far else ratio)
    return _bridge(curve, counter, counted & has_gap, jitter) if (counted & has_gap).any() else curve


def _scaled(curve: Curve, factor: float, other_factor: float) -> Curve:
    """Scale a curve, with a range that also covers another factor."""
    scales = [[factor], [min(factor, other_factor)], [max(factor, other_factor)]]
    return replace(curve, joules=curve.joules * np.array(scales))


def _bridge(curve: Curve, counter: _Steps, usable: Mask, jitter: float) -> Curve:
    knots = union(curve.seconds, counter.seconds)
    lengths, unread = np.diff(knots), curve.unread_at(knots)
    joules = np.broadcast_to(np.diff(curve.at(knots)), (3, len(lengths))).copy()
    stretch = np.searchsorted(counter.seconds, knots[:-1], "right") - 1
    within = (stretch >= 0) & (stretch < len(usable))
    stretch = np.where(within, stretch, 0)
    gap = unread & within & usable[stretch]

    gap_seconds = sums_by(stretch, lengths * gap, len(usable))
    missing = counter.joules - sums_by(stretch, joules[0] * (within & ~unread), len(usable))
    # For a short gap the counter's own uncertainty is greater than the gap's.
    gap &= (gap_seconds * (curve.possible_watts[1] - curve.possible_watts[0]) > 4 * jitter)[stretch]
    part = lengths[gap] / gap_seconds[stretch[gap]]
    for row, error in ((0, 0.0), (LOW, -jitter), (HIGH, jitter)):
        joules[row, gap] = np.maximum(missing[stretch[gap]] + error, 0) * part
    return replace(curve, seconds=knots, joules=running_sum(joules), unread=unread & ~gap)
