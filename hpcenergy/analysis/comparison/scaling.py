"""Configurations side by side: the JSON that ``hpcenergy scaling`` prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.comparison import comparability, repeats, statistics
from hpcenergy.analysis.comparison.repeats import Cost, RunSummary, unit_of, work_of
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
    label: str | None
    tags: dict[str, str]
    gpus: int
    ranks: int
    costs: list[Cost]
    mode: Mode = "strong"

    @property
    def size(self) -> int:
        return self.gpus or self.ranks or 1

    @property
    def runs(self) -> list[RunSummary]:
        return [one.run for one in self.costs]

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
            return amounts.times(1 / np.array([work_of(one.run) for one in costs], float))
        return amounts.times(1 / self.size) if self.mode == "weak" else amounts


def _has_work(points: Sequence[_Point]) -> bool:
    runs = [run for point in points for run in point.runs]
    return all(map(work_of, runs)) and len(set(map(unit_of, runs))) == 1


def _points(runs: Sequence[RunSummary], region: str | None, by: Sequence[str]) -> list[_Point]:
    found: dict[tuple[str | None, tuple[tuple[str, str], ...], int, int], list[RunSummary]] = {}
    for run in runs:
        job, tags = run.summary["job"], tuple(repeats.tags_of(run, by).items())
        found.setdefault((job["label"] or None, tags, job["gpus"], job["ranks"]), []).append(run)
    points, errors = [], []
    for (label, pairs, gpus, ranks), group in found.items():
        try:
            costs = [repeats.cost_of(run, region) for run in repeats.usable(group)]
            points.append(_Point(label, dict(pairs), gpus, ranks, costs))
        except Error as error:
            # A run that died before the region must not cost the others their table.
            if not all(map(repeats.flaw, group)):
                raise
            errors.append(error)
    if not points:
        raise errors[0] if errors else Error("there are no runs", "give job files, or a folder of them")
    labels = list(dict.fromkeys(point.label for point in points))
    return sorted(
        points,
        key=lambda one: (
            labels.index(one.label),
            repeats.tag_order(one.tags),
            not one.gpus,
            one.gpus,
            one.ranks,
        ),
    )


def _mode(series: Sequence[_Point], weak: bool | None, warnings: Warnings) -> Mode:
    runs = [run for point in series for run in point.runs]
    if not _has_work(series) or len({point.size for point in series}) == 1:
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
        warnings.add("scaling_mode", message, series[0].label or "", advice)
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


def _row(point: _Point, base: _Point, by_work: bool) -> Point:
    speedup, first = _speedup(point, base, by_work), point.runs[0]
    has_work = _has_work([point])
    has_rate = has_work and not point.flaw
    watts, delay = repeats.median_breakdown(point.costs, -1), repeats.joules(point.costs, seconds_power=1)
    # Scope node also counts the GPUs that the job left idle.
    counted = {
        job_key(one["node"], one["id"])
        for one in first.summary["sensors"]
        if one["domain"] == "gpu" and one["counted"]
    }
    gpus = max(len(counted), point.gpus)
    return {
        "label": point.label,
        "tags": point.tags,
        "against": None,
        "seconds_change": None,
        "joules_change": None,
        "best_trade_off": False,
        "gpus": point.gpus,
        "ranks": point.ranks,
        "nodes": first.summary["job"]["nodes"],
        "runs": len(point.costs),
        "files": [run.name for run in point.runs],
        "flaw": point.flaw,
        "warnings": comparability.codes(point.runs),
        "mode": point.mode,
        "baseline": {"gpus": base.gpus, "ranks": base.ranks},
        "work": float(np.median([work_of(run) or 0 for run in point.runs])) if has_work else None,
        "unit": unit_of(first) if has_work else None,
        "seconds": statistics.median(repeats.seconds(point.costs)),
        "energy": repeats.median_breakdown(point.costs, whole=True),
        "job_share": repeats.median_breakdown(point.costs)
        if any(repeats.of_the_job(one) is not one for one in point.costs)
        else None,
        "watts": watts,
        "gpus_counted": gpus,
        "watts_per_gpu": scaled(watts["gpu"], 1 / gpus) if watts["gpu"] and gpus else None,
        "energy_delay": statistics.median(delay) if delay else None,
        "speedup": speedup,
        "parallel_efficiency": scaled(speedup, base.size / point.size) if speedup else None,
        "per_second": _rate(1, point.unit_cost(True)) if has_rate else None,
        "per_kilojoule": _rate(1000, point.unit_cost(True, energy=True)) if has_rate else None,
    }


def _can_be_ranked(sound: Sequence[_Point]) -> bool:
    """Without one measure of work, only jobs of the same work or of the same share can be ranked."""
    if _has_work(sound):
        return True
    is_same = comparability.same_work([run for point in sound for run in point.runs])
    return is_same and len({bool(point.gpus) for point in sound if point.mode == "weak"}) <= 1


def _set_against_each_other(points: Sequence[_Point], rows: list[Point]) -> None:
    sound = [point for point in points if not point.flaw]
    if not _can_be_ranked(sound):
        return
    by_work, firsts = _has_work(sound), dict[tuple[int, int], int]()
    unit_costs = [
        [None if one.flaw else one.unit_cost(by_work, energy) for energy in (False, True)] for one in points
    ]
    costs = [
        (float(np.median(t.values)), float(np.median(e.values))) if t and e else None for t, e in unit_costs
    ]
    for number, (point, row, is_best) in enumerate(
        zip(points, rows, repeats.best_trade_offs(costs), strict=True)
    ):
        row["best_trade_off"] = is_best
        if not point.flaw and (first := firsts.setdefault((point.gpus, point.ranks), number)) != number:
            row["against"] = first
            row["seconds_change"], row["joules_change"] = map(
                statistics.change, unit_costs[number], unit_costs[first]
            )


def _leader(points: Sequence[_Point], energy: bool) -> Leader | None:
    sound = [point for point in points if not point.flaw]
    by_work = _has_work(sound)
    if not _can_be_ranked(sound):
        return None
    unit_costs = {
        points.index(point): unit_cost for point in sound if (unit_cost := point.unit_cost(by_work, energy))
    }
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
    """Tabulate runs by label, by the tags in ``by``, and by size.

    ``weak`` says whether the work grows with the GPUs or ranks, for runs that do not give theirs.
    """
    points, warnings = _points(runs, region, by), Warnings()
    used = [run for point in points for run in point.runs]
    comparability.check_runs(warnings, runs, used)

    # A GPU and a core are no common measure, so a label's CPU-only rows have a baseline of their own.
    every_series: dict[tuple[str, bool], list[_Point]] = {}
    for point in points:
        every_series.setdefault((repeats.name_of(point.label, point.tags), bool(point.gpus)), []).append(
            point
        )
        comparability.check_repeats(warnings, point.runs)
    rows, bases = [], []
    for series in every_series.values():
        sound = [point for point in series if not point.flaw] or series
        mode = _mode(sound, weak, warnings)
        bases.append(sound[0].runs[0])
        for point in series:
            point.mode = mode
            rows.append(_row(point, sound[0], _has_work(sound)))
    _set_against_each_other(points, rows)
    comparability.check_work(warnings, bases)
    for has_gpus in (True, False):
        comparability.check_hardware(
            warnings, [run for point in points if bool(point.gpus) == has_gpus for run in point.runs]
        )
    if any(len(point.costs) < MIN_RUNS for point in points):
        message = f"With fewer than {MIN_RUNS} runs of a configuration, its run-to-run noise is unknown"
        warnings.add("too_few_runs", message, advice="The range of a single run covers only its measurement.")
    return {
        "schema": SCHEMA,
        "region": whole_name([run.summary for run in used], region),
        "points": rows,
        "fastest": _leader(points, energy=False),
        "most_frugal": _leader(points, energy=True),
        "warnings": [*comparability.messages(runs, used), *warnings.as_json()],
    }
