"""Groups of repeats against the first: what ``hpcenergy compare`` prints."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from statistics import median

import numpy as np

from hpcenergy.analysis.comparison import comparability, factors, grouping, repeats, statistics
from hpcenergy.analysis.comparison.grouping import Configuration
from hpcenergy.analysis.comparison.repeats import Cost, RunSummary, has_work, works
from hpcenergy.analysis.comparison.statistics import MIN_RUNS, Repeats
from hpcenergy.analysis.figures import joint_marks
from hpcenergy.analysis.summary.efficiency import has_mean_power, whole_name
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural
from hpcenergy.errors import Error
from hpcenergy.model.results import SCHEMA
from hpcenergy.model.results.comparison import (
    Change,
    Changes,
    Check,
    Comparison,
    FunctionMedians,
    Group,
    GroupCheck,
    GroupTable,
    KernelMedians,
    Medians,
    Outcome,
    Quantity,
    Rates,
)
from hpcenergy.model.results.figure import Figure, Marks
from hpcenergy.model.results.summary import KernelEntry, RegionEntry


def _repeats(figures: Sequence[Figure | None]) -> Repeats | None:
    known = [one for one in figures if one and one["value"] > 0]
    if not known:
        return None
    values, *bounds = np.array([(one["value"], one["low"], one["high"]) for one in known]).T
    return Repeats(values, np.median(bounds / values, axis=1), marks=joint_marks(known))


def kernel_medians(groups: Sequence[Sequence[RunSummary]]) -> list[list[KernelMedians]]:
    """List the same kernels for each group, ranked by the most energy that they took in any run.

    Kernels are compared per call, since runs that --replay-exit ended make different numbers of calls. One
    run of each version gives a verdict, as its figure already rests on many calls and has its own range.
    """
    found: dict[str, list[list[KernelEntry]]] = {}
    entries = [
        (n, entry) for n, runs in enumerate(groups) for run in runs for entry in run.summary["kernels"]
    ]
    for number, entry in sorted(entries, key=lambda pair: -(pair[1]["share"] or 0)):
        if entry["calls"]:
            found.setdefault(entry["name"], [[] for _ in groups])[number].append(entry)

    tables: list[list[KernelMedians]] = [[] for _ in groups]
    for name, by_group in found.items():
        per_call = [_repeats([entry["joules_per_call"] for entry in own]) for own in by_group]
        for number, (own, runs) in enumerate(zip(by_group, per_call, strict=True)):
            tables[number].append(
                KernelMedians(
                    name=name,
                    runs=len(own),
                    calls=float(np.median([entry["calls"] or 0 for entry in own])) if own else None,
                    joules_per_call=statistics.with_quartiles(runs),
                    change=statistics.change(runs, per_call[0], MIN_RUNS) if number else None,
                )
            )
    return tables


#: A function is compared if it has this part of the energy in any run, and so many samples in one. With
#: fewer, it may well be missing from another run by chance.
_LEAST_SHARE, _LEAST_SAMPLES = 0.005, 5


def function_medians(groups: Sequence[Sequence[RunSummary]]) -> list[list[FunctionMedians]]:
    """List the same functions for each group, with those that changed most first."""
    found: dict[str, list[list[tuple[Cost, float]]]] = {}
    sampled: set[str] = set()
    for number, run in ((number, run) for number, runs in enumerate(groups) for run in runs):
        if not (facts := run.summary["stacks"]) or not (whole := facts["energy"]["total"]):
            return [[] for _ in groups]
        shares: Counter[str] = Counter()
        sampled |= {one["name"] for one in run.summary["functions"] if one["samples"] >= _LEAST_SAMPLES}
        for entry in run.summary["functions"]:
            if entry["function"] and (joules := entry["charged_energy"]["total"]) and joules["value"]:
                shares.update({entry["name"]: joules["value"] / whole["value"]})
        for name, share in shares.items():
            cost = Cost(run, run.summary["job"]["seconds"], facts["energy"], True)
            found.setdefault(name, [[] for _ in groups])[number].append((cost, share))

    def joules_of(own: list[tuple[Cost, float]]) -> Repeats | None:
        """A part has the errors of its whole. Its sampling error is in the scatter of repeats."""
        whole = repeats.joules([cost for cost, _ in own])
        marks = whole and joint_marks([Marks(basis=whole.marks["basis"]), Marks(basis="estimated")])
        return whole and replace(whole.times(np.array([share for _, share in own])), marks=marks or Marks())

    large = (
        name for name, own in found.items() if any(share >= _LEAST_SHARE for one in own for _, share in one)
    )
    by_name = {name: list(map(joules_of, found[name])) for name in large if name in sampled}
    tables: list[list[FunctionMedians]] = [[] for _ in groups]
    flawed = any(repeats.flaw(run) for runs in groups for run in runs)
    for name in sorted(
        by_name, key=lambda name: -np.ptp([np.median(one.values) if one else 0 for one in by_name[name]])
    ):
        for number, runs in enumerate(by_name[name]):
            change = _change(runs, by_name[name][0], flawed) if number else None
            joules_medians = statistics.with_quartiles(runs)
            tables[number].append(
                FunctionMedians(
                    name=name, runs=len(found[name][number]), joules=joules_medians, change=change
                )
            )
    return tables


#: With these warnings, a change in energy need not be the program's.
_UNLIKE = {
    "different_work": "the runs differ in work",
    "different_hardware": "the runs differ in hardware",
    "different_parts": "the runs count different parts",
    "different_scope": "the runs differ in scope",
    "different_basis": "the runs differ in how their energy is known",
}
_NO_VERDICT = {
    "too_few_runs": f"it takes {MIN_RUNS} sound runs in each group",
    "unresolved": "the region's energy is unresolved",
    "flawed": "a group has only failed, incomplete or perturbed runs",
}
#: From best to worst.
_OUTCOMES: list[Outcome] = ["pass", "undecided", "regression"]


def _judge(group: Group, limit: float) -> tuple[Outcome, str]:
    """Judge a group's change in energy, with and without its outliers, and give the reason."""
    changes = []
    for table in filter(None, (group, group["without_outliers"])):
        change = table["change"]["joules"] if table["change"] else None
        if change is None:
            return "undecided", "its energy or the first group's is unknown"
        if change["verdict"] in _NO_VERDICT:
            return "undecided", _NO_VERDICT[change["verdict"]]
        changes.append(change)
    told = ", and without outliers ".join(
        f"{one['value']:+.1%} ({one['low']:+.1%} to {one['high']:+.1%})" for one in changes
    )
    told = ("energy" if changes[0]["basis"] == "measured" else "estimated energy") + f" changed by {told}"
    if all(change["low"] > limit for change in changes):
        return "regression", told
    if all(change["high"] <= limit for change in changes):
        return "pass", told
    return "undecided", f"{told}, which may lie on either side of the limit; add runs"


