"""Power as constant watts, plus an energy for each flop and each byte."""

from __future__ import annotations

import itertools

import numpy as np

from hpcenergy.model.recording import Floats
from hpcenergy.model.results.roofline import PowerFit

#: With one left out, more remain than there are terms.
LEAST_POINTS = 5
#: Beyond this, the points cannot tell the terms apart.
_MOST_CONDITION = 300.0


def _non_negative(design: Floats) -> Floats:
    """Find the terms, none below 0, that minimise ``design @ terms - 1``. Three allow trying each subset."""
    candidates = [np.zeros(3)]
    for free in itertools.product([False, True], repeat=3):
        if any(free):
            terms = np.zeros(3)
            terms[list(free)] = np.linalg.lstsq(design[:, list(free)], np.ones(len(design)), rcond=None)[0]
            candidates += [terms] if (terms >= 0).all() else []
    return min(candidates, key=lambda terms: float(np.square(design @ terms - 1).sum()))


def fit_power(gflops: Floats, gbytes: Floats, watts: Floats) -> PowerFit | None:
    """Fit power to the rates of flops and bytes, or return None if the points do not settle all terms.

    Errors are relative, so that a point of low power weighs as much as any.
    """
    if len(watts) < LEAST_POINTS:
        return None
    design = np.column_stack([np.ones(len(watts)), gflops, gbytes]) / watts[:, None]
    sizes = np.linalg.norm(design, axis=0)
    if not sizes.all():
        return None
    design /= sizes
    singular = np.linalg.svd(design, compute_uv=False)
    if singular[0] > _MOST_CONDITION * singular[-1]:
        return None
    terms = _non_negative(design)
    unseen = np.abs([row @ _non_negative(np.delete(design, n, axis=0)) - 1 for n, row in enumerate(design)])
    constant, per_gflop, per_gbyte = (terms / sizes).tolist()
    return {
        "constant_watts": constant,
        "pj_per_flop": per_gflop * 1e3,
        "pj_per_byte": per_gbyte * 1e3,
        "points": len(watts),
        "residual": float(np.sqrt(np.square(design @ terms - 1).mean())),
        "unseen_error_typical": float(np.median(unseen)),
        "unseen_error_worst": float(unseen.max()),
    }


def predicted_watts(fitted: PowerFit, gflops: float, gbytes: float) -> float:
    dynamic = (fitted["pj_per_flop"] * gflops + fitted["pj_per_byte"] * gbytes) / 1e3
    return float(fitted["constant_watts"] + dynamic)
