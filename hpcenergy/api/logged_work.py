"""A job's work as the options give it: a number, or a pattern to look for in the job's own log."""

from __future__ import annotations

import os

from hpcenergy.api.options import Options
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.results.figure import Message
from hpcenergy.system.work import parse_work, works_in_log

NAME = "{name}"


def log_of(path: str, metadata: JobMetadata, given: str | None) -> str:
    """Find a job's log. ``{name}`` stands for the job file without .h5, and ``%j`` for its Slurm job."""
    folder, name = os.path.split(path.removesuffix(".h5"))
    job_id = ("slurm" in metadata and metadata["slurm"]["job_id"]) or "%j"
    if given is not None:
        filled = given.replace(NAME, name).replace("%j", job_id)
        beside = os.path.join(folder, filled)
        is_own = filled != given or not os.path.exists(filled)
        return beside if is_own and os.path.exists(beside) else filled
    usual = [f"logs/{name}.log", f"{name}.log", f"{name}.out", f"slurm-{job_id}.out"]
    found = next(filter(os.path.exists, (os.path.join(folder, one) for one in usual)), None)
    if found is None:
        raise Error(f"--work-pattern needs the log of {path}; name it, as in --work-from '{NAME}.log'")
    return found


def work_of(path: str, metadata: JobMetadata, options: Options) -> tuple[float | None, list[Message]]:
    """Return the work that the options give, if any, and what the user should know of it."""
    work, log, pattern = options.get("work"), options.get("work_from"), options.get("work_pattern")
    if (matches := options.get("work_matches")) not in (None, "last", "sum"):
        raise Error(f"--work-matches {matches!r} is not known; give last or sum")
    if log is None and pattern is None:
        return None if work is None else parse_work(work), []
    if work is not None:
        raise Error(f"--work and --work-{'from' if log else 'pattern'} both give the work; use one of them")
    if pattern is None:
        raise Error(
            "--work-from and --work-pattern go together: --work-from run.log --work-pattern 'cells: (\\d+)'"
        )
    log = log_of(path, metadata, None if log is None else os.fspath(log))
    works = works_in_log(log, pattern)
    message = f"{log} has {len(works)} matches, and the last is used; --work-matches sum adds them up."
    remarks = [Message(code="several_matches", message=message)] if works[1:] and matches is None else []
    return parse_work(sum(works) if matches == "sum" else works[-1], f"the work in {log},"), remarks
