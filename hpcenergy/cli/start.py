"""Where launch/command.c enters Python. Nothing but the standard library can be imported yet."""

from __future__ import annotations

import contextlib
import gc
import os
import site
import sys

from hpcenergy.wrapper import caller_state

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: With Python's own 700, a summary of 30,000 regions is searched for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _callers_folders() -> list[str]:
    """Return where Python would also have looked for packages, had the command not hidden its variables."""
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in caller_state.environment().items()}
    folders = given.get("PYTHONPATH", "").split(":")
    if site.ENABLE_USER_SITE and not given.get("PYTHONNOUSERSITE"):
        base = given.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
        folders.append(base + site.getusersitepackages().removeprefix(site.getuserbase()))
    return [os.path.abspath(folder) for folder in folders if folder]


def set_up_libraries() -> None:
    """Set NumPy and HDF5 for our own work. A job still gets the environment that we were started with."""
    # These are meant for the program's own builds, and crash ours: HDF5_DRIVER=mpio, for one.
    for name in [name for name in os.environ if name.startswith(("HDF5_", "NPY_"))]:
        if name != "HDF5_USE_FILE_LOCKING":
            del os.environ[name]
    # A thread for each core takes longer to start than a small merge does, and gains a large one nothing.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Otherwise glibc hands each large array back to the kernel, and the next one faults in afresh.
    with contextlib.suppress(AttributeError):
        import ctypes

        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _run_batch_script(words: list[str]) -> None:
    """Record a script that has been queued, and so must run even if this installation is broken."""
    if words[0] == "batch-job" and len(words) < 3:  # The script asks whether we can start.
        os._exit(0)
    try:
        set_up_libraries()
        from hpcenergy.cli.supervised_job import run_batch_script
    except Exception as error:
        print(f"hpcenergy: this job is not recorded: {error!r}", file=sys.stderr, flush=True)
        command = words[3:] if words[0] == "batch-job" else [*words[0].split(maxsplit=2)[1:], *words[1:]]
        caller_state.restore_signals(set())
        os.execvpe(command[0], command, caller_state.environment())
    run_batch_script(words)


def main() -> None:
    """Complete the import path, and run the command line."""
    # A module may provide NumPy or h5py. It comes last, so that it replaces nothing that we have.
    sys.path += [folder for folder in _callers_folders() if folder not in sys.path]
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # Imports make many objects, and no garbage.
    # For ps and killall, the name that the user typed.
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write("hpcenergy")
    if sys.argv[1:] and sys.argv[1].partition(" ")[0] in ("batch-job", "batch-script"):
        _run_batch_script(sys.argv[1:])

    from hpcenergy.cli import main as command_line

    command_line.main()
