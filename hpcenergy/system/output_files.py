"""Naming an output file, and putting it in place without overwriting another."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import pwd
import re
from collections.abc import Iterator

from hpcenergy.errors import Error

#: In an HDF5 header: the message that says where it goes on, and the attribute that marks a job file.
_CONTINUED = re.compile(rb"\x10\x10\0\0(.{8})(.{8})", re.DOTALL)
_JOB_FORMAT = re.compile(rb"format\0.{0,40}hpcenergy", re.DOTALL)


def user_name() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return os.environ.get("USER") or str(os.getuid())


def expand(pattern: str) -> str:
    """Expand the codes of sbatch's file names. Outside Slurm, our pid stands in for a job id."""
    get = os.environ.get
    job = get("SLURM_JOB_ID", str(os.getpid()))
    values = {
        "j": job,
        "J": job,
        "A": get("SLURM_ARRAY_JOB_ID", job),
        "a": get("SLURM_ARRAY_TASK_ID", "0"),
        "x": get("SLURM_JOB_NAME", "job").replace("/", "_"),
        "u": user_name(),
        "N": os.uname().nodename.partition(".")[0],
        "%": "%",
    }

    def replace(match: re.Match[str]) -> str:
        value = values[match[2]]
        return value.zfill(int(match[1] or 0)) if value.isdigit() else value

    return re.sub(r"%(\d{0,2})([jJAaxuN%])", replace, pattern)


def check_writable(path: str) -> None:
    """Raise Error unless a file can be written at this path, by trying one beside it.

    Permissions alone do not tell: the file system may be read-only, full or over quota.
    """
    if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise Error(f"cannot write {path!r}: it is not a regular file", "give -o a file name")
    with draft_of(path) as draft, open(draft, "wb") as file:
        file.write(b"\0")


@contextlib.contextmanager
def draft_of(path: str) -> Iterator[str]:
    """Yield a temporary name beside ``path`` to write to. Whatever is left under that name is removed."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{os.urandom(6).hex()}.tmp")
    try:
        yield draft
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise Error(f"cannot write {path}: {cause}", "give -o a path in a writable folder") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _rename_if_free(old: str, new: str) -> bool:
    """Rename a file unless the new name is taken, and tell whether it was renamed."""
    try:
        # Unlike rename, link never replaces a file that another job has just put there.
        os.link(old, new, follow_symlinks=False)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        if os.path.lexists(new):
            return False
        os.rename(old, new)  # This file system has no hard links.
    else:
        os.unlink(old)
    return True


def job_file_header(path: str) -> bytes:
    """Return the bytes that hold a job file's root attributes, or none for any other file.

    Loading HDF5 to find out would hold the job up.
    """
    with contextlib.suppress(OSError, OverflowError, ValueError), open(path, "rb") as file:
        blocks = [(start := file.read(4096))[:200]]
        for block in itertools.islice(blocks, 8):
            for address, size in _CONTINUED.findall(block)[:4] if start.startswith(b"\x89HDF") else []:
                file.seek(int.from_bytes(address, "little"))
                blocks.append(file.read(min(int.from_bytes(size, "little"), 4096)))
        header = b"".join([start, *blocks])
        if start.startswith(b"\x89HDF") and _JOB_FORMAT.search(header) and b"format_version\0" in header:
            return header
    return b""


def _numbered(path: str) -> Iterator[str]:
    stem, suffix = os.path.splitext(path)
    return (f"{stem}.{number}{suffix}" for number in itertools.count(1))


def move_aside(path: str) -> str | None:
    """Rename job.h5 to the first free one of job.1.h5, job.2.h5, and so on."""
    stem, suffix = os.path.splitext(path)
    # Two jobs may do this at once. The rename gives the file to one of them.
    held = f"{stem}.{os.urandom(6).hex()}{suffix}"
    try:
        os.rename(path, held)
    except FileNotFoundError:
        return None
    return next(name for name in _numbered(path) if _rename_if_free(held, name))


def put_in_place(draft: str, path: str) -> str | None:
    """Give a finished draft its name. Return the new name of the file that was in the way, if any."""
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    moved = None
    while not _rename_if_free(draft, path):
        moved = move_aside(path)
    return moved


def put_job_in_place(draft: str, path: str) -> tuple[str, str | None]:
    """Do the same for a job file, but take the next free name if what is in the way is no job file.

    Return the name that it got too.
    """
    if os.path.lexists(path) and not job_file_header(path):
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        return next(name for name in _numbered(path) if _rename_if_free(draft, name)), None
    return path, put_in_place(draft, path)


def make_folder_of(path: str) -> None:
    """Make a job file's folder. If that fails, writing the file says why."""
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
