"""The options for reading a job, which the commands and Python have in common."""

from __future__ import annotations

import os
from typing import TypedDict

AnyPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """Each is the command's option of that name. ``begin`` and ``end`` are --from and --to."""

    scope: str
    region: str | None
    begin: float | str | None
    end: float | str | None
    gpus: str | None
    work: float | str | None
    work_unit: str | None
    work_from: AnyPath | None
    work_pattern: str | None
    work_matches: str | None
    pue: float | None
    carbon: float | None
    price: float | None


def checked(options: Options) -> Options:
    """Refuse a keyword that is no option, as a function with those parameters would."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not an option; there are {', '.join(Options.__annotations__)}")
    return options
