"""The tables of a machine's rooflines, and their text for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from hpcenergy.analysis.wording import number, plural, some_of
from hpcenergy.api.columns import Row
from hpcenergy.render.text.cells import DOMAIN_NAMES, DOUBT_LEGEND, in_doubt, paragraph, shorten, written
from hpcenergy.render.text.grids import KNOWN_BY, Column, Table, as_text, explanations, name_column
from hpcenergy.roofline.result import ExtremeKey, Placed, PlacedRegion, Rooflines, Series, TimeRoofline

_MOST_REGIONS = 40
_SPREAD: dict[ExtremeKey, str] = {
    "gbytes_per_second": "GB/s",
    "gflops_per_second": "GFLOP/s",
    "watts": "W",
    "gflops_per_joule": "GFLOP/J",
}


def percent(fraction: float, decimals: int = 0) -> str:
    return f"{round(100 * fraction, decimals) + 0.0:.{decimals}f}%"


def series_title(series: Series) -> str:
    title = f"{series['device'].upper()} {series['precision'].upper()}, {series['memory']} memory"
    return f"{title}, {series['data']}" + (", together" if series["company"] == "together" else "")


def facts(result: Rooflines) -> str:
    job = result["job"]
    counts = [plural(job["nodes"], "node"), plural(job["ranks"], "rank"), plural(job["gpus"], "GPU")]
    counts += [] if job["complete"] else ["INCOMPLETE"]
    hardware = some_of([shorten(name, 60) for name in job["hardware"]])
    return "; ".join(filter(None, [hardware, ", ".join(counts)]))


def _fit_error(point: Row) -> str:
    if point["capped"]:
        return "capped"
    predicted, watts = point["predicted_watts"], point["watts"]
    return percent(predicted / watts["value"] - 1, 1) if watts and predicted is not None else "-"


def _time(roofs: TimeRoofline) -> str:
    streaming = f"{number(roofs['gbytes_per_second'])} GB/s"
    if fraction := roofs["fraction_of_reference"]:
        streaming += f" ({percent(fraction)} of a {roofs['reference'].split()[-1]})"
    compute = f"{number(roofs['gflops_per_second'])} GFLOP/s"
    if fraction := roofs["fraction_of_fma_peak"]:
        compute += f" ({percent(fraction)} of the FMA peak)"
    ridge = f"; ridge at {number(roofs['ridge'])} flop/byte" if roofs["ridge"] else ""
    return f"{streaming}, {compute}{ridge}."


def _fit(series: Series) -> str:
    if not (fit := series["fit"]):
        return f"none, since {series['no_fit']}."
    capped = sum(point["capped"] for point in series["points"])
    return (
        f"{number(fit['constant_watts'])} W + {number(fit['pj_per_flop'])} pJ/flop + "
        f"{number(fit['pj_per_byte'])} pJ/byte, from {fit['points']} points"
        + (f" ({capped} capped left out)" if capped else "")
        + f". Residual {percent(fit['residual'], 1)}; an unseen point is off by "
        f"{percent(fit['unseen_error_typical'], 1)}, at worst {percent(fit['unseen_error_worst'], 1)}."
    )


def _power(series: Series) -> str:
    sensors = [
        "one sensor across CPU and GPU, not split" if domain == "combined" else DOMAIN_NAMES[domain]
        for domain in series["sensors"]
    ]
    parts = [" and ".join(sensors) or "no sensor"]
    parts += [f"idle {written(series['idle_watts'])} W"] if series["idle_watts"] else []
    parts += [f"limit {number(series['limit_watts'])} W"] if series["limit_watts"] else []
    return "; ".join(parts) + "."


def _remarks(series: Series) -> Iterator[tuple[str, str]]:
    """Give the sentences that follow a series' table, each with its heading."""
    yield "Time", _time(series["time_roofline"])
    if energy := series["energy_roofline"]:
        yield (
            "Energy",
            f"at best {written(energy['best'])} GFLOP/J, at {energy['best_intensity']:g} flop/byte.",
        )
    yield "Power", _power(series)
    yield "Fit", _fit(series)
    if spread := series["spread"]:
        ranges = [
            f"{written(ends['least'])} to {written(ends['most'])} {unit}"
            for key, unit in _SPREAD.items()
            if (ends := spread[key])
        ]
        devices = plural(len(series["devices"]), "GPU" if series["device"] == "gpu" else "node")
        sentence = f"the table is the mean of {devices}, whose highest are {', '.join(ranges)}."
        if ends := spread["gflops_per_second"]:
            ranks = ends["least_ranks"]
            sentence += f" Slowest: {'ranks' if len(ranks) > 1 else 'rank'} {some_of(ranks)}."
        yield "Spread", sentence


