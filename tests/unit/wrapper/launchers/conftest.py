import os
from pathlib import Path

import pytest

from .lines import executable


@pytest.fixture(autouse=True)
def _login_node(tmp_path, monkeypatch):
    """A folder with a few programs, no real launcher on PATH and no job."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "SRUN", "PBS_", "PALS_", "APRUN_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("solver", "bind.sh", "bin/python", "run/inner", "other/inner"):
        executable(name)
    Path("input.txt").touch()
