"""From a log of ``nvidia-smi --query-gpu=... --format=csv`` to nodes and steps. Readings stay on disk."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Floats, Node, Rank, Rows, SensorRecord, Trace
from hpcenergy.model.sensor import Problem, Sensor, is_uuid
from hpcenergy.model.stored import READING, Column, StoredNode, StoredRank, StoredSensor, readings
from hpcenergy.store.combine import splice_sensors
from hpcenergy.store.importers import log_lines, log_times
from hpcenergy.store.importers.log_lines import ADVICE, POWERS, Block
from hpcenergy.store.importers.process import SOURCE, in_order, update_period
from hpcenergy.store.scratch import Scratch

#: For each quantity, its unit and its columns. A later column fills in for an earlier one.
_QUANTITIES = {
    "power": ("W", POWERS),
    "utilization": ("%", ["utilization.gpu"]),
    "clock": ("MHz", ["clocks.current.sm", "clocks.sm"]),
    "temperature": ("C", ["temperature.gpu"]),
}
_LIMIT = "W", ["enforced.power.limit", "power.limit"]
_FACTS = ["name", "driver_version"]
_ROW = np.dtype([("time_ns", "<i8"), *((name, "<f8") for name in _QUANTITIES)])
#: A silence is a stall if it lasts no more than so many readings, or so long.
_STALL_READINGS, _STALL_NS = 10, 5 * 10**9
#: On all other GPUs, and so on one of unknown model, power.draw is the mean of the last second.
_WITHOUT_MEAN = re.compile(r"Tesla|\bA(100|800|30)\b")

_Span = tuple[int, int]


class Log(NamedTuple):
    #: The same however the file was named or saved, so that the run never counts twice.
    identity: str
    nodes: list[StoredNode]


@dataclass
class _Stream:
    """The rows of one run that name the same GPU, or that name none."""

    clock: log_times.WallClock
    model: str
    driver: str
    #: Whether its powers are means of the last second.
    is_mean: bool
    limit_watts: float = 0.0
    rows: Column = field(default_factory=lambda: Column(_ROW))


@dataclass
class _Gpu:
    """One GPU's readings in one run."""

    place: str
    card: str
    stream: _Stream
    traces: dict[str, Column] = field(default_factory=dict)
    #: When it was logged with no more than a stall.
    spans: list[_Span] = field(default_factory=list)
    spacing_ns: float = 0.0
    period_seconds: float = 0.0
    has_power: bool = False
    #: Whether its utilization was 0 in all rows.
    is_idle: bool = True
    digest: hashlib._Hash = field(default_factory=hashlib.sha256)

    def add(self, rows: Rows, scratch: Scratch) -> None:
        """Take the next rows, which are in time order."""
        for name in _QUANTITIES:
            if name == "power" or np.isfinite(rows[name]).any():
                kept = scratch.column(READING, [readings(in_order(rows["time_ns"], rows[name]))])
                self.traces[name] = self.traces.get(name, Column(READING)) + kept
        power = in_order(rows["time_ns"], rows["power"])
        self.digest.update(readings(power).tobytes())
        self.has_power |= bool(np.isfinite(power.values).any())
        self.is_idle &= bool((rows["utilization"] == 0).all())
        gaps = np.diff(power.time_ns)
        if gaps.any() and not self.spacing_ns:
            self.spacing_ns = log_times.spacing_ns(power.time_ns)
            self.period_seconds = max(update_period(power) or 0.0, self.spacing_ns / 1e9)
        longest_ns = max(_STALL_READINGS * self.spacing_ns, _STALL_NS)
        parts = np.split(power.time_ns, np.flatnonzero(gaps > longest_ns) + 1)
        self.spans = _joined(self.spans + [(int(part[0]), int(part[-1])) for part in parts], longest_ns)


def _joined(spans: list[_Span], gap_ns: float = 0) -> list[_Span]:
    """Join the spans that are no further apart than this."""
    found: list[_Span] = []
    for begin, end in sorted(spans):
        if found and begin - found[-1][1] <= gap_ns:
            begin, end = found[-1][0], max(end, found.pop()[1])
        found.append((begin, end))
    return found


def _numbers(block: Block, unit: str, names: list[str]) -> Floats:
    values = np.full(len(block.time_ns), np.nan)
    for name in filter(block.columns.__contains__, names):
        values = np.where(np.isnan(values), block.columns.numbers(name, unit), values)
    return values


