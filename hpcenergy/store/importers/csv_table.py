"""The one reader of CSV files, which takes them as people and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Floats, Ints, Mask

DELIMITERS = ",;\t|"
#: How far down the header may be, below titles and comments.
_TITLE_LINES = 100
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "err!"}
_GROUPED_WHOLE = re.compile(r"\d{1,3}([,.\s'\u2019])\d{3}(\1\d{3})+|\d{1,3}(\s\d{3})")
_SCIENTIFIC = re.compile(r"\d+([.,]\d*)?([eE][-+]?\d{1,2})?")
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_YEAR_NS = 365 * 86_400 * 10**9


def refuse_packed(path: Path, head: bytes) -> None:
    """Raise Error if a file's first bytes are those of a workbook or an archive."""
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise Error(f"{path} is a workbook or is compressed", "save it as plain text")


def read_text(path: Path) -> str:
    """Read a text file in any usual encoding. Raise Error if it is damaged or is not text."""
    from charset_normalizer import from_bytes

    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    refuse_packed(path, data)
    # All bytes must decode. How the text looks must not count, since names and comments can be anything.
    choices = [json.detect_encoding(data), "cp1252"]
    found = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=choices, preemptive_behaviour=False
    ).best()
    if found is None:
        raise Error(f"{path} is damaged or is not text", "copy it again, or save it as UTF-8")
    # Files that were joined have a mark at the start of each, and DOS ends a file with Ctrl-Z.
    text = str(found).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Error(f"{path}, line {line}: it holds zero bytes, so it is damaged or is not text")
    return unicodedata.normalize("NFC", text)


