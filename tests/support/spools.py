"""Spools as other nodes, other boots or an editor would have left them, made from a real one."""

import json
import shutil

from hpcenergy.store.spool.format import FRAME, MAGIC, NOTE_KIND, Frame
from hpcenergy.store.spool.writer import frame_bytes, record_bytes
from support.jobs import ROOT

#: Two ranks on a GPU of 200 W, with 12 steps each.
REAL = ROOT / "tests/data/spool-v1"
(_FILE,) = REAL.glob("*.rec")


def frames_of(data):
    """Each frame's type, with its record or else its bytes."""
    start, frames = len(MAGIC) + 1, []
    while start < len(data):
        length, _, kind = FRAME.unpack_from(data, start)
        start += FRAME.size + length
        payload = data[start - length : start]
        frames.append([kind, json.loads(payload) if kind == Frame.RECORD else payload])
    return frames


def file_of(frames, version=1):
    packed = (record_bytes(one) if kind == Frame.RECORD else frame_bytes(kind, one) for kind, one in frames)
    return MAGIC + bytes([version]) + b"".join(packed)


def add_node(spool, number, host=None, gpu=None, later_seconds=0, size=2, in_one_world=False):
    """Add a copy of the real node, with two ranks, a GPU and a region of its own."""
    host = host or f"n{number}"
    frames = frames_of(_FILE.read_bytes())
    for record in (one for kind, one in frames if kind == Frame.RECORD):
        text = (
            json.dumps(record).replace('"GPU-', f'"GPU-{gpu or host}').replace(":GPU-", f":GPU-{gpu or host}")
        )
        record.update(json.loads(text.replace('"flux"', f'"flux {number % 3}"')))
        if record["type"] == "node":
            record["clock_offset_ns"] += int(later_seconds * 1e9)
        if record["type"] == "paths" and in_one_world:
            record["paths"].append([999, 0, NOTE_KIND, f"mpi_size={size}"])
        if record["type"] == "rank":
            record["name"] = record["name"].replace("rank-", f"rank-{int(later_seconds)}")
            record["facts"] |= {"rank": str(2 * number + int(record["facts"]["rank"])), "size": str(size)}
    (spool / f"{host}.{len(list(spool.iterdir()))}.1.rec").write_bytes(file_of(frames))


def empty_spool(folder, **job):
    shutil.copytree(REAL, folder, ignore=shutil.ignore_patterns("*.rec"))
    path = folder / "hpcenergy-job.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"output": str(folder.parent / "job.h5")} | job)
    )
    return folder


def wide_spool(folder, nodes):
    """The last three nodes report one GPU, as containers on one machine would."""
    spool = empty_spool(folder)
    for number in range(nodes):
        add_node(spool, number, gpu="same" if number >= nodes - 3 else None, size=2 * nodes)
    return spool
