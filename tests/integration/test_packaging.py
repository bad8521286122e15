"""What a user gets from pip: a wheel built from the sdist, away from the source tree."""

import os
import re
import shutil
import sys
import sysconfig
import tarfile

import pytest

import hpcenergy
from support.jobs import PROGRAMS, ROOT, Shell, calls, need_program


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


def test_the_commit_goes_from_the_sdist_to_the_command_and_its_job_files(wheel, prefix, shell):
    [sdist] = wheel.parent.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        stamp = archive.extractfile(f"hpcenergy-{hpcenergy.__version__}/release/commit.txt").read()
    assert re.fullmatch(rb"([0-9a-f]{7}(\.dirty)?)?\n", stamp)
    version = f"{hpcenergy.__version__}+{stamp.decode()}".rstrip("+\n")

    command = prefix / "bin/hpcenergy"
    assert shell.run(command, "--version").stdout == f"hpcenergy {version}\n"
    shell.run(command, "run", "true")
    assert shell.summary()["setup"]["recorded_by"] == [version]
    assert f"hpcenergy {version}." in " ".join(
        shell.hpcenergy("summarize", "job.h5", "--methods").stdout.split()
    )


def test_the_libraries_seek_each_function_in_the_file_where_an_old_glibc_has_it(prefix, shell):
    """Before glibc 2.30, a program with such a library preloaded would otherwise not start."""
    files = {}
    for library in prefix.glob("lib/*/site-packages/hpcenergy/_native/*.so"):
        listing = shell.run(need_program("readelf"), "--wide", "--dyn-syms", "--version-info", library).stdout
        for file, needs in re.findall(r"File: (\S+).*((?:\n.*Name: .*)+)", listing):
            numbers = "|".join(re.findall(r"Version: (\d+)", needs))
            for name in re.findall(rf"UND (\w+)@\S+ \((?:{numbers})\)", listing):
                files.setdefault(name, set()).add(file)
    assert files["dlsym"] == files["dlvsym"] == files["dladdr"] == {"libdl.so.2"}
    assert files["pthread_create"] == files["pthread_setspecific"] == {"libpthread.so.0"}


def with_module(shell, script, **options):
    """Run a script in a shell that has ``module``, and this folder's modules."""
    start = f'module() {{ eval "$({need_program("modulecmd")} sh "$@")"; }}; set -e; '
    env = {"MODULEPATH": shell.folder / "modules", "HOME": shell.folder, "LOADEDMODULES": "", "_LMFILES_": ""}
    return shell.run("sh", "-c", start + script, env=env, **options)


@pytest.fixture
def module_file(shell):
    (shell.folder / "modules/hpcenergy").mkdir(parents=True)
    return shell.folder / "modules/hpcenergy/1"


def test_the_module_gives_the_command_and_leaves_the_users_python_alone(prefix, shell, module_file):
    module_file.symlink_to(prefix / "share/hpcenergy/modulefile")
    # The user's Python has another hpcenergy, which must not become the command's.
    (shell.folder / "own/hpcenergy/cli").mkdir(parents=True)
    for name in ("json.py", "hpcenergy/__init__.py", "hpcenergy/cli/start.py"):
        (shell.folder / "own" / name).write_text("import os; os._exit(77)")
    script = """
        env -0 >before; module load hpcenergy; env -0 >after
        command -v hpcenergy
        PYTHONHOME=$PWD/own PYTHONPATH=$PWD/own hpcenergy run printenv PYTHONHOME PYTHONPATH
    """
    alone, own = prefix / "libexec/hpcenergy", shell.folder / "own"
    assert with_module(shell, script).stdout == f"{alone}/hpcenergy\n{own}\n{own}\n"
    assert os.listdir(alone) == ["hpcenergy"]
    assert shell.summary()["job"]["complete"]

    before, after = (set((shell.folder / name).read_bytes().split(b"\0")) for name in ("before", "after"))
    changed = {line.partition(b"=")[0] for line in before ^ after}
    assert {name for name in changed if b"MODULE" not in name} == {b"HPCENERGY_ROOT", b"PATH", b"_LMFILES_"}


def test_a_python_without_hpcenergy_gets_regions_from_the_module(prefix, shell, module_file):
    module_file.symlink_to(prefix / "share/hpcenergy/modulefile")
    shell.env["PYTHON"] = sys.executable
    (shell.folder / "solver.py").write_text("import hpcenergy\nwith hpcenergy.region('solve'): pass")
    path = "$HPCENERGY_ROOT/share/hpcenergy/python"
    with_module(shell, f'module load hpcenergy; PYTHONPATH="{path}" hpcenergy run "$PYTHON" -S solver.py')
    assert calls(shell.summary()) == {"solve": 1}


def test_a_copy_of_the_module_file_asks_for_a_link(shell, module_file):
    shutil.copy(ROOT / "release/modulefile", module_file)
    assert "must be a link" in with_module(shell, "module load hpcenergy", status=1).stderr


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
