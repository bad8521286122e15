"""The processors that a site has calibrated. docs/calibrate.md gives the format."""

from __future__ import annotations

from itertools import pairwise

from hpcenergy.model.cpu_profile import CpuCurves, CpuProfile
from hpcenergy.system.profile_files import ProfileFiles, is_amount

FORMAT, FORMAT_VERSION = "hpcenergy-cpu-profile", 1


def _is_curve(curve: object) -> bool:
    lines = [curve.get(key) for key in ("load", "low", "value", "high")] if isinstance(curve, dict) else []
    lists = [line for line in lines if isinstance(line, list) and line and all(map(is_amount, line))]
    if len(lists) < 4 or len(set(map(len, lists))) > 1:
        return False
    loads, *watts = lists
    spans_every_load = (loads[0], loads[-1]) == (0, 1) and all(a < b for a, b in pairwise(loads))
    return spans_every_load and all(0 < low <= value <= high for low, value, high in zip(*watts, strict=True))


def _fault(profile: object) -> str | None:
    """Say what is wrong with the parts of a profile that jobs use, or return None."""
    if not isinstance(profile, dict) or profile.get("format") != FORMAT:
        return "is not an hpcenergy CPU profile"
    if profile.get("format_version") != FORMAT_VERSION:
        return f"has format version {profile.get('format_version')!r}, which this hpcenergy cannot read"
    is_valid = {
        "model": isinstance(profile.get("model"), str),
        "date": isinstance(profile.get("date"), str),
        "threads": is_amount(profile.get("threads")),
        "ram_gib": is_amount(profile.get("ram_gib")),
        "package": _is_curve(profile.get("package")),
        "ram": profile.get("ram") is None or _is_curve(profile["ram"]),
    }
    return next((f"has no valid {key}" for key in is_valid if not is_valid[key]), None)


def _name(profile: CpuProfile) -> str:
    """Name a kind of node. A site may have one processor with several sizes of memory."""
    return f"{profile['model']}, {profile['threads']} threads, {profile['ram_gib']:.0f} GiB"


FILES = ProfileFiles[CpuProfile]("profiles/cpu", "hpcenergy calibrate --cpu", _fault, _name)


def curves() -> list[CpuCurves]:
    """Return as much of each sound profile as a sampler needs."""
    return [
        CpuCurves(
            model=one["model"],
            threads=one["threads"],
            ram_gib=one["ram_gib"],
            date=one["date"],
            package=one["package"],
            ram=one.get("ram"),
        )
        for one in FILES.load(skip_damaged=True).values()
    ]