def _add_block(streams: dict[tuple[str, ...], _Stream], block: Block, scratch: Scratch) -> None:
    rows, limits = np.empty(len(block.time_ns), _ROW), np.nan_to_num(_numbers(block, *_LIMIT))
    rows["time_ns"] = block.time_ns
    for name, columns in _QUANTITIES.items():
        rows[name] = _numbers(block, *columns)
    positions: dict[tuple[str, ...], list[int]] = {}
    for position, identity in enumerate(block.identities):
        positions.setdefault(identity, []).append(position)
    for identity, own in positions.items():
        if identity not in streams:
            facts = (block.columns.texts(n)[own[0]] if n in block.columns else "" for n in _FACTS)
            model, driver = (text if log_lines.is_value(text) else "" for text in facts)
            is_mean = np.isnan(_numbers(block, "W", POWERS[:1])[own]).all() and not _WITHOUT_MEAN.search(
                model
            )
            clock = log_times.WallClock(int(block.time_ns[own[0]]))
            streams[identity] = _Stream(clock, model, driver, bool(is_mean))
        stream, part = streams[identity], rows[own]
        if block.is_local:
            part["time_ns"] = stream.clock.since_1970(part["time_ns"])
        stream.rows.blocks += scratch.blocks(part)
        stream.limit_watts = max(stream.limit_watts, float(limits[own].max()))


def _gpus(path: Path, place: str, card: str, stream: _Stream, headers: int, scratch: Scratch) -> list[_Gpu]:
    """Sort a stream by time, and divide it among the GPUs that it holds."""
    gpus: list[_Gpu] = []
    queries, unplaced = log_times.ONE_GPU if place or card else None, 0
    unclear = Error(f"{path} seems to hold several GPUs, and no column says which is which", ADVICE)
    for rows in filter(len, stream.rows.in_time_order()):
        if not (queries := queries or log_times.find_queries(Trace(rows["time_ns"], rows["power"]))):
            raise unclear
        gpus = gpus or [_Gpu(place or str(n), card, stream) for n in range(queries.gpus)]
        places = queries.places(rows["time_ns"])
        unplaced += int((places < 0).sum())
        for number in np.unique(places[places >= 0]).tolist():
            own = rows[places == number]
            # Two loggers of one card only give it more readings.
            if not card and log_times.has_several_loggers(
                in_order(own["time_ns"], own["power"]), headers > 1
            ):
                cause = f"{path} mixes the rows of several loggers, and no column tells their nodes apart"
                raise Error(cause, f"give each node a file, or {ADVICE}")
            gpus[number].add(own, scratch)
    if unplaced > 2 * len(gpus) + len(stream.rows) / 20:
        raise unclear
    # A single row has no energy, and may be what is left of two torn lines.
    return [gpu for gpu in gpus if any(begin < end for begin, end in gpu.spans)]


class _Run(NamedTuple):
    """What one start of the logger recorded of one node."""

    host: str
    gpus: list[_Gpu]

    @property
    def spans(self) -> list[_Span]:
        return _joined([span for gpu in self.gpus for span in gpu.spans if span[0] < span[1]])

    def fits(self, other: _Run) -> bool:
        """Tell whether two runs may be of the same GPUs. One that a run lacks must not count in its time."""
        names = [[(gpu.place, gpu.card) for gpu in run.gpus] for run in (self, other)]
        (begin, end), (other_begin, other_end) = ((r.spans[0][0], r.spans[-1][1]) for r in (self, other))
        is_named = bool(self.host or self.gpus[0].card)
        is_apart = end <= other_begin or other_end <= begin
        return self.host == other.host and names[0] == names[1] and (is_named or is_apart)


def _runs(path: Path, scratch: Scratch) -> Iterator[_Run]:
    for _, blocks in itertools.groupby(log_lines.blocks(path), lambda block: block.run):
        streams: dict[tuple[str, ...], _Stream] = {}
        for block in blocks:
            _add_block(streams, block, scratch)
        nodes: dict[tuple[str, int], list[_Gpu]] = {}
        seen = Counter[tuple[str, str]]()
        for (host, place, card), stream in streams.items():
            if gpus := _gpus(path, place, card, stream, block.headers, scratch):
                # Another card in the same place is on another node.
                seen[host, place] += bool(place)
                nodes.setdefault((host, seen[host, place]), []).extend(gpus)
        for (host, _), gpus in nodes.items():
            yield _Run(host, sorted(gpus, key=lambda gpu: (len(gpu.place), gpu.place)))