_INTENSITY = Column("Flop/byte", lambda row: f"{row['intensity']:g}")
_SPEED, _EFFICIENCY = Column("GFLOP/s", "gflops_per_second"), Column("GFLOP/J", "gflops_per_joule")


def series_table(series: Series) -> Table:
    rows = [
        {**point, "joules": point["watts"]}
        for point in sorted(series["points"], key=lambda one: -one["load"])
    ]
    columns = [
        _INTENSITY,
        Column("Load", lambda row: percent(row["load"])),
        _SPEED,
        Column("GB/s", "gbytes_per_second"),
    ]
    columns += [Column("Watts", "watts"), _EFFICIENCY, Column("Fit is off", _fit_error), KNOWN_BY]
    notes = [f"{name}: {sentence}" for name, sentence in _remarks(series)]
    return Table(series_title(series), columns, rows, notes, keys=2)


def loss_table(result: Rooflines) -> list[Table]:
    headings = {"streaming_loss": "Streaming", "compute_loss": "Compute", "worst_loss": "At worst"}
    rows = [
        {"name": entry["series"].removesuffix(" together")}
        | {key: percent(entry[key], 1) for key in ("streaming_loss", "compute_loss", "worst_loss")}
        for entry in result["together"]
    ]
    columns = [
        name_column("Speed lost when together"),
        *(Column(name, key) for key, name in headings.items()),
    ]
    return [Table("CPU and GPU together", columns, rows)] if rows else []


def longest_regions(placed: Placed, count: int) -> list[PlacedRegion]:
    return sorted(placed["regions"], key=lambda region: -region["seconds"])[:count]


def placed_table(result: Rooflines) -> list[Table]:
    if not ((placed := result["placed"]) and placed["regions"]):
        return []
    rows = [
        {
            **region,
            "name": "/".join(region["path"]),
            "roof": roof["series"].split()[1].upper(),
            "of_time": percent(roof["fraction_of_time_roof"], 1),
            "of_energy": f"{written(part, ('', 0.01), 2)}%"
            if (part := roof["fraction_of_energy_roof"])
            else None,
            "joules": region["gflops_per_joule"],
        }
        for region in longest_regions(placed, _MOST_REGIONS)
        for roof in region["roofs"]
    ]
    columns = [name_column("Region"), Column("Roof", "roof", is_text=True), Column("Flop/byte", "intensity")]
    columns += [_SPEED, Column("Of roof", "of_time"), _EFFICIENCY, Column("Of roof", "of_energy"), KNOWN_BY]
    one = "GPU" if placed["device"] == "gpu" else "node"
    notes = [f"Rates are for one {one}. Read the roof of the precision that the region uses."]
    if (left_out := len(placed["regions"]) - _MOST_REGIONS) > 0:
        notes.append(f"{plural(left_out, 'shorter region')} not shown; the JSON has all.")
    return [Table(f"Placed: {shorten(placed['job'], 72)}", columns, rows, notes, [KNOWN_BY.heading])]


def text(result: Rooflines) -> str:
    blocks, tables = [paragraph(facts(result), "Roofline: ")], []
    for series in result["series"]:
        tables.append(table := series_table(series)._replace(notes=()))
        blocks.append([table.title, as_text([table])])
        for name, sentence in _remarks(series):
            blocks[-1] += paragraph(sentence, f"{name + ':':8}", " " * 8)
    if not result["series"]:
        blocks.append(["No point was measured."])
    blocks += [[as_text([table])] for table in loss_table(result)]
    for table in placed_table(result):
        tables.append(table)
        blocks.append([table.title, as_text([table])])
    notes = [DOUBT_LEGEND] if any(in_doubt(series["idle_watts"]) for series in result["series"]) else []
    blocks.append(paragraph(" ".join(dict.fromkeys(notes + explanations(tables))), rest=""))
    warnings = [one["message"] for one in result["warnings"]]
    for title, messages in (("Skipped:", result["skipped"]), ("Warnings:", warnings)):
        if messages:
            blocks.append([title, *(line for one in messages for line in paragraph(one, "- "))])
    return "\n\n".join("\n".join(block) for block in blocks if block)
