"""The Trace Event JSON that Perfetto opens: a process for each rank, and one for each node's counters."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hpcenergy.analysis.arrays import rows
from hpcenergy.analysis.downsample import longest_calls
from hpcenergy.analysis.names import demangled, short_name
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.analysis.node.meter_series import MeterSeries, meter_series
from hpcenergy.analysis.regions.calls import Slice, slices
from hpcenergy.analysis.wording import plural
from hpcenergy.api.series import ExportData
from hpcenergy.model import roles
from hpcenergy.model.recording import Edge, Floats, Ints, Mask, Rank, Rows
from hpcenergy.model.sensor import UNITS, is_uuid
from hpcenergy.model.stored import StoredRank
from hpcenergy.render.export.calls import STATE_NAMES, CallNames, TracedTime, numbered, trace_states
from hpcenergy.render.text.cells import printable

_DOMAINS = {"gpu": "GPU", "cpu": "CPU package", "ram": "RAM", "combined": "CPU and GPU", "node": "Node"}
_BASES = {"measured": "power", "estimated": "estimated power", "mixed": "partly estimated power"}
_TELEMETRY = ["utilization", "clock", "temperature", "throttle_reasons", "pcie_tx", "pcie_rx", "processes"]
#: About 300 MB of JSON, which the viewer still opens in a browser's memory.
MOST_EVENTS = 4_000_000
_ALL_TIME = 0, 2**63 - 1


def _text(text: str) -> str:
    return json.dumps(printable(text))


class _Events:
    def __init__(self, source: ExportData, span: tuple[int, int], most_events: int) -> None:
        self._span_ns, self._room = span, most_events // max(source.summary["job"]["nodes"], 1)
        self._source, self._origin_ns = source, source.origin_ns
        # Perfetto takes a thread whose id is a process's for that process's main thread.
        self._ids = itertools.count(1)
        self._labels: dict[int, str] = {}
        self._call_names = CallNames(source.regions)
        self.binned = self.left_out = self.longest_step_ns = 0
        self.traced = TracedTime()

    def _at(self, time_ns: int) -> str:
        """Give a time as microseconds from the job's start. A double cannot hold epoch nanoseconds."""
        return f'"ts":{(self._within(time_ns) - self._origin_ns) / 1000:.3f}'

    def _within(self, time_ns: int) -> int:
        return min(max(time_ns, self._span_ns[0], self._origin_ns), self._span_ns[1])

    def _shows(self, begin_ns: int, end_ns: int) -> bool:
        return end_ns >= self._span_ns[0] and begin_ns <= self._span_ns[1]

    def _name(self, what: str, pid: int, tid: int, name: str) -> str:
        return f'{{"ph":"M","name":"{what}_name","pid":{pid},"tid":{tid},"args":{{"name":{_text(name)}}}}}'

    def _counter(self, pid: int, name: str, unit: str, time_ns: Ints, values: Floats) -> Iterator[str]:
        start = f'{{"ph":"C","pid":{pid},"name":{_text(name)},'
        read = np.isfinite(values)
        for at, value in rows(time_ns[read], values[read]):
            yield f'{start}{self._at(at)},"args":{{"({unit})":{value:.9g}}}}}'

    def _power(self, pid: int, label: str, series: MeterSeries) -> Iterator[str]:
        name = f"{label} {_BASES[series.basis]}, {series.meter.sensor.source}"
        name += "" if series.counted.any() else ", not counted"
        # A counter holds its value until the next, so the last is repeated to end its stretch.
        watts = series.watts
        yield from self._counter(pid, name, "W", series.time_ns, np.append(watts, watts[-1]))
        yield from self._flags(pid, name, "1 where filled in", series.time_ns, series.unread)
        if series.counted.any():
            yield from self._flags(pid, name, "1 where not counted", series.time_ns, ~series.counted)

    def _flags(self, pid: int, name: str, unit: str, time_ns: Ints, stretches: Mask) -> Iterator[str]:
        """Mark some of the stretches between the times with a counter of its own, if there are any."""
        if stretches.any():
            flags = np.append(stretches, False).astype(float)
            changes = np.diff(flags, prepend=-1) != 0
            yield from self._counter(pid, name, unit, time_ns[changes], flags[changes])

    def _counters(self, pid: int, energy: NodeEnergy, step_ns: int) -> Iterator[str]:
        node = energy.node
        found = meter_series(energy)
        domains = {s.meter.id: s.meter.sensor.domain for s in found}
        domains |= {r.sensor.id: r.sensor.domain for r in node.sensors if set(_TELEMETRY) & set(r.traces)}
        # A GPU's place among those that the sampler saw need not be its index, so it goes by its UUID.
        labels = {name: f"{_DOMAINS[domain]} {_short(name, node.host)}" for name, domain in domains.items()}
        for name, number in zip(labels, numbered(list(labels.values())), strict=True):
            labels[name] += f" #{number + 1}" if number else ""
        for series in found:
            yield from self._power(pid, labels[series.meter.id], series.averaged(self._span_ns, step_ns))
        begin_ns = max(min(rank.begin_ns for rank in node.ranks), self._span_ns[0])
        end_ns = min(max(rank.end_ns for rank in node.ranks), self._span_ns[1])
        for record in node.sensors:
            for quantity in filter(record.traces.__contains__, _TELEMETRY):
                (time_ns, values), unit = record.traces[quantity], UNITS[quantity]
                if quantity.startswith("pcie"):
                    seconds = np.maximum(np.diff(time_ns), 1) / 1e9
                    time_ns, values, unit = time_ns[:-1], values[1:] / seconds / 1e6, "MB/s"
                # The reading before the start is the state at the start.
                first = max(int(np.searchsorted(time_ns, begin_ns, "right")) - 1, 0)
                during = np.arange(first, np.searchsorted(time_ns, end_ns, "right"))
                during = during[np.diff(time_ns[during] // step_ns, prepend=-1) != 0]
                name = f"{labels[record.sensor.id]} {quantity.replace('_', ' ')}"
                yield from self._counter(pid, name, unit, time_ns[during].clip(begin_ns), values[during])

    def _label(self, region: int) -> str:
        if region not in self._labels:
            regions = self._source.regions
            self._labels[region] = (
                f'"name":{_text(regions.names[region])},"cat":{_text(regions.kinds[region])}'
            )
        return self._labels[region]

    def _span(self, pid: int, tid: int, name: str, begin_ns: int, end_ns: int) -> Iterator[str]:
        for phase, time_ns in (("B", begin_ns), ("E", end_ns)) if self._shows(begin_ns, end_ns) else ():
            place = f'"pid":{pid},"tid":{tid},{self._at(time_ns)}'
            yield f'{{"ph":"{phase}",{place},"name":{_text(name)},"cat":"hpcenergy"}}'

    def _lane(self, pid: int, lane: int, calls: Iterator[tuple[int, Slice]]) -> Iterator[str]:
        """Give a lane's calls as begins and ends, whose order nests calls that have equal times."""
        tid = next(self._ids)
        yield self._name("thread", pid, tid, f"lane {lane}")
        place = f'"pid":{pid},"tid":{tid}'
        stack: list[tuple[int, int]] = []
        for position, call in calls:
            while stack and stack[-1][0] != call.parent:
                yield f'{{"ph":"E",{place},{self._at(stack.pop()[1])}}}'
            yield f'{{"ph":"B",{place},{self._at(call.begin_ns)},{self._label(call.region)}}}'
            stack.append((position, call.end_ns))
        for _, end_ns in reversed(stack):
            yield f'{{"ph":"E",{place},{self._at(end_ns)}}}'

    def _gpu_label(self, region: int, name: int, in_full: bool = False) -> str:
        called = self._call_names.of(region, name)
        arguments = {"region": "/".join(self._source.regions.path(region))}
        arguments |= {"full_name": called.full} if in_full and called.full != called.short else {}
        listed = ",".join(f'"{key}":{_text(value)}' for key, value in arguments.items() if value)
        label = f'"name":{_text(called.short)},"cat":"gpu_{called.kind}"'
        return f'{label},"args":{{{listed}}}' if listed else label

    def _stream(self, pid: int, title: str, calls: Rows, labels: dict[tuple[int, int], str]) -> Iterator[str]:
        """Give a stream's calls. Perfetto drops slices that overlap, so those go to further tracks.

        ``labels`` has what the rank's earlier calls were given. The first of each has its name in full.
        """
        tids: list[int] = []
        ends: list[int] = []
        for begin_ns, end_ns, region, name in rows(
            *(calls[key] for key in ("time_ns", "end_ns", "region", "name"))
        ):
            # Perfetto may read a time 1 ns early, so calls that touch count as overlapping.
            row = next((row for row, busy_ns in enumerate(ends) if busy_ns < begin_ns), len(ends))
            if row == len(ends):
                tids.append(next(self._ids))
                ends.append(0)
                yield self._name("thread", pid, tids[row], f"{title}, overlap {row}" if row else title)
            ends[row] = end_ns
            if not (label := labels.get((region, name))):
                label = self._gpu_label(region, name, in_full=True)
                labels[region, name] = self._gpu_label(region, name)
            length_ns = self._within(end_ns) - self._within(begin_ns)
            when = f'{self._at(begin_ns)},"dur":{length_ns / 1000:.3f}'
            yield f'{{"ph":"X","pid":{pid},"tid":{tids[row]},{when},{label}}}'

    def _gpus(self, pid: int, rank: Rank, host: str) -> Iterator[str]:
        """Give, for each GPU of each of a rank's processes, when it was traced and then its streams."""
        self.traced.add(rank)
        calls = rank.gpu_calls
        labels: dict[tuple[int, int], str] = {}
        keys = calls["track"].astype(np.uint32) << 16 | calls["stream"]
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        gpus = [f"GPU {_short(trace.gpu, host)}" for trace in rank.gpu_traces]
        for position, (trace, gpu, number) in enumerate(
            zip(rank.gpu_traces, gpus, numbered(gpus), strict=True)
        ):
            title, tid = f"{gpu} (process {number + 1})" if number else gpu, next(self._ids)
            yield self._name("thread", pid, tid, f"{title} tracing")
            for state, begin_ns, end_ns in trace_states(trace):
                yield from self._span(pid, tid, STATE_NAMES[state], begin_ns, end_ns)
            for key in np.unique(keys[keys >> 16 == position]):
                own = order[np.searchsorted(keys, key) : np.searchsorted(keys, key, "right")]
                yield from self._stream(pid, f"{title} stream {key & 0xFFFF}", calls[own], labels)

    def _replays(self, pid: int, rank: Rank) -> Iterator[str]:
        """Give the pauses for replays, whose power would otherwise seem that of an idle GPU."""
        if replays := [one for one in rank.replays if one.end_ns > one.begin_ns and one.symbol]:
            tid = next(self._ids)
            yield self._name("thread", pid, tid, "replays")
            for one in replays:
                name = f"replay of {one.label or short_name(demangled(one.symbol))}"
                yield from self._span(pid, tid, name, one.begin_ns, one.end_ns)

    def _rank(self, stored: StoredRank, host: str, room: int) -> Iterator[str]:
        whole = replace(stored.with_events(), gpu_calls=stored.gpu_calls.whole())
        rank, left_out = longest_calls(whole, self._span_ns, room)
        self.left_out += left_out
        pid = next(self._ids)
        name = f"rank {rank.number}" if rank.number >= 0 else "process"
        if roles.role(rank) or roles.is_parent(rank):
            name = rank.facts.get("command") or rank.facts.get("program", name)
        remark = ", longest calls only" if left_out else ""
        yield self._name("process", pid, pid, f"{name} on {host}{remark}")
        yield self._name("thread", pid, pid, "lifetime")
        yield from self._span(pid, pid, name, rank.begin_ns, rank.end_ns)
        found = enumerate(slices(rank, self._source.regions))
        calls = (call for call in found if self._shows(call[1].begin_ns, call[1].end_ns))
        for lane, group in itertools.groupby(calls, lambda call: call[1].lane):
            yield from self._lane(pid, lane, group)
        for totals in stored.totals.pieces():
            self.binned += int(totals["calls"].sum())
        for lane in np.unique(rank.events["lane"][rank.events["edge"] == Edge.PAUSE]).tolist():
            tid = next(self._ids)
            yield self._name("thread", pid, tid, f"lane {lane}, not traced")
            events = rank.events[rank.events["lane"] == lane]
            times = np.append(events["time_ns"], max(rank.end_ns, events["time_ns"][-1])).tolist()
            for at in np.flatnonzero(events["edge"] == Edge.PAUSE).tolist():
                yield from self._span(pid, tid, "calls kept only as totals", times[at], times[at + 1])
        yield from self._gpus(pid, rank, host)
        yield from self._replays(pid, rank)

    def _node(self, node: MeasuredNode) -> Iterator[str]:
        """Give a node's share of the events. What its counters do not need of one half goes to the calls."""
        host, room = node.outline.host, self._room
        ranks = [one for one in node.stored.ranks if roles.role(one.rank) != roles.WATCHER]
        needs = [len(one.events) + len(one.gpu_calls) for one in ranks]
        if node.counts:
            pid, first_ns, last_ns = next(self._ids), node.use.origin_ns, node.use.spans[-1][1]
            yield self._name("process", pid, pid, f"{host} sensors")
            counts = [len(rows) for one in node.stored.sensors for rows in one.traces.values()]
            shown_ns = self._within(last_ns) - self._within(first_ns)
            need, step_ns = sum(counts) * shown_ns // max(last_ns - first_ns, 1), 1
            if need > (for_counters := max(room // 2, room - sum(needs), 1)):
                step_ns = max(shown_ns * len(counts) // for_counters, 1)
                self.longest_step_ns = max(self.longest_step_ns, step_ns)
            room -= min(need, for_counters)
            for energy in node.stretches(self._span_ns):
                yield from self._counters(pid, energy, step_ns)
        for one, share in zip(ranks, _fair_shares(needs, room), strict=True):
            if self._shows(one.rank.begin_ns, one.rank.end_ns):
                yield from self._rank(one, host, share)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self._node, self._source.nodes))


def _fair_shares(needs: list[int], room: int) -> list[int]:
    """Share room equally, but for what those who need less leave to the others."""
    shares = [0] * len(needs)
    for done, position in enumerate(np.argsort(needs).tolist()):
        shares[position] = max(room, 0) // (len(needs) - done)
        room -= min(needs[position], shares[position])
    return shares


def _short(name: str, host: str) -> str:
    return name[4:12] if is_uuid(name) else name.removeprefix(f"{host}:")


def write(source: ExportData, path: str, span: tuple[int, int] | None = None, thin: bool = True) -> list[str]:
    """Write the trace, and return what it could not hold."""
    events = _Events(source, span or _ALL_TIME, MOST_EVENTS if thin else 2**62)
    about = {"command": source.summary["job"]["command"], "origin_epoch_ns": source.origin_ns}
    with open(path, "x", encoding="ascii") as file:
        file.write('{"traceEvents":[')
        file.writelines(f"{',' if at else ''}\n{event}" for at, event in enumerate(events))
        file.write(f'\n],"displayTimeUnit":"ns","otherData":{json.dumps(about)}}}\n')
    binned = f"{plural(events.binned, 'call')} kept only as totals have no slices; a track marks their time"
    notes = [binned] if events.binned else []
    thinned = [f"the shortest {plural(events.left_out, 'call')} are left out"] if events.left_out else []
    thinned += (
        [f"counters have steps of up to {step_ns / 1e9:.3g} s"] if (step_ns := events.longest_step_ns) else []
    )
    if thinned:
        notes.append(f"so that the file opens, {' and '.join(thinned)}; --from and --to show a part in full")
    return notes + events.traced.notes("each GPU's tracing track shows when")
