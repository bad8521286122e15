"""Making figures, and all arithmetic on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hpcenergy.model.results.figure import RESOLUTIONS, Basis, Breakdown, BreakdownKey, Figure, Marks, Rate


def joint_basis(bases: Iterable[Basis]) -> Basis:
    """Return the basis of something that rests on all of these."""
    distinct = set(bases)
    return distinct.pop() if len(distinct) == 1 else "mixed"


def joint_marks(figures: Sequence[Marks]) -> Marks:
    """Return the marks of something that rests on all of these figures, which are the weakest of theirs."""
    marks = Marks()
    if bases := [one["basis"] for one in figures if "basis" in one]:
        marks["basis"] = joint_basis(bases)
    if resolutions := [one["resolution"] for one in figures if "resolution" in one]:
        marks["resolution"] = max(resolutions, key=RESOLUTIONS.index)
    return marks


def figure(bounds: Iterable[float], bases: Iterable[Basis] = ()) -> Figure:
    """Make a figure from its value, low and high."""
    value, low, high = bounds
    # Sums of floats can leave a hair below zero, or a bound on the wrong side.
    value = max(float(value), 0.0)
    result = Figure(value=value, low=min(max(float(low), 0.0), value), high=max(float(high), value))
    if bases := set(bases):
        result["basis"] = joint_basis(bases)
    return result


def with_marks(original: Figure, marks: Marks) -> Figure:
    """Return the figure with these marks, in place of any of the same kind."""
    return {**original, **marks}


def add_figures(figures: Sequence[Figure | None], *, skip_unknown: bool = False) -> Figure | None:
    """Add figures, with their ranges. The sum is unknown if any of them is, unless those are skipped."""
    known = [one for one in figures if one]
    if not known or (len(known) < len(figures) and not skip_unknown):
        return None
    sums = map(sum, zip(*((one["value"], one["low"], one["high"]) for one in known), strict=True))
    return with_marks(figure(sums), joint_marks(known))


def scaled(original: Figure, factor: float) -> Figure:
    value, low, high = original["value"] * factor, original["low"] * factor, original["high"] * factor
    return {**original, "value": value, "low": low, "high": high}


def scaled_rate(original: Rate, factor: float) -> Rate:
    high = original["high"] and original["high"] * factor
    return {**original, "value": original["value"] * factor, "low": original["low"] * factor, "high": high}


def inverse(numerator: float, divisor: Figure) -> Rate:
    """Divide a number by a figure. If the figure's range reaches 0, the result has no upper bound."""
    high = numerator / divisor["low"] if divisor["low"] > 0 else None
    value, low = numerator / divisor["value"], numerator / divisor["high"]
    return {"value": value, "low": low, "high": high, **joint_marks([divisor])}


def breakdown(figures: Mapping[BreakdownKey, Figure | None]) -> Breakdown:
    """Make a breakdown, in which what is not given is unknown."""
    get = figures.get
    return Breakdown(
        total=get("total"),
        gpu=get("gpu"),
        cpu=get("cpu"),
        ram=get("ram"),
        combined=get("combined"),
        other=get("other"),
    )
