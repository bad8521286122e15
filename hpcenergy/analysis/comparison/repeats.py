"""Runs, and what the repeats of one thing cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.comparison import statistics
from hpcenergy.analysis.comparison.statistics import Repeats
from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.node.result import DOMAINS
from hpcenergy.analysis.summary.breakdowns import Breakdown
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.analysis.summary.efficiency import cost
from hpcenergy.errors import Error
from hpcenergy.model.recording import Floats


class RunSummary(NamedTuple):
    name: str
    summary: Summary


class Cost(NamedTuple):
    """Of one run, or of a region in it."""

    run: RunSummary
    seconds: float
    energy: Breakdown


def work_of(run: RunSummary) -> float | None:
    work: float | None = (run.summary["efficiency"] or run.summary["job"])["work"]
    return work if work and work > 0 else None


def unit_of(run: RunSummary) -> str:
    return str((run.summary["efficiency"] or {}).get("unit") or run.summary["job"]["work_unit"] or "CI")


def flaw(run: RunSummary) -> str | None:
    """Why a run's time and energy are not those of the whole work."""
    job = run.summary["job"]
    if job["exit_code"]:
        return "failed"
    if not job["complete"]:
        return "incomplete"
    return "perturbed" if job["perturbed"] else None


def usable(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """A run that died early would look fast and frugal, so it counts only where there is no other."""
    return [run for run in runs if not flaw(run)] or list(runs)


def cost_of(run: RunSummary, region: str | None) -> Cost:
    try:
        return Cost(run, *cost(run.summary, region))
    except Error as error:
        raise Error(f"{run.name}: {error}") from None


def seconds(costs: Sequence[Cost]) -> Repeats:
    return Repeats(np.array([one.seconds for one in costs], float))


def metered(costs: Sequence[Cost], part: str = "total") -> list[Cost]:
    return [one for one in costs if one.energy[part] and one.seconds > 0]


def _reach(energy: Breakdown, parts: Sequence[str]) -> Floats:
    figures = [one for part in parts if (one := energy[part])]
    return np.array([sum(one[bound] - one["value"] for one in figures) for bound in ("low", "high")], float)


def joules(costs: Sequence[Cost], part: str = "total", seconds_power: int = 0) -> Repeats | None:
    """Energy, times a power of the time: -1 gives watts, and 1 the energy-delay product."""
    costs = metered(costs, part)
    if not costs:
        return None
    figures = [one.energy[part] or {} for one in costs]
    values, errors, models = np.array([one["value"] for one in figures], float), [], set()
    for one, value in zip(costs, values, strict=True):
        parts = DOMAINS if part == "total" else [part]
        modelled = [name for name in parts if (one.energy[name] or {}).get("basis") == "estimated"]
        whole = _reach(one.energy, [part])
        model = np.clip(_reach(one.energy, modelled), *whole)
        errors.append(1 + np.array([whole - model, model]) / (value or 1))
        models.add((*modelled, *one.run.summary["job"]["hardware"]))
    sensor_error, model_error = np.maximum(np.median(errors, axis=0), statistics.TINY)
    sample = Repeats(values, sensor_error, model_error, frozenset(models), statistics.joint_marks(figures))
    return sample.times(seconds(costs).values ** seconds_power)


def breakdown(costs: Sequence[Cost], seconds_power: int = 0) -> Breakdown:
    """The parts are those of the median run, since medians of parts would not sum to the total."""
    result: Breakdown = dict.fromkeys(["total", *DOMAINS])
    costs, total = metered(costs), joules(costs, "total", seconds_power)
    if total is None:
        return result
    order = np.argsort(total.values)
    middle = [costs[order[n]] for n in ((len(costs) - 1) // 2, len(costs) // 2)]
    for part in result:
        sample, central = joules(costs, part, seconds_power), joules(middle, part, seconds_power)
        if sample and central:
            spread = statistics.median(sample)
            result[part] = spread | figure((central.values.sum() / 2, spread["low"], spread["high"]))
    return result