def check(result: Comparison, percent: float) -> Check:
    """Tell whether energy rose by more than this. Only a range that is wholly within the limit passes."""
    unlike = [_UNLIKE[warning["code"]] for warning in result["warnings"] if warning["code"] in _UNLIKE]
    groups = []
    for group in (one for one in result["groups"] if one["against"] is not None):
        outcome: Outcome
        outcome, reason = ("undecided", unlike[0]) if unlike else _judge(group, percent / 100)
        groups.append(GroupCheck(name=group["name"], outcome=outcome, reason=reason))
    worst = max((one["outcome"] for one in groups), key=_OUTCOMES.index)
    return Check(limit_percent=percent, outcome=worst, groups=groups)


def _quantities(costs: Sequence[Cost], per_work: bool) -> dict[Quantity, Repeats | None]:
    seconds, joules, metered = repeats.seconds(costs), repeats.joules(costs), repeats.metered(costs)
    watts = joules and joules.times(1 / repeats.seconds(metered).values)
    if per_work:
        seconds, joules = seconds.times(1 / works(costs)), joules and joules.times(1 / works(metered))
    return {
        "seconds": seconds if costs else None,
        "joules": joules,
        "watts": watts if all(one.has_power for one in costs) else None,
    }


def _change(runs: Repeats | None, base: Repeats | None, flawed: bool) -> Change | None:
    change = statistics.change(runs, base)
    return {**change, "verdict": "flawed"} if change and flawed else change