def key_of(text: str) -> str:
    """Reduce a heading or keyword to what tells it apart, dropping letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", text).casefold()


class Header(NamedTuple):
    line: int
    delimiter: str
    keys: list[str]
    #: Whether a space follows each delimiter.
    spaced: bool


def _find_header(path: Path, text: str, required: Sequence[str]) -> Header:
    """Find the first line that names all the required columns, and its delimiter."""
    nearest = Header(0, "", [], False), list(required)
    for number, line in enumerate(itertools.islice(io.StringIO(text, newline=""), _TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            header = Header(number, delimiter, [*map(key_of, line.split(delimiter))], f"{delimiter} " in line)
            missing = [name for name in required if key_of(name) not in header.keys]
            if not missing:
                return header
            if len(missing) < len(nearest[1]):
                nearest = header, missing
    header, missing = nearest
    if header.line:
        raise Error(f"{path}, line {header.line}: the header has no column {', '.join(missing)}")
    raise Error(f"{path}, line 1: there is no header", f"it should name the columns {','.join(required)}")


class Columns:
    """Rows of cells, whose columns are read by name. ``lines`` has each row's line in the file."""

    def __init__(self, path: Path, header: Header, rows: list[Sequence[str]], lines: list[int]) -> None:
        self.path, self._header, self._rows, self._lines = path, header, rows, lines

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, name: str) -> bool:
        return key_of(name) in self._header.keys

    def _error_at(self, line: int, cause: str, advice: str = "") -> Error:
        return Error(f"{self.path}, line {line}: {cause}", advice)

    def error(self, row: int, cause: str, advice: str = "") -> Error:
        """Make an Error that names the file and this row's line."""
        return self._error_at(self._lines[row], cause, advice)

    def refuse(self, rows: Mask, cause: str) -> None:
        """Raise an Error for the first of the marked rows, if there is one."""
        if rows.any():
            raise self.error(int(rows.argmax()), cause)

    def _bad_cell(self, name: str, cell: str, cause: str) -> Error:
        shown = cell if len(cell) <= 40 else cell[:40] + "..."
        return self.error(
            self.texts(name).index(cell), f"{name} {shown!r} {cause}" if cell else f"{name} is empty"
        )

    def texts(self, name: str) -> list[str]:
        """Read a column as text, without surrounding space."""
        if self._header.keys.count(key_of(name)) > 1:
            raise self._error_at(self._header.line, f"two columns are named {name}; remove one")
        at = self._header.keys.index(key_of(name))
        return [row[at].strip() for row in self._rows]

    def keywords(self, name: str, meanings: Mapping[str, str]) -> list[str]:
        """Read a column of keywords, and return what each one means."""
        cells, known = self.texts(name), {key_of(word): meaning for word, meaning in meanings.items()}
        found = {cell: known.get(key_of(cell), "") for cell in dict.fromkeys(cells)}
        for cell, meaning in found.items():
            if not meaning:
                raise self._bad_cell(name, cell, f"is none of {', '.join(meanings)}")
        return [found[cell] for cell in cells]

    def integers(self, name: str, if_empty: int | None = None) -> Ints:
        """Read a column of whole numbers that are not negative.

        They never pass through floats, which hold only 16 of a time's 19 digits.
        """
        cells = self.texts(name)
        try:
            numbers = np.array([*map(int, cells)], np.int64)
        except (ValueError, OverflowError):
            numbers = np.array(
                [self._integer(name, cell) if cell or if_empty is None else if_empty for cell in cells],
                np.int64,
            )
        self.refuse(numbers < 0, f"{name} is negative")
        return numbers

    def _integer(self, name: str, cell: str) -> int:
        # An apostrophe, or ="...", is how one keeps a spreadsheet from rounding a long number.
        plain = cell.strip("='\"").removeprefix("+")
        if _GROUPED_WHOLE.fullmatch(plain):
            plain = re.sub(r"\D", "", plain)
        if not _SCIENTIFIC.fullmatch(plain) or _THOUSANDS[","].fullmatch(plain):
            raise self._bad_cell(name, cell, "is not a plain whole number")
        number = Decimal(plain.replace(",", "."))
        if number >= 2**63:
            raise self._bad_cell(name, cell, "is too large")
        if int(number.as_tuple().exponent) > 0:
            cause = "was rounded, as spreadsheets do, and its last digits are lost; use the original file"
            raise self._bad_cell(name, cell, cause)
        if number != int(number):
            raise self._bad_cell(name, cell, "is not a whole number")
        return int(number)

    def times(self, name: str) -> Ints:
        """Read a column of nanoseconds, and refuse a time that is far from the others."""
        times = self.integers(name)
        if len(times):
            middle = np.partition(times, len(times) // 2)[len(times) // 2]
            self.refuse(
                abs(times - middle) > _YEAR_NS, f"{name} is over a year from the others; is the row cut?"
            )
        return times

    def numbers(self, name: str, unit: str) -> Floats:
        """Read a column of numbers, which may have the unit after them. An empty cell is NaN."""
        cells = self.texts(name)
        try:
            numbers = np.array([float(cell) if cell else math.nan for cell in cells])
        except ValueError:
            plain = {
                cell: re.sub(rf"(?i)[\s'\u2019]|(?<=[\d\s]){unit}$", "", cell)
                for cell in dict.fromkeys(cells)
            }
            mark = self._decimal_mark(name, plain)
            found = {cell: self._number(name, cell, text, mark) for cell, text in plain.items()}
            numbers = np.array([found[cell] for cell in cells])
        self.refuse(np.isinf(numbers), f"{name} is infinite")
        return numbers

    def _decimal_mark(self, name: str, plain: dict[str, str]) -> str:
        """Find the decimal mark of a whole column, since 97,638 alone could be either of two numbers."""
        for text in plain.values():
            marks = re.findall(r"(?<=\d)[.,]", text)
            if marks and not _THOUSANDS[marks[-1]].fullmatch(text):
                return str(marks[-1])
        with_comma = [cell for cell in plain if _THOUSANDS[","].fullmatch(plain[cell])]
        if with_comma and self._header.delimiter != ";":
            cause = "may have a decimal comma or a thousands separator; write it with a decimal point"
            raise self._bad_cell(name, with_comma[0], cause)
        return "," if with_comma else "."

    def _number(self, name: str, cell: str, text: str, mark: str) -> float:
        # nvidia-smi puts the reason for a failed read in brackets.
        if text.casefold() in _MISSING or text.startswith("["):
            return math.nan
        whole, has_mark, fraction = text.replace("\u2212", "-").partition(mark)
        other = "," if mark == "." else "."
        if other in whole:
            if not (has_mark and _THOUSANDS[other].fullmatch(whole)) and whole.replace(other, "").isdigit():
                raise self._bad_cell(name, cell, f"does not use {mark!r} for decimals as other rows do")
            whole = whole.replace(other, "") if has_mark else whole
        try:
            return float(f"{whole}.{fraction}" if has_mark else whole)
        except ValueError:
            raise self._bad_cell(name, cell, "is not a plain number") from None


class Table(Columns):
    """A whole CSV file. ``free_text`` names the column that may hold delimiters without quotes."""

    def __init__(self, path: Path, required: Sequence[str], free_text: str = "") -> None:
        text = read_text(path)
        if not text.strip():
            raise Error(f"{path} is empty, without even a header", "copy it again, or remove it")
        super().__init__(path, _find_header(path, text, required), [], [])
        self._read(text, free_text)

    def _read(self, text: str, free_text: str) -> None:
        above, delimiter, keys, spaced = self._header
        lines = itertools.islice(io.StringIO(text, newline=""), above, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        width = max(at for at, key in enumerate(keys) if key) + 1
        line = above + 1
        try:
            for row in reader:
                # Nearly every row is of full width and ends in a digit, and needs no closer look.
                usual = len(row) == width and row[-1][-1:].isdigit()
                if usual or self._mend(row, width, free_text, line):
                    self._rows.append(tuple(row))
                    self._lines.append(line)
                line = above + reader.line_num + 1
        except csv.Error:
            raise self._error_at(line, "a quote is opened and is not closed at the end of its cell") from None

    def _mend(self, row: list[str], width: int, free_text: str, line: int) -> bool:
        """Bring a row to the header's width, and tell whether it holds data."""
        keys, delimiter = self._header.keys, self._header.delimiter
        while row and not row[-1].strip():
            row.pop()
        if not row or (row[0].lstrip().startswith("#") and not row[-1].strip().isdigit()):
            return False
        if key_of(row[0]) == keys[0] and [*map(key_of, row)] == keys[:width]:
            return False
        if extra := max(len(row) - width, 0):
            if not free_text:
                hint = "; with decimal commas, separate the cells by semicolons" if delimiter == "," else ""
                raise self._error_at(line, f"it has {len(row)} cells and the header has {width}{hint}")
            at = keys.index(key_of(free_text))
            row[at : at + extra + 1] = [delimiter.join(row[at : at + extra + 1])]
        row += [""] * (width - len(row))
        return True
