"""Dividing a rank whose processes hold different GPUs, as under torchrun, into a rank for each.

Processes that work at the same time, each with a GPU or a LOCAL_RANK of its own, become workers. Those that
hold no GPU while another does become the rank's helpers. Whatever runs by itself stays in the rank.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hpcenergy.model import roles
from hpcenergy.model.column import Column
from hpcenergy.model.recording import GPU_CALL, ROOT, TOTAL, Ints, Rank, Rows
from hpcenergy.model.stored import StoredRank
from hpcenergy.store.columns import known_columns
from hpcenergy.store.lanes import LANE_TOTAL, Claim, claims_at
from hpcenergy.store.scratch import Scratch


@dataclass
class Process:
    """What is known of one or more processes."""

    pids: set[int]
    begin_ns: int
    end_ns: int
    holds_gpu: bool = False
    identity: str = ""

    def add(self, other: Process) -> None:
        self.pids |= other.pids
        self.begin_ns, self.end_ns = min(self.begin_ns, other.begin_ns), max(self.end_ns, other.end_ns)
        self.holds_gpu |= other.holds_gpu
        self.identity = other.identity or self.identity

    @property
    def variables(self) -> dict[str, str]:
        return dict(line.partition("=")[::2] for line in self.identity.splitlines())


@dataclass
class Family:
    """A rank, and whose each part of it is."""

    #: Its totals still have their lanes.
    stored: StoredRank
    #: In time order.
    claims: list[Claim]
    #: The process of each of its tracks.
    track_pids: list[int]
    #: Its processes that a GPU listed.
    listed: list[Process] = field(default_factory=list)

    def owners(self, rows: Rows) -> Ints:
        """Return the pid of each event or total. It is 0 if unknown, or if the row only marks a time."""
        pids = np.array([*(one.pid for one in self.claims), 0])
        found = pids[claims_at(self.claims, rows["lane"], rows["time_ns"])]
        return np.asarray(found * (rows["region"] != ROOT) if rows.dtype == LANE_TOTAL else found)


def divide(family: Family, scratch: Scratch) -> tuple[list[StoredRank], dict[int, int]]:
    """Return the rank and then those that are split off, and the position of each pid that has left it."""
    divided, positions = _divide(family, scratch)
    for one in divided:
        one.totals = one.totals.mapped(partial(known_columns, dtype=TOTAL))
    return divided, positions


def _divide(family: Family, scratch: Scratch) -> tuple[list[StoredRank], dict[int, int]]:
    stored, rank, claims = family.stored, family.stored.rank, family.claims
    if len({*(one.pid for one in claims), *(pid for one in family.listed for pid in one.pids)}) < 2:
        return [stored], {}
    units, others = _units(_processes(family))
    workers = [unit for unit, count in zip(units, _overlaps(units, units), strict=True) if count > 1]
    helpers = [one for one, count in zip(others, _overlaps(others, units), strict=True) if count]
    for one in helpers[1:]:
        helpers[0].add(one)
    parts = [*workers, *helpers[:1]]
    if not parts:
        return [stored], {}
    positions = {pid: position for position, part in enumerate(parts, 1) for pid in part.pids}

    def places(owners: Ints) -> Ints:
        distinct, which = np.unique(owners, return_inverse=True)
        return np.array([positions.get(pid, 0) for pid in distinct.tolist()], np.intp)[which]

    at_once = max(_overlaps([replace(one, end_ns=one.begin_ns + 1) for one in workers], workers), default=0)
    ranks = [
        replace(rank),
        *(_split_off(rank, part, n < len(workers), at_once) for n, part in enumerate(parts)),
    ]

    def shared_out(column: Column) -> list[Column]:
        columns = [Column(column.dtype) for _ in ranks]
        for rows in column.pieces():
            owners, is_everyones = (
                places(family.owners(rows)),
                (rows["region"] == ROOT) & (column is stored.totals),
            )
            for position, own in enumerate(columns):
                own.blocks += scratch.blocks(rows[(owners == position) | is_everyones])
        return columns

    divided = list(map(StoredRank, ranks, shared_out(stored.events), shared_out(stored.totals)))
    calls, of_tracks = stored.gpu_calls.whole(), places(np.array(family.track_pids))
    for position, own in enumerate(divided):
        tracks = np.flatnonzero(of_tracks == position)
        own.rank.gpu_tracks = [rank.gpu_tracks[track] for track in tracks]
        its_calls = calls[np.isin(calls["track"], tracks)]
        its_calls["track"] = np.searchsorted(tracks, its_calls["track"])
        own.gpu_calls = scratch.column(GPU_CALL, [its_calls])
    if workers:
        ranks[0].facts = rank.facts | {"workers": str(at_once)}
        staying = [unit for unit in units if unit.holds_gpu and positions.keys().isdisjoint(unit.pids)]
        if any(one.holds_gpu for one in workers) and not staying:
            ranks[0].gpus = []
    return divided, positions


def _processes(family: Family) -> list[Process]:
    """List the processes that had a region or a GPU."""
    rank, known = family.stored.rank, list(family.listed)
    known += [
        Process({pid}, *track.life, True)
        for pid, track in zip(family.track_pids, rank.gpu_tracks, strict=True)
    ]
    lives = []
    for rows in (rows for column in (family.stored.events, family.stored.totals) for rows in column.pieces()):
        distinct, which = np.unique(family.owners(rows), return_inverse=True)
        begins, ends = np.full(len(distinct), rank.end_ns), np.full(len(distinct), rank.begin_ns)
        np.minimum.at(begins, which, rows["time_ns"])
        np.maximum.at(ends, which, rows["time_ns"])
        lives += np.c_[distinct, begins, ends].tolist()
    known += [Process({pid}, *life) for pid, *life in sorted(lives) if pid]
    found: dict[int, Process] = {}
    for one in known:
        found.setdefault(min(one.pids), replace(one)).add(one)
    for claim in family.claims:
        if claim.pid in found:
            found[claim.pid].add(Process(set(), claim.time_ns, claim.time_ns, identity=claim.identity))
    return list(found.values())


def _units(processes: list[Process]) -> tuple[list[Process], list[Process]]:
    """Return what may be a worker, and the other processes."""
    groups: dict[str, list[Process]] = {}
    for one in processes:
        groups.setdefault(one.identity, []).append(one)
    is_any_known = any(one.holds_gpu or "LOCAL_RANK" in one.variables for one in processes)
    units, others = [], []
    for group in groups.values():
        if any(one.holds_gpu for one in group):
            units += [one for one in group if one.holds_gpu]
            others += [one for one in group if not one.holds_gpu]
        elif "LOCAL_RANK" in group[0].variables or not is_any_known:
            # Nothing says which of these holds the GPU, so their variables must do.
            for one in group[1:]:
                group[0].add(one)
            units.append(group[0])
        else:
            others += group
    return units, others


def _overlaps(these: list[Process], those: list[Process]) -> list[int]:
    """Count, for each of these, how many of those lived at the same time."""
    begun = np.searchsorted(np.sort([one.begin_ns for one in those]), [one.end_ns for one in these])
    ended = np.searchsorted(np.sort([one.end_ns for one in those]), [one.begin_ns for one in these], "right")
    return list(begun - ended)


def _split_off(rank: Rank, part: Process, is_worker: bool, workers: int) -> Rank:
    """Make a rank with no rows yet. The work, the counts and the replays stay with its parent."""
    variables = part.variables if is_worker else {}
    number = variables.pop("RANK", "")
    facts = {key: value for key, value in rank.facts.items() if key != "size"}
    facts["program"] = f"{rank.facts.get('program', '')} ({'workers' if is_worker else 'helpers'})"
    facts["role"] = roles.WORKER if is_worker else roles.HELPERS
    if "LOCAL_RANK" in variables:
        facts |= {"LOCAL_RANK": variables.pop("LOCAL_RANK"), "local_workers": str(workers)}
    begin_ns, end_ns = (min(max(ns, rank.begin_ns), rank.end_ns) for ns in (part.begin_ns, part.end_ns))
    return Rank(
        int(number) if number.isdecimal() and len(number) < 10 else -1,
        begin_ns,
        end_ns,
        exited=rank.exited,
        facts=facts,
        notes=rank.notes | {name: [value] for name, value in variables.items()},
        gpus=rank.gpus if is_worker else [],
    )
