"""From Slurm's answers to increments of known energy, and from those to a meter of a node.

A step's counter is a sum over its nodes, and was read only now and then. So it can only be set against
the sum of what we counted on those same nodes in that same time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import padded_sum
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import GUESSED, MOST_NODE_WATTS, VALUE, Curve
from hpcenergy.analysis.power.meters import Meter
from hpcenergy.model.metadata import JobMetadata, SlurmCounters
from hpcenergy.model.option_values import SLURM
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.figure import Basis
from hpcenergy.model.sensor import REST, Sensor
from hpcenergy.model.slurm import PLUGINS, expand_hosts

#: An increment counts if the job held its nodes for this much of it. The last query comes after the end.
_MOSTLY_HELD = 0.8
#: How far a node's power may be from our guess, in the time that Slurm did not see.
_UNSEEN_ERROR = 0.25


class Increment(NamedTuple):
    """What one step's counter gained between two answers."""

    step: str
    hosts: frozenset[str]
    begin_ns: int
    end_ns: int
    joules: float
    #: How far off its ends may be.
    slack_seconds: float

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.begin_ns) / 1e9


@dataclass(frozen=True)
class Counters:
    plugin: str = ""
    #: By their start, and of those that start together the widest first.
    stretches: list[Increment] = field(default_factory=list)

    @classmethod
    def of(cls, metadata: Sequence[JobMetadata]) -> Counters:
        asked = [one["slurm_counters"] for one in metadata if "slurm_counters" in one]
        plugins = {one["plugin"] for one in asked}
        if len(plugins) != 1 or not plugins <= PLUGINS.keys():
            return cls()
        found = (increment for one in asked for increment in _increments(one))
        return cls(plugins.pop(), sorted(found, key=lambda one: (one.begin_ns, -len(one.hosts), one.step)))

    @property
    def cover_nodes(self) -> bool:
        return bool(self.stretches) and PLUGINS[self.plugin].covers == "node"


