"""A node's ranks, from the records and rows that its samplers wrote."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from hpcenergy.model import roles
from hpcenergy.model.facts import MPI_TIMES, RankCounts, read_facts, read_notes
from hpcenergy.model.recording import (
    DECLARED,
    EVENTS,
    GPU_CALLS,
    GPU_COPY_KIND,
    GPU_KERNEL_KIND,
    KOKKOS_WORK_KINDS,
    OUTCOMES,
    ROOT,
    TOTAL_COUNTS,
    TOTALS,
    TRACKS,
    Floats,
    GpuTrace,
    Ints,
    Rank,
    RegionTree,
    Replay,
    Rows,
    Stretch,
    Track,
)
from hpcenergy.model.stored import Column, StoredRank, with_rows
from hpcenergy.store.scratch import Scratch
from hpcenergy.store.spool.format import KINDS, NOTE_KIND, STATUS_COUNTS, STATUS_FLAGS, Frame, GpuRow
from hpcenergy.store.spool.parser import DTYPES, SpoolFile
from hpcenergy.store.spool.workers import (
    LANE_TOTAL,
    Claim,
    Family,
    has_threads,
    nest_helper_threads,
    with_moved_launchers,
)

_EDGES = GpuRow.WINDOW_OPENS, GpuRow.WINDOW_CLOSES, GpuRow.PROCESS_ENDS


def _converted(track: Track, region_of_path: Ints, offset_ns: int, rows: Rows) -> Rows:
    """Turn rows of the spool into a track's, with regions for paths and with times since 1970."""
    converted = np.empty(len(rows), track.dtype)
    for column in track.dtype.names or ():
        source = rows["path" if column == "region" else column]
        if column in track.time_columns:
            np.add(source, offset_ns, out=converted[column])
        elif column in track.region_columns:
            converted[column] = region_of_path.take(source, mode="clip")
        else:
            converted[column] = source
    return converted


def _gpu_calls(
    rank: Rank,
    spooled: Column,
    texts: dict[int, str],
    region_of_path: Ints,
    regions: RegionTree,
    offset_ns: int,
) -> tuple[Column, list[int]]:
    """Fill in a rank's traces and replays. Return its GPU calls, in no order yet, and each trace's pid.

    ``texts`` has the label of each of the rank's paths. A mark's track has the text "PID-TIME", and a
    call's has "PID-TIME GPU".
    """

    def placed(rows: Rows) -> Rows:
        rows = rows.copy()
        rows["time_ns"] += offset_ns
        rows["end_ns"] = np.minimum(rows["end_ns"], rank.end_ns - offset_ns) + offset_ns
        return rows[rows["time_ns"] <= rows["end_ns"]]

    # By a call's kind, and the path of its name.
    names, tracks = np.zeros((2, 1 << 16), np.uint32), np.zeros(0, np.uint16)
    found = [np.empty(0, spooled.dtype)]
    for rows in map(placed, spooled.pieces()):
        found.append(rows[rows["kind"] > GpuRow.COPY])
        tracks = np.union1d(tracks, rows["track"][rows["kind"] <= GpuRow.COPY])
        names[tuple(rows[column][rows["kind"] <= GpuRow.COPY] for column in ("kind", "name"))] = 1
    for kind, number in np.argwhere(names).tolist():
        name = texts.get(number, "(unnamed)")
        names[kind, number] = regions.add(
            ROOT, name, GPU_COPY_KIND if kind == GpuRow.COPY else GPU_KERNEL_KIND
        )

    def as_calls(rows: Rows) -> Rows:
        rows = placed(rows[rows["kind"] <= GpuRow.COPY])
        calls = _converted(GPU_CALLS, region_of_path, 0, rows)
        calls["name"], calls["track"] = names[rows["kind"], rows["name"]], tracks.searchsorted(rows["track"])
        return calls

    marks, calls = np.concatenate(found), spooled.mapped(as_calls, offset_ns)
    rank.replays = _replays(marks[marks["kind"] >= GpuRow.PAUSE], texts, region_of_path, regions)
    for position, number in enumerate(tracks.tolist()):
        process, _, gpu = texts.get(number, "").partition(" ")
        its_marks = marks[[texts.get(track) == process for track in marks["track"].tolist()]]
        rank.gpu_traces.append(_trace(rank, gpu, its_marks, _outline(calls, position, its_marks)))
    pids = (texts.get(number, "").partition("-")[0] for number in tracks.tolist())
    return calls, [int(pid) if pid.isdecimal() else 0 for pid in pids]


