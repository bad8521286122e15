"""A job's energy as a paper or an allocation report asks for it."""

from __future__ import annotations

from hpcenergy.analysis.figures import figure, scaled
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.setup import BEFORE_THE_JOB
from hpcenergy.model.factors import Factors
from hpcenergy.model.results.figure import DOMAINS, Basis, Breakdown
from hpcenergy.model.results.footprint import AboveIdle, Footprint

JOULES_PER_KWH = 3.6e6


def left_out(totals: NodeResult, scope: str, is_partial: bool) -> list[str]:
    """Name the parts of the nodes that the total lacks."""
    counted = [one for one in totals.sensors if one["counted"]]
    kinds = {part.partition(":")[0] for one in counted for part in one["covers"]}
    if (
        {one["node"] for one in counted}
        == {one["node"] for one in counted if one["domain"] == "node"}
        != set()
    ):
        return []
    parts = [name for kind, name in (("cpu", "the CPU packages"), ("ram", "the RAM")) if kind not in kinds]
    in_total = {one["id"] for one in counted}
    if scope == "job" and any(one["domain"] == "gpu" and one["id"] not in in_total for one in totals.sensors):
        parts.append("the GPUs that the job did not use")
    return [
        *parts,
        *["hardware that could not be read"] * is_partial,
        "the rest of each node (fans, disks, network, power supplies)",
    ]


def footprint(energy: Breakdown, factors: Factors, lacking: list[str]) -> Footprint | None:
    """Without a PUE, the emissions and the cost are those of the counted energy alone."""
    if not (total := energy["total"]):
        return None
    kwh = scaled(total, 1 / JOULES_PER_KWH)
    facility = scaled(kwh, factors["pue"]) if "pue" in factors else None
    return Footprint(
        kwh=kwh,
        facility_kwh=facility,
        co2e_grams=scaled(facility or kwh, factors["carbon"]) if "carbon" in factors else None,
        cost=scaled(facility or kwh, factors["price"]) if "price" in factors else None,
        pue=factors.get("pue"),
        carbon=factors.get("carbon"),
        price=factors.get("price"),
        left_out=lacking,
    )


def above_idle(totals: NodeResult) -> list[AboveIdle]:
    """List the domains in which the idle power of every counted sensor is known."""
    entries = []
    for domain in (domain for domain in DOMAINS if None not in totals.setup.idle_methods.get(domain, {None})):
        own, idle = totals.domains[domain], totals.setup.idle_joules[domain]
        methods = sorted(filter(None, totals.setup.idle_methods[domain]))
        bases: set[Basis] = {"measured" if methods == [BEFORE_THE_JOB] else "estimated"}
        entries.append(
            AboveIdle(
                domain=domain,
                joules=figure(own.joules - idle[[0, 2, 1]], own.bases | bases),
                idle_joules=figure(idle, bases),
                method=" or ".join(methods),
            )
        )
    return entries
