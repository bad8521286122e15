"""A folder of tables. Times are seconds from the job's start, as a spreadsheet rounds epoch nanoseconds."""

from __future__ import annotations

import contextlib
import csv
import functools
import math
import os
from collections.abc import Iterator

from hpcenergy.analysis.arrays import rows
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.meter_series import meter_series
from hpcenergy.analysis.regions.calls import calls
from hpcenergy.analysis.wording import plural
from hpcenergy.api.export import ExportData
from hpcenergy.model.recording import ROOT, Node
from hpcenergy.model.sensor import UNITS
from hpcenergy.render.text.json_csv import spreadsheet_text

_SENSOR = ["node", "sensor", "domain", "source"]
HEADERS = {
    "calls.csv": ["node", "rank", "lane", "path", "kind", "begin_seconds", "end_seconds"],
    "binned_calls.csv": ["node", "rank", "path", "kind", "end_seconds", "calls", "self_seconds"],
    "samples.csv": [*_SENSOR, "quantity", "unit", "seconds", "value"],
    "power.csv": [*_SENSOR, "counted", "begin_seconds", "end_seconds", "watts", "basis"],
}

_Rows = Iterator[list[object]]


class _Tables:
    def __init__(self, source: ExportData) -> None:
        self._origin_ns, regions = source.origin_ns, source.regions
        self._region = functools.cache(
            lambda number: _texts("/".join(regions.path(number)), regions.kinds[number])
        )

    def _seconds(self, time_ns: int) -> str:
        return f"{(time_ns - self._origin_ns) / 1e9:.9f}"

    def calls(self, node: Node) -> _Rows:
        for rank in node.ranks:
            found, who = calls(rank), [*_texts(node.host), rank.number]
            for lane, region, *times in rows(
                *(found[key] for key in ("lane", "region", "begin_ns", "end_ns"))
            ):
                yield [*who, lane, *self._region(region), *map(self._seconds, times)]

    def binned_calls(self, node: Node) -> _Rows:
        for rank in node.ranks:
            found, who = rank.totals[rank.totals["region"] != ROOT], [*_texts(node.host), rank.number]
            columns = (found[key] for key in ("region", "time_ns", "calls", "own_ns"))
            for region, time_ns, count, own_ns in rows(*columns):
                yield [*who, *self._region(region), self._seconds(time_ns), count, own_ns / 1e9]

    def samples(self, node: Node) -> _Rows:
        for record in node.sensors:
            sensor = record.sensor
            for quantity, trace in record.traces.items():
                what = _texts(node.host, sensor.id, sensor.domain, sensor.source)
                what += _texts(quantity, UNITS.get(quantity, ""))
                for time_ns, value in rows(*trace):
                    yield [*what, self._seconds(time_ns), value if math.isfinite(value) else None]

    def power(self, energy: NodeEnergy) -> _Rows:
        for one in meter_series(energy):
            sensor, basis = one.meter.sensor, one.basis
            what = _texts(energy.node.host, one.meter.id, sensor.domain, sensor.source)
            columns = one.counted, one.time_ns[:-1], one.time_ns[1:], one.watts, one.unread
            for counted, *times, watts, unread in rows(*columns):
                yield [
                    *what,
                    counted,
                    *map(self._seconds, times),
                    f"{watts:.9g}",
                    "filled in" if unread else basis,
                ]


def _texts(*texts: str) -> list[str]:
    return [spreadsheet_text(text) for text in texts]


def write(source: ExportData, folder: str) -> list[str]:
    """Write the tables into a folder, and return notes for the user."""
    tables, binned = _Tables(source), 0
    with contextlib.ExitStack() as stack:
        writers = []
        for name, header in HEADERS.items():
            file = stack.enter_context(open(os.path.join(folder, name), "x", encoding="utf-8", newline=""))
            writers.append(csv.writer(file, lineterminator="\n"))
            writers[-1].writerow(header)
        for node, energy in source.nodes:
            binned += sum(int(rank.totals["calls"].sum()) for rank in node.ranks)
            power = tables.power(energy) if energy else iter([])
            contents = tables.calls(node), tables.binned_calls(node), tables.samples(node), power
            for writer, content in zip(writers, contents, strict=True):
                writer.writerows(content)
    return [f"{plural(binned, 'call')} kept only as totals are in binned_calls.csv"] if binned else []
