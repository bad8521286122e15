"""Where a spool is, given its job file.

A job may list, copy or empty its own folder. So its spool is *hidden* above that folder, on the same file
system. Where there is no such place, it is *beside* the job file under a dot name, and is mended if the job
harms it. Once the job has ended, a spool that must stay becomes *visible*.
"""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import urllib.parse
from pathlib import Path

#: The folder that holds hidden spools. Each is named by its job file's path from there.
HOME = ".hpcenergy-spools"
_SUFFIX = ".spool"
_LONGEST_NAME = 200


def visible(output: str, run: str) -> str:
    return f"{output}.{run}{_SUFFIX}"


def beside(output: str, run: str) -> str:
    folder, name = os.path.split(output)
    return os.path.join(folder, "." + visible(name, run))


def _folder_of(output: str) -> Path:
    return Path(os.path.dirname(output)).resolve()


def _hidden_name(above: Path, output: str) -> str:
    path = _folder_of(output).relative_to(above) / os.path.basename(output)
    return str(above / HOME / urllib.parse.quote(os.fsencode(path), safe=""))


def _is_usable(above: Path, device: int) -> bool:
    with contextlib.suppress(OSError):
        status = above.stat()
        # In a folder such as /tmp, another user may have made ours.
        home = (above / HOME).lstat() if os.path.lexists(above / HOME) else status
        is_own = status.st_uid == home.st_uid == os.geteuid() and os.access(above, os.W_OK)
        return is_own and stat.S_ISDIR(home.st_mode) and status.st_dev == device
    return False


def choose(output: str, run: str, program: str) -> str:
    """Name the spool of a run that was given no --spool."""
    folder, here = _folder_of(output), Path.cwd()
    device = folder.stat().st_dev
    usable = [
        above
        for above in folder.parents
        if not above.is_relative_to(here)
        and _is_usable(above, device)
        and len(os.path.basename(_hidden_name(above, output))) <= _LONGEST_NAME
    ]
    # A script also works where it lies, where it was submitted, and at the top of its git repository.
    others = [os.path.dirname(program), *map(os.environ.get, ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"))]
    busy = [Path(one).resolve() for one in others if one]
    busy += [one for one in here.parents if os.path.lexists(one / ".git")][:1]
    usable.sort(key=lambda above: sum(map(above.is_relative_to, busy)))
    return visible(_hidden_name(usable[0], output), run) if usable else beside(os.path.abspath(output), run)


def _meaning(spool: str) -> tuple[str, str] | None:
    """Return the job file and the run that a hidden spool, or one beside its job file, is named for."""
    folder, name = os.path.split(os.path.abspath(spool))
    output, _, run = name.removesuffix(_SUFFIX).rpartition(".")
    if not (output and name.endswith(_SUFFIX)):
        return None
    if os.path.basename(folder) == HOME:
        return os.path.join(os.path.dirname(folder), os.fsdecode(urllib.parse.unquote_to_bytes(output))), run
    return (os.path.join(folder, output[1:]), run) if name.startswith(".") else None


def as_beside(spool: str) -> str | None:
    """Return the place beside the job file. Samplers in a container use it if they do not see the spool."""
    meaning = _meaning(spool)
    return meaning and beside(*meaning)


def as_visible(spool: str) -> str | None:
    meaning = _meaning(spool)
    return meaning and visible(*meaning)


def _without_second_parts(spools: list[str]) -> list[str]:
    seconds = {as_beside(one) for one in spools if os.path.basename(os.path.dirname(one)) == HOME}
    return [one for one in spools if os.path.realpath(one) not in seconds]


def named_for(output: str, runs: str = "*") -> list[str]:
    """List the spools of a job file, in any of the three places."""
    names = [output, *(_hidden_name(above, output) for above in _folder_of(output).parents)]
    patterns = [beside(glob.escape(output), runs), *(visible(glob.escape(name), runs) for name in names)]
    return _without_second_parts([path for pattern in patterns for path in glob.glob(pattern)])


def out_of_sight(output: str) -> list[str]:
    """List the spools that are not visible: those of this job file's folder, and of folders that are gone."""
    folder = _folder_of(output)
    found = glob.glob(beside(os.path.join(glob.escape(str(folder)), "*"), "*"))
    for above in folder.parents:
        for spool in glob.glob(os.path.join(glob.escape(str(above / HOME)), "*" + _SUFFIX)):
            its_folder = os.path.dirname(as_visible(spool) or "")
            found += [spool] if its_folder == str(folder) or not os.path.isdir(its_folder) else []
    return _without_second_parts(found)
