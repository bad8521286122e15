"""Groups of repeats against the first: the JSON that ``hpcenergy compare`` prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from hpcenergy.analysis.comparison import comparability, repeats, statistics
from hpcenergy.analysis.comparison.repeats import Cost, RunSummary
from hpcenergy.analysis.comparison.statistics import MIN_RUNS, Repeats
from hpcenergy.analysis.figures import Figure
from hpcenergy.analysis.summary.build import SCHEMA
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural
from hpcenergy.errors import Error

QUANTITIES = ["seconds", "joules", "watts"]

#: With these warnings, a change in energy need not be the program's.
_UNLIKE = {
    "different_work": "the runs differ in work",
    "different_hardware": "the runs differ in hardware",
    "different_parts": "the runs count different parts",
    "different_scope": "the runs differ in scope",
    "different_basis": "the runs differ in how their energy is known",
}
_NO_VERDICT = {
    None: "its energy or the first group's is unknown",
    "too_few_runs": f"it takes {MIN_RUNS} sound runs in each group",
    "unresolved": "the region's energy is unresolved",
    "flawed": "a group has only failed, incomplete or perturbed runs",
}


def _samples(costs: Sequence[Cost]) -> dict[str, Repeats | None]:
    return {
        "seconds": repeats.seconds(costs) if costs else None,
        "joules": repeats.joules(costs),
        "watts": repeats.joules(costs, seconds_power=-1),
    }


def _change(sample: Repeats | None, base: Repeats | None, flawed: bool) -> Figure | None:
    if not (sample and base and (quotient := statistics.ratio(sample, base))):
        return None
    verdict = "flawed" if flawed else statistics.verdict(quotient, min(len(sample.values), len(base.values)))
    return quotient | {key: quotient[key] - 1 for key in ("value", "low", "high")} | {"verdict": verdict}


def _results(groups: Sequence[Sequence[Cost]]) -> list[dict[str, Any]]:
    samples, results = [_samples(costs) for costs in groups], []
    for number, (costs, own) in enumerate(zip(groups, samples, strict=True)):
        result: dict[str, Any] = {"runs": len(costs)}
        for name, sample in own.items():
            result[name] = sample and statistics.median(sample) | {"quartiles": statistics.quartiles(sample)}
        flawed = any(repeats.flaw(one.run) for one in [*costs, *groups[0]])
        result["change"] = (
            {name: _change(own[name], samples[0][name], flawed) for name in QUANTITIES} if number else None
        )
        results.append(result)
    return results


def _outliers(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Judged on whole jobs, since a machine's state is not a region's."""
    if any(run.summary["job"]["begin_epoch_seconds"] is None for run in runs):
        return []
    ordered = sorted(runs, key=lambda run: run.summary["job"]["begin_epoch_seconds"])
    samples = _samples([repeats.cost_of(run, None) for run in ordered])
    places = {
        place
        for sample in (samples["seconds"], samples["joules"])
        if sample and len(sample.values) == len(runs)
        for place in statistics.outlying_blocks(sample.values)
    }
    return [ordered[place] for place in sorted(places)] if 2 * len(places) < len(runs) else []


def _by_region(groups: Sequence[Sequence[RunSummary]]) -> dict[tuple[str, ...], list[list[Cost]]]:
    found: dict[tuple[str, ...], list[list[Cost]]] = {}
    for number, runs in enumerate(groups):
        for run in runs:
            # A kernel and a region may share a path, which is all that a user can name.
            same_path: dict[tuple[str, ...], list[dict[str, Any]]] = {}
            for region in run.summary["regions"]:
                same_path.setdefault(tuple(region["path"]), []).append(region)
            for path, (region, *namesakes) in same_path.items():
                cost = Cost(run, region["seconds"], region["energy"])
                cost = repeats.cost_of(run, "/".join(path)) if namesakes else cost
                found.setdefault(path, [[] for _ in groups])[number].append(cost)
    # A region that only a later group has still belongs under its parent.
    seen = {path: place for place, path in enumerate(found)}
    order = sorted(found, key=lambda path: [seen.get(path[: n + 1], -1) for n in range(len(path))])
    return {path: found[path] for path in order}


