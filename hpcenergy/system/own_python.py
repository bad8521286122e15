"""Starting one of our modules in a process of its own."""

from __future__ import annotations

import os
import sys


def python_module(module: str, *words: str) -> list[str]:
    """Make the command that runs a module with this interpreter."""
    return [sys.executable, "-m", module, *words]


def own_environment() -> dict[str, str]:
    """Make the environment for a Python process that must find the same packages as this one."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HPCENERGY_CALLER_")}
    return ours | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
