"""A job's summary in 80 columns of plain text."""

from __future__ import annotations

from typing import Any

from hpcenergy.analysis.summary.build import Summary
from hpcenergy.analysis.wording import plural
from hpcenergy.render.text.cells import (
    MARKS,
    WIDTH,
    columns,
    marked,
    number,
    paragraph,
    shorten,
    span,
    work_scale,
)

DOMAIN_NAMES = {
    "gpu": "GPU",
    "cpu": "CPU package",
    "ram": "RAM",
    "combined": "CPU+GPU",
    "other": "rest of node",
}

_MOST_REGIONS = 40
_MOST_SENSORS = 12
_MOST_INDENT = 12
#: The short form leaves these to the full one.
_MINOR_WARNINGS = {"estimated", "polled_power", "missing_samples", "not_fenced", "unresolved", "gpu_in_doubt"}


def _headline(summary: Summary) -> str:
    job = summary["job"]
    facts = [plural(job["nodes"], "node"), plural(job["ranks"], "rank"), plural(job["gpus"], "GPU")]
    facts.append(f"{number(job['seconds'], 4)} s")
    facts += [f"exit {job['exit_code']}"] if job["exit_code"] else []
    facts += [] if job["complete"] else ["INCOMPLETE"]
    facts += ["PERTURBED"] if job["perturbed"] else []
    return ", ".join(facts)


def _equation(summary: Summary) -> list[str]:
    energy, seconds = summary["energy"], summary["job"]["seconds"]
    if energy["total"] is None:
        return ["No sensor gave a reading, so the energy is unknown."]
    parts = [name for name in DOMAIN_NAMES if energy[name]]
    rows = [["", *(DOMAIN_NAMES[name] + " " for name in parts), "total "]]
    breakdowns = [("Watts", energy, seconds), ("Joules", energy, 1.0)]
    breakdowns += [("Job's share", summary["job_share"], 1.0)] if summary["job_share"] else []
    for title, breakdown, divisor in breakdowns:
        rows.append([title, *(marked(breakdown[name], divisor, 4) for name in [*parts, "total"])])
    aligned = [columns([[row[n]] for row in rows], left=int(n == 0)) for n in range(len(rows[0]))]
    widths = [max(len(row[n]) for row in rows) for n in range(len(rows[0]))]
    lines = []
    for cells in zip(*aligned, strict=True):
        title, *terms, total = (cell.ljust(room) for cell, room in zip(cells, widths, strict=True))
        lines.append(f"{title}  {'+ '.join(terms)}= {total}".rstrip())
    return lines


def _efficiency(summary: Summary) -> list[str]:
    efficiency = summary["efficiency"]
    if not efficiency:
        return []
    speed, frugality = efficiency["per_second"], efficiency["per_kilojoule"]
    unit, size = work_scale(efficiency["unit"], speed["value"])
    energy_unit, energy_size = work_scale(efficiency["unit"], frugality["value"])
    of = f" of {shorten(efficiency['region'], 30)}" if efficiency["region"] else ""
    return paragraph(
        f"Efficiency{of}: {marked(speed, size).strip()} {unit}/s, "
        f"{marked(frugality, energy_size).strip()} {energy_unit}/kJ ({span(frugality, energy_size)})"
    )


def _sensors(summary: Summary) -> list[str]:
    rows = [["Sensor", "Source", "Joules ", "Range", ""]]
    entries = summary["sensors"]
    if len(entries) > _MOST_SENSORS:
        entries = _grouped(entries)
    for entry in entries:
        name = (
            entry["id"]
            if entry["domain"] != "gpu" or "count" in entry
            else f"{entry['node']}:{entry['id'][:12]}"
        )
        remark = "" if entry["counted"] else "not counted"
        rows.append(
            [
                shorten(name, 24),
                entry["source"],
                marked(entry["joules"], digits=4),
                span(entry["joules"]),
                remark,
            ]
        )
    if summary["energy"]["total"]:
        total = summary["energy"]["total"]
        rows.append(["total", total["basis"], marked(total, digits=4), span(total), ""])
    return columns(rows, left=2) if entries else []


def _grouped(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str, bool], list[dict[str, Any]]] = {}
    for entry in entries:
        groups.setdefault((entry["domain"], entry["source"], entry["counted"]), []).append(entry)
    return [
        group[0]
        | {
            "id": f"{len(group)} x {DOMAIN_NAMES.get(domain, domain)}",
            "count": len(group),
            "joules": group[0]["joules"]
            | {k: sum(e["joules"][k] for e in group) for k in ("value", "low", "high")},
        }
        for (domain, _, _), group in groups.items()
    ]


