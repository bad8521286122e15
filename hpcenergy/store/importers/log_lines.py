"""The text of a log of nvidia-smi, as blocks of rows. Torn lines and other programs' output are left out."""

from __future__ import annotations

import contextlib
import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timezone
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Ints
from hpcenergy.store.importers.csv_table import DELIMITERS, Columns, Header, key_of, refuse_packed

ADVICE = "log with: nvidia-smi --query-gpu=timestamp,index,uuid,power.draw --format=csv -lms 100"
#: Best first.
POWERS = ["power.draw.instant", "power.draw", "power.draw.average"]
#: The columns that tell GPUs apart: the host, the place in it, and the card. Each has several names.
_IDENTITIES = (
    ["hostname", "host", "node", "nodename"],
    ["index", "gpu_index", "gpu_id", "gpu", "pci.bus_id", "gpu_bus_id"],
    ["uuid", "gpu_uuid", "serial"],
)
BLOCK_LINES = 1 << 14
_SAMPLE_LINES = 256
#: More lines of another width in a row than this are not torn.
_MOST_TORN = 4
#: One query gives at most so many rows, within so long.
MOST_GPUS, _QUERY_NS = 32, 900_000_000

_STAMP = re.compile(
    r"(\d{4}[/-]\d\d[/-]\d\d[ T]\d\d?:\d\d):(\d\d)(?:[.,](\d{1,9}))? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)?"
)
#: Seconds since 1970, or their thousandths, millionths or billionths.
_EPOCH = re.compile(r"([1-3]\d{9})(?:[.,](\d{1,9})|((?:\d{3}){0,3}))")
#: What a spreadsheet leaves of a time stamp.
_ROUNDED = re.compile(r"\d\d:\d\d[.,]\d|\d[.,]\d+E\+\d+")
_HEADING = re.compile(r"(?i)power|timestamp")
_UNIT = re.compile(r"[\[(](W|%|MHz|MiB)[\])]", re.IGNORECASE)
#: What srun --label and pdsh put before each line.
_LABEL = re.compile(r"^ *([\w.-]+): +")
#: nvidia-smi prints nothing but watts with two decimals.
_WATTS = re.compile(r"\d+\.\d\d|[\d.]+ ?W")
_SHAPES = {"uuid": r"GPU-[-\da-f]+", "pci.bus_id": r"[\dA-F]+:[\dA-F]+:[\dA-F]+\.\d"}
_SIGN = re.compile(r"^(?!.*--query).*power\.draw|\d{4}/\d\d/\d\d [\d:.]+, .*\d\.\d\d\b", re.I | re.M)

_Line = tuple[int, str]
#: Nanoseconds, and whether they are by a wall clock in an unknown zone.
_Time = tuple[int, bool]


class Block(NamedTuple):
    """Some rows that one start of the logger wrote."""

    run: int
    #: How many headers the log has had so far.
    headers: int
    columns: Columns
    time_ns: Ints
    #: Whether the times are a wall clock's, counted as if it showed UTC.
    is_local: bool
    #: For each row, its host, place and card, or "" for what the log does not say.
    identities: list[tuple[str, ...]]


