"""Telling whether the summary in a job file was made by the code that is running now."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

#: Folders that no summary depends on. Any other code counts, so a new folder is covered unasked.
UNRELATED = {"cli", "experiments", "render", "roofline"}


def digest_of(package: Path) -> str:
    """Hash the code in a package's folder, less the folders in ``UNRELATED``."""
    digest = hashlib.sha256()
    # Some installations keep only the compiled files, in place of the sources.
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"} - (UNRELATED if folder == str(package) else set()))
        for name in sorted(name for name in names if ".py" in name):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(os.fsencode(file.name.removeprefix(str(package))) + file.read())
    return digest.hexdigest()[:16]


@functools.cache
def analysis_digest() -> str:
    """Return a mark of this installation's analysis, which changes whenever its code does."""
    return digest_of(Path(__file__).parents[1])