def _outline(calls: Column, track: int, marks: Rows) -> Rows:
    """Return a trace's first call, and between any two of its marks the call that ended last."""
    kept = []
    for rows in calls.pieces():
        rows = rows[rows["track"] == track]
        spans = np.sort(marks["time_ns"]).searchsorted(rows["time_ns"], "right")
        order = np.lexsort((rows["end_ns"], spans))
        kept += [rows[np.argsort(rows["time_ns"])[:1]], rows[order[np.diff(spans[order], append=-1) != 0]]]
    return np.sort(np.concatenate(kept), order="time_ns")


def _replays(rows: Rows, texts: dict[int, str], region_of_path: Ints, regions: RegionTree) -> list[Replay]:
    replays: list[Replay] = []
    for row in rows:
        begin_ns, end_ns, call_ns = (int(row[key]) for key in ("time_ns", "end_ns", "call_ns"))
        if row["kind"] == GpuRow.PAUSE:
            region = region_of_path.take(row["path"], mode="clip")
            replay = Replay(
                gpu=texts.get(row["track"], "").partition(" ")[2],
                symbol=texts.get(row["name"], ""),
                label=regions.names[region] if regions.kinds[region] in KOKKOS_WORK_KINDS else "",
                blocks=int(row["blocks"]),
                call_ns=call_ns,
                begin_ns=begin_ns,
                end_ns=end_ns,
                outcome=OUTCOMES[row["starts_call"]],
            )
            replays.append(replay)
        elif replays and replays[-1].begin_ns <= begin_ns <= replays[-1].end_ns:
            calls, role = int(row["launch"]), int(row["starts_call"])
            replays[-1].stretches.append(Stretch(begin_ns, end_ns, calls, call_ns, role))
    return replays


def _trace(rank: Rank, gpu: str, marks: Rows, calls: Rows) -> GpuTrace:
    """Make one of a rank's traces, and note in the rank if a kill has cut it short."""

    def of(kind: GpuRow) -> list[tuple[int, int]]:
        return sorted(marks[marks["kind"] == kind][["time_ns", "end_ns"]].tolist())

    opens, closes, ends = ([time_ns for time_ns, _ in of(kind)] for kind in _EDGES)
    # After an exec that failed, the process goes on. The sampler adds a later mark once a child has gone.
    ends = [time_ns for time_ns in ends if time_ns >= max(opens, default=0)]
    lost, end_ns = of(GpuRow.LOST), ends[0] if ends else rank.end_ns
    end_ns = max([end_ns, *closes])
    windows = []
    for open_ns, next_ns in zip(opens, [*opens[1:], end_ns], strict=False):
        close_ns = next((time_ns for time_ns in closes if open_ns <= time_ns <= next_ns), None)
        if close_ns is None:
            # The process was killed, or the mark was lost. So were the records that CUPTI still held.
            close_ns = int(calls["end_ns"][calls["time_ns"] < next_ns].max(initial=open_ns))
            lost.append((close_ns, max(next_ns, close_ns)))
            if "killed" not in (causes := rank.notes.setdefault("gpu_lost", [])):
                causes.append("killed")
        windows.append((open_ns, close_ns))
    return GpuTrace(gpu, (min([*opens, int(calls["time_ns"][0])]), end_ns), windows, lost)


