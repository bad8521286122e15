"""The script that starts a sampler: IMPORT-PATH SETTINGS FOLDER FIFO VIEW.

Python runs it isolated from the program's environment, so it is given the wrapper's import path.
"""

import os
import sys

if __name__ == "__main__":
    import json

    sys.path[:] = json.loads(sys.argv[1])
    status = 1
    try:
        from hpcenergy.sampler import loop as sampler

        sampler.main(*sys.argv[2:])
        status = 0
    finally:
        # A thread that is stuck in a driver must not hold up the exit.
        os._exit(status)
