"""What the writer and the reader of job files agree on. docs/file-format.md is the description."""

import zlib
from typing import Any

import numpy as np

from hpcenergy.model.recording import EVENT, GPU_CALL, TOTAL, Floats

FORMAT = "hpcenergy"
VERSION = 1

#: Longer region names stand whole in /long_names, so that one of them does not widen every row.
NAME_BYTES = 256

#: How the large datasets are stored. Every build of HDF5 has these filters.
CHUNK_ROWS = 1 << 13
FILTERS = {"chunks": (CHUNK_ROWS,), "shuffle": True, "compression": 1, "fletcher32": True}
ROW_TYPES = {"events": EVENT, "totals": TOTAL, "gpu_calls": GPU_CALL}


def sample_datasets(quantity: str) -> tuple[str, str]:
    return f"samples/{quantity}/time_ns", f"samples/{quantity}/value"


def dtype_of(dataset: str) -> np.dtype[Any]:
    return ROW_TYPES.get(dataset, np.dtype("<i8" if dataset.endswith("/time_ns") else "<f8"))


def checksum(values: Floats, of_earlier: int = 0) -> int:
    """Sum readings with CRC-32. HDF5's own check passes a block that has turned to zeros."""
    return zlib.crc32(np.ascontiguousarray(values, "<f8").data, of_earlier)


def summary_mark(analysis: str, job: bytes, summary: bytes) -> str:
    """Name the code that made a stored summary, and the texts as they were then."""
    return f"{analysis} {zlib.crc32(summary, zlib.crc32(job)):08x}"
