"""Finding the runs that a path stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hpcenergy.errors import Error
from hpcenergy.store.importers import kokkos_connector, nvidia_smi, trace_v1
from hpcenergy.store.importers.csv_table import read_text
from hpcenergy.store.importers.process import Process

_EXPECTED = f"PREFIX-nvml-power.csv or {trace_v1.POWER}"


class ForeignTrace(NamedTuple):
    """One run that another tool traced, found but not yet read."""

    #: Its own name, after those of the folders between it and the path that was given.
    name: str
    path: Path
    read: Callable[[], list[Process]]
    #: In a tree of runs, the folders that it shares with its repeats.
    group: str = ""


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}") from None


def _read_v1(folders: list[Path]) -> list[Process]:
    return trace_v1.read({folder: _entries(folder) for folder in folders})


def _is_v1(folder: Path) -> bool:
    return any(entry.name.lower() in (trace_v1.POWER, trace_v1.EVENTS) for entry in _entries(folder))


def _runs_in(folder: Path, above: list[str], seen: set[str]) -> Iterator[ForeignTrace]:
    """Yield the runs in a folder and in the folders below it."""
    # A link such as "latest" must not give a run twice, or lead in a circle.
    if os.path.realpath(folder) in seen:
        return
    seen.add(os.path.realpath(folder))
    name = "_".join(above) or os.path.basename(os.path.abspath(folder))
    try:
        entries = _entries(folder)
        inner = list(filter(os.path.isdir, entries))
        ranks = [one for one in inner if trace_v1.rank_of(one) is not None]
        ranks = ranks if any(map(_is_v1, ranks)) else []
    except Error as error:
        yield ForeignTrace(name, folder, partial(_fail, error))
        return
    if _is_v1(folder):
        yield ForeignTrace(name, folder, partial(_read_v1, [folder]), "/".join(above[:-1]))
    if ranks:
        yield ForeignTrace(name, folder, partial(_read_v1, ranks), "/".join(above[:-1]))
    for prefix, files in kokkos_connector.runs_among(entries).items():
        path = folder / prefix
        yield ForeignTrace(
            "_".join([*above, prefix]), path, partial(kokkos_connector.read, path, files), "/".join(above)
        )
    for path in (one for one in entries if one.suffix in (".csv", ".log", ".txt") and one.is_file()):
        if nvidia_smi.looks_like_one(path, sure=True):
            yield ForeignTrace(
                "_".join([*above, path.stem]), path, partial(nvidia_smi.read, path), "/".join(above)
            )
    for one in sorted(set(inner) - set(ranks), key=lambda one: (os.path.islink(one), one)):
        yield from _runs_in(one, [*above, one.name], seen)


def _fail(error: Error) -> list[Process]:
    """Raise the error of a folder that cannot be listed, so that it fails as one run and stops no others."""
    raise error


def find(trace: str) -> list[ForeignTrace]:
    """Find the runs that a path stands for. Raise Error if there is none."""
    path = Path(trace)
    folder = path.parent
    prefix = kokkos_connector.prefix_of(path.name) or re.sub(r"-(nvml-?)?$", "", path.name)
    is_folder = os.path.isdir(path)
    if is_folder and (runs := list(_runs_in(path, [], set()))):
        return runs
    if os.path.isfile(path) and path.name.lower() in (trace_v1.POWER, trace_v1.EVENTS, trace_v1.METADATA):
        if trace_v1.rank_of(Path(os.path.abspath(folder))) is not None:
            folder = Path(os.path.normpath(folder / ".."))
        if runs := [run for run in _runs_in(folder, [], set()) if run.path == folder]:
            return runs
    beside = kokkos_connector.runs_among(_entries(folder)) if os.path.isdir(folder) else {}
    for name in (path.name, prefix):
        if name in beside:
            return [
                ForeignTrace(name, folder / name, partial(kokkos_connector.read, folder / name, beside[name]))
            ]
    if is_folder:
        raise Error(
            f"{trace} holds no trace: no file in or below it is a log of nvidia-smi, or is named {_EXPECTED}"
        )
    if os.path.isfile(path) and nvidia_smi.looks_like_one(path):
        return [ForeignTrace(path.stem, path, partial(nvidia_smi.read, path))]
    if os.path.exists(path):
        read_text(path)  # It says so if the file is no text.
        raise Error(
            f"{trace} has no column power.draw, as a log of nvidia-smi does, "
            f"and is not named as a trace's files are: {_EXPECTED}"
        )
    raise Error(f"{trace} does not exist, and is not the prefix of a file PREFIX-nvml-power.csv")
