"""A job's summary in 80 columns of plain text."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural, sensor_label
from hpcenergy.model.recording import KOKKOS_WORK_KINDS
from hpcenergy.model.results.figure import (
    DOMAINS,
    Breakdown,
    BreakdownKey,
    Figure,
    Marks,
    Message,
)
from hpcenergy.model.results.summary import RegionEntry, SensorEntry, Summary
from hpcenergy.model.slurm_plugins import COVERS_WORDS
from hpcenergy.render.text.cells import (
    MARKS,
    WIDTH,
    columns,
    legend,
    marked,
    number,
    paragraph,
    printable,
    shorten,
    span,
    work_scale,
)
from hpcenergy.render.text.kernel_table import (
    agreement_sentence,
    kernel_lines,
    power_sentences,
    rejection_sentences,
    timing_sentence,
)
from hpcenergy.render.text.step_table import has_steps, step_lines

DOMAIN_NAMES = {
    "gpu": "GPU",
    "cpu": "CPU package",
    "ram": "RAM",
    "combined": "CPU+GPU",
    "other": "rest of node",
}

_MOST_REGIONS = 40
_MOST_SENSORS = 12
_MOST_STEPS_IN_SHORT = 6
_MOST_INDENT = 12
_TRIFLE = 0.001
#: The short form leaves these to the full one.
_MINOR_WARNINGS = {
    "estimated",
    "polled_power",
    "not_fenced",
    "unresolved",
    "gpu_in_doubt",
    "never_traced",
}


class _Block(NamedTuple):
    """Some lines of the summary, and the figures that they show, from which the legend is made."""

    lines: list[str]
    figures: Sequence[Marks | None] = ()


def _headline(summary: Summary) -> str:
    job = summary["job"]
    facts = [plural(job["nodes"], "node"), plural(job["ranks"], "rank"), plural(job["gpus"], "GPU")]
    if (job["allocated_nodes"] or 0) > job["nodes"]:
        facts[0] += f" ({job['allocated_nodes']} allocated)"
    facts.append(f"{number(job['seconds'], 4)} s")
    facts += [f"exit {job['exit_code']}"] if job["exit_code"] else []
    facts += [] if job["complete"] else ["INCOMPLETE"]
    facts += ["PERTURBED"] if job["perturbed"] else []
    return ", ".join(facts)


def _equation(summary: Summary) -> _Block:
    energy, seconds = summary["energy"], summary["job"]["seconds"]
    if energy["total"] is None:
        return _Block(["No sensor gave a reading, so the energy is unknown."])
    parts = [name for name in DOMAINS if energy[name]]
    keys: list[BreakdownKey] = [*parts, "total"]
    rows = [["", *(DOMAIN_NAMES[name] + " " for name in parts), "total "]]
    breakdowns = [("Watts", energy, seconds), ("Joules", energy, 1.0)]
    breakdowns += [("Job's share", summary["job_share"], 1.0)] if summary["job_share"] else []
    for title, breakdown, divisor in breakdowns:
        rows.append([title, *(marked(breakdown[name], divisor, 4) for name in keys)])
    aligned = [columns([[row[n]] for row in rows], left=int(n == 0)) for n in range(len(rows[0]))]
    widths = [max(len(row[n]) for row in rows) for n in range(len(rows[0]))]
    lines = []
    for cells in zip(*aligned, strict=True):
        title, *terms, total = (cell.ljust(room) for cell, room in zip(cells, widths, strict=True))
        lines.append(f"{title}  {'+ '.join(terms)}= {total}".rstrip())
    return _Block(lines + _efficiency(summary), [one[key] for _, one, _ in breakdowns for key in keys])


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


def slurm_sentence(summary: Summary) -> str:
    """Set Slurm's own figure beside ours, or return nothing."""
    if not (slurm := summary["slurm_energy"]):
        return ""
    own, covered = slurm["own_joules"], COVERS_WORDS[slurm["covers"]]
    text = f"Slurm's accounting ({slurm['plugin']}) saw {slurm['seen_fraction']:.0%} of the job: "
    text += f"{marked(slurm['joules'], digits=4).strip()} J for the {covered}"
    if own:
        what = "the parts that hpcenergy counts" if slurm["covers"] == "node" else "hpcenergy's own figure"
        text += f", against {marked(own, digits=4).strip()} J for {what} in that time"
    if slurm["counted"]:
        return f"{text}. The total takes the mean difference as the rest of each node."
    has_more = slurm["covers"] == "node" and summary["scope"] == "job"
    return f"{text}." + (" --scope node counts the whole nodes." if has_more else "")


