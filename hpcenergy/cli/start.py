"""Where launch/command.c enters Python. Nothing but the standard library can be imported yet."""

from __future__ import annotations

import contextlib
import os
import site
import sys

from hpcenergy.wrapper import caller_state


def _callers_folders() -> list[str]:
    """Return where Python would also have looked for packages, had the command not hidden its variables."""
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in caller_state.environment().items()}
    folders = given.get("PYTHONPATH", "").split(":")
    if site.ENABLE_USER_SITE and not given.get("PYTHONNOUSERSITE"):
        base = given.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
        folders.append(base + site.getusersitepackages().removeprefix(site.getuserbase()))
    return [os.path.abspath(folder) for folder in folders if folder]


def main() -> None:
    """Complete the import path, and run the command line."""
    # A module may provide NumPy or h5py. It comes last, so that it replaces nothing that we have.
    sys.path += [folder for folder in _callers_folders() if folder not in sys.path]
    # For ps and killall, the name that the user typed.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write("hpcenergy")

    from hpcenergy.cli import main as command_line

    command_line.main()