def looks_like_log(path: Path) -> bool:
    """Tell whether a file begins as a log of power does."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(_SIGN.search(file.read(1 << 14).replace(b"\0", b"").decode(errors="replace")))
    return False


@functools.lru_cache(64)
def _minute_seconds(minute: str, zone: str) -> int:
    year, month, day, hour, minutes = map(int, re.findall(r"\d+", minute))
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    ahead = (int(digits[:2]) * 3600 + int(digits[2:]) * 60) * (-1 if "-" in zone else 1)
    return int(datetime(year, month, day, hour, minutes, tzinfo=timezone.utc).timestamp()) - ahead


def _time(cell: str) -> _Time | None:
    if found := _STAMP.fullmatch(cell):
        minute, second, fraction, zone = found.groups("")
        try:
            seconds = _minute_seconds(minute, zone) + int(second)
        except ValueError:
            return None
        return (seconds * 10**9 + int(fraction.ljust(9, "0")), not zone) if 0 < seconds < 2**32 else None
    if found := _EPOCH.fullmatch(cell):
        return int(found[1] + (found[2] or found[3] or "").ljust(9, "0")), False
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        with contextlib.suppress(csv.Error):
            return [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return [cell.strip() for cell in line.split(delimiter)]


def is_value(cell: str) -> bool:
    """Tell a value from such as [N/A] and [Unknown Error]."""
    return cell[:1] not in "[" and cell not in ("N/A", "ERR!")


def _headings(path: Path, rows: list[list[str]]) -> list[str]:
    """Name the columns of a log that has no header, by what they hold."""
    columns = [list(filter(is_value, column)) for column in zip(*rows, strict=True)]
    names = [""] * len(columns)
    for at, cells in enumerate(columns):
        count = len(set(cells))
        in_turn = sum(cell == str(row % count) for row, cell in enumerate(cells)) if count > 1 else 0
        shapes = (name for name, shape in _SHAPES.items() if cells and re.fullmatch(shape, cells[0]))
        names[at] = "index" if in_turn > 0.9 * len(rows) else next(shapes, "")
    names[next(at for at, cell in enumerate(rows[0]) if _time(cell))] = "timestamp"
    watts = [at for at, cells in enumerate(columns) if cells and not names[at] and _WATTS.fullmatch(cells[0])]
    # A limit stays the same, and is a whole number.
    watts = [at for at in watts if len(set(columns[at])) > 1] or watts
    watts = [at for at in watts if any(re.search(r"\.0?[1-9]", cell) for cell in columns[at])] or watts
    if len(watts) != 1:
        cause = f"{path} has no header that names power.draw, and {len(watts) or 'no'} columns look like it"
        raise Error(cause, "put the fields of --query-gpu in a first line" if watts else ADVICE)
    names[watts[0]] = "power.draw"
    return names


class _Layout:
    """Which cell of a line holds what, as a header and the first lines after it show."""

    def __init__(self, path: Path, header: _Line, sample: list[str]) -> None:
        self.path, self.heading = path, header[1]
        text = _UNIT.sub("", self.heading) or sample[0]
        self._delimiter = max(DELIMITERS, key=text.count)
        self._is_labelled = 2 * sum(bool(_LABEL.match(line)) for line in sample) > len(sample)
        rows, names = list(map(self._split, sample)), _cells(_LABEL.sub("", text), self._delimiter)
        widths, named = Counter(map(len, rows)), len(names) + self._is_labelled
        self._width = named if self.heading and named in widths else widths.most_common(1)[0][0]
        rows = [row for row in rows if len(row) == self._width]
        names = names if self.heading else _headings(path, [row[self._is_labelled :] for row in rows])
        keys = [*map(key_of, ["hostname"] * self._is_labelled + names)]
        self.header = Header(header[0], self._delimiter, keys, False)
        powers = [keys.index(key) for key in map(key_of, POWERS) if key in keys]
        if "timestamp" not in keys or not powers:
            raise Error(f"{path} has no column {'timestamp' if powers else 'power.draw'}", ADVICE)
        if any(rows[0][len(keys) :]):
            cause = f"{path}, line {header[0]}: the header has {len(keys)} cells, and rows have {self._width}"
            raise Error(cause, "name every column; with decimal commas, separate the cells by semicolons")
        self._time_at = keys.index("timestamp")
        self.identities = [self._identity(names, rows) for names in _IDENTITIES]
        self._needed = max(self._time_at, *powers, *self.identities)
        self._before, self._misfits = "", 0

    def _identity(self, names: list[str], rows: list[list[str]]) -> int:
        """Find the first of some columns that is filled in, or return -1."""
        keys = self.header.keys[: self._width]
        for at in (keys.index(key) for key in map(key_of, names) if key in keys):
            cells = [row[at] for row in rows if is_value(row[at])]
            # People also give this name to the model and to the utilization.
            if cells and (keys[at] != "gpu" or all(re.fullmatch(r"\D{0,5}1?\d", cell) for cell in cells)):
                return at
        return -1

    def _split(self, line: str) -> list[str]:
        line = _LABEL.sub(rf"\1{self._delimiter}", line) if self._is_labelled else line
        return _cells(line, self._delimiter)

    def row(self, number: int, line: str) -> tuple[_Time, list[str]] | None:
        """Return a line's time and cells, or None if it is torn or is no row. The last cell is empty."""
        before, self._before = self._before, line
        # The last number of a torn line may have lost digits.
        is_cut = line[-1] != "\n" and len(line.strip()) < len(before.strip())
        is_cut |= before.endswith("W\n") and line[-2:-1] in "0123456789."
        cells = self._split(line)
        self._misfits = 0 if len(cells) == self._width else self._misfits + bool(_SIGN.search(line))
        if self._misfits > _MOST_TORN:
            cause = f"{self.path}, line {number}: the rows around it have other columns than those before"
            raise Error(cause, "put a header before them")
        # A message, such as Slurm's at the time limit, may go on where the line was torn.
        if is_cut or len(cells) < self._width or ": " in cells[-1]:
            cells.pop()
        if len(cells) <= self._needed:
            return None
        time = None if any(cells[len(self.header.keys) :]) else _time(cells[self._time_at])
        if time is None:
            if _ROUNDED.fullmatch(cell := cells[self._time_at]):
                cause = f"{self.path}, line {number}: timestamp {cell!r} was cut short, as spreadsheets do"
                raise Error(cause, "use the original file")
            # A logger that was started again goes on in the middle of a torn line.
            start = max((found.start() for found in _STAMP.finditer(line)), default=0)
            return self.row(number, line[start:]) if start and not self._time_at else None
        if not all(at < 0 or is_value(cells[at]) for at in self.identities):
            return None
        return time, cells + [""] * (len(self.header.keys) + 1 - len(cells))


