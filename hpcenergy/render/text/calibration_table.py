"""A GPU's or a CPU's profile as plain text."""

from __future__ import annotations

from hpcenergy.analysis.calibration import NAMES
from hpcenergy.analysis.wording import number
from hpcenergy.api.columns import Row
from hpcenergy.model.profiles import CpuProfile, Profile
from hpcenergy.render.text.cells import paragraph
from hpcenergy.render.text.grids import Column, Table, as_text, name_column


def text(profile: Profile) -> str:
    """Lay out a profile as a table, with its advice and warnings below."""
    rows = [
        {
            "name": NAMES[quantity],
            "Every": f"{figures['period_ms']:.0f}",
            "Window": f"{figures['window_ms']:.0f}",
            "Delay": f"{figures['delay_ms']:.1f} +- {figures['delay_error_ms']:.1f}",
            "Time constant": f"{figures['tau_ms']:.1f} +- {figures['tau_error_ms']:.1f}",
        }
        for quantity, figures in profile["quantities"].items()
    ]
    columns = [Column(key, key) for key in ("Every", "Window", "Delay", "Time constant")]
    lines = paragraph(f"{profile['model']}, driver {profile['driver'] or 'unknown'}")
    lines.append(as_text([Table("Response", [name_column("In ms"), *columns], rows)]))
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


def cpu_text(profile: CpuProfile) -> str:
    """Lay out a processor's curves as a table."""
    threads = profile["threads"]
    rows: list[Row] = [{"name": f"{load * threads:.0f} of {threads}"} for load in profile["package"]["load"]]
    columns = [name_column("Busy threads")]
    for part, curve in ("Package", profile["package"]), ("RAM", profile["ram"]):
        if curve:
            columns += [Column(f"{part}, W", part), Column("Range", part, is_range=True)]
            for row, value, low, high in zip(rows, curve["value"], curve["low"], curve["high"], strict=True):
                row[part] = {"value": value, "low": low, "high": high}
    lines = paragraph(f"{profile['model']}, for each socket with its {profile['ram_gib']:.0f} GiB")
    lines.append(as_text([Table("Power", columns, rows)]))
    lines += paragraph("Each range holds waiting, memory traffic and vector arithmetic, with 10% to spare.")
    if not profile["ram"]:
        lines += paragraph("The RAM has no working counter here, so it keeps the general estimate.")
    for warning in profile["warnings"]:
        lines += paragraph(f"{warning}.", "- ")
    return "\n".join(lines)
