"""The bytes of a spool file. docs/file-format.md describes them; stored spools must stay readable.

A file is MAGIC, a version byte, and frames. A frame is FRAME and then its payload.
"""

import struct
import zlib
from enum import IntEnum

MAGIC = b"hpcenergy spool\n"
VERSION = 4
SUFFIX, _LATEST_SUFFIX = ".rec", ".latest"

#: The payload's length, its CRC-32 seeded with the frame's type, and the type.
FRAME = struct.Struct("<IIB")


class Frame(IntEnum):
    """The type of a frame, which says what its payload holds."""

    RECORD = 1  # one JSON object with a "type"
    READINGS = 2
    EVENTS = 3
    TOTALS = 4
    STATUS = 5
    CLOCK = 6
    END = 7
    GPU = 8  # from version 2 on
    EDGES = 9  # from version 4 on
    STACKS = 10  # likewise


#: The last bytes of a file that its sampler has ended.
END_BYTES = FRAME.pack(0, zlib.crc32(b"", Frame.END), Frame.END)


class GpuRow(IntEnum):
    """What a row of a GPU frame is: work on the GPU, or a mark of what a process traced, or a replay."""

    KERNEL = 0
    COPY = 1
    WINDOW_OPENS = 2
    WINDOW_CLOSES = 3
    LOST = 4
    PROCESS_ENDS = 5
    PAUSE = 6  # for a replay; starts_call holds its outcome
    REPEATS = 7  # a stretch of the pause before; launch holds the number of calls, and starts_call its role


# The other frames hold packed rows, given as names and struct codes.
STATUS_COUNTS = ["kernels", "fences", "fence_ns", "stray_ends", "too_deep", "unnamed", "laneless"]
STATUS_FLAGS = ["no_space", "over_budget"]
ROWS = {
    Frame.READINGS: {"time_ns": "q", "value": "d", "series": "H"},
    Frame.EVENTS: {"time_ns": "q", "path": "H", "lane": "H", "edge": "B", "fencing": "B", "rank": "H"},
    Frame.TOTALS: {
        **dict.fromkeys(["time_ns", "calls", "own_ns", "unfenced_calls", "fenced_calls"], "q"),
        "path": "H",
        "rank": "H",
    },
    Frame.STATUS: {
        **dict.fromkeys(["begin_ns", "end_ns", *STATUS_COUNTS], "q"),
        **dict.fromkeys([*STATUS_FLAGS, "exited"], "B"),
        "work": "d",
        "rank": "H",
    },
    Frame.EDGES: {"time_ns": "q", "gpu_ns": "q", "gpu": "I", "lane": "H", "rank": "H"},
    Frame.STACKS: {
        **dict.fromkeys(["time_ns", "begin_ns", "end_ns"], "q"),
        **dict.fromkeys(["stack", "pid", "thread"], "I"),
        "state": "B",
        "rank": "H",
    },
    Frame.CLOCK: {"time_ns": "q", "epoch_ns": "q"},
    Frame.GPU: {
        "time_ns": "q",
        "end_ns": "q",
        "launch": "I",
        "stream": "H",
        "kind": "B",
        "starts_call": "B",
        "blocks": "I",
        "call_ns": "I",
        **dict.fromkeys(["name", "path", "track", "rank"], "H"),
    },
}

#: The kinds of path, by their number in launch/common/rank_file.h.
KINDS = ["region", "section", "parallel_for", "parallel_reduce", "parallel_scan", "deep_copy", "pause", "mpi"]
COUNTS_KIND, NOTE_KIND = 254, 255


def row_struct(frame: Frame) -> struct.Struct:
    """Make the struct that packs one row of this type of frame."""
    return struct.Struct("<" + "".join(ROWS[frame].values()))


def latest_path(path: str) -> str:
    """Name the file beside a sampler's own. It has only frames, and each tick overwrites them."""
    return path.removesuffix(SUFFIX) + _LATEST_SUFFIX


#: The launch file that gets the time of a script's end, for the samplers of steps that it left running.
SCRIPT_END = "script-end"


def launch_file(spool: str, name: str) -> str:
    """Name a file that serves only while the job runs."""
    return f"{spool}/hpcenergy-{name}.launch"