@dataclass
class RankParts:
    """A rank's rows, from its sampler and from any that replaced that one."""

    facts: dict[str, str]
    #: The last sign of life of those samplers.
    last_ns: int = 0
    paths: dict[int, tuple[int, int, str]] = field(default_factory=dict)
    lanes: dict[int, int] = field(default_factory=dict)
    claims: list[list[int]] = field(default_factory=list)
    counts: dict[int, list[float]] = field(default_factory=dict)
    rows: dict[Track, Column] = field(
        default_factory=lambda: {track: Column(DTYPES[Frame[track.frame]]) for track in TRACKS}
    )
    statuses: list[Any] = field(default_factory=list)


def gather_ranks(files: list[SpoolFile]) -> dict[str, RankParts]:
    ranks: dict[str, RankParts] = {}
    for file in files:
        numbered = {
            record["rank"]: ranks.setdefault(record["name"], RankParts(dict(record["facts"])))
            for record in file.of_type("rank")
        }
        for record in file.of_type("paths"):
            numbered[record["rank"]].paths.update((row[0], tuple(row[1:4])) for row in record["paths"])
            numbered[record["rank"]].lanes.update((row[0], row[4]) for row in record["paths"] if row[4:])
        for record in file.of_type("claims"):
            numbered[record["rank"]].claims += record["claims"]
        last_ns = file.last_ns
        for number, parts in numbered.items():
            parts.last_ns = max(parts.last_ns, last_ns)
            parts.counts |= file.counts.get(number, {})
            for track in TRACKS:
                parts.rows[track] += file.column(Frame[track.frame], number)
            if number in file.statuses:
                parts.statuses.append(file.statuses[number])
    return ranks


def _rank(name: str, parts: RankParts, offset_ns: int) -> Rank:
    """Make a rank with its life and its counts."""
    begin_ns, last_ns = int(name.rpartition("-")[2]), parts.last_ns
    number = int(parts.facts.pop("rank", -1))
    rank = Rank(number, begin_ns, last_ns, exited=False, facts=read_facts(parts.facts))
    if parts.statuses:
        status = parts.statuses[-1]
        rank.begin_ns, rank.exited = int(status["begin_ns"]), bool(status["exited"])
        rank.work = float(status["work"])
        rank.counts = cast(
            RankCounts, {key: int(status[key]) for key in STATUS_COUNTS + STATUS_FLAGS if status[key]}
        )
        # A sampler that took over notices an earlier death only then.
        rank.end_ns = min(
            (int(status["end_ns"]) for status in parts.statuses if status["end_ns"]), default=last_ns
        )
    if not any(status["end_ns"] for status in parts.statuses):
        rank.counts["unseen_end"] = 1
    rank.end_ns = max(rank.begin_ns, rank.end_ns) + offset_ns
    rank.begin_ns += offset_ns
    return rank


def _add_paths(rank: Rank, parts: RankParts, regions: RegionTree) -> Ints:
    """Give a rank its notes and what it declared, and return the region of each of its paths."""
    # One more stands for any that a cut has left with no record.
    region_of_path = np.full(min(max(parts.paths, default=0) + 2, 1 << 16), ROOT, np.uint32)
    notes: dict[str, list[str]] = {}
    for number, (parent, kind, label) in sorted(parts.paths.items()):
        if kind == NOTE_KIND:
            key, _, value = label.partition("=")
            notes[key] = list(dict.fromkeys([*notes.get(key, []), value]))
        elif kind < len(KINDS):
            above = region_of_path[parent] if 0 <= parent < number else ROOT
            region_of_path[number] = regions.add(int(above), label, KINDS[kind])
    rank.notes = read_notes(notes)
    declared: dict[int, Floats] = {}
    for number in parts.counts.keys() & parts.paths.keys():
        region = int(region_of_path[parts.paths[number][0]])
        declared[region] = declared.get(region, 0) + np.array([*parts.counts[number], 0][:3])
    rank.declared = np.array([(region, *declared[region]) for region in sorted(declared)], DECLARED)
    return region_of_path


