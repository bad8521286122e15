"""One spool file as records and arrays. Whatever precedes a cut or damage is kept."""

from __future__ import annotations

import json
import re
import zlib
from dataclasses import dataclass

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.codec import Stored
from hpcenergy.model.recording import Rows
from hpcenergy.spool.format import FRAME, GPU_COLUMNS_OF_VERSION_3, MAGIC, ROWS, VERSION, Frame
from hpcenergy.store.columns import known_columns

DTYPES = {frame: np.dtype([(name, "<" + code) for name, code in row.items()]) for frame, row in ROWS.items()}
_OLDER_DTYPES = DTYPES | {
    Frame.GPU: np.dtype([one for one in DTYPES[Frame.GPU].descr if one[0] not in GPU_COLUMNS_OF_VERSION_3])
}


@dataclass
class SpoolFile:
    records: list[Stored]
    rows: dict[Frame, Rows]
    ended: bool
    #: Whether bytes follow that could not be read, as against a file that simply stops.
    damaged: bool
    #: Whether it stops inside a tick. A sampler that is killed between two ticks leaves them whole.
    cut: bool


def _holds_a_frame(rest: bytes) -> bool:
    """Tell whether a whole frame follows, which makes this a wrong length and not a cut.

    Every tick ends in a clock frame, so those are looked for.
    """
    clock_bytes = DTYPES[Frame.CLOCK].itemsize
    header = re.escape(clock_bytes.to_bytes(4, "little")) + b"(....)" + re.escape(bytes([Frame.CLOCK]))
    clocks = re.finditer(b"(?=%s(.{%d}))" % (header, clock_bytes), rest, re.DOTALL)
    return rest.endswith(FRAME.pack(0, Frame.END, Frame.END)) or any(
        zlib.crc32(clock[2], Frame.CLOCK) == int.from_bytes(clock[1], "little") for clock in clocks
    )


def parse(data: bytes, name: str) -> SpoolFile:
    """Split a spool file's bytes into its records and rows, up to any damage."""
    damaged = not MAGIC.startswith(data[: len(MAGIC)])
    version = data[len(MAGIC)] if not damaged and len(data) > len(MAGIC) else VERSION
    dtypes = DTYPES if version >= 3 else _OLDER_DTYPES
    if version > VERSION:
        raise Error(f"{name} was recorded by a newer hpcenergy; upgrade to read it")

    payloads: dict[int, list[memoryview]] = {int(frame): [] for frame in Frame}
    view, size, offset = memoryview(data), len(data), len(MAGIC) + 1
    unpack, header_bytes, crc32 = FRAME.unpack_from, FRAME.size, zlib.crc32
    frame = 0
    while offset + header_bytes <= size and not damaged:
        length, checksum, frame = unpack(data, offset)
        offset += header_bytes + length
        payload = view[offset - length : offset]
        if offset > size:
            damaged = _holds_a_frame(bytes(payload))
            if frame in DTYPES and not damaged:
                payloads[frame].append(payload[: len(payload) - len(payload) % dtypes[Frame(frame)].itemsize])
        elif frame in payloads and crc32(payload, frame) == checksum:
            payloads[frame].append(payload)
        else:
            damaged = True

    return SpoolFile(
        records=json.loads(b"[%s]" % b",".join(payloads[Frame.RECORD])),
        rows={
            frame: known_columns(np.frombuffer(bytearray().join(payloads[frame]), dtype), DTYPES[frame])
            for frame, dtype in dtypes.items()
        },
        ended=bool(payloads[Frame.END]) and not damaged,
        damaged=damaged,
        cut=damaged or offset != size or frame not in (Frame.CLOCK, Frame.END),
    )


def read(path: str) -> SpoolFile:
    try:
        with open(path, "rb") as file:
            return parse(file.read(), path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; check its permissions and try again") from None


def split(rows: Rows, column: str) -> dict[int, Rows]:
    """Group rows by the value of a 16-bit column, keeping their order."""
    keys = np.ascontiguousarray(rows[column])
    if not len(keys) or keys.min() == keys.max():
        return {int(key): rows for key in keys[:1]}
    counts = np.bincount(keys)
    ends = np.cumsum(counts)
    ordered = rows.take(np.argsort(keys, kind="stable"))
    return {int(key): ordered[ends[key] - counts[key] : ends[key]] for key in np.flatnonzero(counts)}
