"""Runs, their groups by label and tag, and what the repeats of one thing cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.comparison import statistics
from hpcenergy.analysis.comparison.statistics import Repeats
from hpcenergy.analysis.figures import breakdown, figure, joint_marks, with_marks
from hpcenergy.analysis.summary.completeness import NO_EFFICIENCY
from hpcenergy.analysis.summary.efficiency import cost_as_read, find_regions, has_mean_power, with_efficiency
from hpcenergy.analysis.summary.share import headline, parts_carried_over
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.errors import Error
from hpcenergy.model.option_values import value_order
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.comparison import Flaw
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, Breakdown, BreakdownKey, Figure, Message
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


#: These can be grouped by like tags, unless a tag has the name.
_SIZES = ("ranks", "gpus", "nodes")


def with_region(run: RunSummary, region: str | None) -> RunSummary:
    try:
        return run._replace(summary=with_efficiency(run.summary, None, None, region))
    except Error as error:
        raise Error(f"{run.name}: {error.cause}", error.advice) from None


def tag_of(run: RunSummary, key: str) -> str | None:
    job = run.summary["job"]
    return job["tags"].get(key, str(job[key]) if key in _SIZES else None)  # type: ignore[literal-required]


def tags_to_use(runs: Sequence[RunSummary], asked: Sequence[str]) -> list[str]:
    """Return the tags to group by: those asked for, which every run must have, and a study's sweeps."""
    for key in asked:
        if lacking := [run.name for run in runs if tag_of(run, key) is None]:
            known = sorted({key for run in runs for key in run.summary["job"]["tags"]})
            if len(lacking) < len(runs):
                raise Error(f"{some_of(lacking)} of the runs lack the tag {key!r}", "leave those out")
            advice = f"they have {some_of(known, 8)}" if known else "record them with --tag KEY=VALUE"
            raise Error(f"no run has the tag {key!r}", advice)
    return list(dict.fromkeys([*asked, *(key for run in runs for key in run.swept)]))


def tags_of(run: RunSummary, by: Sequence[str]) -> dict[str, str]:
    return {key: value for key in by if (value := tag_of(run, key)) is not None}


def tag_order(tags: dict[str, str]) -> list[list[tuple[float, str]]]:
    return list(map(value_order, tags.values()))


def name_of(label: str | None, tags: dict[str, str]) -> str:
    return " ".join(filter(None, [label, *(f"{key}={value}" for key, value in tags.items())]))


def in_order(runs: Sequence[RunSummary], labels: Sequence[str]) -> list[RunSummary]:
    """Put runs with these labels first, in this order. The others are set against the first."""
    places = {label: place for place, label in enumerate(labels)}
    return sorted(runs, key=lambda run: places.get(run.summary["job"]["label"] or "", len(places)))


def groups_of(
    runs: Sequence[RunSummary], by: Sequence[str]
) -> tuple[list[tuple[str, list[RunSummary]]], list[Message]]:
    """Group runs by label, or else by folder, and by tags in the order of their numbers."""
    folders = {PurePath(run.name).parent for run in runs}
    by_folder = len(folders) > 1 and not by and not any(run.summary["job"]["label"] for run in runs)
    names = [
        PurePath(run.name).parent.name if by_folder else run.summary["job"]["label"] or "" for run in runs
    ]
    labels = list(dict.fromkeys(names))
    groups: dict[str, list[RunSummary]] = {}
    for label, run in sorted(
        zip(names, runs, strict=True), key=lambda one: (labels.index(one[0]), tag_order(tags_of(one[1], by)))
    ):
        name = name_of(label if len(labels) > 1 else None, tags_of(run, by))
        groups.setdefault(name or "(no label)", []).append(run)
    if len(groups) < 2:
        raise Error(
            f"the runs all have one {'value of that tag' if by else 'label'}, so there is nothing to compare",
            "give two folders, or group by a tag with --by",
        )
    sizes = [{run.summary["job"]["ranks"] for run in own} for own in groups.values()]
    if all(len(own) == 1 for own in sizes) or not (common := set.intersection(*sizes)):
        return list(groups.items()), []
    kept = [
        (name, [run for run in own if run.summary["job"]["ranks"] == max(common)])
        for name, own in groups.items()
    ]
    message = (
        f"Only the runs on {plural(max(common), 'rank')} are compared. hpcenergy scaling has every size."
    )
    return kept, [Message(code="one_size", message=message)]


def best_trade_offs(costs: Sequence[tuple[float, float] | None]) -> list[bool]:
    """Mark each pair of time and energy that no other is at least as low as in both, and lower in one."""
    known = [one for one in costs if one]
    return [
        one is not None
        and len(known) > 1
        and not any(t <= one[0] and e <= one[1] and (t, e) != one for t, e in known)
        for one in costs
    ]