def family_of(name: str, parts: RankParts, offset_ns: int, regions: RegionTree, scratch: Scratch) -> Family:
    """Make a rank with all that its processes reported."""
    rank, texts = _rank(name, parts, offset_ns), {number: path[2] for number, path in parts.paths.items()}
    claims = sorted(
        Claim(time_ns + offset_ns, pid, lane, texts.get(identity, ""), bool(is_main))
        for time_ns, pid, lane, identity, is_main in parts.claims
    )
    region_of_path = _add_paths(rank, parts, regions)
    for key in MPI_TIMES:
        if key in rank.notes:
            rank.notes[key] = [time_ns + offset_ns for time_ns in rank.notes[key]]
    if rank.number < 0 and (numbers := rank.notes.get("mpi4py_rank")):
        rank.number = numbers[0]
    if roles.role(rank):  # Its number is of another world than the launch's.
        rank.number = -1
        rank.facts.pop("size", None)
    running, gpu_rows = parts.rows.pop(TOTALS), parts.rows.pop(GPU_CALLS)
    columns = {
        track.name: rows.mapped(partial(_converted, track, region_of_path, offset_ns), offset_ns)
        for track, rows in parts.rows.items()
    }
    columns[TOTALS.name] = scratch.column(
        LANE_TOTAL, _totals(running, parts.lanes, region_of_path, offset_ns)
    )
    calls, pids = Column(GPU_CALLS.dtype), list[int]()
    if len(gpu_rows):
        calls, pids = _gpu_calls(rank, gpu_rows, texts, region_of_path, regions, offset_ns)
    # Totals do not say when a call was made.
    if len(columns[EVENTS.name]) and not len(running) and has_threads(claims):
        rank.events = columns[EVENTS.name].whole()
        if moved := nest_helper_threads(rank, claims, regions):
            columns[EVENTS.name] = scratch.column(EVENTS.dtype, [rank.events])
            calls = calls.mapped(partial(with_moved_launchers, moved))
    columns[GPU_CALLS.name] = scratch.column(GPU_CALLS.dtype, calls.in_time_order())
    return Family(StoredRank(with_rows(rank), columns), claims, pids)


def _totals(running: Column, lanes: dict[int, int], region_of_path: Ints, offset_ns: int) -> Iterator[Rows]:
    """Turn the spool's running totals, which a new sampler can repeat safely, into each bin's rise."""
    if not len(running):
        return
    lane_of_path = np.zeros(1 << 16, np.uint16)
    lane_of_path[list(lanes)] = list(lanes.values())
    final, reached = np.zeros((2, 1 << 16, len(TOTAL_COUNTS)), np.int64)
    for rows in running.pieces():
        paths, places = np.unique(rows["path"][::-1], return_index=True)
        final[paths] = _counts(rows[::-1][places])
    for rows in running.pieces():
        order = np.argsort(np.ascontiguousarray(rows["path"]), kind="stable")
        paths, counts = rows["path"][order], _counts(rows)[order]
        firsts = np.flatnonzero(np.append(True, paths[1:] != paths[:-1]))
        for path, own in zip(paths[firsts], np.split(counts, firsts[1:]), strict=True):
            # A look at a moving lane can be a little off, but the last is exact and none is above it.
            levels = np.maximum.accumulate(np.vstack([reached[path], np.minimum(own, final[path])]))
            own[:], reached[path] = levels[1:] - levels[:-1], levels[-1]
        totals = np.empty(len(rows), LANE_TOTAL)
        totals["time_ns"], totals["lane"] = rows["time_ns"] + offset_ns, lane_of_path[rows["path"]]
        totals["region"] = region_of_path.take(rows["path"], mode="clip")
        for number, column in enumerate(TOTAL_COUNTS):
            totals[column][order] = counts[:, number]
        yield totals.take(np.argsort(totals["time_ns"], kind="stable"))


def _counts(rows: Rows) -> Ints:
    return np.stack([rows[column] for column in TOTAL_COUNTS], axis=1)