def _programs(summary: Summary) -> list[str]:
    programs = summary["programs"]
    rows = [["Program", "Ranks", "Seconds", "Joules ", "Watts "]]
    for program in programs[:_MOST_REGIONS]:
        cells = [marked(program["joules"], divisor, 4) for divisor in (1.0, program["seconds"])]
        rows.append([shorten(program["name"], 36), str(program["ranks"]), number(program["seconds"]), *cells])
    more = [f"{plural(len(programs) - _MOST_REGIONS, 'more program')}; --format json lists them."]
    return columns(rows) + more * (len(programs) > _MOST_REGIONS) if len(programs) > 1 else []


def region_weight(region: dict[str, Any]) -> float:
    total = region["energy"]["total"]
    return float(total["value"] if total else region["seconds"])


def _regions(summary: Summary, show_all: bool) -> list[str]:
    regions = summary["regions"]
    if not regions:
        return []
    shown = regions
    if len(regions) > _MOST_REGIONS and not show_all:
        # A parent weighs at least as much as its child and comes before it, so the tree stays whole.
        heaviest = sorted(range(len(regions)), key=lambda n: -region_weight(regions[n]))[:_MOST_REGIONS]
        shown = [regions[n] for n in sorted(heaviest)]

    part = "gpu" if summary["energy"]["gpu"] else "total"
    has_gpu = part == "gpu"
    rows = [["Calls", "Seconds", "Joules ", "Own ", *["GPU J "] * has_gpu, "GPU W " if has_gpu else "Watts "]]
    for region in shown:
        energy = region["energy"]
        rows.append(
            [
                str(region["calls"]),
                number(region["seconds"]),
                marked(energy["total"]),
                marked(region["self_energy"]["total"]),
                *[marked(energy["gpu"])] * has_gpu,
                marked(energy[part], region["seconds"]),
            ]
        )
    outside = summary["outside_regions"]
    rows.append(
        ["", "", marked(outside["total"]), marked(outside["total"]), *[marked(outside["gpu"])] * has_gpu, ""]
    )

    figures = columns(rows, left=0)
    room = WIDTH - max(map(len, figures)) - 2
    indents = [min(2 * (len(region["path"]) - 1), _MOST_INDENT, room // 2) for region in shown]
    names = [
        " " * indent + shorten(r["path"][-1], room - indent) for indent, r in zip(indents, shown, strict=True)
    ]
    lines = columns(
        list(zip(["Region", *names, shorten("(outside regions)", room)], figures, strict=True)), left=2
    )
    if len(shown) < len(regions):
        lines.append(f"{plural(len(regions) - len(shown), 'smaller region')} not shown; --all lists them.")
    return lines


def _legend(summary: Summary, lines: list[str]) -> list[str]:
    used = {
        mark
        for line in lines
        for word in line.split()
        for mark in (word[0], word[-1])
        if word[1:-1].replace(".", "").isalnum()
    }
    sentences = [f"{mark} {meaning}." for mark, meaning in MARKS.items() if mark in used]
    sentences.append(
        "Ranges leave out the sensors' own tolerance" + (", 5% for NVIDIA." if _has_nvml(summary) else ".")
    )
    job = summary["job"]
    if job["fences"]:
        sentences.append(f"A rank spent {number(job['fence_seconds'])} s in our fences.")
    if job["kernels"]:
        sentences.append(f"Kokkos ran {plural(job['kernels'], 'kernel')}.")
    return paragraph(" ".join(sentences), rest="")


def _has_nvml(summary: Summary) -> bool:
    return any(entry["source"] == "nvml" for entry in summary["sensors"])


def warning_lines(warnings: list[dict[str, str]]) -> list[str]:
    return [line for warning in warnings for line in paragraph(warning["message"], "- ")]


def _findings(summary: Summary) -> list[str]:
    return ["Findings:", *warning_lines(summary["findings"])] if summary["findings"] else []


def full(summary: Summary, show_all: bool = False) -> str:
    job = summary["job"]
    title = [shorten(f"{job['label']}: " * bool(job["label"]) + job["command"], WIDTH)]
    title += paragraph(f"{_headline(summary)}; scope {summary['scope']}")
    blocks = [
        title,
        _equation(summary) + _efficiency(summary),
        _sensors(summary),
        _programs(summary),
        _regions(summary, show_all),
    ]
    blocks.append(_legend(summary, [line for block in blocks[1:] for line in block]))
    blocks.append(warning_lines(summary["warnings"]))
    blocks.append(_findings(summary))
    return "\n\n".join("\n".join(block) for block in blocks if block)


def short(summary: Summary, path: str) -> str:
    """What ends a job's log."""
    lines = paragraph(f"hpcenergy: {_headline(summary)}") + _equation(summary) + _efficiency(summary)
    total = summary["energy"]["total"]
    if total and total["basis"] != "measured":
        lines.append(f"~ {MARKS['~']}: the total is {span(total)} J.")
    lines += warning_lines(
        [warning for warning in summary["warnings"] if warning["code"] not in _MINOR_WARNINGS]
    )
    return "\n".join([*lines, *_findings(summary), f"More: hpcenergy summarize {path}"])
