"""Putting an export in place, whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable

from hpcenergy.errors import Error
from hpcenergy.render.export.csv_folder import HEADERS
from hpcenergy.system import output_files

#: Writes to a path, and returns what the format lost.
Writer = Callable[[str], list[str]]


def _with_move(notes: list[str], path: str, moved: str | None) -> list[str]:
    return [*notes, f"the earlier {path} is now {moved}"] if moved else notes


def to_file(path: str, write: Writer) -> list[str]:
    output_files.check_writable(path)
    with output_files.draft_of(path) as draft:
        return _with_move(write(draft), path, output_files.put_in_place(draft, path))


def _check_folder(path: str) -> None:
    """Refuse a folder that is no earlier export: "-o results" must not rename the user's own."""
    if not os.path.exists(path) or os.path.isfile(path):
        return
    if os.path.samefile(path, ".") or not all(
        name in HEADERS or re.fullmatch(r"rank_\d+", name) for name in os.listdir(path)
    ):
        raise Error(
            f"the folder {path} is in use for other things", f"give -o a new one, such as {path}/export"
        )


def to_folder(path: str, write: Writer) -> list[str]:
    """Write an export as a folder, which appears whole or not at all."""
    path = os.path.normpath(path)
    with output_files.draft_of(path) as draft:
        _check_folder(path)
        os.mkdir(draft)
        try:
            notes = write(draft)
            moved = output_files.move_aside(path)
            os.rename(draft, path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return _with_move(notes, path, moved)
