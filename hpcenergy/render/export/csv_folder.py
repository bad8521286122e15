"""A folder of tables. Times are seconds from the job's start, as a spreadsheet rounds epoch nanoseconds."""

from __future__ import annotations

import contextlib
import csv
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from hpcenergy.analysis.arrays import rows
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.meter_series import meter_series
from hpcenergy.analysis.regions.calls import calls
from hpcenergy.analysis.wording import plural
from hpcenergy.api.series import ExportData
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, ROOT, Rank
from hpcenergy.model.sensor import UNITS
from hpcenergy.model.stored import StoredNode
from hpcenergy.render.export.calls import STATE_NAMES, TRACED, CallNames, TracedTime, trace_states
from hpcenergy.render.text.grids import spreadsheet_text

_SENSOR = ["node", "sensor", "domain", "source"]
#: Written only if the job has some.
_GPU_CALLS = "gpu_calls.csv"
HEADERS = {
    "calls.csv": ["node", "rank", "lane", "path", "kind", "begin_seconds", "end_seconds"],
    "binned_calls.csv": ["node", "rank", "path", "kind", "end_seconds", "calls", "self_seconds"],
    "samples.csv": [*_SENSOR, "quantity", "unit", "seconds", "value"],
    "power.csv": [*_SENSOR, "counted", "begin_seconds", "end_seconds", "watts", "basis"],
    _GPU_CALLS: [
        *("node", "rank", "gpu", "track", "stream", "path", "name", "kind"),
        *("begin_seconds", "end_seconds", "full_name"),
    ],
}

_Rows = Iterator[list[object]]


class _Tables:
    def __init__(self, source: ExportData) -> None:
        self._origin_ns, regions = source.origin_ns, source.regions
        self._region = functools.cache(
            lambda number: _texts("/".join(regions.path(number)), regions.kinds[number])
        )
        self._kinds, self._call_names = regions.kinds, CallNames(regions)
        self._gpu_cells = functools.cache(self._path_name_and_kind)
        self._given_in_full: set[str] = set()
        self.binned = 0

    def _seconds(self, time_ns: int) -> str:
        return f"{(time_ns - self._origin_ns) / 1e9:.9f}"

    def calls(self, node: StoredNode) -> _Rows:
        for one in node.ranks:
            found, who = calls(one.with_events()), [*_texts(node.node.host), one.rank.number]
            for lane, region, *times in rows(
                *(found[key] for key in ("lane", "region", "begin_ns", "end_ns"))
            ):
                yield [*who, lane, *self._region(region), *map(self._seconds, times)]

    def binned_calls(self, node: StoredNode) -> _Rows:
        for rank, totals in ((one.rank, totals) for one in node.ranks for totals in one.totals.pieces()):
            found, who = totals[totals["region"] != ROOT], [*_texts(node.node.host), rank.number]
            self.binned += int(totals["calls"].sum())
            columns = (found[key] for key in ("region", "time_ns", "calls", "own_ns"))
            for region, time_ns, count, own_ns in rows(*columns):
                # Between CUPTI's windows a Kokkos kernel is counted and not timed.
                is_untimed = not own_ns and rank.gpu_traces and self._kinds[region] in KOKKOS_WORK_KINDS
                seconds = None if is_untimed else own_ns / 1e9
                yield [*who, *self._region(region), self._seconds(time_ns), count, seconds]

    def _path_name_and_kind(self, region: int, name: int) -> list[str]:
        called = self._call_names.of(region, name)
        return [self._region(region)[0], spreadsheet_text(called.short), called.kind]

    def gpu_calls(self, rank: Rank, host: str) -> _Rows:
        """Give the stretches in which a rank's GPU calls are missing, and then the calls."""
        whose = [
            [*_texts(host), rank.number, *_texts(trace.gpu), n] for n, trace in enumerate(rank.gpu_traces)
        ]
        for who, trace in zip(whose, rank.gpu_traces, strict=True):
            for state, *times in trace_states(trace):
                if state != TRACED:
                    label = f"({STATE_NAMES[state]})"
                    yield [*who, None, None, label, state, *map(self._seconds, times), None]
        columns = (rank.gpu_calls[key] for key in ("track", "stream", "region", "name", "time_ns", "end_ns"))
        for position, stream, region, name, *times in rows(*columns):
            called, full = self._call_names.of(region, name), None
            if called.short not in self._given_in_full:
                self._given_in_full.add(called.short)
                full = spreadsheet_text(called.full)
            yield [*whose[position], stream, *self._gpu_cells(region, name), *map(self._seconds, times), full]

    def samples(self, node: StoredNode) -> _Rows:
        for one in node.sensors:
            sensor = one.record.sensor
            for quantity, readings in ((name, r) for name, own in one.traces.items() for r in own.pieces()):
                what = _texts(node.node.host, sensor.id, sensor.domain, sensor.source)
                what += _texts(quantity, UNITS.get(quantity, ""))
                for time_ns, value in rows(readings["time_ns"], readings["value"]):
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
    tables, traced = _Tables(source), TracedTime()
    with contextlib.ExitStack() as stack:

        @functools.cache
        def writer_of(name: str) -> Callable[[Iterable[list[object]]], None]:
            file = stack.enter_context(open(os.path.join(folder, name), "x", encoding="utf-8", newline=""))
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(HEADERS[name])
            return writer.writerows

        writers = [writer_of(name) for name in HEADERS if name != _GPU_CALLS]
        for measured in source.nodes:
            node, power = measured.stored, chain.from_iterable(map(tables.power, measured.stretches()))
            contents = tables.calls(node), tables.binned_calls(node), tables.samples(node), power
            for write_rows, content in zip(writers, contents, strict=True):
                write_rows(content)
            for one in node.ranks:
                traced.add(one.rank)
                if len(one.gpu_calls):
                    writer_of(_GPU_CALLS)(tables.gpu_calls(one.whole(), node.node.host))
    binned = tables.binned
    notes = [f"{plural(binned, 'call')} kept only as totals are in binned_calls.csv"] if binned else []
    return notes + traced.notes(f"the untraced and lost rows of {_GPU_CALLS} show when")
