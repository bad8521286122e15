"""Work a second and work a kilojoule, for the job or for one region."""

from __future__ import annotations

from typing import Any

from hpcenergy.analysis.figures import Figure, figure, inverse
from hpcenergy.analysis.summary.breakdowns import RESOLUTIONS
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.analysis.wording import some_of
from hpcenergy.errors import Error


def find_regions(summary: Summary, name: str) -> list[dict[str, Any]]:
    """The region with this path, or else all that end in this name, but none inside another."""
    regions = summary["regions"]
    found = [region for region in regions if "/".join(region["path"]) == name]
    found = found or [region for region in regions if "/".join(["", *region["path"]]).endswith("/" + name)]
    if not found:
        known = list(dict.fromkeys(repr(region["path"][-1][:40]) for region in regions))
        raise Error(
            f"the job has no region {name!r}; "
            + (f"it has {some_of(known, 8)}" if known else "omit --region")
        )
    paths = {tuple(region["path"]) for region in found}
    return [r for r in found if not any(tuple(r["path"][:n]) in paths for n in range(1, len(r["path"])))]


def _sum(figures: list[Figure | None]) -> Figure | None:
    present = [one for one in figures if one]
    if not present:
        return None
    sums = (sum(one[key] for one in present) for key in ("value", "low", "high"))
    resolution = max((one["resolution"] for one in present), key=RESOLUTIONS.index)
    return figure(sums, bases=[one["basis"] for one in present]) | {"resolution": resolution}


def cost(summary: Summary, region: str | None) -> tuple[float, dict[str, Figure | None]]:
    """The seconds and the breakdown of the job, or of a region."""
    if region is None:
        return summary["job"]["seconds"], summary["energy"]
    found = find_regions(summary, region)
    energy = {name: _sum([one["energy"][name] for one in found]) for name in summary["energy"]}
    return sum(one["seconds"] for one in found), energy


def with_efficiency(summary: Summary, work: float | None, unit: str | None, region: str | None) -> Summary:
    seconds, energy = cost(summary, region)
    work, total = work or summary["job"]["work"], energy["total"]
    if summary["job"]["perturbed"] or not (work and work > 0 and seconds and total and total["value"]):
        return summary
    efficiency = {
        "work": work,
        "unit": unit or summary["job"]["work_unit"] or "CI",
        "region": region,
        "per_second": figure([work / seconds] * 3),
        "per_kilojoule": inverse(work * 1000, total),
    }
    return summary | {"efficiency": efficiency}
