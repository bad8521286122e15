"""One spool file as records and columns, a segment at a time. What precedes a cut or damage is kept."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Rows
from hpcenergy.model.stored import Column
from hpcenergy.store.checks import Stored, known_columns
from hpcenergy.store.scratch import Scratch
from hpcenergy.store.spool.format import END_BYTES, FRAME, MAGIC, ROWS, VERSION, Frame, latest_path

DTYPES = {frame: np.dtype([(name, "<" + code) for name, code in row.items()]) for frame, row in ROWS.items()}
#: Before version 3, GPU rows had two columns fewer.
_OLDER_DTYPES = DTYPES | {
    Frame.GPU: np.dtype([one for one in DTYPES[Frame.GPU].descr if one[0] not in ("blocks", "call_ns")])
}
SEGMENT_BYTES = 32 << 20
#: A record of all of a rank's labels, with every byte escaped, is shorter than this.
_LONGEST_FRAME_BYTES = 128 << 20

_Payloads = dict[int, list[memoryview]]


@dataclass
class SpoolFile:
    #: All but those that a later one has outdated.
    records: list[Stored] = field(default_factory=list)
    #: By the type of frame, and the number of the series or the rank.
    columns: dict[tuple[Frame, int], Column] = field(default_factory=dict)
    #: Each rank's last status, and the last flops, bytes and work of each of its paths.
    statuses: dict[int, Any] = field(default_factory=dict)
    counts: dict[int, dict[int, list[float]]] = field(default_factory=dict)
    other_work: Stored | None = None
    #: The time of its last tick.
    clock_ns: int = 0
    ended: bool = False
    #: Whether bytes follow that could not be read, as against a file that simply stops.
    damaged: bool = False
    #: Whether it stops inside a tick. A sampler that is killed between two ticks leaves them whole.
    cut: bool = True

    @property
    def last_ns(self) -> int:
        """Its last sign of life."""
        return max([self.clock_ns, *(column.blocks[-1].latest_ns for column in self.columns.values())])

    def column(self, frame: Frame, number: int) -> Column:
        return self.columns.get((frame, number)) or Column(DTYPES[frame])

    def of_type(self, kind: str) -> list[Stored]:
        return [record for record in self.records if record["type"] == kind]


def _holds_a_frame(rest: bytes) -> bool:
    """Tell whether a whole frame follows, which makes this a wrong length and not a cut.

    Every tick ends in a clock frame, so those are looked for.
    """
    clock_bytes = DTYPES[Frame.CLOCK].itemsize
    header = re.escape(clock_bytes.to_bytes(4, "little")) + b"(....)" + re.escape(bytes([Frame.CLOCK]))
    clocks = re.finditer(b"(?=%s(.{%d}))" % (header, clock_bytes), rest, re.DOTALL)
    return rest.endswith(END_BYTES) or any(
        zlib.crc32(clock[2], Frame.CLOCK) == int.from_bytes(clock[1], "little") for clock in clocks
    )


def _whole_frames(data: bytes) -> tuple[_Payloads, int, int, bool]:
    """Return the payloads by type, where they end, the last one's type, and whether damage follows."""
    payloads: _Payloads = {int(frame): [] for frame in Frame}
    view, size, offset, last = memoryview(data), len(data), 0, 0
    unpack, header_bytes, crc32 = FRAME.unpack_from, FRAME.size, zlib.crc32
    while offset + header_bytes <= size:
        length, checksum, frame = unpack(data, offset)
        if (after := offset + header_bytes + length) > size:
            break
        payload = view[after - length : after]
        if frame not in payloads or crc32(payload, frame) != checksum:
            return payloads, offset, last, True
        payloads[frame].append(payload)
        offset, last = after, frame
    return payloads, offset, last, False