def _tables(groups: Sequence[Sequence[RunSummary]], region: str | None) -> list[dict[str, Any]]:
    results = _results([[repeats.cost_of(run, region) for run in runs] for runs in groups])
    by_region = {path: _results(costs) for path, costs in _by_region(groups).items()}
    return [
        result | {"regions": [{"path": list(path)} | rows[number] for path, rows in by_region.items()]}
        for number, result in enumerate(results)
    ]


def compare(
    groups: Sequence[tuple[str, Sequence[RunSummary]]], *, region: str | None = None
) -> dict[str, Any]:
    if len(groups) < 2 or not all(runs for _, runs in groups):
        raise Error("a comparison takes two or more job files, or folders of repeats: compare old/ new/")
    used = [repeats.usable(runs) for _, runs in groups]
    outliers = [_outliers(runs) for runs in used]

    warnings, every = Warnings(), [run for runs in used for run in runs]
    comparability.check_runs(warnings, [run for _, runs in groups for run in runs], every)
    comparability.check_work(warnings, every)
    comparability.check_hardware(warnings, every)
    for (name, _), runs, odd in zip(groups, used, outliers, strict=True):
        comparability.check_repeats(warnings, runs)
        if len(runs) < MIN_RUNS:
            advice = f"A verdict takes {MIN_RUNS} in each group, and 10 are better."
            warnings.add("too_few_runs", "Too few runs to tell a change from noise", name, advice)
        if odd:
            message = f"{len(odd)} of the {plural(len(runs), 'run')} of {name} lie apart from the rest"
            warnings.add("outliers", f"{message}, one after another, as in another machine state")

    odd_ones = {id(run) for odd in outliers for run in odd}
    rest = [[run for run in runs if id(run) not in odd_ones] for runs in used]
    without: Sequence[dict[str, Any] | None] = _tables(rest, region) if odd_ones else [None] * len(groups)
    return {
        "schema": SCHEMA,
        "region": region,
        "groups": [
            {"name": name, "outliers": [PurePath(run.name).name for run in odd]}
            | table
            | {"without_outliers": other}
            for (name, _), odd, table, other in zip(
                groups, outliers, _tables(used, region), without, strict=True
            )
        ],
        "warnings": warnings.as_json(),
    }


def _judge(group: dict[str, Any], limit: float) -> tuple[str, str]:
    changes = [table["change"]["joules"] for table in (group, group["without_outliers"]) if table]
    for change in changes:
        if reason := _NO_VERDICT.get(change and change["verdict"]):
            return "undecided", reason
    told = ", and without outliers ".join(
        f"{one['value']:+.1%} ({one['low']:+.1%} to {one['high']:+.1%})" for one in changes
    )
    told = ("energy" if changes[0]["basis"] == "measured" else "estimated energy") + f" changed by {told}"
    if all(change["low"] > limit for change in changes):
        return "regression", told
    if all(change["high"] <= limit for change in changes):
        return "pass", told
    return "undecided", f"{told}, which may lie on either side of the limit; add runs"


def check(result: dict[str, Any], percent: float) -> dict[str, Any]:
    """Whether energy rose by more than this. Only a range that is wholly within the limit passes."""
    unlike = [_UNLIKE[warning["code"]] for warning in result["warnings"] if warning["code"] in _UNLIKE]
    groups = []
    for group in result["groups"][1:]:
        outcome, reason = ("undecided", unlike[0]) if unlike else _judge(group, percent / 100)
        groups.append({"name": group["name"], "outcome": outcome, "reason": reason})
    worst = max((group["outcome"] for group in groups), key=["pass", "undecided", "regression"].index)
    return {"limit_percent": percent, "outcome": worst, "groups": groups}
