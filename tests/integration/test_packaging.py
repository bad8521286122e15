"""What a user gets from pip: a wheel built from the sdist, away from the source tree."""

import os
import sys
import sysconfig

import pytest

from support.jobs import PROGRAMS, ROOT, Shell, calls


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, wheel):
    """A new environment with the wheel in it. The space in its name would split LD_PRELOAD."""
    shell = Shell(tmp_path_factory.mktemp("packaging"))
    prefix = shell.folder / "my env"
    shell.run(sys.executable, "-m", "venv", "--without-pip", prefix)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    shell.run(*pip, "install", "--no-index", "--no-deps", "--no-cache-dir", wheel)
    # This lends the dependencies. The editable install stays out, as its own .pth file is not read.
    [packages] = prefix.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("platlib"))
    return prefix


def test_the_wheel_ships_what_is_not_python_and_records_a_job(prefix, shell):
    [package] = prefix.glob("lib/*/site-packages/hpcenergy")
    for program in ("hpcenergy-shim", "hpcenergy-keeper", "signal-witness"):
        assert os.access(package / "_native" / program, os.X_OK), program
    copies = {
        "_native/include/hpcenergy.h": ROOT / "launch/include/hpcenergy.h",
        "sensors/cpu/tdp.csv": ROOT / "hpcenergy/sensors/cpu/tdp.csv",
        **{f"_native/templates/{path.name}": path for path in ROOT.glob("slurm/*.sbatch")},
    }
    assert "_native/templates/job.sbatch" in copies
    for name, source in copies.items():
        assert (package / name).read_bytes() == source.read_bytes(), name

    program = ["sh", "-c", 'realpath "$HPCENERGY_HOOK"; exec "$@"', "sh", prefix / "bin/python"]
    result = shell.run(prefix / "bin/hpcenergy", "run", *program, PROGRAMS / "phases.py", 0.2)
    assert result.stdout.splitlines()[0] == str((package / "_native/libhpcenergy.so").resolve())
    summary = shell.summary()
    assert calls(summary) == {"solve": 1, "solve/flux": 2}
    assert summary["energy"]["total"]["value"] > 0


def test_a_script_that_misspells_a_key_of_a_summary_fails_mypy(prefix, shell):
    script = """import hpcenergy

def seconds(summary: hpcenergy.Summary) -> float:
    return summary["job"]["{}"]

print(seconds(hpcenergy.load("job.h5").summary()))
"""
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", prefix / "bin/python", "use.py"]
    (shell.folder / "use.py").write_text(script.format("seconds"))
    shell.run(*mypy)
    (shell.folder / "use.py").write_text(script.format("secnods"))
    assert 'has no key "secnods"' in shell.run(*mypy, status=1).stdout
