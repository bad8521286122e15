"""Checking what a file held, before the analysis relies on it."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any

import numpy as np

from hpcenergy.model.recording import Node, Rank, RegionTree, Rows, SensorRecord
from hpcenergy.model.stored import StoredNode

_hints = functools.cache(typing.get_type_hints)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def fits(value: object, kind: Any) -> bool:
    """Tell whether a value is of a type. Unknown keys pass, and so does any array."""
    if kind in (str, bool, types.NoneType):
        return isinstance(value, kind)
    if kind is int:
        return isinstance(value, int) and abs(value) < 2**64
    if kind is float:
        return fits(value, int) or (isinstance(value, float) and math.isfinite(value))
    origin, inner = _parts(kind)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, choice) for choice in inner)
    if origin is typing.Literal:
        return value in inner
    if origin is list:
        return isinstance(value, list) and all(fits(item, inner[0]) for item in value)
    if origin is tuple:
        return isinstance(value, list | tuple) and len(value) == len(inner) and all(map(fits, value, inner))
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, inner[1]) for item in value.values())
    if typing.is_typeddict(kind):
        return (
            isinstance(value, dict)
            and kind.__required_keys__ <= value.keys()
            and all(fits(value[key], hint) for key, hint in _hints(kind).items() if key in value)
        )
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return all(fits(getattr(value, key), hint) for key, hint in _hints(kind).items())
    return True


def known_columns(rows: Rows, dtype: np.dtype[np.void]) -> Rows:
    """Return stored rows with just the columns of ``dtype``. A column that the file lacks is 0."""
    if rows.dtype == dtype:
        return rows
    known = np.zeros(len(rows), dtype)
    for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
        known[name] = rows[name]
    return known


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
        rank, blocks = one.rank, [block for column in one.columns.values() for block in column.blocks]
        if rank.declared["region"].max(initial=0) >= len(regions):
            raise IndexError("a region")
        ends = [rank.begin_ns, rank.end_ns, *(end for track in rank.gpu_tracks for end in track.life)]
        check_times([*ends, *(end for block in blocks for end in (block.earliest_ns, block.latest_ns))])


def check_times(times_ns: list[int]) -> None:
    if max(times_ns) - min(times_ns) > _LONGEST_RANK_NS:
        raise ValueError("a time far from the rest")