def _sensor(host: str, number: int, gpus: tuple[_Gpu, ...], ranks: int) -> StoredSensor:
    """Make a sensor of one GPU's runs. So many ranks used it."""
    first = gpus[0]
    number = int(first.place) if first.place.isdecimal() and not first.card else number
    name = first.card if is_uuid(first.card) else f"{host}:gpu{number}"
    sensor = Sensor(name, "gpu", SOURCE, [f"gpu:{name}"], first.stream.model)
    quantity = "power"
    if any(gpu.stream.is_mean for gpu in gpus):
        quantity, sensor.average_seconds = "power_average", 1.0
    sensor.period_seconds = {quantity: max(gpu.period_seconds for gpu in gpus) or 1.0}
    sensor.limit_watts = max(gpu.stream.limit_watts for gpu in gpus)
    sensor.details["driver"] = first.stream.driver
    record = SensorRecord(sensor, users=list(range(ranks)))
    [spliced] = splice_sensors([StoredSensor(record, gpu.traces) for gpu in gpus])
    spliced.traces[quantity] = spliced.traces.pop("power")
    return spliced


def _node(host: str, runs: list[_Run]) -> StoredNode:
    """Make a node with a rank for each stretch of time in which it was logged."""
    # Another node's header may come between two readings that follow each other.
    spacing_ns = min(gpu.spacing_ns for run in runs for gpu in run.gpus)
    spans = _joined([span for run in runs for span in run.spans], 1.5 * spacing_ns)
    node = StoredNode(Node(host), [StoredRank.of(Rank(0, *span)) for span in spans])
    any_works = not all(gpu.is_idle for run in runs for gpu in run.gpus)
    for number, gpus in enumerate(zip(*(run.gpus for run in runs), strict=True)):
        is_unused = any_works and all(gpu.is_idle for gpu in gpus)
        node.sensors.append(_sensor(host, number, gpus, 0 if is_unused else len(spans)))
    if silent_ns := sum(b[0] - a[1] for run in runs for a, b in itertools.pairwise(run.spans)):
        reason = f"the log is silent for {silent_ns / 1e9:,.0f} s, which counts as time between runs"
        node.node.problems.append(Problem(SOURCE, "node", reason))
    return node


def _number_steps(nodes: list[StoredNode]) -> None:
    """Make one step of the ranks that ran on different nodes at the same time."""
    spans = _joined([(one.rank.begin_ns, one.rank.end_ns) for node in nodes for one in node.ranks])
    begins, steps = [begin for begin, _ in spans], dict[tuple[int, int], list[Rank]]()
    for node in nodes:
        seen = Counter[int]()
        for one in node.ranks:
            seen[span := bisect.bisect(begins, one.rank.begin_ns)] += 1
            steps.setdefault((span, seen[span]), []).append(one.rank)
    for step, key in enumerate(sorted(steps)):
        for number, rank in enumerate(steps[key]):
            rank.number, rank.facts = number, {"later_launch": step} if step else {}


def read(path: Path) -> Log:
    """Read a log. Raise Error if it has no energy, or if its GPUs cannot be told apart."""
    # A run that is in the file twice counts once.
    runs = {
        (run.host, *((gpu.place, gpu.card, gpu.digest.hexdigest()) for gpu in run.gpus)): run
        for run in _runs(path, Scratch("."))
    }
    if not runs:
        raise Error(f"{path} has no GPU with readings at two moments, which energy needs", ADVICE)
    if not any(gpu.has_power for run in runs.values() for gpu in run.gpus):
        raise Error(f"{path} has no power reading: power.draw is [N/A] or empty in every row")
    identity = hashlib.sha256(ascii(sorted(runs)).encode()).hexdigest()[:12]
    groups: list[list[_Run]] = []
    for run in sorted(runs.values(), key=lambda run: run.spans[0]):
        if group := next((group for group in groups if run.fits(group[-1])), None):
            group.append(run)
        else:
            groups.append([run])
    nodes, seen = [], Counter[str]()
    for group in groups:
        # Logs of different nodes often have the same file name.
        seen[host := group[0].host or f"{path.stem}-{identity[:6]}"] += 1
        nodes.append(_node(host if seen[host] == 1 else f"{host}-{seen[host]}", group))
    _number_steps(nodes)
    return Log(identity, nodes)