def _segments(stream: IO[bytes], file: SpoolFile, dtypes: dict[Frame, np.dtype[Any]]) -> Iterator[_Payloads]:
    """Give the payloads of a file that may still be growing, and then note how it stopped."""
    start, last, wanted = stream.tell(), 0, SEGMENT_BYTES
    size = stream.seek(0, os.SEEK_END)
    while True:
        stream.seek(start)
        data = stream.read(min(wanted, size - start))
        payloads, used, frame, file.damaged = _whole_frames(data)
        is_last, last = start + len(data) >= size, frame or last
        file.ended |= bool(payloads[Frame.END])
        if is_last or file.damaged or (not used and wanted >= _LONGEST_FRAME_BYTES):
            break
        yield payloads
        start, wanted = start + used, SEGMENT_BYTES if used else 2 * wanted
    if not file.damaged and len(data) - used >= FRAME.size:
        frame, rest = FRAME.unpack_from(data, used)[2], memoryview(data)[used + FRAME.size :]
        file.damaged = not is_last or _holds_a_frame(bytes(rest))
        if frame in dtypes and not file.damaged:
            payloads[frame].append(rest[: len(rest) - len(rest) % dtypes[Frame(frame)].itemsize])
    file.ended &= not file.damaged
    file.cut = file.damaged or used != len(data) or last not in (Frame.CLOCK, Frame.END)
    yield payloads


def _add(file: SpoolFile, payloads: _Payloads, dtypes: dict[Frame, np.dtype[Any]], scratch: Scratch) -> None:
    for record in json.loads(b"[%s]" % b",".join(payloads[Frame.RECORD])):
        if record["type"] == "counts":
            file.counts.setdefault(record["rank"], {}).update((row[0], row[1:]) for row in record["counts"])
        elif record["type"] == "other_work":
            file.other_work = record
        else:
            file.records.append(record)
    for frame, dtype in dtypes.items():
        rows = known_columns(np.frombuffer(b"".join(payloads.pop(frame)), dtype), DTYPES[frame])
        if frame == Frame.CLOCK:
            file.clock_ns = int(rows["time_ns"].max(initial=file.clock_ns))
        elif frame == Frame.STATUS:
            file.statuses |= {number: own[-1].copy() for number, own in split(rows, "rank").items()}
        else:
            for number, own in split(rows, "series" if frame == Frame.READINGS else "rank").items():
                file.columns.setdefault((frame, number), Column(own.dtype)).blocks += scratch.blocks(own)


def parse(stream: IO[bytes], name: str, scratch: Scratch, latest: bytes = b"") -> SpoolFile:
    """Split a spool file into its records and columns, up to any damage.

    ``latest`` is the file beside it, which has what was not yet due to be appended.
    """
    head = stream.read(len(MAGIC) + 1)
    file = SpoolFile(damaged=not MAGIC.startswith(head[: len(MAGIC)]))
    if file.damaged or len(head) <= len(MAGIC):
        return file
    if head[-1] > VERSION:
        raise Error(f"{name} was recorded by a newer hpcenergy", "upgrade to read it")
    dtypes = DTYPES if head[-1] >= 3 else _OLDER_DTYPES
    for payloads in _segments(stream, file, dtypes):
        _add(file, payloads, dtypes, scratch)
        del payloads  # before the next are read
    payloads = _whole_frames(latest)[0]
    clocks = np.frombuffer(b"".join(payloads[Frame.CLOCK]), DTYPES[Frame.CLOCK])["time_ns"]
    if not (file.ended or file.damaged) and len(clocks) and clocks[0] >= file.clock_ns:
        # It may be ahead of the rest, so it is no sign of life.
        _add(file, payloads | {Frame.CLOCK: []}, dtypes, scratch)
    return file


def read(path: str, scratch: Scratch) -> SpoolFile:
    try:
        with open(latest_path(path), "rb") as stream:
            latest = stream.read()
    except OSError:
        latest = b""
    try:
        with open(path, "rb") as stream:
            return parse(stream, path, scratch, latest)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", "check its permissions and try again") from None


def split(rows: Rows, column: str) -> dict[int, Rows]:
    """Group rows by the value of a 16-bit column, keeping their order."""
    keys = np.ascontiguousarray(rows[column])
    if not len(keys) or keys.min() == keys.max():
        return {int(key): rows for key in keys[:1]}
    counts = np.bincount(keys)
    ends = np.cumsum(counts)
    ordered = rows.take(np.argsort(keys, kind="stable"))
    return {int(key): ordered[ends[key] - counts[key] : ends[key]] for key in np.flatnonzero(counts)}
