"""hpcenergy template and hpcenergy include-path, which give files of the installation."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hpcenergy.errors import Error
from hpcenergy.system.installation import native_path


def include_path() -> None:
    """Print the folder of hpcenergy.h and hpcenergy.f90."""
    print(native_path("include"))


def _purpose(script: str) -> str:
    """Return what a template is for, which it says after its first empty comment."""
    return script.partition("\n#\n# ")[2].partition("\n")[0].rstrip(":")


def template(
    name: Annotated[str | None, typer.Argument(help="Without a name, the templates are listed.")] = None,
) -> None:
    """Print a Slurm batch script to start from."""
    paths = sorted(Path(native_path("templates")).glob("*.sbatch"))
    scripts = {path.stem: path.read_text() for path in paths}
    if name is None:
        for known, script in scripts.items():
            print(f"{known:<9}{_purpose(script)}")
    elif (stem := name.removesuffix(".sbatch")) in scripts:
        print(scripts[stem], end="")
    else:
        raise Error(f"there is no template {name!r}", f"choose from {', '.join(scripts)}")
