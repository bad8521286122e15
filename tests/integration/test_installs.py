"""The command starts from each kind of installation, whatever a job's modules have told Python."""

import json
import signal
import sys
import sysconfig

import pytest

from support.jobs import OUR_VARIABLES, calls

BASE_PYTHON = sys._base_executable
DEPENDENCIES = sysconfig.get_path("platlib")


@pytest.fixture(params=["venv", "user", "target"])
def command(request, shell, wheel):
    """hpcenergy alone, under a path with a space."""
    prefix, python = shell.folder / "my tools", BASE_PYTHON
    where = {"venv": [], "user": ["--user", "--break-system-packages"], "target": ["--target", prefix]}
    if request.param == "venv":
        shell.run(python, "-m", "venv", "--without-pip", prefix)
        python = prefix / "bin/python"
    install = ["install", "--no-index", "--no-deps", "--ignore-installed", *where[request.param], wheel]
    shell.run(python, "-m", "pip", *install, env={"PYTHONUSERBASE": prefix, "PYTHONPATH": DEPENDENCIES})
    return prefix / "bin/hpcenergy"


def test_an_installation_records_under_another_pythons_module(shell, command):
    (shell.folder / "module").mkdir()
    (shell.folder / "module/json.py").write_text("import os; os._exit(77)")
    module = {
        "PYTHONHOME": shell.folder / "module",
        # Sites often provide NumPy and h5py this way.
        "PYTHONPATH": f"{shell.folder / 'module'}:{DEPENDENCIES}",
        "PYTHONUSERBASE": shell.folder / "module",
        "PYTHONNOUSERSITE": 1,
        # The shell in pip's script would drop this.
        "BASH_FUNC_module%%": "() { :; }",
    }
    # As a tool like pipx exposes it.
    (shell.folder / "link").symlink_to(command)

    def inherited(*wrapper):
        def caller():
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})

        shell.run(*wrapper, "./process_state", env=module, preexec_fn=caller)
        return set((shell.folder / "state").read_text().splitlines())

    shell.compile("process_state.c")
    bare, wrapped = inherited(), inherited("./link", "--no-merge", "-o", "first.h5", "run")
    assert {line.partition("=")[0] for line in bare ^ wrapped} == {
        f"variable {name}" for name in OUR_VARIABLES
    }

    shell.run(command, "run", shell.compile("process_kinds.c", "-pthread"), env=module)
    summary = json.loads(shell.run(command, "summarize", "job.h5", "--format=json", env=module).stdout)
    assert calls(summary) == {"main": 1}


@pytest.mark.parametrize("command", ["venv"], indirect=True)
def test_the_install_path_may_have_spaces_under_each_launcher(shell, command, launcher):
    program = shell.compile("process_kinds.c", "-pthread")
    result = shell.run(command, "-q", *launcher, "-n", 2, program, "x", env={"PYTHONPATH": DEPENDENCIES})
    assert (result.stdout, result.stderr) == ("done x\n" * 2, "")
    assert calls(shell.summary()) == {"main": 2}
