"""Where the compiled parts are, and starting one of our modules in a process of its own."""

from __future__ import annotations

import os
import sys

from hpcenergy.errors import Error


def native_path(name: str) -> str:
    """Find an installed program, library or data file by its name."""
    # An editable install spreads the package over the source tree and site-packages.
    for folder in [*sys.modules["hpcenergy"].__path__, *(os.path.join(p, "hpcenergy") for p in sys.path)]:
        path = os.path.abspath(os.path.join(folder, "_native", name))
        if os.path.exists(path):
            return path
    raise Error(f"this installation lacks {name}", "install hpcenergy again with pip")


def python_module(module: str, *words: str) -> list[str]:
    """Make the command that runs a module with this interpreter."""
    return [sys.executable, "-m", module, *words]


def own_environment() -> dict[str, str]:
    """Make the environment for a Python process that must find the same packages as this one."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HPCENERGY_CALLER_")}
    return ours | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
