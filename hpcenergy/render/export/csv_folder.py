"""A folder of tables. Times are seconds from the job's start, as a spreadsheet rounds epoch nanoseconds."""

from __future__ import annotations

import contextlib
import csv
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

from hpcenergy.analysis.regions.calls import calls
from hpcenergy.analysis.wording import plural
from hpcenergy.model.recording import ROOT, Node
from hpcenergy.model.sensor import UNITS
from hpcenergy.render.export.job_data import Source, power, rows
from hpcenergy.render.text.json_csv import spreadsheet_text

_SENSOR = ["node", "sensor", "domain", "source"]
HEADERS = {
    "calls.csv": ["node", "rank", "lane", "path", "kind", "begin_seconds", "end_seconds"],
    "binned_calls.csv": ["node", "rank", "path", "kind", "end_seconds", "calls", "self_seconds"],
    "samples.csv": [*_SENSOR, "quantity", "unit", "seconds", "value"],
    "power.csv": [*_SENSOR, "counted", "begin_seconds", "end_seconds", "watts", "basis"],
}

_Rows = Iterator[list[Any]]


class _Tables:
    def __init__(self, source: Source) -> None:
        self._job, self._origin_ns, regions = source.job, source.origin_ns, source.regions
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

    def power(self, node: Node) -> _Rows:
        for one in power(node, self._job)[0]:
            sensor, basis = one.meter.sensor, one.basis
            what = [*_texts(node.host, one.meter.id, sensor.domain, sensor.source), one.counted]
            for *times, watts, unread in rows(one.time_ns[:-1], one.time_ns[1:], one.watts, one.unread):
                yield [*what, *map(self._seconds, times), f"{watts:.9g}", "filled in" if unread else basis]


def _texts(*texts: str) -> list[str]:
    return [spreadsheet_text(text) for text in texts]


def write(source: Source, folder: str) -> list[str]:
    tables, binned = _Tables(source), 0
    makers = [tables.calls, tables.binned_calls, tables.samples, tables.power]
    with contextlib.ExitStack() as stack:
        writers = []
        for name, header in HEADERS.items():
            file = stack.enter_context(open(os.path.join(folder, name), "x", encoding="utf-8", newline=""))
            writers.append(csv.writer(file, lineterminator="\n"))
            writers[-1].writerow(header)
        for node in source.nodes:
            binned += sum(int(rank.totals["calls"].sum()) for rank in node.ranks)
            for writer, make in zip(writers, makers, strict=True):
                writer.writerows(make(node))
    return [f"{plural(binned, 'call')} kept only as totals are in binned_calls.csv"] if binned else []
