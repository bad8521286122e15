"""Runs, and what the repeats of one thing cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.comparison import statistics
from hpcenergy.analysis.comparison.statistics import Repeats
from hpcenergy.analysis.figures import breakdown, figure, joint_marks, with_marks
from hpcenergy.analysis.summary.efficiency import cost
from hpcenergy.errors import Error
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, Breakdown, BreakdownKey, Figure
from hpcenergy.model.results.scaling import Flaw
from hpcenergy.model.results.summary import Summary

#: With these warnings a run's range holds errors that may well be the same in every run.
_SYSTEMATIC = {
    *("sensors_disagree", "sensor_replaced", "frozen_sensor", "hidden_wrap", "impossible_reading"),
    *("gap", "missing_samples", "short_tail", "binned"),
}
#: This part of the error at a region's edges is taken to be the same in every run, as the sensor's lag
#: is. It is the most that a shipped GPU profile gives.
_LAG_PART = 0.25


class RunSummary(NamedTuple):
    """One job file, as a run of its own."""

    name: str
    summary: Summary
    #: The tags that a study set for it.
    swept: tuple[str, ...] = ()


class Cost(NamedTuple):
    """The time and energy of one run, or of a region in it."""

    run: RunSummary
    seconds: float
    energy: Breakdown


def work_of(run: RunSummary) -> float | None:
    work = (run.summary["efficiency"] or run.summary["job"])["work"]
    return work if work and work > 0 else None


def unit_of(run: RunSummary) -> str:
    efficiency = run.summary["efficiency"]
    return efficiency["unit"] if efficiency else run.summary["job"]["work_unit"] or "CI"


def flaw(run: RunSummary) -> Flaw | None:
    """Say why a run's time and energy are not those of the whole work, if they are not."""
    job = run.summary["job"]
    if job["exit_code"]:
        return "failed"
    if not job["complete"]:
        return "incomplete"
    return "perturbed" if job["perturbed"] else None


def is_partial(run: RunSummary) -> bool:
    """Tell whether a run's energy lacks hardware that no sensor could read. Its time is still sound."""
    return any(warning["code"] == "unmeasured" for warning in run.summary["warnings"])


def usable(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Leave out flawed and partial runs, unless there are no others. They would look cheap."""
    sound = [run for run in runs if not flaw(run)]
    return [run for run in sound if not is_partial(run)] or sound or list(runs)


def cost_of(run: RunSummary, region: str | None) -> Cost:
    try:
        return Cost(run, *cost(run.summary, region))
    except Error as error:
        raise Error(f"{run.name}: {error}") from None


def seconds(costs: Sequence[Cost]) -> Repeats:
    return Repeats(np.array([one.seconds for one in costs], float))


def metered(costs: Sequence[Cost], key: BreakdownKey = "total") -> list[Cost]:
    """Keep the costs whose energy is known."""
    return [one for one in costs if one.energy[key] and one.seconds > 0]


def _reach(figures: Sequence[Figure]) -> Floats:
    """Return how far the sum of these figures may be off: downwards, as a negative, and upwards."""
    down, up = (
        sum(one["low"] - one["value"] for one in figures),
        sum(one["high"] - one["value"] for one in figures),
    )
    return np.array([down, up], float)


def _errors(one: Cost, whole: Figure, parts: Sequence[Figure], runs: int) -> Floats:
    """Split a run's range into the sensors' share and the models', as they bear on a median of ``runs``.

    Where the readings fall against a region's edges differs from run to run, so that error shrinks with
    repeats. The errors of a model, a fit or a faulty sensor do not.
    """
    reach = _reach([whole])
    model = np.clip(_reach([part for part in parts if part["basis"] == "estimated"]), *reach)
    sensors = reach - model
    if _SYSTEMATIC.isdisjoint(warning["code"] for warning in one.run.summary["warnings"]):
        plain = [
            p for p in parts if p["basis"] == "measured" and p.get("resolution", "measured") == "measured"
        ]
        # The median of n independent errors has pi / 2n of their variance.
        left = math.sqrt(_LAG_PART**2 + (1 - _LAG_PART**2) * min(math.pi / 2 / runs, 1))
        sensors -= np.clip(_reach(plain), *sensors) * (1 - left)
    return 1 + np.array([sensors, model]) / (whole["value"] or 1)


def joules(costs: Sequence[Cost], key: BreakdownKey = "total", seconds_power: int = 0) -> Repeats | None:
    """Return each run's energy times a power of its time: -1 gives watts, and 1 the energy-delay product."""
    costs = metered(costs, key)
    if not costs:
        return None
    figures, errors, models = [whole for one in costs if (whole := one.energy[key])], [], set()
    for one, whole in zip(costs, figures, strict=True):
        parts = {name: part for name in (DOMAINS if key == "total" else [key]) if (part := one.energy[name])}
        errors.append(_errors(one, whole, list(parts.values()), len(costs)))
        modelled = [name for name, part in parts.items() if part["basis"] == "estimated"]
        models.add((*modelled, *one.run.summary["job"]["hardware"]))
    usual = np.median(errors, axis=0) if len(errors) > 1 else errors[0]
    sensor_error, model_error = np.maximum(usual, statistics.TINY)
    values = np.array([whole["value"] for whole in figures], float)
    repeats = Repeats(values, sensor_error, model_error, frozenset(models), joint_marks(figures))
    return repeats.times(seconds(costs).values ** seconds_power)


def median_breakdown(costs: Sequence[Cost], seconds_power: int = 0) -> Breakdown:
    """Return the breakdown of the median run, since medians of the parts would not sum to the total."""
    costs, total = metered(costs), joules(costs, "total", seconds_power)
    if total is None:
        return breakdown({})
    order = np.argsort(total.values)
    middle = [costs[order[n]] for n in ((len(costs) - 1) // 2, len(costs) // 2)]
    figures = {}
    for key in BREAKDOWN_KEYS:
        every, central = joules(costs, key, seconds_power), joules(middle, key, seconds_power)
        if every and central:
            spread = statistics.median(every)
            figures[key] = with_marks(
                figure((central.values.sum() / 2, spread["low"], spread["high"])), every.marks
            )
    return breakdown(figures)
