"""A job's summary for people: the answer first, then where the energy went, then what limits the figures."""

from __future__ import annotations

import shlex

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural, sensor_label
from hpcenergy.model.results.figure import DOMAINS, BreakdownKey, Figure
from hpcenergy.model.results.summary import SensorEntry, Summary
from hpcenergy.render.text import answer, kernel_table, notes, units
from hpcenergy.render.text.answer import DOMAIN_NAMES
from hpcenergy.render.text.cells import LOG_WIDTH, WIDTH, shorten
from hpcenergy.render.text.grids import Block, Grid, Notes, as_text
from hpcenergy.render.text.json_csv import value_of
from hpcenergy.render.text.known_by import HEADING, known_by, meanings
from hpcenergy.render.text.region_table import MOST_ROWS, View, kwh, phase_grid, region_grid
from hpcenergy.render.text.step_table import has_steps, step_grid

_MOST_SENSORS = 12
_MOST_STEPS_IN_A_LOG = 6


def _facts(summary: Summary) -> str:
    scope = [f"scope {summary['scope']}"] * (summary["scope"] != "job")
    tags = [f"{key}={value}" for key, value in summary["job"]["tags"].items()]
    return ", ".join([*answer.size_facts(summary), *scope, *tags, *answer.state_facts(summary)])


def _lead(summary: Summary) -> list[str]:
    sentences = answer.energy_sentence, answer.efficiency_sentence, answer.largest_sentence
    return list(filter(None, (sentence(summary) for sentence in sentences)))


def _parts(summary: Summary, view: View, with_idle: bool = True) -> list[Grid]:
    energy, seconds = summary["energy"], summary["job"]["seconds"]
    if not (total := energy["total"]):
        return []
    above: dict[str, Figure] = {one["domain"]: one["joules"] for one in summary["above_idle"] if with_idle}
    share = summary["job_share"]
    header = ["Part", "Share", "Energy", *["kWh"] * view.for_paper, "Power", *["Above idle"] * bool(above)]
    rows = [[*header, *["Job's share"] * bool(share), HEADING, "Range"]]
    joules = {key: value_of(energy[key]) or 0 for key in DOMAINS}
    keys: list[BreakdownKey] = [*sorted(joules, key=joules.__getitem__, reverse=True), "total"]
    for key in keys:
        if figure := energy[key]:
            rows.append(
                [
                    DOMAIN_NAMES.get(key, "Total"),
                    units.percent(figure["value"] / total["value"] if total["value"] else None),
                    units.energy(figure),
                    *[kwh(figure)] * view.for_paper,
                    units.power(figure, seconds),
                    *[units.energy(above[key]) if key in above else ""] * bool(above),
                    *([units.energy(share[key])] if share else []),
                    known_by(figure),
                    units.between(figure, wording.joule_unit(figure["value"])),
                ]
            )
    return [Grid(rows, 1, 2, ["Above idle", "Share"])]


def _sensors(entries: list[SensorEntry]) -> list[Grid]:
    """Give each sensor a row or, if there are many, each kind of sensor."""
    groups: dict[tuple[str, str, bool], list[Figure]] = {}
    for one in entries:
        name = sensor_label(one["node"], one["id"]) if len(entries) <= _MOST_SENSORS else one["domain"]
        groups.setdefault((name, one["source"], one["counted"]), []).append(one["joules"])
    rows = [["Sensor", "Source", "Energy", "Range", "Counted"]]
    for (name, source, counted), group in groups.items():
        joules = add_figures(group) or group[0]
        label = name if len(entries) <= _MOST_SENSORS else f"{len(group)} x {DOMAIN_NAMES.get(name, name)}"
        ends = units.between(joules, wording.joule_unit(joules["value"]))
        rows.append([label, source, units.energy(joules), ends, "yes" if counted else "not counted"])
    return [Grid(rows, 2, 2)] if entries else []


def _uncounted_gpus(summary: Summary) -> list[str]:
    counted = {(one["node"], one["id"]) for one in summary["sensors"] if one["counted"]}
    idle = {
        (one["node"], one["id"]): one["joules"]
        for one in summary["sensors"]
        if one["domain"] == "gpu" and not one["ranks"] and (one["node"], one["id"]) not in counted
    }
    joules = units.energy(add_figures(list(idle.values())))
    return (
        [f"Not counted: {joules} of {plural(len(idle), 'unused GPU')}; see --scope node."]
        if idle and summary["scope"] == "job"
        else []
    )


