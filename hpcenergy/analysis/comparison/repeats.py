"""Runs, and what the repeats of one thing cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.comparison import statistics
from hpcenergy.analysis.comparison.statistics import Repeats
from hpcenergy.analysis.figures import breakdown, figure, joint_marks, with_marks
from hpcenergy.analysis.summary.completeness import NO_EFFICIENCY
from hpcenergy.analysis.summary.efficiency import (
    cost_as_read,
    find_regions,
    footprint,
    has_mean_power,
    with_efficiency,
)
from hpcenergy.analysis.summary.share import headline, parts_carried_over
from hpcenergy.errors import Error
from hpcenergy.model.option_values import checked_factors
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.comparison import Flaw, TradeOff
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, Breakdown, BreakdownKey, Figure
from hpcenergy.model.results.summary import Footprint, Summary

#: With these warnings a run's range holds errors that may well be the same in every run.
_SYSTEMATIC = {
    *("sensors_disagree", "sensor_replaced", "frozen_sensor", "hidden_wrap", "impossible_reading"),
    *("gap", "missing_samples", "short_tail", "binned"),
}
#: This part of the error at a region's edges is taken to be the same in every run, as the sensor's lag
#: is. It is the most that a shipped GPU profile gives.
_LAG_PART = 0.25
#: If so many of the best configurations do not clearly beat one, the rest are not tried.
_MOST_RIVALS = 8


class RunSummary(NamedTuple):
    """One job file, as a run of its own."""

    name: str
    summary: Summary
    #: The tags that a study set for it.
    swept: tuple[str, ...] = ()
    #: The folder that it was found in. It is empty for a file that was named by itself.
    folder: str = ""
    is_of_study: bool = False
    #: The command of an imported run is only a name.
    is_imported: bool = False


class Cost(NamedTuple):
    """The time and energy of one run, or of a region in it."""

    run: RunSummary
    seconds: float
    #: Its part of the summary's ``energy_as_read``.
    energy: Breakdown
    #: Whether energy over time is a power. See ``has_mean_power``.
    has_power: bool = True


def work_of(run: RunSummary) -> float | None:
    if any(warning["code"] == NO_EFFICIENCY for warning in run.summary["warnings"]):
        return None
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
        regions = find_regions(run.summary, region) if region is not None else []
        return Cost(run, *cost_as_read(run.summary, region), all(map(has_mean_power, regions)))
    except Error as error:
        raise Error(f"{run.name}: {error.cause}", error.advice) from None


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


def of_the_job(one: Cost) -> Cost:
    """Keep only the job's share of hardware that others shared."""
    summary = one.run.summary
    if headline(summary) is summary["energy"]:
        return one
    return one._replace(energy=parts_carried_over(one.energy, summary["energy"], headline(summary)))


def _tolerances(costs: Sequence[Cost], key: BreakdownKey) -> dict[object, float]:
    """Return the part by which each sensor's tolerance may move these runs' energy."""
    found: dict[object, float] = {}
    for one in costs:
        whole, sensors = one.run.summary["energy"], one.run.summary["sensors"]
        # A node's meter has its parts inside it.
        meters = [sensor for sensor in sensors if sensor["counted"] and sensor["domain"] == "node"]
        for sensor in meters or (sensor for sensor in sensors if sensor["counted"]):
            domain = "total" if sensor["domain"] == "node" else sensor["domain"]
            part, of_all, total = one.energy[domain], whole[domain], one.energy[key]
            if (
                (key in (domain, "total") or meters)
                and part
                and of_all
                and total
                and of_all["value"] * total["value"]
            ):
                weight = sensor["joules"]["value"] / of_all["value"] * min(part["value"] / total["value"], 1)
                name = sensor["identity"]
                found[name] = found.get(name, 0) + sensor["tolerance"] * weight / len(costs)
    return found