class _SensorRow(NamedTuple):
    name: str
    source: str
    joules: Figure | None
    counted: bool


def _sensor_rows(entries: list[SensorEntry]) -> list[_SensorRow]:
    """Give each sensor a row or, if there are many, each kind of sensor."""
    if len(entries) <= _MOST_SENSORS:
        return [
            _SensorRow(sensor_label(one["node"], one["id"]), one["source"], one["joules"], one["counted"])
            for one in entries
        ]
    groups: dict[tuple[str, str, bool], list[Figure]] = {}
    for entry in entries:
        groups.setdefault((entry["domain"], entry["source"], entry["counted"]), []).append(entry["joules"])
    return [
        _SensorRow(f"{len(group)} x {DOMAIN_NAMES.get(domain, domain)}", source, add_figures(group), counted)
        for (domain, source, counted), group in groups.items()
    ]


def _sensors(summary: Summary) -> _Block:
    sensors = _sensor_rows(summary["sensors"])
    if not sensors:
        return _Block([])
    if total := summary["energy"]["total"]:
        sensors.append(_SensorRow("total", total["basis"], total, counted=True))
    rows = [["Sensor", "Source", "Joules ", "Range", ""]]
    for name, source, joules, counted in sensors:
        figures = marked(joules, digits=4), span(joules) if joules else ""
        rows.append([shorten(name, 24), source, *figures, "" if counted else "not counted"])
    return _Block(columns(rows, left=2), [sensor.joules for sensor in sensors])


def _programs(summary: Summary) -> _Block:
    programs = summary["programs"][:_MOST_REGIONS]
    if len(programs) < 2 or has_steps(summary):
        return _Block([])
    rows = [["Program", "Ranks", "Seconds", "Joules ", "Watts "]]
    for program in programs:
        cells = [marked(program["joules"], divisor, 4) for divisor in (1.0, program["seconds"])]
        rows.append([shorten(program["name"], 36), str(program["ranks"]), number(program["seconds"]), *cells])
    total, held = summary["energy"]["total"], add_figures([one["joules"] for one in summary["programs"]])
    if total and held and held["value"] < 0.99 * total["value"]:
        rest = marked({**total, "value": total["value"] - held["value"]}, digits=4)
        rows.append(["(held by no rank)", "", "", rest, ""])
    lines = columns(rows)
    if more := len(summary["programs"]) - len(programs):
        lines.append(f"{plural(more, 'more program')}; --format json lists them.")
    return _Block(lines, [program["joules"] for program in programs])


def region_weight(region: RegionEntry) -> float:
    total = region["energy"]["total"]
    return float(total["value"] if total else region["seconds"])


def heaviest_regions(regions: list[RegionEntry], most: int) -> list[RegionEntry]:
    """Keep so many regions, in their order. No child outweighs its parent, so the tree stays whole."""
    heaviest = sorted(range(len(regions)), key=lambda n: -region_weight(regions[n]))[:most]
    return [regions[n] for n in sorted(heaviest)]


def _without_traced_kernels(summary: Summary) -> list[RegionEntry]:
    """Leave out the Kokkos kernels that the table of kernels has, and those on the host that are trifles."""
    if not summary["kernels"]:
        return summary["regions"]
    return [
        region
        for region in summary["regions"]
        if region["kind"] not in KOKKOS_WORK_KINDS
        or (region["gpu_seconds"] == 0 and region["seconds"] > _TRIFLE * summary["job"]["seconds"])
    ]


