"""srun --multi-prog, whose "program" is a file of lines: RANKS PROGRAM ARGS."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable

from hpcenergy.errors import Error

#: srun refuses a longer file.
_MOST_BYTES = 60_000
_LINE = re.compile(r"\s*([^\s#]\S*)\s+(\S.*)", re.DOTALL)


def _quoted(word: str) -> str:
    """Quote a word for Slurm, where a backslash escapes any one character, also the % of %t."""
    return re.sub(r"([^\w/.=+:-])", r"\\\1", word)


class MultiProg:
    """A --multi-prog file, and the programs that it names."""

    def __init__(self, path: str) -> None:
        try:
            with open(path, errors="surrogateescape", newline="") as file:
                # A backslash continues a line. What that means is left to Slurm.
                self._lines = re.split(r"(?<!\\)\n", file.read(_MOST_BYTES + 1))
        except OSError as error:
            raise Error(
                f"cannot read the --multi-prog file {path}: {error.strerror}; check its name"
            ) from None
        self._path = path
        self.programs = [_words(match[2]) for match in map(_LINE.fullmatch, self._lines) if match]
        if not self.programs:
            raise Error(f"{path} names no program; write lines such as: 0-3 ./solver input.txt")

    def wrapped(self, shim_of: Callable[[int], list[str]]) -> str:
        """Rewrite the file's text with a shim before each program. The rest of each line stays as it is."""
        matches = [match for match in map(_LINE.fullmatch, self._lines) if match]
        text = "".join(f"{m[1]} {' '.join(map(_quoted, shim_of(n)))} {m[2]}\n" for n, m in enumerate(matches))
        if len(text.encode(errors="surrogateescape")) > _MOST_BYTES:
            raise Error(
                f"{self._path} has too many lines for srun once wrapped; join them with ranges and %t"
            )
        return text


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", "")) or [text]
    except ValueError:
        return text.split()
