"""The stacks of a spool: a node's call tree, and the source lines that the collectors left to the merge."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterable
from functools import partial

import numpy as np

from hpcenergy.model.stacks import CallTree, SourceLine, SourceLines, StackFrame
from hpcenergy.store.checks import check_type
from hpcenergy.store.combine import restacked
from hpcenergy.store.spool.format import Frame
from hpcenergy.store.spool.parser import SpoolFile
from hpcenergy.system.installation import native_path

#: For each binary. A job that has waited so long for its file gets it without those lines.
_MOST_SECONDS = 60


def gather_stacks(files: list[SpoolFile]) -> CallTree | None:
    """Put the stacks of a node's files in one tree, and give their samples its numbers."""
    tree = CallTree()
    for file in files:
        records = file.of_type("stacks")
        texts = ["", *(text for record in records for text in record["texts"])]
        check_type(texts, list[str])
        frames = [
            StackFrame(texts[function], texts[library], texts[path], int(line), texts[binary], int(address))
            for record in [{"frames": [[0] * 6]}, *records]
            for function, library, path, line, binary, address in record["frames"]
        ]
        parents, leaves = zip(
            (0, 0), *(stack for record in records for stack in record["stacks"]), strict=True
        )
        numbers = np.append(tree.adopt(frames, list(parents), list(leaves)), [0])
        for key in [key for key in file.columns if key[0] == Frame.STACKS]:
            file.columns[key] = file.columns[key].mapped(partial(restacked, numbers))
    return tree if any(key[0] == Frame.STACKS for file in files for key in file.columns) else None


def look_up_lines(frames: Iterable[StackFrame]) -> SourceLines:
    """Read the debug information of each binary that is still where it was, and the same."""
    addresses: dict[str, set[int]] = {}
    for frame in frames:
        addresses.setdefault(frame.binary, set()).add(frame.address)
    found: SourceLines = {}
    for binary, own in addresses.items():
        identity, _, path = binary.partition(" ")
        with contextlib.suppress(OSError, ValueError, OverflowError, subprocess.SubprocessError):
            printed = subprocess.run(
                [native_path("hpcenergy-stacks"), path, identity],
                input=np.array(sorted(own), np.uint64).tobytes(),
                capture_output=True,
                check=True,
                timeout=_MOST_SECONDS,
                env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
            ).stdout
            fields = iter(printed.decode(errors="backslashreplace").split("\0"))
            for address, function, file, line in zip(fields, fields, fields, fields, strict=False):
                lines = found.setdefault(binary, {}).setdefault(int(address), [])
                lines.append(SourceLine(function, file, int(line)))
    return found