def joules(
    costs: Sequence[Cost], key: BreakdownKey = "total", seconds_power: int = 0, whole: bool = False
) -> Repeats | None:
    """Return each run's energy times a power of its time: -1 gives watts, and 1 the energy-delay product.

    It is the job's share of that, unless the ``whole`` hardware is asked for.
    """
    costs = metered(costs if whole else list(map(of_the_job, costs)), key)
    if not costs:
        return None
    figures, errors, models = [total for one in costs if (total := one.energy[key])], [], set()
    for one, total in zip(costs, figures, strict=True):
        parts = {name: part for name in (DOMAINS if key == "total" else [key]) if (part := one.energy[name])}
        errors.append(_errors(one, total, list(parts.values()), len(costs)))
        modelled = [name for name, part in parts.items() if part["basis"] == "estimated"]
        models.add((*modelled, *one.run.summary["job"]["hardware"]))
    usual = np.median(errors, axis=0) if len(errors) > 1 else errors[0]
    sensor_error, model_error = np.maximum(usual, statistics.TINY)
    values = np.array([total["value"] for total in figures], float)
    repeats = Repeats(
        values, sensor_error, model_error, frozenset(models), joint_marks(figures), _tolerances(costs, key)
    )
    return repeats.times(seconds(costs).values ** seconds_power)


def median_breakdown(costs: Sequence[Cost], seconds_power: int = 0, whole: bool = False) -> Breakdown:
    """Return the breakdown of the median run, since medians of the parts would not sum to the total."""
    costs, total = metered(costs), joules(costs, "total", seconds_power, whole)
    if total is None or (seconds_power < 0 and not all(one.has_power for one in costs)):
        return breakdown({})
    order = np.argsort(total.values)
    middle = [costs[order[n]] for n in ((len(costs) - 1) // 2, len(costs) // 2)]
    figures = {}
    for key in BREAKDOWN_KEYS:
        every, central = (joules(own, key, seconds_power, whole) for own in (costs, middle))
        if every and central:
            spread = statistics.median(every)
            figures[key] = with_marks(
                figure((central.values.sum() / 2, spread["low"], spread["high"])), every.marks
            )
    return breakdown(figures)


def with_region(run: RunSummary, region: str | None) -> RunSummary:
    try:
        return run._replace(summary=with_efficiency(run.summary, None, None, region))
    except Error as error:
        raise Error(f"{run.name}: {error.cause}", error.advice) from None


def footprint_of(runs: Sequence[RunSummary], energy: Figure | None) -> Footprint | None:
    """Give the footprint of these runs' median energy, with the factors that they all have."""
    if not (known := [one for run in runs if (one := run.summary["footprint"])]):
        return None
    total = energy and with_marks(
        figure([energy["value"], energy["low"], energy["high"]]), joint_marks([energy])
    )
    factors = {key: value for key, value in known[0].items() if all(one.get(key) == value for one in known)}
    return footprint(breakdown({"total": total}), checked_factors(factors), known[0]["left_out"])


def has_work(runs: Sequence[RunSummary]) -> bool:
    """Tell whether all runs give their work, in one unit."""
    return all(map(work_of, runs)) and len(set(map(unit_of, runs))) == 1


def works(costs: Sequence[Cost]) -> Floats:
    return np.array([work_of(one.run) for one in costs], float)


def trade_offs(costs: Sequence[Sequence[Repeats | None]]) -> list[TradeOff]:
    """Judge pairs of time and energy.

    A pair is a best one if no other's medians are at least as low in both, and lower in one. It is beaten
    only if another's lead in both is beyond the noise.
    """
    known = {n: (t, e) for n, (t, e) in enumerate(costs) if t and e}
    medians = {n: (float(np.median(t.values)), float(np.median(e.values))) for n, (t, e) in known.items()}

    def beats(other: int, one: int) -> bool:
        changes = map(statistics.change, known[other], known[one])
        return all(change and change["verdict"] == "lower" for change in changes)

    found = [TradeOff(best_trade_off=False, beaten=False) for _ in costs]
    for n, own in medians.items() if len(known) > 1 else ():
        ahead = [
            m for m, other in medians.items() if other[0] <= own[0] and other[1] <= own[1] and other != own
        ]
        ahead.sort(key=lambda m: medians[m][0] * medians[m][1])
        found[n] = TradeOff(best_trade_off=not ahead, beaten=any(beats(m, n) for m in ahead[:_MOST_RIVALS]))
    return found
