"""Telling a rank's threads and processes apart: helper threads, and workers with GPUs of their own.

A helper thread's ranges go inside the region in which its main thread waits for them.
The main thread is taken to wait if it has no event for the whole of such a range, as during PyTorch's
backward pass. A thread whose region has a name that the main thread uses too is its peer, and is left alone.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hpcenergy.model import roles
from hpcenergy.model.facts import read_facts, read_notes
from hpcenergy.model.recording import ROOT, TOTAL, TOTALS, Edge, Ints, Mask, Rank, RegionTree, Rows
from hpcenergy.model.stored import Column, StoredRank
from hpcenergy.store.checks import known_columns
from hpcenergy.store.scratch import Scratch

#: A row of totals that still says whose it is.
LANE_TOTAL = np.dtype([*TOTAL.descr, ("lane", "<u2")])


class Claim(NamedTuple):
    """A process takes a lane, and keeps it up to the next claim."""

    time_ns: int
    pid: int
    lane: int
    #: Its rank and device variables, as lines of NAME=VALUE.
    identity: str
    is_main_thread: bool


def claims_at(claims: list[Claim], lanes: Ints, times_ns: Ints) -> Ints:
    """Return the position of the claim that holds for each lane and time, or -1. They are in time order."""
    found, of_claims = np.full(len(lanes), -1), np.array([(one.lane, one.time_ns) for one in claims])
    for lane in np.unique(lanes) if claims else ():
        own, rows = np.flatnonzero(of_claims[:, 0] == lane), np.flatnonzero(lanes == lane)
        found[rows] = np.append(-1, own)[np.searchsorted(of_claims[own, 1], times_ns[rows], "right")]
    return found


def has_threads(claims: list[Claim]) -> bool:
    return len({one.lane for one in claims}) > 1


def nest_helper_threads(rank: Rank, claims: list[Claim], regions: RegionTree) -> dict[int, Rows]:
    """Change a rank's events. Return, for each region that has moved, its calls' new begins in time order."""
    events = rank.events
    claimed = claims_at(claims, events["lane"], events["time_ns"])
    pids = np.array([*(one.pid for one in claims), 0])[claimed]
    is_main = np.array([*(one.is_main_thread for one in claims), False])[claimed]
    waited_in, lasts = np.zeros(len(events), np.intp), []
    for pid in np.intersect1d(pids[is_main], pids[~is_main]):
        main, helping = events[(pids == pid) & is_main], (pids == pid) & ~is_main
        for lane in np.unique(events["lane"][helping]):
            rows = np.flatnonzero(helping & (events["lane"] == lane))
            firsts, ends, parents = _awaited(events[rows], main, regions)
            steps = np.zeros(len(rows) + 1, np.intp)
            steps[firsts] += parents
            steps[ends + 1] -= parents
            waited_in[rows] = np.cumsum(steps)[:-1]
            lasts += rows[ends].tolist()
    if not lasts:
        return {}
    moved = _move(rank, waited_in, regions)
    # An end leads to the region's parent, and this lane was never in that.
    leaving = events[lasts]
    leaving["region"], leaving["edge"] = ROOT, Edge.RESUME
    rank.events = np.insert(events, np.array(lasts) + 1, leaving)
    return moved


def with_moved_launchers(moved: dict[int, Rows], calls: Rows) -> Rows:
    """A kernel goes with the last call of its region that began before it ran."""
    launchers, calls = calls["region"], calls.copy()
    for region in moved.keys() & np.unique(launchers).tolist():
        latest = moved[region]["time_ns"].searchsorted(calls["time_ns"][launchers == region], "right") - 1
        calls["region"][launchers == region] = moved[region]["region"][latest.clip(0)]
    return calls


def _awaited(lane: Rows, main: Rows, regions: RegionTree) -> tuple[Ints, Ints, Ints]:
    """Return the first and last row of each outermost call that ``main`` waits for, and its region then."""
    parents, is_region = np.array(regions.parents), np.array(regions.kinds) == "region"
    outermost = np.flatnonzero((parents[lane["region"]] == ROOT) | (lane["edge"] == Edge.RESUME))
    firsts, ends = outermost[:-1], outermost[1:]
    after, until = (
        np.searchsorted(main["time_ns"], lane["time_ns"][rows], "right") for rows in (firsts, ends)
    )
    before = main[after - 1]
    is_leaving = np.isin(before["edge"], [Edge.END, Edge.FORCED_END])
    current = np.where(is_leaving, parents[before["region"]], before["region"])
    own_names = {regions.names[region] for region in np.unique(main["region"])}
    is_helpers = is_region & np.array([name not in own_names for name in regions.names])
    chosen = (lane["edge"][firsts] == Edge.BEGIN) & (lane["edge"][ends] == Edge.END)
    chosen &= is_helpers[lane["region"][firsts]] & (after == until) & (after > 0) & is_region[current]
    return firsts[chosen], ends[chosen], current[chosen]


def _move(rank: Rank, waited_in: Ints, regions: RegionTree) -> dict[int, Rows]:
    def under(parent: int, region: int) -> int:
        if region == ROOT:
            return parent
        return regions.add(
            under(parent, regions.parents[region]), regions.names[region], regions.kinds[region]
        )

    events, moved = rank.events, np.flatnonzero(waited_in)
    old = events["region"].copy()
    pairs, which = np.unique(waited_in[moved] << 32 | old[moved], return_inverse=True)
    events["region"][moved] = np.array([under(pair >> 32, pair % 2**32) for pair in pairs.tolist()])[which]
    begins = np.flatnonzero(np.isin(old, old[moved]) & (events["edge"] == Edge.BEGIN))
    begins = begins[np.lexsort((events["time_ns"][begins], old[begins]))]
    were, firsts = np.unique(old[begins], return_index=True)
    found = dict(zip(were.tolist(), np.split(events[begins], firsts[1:]), strict=True))
    rank.declared["region"] = [
        found[region]["region"][-1] if region in found else region
        for region in rank.declared["region"].tolist()
    ]
    return found


# Dividing a rank whose processes hold different GPUs, as under torchrun, into a rank for each.
#
# Processes that work at the same time, each with a GPU or a LOCAL_RANK of its own, become workers. Those that
# hold no GPU while another does become the rank's helpers. Whatever runs by itself stays in the rank.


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
        """Return the pid of each row. It is 0 if unknown, or if the row only marks a time."""
        if "track" in (columns := rows.dtype.names or ()):
            return np.array(self.track_pids).take(rows["track"])
        if "pid" in columns:
            return np.asarray(rows["pid"])
        if "lane" not in columns:
            return np.zeros(len(rows), np.intp)
        pids = np.array([*(one.pid for one in self.claims), 0])
        found = pids[claims_at(self.claims, rows["lane"], rows["time_ns"])]
        return np.where(_only_marks_a_time(rows), 0, found)


def _only_marks_a_time(rows: Rows) -> Mask:
    return np.asarray(rows["region"] == ROOT if rows.dtype == LANE_TOTAL else False)


def divide(family: Family, scratch: Scratch) -> tuple[list[StoredRank], dict[int, int]]:
    """Return the rank and then those that are split off, and the position of each pid that has left it."""
    divided, positions = _divide(family, scratch)
    for one in divided:
        one.columns[TOTALS.name] = one.totals.mapped(partial(known_columns, dtype=TOTAL))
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

    divided = [StoredRank(one, {}) for one in ranks]
    of_tracks = places(np.array(family.track_pids))
    for position, own in enumerate(divided):
        own.rank.gpu_traces = [rank.gpu_traces[track] for track in np.flatnonzero(of_tracks == position)]
        own.columns = {name: Column(column.dtype) for name, column in stored.columns.items()}
    for name, column in stored.columns.items():
        for rows in column.pieces():
            owners = places(family.owners(rows))
            for position, own in enumerate(divided):
                its_rows = rows[(owners == position) | _only_marks_a_time(rows)]
                if "track" in (rows.dtype.names or ()):
                    its_rows["track"] = np.flatnonzero(of_tracks == position).searchsorted(its_rows["track"])
                own.columns[name].blocks += scratch.blocks(its_rows)
    if workers:
        ranks[0].facts = rank.facts | {"workers": int(at_once)}
        staying = [unit for unit in units if unit.holds_gpu and positions.keys().isdisjoint(unit.pids)]
        if any(one.holds_gpu for one in workers) and not staying:
            ranks[0].gpus = []
    return divided, positions


def _processes(family: Family) -> list[Process]:
    """List the processes that had a region or a GPU."""
    rank, known = family.stored.rank, list(family.listed)
    known += [
        Process({pid}, *track.life, True)
        for pid, track in zip(family.track_pids, rank.gpu_traces, strict=True)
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
    facts = rank.facts.copy()
    facts.pop("size", None)
    facts["program"] = f"{rank.facts.get('program', '')} ({'workers' if is_worker else 'helpers'})"
    facts["role"] = roles.WORKER if is_worker else roles.HELPERS
    if "LOCAL_RANK" in variables:
        facts |= read_facts({"LOCAL_RANK": variables.pop("LOCAL_RANK")})
        facts["local_workers"] = int(workers)
    begin_ns, end_ns = (min(max(ns, rank.begin_ns), rank.end_ns) for ns in (part.begin_ns, part.end_ns))
    return Rank(
        int(number) if number.isdecimal() and len(number) < 10 else -1,
        begin_ns,
        end_ns,
        exited=rank.exited,
        facts=facts,
        notes=rank.notes | read_notes({name: [value] for name, value in variables.items()}),
        gpus=rank.gpus if is_worker else [],
    )
