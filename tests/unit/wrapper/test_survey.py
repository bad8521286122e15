"""What a job file says of what ran."""

import json
import os
import shlex
import subprocess

import pytest

from hpcenergy.model.provenance import changed, main_program, traits
from hpcenergy.wrapper import caller_state
from hpcenergy.wrapper.survey import Survey


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(caller_state, "environment", lambda: dict(os.environb))
    return tmp_path


def ran(line):
    return Survey(shlex.split(line), seconds=60).result(has_ended=True)


def changes(line, change):
    before = traits(ran(line), set())
    change()
    return changed(before, traits(ran(line), set()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("env A=1 numactl -N 0 taskset -c 0,1 ./solver 5", "./solver 5"),
        ("/usr/bin/python3.11 -u -W error train.py -c x", "train.py -c x"),
        ("python -m pkg.main 5", "pkg.main 5"),
        ("bash -c 'cd run; exec ./solver 5'", "./solver 5"),
        ("sh -c './a && ./b'", "sh -c './a && ./b'"),
        ("env", "env"),
    ],
)
def test_a_program_is_found_behind_wrappers_and_interpreters(line, expected):
    assert main_program(shlex.split(line)) == shlex.split(expected)


def test_a_rebuilt_library_is_a_change_and_the_same_build_again_is_none(folder):
    def build(value):
        (folder / "f.c").write_text(f"int f(void) {{ return {value}; }}")
        subprocess.run(["cc", "-shared", "-fPIC", "f.c", "-o", "libf.so"], check=True)

    build(1)
    (folder / "a.c").write_text("int f(void); int main(void) { return f(); }")
    subprocess.run(["cc", "a.c", "-L.", "-lf", "-Wl,-rpath,$ORIGIN"], check=True)
    assert changes("mpiexec -n 2 ./a.out", lambda: build(1)) == []
    assert changes("mpiexec -n 2 ./a.out", lambda: build(2)) == [("library", "libf.so")]


@pytest.mark.parametrize(
    "line",
    [
        "cat --file=data.py",
        "srun --input=data.py cat",
        "sh -c 'cat < data.py'",
        "bash job.sh",
        "python3 main.py",
        "python3 -m main",
    ],
)
def test_an_input_is_found_however_the_line_leads_to_it(folder, line):
    (folder / "job.sh").write_text("IN=data.py\nfor n in 1 2; do mpiexec -n $n cat $IN; done\n")
    (folder / "main.py").write_text("import os\nfrom data import x\n")
    (data := folder / "data.py").write_text("x = 1")
    assert changes(line, lambda: os.utime(data, (1, 1))) == []
    assert changes(line, lambda: data.write_text("x = 2")) == [("input", "data.py")]


def test_only_small_regular_files_are_read(folder):
    os.mkfifo("pipe")
    (folder / "small").write_text("x")
    (folder / "token").write_text("1234")
    with open("large", "wb") as file:
        file.truncate(1 << 36)
    files = ran("cat pipe /dev/zero /proc/self/status . small large --token-file token")["files"]
    found = {one["path"]: one["id"].partition(":")[0] for one in files if one["role"] == "input"}
    assert found == {"small": "sha256", "large": "stat", "token": "stat"}


def test_a_job_file_has_the_commit_modules_account_and_variables_but_no_secret_or_remote(shell):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    shell.run(*git, "init")
    shell.run(*git, "remote", "add", "origin", "https://me:hunter2@example.org/code")
    shell.run(*git, "commit", "--allow-empty", "-m", "first")
    (shell.folder / "out").touch()
    env = {
        "LOADEDMODULES": "gcc/13:cuda/12",
        "SLURM_JOB_ACCOUNT": "p1",
        "OMP_NUM_THREADS": 3,
        "DB": "hunter2",
    }
    found = shell.record("run", "--", "env", "HF_TOKEN=hunter2", "sh", "-c", "echo $DB >out", env=env)[
        "provenance"
    ]
    assert found["git_commit"] == shell.run("git", "rev-parse", "HEAD").stdout.strip()
    assert (found["modules"], found["account"]) == (["gcc/13", "cuda/12"], "p1")
    assert found["user"] == shell.run("id", "-un").stdout.strip()
    assert (found["variables"]["OMP_NUM_THREADS"], found["variables"]["HF_TOKEN"]) == ("3", "***")
    assert [one["path"] for one in found["files"] if one.get("written")] == ["out"]
    assert not any(word in json.dumps(found) for word in ("hunter2", "example.org"))
