"""The brief job that the doctor records. It is a module, since some launchers lose the quotes of a script."""

import contextlib
import subprocess
import sys
import time

import hpcenergy

# Starting CUDA makes the hook look for libcupti and note what it found.
_START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"

if __name__ == "__main__":
    # Long enough to tell a dead counter from a slow one.
    with hpcenergy.region("doctor"):
        # Stacks of running threads and of blocked ones need different permissions.
        while time.process_time() < 0.3:
            pass
        time.sleep(1.3)
    # In a child, since a broken driver may crash or hang.
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run([sys.executable, "-S", "-c", _START_CUDA], stderr=subprocess.DEVNULL, timeout=60)