def _programs(summary: Summary) -> list[Grid]:
    programs = sorted(
        summary["programs"], key=lambda one: -joules["value"] if (joules := one["joules"]) else 0
    )
    if len(programs) < 2 or has_steps(summary):
        return []
    rows = [["Program", "Ranks", "Energy", "Time", "Power", HEADING]]
    for one in programs[:MOST_ROWS]:
        joules, seconds = one["joules"], one["seconds"]
        cells = [
            units.energy(joules),
            wording.duration(seconds),
            units.power(joules, seconds),
            known_by(joules),
        ]
        rows.append([one["name"], str(one["ranks"]), *cells])
    if others := [one["joules"] for one in programs[MOST_ROWS:]]:
        joules = add_figures(others)
        rows.append(
            [
                f"({plural(len(others), 'smaller program')})",
                "",
                units.energy(joules),
                "",
                "",
                known_by(joules),
            ]
        )
    total, held = summary["energy"]["total"], add_figures([one["joules"] for one in programs])
    if total and held and held["value"] < 0.99 * total["value"]:
        rest: Figure = {**total, "value": total["value"] - held["value"]}
        rows.append(["(held by no rank)", "", units.energy(rest), "", "", known_by(rest)])
    return [Grid(rows, 1, 1)]


def _explanations(summary: Summary, grids: list[Grid], view: View) -> list[str]:
    words = [
        row[grid.rows[0].index(HEADING)] for grid in grids if HEADING in grid.rows[0] for row in grid.rows
    ]
    sentences = [
        *meanings(words),
        kernel_table.timing_sentence(summary["job"]),
        *kernel_table.power_sentences(summary),
    ]
    if any(row[0].lstrip().startswith("(") and " smaller " in row[0] for grid in grids for row in grid.rows):
        sentences.append("--all lists the smaller rows.")
    sentences.append(answer.idle_sentence(summary))
    if view.verbose:
        is_nvidia = any(entry["source"] == "nvml" for entry in summary["sensors"])
        sentences.append(f"Ranges leave out the sensors' own tolerance{', 5% for NVIDIA' * is_nvidia}.")
        sentences += (
            [f"Kokkos ran {plural(count, 'kernel')}."] if (count := summary["job"]["kernels"]) else []
        )
    return [" ".join(filter(None, sentences))]


def blocks(summary: Summary, view: View) -> list[Block]:
    job = summary["job"]
    title = shorten(f"{job['label']}: {job['command']}" if job["label"] else job["command"], WIDTH)
    where = [
        *kernel_table.kernel_grid(summary, view),
        *phase_grid(summary, view),
        *region_grid(summary, view),
    ]
    grids = [
        *_parts(summary, view),
        *step_grid(summary, None if view.show_all else MOST_ROWS),
        *_programs(summary),
        *where,
    ]
    grids += _sensors(summary["sensors"]) if view.verbose else []
    unmatched = [f"No region or kernel has {view.filter!r} in its name."] if view.filter and not where else []
    remarks = [*answer.footprint_sentences(summary, view.for_paper), answer.slurm_sentence(summary)]
    return [
        Notes([title, _facts(summary)]),
        Notes(_lead(summary)),
        *grids,
        Notes([*unmatched, *remarks, *_uncounted_gpus(summary)]),
        Notes(_explanations(summary, grids, view)),
        Notes(notes.notes(summary, view.verbose, kernel_table.rejection_sentences(summary)), is_list=True),
    ]


def full(summary: Summary, view: View | None = None) -> str:
    """Write what ``hpcenergy summarize`` prints."""
    return as_text(blocks(summary, view or View()))


def short(summary: Summary, path: str) -> str:
    """Write the few lines that end a job's log."""
    timing = kernel_table.timing_sentence(summary["job"]), kernel_table.agreement_sentence(summary)
    parts: list[Block] = [
        Notes([f"hpcenergy: {_facts(summary)}", *_lead(summary)]),
        *_parts(summary, View(), with_idle=False),
        *step_grid(summary, _MOST_STEPS_IN_A_LOG),
        Notes([*answer.footprint_sentences(summary, False), answer.slurm_sentence(summary), *timing]),
        Notes(notes.notes_for_a_log(summary), is_list=True),
    ]
    lines = [as_text([part], LOG_WIDTH) for part in parts]
    return "\n".join([*filter(None, lines), f"More: hpcenergy summarize {shorten(shlex.quote(path), 4096)}"])
