"""Checking what a file held, before the analysis relies on it."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from hpcenergy.model.recording import EVENTS, Node, Rank, RegionTree, Rows, SensorRecord
from hpcenergy.model.stored import StoredNode

#: A JSON object that is on its way to or from a file.
Stored = dict[str, Any]
_T = TypeVar("_T")

#: What reading a damaged or edited file can raise.
DAMAGE = OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError
_LONGEST_RANK_NS = 10 * 365 * 86400 * 10**9
_signature = functools.cache(inspect.signature)


def from_stored(kind: Callable[..., _T], stored: Mapping[str, Any]) -> _T:
    """Make an object from the keys that name its fields. A later release may have added others."""
    return kind(**{key: stored[key] for key in _signature(kind).parameters if key in stored})


def check_type(value: object, kind: Any) -> None:
    """Raise one of ``DAMAGE`` unless a value is of a type. Unknown keys pass, and so does any array."""
    plain = msgspec.to_builtins(value, enc_hook=lambda array: None)
    # A byte that is not UTF-8 is replaced for the check only, as msgspec refuses it in a key.
    text = json.dumps(plain, allow_nan=False, ensure_ascii=False).encode(errors="replace")
    msgspec.json.decode(text, type=kind, dec_hook=lambda *array: EVENTS.empty())
    # Python's int also allows whole numbers that no array can hold.
    json.loads(text, parse_int=lambda digits: np.uint64(digits.lstrip("-")))


def known_columns(rows: Rows, dtype: np.dtype[np.void]) -> Rows:
    """Return stored rows with just the columns of ``dtype``. A column that the file lacks is 0."""
    if rows.dtype == dtype:
        return rows
    known = np.zeros(len(rows), dtype)
    for name in set(dtype.names or ()) & set(rows.dtype.names or ()):
        known[name] = rows[name]
    return known


def check_facts(node: StoredNode, regions: RegionTree) -> None:
    """Check types, times and what refers to what. No row is read for that."""
    ranks, records = [one.rank for one in node.ranks], [one.record for one in node.sensors]
    check_type((node.node, ranks, records), tuple[Node, list[Rank], list[SensorRecord]])
    if any(user >= len(ranks) for record in records for user in record.users):
        raise IndexError("a rank")
    for one in node.ranks:
        rank, blocks = one.rank, [block for column in one.columns.values() for block in column.blocks]
        if rank.declared["region"].max(initial=0) >= len(regions):
            raise IndexError("a region")
        ends = [rank.begin_ns, rank.end_ns, *(end for track in rank.gpu_traces for end in track.life)]
        check_times([*ends, *(end for block in blocks for end in (block.earliest_ns, block.latest_ns))])


def check_times(times_ns: list[int]) -> None:
    if max(times_ns) - min(times_ns) > _LONGEST_RANK_NS:
        raise ValueError("a time far from the rest")
