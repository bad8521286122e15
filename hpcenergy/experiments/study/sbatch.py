"""Handing a study to sbatch."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from typing import NoReturn

from hpcenergy.errors import Error
from hpcenergy.experiments.study.folder import StudyFolder
from hpcenergy.model import secrets
from hpcenergy.wrapper import supervise


def sbatch_command(options: str) -> list[str]:
    """Make the sbatch command from the value of --sbatch."""
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise Error(f"--sbatch: {str(error).lower()}; quote its words as for a shell") from None
    if words and not words[0].startswith("-"):
        raise Error(f"--sbatch takes sbatch's options, not {words[0]!r}; write it like '--nodes=2 --time=30'")
    if not shutil.which("sbatch"):
        raise Error("sbatch was not found; load Slurm's module, or drop --sbatch to run the study here")
    return ["sbatch", *words]


def _quoted(word: str) -> str:
    """Quote a word for bash, on one line.

    sbatch looks for directives at the start of lines, even inside quotes.
    """
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def _this_installation() -> list[str]:
    folder, name = os.path.split(os.path.abspath(sys.argv[0]))
    if name == "hpcenergy-python":
        return [os.path.join(folder, "hpcenergy")]
    return [sys.executable, "-m", "hpcenergy"]


def script(words: list[str]) -> str:
    """Write a batch script that runs hpcenergy with these words, in this folder."""
    return (
        "#!/bin/bash\n"
        "#SBATCH --job-name=study\n"
        f"cd {_quoted(os.getcwd())} || exit\n"
        f"exec {' '.join(map(_quoted, [*_this_installation(), *words]))}\n"
    )


def submit(sbatch: list[str], words: list[str], folder: StudyFolder) -> NoReturn:
    """Become sbatch. The script is kept in the study's folder, unless it holds a secret."""
    if secrets.mask_words(words) == words:
        supervise.become([*sbatch, os.path.abspath(folder.write("study.sbatch", script(words)))])
    folder.make()
    with tempfile.TemporaryFile() as file:
        os.pwrite(file.fileno(), script(words).encode(), 0)
        os.dup2(file.fileno(), 0)
    supervise.become(sbatch)