def _regions(summary: Summary, show_all: bool) -> _Block:
    regions = summary["regions"] if show_all else _without_traced_kernels(summary)
    if not regions:
        return _Block([])
    shown = regions if show_all else heaviest_regions(regions, _MOST_REGIONS)
    has_gpu = bool(summary["energy"]["gpu"])
    rows = [["Calls", "Seconds", "Joules ", "Own ", *(["GPU J ", "GPU W "] if has_gpu else ["Watts "])]]
    marks: list[Figure | None] = []

    def joules(energy: Breakdown, own: Breakdown) -> list[str]:
        figures = [energy["total"], own["total"], *([energy["gpu"]] if has_gpu else [])]
        marks.extend(figures)
        return [marked(figure) for figure in figures]

    for region in shown:
        energy, seconds = region["energy"], region["seconds"]
        watts = marked(energy["gpu" if has_gpu else "total"], seconds)
        rows.append([str(region["calls"]), number(seconds), *joules(energy, region["self_energy"]), watts])
    rows.append(["", "", *joules(summary["outside_regions"], summary["outside_regions"]), ""])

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
    if len(regions) < len(summary["regions"]):
        lines.append("Kokkos kernels are not part of Own. They are below; --all lists them here too.")
    return _Block(lines, marks)


def _kernels(summary: Summary, show_all: bool) -> _Block:
    return _Block(*kernel_lines(summary["kernels"], show_all)) if summary["kernels"] else _Block([])


def _legend(summary: Summary, blocks: list[_Block]) -> list[str]:
    sentences = legend(figure for block in blocks for figure in block.figures)
    sentences.append(
        "Ranges leave out the sensors' own tolerance" + (", 5% for NVIDIA." if _has_nvml(summary) else ".")
    )
    job = summary["job"]
    sentences += filter(None, [timing_sentence(job), *power_sentences(summary)])
    if job["fences"]:
        sentences.append(f"A rank spent {number(job['fence_seconds'])} s in our fences.")
    if job["kernels"]:
        sentences.append(f"Kokkos ran {plural(job['kernels'], 'kernel')}.")
    return paragraph(" ".join(sentences), rest="")


def _has_nvml(summary: Summary) -> bool:
    return any(entry["source"] == "nvml" for entry in summary["sensors"])


def warning_lines(warnings: Sequence[Message]) -> list[str]:
    return [line for warning in warnings for line in paragraph(warning["message"], "- ")]


def _findings(summary: Summary) -> list[str]:
    return ["Findings:", *warning_lines(summary["findings"])] if summary["findings"] else []


def full(summary: Summary, show_all: bool = False) -> str:
    """Write what ``hpcenergy summarize`` prints."""
    job = summary["job"]
    title = [shorten(f"{job['label']}: {job['command']}" if job["label"] else job["command"], WIDTH)]
    title += paragraph(f"{_headline(summary)}; scope {summary['scope']}")
    tables = [
        _equation(summary),
        _sensors(summary),
        _Block(paragraph(slurm_sentence(summary), rest="")),
        _Block(*step_lines(summary, None if show_all else _MOST_REGIONS)),
        _programs(summary),
    ]
    tables += [_regions(summary, show_all), _kernels(summary, show_all)]
    rejections = [line for sentence in rejection_sentences(summary) for line in paragraph(sentence, "- ")]
    notes = [_legend(summary, tables), rejections + warning_lines(summary["warnings"]), _findings(summary)]
    blocks = [title, *(table.lines for table in tables), *notes]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def short(summary: Summary, path: str) -> str:
    """Write the few lines that end a job's log."""
    lines = paragraph(f"hpcenergy: {_headline(summary)}") + _equation(summary).lines
    total = summary["energy"]["total"]
    if total and total["basis"] != "measured":
        lines.append(f"~ {MARKS['~']}: the total is {span(total)} J.")
    lines += paragraph(slurm_sentence(summary), rest="")
    lines += step_lines(summary, most=_MOST_STEPS_IN_SHORT)[0]
    lines += paragraph(timing_sentence(summary["job"])) + paragraph(agreement_sentence(summary))
    lines += warning_lines(
        [warning for warning in summary["warnings"] if warning["code"] not in _MINOR_WARNINGS]
    )
    return "\n".join(
        [*lines, *_findings(summary), f"More: hpcenergy summarize {printable(shlex.quote(path))}"]
    )