def _medians(groups: Sequence[Sequence[Cost]], per_work: bool = False) -> list[Medians]:
    """Return each group's medians, with their changes from the first group's."""
    quantities, results = [_quantities(costs, per_work) for costs in groups], []
    for number, (costs, own) in enumerate(zip(groups, quantities, strict=True)):
        changes = None
        if number:
            flawed = any(repeats.flaw(one.run) for one in [*costs, *groups[0]])
            is_partial = any(repeats.is_partial(one.run) for one in [*costs, *groups[0]])
            seconds, joules, watts = (
                _change(runs, quantities[0][name], flawed or (is_partial and name != "seconds"))
                for name, runs in own.items()
            )
            changes = Changes(seconds=seconds, joules=joules, watts=watts)
        time, energy, power = map(statistics.with_quartiles, own.values())
        results.append(Medians(runs=len(costs), seconds=time, joules=energy, watts=power, change=changes))
    return results


def _rates(groups: Sequence[Sequence[Cost]]) -> Sequence[Rates | None]:
    runs = [one.run for costs in groups for one in costs]
    is_timed = all(one.seconds > 0 for costs in groups for one in costs) and all(groups)
    if not (is_timed and has_work(runs)):
        return [None] * len(groups)

    speeds = [repeats.seconds(costs).into(works(costs)) for costs in groups]
    efficiencies = [
        joules.into(1000 * works(repeats.metered(costs)))
        if (joules := repeats.joules(costs)) and joules.values.all()
        else None
        for costs in groups
    ]
    flawed, is_partial = any(map(repeats.flaw, runs)), any(map(repeats.is_partial, runs))
    return [
        Rates(
            unit=repeats.unit_of(runs[0]),
            per_second={**statistics.median(speed), "quartiles": statistics.quartiles(speed)},
            per_kilojoule=statistics.with_quartiles(efficiency),
            per_second_change=_change(speed, speeds[0], flawed) if number else None,
            per_kilojoule_change=_change(efficiency, efficiencies[0], flawed or is_partial)
            if number
            else None,
        )
        for number, (speed, efficiency) in enumerate(zip(speeds, efficiencies, strict=True))
    ]


