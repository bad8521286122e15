"""The datasets of a job file, and the rows of its tables to and from the model's classes.

docs/file-format.md describes them. The fields of Sensor, Gpu, Problem, Replay and GpuTrace are stored under
their names. Decoding passes over keys and columns that it does not know.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from hpcenergy.model.facts import read_facts, read_notes, stored_facts, stored_notes
from hpcenergy.model.recording import (
    DECLARED,
    TRACKS,
    Floats,
    GpuTrace,
    Node,
    Rank,
    Replay,
    SensorRecord,
    Stretch,
)
from hpcenergy.model.sensor import Gpu, Problem, Sensor
from hpcenergy.model.stacks import CallTree, StackFrame
from hpcenergy.store.checks import from_stored

FORMAT = "hpcenergy"
VERSION = 1

#: Longer region names stand whole in /long_names, so that one of them does not widen every row.
NAME_BYTES = 256

#: How the large datasets are stored. Every build of HDF5 has these filters.
CHUNK_ROWS = 1 << 13
FILTERS = {"chunks": (CHUNK_ROWS,), "shuffle": True, "compression": 1, "fletcher32": True}
#: The bytes of each node's call tree, as JSON.
CALL_TREES = "call_trees"
ROW_TYPES = {track.name: track.dtype for track in TRACKS}


def sample_datasets(quantity: str) -> tuple[str, str]:
    return f"samples/{quantity}/time_ns", f"samples/{quantity}/value"


def dtype_of(dataset: str) -> np.dtype[Any]:
    plain = "u1" if dataset == CALL_TREES else "<i8" if dataset.endswith("/time_ns") else "<f8"
    return ROW_TYPES.get(dataset, np.dtype(plain))


def checksum(values: Floats, of_earlier: int = 0) -> int:
    """Sum readings with CRC-32. HDF5's own check passes a block that has turned to zeros."""
    return zlib.crc32(np.ascontiguousarray(values, "<f8").data, of_earlier)


def summary_mark(analysis: str, job: bytes, summary: bytes) -> str:
    """Name the code that made a stored summary, and the texts as they were then."""
    return f"{analysis} {zlib.crc32(summary, zlib.crc32(job)):08x}"


def _index_columns(table: str) -> list[str]:
    return [column for track in TRACKS if track.table == table for column in track.index_columns]


#: The columns of each table but a quantity's index.
TABLES = {
    "nodes": ["host", "complete", "details"],
    "sensors": ["node", "id", "domain", "source", "details"],
    "ranks": ["node", "rank", "begin_ns", "end_ns", "exited", "work", *_index_columns("ranks"), "details"],
    "gpu_traces": ["rank", *_index_columns("gpu_traces"), "tracks"],
    "regions": ["parent", "kind", "name"],
}
SAMPLE_INDEX = ["sensor", "first", "count", "crc32"]

Row = tuple[int | float | str, ...]


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def encode_call_tree(tree: CallTree | None) -> bytes:
    return msgspec.json.encode(tree.lists()) if tree else b""


def decode_call_tree(stored: bytes) -> CallTree:
    lists = msgspec.json.decode(stored, type=tuple[list[StackFrame], list[int], list[int]])
    if (tree := CallTree()).adopt(*lists).tolist() != list(range(len(lists[1]))):
        raise ValueError("a stack that is there twice")
    return tree


def encode_node(node: Node, call_tree: tuple[int, int]) -> Row:
    """Encode a node, given the first byte of its call tree and their count."""
    problems = [problem._asdict() for problem in node.problems]
    details = {"machine": node.machine, "problems": problems, "clock_offset_ns": node.clock_offset_ns}
    return (
        node.host,
        int(node.complete),
        as_json(details | ({"call_tree": call_tree} if node.call_tree else {})),
    )


def decode_node(row: Any, read_tree: Callable[[int, int], bytes]) -> Node:
    """Return a node with no ranks or sensors yet."""
    details = json.loads(row["details"])
    return Node(
        row["host"].decode(),
        machine=details["machine"],
        problems=[from_stored(Problem, problem) for problem in details["problems"]],
        complete=bool(row["complete"]),
        clock_offset_ns=details["clock_offset_ns"],
        call_tree=decode_call_tree(read_tree(*details["call_tree"])) if "call_tree" in details else None,
    )


def encode_rank(rank: Rank, node: int, index: list[int]) -> Row:
    """Encode a rank, given the first row and the count of each track that this table indexes."""
    details = {
        "facts": stored_facts(rank.facts),
        "notes": stored_notes(rank.notes),
        "gpus": None if rank.gpus is None else [gpu._asdict() for gpu in rank.gpus],
        "counts": rank.counts,
        "declared": rank.declared.tolist(),
        **({"replays": list(map(vars, rank.replays))} if rank.replays else {}),
    }
    life = rank.begin_ns, rank.end_ns, int(rank.exited), float(rank.work)
    return node, rank.number, *life, *index, as_json(details)


def decode_rank(row: Any) -> Rank:
    """Return a rank with no rows yet."""
    details = json.loads(row["details"])
    return Rank(
        number=int(row["rank"]),
        begin_ns=int(row["begin_ns"]),
        end_ns=int(row["end_ns"]),
        exited=bool(row["exited"]),
        work=float(row["work"]),
        facts=read_facts(details["facts"]),
        notes=read_notes(details["notes"]),
        gpus=details["gpus"] and [from_stored(Gpu, gpu) for gpu in details["gpus"]],
        counts=details["counts"],
        declared=np.array([(*counts, 0)[:4] for counts in details.get("declared", [])], DECLARED),
        replays=[_decode_replay(stored) for stored in details.get("replays", [])],
    )


def _decode_replay(stored: dict[str, Any]) -> Replay:
    return from_stored(Replay, stored | {"stretches": [Stretch(*one[:5]) for one in stored["stretches"]]})


def encode_gpu_trace(rank: Rank, row: int, index: list[int]) -> Row:
    """Encode a rank's ``gpu_traces``, given its row in /ranks, and an index as for ``encode_rank``."""
    return row, *index, as_json(list(map(vars, rank.gpu_traces)))


def decode_gpu_traces(row: Any) -> list[GpuTrace]:
    return msgspec.json.decode(bytes(row["tracks"]), type=list[GpuTrace])


def encode_sensor(record: SensorRecord, node: int) -> Row:
    details = vars(record.sensor).copy()
    columns = [details.pop(key) for key in TABLES["sensors"][1:-1]]
    return node, *columns, as_json({**details, "users": record.users})


def decode_sensor(row: Any) -> SensorRecord:
    """Return a sensor's record with no traces yet."""
    details = json.loads(row["details"]) | {key: row[key].decode() for key in TABLES["sensors"][1:-1]}
    return SensorRecord(from_stored(Sensor, details), users=details["users"])
