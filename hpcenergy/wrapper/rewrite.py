"""Rewriting a launch line so that every rank starts through the shim."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable

from hpcenergy.errors import Error
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.wrapper import caller_state
from hpcenergy.wrapper.launchers import launch_line
from hpcenergy.wrapper.shim_words import for_launcher, shim_value, shim_word


def _bcast_destination(program: str, given: str, run: str) -> str:
    """Choose the path that the program is shipped to.

    srun's own default has each node's name in it, which a launch line cannot have.
    """
    name = os.path.basename(program)
    if not given:
        return f"/tmp/slurm_bcast_{os.environ['SLURM_JOB_ID']}.{run}_{name}"
    if given.endswith("/"):
        given += f"slurm_bcast_{os.environ['SLURM_JOB_ID']}_{name}"
    return os.path.abspath(given)


def _sbcast(srun: str, program: str, place: str, compress: bool) -> None:
    """Copy the program to this place on every node, with the sbcast that lies beside srun."""
    source = shutil.which(program) or program
    sbcast = shutil.which("sbcast", path=os.path.dirname(shutil.which(srun) or "")) or "sbcast"
    options = ["--force", "--compress"] if compress else ["--force"]
    command = [sbcast, *options, source, place]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=caller_state.environment()
        )
        cause = (
            done.returncode
            and (done.stderr.decode(errors="replace").strip().splitlines() or ["it failed"])[-1]
        )
    except OSError as error:
        cause = error.strerror or "it did not start"
    if cause:
        raise Error(
            f"sbcast could not ship {program} to {place} ({cause})", "give --bcast another destination"
        )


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
                f"cannot read the --multi-prog file {path}: {error.strerror}", "check its name"
            ) from None
        self._path = path
        self.programs = [_words(match[2]) for match in map(_LINE.fullmatch, self._lines) if match]
        if not self.programs:
            raise Error(f"{path} names no program", "write lines such as: 0-3 ./solver input.txt")

    def wrapped(self, shim_of: Callable[[int], list[str]]) -> str:
        """Rewrite the file's text with a shim before each program. The rest of each line stays as it is."""
        matches = [match for match in map(_LINE.fullmatch, self._lines) if match]
        text = "".join(f"{m[1]} {' '.join(map(_quoted, shim_of(n)))} {m[2]}\n" for n, m in enumerate(matches))
        if len(text.encode(errors="surrogateescape")) > _MOST_BYTES:
            raise Error(
                f"{self._path} has too many lines for srun once wrapped", "join them with ranges and %t"
            )
        return text


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", "")) or [text]
    except ValueError:
        return text.split()


def wrapped(line: launch_line.LaunchLine, settings: list[str]) -> list[str]:
    """Return the line to execute. ``settings`` are the shim and the words that all ranks share."""
    run, spool = shim_value(settings, "run"), SpoolFolder(shim_value(settings, "spool"))
    shim = for_launcher(settings, line.kind, line.search_path, line.search_first)
    program = line.programs[0][0]
    if line.is_multi_prog:
        config = MultiProg(program)
        names = launch_line.program_names(config.programs)
        stored = spool.add_launch_file(f"{run}-settings", "".join(f"{word}\0" for word in shim[1:-1]))
        brief = [shim[0], shim_word("from", stored), "--"]
        text = config.wrapped(
            lambda number: [*line.job_name_repair(shim), *launch_line.named(brief, names[number])]
        )
        return line.with_program([spool.add_launch_file(f"{run}-programs", text)])
    if line.bcast is not None:
        place = _bcast_destination(program, line.bcast, run)
        _sbcast(line.launcher, program, place, line.compresses)
        shim = launch_line.named(shim, os.path.basename(program))
        # srun must not be told again, or it would ship the shim.
        return [
            "/usr/bin/env",
            "-u",
            "SLURM_BCAST",
            *line.with_program([*line.job_name_repair(shim), *shim, place]),
        ]
    return line.wrapped(shim, launch_line.program_names(line.programs) if len(line.programs) > 1 else [])
