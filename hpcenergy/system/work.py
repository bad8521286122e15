"""The amount of work that a job did, and the users' regular expressions that find it."""

from __future__ import annotations

import ast
import contextlib
import io
import math
import operator
import os
import re
import signal
import warnings
import zlib
from collections.abc import Callable, Iterator

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata, LogMark


def compiled(pattern: str, option: str) -> re.Pattern[str]:
    if found := re.search(r"\[:[a-z]+:\]", pattern):
        raise Error(f"{option} has {found[0]}, which Python's patterns lack", "write \\d, \\s or \\w")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python remarks on what a later version may read differently.
            return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise Error(
            f"{option} is not a regular expression ({error})", "put \\ before a ( or [ of the text"
        ) from None


def required_text(regex: re.Pattern[str]) -> bytes:
    """Return text that every match holds, which may be none. It is far quicker to look for."""
    # Python has no public parser for its patterns.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parts = (vars(re).get("_parser") or vars(re)["sre_parse"]).parse(regex.pattern)
        letters = (chr(value) if str(kind) == "LITERAL" and value < 128 else "\n" for kind, value in parts)
        return b"" if regex.flags & re.IGNORECASE else max("".join(letters).split("\n"), key=len).encode()
    return b""


@contextlib.contextmanager
def time_limit(seconds: float, option: str) -> Iterator[None]:
    """Stop a search after so much CPU time. This is for the main thread of a process of our own."""

    def stop(*_: object) -> None:
        raise Error(f"{option} took too long to match", "use a simpler pattern")

    signal.signal(signal.SIGVTALRM, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGVTALRM})
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


_OPERATORS: dict[type[ast.AST], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}
#: Far enough from the ends of a float that no rate made from it overflows.
_MOST_WORK = 1e200
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_NUMBER = re.compile(r"\d+(,\d{3}(?!\d))*(\.\d+)?([eEdD][-+]?\d+)?")


def _evaluate(node: ast.AST) -> float:
    """Evaluate plain arithmetic. Raise ValueError for anything else."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return float(node.value)  # type: ignore[arg-type]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError


def parse_work(text: str | float, option: str = "--work") -> float:
    """Read a positive number, which may be written as arithmetic such as ``1024^2*500``."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's parser has remarks of its own on text like "5in".
            work = _evaluate(ast.parse(str(text).strip().replace("^", "**"), mode="eval").body)
    except (ValueError, SyntaxError, ArithmeticError, RecursionError, MemoryError):
        work = math.nan
    if not 0 < work < math.inf:
        raise Error(f"{option} {text!r} is not a positive number", "write it like 5e8 or '1024^2*500'")
    if not 1 / _MOST_WORK <= work <= _MOST_WORK:
        raise Error(f"{option} {text!r} is too large or too small to compute with", "give it in another unit")
    return work


def _logged_number(text: str, where: str) -> float:
    """Read a number as programs print it, with thousands separators or a Fortran exponent."""
    plain = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    try:
        # Fortran writes double precision as 1.0D+08.
        number = float(re.sub(r"(?<=[\d.])[dD](?=[-+]?\d)", "e", plain))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise Error(f"{where}: --work-pattern matched {text!r}, which is not a number", "narrow its group")
    return number


def _refuse_part_of_number(match: re.Match[str], group: int, where: str) -> None:
    """Raise Error if a group caught only part of a number, as ``(\\d+)`` takes 1 from 1,048,576.

    A pattern that spells out what is beside the group is accepted.
    """
    begin, end = match.span(group)
    for number in _NUMBER.finditer(match.string):
        if number.start() < begin == match.start() < number.end() or (
            number.start() < end == match.end() < number.end()
        ):
            raise Error(
                f"{where}: --work-pattern matched {match[group]!r}, which is only part of {number[0]!r}",
                "match all of it with (\\S+), or put the separator in the pattern",
            )


def _work_in_match(match: re.Match[str], where: str) -> float:
    groups = [group for group in range(1, match.re.groups + 1) if match[group] is not None] or [0]
    for group in groups:
        _refuse_part_of_number(match, group, where)
    return math.prod(_logged_number(match[group].strip(), where) for group in groups)


def works_in_line(regex: re.Pattern[str], line: str, where: str) -> list[float]:
    # Fortran pads its lines, which would defeat a pattern that ends in $.
    return [
        _work_in_match(match, where)
        for match in regex.finditer(line if regex.search(line) else line.rstrip())
    ]


_TAIL_BYTES = 64


def read_at(path: str, offset: int, size: int) -> bytes:
    # Opened anew each time, or NFS would not show what another node wrote.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(fd, size, offset)
    finally:
        os.close(fd)


def read_before(path: str, offset: int, size: int = _TAIL_BYTES) -> bytes:
    return read_at(path, max(offset - size, 0), min(offset, size))


def log_marks(*paths: str | None) -> dict[str, LogMark]:
    """Note where these files end now, if they hold anything."""
    marks = {}
    for path in map(os.path.realpath, filter(None, paths)):
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and (status := os.stat(path)).st_size:
                checksum = zlib.crc32(read_before(path, status.st_size))
                marks[path] = LogMark(size=status.st_size, changed_ns=status.st_mtime_ns, checksum=checksum)
    return marks


def bytes_before_job(path: str, job: JobMetadata) -> int:
    """Return how much of a log was there before a job, and has not been written over."""
    with contextlib.suppress(OSError, KeyError):
        mark, status = job["log_marks"][os.path.realpath(path)], os.stat(path)
        is_rewritten = status.st_size == mark["size"] and status.st_mtime_ns != mark["changed_ns"]
        if zlib.crc32(read_before(path, mark["size"])) == mark["checksum"] and not is_rewritten:
            return mark["size"]
    return 0


def works_in_log(path: str, pattern: str, skipped_bytes: int = 0) -> list[float]:
    """Read an amount of work from each match in a log: the product of the numbers that its groups catch."""
    from charset_normalizer.utils import identify_sig_or_bom

    regex = compiled(pattern, "--work-pattern")
    try:
        # Opened once, since it may be a pipe.
        with open(path, "rb") as raw:
            if skipped_bytes:
                raw.seek(skipped_bytes)
            # Only a byte order mark counts: a log that several ranks wrote may hold any bytes.
            encoding, _ = identify_sig_or_bom(raw.peek(4))
            with io.TextIOWrapper(raw, encoding or "utf-8", errors="replace") as log:
                lines = enumerate((line.removeprefix("\ufeff") for line in log), 1)
                works = [one for n, line in lines for one in works_in_line(regex, line, f"{path}, line {n}")]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", "check --work-from") from None
    if not works:
        which = "that this job wrote to" if skipped_bytes else "of"
        raise Error(f"no line {which} {path} matches '{pattern}'", "check --work-pattern")
    return works
