"""Configurations side by side: the JSON that ``hpcenergy scaling`` prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.comparison import comparability, factors, grouping, repeats, statistics
from hpcenergy.analysis.comparison.repeats import Cost, RunSummary, has_work, unit_of, work_of
from hpcenergy.analysis.comparison.statistics import MIN_RUNS, Repeats
from hpcenergy.analysis.figures import figure, inverse, scaled
from hpcenergy.analysis.summary.efficiency import whole_name
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.errors import Error
from hpcenergy.model.results import SCHEMA
from hpcenergy.model.results.comparison import Flaw, Leader, LeaderVerdict, Mode, Point, Scaling
from hpcenergy.model.results.figure import Figure, Rate
from hpcenergy.model.sensor import job_key

#: Meshes seldom divide evenly, so the work of a GPU or rank may vary by this factor in weak scaling.
_WEAK_WITHIN = 1.1
#: What keeps a lead from being clear, the gravest first.
_DOUBTS: list[LeaderVerdict] = ["unresolved", "too_few_runs", "indistinguishable"]


@dataclass(eq=False)
class _Point:
    of: grouping.Configuration
    costs: list[Cost]
    mode: Mode = "strong"

    @property
    def size(self) -> int:
        return self.of.gpus or self.of.ranks or 1

    @property
    def runs(self) -> list[RunSummary]:
        return self.of.runs

    @property
    def flaw(self) -> Flaw | None:
        return repeats.flaw(self.runs[0])

    @property
    def is_partial(self) -> bool:
        return any(map(repeats.is_partial, self.runs))

    def unit_cost(self, by_work: bool, energy: bool = False) -> Repeats | None:
        """Return the seconds or joules per unit of work, or else per job (per GPU or rank if weak)."""
        if energy and self.is_partial:
            return None
        costs = repeats.metered(self.costs) if energy else self.costs
        amounts = repeats.joules(costs) if energy else repeats.seconds(costs)
        if amounts is None or amounts.values.min() <= 0:
            return None
        if by_work:
            return amounts.times(1 / repeats.works(costs))
        return amounts.times(1 / self.size) if self.mode == "weak" else amounts


def _runs(points: Sequence[_Point]) -> list[RunSummary]:
    return [run for point in points for run in point.runs]


def _points(configurations: Sequence[grouping.Configuration], region: str | None) -> list[_Point]:
    points, errors = [], []
    for one in configurations:
        try:
            points.append(_Point(one, [repeats.cost_of(run, region) for run in one.runs]))
        except Error as error:
            # A run that died before the region must not cost the others their table.
            if not all(map(repeats.flaw, one.runs)):
                raise
            errors.append(error)
    if not points:
        raise errors[0] if errors else Error("there are no runs", "give job files, or a folder of them")
    return points


def _mode(series: Sequence[_Point], weak: bool | None, warnings: Warnings) -> Mode:
    runs = _runs(series)
    if not has_work(runs) or len({point.size for point in series}) == 1:
        comparability.check_work(warnings, runs)
        return "weak" if weak else "strong"
    shares = [(work_of(run) or 0) / point.size for point in series for run in point.runs]
    mode: Mode = "weak" if max(shares) <= _WEAK_WITHIN * min(shares) else "mixed"
    mode = "strong" if comparability.same_work(runs) else mode
    if mode == "mixed":
        comparability.check_work(warnings, runs)
    if weak is not None and mode != ("weak" if weak else "strong"):
        message = f"The runs' work is not that of {'weak' if weak else 'strong'} scaling"
        advice = "The figures follow the work, which is that of a whole job."
        warnings.add("scaling_mode", message, series[0].of.label or "", advice)
    return mode


def _rate(amount: float, unit_cost: Repeats | None) -> Rate | None:
    if unit_cost is None:
        return None
    # The median of rates, which for an even count is not the inverse of the median cost.
    bounds = inverse(amount, statistics.median(unit_cost))
    return {**bounds, "value": float(np.median(amount / unit_cost.values))}


def _speedup(point: _Point, base: _Point, by_work: bool) -> Figure | None:
    if point.flaw:
        return None
    if point is base:
        return figure([1.0] * 3)
    before, after = base.unit_cost(by_work), point.unit_cost(by_work)
    return statistics.ratio(before, after) if before and after else None


def _row(point: _Point, base: _Point, by_work: bool, folder: str) -> Point:
    speedup, first = _speedup(point, base, by_work), point.runs[0]
    gives_work = has_work(point.runs)
    has_rate = gives_work and not point.flaw
    watts, delay = repeats.median_breakdown(point.costs, -1), repeats.joules(point.costs, seconds_power=1)
    # Scope node also counts the GPUs that the job left idle.
    counted = {
        job_key(one["node"], one["id"])
        for one in first.summary["sensors"]
        if one["domain"] == "gpu" and one["counted"]
    }
    gpus = max(len(counted), point.of.gpus)
    own = repeats.median_breakdown(point.costs)
    return {
        "folder": folder or None,
        "label": point.of.label,
        "tags": point.of.tags,
        "version": point.of.version or None,
        **point.of.entry(own["total"]),
        "seconds_change": None,
        "joules_change": None,
        "per_unit_of_work": None,
        "nodes": first.summary["job"]["nodes"],
        "runs": len(point.costs),
        "flaw": point.flaw,
        "mode": point.mode,
        "baseline": {"gpus": base.of.gpus, "ranks": base.of.ranks},
        "work": float(np.median([work_of(run) or 0 for run in point.runs])) if gives_work else None,
        "unit": unit_of(first) if gives_work else None,
        "seconds": statistics.median(repeats.seconds(point.costs)),
        "energy": repeats.median_breakdown(point.costs, whole=True),
        "job_share": own if any(repeats.of_the_job(one) is not one for one in point.costs) else None,
        "watts": watts,
        "gpus_counted": gpus,
        "watts_per_gpu": scaled(watts["gpu"], 1 / gpus) if watts["gpu"] and gpus else None,
        "energy_delay": statistics.median(delay) if delay else None,
        "speedup": speedup,
        "parallel_efficiency": scaled(speedup, base.size / point.size) if speedup else None,
        "per_second": _rate(1, point.unit_cost(True)) if has_rate else None,
        "per_kilojoule": _rate(1000, point.unit_cost(True, energy=True)) if has_rate else None,
    }


def _unit_costs(points: Sequence[_Point]) -> list[list[Repeats | None]]:
    """Return the time and the energy by which each point is ranked.

    Without one measure of work, only jobs of the same work or of the same share can be ranked.
    """
    sound = [point for point in points if not point.flaw]
    by_work, kinds = has_work(_runs(sound)), {bool(point.of.gpus) for point in sound if point.mode == "weak"}
    is_ranked = by_work or (comparability.same_work(_runs(sound)) and len(kinds) <= 1)
    return [
        [one.unit_cost(by_work, energy) if is_ranked and not one.flaw else None for energy in (False, True)]
        for one in points
    ]


def _set_against_each_other(
    points: Sequence[_Point], costs: list[list[Repeats | None]], rows: list[Point]
) -> None:
    ranked = {point.of: number for number, point in enumerate(points) if costs[number][0]}
    sound = [points[number] for number in ranked.values()]
    work_differs = not comparability.same_work(_runs(sound)) or any(one.mode == "weak" for one in sound)
    for point, row, (seconds, joules), judged in zip(
        points, rows, costs, repeats.trade_offs(costs), strict=True
    ):
        row["best_trade_off"], row["beaten"] = judged["best_trade_off"], judged["beaten"]
        if not seconds:
            continue
        if work_differs:
            row["per_unit_of_work"] = {
                "seconds": statistics.median(seconds),
                "joules": statistics.median(joules) if joules else None,
            }
        if base := grouping.base_of(point.of, list(ranked)[: list(ranked).index(point.of)]):
            row["against"], row["differences"] = ranked[base], factors.differences(base.runs, point.runs)
            row["seconds_change"], row["joules_change"] = map(
                statistics.change, (seconds, joules), costs[ranked[base]]
            )


def _leader(costs: Sequence[Repeats | None]) -> Leader | None:
    unit_costs = {number: cost for number, cost in enumerate(costs) if cost}
    if len(unit_costs) < 2:
        return None
    best = min(unit_costs, key=lambda n: float(np.median(unit_costs[n].values)))
    tied, verdicts = [], set()
    for number, unit_cost in unit_costs.items():
        if number != best and (quotient := statistics.ratio(unit_cost, unit_costs[best])):
            fewest = min(len(unit_cost.values), len(unit_costs[best].values))
            verdicts.add(statistics.verdict(quotient, fewest))
            tied += [number] if statistics.verdict(quotient, MIN_RUNS) != "higher" else []
    return Leader(
        point=best, verdict=next((doubt for doubt in _DOUBTS if doubt in verdicts), "clear"), tied_with=tied
    )


def scaling(
    runs: Sequence[RunSummary], *, region: str | None = None, weak: bool | None = None, by: Sequence[str] = ()
) -> Scaling:
    """Tabulate runs by series, which also go by the tags in ``by``, and by size.

    ``weak`` says whether the work grows with the GPUs or ranks, for runs that do not give theirs.
    """
    warnings = Warnings()
    points = _points(grouping.configurations(runs, by, warnings), region)
    used, folders = _runs(points), grouping.short_paths(point.of.source for point in points)
    comparability.check_runs(warnings, runs, used)
    for point in points:
        comparability.check_repeats(warnings, point.runs)
    rows = []
    # A GPU and a core are no common measure, so a series' CPU-only rows have a baseline of their own.
    for series in grouping.grouped(points, lambda point: (point.of.series, bool(point.of.gpus))):
        sound = [point for point in series if not point.flaw] or series
        mode = _mode(sound, weak, warnings)
        for point in series:
            point.mode = mode
            rows.append(_row(point, sound[0], has_work(_runs(sound)), folders[point.of.source]))
    costs = _unit_costs(points)
    _set_against_each_other(points, costs, rows)
    if not has_work(used):
        comparability.check_work(warnings, used)
    for alike in grouping.grouped(points, lambda point: bool(point.of.gpus)):
        comparability.check_hardware(warnings, _runs(alike))
    if any(len(point.costs) < MIN_RUNS for point in points):
        message = f"With fewer than {MIN_RUNS} runs of a configuration, its run-to-run noise is unknown"
        warnings.add("too_few_runs", message, advice="The range of a single run covers only its measurement.")
    return {
        "schema": SCHEMA,
        "region": whole_name([run.summary for run in used], region),
        "points": rows,
        "fastest": _leader([seconds for seconds, _ in costs]),
        "most_frugal": _leader([joules for _, joules in costs]),
        "warnings": [*comparability.messages(runs, used), *warnings.as_json()],
    }
