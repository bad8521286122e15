"""A GPU's or a CPU's profile as plain text."""

from __future__ import annotations

from hpcenergy.analysis.calibration import NAMES
from hpcenergy.analysis.wording import number
from hpcenergy.model.profiles import CpuProfile, LoadCurve, Profile
from hpcenergy.render.text.cells import columns, paragraph


def text(profile: Profile) -> str:
    """Lay out a profile as a table, with its advice and warnings below."""
    rows = [["In ms", "Every", "Window", "Delay", "Time constant"]]
    for quantity, figures in profile["quantities"].items():
        period, window = f"{figures['period_ms']:.0f}", f"{figures['window_ms']:.0f}"
        delay = f"{figures['delay_ms']:.1f} +- {figures['delay_error_ms']:.1f}"
        tau = f"{figures['tau_ms']:.1f} +- {figures['tau_error_ms']:.1f}"
        rows.append([NAMES[quantity], period, window, delay, tau])
    lines = paragraph(f"{profile['model']}, driver {profile['driver'] or 'unknown'}")
    lines += ["  " + line for line in columns(rows)]
    if profile["idle_watts"] is not None:
        lines.append(f"Idle, with a program holding the GPU: {number(profile['idle_watts'])} W")
    quantity, best = next(iter(profile["quantities"].items()))
    once, repeated = number(best["shortest_once_ms"], 2), number(best["shortest_repeated_ms"], 2)
    lines += paragraph(
        f"Shortest region to trust, from the {NAMES[quantity]}: {once} ms if it runs once, "
        f"and {repeated} ms if it is repeated many times."
    )
    for warning in profile["warnings"]:
        lines += paragraph(f"{warning}.", "- ")
    return "\n".join(lines)


def _watts(curve: LoadCurve | None, point: int) -> list[str]:
    if not curve:
        return []
    return [
        number(curve["value"][point], 3),
        f"{number(curve['low'][point], 3)} to {number(curve['high'][point], 3)}",
    ]


def cpu_text(profile: CpuProfile) -> str:
    """Lay out a processor's curves as a table."""
    rows = [["Busy threads", "Package, W", "Range", *(["RAM, W", "Range"] if profile["ram"] else [])]]
    for point, load in enumerate(profile["package"]["load"]):
        busy = f"{load * profile['threads']:.0f} of {profile['threads']}"
        rows.append([busy, *_watts(profile["package"], point), *_watts(profile["ram"], point)])
    lines = paragraph(f"{profile['model']}, for each socket with its {profile['ram_gib']:.0f} GiB")
    lines += ["  " + line for line in columns(rows)]
    lines += paragraph("Each range holds waiting, memory traffic and vector arithmetic, with 10% to spare.")
    if not profile["ram"]:
        lines += paragraph("The RAM has no working counter here, so it keeps the general estimate.")
    for warning in profile["warnings"]:
        lines += paragraph(f"{warning}.", "- ")
    return "\n".join(lines)
