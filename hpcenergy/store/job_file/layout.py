"""What the writer and the reader of job files agree on. docs/file-format.md is the description."""

import zlib

import numpy as np

from hpcenergy.model.recording import Floats

FORMAT = "hpcenergy"
VERSION = 1

#: Longer region names stand whole in /long_names, so that one of them does not widen every row.
NAME_BYTES = 256


def checksum(values: Floats) -> int:
    """Sum readings with CRC-32. HDF5's own check passes a block that has turned to zeros."""
    return zlib.crc32(np.ascontiguousarray(values, "<f8").data)


def summary_mark(analysis: str, job: bytes, summary: bytes) -> str:
    """Name the code that made a stored summary, and the texts as they were then."""
    return f"{analysis} {zlib.crc32(summary, zlib.crc32(job)):08x}"
