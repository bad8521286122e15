"""Refusing a node that cannot have been recorded, before the analysis meets it. Users edit files."""

from __future__ import annotations

from hpcenergy.model.recording import Node, Rank, RegionTree, SensorRecord
from hpcenergy.model.stored import StoredNode
from hpcenergy.store.shapes import fits

#: What reading a damaged or edited file can raise.
DAMAGE = OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError
_LONGEST_RANK_NS = 10 * 365 * 86400 * 10**9


def check_facts(node: StoredNode, regions: RegionTree) -> None:
    """Check types, times and what refers to what. No row is read for that."""
    ranks, records = [one.rank for one in node.ranks], [one.record for one in node.sensors]
    if not (fits(node.node, Node) and fits(ranks, list[Rank]) and fits(records, list[SensorRecord])):
        raise TypeError(node.node.host)
    if any(user >= len(ranks) for record in records for user in record.users):
        raise IndexError("a rank")
    for one in node.ranks:
        rank, blocks = one.rank, one.events.blocks + one.gpu_calls.blocks
        if rank.declared["region"].max(initial=0) >= len(regions):
            raise IndexError("a region")
        ends = [rank.begin_ns, rank.end_ns, *(end for track in rank.gpu_tracks for end in track.life)]
        check_times([*ends, *(end for block in blocks for end in (block.earliest_ns, block.latest_ns))])


def check_times(times_ns: list[int]) -> None:
    if max(times_ns) - min(times_ns) > _LONGEST_RANK_NS:
        raise ValueError("a time far from the rest")