def _increments(counters: SlurmCounters) -> list[Increment]:
    age, found = PLUGINS[counters["plugin"]].age_seconds, []
    hosts_of = cache(lambda hosts: frozenset(expand_hosts(hosts)))
    highest: dict[tuple[object, ...], float] = {}
    for answers in pairwise(counters["answers"]):
        # A counter sums other nodes or tasks once a node has not answered, or a task has ended.
        before, after = ({tuple(step[:3]): step[3] for step in one["steps"]} for one in answers)
        begin_ns, end_ns = ((one["begin_ns"] + one["end_ns"]) // 2 for one in answers)
        slack = age + sum(one["end_ns"] - one["begin_ns"] for one in answers) / 2e9
        for key in filter(before.__contains__, after):
            # After a false drop, the way back up is no energy.
            if before[key] < highest.get(key, 0):
                continue
            one = Increment(str(key[0]), hosts_of(key[1]), begin_ns, end_ns, after[key] - before[key], slack)
            if one.seconds > 0 and 0 < one.joules <= MOST_NODE_WATTS * len(one.hosts) * (one.seconds + slack):
                found.append(one)
                highest[key] = after[key]
    return found


@dataclass
class Seen:
    """What nodes counted during each increment."""

    #: Rows with an entry for each increment: the nodes, the joules that Slurm's polls may have missed, the
    #: nodes' seconds, and their joules' value, low and high.
    sums: Floats = field(default_factory=lambda: np.zeros((6, 0)))
    bases: set[Basis] = field(default_factory=set)
    #: All the time for which the job held nodes.
    node_seconds: float = 0.0
    #: Whether a node's total rests on Slurm.
    is_counted: bool = False

    def merge(self, other: Seen) -> None:
        self.sums = padded_sum(self.sums, other.sums)
        self.bases |= other.bases
        self.node_seconds += other.node_seconds
        self.is_counted |= other.is_counted


def seen_on_node(
    counters: Counters, names: set[str], origin_ns: int, held: Intervals, own: list[Curve]
) -> Seen:
    """Read a node's curves in each increment. ``held`` is when the job had the node, on the curves' clock."""
    edges = (np.array([(one.begin_ns, one.end_ns) for one in counters.stretches]) - origin_ns) / 1e9
    seconds_held = np.repeat(np.append(0, np.cumsum(held.lengths)), 2)[1:-1]
    inside = np.diff(np.interp(edges, held.edges, seconds_held))[:, 0]
    joules = np.zeros((3, len(edges)))
    own = [curves.only_during(curve, held) for curve in own]
    for curve in own:
        joules += np.diff(curve.at(edges.ravel()))[:, ::2]
    counts = np.array([not names.isdisjoint(one.hosts) for one in counters.stretches])
    counts &= inside >= _MOSTLY_HELD * np.diff(edges)[:, 0]
    missed, plugin = np.zeros(len(edges)), PLUGINS[counters.plugin]
    if plugin.is_polled and own:
        whole = curves.add(own)
        missed[counts] = [_aliasing(whole, held.within(span), plugin.age_seconds) for span in edges[counts]]
    sums = np.array([np.ones(len(edges)), missed, inside, *joules]) * counts
    return Seen(sums, {basis for curve in own for basis in curve.bases})


def _aliasing(curve: Curve, spans: Intervals, period: float) -> float:
    """Return how many joules off a poll of this curve in each period would be, at the worst phase."""
    starts = np.concatenate([np.arange(begin, end - 1) for begin, end in spans])
    if not len(starts):
        return 0.0
    watts = (curve.at(starts + 1) - curve.at(starts))[VALUE]
    phases = np.unique(starts % period // 1, return_inverse=True)[1]
    means = np.bincount(phases, watts) / np.bincount(phases)
    return float(abs(means - watts.mean()).max() * spans.lengths.sum())


class SlurmAndOwn(NamedTuple):
    """Slurm's joules and ours for the same nodes and times, each as value, low and high."""

    slurm: Floats
    own: Floats
    node_seconds: float
    #: The part of the job's node time that they are for.
    seen_fraction: float


def compare(counters: Counters, seen: Seen) -> SlurmAndOwn | None:
    """Add up the increments whose nodes were all the job's alone. Steps that overlap count once."""
    joules, error, sums = 0.0, 0.0, np.zeros(4)
    recent: list[Increment] = []
    for one, (nodes, missed, *column) in zip(counters.stretches, seen.sums.T, strict=False):
        recent = [other for other in recent if other.end_ns >= one.begin_ns]
        overlaps = (other.end_ns > one.begin_ns and not other.hosts.isdisjoint(one.hosts) for other in recent)
        if nodes != len(one.hosts) or any(overlaps):
            continue
        part = column[0] / nodes / one.seconds
        joules += part * one.joules
        error += (1 - part) * one.joules + missed
        # Where one increment follows another of the same counter, the errors at their common end cancel.
        if not any(other[:2] == one[:2] for other in recent):
            error += one.slack_seconds * one.joules / one.seconds
        sums += column
        recent.append(one)
    if not joules:
        return None
    slurm = np.array([joules, max(joules - error, 0), joules + error])
    return SlurmAndOwn(slurm, sums[1:], float(sums[0]), min(float(sums[0] / seen.node_seconds), 1.0))


def node_meter(host: str, parts: list[Curve], seconds: float, known: SlurmAndOwn) -> Meter:
    """Make a node's meter of its parts, and of the mean power that Slurm saw beyond all nodes' parts."""
    slurm, own = known.slurm[VALUE], known.own[VALUE]
    rest = max(slurm - own, 0) / known.node_seconds
    knots = np.array([0, seconds])
    steady = Curve(knots, rest * knots[None], seconds, (0, 0), (rest, rest), np.zeros(1, bool))
    whole = curves.add([steady, *parts])
    spread = known.slurm / slurm + np.array([0, -1, 1]) * _UNSEEN_ERROR * (1 - known.seen_fraction)
    bases: set[Basis] = {"measured"} if known.seen_fraction >= 1 - GUESSED else {"measured", "estimated"}
    whole.joules = whole.joules[VALUE] * (slurm / max(own, slurm)) * spread.clip(0)[:, None]
    whole.bases, whole.period = bases, max((part.period for part in parts), default=seconds)
    return Meter(f"{host}:node", Sensor(f"{host}:node", "node", SLURM, [REST]), whole)
