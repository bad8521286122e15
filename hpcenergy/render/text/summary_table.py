"""A job's summary: the answer first, then where the energy went, then what limits the figures."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterator

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.summary.share import as_shown
from hpcenergy.analysis.wording import joule_unit, plural, sensor_label
from hpcenergy.api.columns import (
    PART_FIELDS,
    Row,
    breakdown_row,
    energy_row,
    job_row,
    region_rows,
    with_range,
)
from hpcenergy.model.results.figure import DOMAINS, BreakdownKey, Figure
from hpcenergy.model.results.summary import SensorEntry, Summary
from hpcenergy.render.text import answer, function_table, kernel_table
from hpcenergy.render.text.cells import (
    DOMAIN_NAMES,
    DOUBT_LEGEND,
    LOG_WIDTH,
    WIDTH,
    shorten,
    value_of,
    written,
)
from hpcenergy.render.text.grids import (
    ENERGY,
    KNOWN_BY,
    POWER,
    RANGE,
    SHARE,
    TIME,
    Block,
    Column,
    Notes,
    Table,
    as_csv,
    as_text,
    folded,
    name_column,
)
from hpcenergy.render.text.region_table import View, phase_table, region_table

_SCREEN_LINES = 30
#: What a screen holds: how many tables of how many rows, how many savings, and whether the lesser remarks.
_SCREENS = [
    *((tables, rows, 3, True) for tables, rows in ((3, 12), (3, 6), (2, 4), (1, 8), (1, 6), (1, 4))),
    *((1, 4, 3, False), (1, 4, 2, False), (1, 2, 2, False), (1, 2, 1, False), (0, 2, 1, False)),
]
_MOST_SENSORS = 12
_MOST_STEPS_IN_A_LOG = 6
_RANKS = Column("Ranks", "ranks")
_CSV_FIELDS = [
    *("path", "kind", "calls", "seconds"),
    *(*with_range("joules"), "basis", "resolution", "watts", "self_joules"),
    *(*PART_FIELDS, "gpu_resolution", "complete"),
    *("work", "work_unit", "work_region", "work_per_second", "work_per_kilojoule", "warnings"),
    "job_share_joules",
]


def _facts(summary: Summary) -> str:
    scope = [f"scope {summary['scope']}"] if summary["scope"] != "job" else []
    tags = [f"{key}={value}" for key, value in summary["job"]["tags"].items()]
    return ", ".join([*answer.size_facts(summary), *scope, *tags, *answer.state_facts(summary)])


def _head(summary: Summary) -> list[Block]:
    job = summary["job"]
    title = shorten(f"{job['label']}: {job['command']}" if job["label"] else job["command"], WIDTH)
    return [Notes([title, _facts(summary)]), Notes(answer.lead(summary))]


def _savings(summary: Summary, most: int | None = None) -> Notes:
    found = answer.savings(summary)[:most]
    may_overlap = sum(one["saving"] is not None for one, _ in found) > 1
    return Notes(
        [*(text for _, text in found), "Savings may overlap, so do not add them up." * may_overlap],
        is_list=True,
    )


def part_table(summary: Summary, view: View, with_idle: bool = True) -> list[Table]:
    """Tabulate a summary ``as_shown``, as the other tables do."""
    energy, whole = summary["energy"], summary["job_share"]
    above: dict[str, Figure] = {one["domain"]: one["joules"] for one in summary["above_idle"] if with_idle}
    joules = {key: value_of(energy[key]) or 0 for key in DOMAINS}
    keys: list[BreakdownKey] = [*sorted(joules, key=joules.__getitem__, reverse=True), "total"]
    rows = [
        energy_row(DOMAIN_NAMES.get(key, "Total"), energy[key], summary["job"]["seconds"], summary)
        | {"above_idle": above.get(key, ""), "hardware": whole and whole[key]}
        for key in keys
        if energy[key]
    ]
    columns = [name_column("Part"), *view.energy_columns(), POWER]
    columns += [Column("Above idle", "above_idle", joule_unit)] if above else []
    columns += [Column("Whole hardware", "hardware", joule_unit)] if whole else []
    notes, spare = [answer.idle_sentence(summary)], ["Above idle", "Share"]
    return [Table("Energy by part", [*columns, KNOWN_BY, RANGE], rows, notes, spare)] if rows else []


def _largest(rows: list[Row], most: int | None, noun: str) -> list[Row]:
    """Keep the rows with the most energy in their order, and fold the others if they are several."""
    if most is None or len(rows) <= most + 1:
        return rows
    by_size = sorted(range(len(rows)), key=lambda n: -(value_of(rows[n]["joules"]) or 0))
    return [*(rows[n] for n in sorted(by_size[:most])), folded([rows[n] for n in by_size[most:]], noun)]


def step_table(summary: Summary, most: int | None) -> list[Table]:
    """Give the largest steps in order of time, and rows for the others and for what is in none."""
    if not answer.has_steps(summary):
        return []
    steps = [
        {**one, **energy_row(one["program"], one["joules"], one["seconds"], summary)}
        for one in summary["steps"]
    ]
    rows, outside = _largest(steps, most, "step"), summary["outside_steps"]
    if outside and (outside["seconds"] or outside["joules"]):
        name = "(the script itself)" if summary["scope"] == "job" else "(between and outside steps)"
        rows.append(energy_row(name, outside["joules"], None, summary) | {"seconds": outside["seconds"]})
    size = Column("Nodes", "nodes"), _RANKS, Column("GPUs", "gpus")
    columns = [name_column("Step"), SHARE, ENERGY, TIME, POWER, *size, KNOWN_BY]
    return [Table("Steps", columns, rows, spare=["GPUs", "Nodes"])]


def _program_table(summary: Summary, most: int | None) -> list[Table]:
    programs = sorted(summary["programs"], key=lambda one: -(value_of(one["joules"]) or 0))
    if len(programs) < 2 or answer.has_steps(summary):
        return []
    rows = [{**one, **energy_row(one["name"], one["joules"], one["seconds"], summary)} for one in programs]
    rows = _largest(rows, most, "program")
    total, held = summary["energy"]["total"], add_figures([one["joules"] for one in programs])
    if total and held and held["value"] < 0.99 * total["value"]:
        rows.append(
            {"name": "(held by no rank)", "joules": {**total, "value": total["value"] - held["value"]}}
        )
    return [Table("Programs", [name_column("Program"), _RANKS, ENERGY, TIME, POWER, KNOWN_BY], rows)]


def _sensor_table(entries: list[SensorEntry]) -> list[Table]:
    """Give each sensor a row or, if there are many, each kind of sensor."""
    groups: dict[tuple[str, str, bool], list[Figure]] = {}
    is_few = len(entries) <= _MOST_SENSORS
    for one in entries:
        name = sensor_label(one["node"], one["id"]) if is_few else one["domain"]
        groups.setdefault((name, one["source"], one["counted"]), []).append(one["joules"])
    rows = [
        {
            "name": name if is_few else f"{len(group)} x {DOMAIN_NAMES.get(name, name)}",
            "source": source,
            "joules": add_figures(group),
            "counted": "yes" if counted else "not counted",
        }
        for (name, source, counted), group in groups.items()
    ]
    columns = [name_column("Sensor"), Column("Source", "source", is_text=True), ENERGY, RANGE]
    return [Table("Sensors", [*columns, Column("Counted", "counted", is_text=True)], rows)] if rows else []


def _uncounted_gpus(summary: Summary) -> list[str]:
    counted = {(one["node"], one["id"]) for one in summary["sensors"] if one["counted"]}
    idle = {
        (one["node"], one["id"]): one["joules"]
        for one in summary["sensors"]
        if one["domain"] == "gpu" and not one["ranks"] and (one["node"], one["id"]) not in counted
    }
    joules = written(add_figures(list(idle.values())), joule_unit)
    return (
        [f"Not counted: {joules} of {plural(len(idle), 'unused GPU')}; see --scope node."]
        if idle and summary["scope"] == "job"
        else []
    )


def _legend(summary: Summary, view: View) -> Notes:
    sentences = [kernel_table.timing_sentence(summary["job"])]
    if view.verbose:
        sentences.append("A total's range includes its sensors' own tolerance.")
        if count := summary["job"]["kernels"]:
            sentences.append(f"Kokkos ran {plural(count, 'kernel')}.")
    return Notes(sentences, is_legend=True)


def blocks(summary: Summary, view: View) -> list[Block]:
    """Give all that the view asks for."""
    summary = as_shown(summary)
    where = [
        *kernel_table.kernel_table(summary, view),
        *phase_table(summary, view),
        *region_table(summary, view),
    ]
    where = [*([] if view.by else where), *function_table.function_tables(summary, view)]
    tables = [
        *part_table(summary, view),
        *step_table(summary, view.most),
        *_program_table(summary, view.most),
    ]
    tables += where + (_sensor_table(summary["sensors"]) if view.verbose else [])
    unmatched = (
        [f"No region, kernel or function has {view.filter!r} in its name."]
        if view.filter and not where
        else []
    )
    remarks = [
        *function_table.waiting_sentences(summary),
        *answer.footprint_sentences(summary, view.for_paper),
        answer.slurm_sentence(summary),
    ]
    return [
        *_head(summary),
        _savings(summary),
        *tables,
        Notes([*unmatched, *remarks, *_uncounted_gpus(summary)]),
        _legend(summary, view),
        Notes(answer.notes(summary, view.verbose, kernel_table.rejection_sentences(summary)), is_list=True),
    ]


def _tables_by_worth(summary: Summary, view: View) -> list[Table]:
    marked = [
        *kernel_table.kernel_table(summary, view),
        *phase_table(summary, view),
        *region_table(summary, view),
    ]
    sampled = function_table.function_tables(summary, view)
    where = [*sampled, *marked] if function_table.holds_most(summary) else [*marked, *sampled]
    return [*step_table(summary, view.most), *_program_table(summary, view.most), *where]


def _screens(summary: Summary) -> Iterator[list[Block]]:
    """Offer ever shorter answers. Each has the best saving, and every warning that bears on the total."""
    grave, advice, _ = answer.ranked_notes(summary)
    remarks = [*answer.footprint_sentences(summary, False), answer.slurm_sentence(summary)]
    remarks += [kernel_table.timing_sentence(summary["job"]), kernel_table.agreement_sentence(summary)]
    more = [*(one["message"] for one in summary["findings"] if one["code"] == "mpi_wait")]
    more += [*function_table.waiting_sentences(summary), *_uncounted_gpus(summary), *advice[:1]]
    tables = functools.cache(lambda most: _tables_by_worth(summary, View(most_rows=most)))
    parts = [one._replace(rows=one.rows[:-1] or one.rows) for one in part_table(summary, View())]
    for count, rows, findings, has_more in _SCREENS:
        shown = [*parts, *tables(rows)[:count]]
        has_mark = any("~" in cell for table in shown for row in table.texts() for cell in row[1:])
        last = f"{DOUBT_LEGEND} " * has_mark + "Add -v for more."
        notes = Notes([*grave, *remarks, *more * has_more, last])
        yield [*_head(summary), _savings(summary, findings), *shown, notes]


def full(summary: Summary, view: View | None = None) -> str:
    """Write what ``hpcenergy summarize`` prints. With no option, that is one screen."""
    if view not in (None, View()):
        return as_text(blocks(summary, view or View()))
    for screen in _screens(as_shown(summary)):
        if (text := as_text(screen)).count("\n") < _SCREEN_LINES:
            break
    return text


def short(summary: Summary, path: str) -> str:
    """Write the few lines that end a job's log."""
    summary = as_shown(summary)
    timing = kernel_table.timing_sentence(summary["job"]), kernel_table.agreement_sentence(summary)
    parts: list[Block] = [
        Notes([f"hpcenergy: {_facts(summary)}", *answer.lead(summary)]),
        _savings(summary, 1),
        *part_table(summary, View(), with_idle=False),
        *step_table(summary, _MOST_STEPS_IN_A_LOG),
        Notes([*answer.footprint_sentences(summary, False), answer.slurm_sentence(summary), *timing]),
        Notes(answer.notes_for_a_log(summary), is_list=True),
    ]
    lines = [as_text([part], LOG_WIDTH) for part in parts]
    return "\n".join([*filter(None, lines), f"More: hpcenergy summarize {shorten(shlex.quote(path), 4096)}"])


def csv(summary: Summary) -> str:
    """Write one row for the job, one for each region, and one for what lies outside regions."""
    job, outside = (
        job_row(summary),
        breakdown_row("(outside regions)", summary["outside_regions"], None, summary),
    )
    job |= {"path": job["name"], "kind": "job"}
    job |= {f"work_{key}": job[key] for key in ("per_second", "per_kilojoule")}
    outside |= {"path": outside["name"], "kind": "outside", "self_joules": outside["joules"]}
    return as_csv(_CSV_FIELDS, [job, *region_rows(summary), outside])
