"""Telling whether the summary in a job file was made by the code that is running now."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

#: Folders that no summary depends on. Any other code counts, so a new folder is covered unasked.
UNRELATED = {"cli", "experiments", "render"}


def digest_of(package: Path) -> str:
    """Hash the code in a package's folder, less the folders in ``UNRELATED``."""
    digest = hashlib.sha256()
    # Some installations keep only the compiled files, in place of the sources.
    for file in sorted(package.rglob("*.py*")):
        parts = file.relative_to(package).parts
        if parts[0] not in UNRELATED and "__pycache__" not in parts:
            digest.update("/".join(parts).encode() + file.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def analysis_digest() -> str:
    """Return a mark of this installation's analysis, which changes whenever its code does."""
    return digest_of(Path(__file__).parents[1])
