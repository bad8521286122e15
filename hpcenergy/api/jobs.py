"""Finding the job files under some folders, and reading of each only what a list of jobs needs."""

from __future__ import annotations

import contextlib
import datetime
import json
import math
import os
import re
import sqlite3
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from hpcenergy.analysis.comparison.jobs import Entry, entry_of, jobs
from hpcenergy.api.open import AnyPath, StoredJob, analysis_digest
from hpcenergy.api.pool import Pool, Progress, of_children
from hpcenergy.errors import Error
from hpcenergy.model.option_values import Factors, checked_factors
from hpcenergy.model.results.jobs import Jobs, LeftOut
from hpcenergy.store.job_file.reader import JobFile, stored_entry
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import site_config

#: So many files go to a member of the pool at once.
_BATCH = 16


class _Cache:
    """The entries of files that were read before, by this very analysis. If it fails, they are read again."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        path = os.path.join(site_config.cache_folder(), "jobs.sqlite")
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        for _ in range(2):
            try:
                self._database = sqlite3.connect(path, timeout=1)
                self._database.execute("PRAGMA synchronous = OFF")
                self._database.execute(
                    "CREATE TABLE IF NOT EXISTS jobs (path BLOB PRIMARY KEY, stamp, entry)"
                )
                return
            except sqlite3.Error as error:
                self.close()
                if isinstance(error, sqlite3.OperationalError):  # It is locked, or cannot be written.
                    return
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def get(self, key: tuple[bytes, str]) -> str | None:
        if self._database:
            with contextlib.suppress(sqlite3.Error):
                for (text,) in self._database.execute(
                    "SELECT entry FROM jobs WHERE path = ? AND stamp = ?", key
                ):
                    return str(text)
        return None

    def put(self, rows: list[tuple[bytes, str, str]]) -> None:
        try:
            if self._database:
                with self._database:
                    self._database.executemany("REPLACE INTO jobs VALUES (?, ?, ?)", rows)
        except sqlite3.Error:
            self.close()

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None


def _key(file: str) -> tuple[bytes, str]:
    """Return a file's place in the cache, and what changes with the file or with the analysis."""
    try:
        status = os.stat(file)
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from None
    if not os.path.isfile(file):  # Opening a pipe would wait for ever.
        raise Error(f"{file} is not a regular file")
    stamp = f"{analysis_digest()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return os.fsencode(os.path.abspath(file)), stamp


def _read(files: list[str], _: object) -> list[str | Error]:
    """Make each file's entry as JSON. Only a file whose stored entry is outdated is analysed."""
    found: list[str | Error] = []
    for file in files:
        try:
            if not (text := stored_entry(file, analysis_digest())):
                job = StoredJob([JobFile(file)])
                text = json.dumps(entry_of(job.summary(), job.metadata[0]))
            found.append(text)
        except Error as error:
            found.append(error)
    return found


def _files(paths: Sequence[AnyPath], left_out: list[LeftOut]) -> list[str]:
    """List each *.h5 under these paths once, under its own name rather than a link's."""

    def unreadable(error: OSError) -> None:
        message = f"cannot read {error.filename}: {error.strerror}"
        left_out.append(LeftOut(file=error.filename, code="unreadable", message=message))

    files, seen = [], set()
    for path in (os.fspath(path) for path in paths):
        if not os.path.exists(path):
            raise Error(f"{path} does not exist", "give job files, or folders to search for them")
        files += [] if os.path.isdir(path) else [path]
        for folder, inner, names in os.walk(path, onerror=unreadable) if os.path.isdir(path) else ():
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner.sort()
            files += [
                os.path.normpath(os.path.join(folder, name)) for name in sorted(names) if name.endswith(".h5")
            ]
            if (
                any(name.endswith(".rec") for name in names)
                and (spool := SpoolFolder(folder)).has_job()
                and not spool.is_half_removed()
            ):
                message = f"{folder} is a job that still runs, or was never merged with hpcenergy merge"
                left_out.append(LeftOut(file=folder, code="unmerged", message=message))
    return sorted(dict.fromkeys(files), key=os.path.islink)


def _entries(files: list[str], pool: Pool, progress: Progress, left_out: list[LeftOut]) -> Iterator[Entry]:
    ticks, keys = iter(progress(files)), dict[str, tuple[bytes, str]]()

    def result(file: str, found: str | Error) -> Iterator[Entry]:
        next(ticks, None)
        if isinstance(found, Error):
            left_out.append(LeftOut(file=file, code="unreadable", message=found.cause))
        else:
            entry = Entry(*json.loads(found))
            yield entry._replace(
                file=file, hosts=sys.intern(entry.hosts), boundary=sys.intern(entry.boundary)
            )

    with contextlib.closing(_Cache()) as cache:
        waiting = deque(files)
        while waiting:
            while waiting and len(keys) < _BATCH * pool.size:
                try:
                    if text := cache.get(key := _key(file := waiting.popleft())):
                        yield from result(file, text)
                    else:
                        keys[file] = key
                except Error as error:
                    yield from result(file, error)
            batches = [list(keys)[member :: pool.size] for member in range(pool.size)]
            for member, batch in enumerate(batches):
                pool.submit(member, partial(_read, batch))
            found = {
                file: one
                for member, batch in enumerate(batches)
                for file, one in zip(batch, pool.result(member), strict=True)
            }
            cache.put([(*keys[file], one) for file, one in found.items() if isinstance(one, str)])
            for file in keys:
                yield from result(file, found[file])
            keys.clear()
    next(ticks, None)


def _moment(given: str | datetime.date | None, option: str) -> float:
    """Return the start of a local year, month, day or time. For --until, return its end."""
    if given is None:
        return math.inf if option == "--until" else -math.inf
    text = str(given).strip()
    with contextlib.suppress(ValueError, OverflowError):
        if not re.fullmatch(r"\d{4}(-\d\d?){0,2}", text):
            return datetime.datetime.fromisoformat(text if ":" in text else "").timestamp()
        parts = list(map(int, text.split("-")))
        day = datetime.datetime(*[*parts, 1, 1][:3])  # type: ignore[arg-type]
        if option == "--until":
            day += datetime.timedelta({1: 366, 2: 31, 3: 1}[len(parts)])
            day = day if parts[2:] else day.replace(day=1)
        return day.timestamp()
    raise Error(f"{option} {text!r} is not a date", "write it like 2026-03, 2026-03-14 or 2026-03-14T09:30")


def jobs_under(
    paths: Sequence[AnyPath],
    by: Sequence[str],
    since: str | datetime.date | None,
    until: str | datetime.date | None,
    factors: Factors,
    progress: Progress = iter,
    may_fork: bool = False,
) -> Jobs:
    """List the jobs in these files and under these folders."""
    span, left_out = (_moment(since, "--since"), _moment(until, "--until")), list[LeftOut]()
    if span[0] >= span[1]:
        raise Error("--until comes before --since", "swap them")
    if not (files := _files(paths, left_out)) and not left_out:
        raise Error("there is no job file (*.h5) there", "give job files, or folders to search for them")
    with of_children(len(files) // _BATCH if may_fork else 1) as pool:
        entries = list(_entries(files, pool, progress, left_out))
    merged = {entry.run for entry in entries}
    left_out = [
        one
        for one in left_out
        if one["code"] != "unmerged" or SpoolFolder(one["file"]).job().get("run") not in merged
    ]
    return jobs(entries, left_out, by, span, checked_factors(site_config.factors()), factors)