def _outliers(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Find runs in a row that lie far from the rest. Whole jobs are judged, as a machine's state is."""
    if any(run.summary["job"]["begin_epoch_seconds"] is None for run in runs):
        return []
    ordered = sorted(runs, key=lambda run: run.summary["job"]["begin_epoch_seconds"] or 0)
    costs = [repeats.cost_of(run, None) for run in ordered]
    places = {
        place
        for quantity in (repeats.seconds(costs), repeats.joules(costs))
        if quantity and len(quantity.values) == len(runs)
        for place in statistics.outlying_blocks(quantity.values)
    }
    return [ordered[place] for place in sorted(places)] if 2 * len(places) < len(runs) else []


def _by_region(groups: Sequence[Sequence[RunSummary]]) -> dict[tuple[str, ...], list[list[Cost]]]:
    """Return each path's costs in each group, parents first."""
    found: dict[tuple[str, ...], list[list[Cost]]] = {}
    for number, runs in enumerate(groups):
        for run in runs:
            # A kernel and a region may share a path, which is all that a user can name.
            same_path: dict[tuple[str, ...], list[RegionEntry]] = {}
            for region in run.summary["regions"]:
                same_path.setdefault(tuple(region["path"]), []).append(region)
            for path, (region, *namesakes) in same_path.items():
                cost = Cost(run, region["seconds"], region["energy"], has_mean_power(region))
                cost = repeats.cost_of(run, "/".join(path)) if namesakes else cost
                found.setdefault(path, [[] for _ in groups])[number].append(cost)
    # A region that only a later group has still belongs under its parent.
    seen = {path: place for place, path in enumerate(found)}
    order = sorted(found, key=lambda path: [seen.get(path[: n + 1], -1) for n in range(len(path))])
    return {path: found[path] for path in order}


def _largest(costs: dict[tuple[str, ...], list[list[Cost]]], count: int) -> set[tuple[str, ...]]:
    """Return the paths that are among the largest in any group."""

    def size(group: int, path: tuple[str, ...]) -> float:
        own = costs[path][group]
        joules = [total["value"] for one in own if (total := one.energy["total"]) and one.seconds > 0]
        return median(joules or [one.seconds for one in own] or [0])

    groups = range(len(next(iter(costs.values()), [])))
    return {path for group in groups for path in heapq.nlargest(count, costs, partial(size, group))}


def _differ_in_work(groups: Sequence[Sequence[RunSummary]]) -> bool:
    runs = [run for own in groups for run in own]
    return has_work(runs) and not comparability.same_work(runs)


def _tables(groups: Sequence[Sequence[RunSummary]], region: str | None, most: int | None) -> list[GroupTable]:
    of_jobs = [[repeats.cost_of(run, region) for run in runs] for runs in groups]
    whole, rates = _medians(of_jobs), _rates(of_jobs)
    per_work = _medians(of_jobs, True) if _differ_in_work(groups) else [None] * len(groups)
    found, kernels, functions = _by_region(groups), kernel_medians(groups), function_medians(groups)
    wanted = found if most is None else _largest(found, most)
    by_region = {
        path: _medians(costs)
        if path in wanted
        else [Medians(runs=len(own), seconds=None, joules=None, watts=None, change=None) for own in costs]
        for path, costs in found.items()
    }
    return [
        {
            **medians,
            "efficiency": rates[number],
            "per_unit_of_work": per_work[number],
            "regions": [{"path": list(path), **rows[number]} for path, rows in by_region.items()],
            "kernels": kernels[number],
            "functions": functions[number],
        }
        for number, medians in enumerate(whole)
    ]


def _of_the_same_ranks(one: Configuration, candidates: Sequence[Configuration]) -> Configuration | None:
    return next((other for other in candidates if other.ranks == one.ranks), None)


def _first_of_another_series(one: Configuration, candidates: Sequence[Configuration]) -> Configuration | None:
    return candidates[0] if candidates[0].series != one.series else None


def _panels(found: Sequence[Configuration], warnings: Warnings) -> list[list[Configuration]]:
    """Return lists of configurations, in each of which the first is what the others are set against.

    Those of later folders go against their like in the first folder. In one folder, they go against the first
    of their size. Unlike sizes are compared only for a folder in which none has a partner.
    """
    firsts, *others = grouping.grouped(found, lambda one: one.source)
    bases: dict[Configuration, Configuration | None] = {}
    for own in others or [firsts]:
        for choose in (grouping.base_of, _of_the_same_ranks, _first_of_another_series):
            bases |= {one: choose(one, firsts) for one in own}
            if any(bases[one] not in (None, one) for one in own):
                break
    panels = [[base, *(one for one in bases if bases[one] is base and one is not base)] for base in firsts]
    if not (panels := [panel for panel in panels if panel[1:]]):
        raise Error(
            "the runs all have one label, program and set of tags, so there is nothing to compare",
            "give two folders, group by a tag with --by, or use hpcenergy scaling",
        )
    for one in (one for one in found if not any(one in panel for panel in panels)):
        place = f"{grouping.name_of(*one.series)} on {grouping.size_name(*one.size)}".strip()
        warnings.add("no_partner", "Runs with no like runs to be compared with are left out", place)
    return sorted(panels, key=lambda panel: (not panel[0].gpus, panel[0].size))


def _names(one: Configuration, found: Sequence[Configuration]) -> tuple[str, str]:
    """Name a group by what tells it from the others, in full and in short."""
    own = [other for other in found if other.source == one.source]
    label = (one.label or "(no label)") if len({other.label for other in own}) > 1 else None
    has_sizes = len({other.series for other in found}) < len(found)
    size = f"on {grouping.size_name(*one.size)}" if has_sizes else None
    sources = one.source, grouping.short_paths(other.source for other in found)[one.source]
    full, short = (grouping.name_of(source, label, one.tags, one.version, size) for source in sources)
    return full or "(no label)", short or "(no label)"


def _groups(
    panel: Sequence[Configuration],
    names: Sequence[tuple[str, str]],
    first: int,
    region: str | None,
    most: int | None,
    warnings: Warnings,
) -> list[Group]:
    """Compare configurations with the first of them, which is to have the index ``first``."""
    used = [one.runs for one in panel]
    outliers, every = [_outliers(runs) for runs in used], [run for runs in used for run in runs]
    comparability.check_work(warnings, every)
    comparability.check_hardware(warnings, every)
    for (_, name), runs, odd in zip(names, used, outliers, strict=True):
        comparability.check_repeats(warnings, runs)
        if len(runs) < MIN_RUNS:
            advice = f"A verdict takes {MIN_RUNS} in each group, and 10 are better."
            warnings.add("too_few_runs", "Too few runs to tell a change from noise", name, advice)
        if odd:
            message = f"{len(odd)} of the {plural(len(runs), 'run')} of {name} differ strongly from the rest"
            warnings.add("outliers", f"{message}, one after another, as if the machine's state had changed")

    def ranked_by(runs: list[RunSummary]) -> list[Repeats | None]:
        is_flawed = any(repeats.flaw(run) or repeats.is_partial(run) for run in runs)
        if is_flawed or not (has_work(every) or comparability.same_work(every)):
            return [None, None]
        own = _quantities([repeats.cost_of(run, region) for run in runs], _differ_in_work(used))
        return [own["seconds"], own["joules"]]

    odd_ones = {id(run) for odd in outliers for run in odd}
    rest = [[run for run in runs if id(run) not in odd_ones] for runs in used]
    without = _tables(rest, region, most) if odd_ones else None
    tables, judged = _tables(used, region, most), repeats.trade_offs(list(map(ranked_by, used)))
    return [
        {
            "name": names[n][0],
            "display_name": names[n][1],
            **one.entry(tables[n]["joules"]),
            **judged[n],
            **tables[n],
            "against": first if n else None,
            "differences": factors.differences(used[0], used[n]) if n else [],
            "outliers": [PurePath(run.name).name for run in outliers[n]],
            "without_outliers": without[n] if without else None,
        }
        for n, one in enumerate(panel)
    ]


def compare(
    given: Sequence[tuple[str, Sequence[RunSummary]]],
    *,
    by: Sequence[str] = (),
    region: str | None = None,
    fail_above: float | None = None,
    most_regions: int | None = None,
) -> Comparison:
    """Compare named sets of runs with the first, size by size.

    One set, or any with ``by``, is divided by its own factors. ``fail_above`` is the percent that energy may
    rise by. With ``most_regions``, only so many of the largest get figures, which is all that a table shows.
    """
    warnings, are_groups = Warnings(), len(given) > 1 and not by
    runs = [run._replace(folder=name) if are_groups else run for name, own in given for run in own]
    if len(runs) < 2:
        raise Error(
            "a comparison takes two or more job files, or folders of repeats",
            "write it like: compare old/ new/",
        )
    if not (by or any(run.summary["job"]["label"] for run in runs)):
        are_groups = len({run.folder for run in runs}) > 1
    # A run that failed may not have reached its size, so it is left out before the sizes are told apart.
    series = grouping.grouped(
        runs, lambda run: (run.folder, run.summary["job"]["label"], str(run.summary["job"]["tags"]))
    )
    found = grouping.configurations(
        [run for own in series for run in repeats.usable(own)], by, warnings, are_groups
    )
    panels = _panels(found, warnings)
    used = [run for panel in panels for one in panel for run in one.runs]
    comparability.check_runs(warnings, runs, used)
    groups: list[Group] = []
    for panel in panels:
        groups += _groups(
            panel, [_names(one, found) for one in panel], len(groups), region, most_regions, warnings
        )
    result = Comparison(
        schema=SCHEMA,
        region=whole_name([run.summary for run in used], region),
        groups=groups,
        warnings=[*comparability.messages(runs, used), *warnings.as_json()],
        check=None,
    )
    return result if fail_above is None else {**result, "check": check(result, fail_above)}
