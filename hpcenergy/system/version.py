"""Which hpcenergy this is: its release, and the commit that it was built from."""

from __future__ import annotations

import os
import re

import hpcenergy

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), errors="surrogateescape") as file:
            return file.read().strip()
    except OSError:
        return ""


def _head(tree: str) -> str:
    """Read a clone's commit from git's own files, since starting git would delay every job."""
    git = os.path.join(tree, _read(tree, ".git").removeprefix("gitdir: ") or ".git")
    head = _read(git, "HEAD")
    if not head.startswith("ref: "):
        return head
    branch, shared = head.removeprefix("ref: "), os.path.join(git, _read(git, "commondir"))
    packed = (line for line in _read(shared, "packed-refs").splitlines() if line.endswith(f" {branch}"))
    return _read(shared, branch) or next(packed, "")


def full_version(package: str = _PACKAGE) -> str:
    """Return a version such as 0.2.0+5ec31f3, or only the release if the commit is unknown.

    ".dirty" follows if it was built with uncommitted changes, and ".editable" if it runs from a source
    tree, which may have some.
    """
    if os.path.exists(built := os.path.join(package, "_native", "commit.txt")):
        commit = _read(built)
    else:
        tree = os.path.dirname(package)
        stamp = _read(tree, "release", "commit.txt")  # See release/backend.py.
        found = re.match("[0-9a-f]{7}", _head(tree) if stamp.startswith("$") else stamp)
        commit = f"{found[0]}.editable" if found else ""
    return f"{hpcenergy.__version__}+{commit}" if commit else hpcenergy.__version__
