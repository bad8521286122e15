"""The build backend: scikit-build-core's, which here also notes the commit that it builds."""

from __future__ import annotations

import io
import os
import subprocess
import tarfile
from pathlib import Path
from typing import TYPE_CHECKING

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

#: A placeholder in a clone. In an sdist or in what `git archive` makes, it holds the commit.
_STAMP = "release/commit.txt"

# An older Python must get past this file, for pip to say that it is too old.
if TYPE_CHECKING:
    _Settings = dict[str, str | list[str]] | None


def _git(*words: str) -> str:
    # With its folder named, git does not look for a repository further up.
    command = ["git", "--git-dir=.git", "--work-tree=.", "--no-optional-locks", *words]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL).decode("latin-1")


def commit() -> str:
    """Return the short commit of this tree, with ".dirty" if the tree has changed, or "" if it is unknown."""
    if not (stamp := Path(_STAMP).read_text().strip()).startswith("$"):
        return stamp[:7] + ".dirty" * stamp.endswith(".dirty")
    try:
        changed = _git("status", "--porcelain", "--untracked-files=no")
        new = _git("ls-files", "--others", "--exclude-standard", "hpcenergy", "launch", "release", "slurm")
        return _git("rev-parse", "HEAD")[:7] + (".dirty" if changed or new else "")
    except (OSError, subprocess.CalledProcessError):
        return ""


def build_wheel(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    os.environ["HPCENERGY_COMMIT"] = commit()  # For launch/CMakeLists.txt.
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: _Settings = None) -> str:  # type: ignore[no-redef]
    """Build the sdist, and pack it again with the commit in it, so that the source tree stays as it is."""
    stamp = f"{commit()}\n".encode()
    path = Path(sdist_directory, build.build_sdist(sdist_directory, config_settings))
    with tarfile.open(fileobj=io.BytesIO(path.read_bytes())) as old, tarfile.open(path, "w:gz") as new:
        for member in old:
            content = old.extractfile(member)
            if member.name.partition("/")[2] == _STAMP:
                member.size, content = len(stamp), io.BytesIO(stamp)
            new.addfile(member, content)
    return path.name
