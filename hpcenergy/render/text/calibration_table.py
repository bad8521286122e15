"""A GPU's profile as plain text."""

from __future__ import annotations

from hpcenergy.analysis.calibration.profile import NAMES
from hpcenergy.render.text.cells import columns, number, paragraph
from hpcenergy.system.gpu_profiles import Profile


def text(profile: Profile) -> str:
    rows = [["In ms", "Every", "Window", "Delay", "Time constant"]]
    for quantity, figures in profile["quantities"].items():
        times = [f"{figures[key]:.0f}" for key in ("period_ms", "window_ms")]
        response = [f"{figures[f'{k}_ms']:.1f} +- {figures[f'{k}_error_ms']:.1f}" for k in ("delay", "tau")]
        rows.append([NAMES[quantity], *times, *response])
    lines = paragraph(f"{profile['model']}, driver {profile['driver'] or 'unknown'}")
    lines += ["  " + line for line in columns(rows)]
    if profile["idle_watts"] is not None:
        lines.append(f"Idle, with a program holding the GPU: {number(profile['idle_watts'])} W")
    quantity, best = next(iter(profile["quantities"].items()))
    once, repeated = (number(best[f"shortest_{kind}_ms"], 2) for kind in ("once", "repeated"))
    lines += paragraph(
        f"Shortest region to trust, from the {NAMES[quantity]}: {once} ms if it runs once, "
        f"and {repeated} ms if it is repeated many times."
    )
    for warning in profile["warnings"]:
        lines += paragraph(f"{warning}.", "- ")
    return "\n".join(lines)
