"""Work per second and per kilojoule, for the job or for one region."""

from __future__ import annotations

from collections.abc import Sequence

from hpcenergy.analysis.figures import add_figures, breakdown, figure, inverse
from hpcenergy.analysis.names import in_full
from hpcenergy.analysis.wording import some_of
from hpcenergy.errors import Error
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, Breakdown
from hpcenergy.model.results.summary import Efficiency, RegionEntry, Summary


def _ends_in(region: RegionEntry, name: str) -> bool:
    return "/".join(["", *region["path"]]).endswith("/" + name)


def find_regions(summary: Summary, name: str) -> list[RegionEntry]:
    """Find the region with this path, or else all that end in this name, but none inside another.

    Failing that, it may be any part of one name, as it was recorded or as it is shown.
    """
    regions = summary["regions"]
    found = [region for region in regions if "/".join(region["path"]) == name]
    found = found or [region for region in regions if _ends_in(region, name)]
    found = found or [region for region in regions if region["display_name"] == name]
    found = found or _by_part(regions, name)
    if not found:
        known = list(dict.fromkeys(repr(region["display_name"][:40]) for region in regions))
        advice = f"it has {some_of(known, 8)}" if known else "omit --region"
        raise Error(f"the job has no region {name!r}", advice)
    paths = {tuple(region["path"]) for region in found}
    return [r for r in found if not any(tuple(r["path"][:n]) in paths for n in range(1, len(r["path"])))]


def matches(text: str, name: str, display_name: str) -> bool:
    """Tell whether a text is part of a name in any of its forms, whatever the letter case."""
    return any(text.casefold() in form.casefold() for form in (display_name, name, in_full(name)))


def _by_part(regions: list[RegionEntry], text: str) -> list[RegionEntry]:
    found = [one for one in regions if text and matches(text, one["path"][-1], one["display_name"])]
    if len(names := list(dict.fromkeys(repr(one["display_name"][:60]) for one in found))) > 1:
        raise Error(
            f"{text!r} is part of {len(names)} regions' names", f"give more of one: {some_of(names, 5)}"
        )
    return found


def whole_name(summaries: Sequence[Summary], text: str | None) -> str | None:
    """Return the name that a text is only a part of, if it is the same in all jobs, or else the text."""
    if not text:
        return text
    found = [region for summary in summaries for region in find_regions(summary, text)]
    names = {region["display_name"] for region in found}
    is_whole = any(_ends_in(region, text) for region in found)
    return names.pop() if len(names) == 1 and not is_whole else text


def cost(summary: Summary, region: str | None) -> tuple[float, Breakdown]:
    """Return the seconds and the joules of the job, or of the regions of one name."""
    if region is None:
        return summary["job"]["seconds"], summary["energy"]
    found = find_regions(summary, region)
    energy = {key: add_figures([one["energy"][key] for one in found]) for key in BREAKDOWN_KEYS}
    return sum(one["seconds"] for one in found), breakdown(energy)


def has_mean_power(region: RegionEntry) -> bool:
    """Tell whether all of a region's energy was drawn in its ``seconds``.

    One that launched traced kernels is timed on the GPU, but has the host's energy of the host's time.
    """
    return not (region["gpu_seconds"] and any(region["energy"][key] for key in DOMAINS if key != "gpu"))


def with_efficiency(summary: Summary, work: float | None, unit: str | None, region: str | None) -> Summary:
    """Return the summary with its efficiency, where that is known. The arguments outrank the job's own."""
    seconds, energy = cost(summary, region)
    work, total = work or summary["job"]["work"], energy["total"]
    if summary["job"]["perturbed"] or not (work and work > 0 and seconds and total and total["value"]):
        return summary
    # Only a phase's time has a range: its edges may be unsure.
    found = [one for one in find_regions(summary, region) if one["kind"] == PHASE_KIND] if region else []
    least = seconds - sum(one["seconds"] - one["seconds_min"] for one in found)
    most = seconds + sum(one["seconds_max"] - one["seconds"] for one in found)
    efficiency = Efficiency(
        work=work,
        unit=unit or summary["job"]["work_unit"] or "CI",
        region=whole_name([summary], region),
        per_second=figure([work / seconds, work / most, work / max(least, seconds / 1000)]),
        per_kilojoule=inverse(work * 1000, total),
    )
    return {**summary, "efficiency": efficiency}
