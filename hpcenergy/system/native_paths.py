"""Where the compiled parts and the data files were installed."""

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
    raise Error(f"this installation lacks {name}; install hpcenergy again with pip")