def _is_header(line: str, last_header: str) -> bool:
    """Tell a header from a message that has one of its words. The first may lack a column that we need."""
    keys = {key_of(cell) for cell in re.split(f"[{DELIMITERS}]", _UNIT.sub("", _LABEL.sub("", line)))}
    names = POWERS if last_header else [*POWERS, "timestamp", "power.limit"]
    is_named = not keys.isdisjoint(map(key_of, names)) and len(keys) > 1 and "--query" not in line
    return is_named or bool(last_header and line.strip().endswith(last_header))


def _lines(path: Path) -> Iterator[tuple[tuple[int, _Line], _Line]]:
    """Yield each line that is no header, after the count of headers so far and the last of them."""
    count, header = 0, (0, "")
    try:
        with open(path, "rb") as start:
            refuse_packed(path, head := start.read(4))
        with open(path, encoding=json.detect_encoding(head), errors="replace") as file:
            # A limit on the length keeps a file that is no text out of memory.
            for number, line in enumerate(iter(functools.partial(file.readline, 1 << 16), ""), 1):
                line = line.lstrip("\0\ufeff")
                if _HEADING.search(line) and _is_header(line, header[1]):
                    # One that follows a torn line may have lost its first heading.
                    count, header = count + 1, (number, header[1] if _STAMP.search(line) else line.strip())
                elif line.strip() and not line.lstrip().startswith("#"):
                    yield (count, header), (number, line)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _is_row(header: str, line: str) -> bool:
    """Tell whether a line has a time in a cell of its own. With no header, it must show watts too."""
    if not (_STAMP.search(line) or _EPOCH.search(line)):
        return False
    splits = (_cells(_LABEL.sub("", line), mark) for mark in DELIMITERS if mark in line)
    return any(any(map(_time, cells)) and (header or any(map(_WATTS.fullmatch, cells))) for cells in splits)


def _rows(path: Path) -> Iterator[tuple[tuple[int, _Layout, bool], int, int, int, list[str]]]:
    """Yield each row's run, layout and kind of time; and the count of headers, its line, time and cells.

    A header starts a run, unless only one query follows it, as when a script calls nvidia-smi in a loop.
    """
    layout, run, has_loop, unread = None, 0, False, ""
    for (headers, header), group in itertools.groupby(_lines(path), itemgetter(0)):
        lines: Iterator[_Line] = map(itemgetter(1), group)
        first = next(lines)
        if header[1] and not unread:
            unread = f"{path}, line {first[0]}: {first[1].strip()[:60]!r} has no timestamp that can be read"
            if "timestamp" not in key_of(header[1]):
                unread = f"{path} has no column timestamp"
        is_row = functools.partial(_is_row, header[1])
        lines = itertools.dropwhile(lambda line: not is_row(line[1]), itertools.chain([first], lines))  # noqa: B023
        if not (sample := list(itertools.islice(lines, _SAMPLE_LINES))):
            continue
        if layout is None or layout.heading != header[1]:
            layout = _Layout(path, header, [line for _, line in sample if is_row(line)])
        rows = ((n, *row) for n, line in itertools.chain(sample, lines) if (row := layout.row(n, line)))
        ahead = list(itertools.islice(rows, MOST_GPUS + 1))
        times = [time_ns for _, (time_ns, _), _ in ahead]
        if len(times) > MOST_GPUS or (times and max(times) - min(times) > _QUERY_NS):
            run, has_loop = run + has_loop, True
        for number, (time_ns, is_local), cells in itertools.chain(ahead, rows):
            yield (run, layout, is_local), headers, number, time_ns, cells
    if layout is None:
        raise Error(unread or f"{path} has no rows with a timestamp and power.draw, and is no trace", ADVICE)


def blocks(path: Path) -> Iterator[Block]:
    """Read a log. Raise Error if its columns cannot be told."""
    for (run, layout, is_local), rows in itertools.groupby(_rows(path), itemgetter(0)):
        while block := list(itertools.islice(rows, BLOCK_LINES)):
            _, headers, numbers, times, cells = zip(*block, strict=True)
            columns = Columns(path, layout.header, list(cells), list(numbers))
            identities = list(map(itemgetter(*layout.identities), cells))
            yield Block(run, headers[-1], columns, np.array(times, np.int64), is_local, identities)
