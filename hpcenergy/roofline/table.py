"""A machine's rooflines, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from hpcenergy.analysis.wording import number, plural, some_of
from hpcenergy.model.results.figure import Figure, Marks, Rate
from hpcenergy.render.text import grids
from hpcenergy.render.text.answer import DOMAIN_NAMES
from hpcenergy.render.text.cells import columns, legend, marked, paragraph, shorten
from hpcenergy.render.text.notes import warning_lines
from hpcenergy.roofline.result import (
    ExtremeKey,
    Placed,
    PlacedRegion,
    Rooflines,
    Series,
    SweepPoint,
    TimeRoofline,
)

Rows = list[list[str]]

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


def _fit_error(point: SweepPoint) -> str:
    if point["capped"]:
        return "capped"
    predicted, watts = point["predicted_watts"], point["watts"]
    return percent(predicted / watts["value"] - 1, 1) if watts and predicted is not None else "-"


def point_rows(series: Series) -> Rows:
    """Return a header, and a row for each of a series' points."""
    return [["Flop/byte", "Load", "GFLOP/s", "GB/s", "Watts ", "GFLOP/J ", "Fit is off"]] + [
        [
            f"{point['intensity']:g}",
            percent(point["load"]),
            number(point["gflops_per_second"]),
            number(point["gbytes_per_second"]),
            marked(point["watts"]),
            marked(point["gflops_per_joule"]),
            _fit_error(point),
        ]
        for point in sorted(series["points"], key=lambda point: -point["load"])
    ]


def _plain(value: Figure | Rate | float) -> str:
    return marked(value).strip() if isinstance(value, dict) else number(value)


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
    parts += [f"idle {_plain(series['idle_watts'])} W"] if series["idle_watts"] else []
    parts += [f"limit {number(series['limit_watts'])} W"] if series["limit_watts"] else []
    return "; ".join(parts) + "."


def remarks(series: Series) -> Iterator[tuple[str, str]]:
    """Give the sentences that follow a series' table, each with its heading."""
    yield "Time", _time(series["time_roofline"])
    if energy := series["energy_roofline"]:
        yield (
            "Energy",
            f"at best {_plain(energy['best'])} GFLOP/J, at {energy['best_intensity']:g} flop/byte.",
        )
    yield "Power", _power(series)
    yield "Fit", _fit(series)
    if spread := series["spread"]:
        ranges = [
            f"{_plain(ends['least'])} to {_plain(ends['most'])} {unit}"
            for key, unit in _SPREAD.items()
            if (ends := spread[key])
        ]
        devices = plural(len(series["devices"]), "GPU" if series["device"] == "gpu" else "node")
        sentence = f"the table is the mean of {devices}, whose highest are {', '.join(ranges)}."
        if ends := spread["gflops_per_second"]:
            ranks = ends["least_ranks"]
            sentence += f" Slowest: {'ranks' if len(ranks) > 1 else 'rank'} {some_of(ranks)}."
        yield "Spread", sentence


def loss_rows(result: Rooflines) -> Rows:
    return [["Speed lost when together", "Streaming", "Compute", "At worst"]] + [
        [
            entry["series"].removesuffix(" together"),
            *(percent(entry[key], 1) for key in ("streaming_loss", "compute_loss", "worst_loss")),
        ]
        for entry in result["together"]
    ]


def longest_regions(placed: Placed, count: int) -> list[PlacedRegion]:
    return sorted(placed["regions"], key=lambda region: -region["seconds"])[:count]


def placed_rows(placed: Placed, room: int) -> Rows:
    rows = [["Region", "Roof", "Flop/byte", "GFLOP/s", "Of roof", "GFLOP/J ", "Of roof "]]
    for region in longest_regions(placed, _MOST_REGIONS):
        for roof in region["roofs"]:
            of_energy = marked(roof["fraction_of_energy_roof"], 0.01, 2)
            rows.append(
                [
                    shorten("/".join(region["path"]), room),
                    roof["series"].split()[1].upper(),
                    number(region["intensity"]),
                    number(region["gflops_per_second"]),
                    percent(roof["fraction_of_time_roof"], 1),
                    marked(region["gflops_per_joule"]),
                    of_energy[:-1] + ("%" if roof["fraction_of_energy_roof"] else "") + of_energy[-1],
                ]
            )
    return rows


def placed_note(placed: Placed) -> str:
    one = "GPU" if placed["device"] == "gpu" else "node"
    note = f"Rates are for one {one}. Read the roof of the precision that the region uses."
    left_out = len(placed["regions"]) - _MOST_REGIONS
    return (
        f"{note} {plural(left_out, 'shorter region')} not shown; the JSON has all." if left_out > 0 else note
    )


def _grid(rows: Rows, left: int = 0) -> list[str]:
    parts = grids.split_to_fit(grids.Grid(rows, keys=max(left, 2)))
    return [line for part in parts for line in columns(part.rows, left)]


def text(result: Rooflines) -> str:
    blocks = [paragraph(facts(result), "Roofline: ")]
    for series in result["series"]:
        lines = [series_title(series), *_grid(point_rows(series))]
        for name, sentence in remarks(series):
            lines += paragraph(sentence, f"{name + ':':8}", " " * 8)
        blocks.append(lines)
    if not result["series"]:
        blocks.append(["No point was measured."])
    if result["together"]:
        blocks.append(_grid(loss_rows(result), 1))
    figures: list[Marks | None] = [
        point["watts"] for series in result["series"] for point in series["points"]
    ]
    figures += [series["idle_watts"] for series in result["series"]]
    if (placed := result["placed"]) and placed["regions"]:
        title = f"Placed: {shorten(placed['job'], 72)}"
        blocks.append([title, *_grid(placed_rows(placed, 22), 2), *paragraph(placed_note(placed), rest="")])
        figures += [region["gflops_per_joule"] for region in placed["regions"]]
    blocks.append(paragraph(" ".join(legend(figures))))
    if result["skipped"]:
        blocks.append(["Skipped:", *(line for one in result["skipped"] for line in paragraph(one, "- "))])
    if result["warnings"]:
        blocks.append(["Warnings:", *warning_lines(result["warnings"])])
    return "\n\n".join("\n".join(block) for block in blocks if block)
