"""A job may do what it likes with its own folder, and its recording is still found and whole."""

import contextlib
import os
import pwd
import shutil
import signal

import pytest

from hpcenergy.store.spool import place
from hpcenergy.store.spool.folder import SpoolFolder
from support.jobs import HPCENERGY, Shell, calls, need_program, regions, wait_until
from support.processes import Job, Mounts, kill
from support.scripts import WORK, add_gpus, assert_drew, write_script

#: Each comes between two steps, and again at the end. $S is a folder elsewhere.
ACTS = {
    "emptied": "find . -mindepth 1 -delete",
    "restored": "cp -a $S/. .",
    "moved away": "shopt -s dotglob nullglob; touch x; mv * $(mktemp -d -p $S/..)",
}


def inner(shell, *names):
    folder = shell.folder.joinpath(*names)
    folder.mkdir(parents=True)
    own = Shell(folder)
    own.env = shell.env
    return own


def two_steps(shell, act, mpiexec="mpiexec.mpich -iface lo"):
    need_program("mpiexec.mpich")
    add_gpus(shell, 200)
    step = f"env -C {shell.folder} {mpiexec} -n 1 {WORK} 0 0.5"
    text = f"set -e; S={shell.folder}/scratch; cp -a . $S; {step} a; {act}; {step} b; {act}"
    return shell.folder / write_script(shell, text)


def assert_whole(shell, path):
    summary = shell.summary(path)
    assert (summary["job"]["complete"], calls(summary), summary["job"]["work"]) == (
        True,
        {"a": 1, "b": 1},
        200,
    )
    for region in regions(summary).values():
        assert_drew(region, 200, 0.5)


@pytest.mark.parametrize("act", ACTS)
def test_a_spool_that_must_be_in_the_job_s_folder_is_mended(shell, act):
    """The folder is a file system of its own, as in a container."""
    script, own = two_steps(shell, ACTS[act]), inner(shell, "own")
    with contextlib.closing(Mounts(own)) as mounts:
        disk = mounts.tmpfs(own.folder, "8m")
        assert mounts.run(HPCENERGY, "-q", "run", "--", script).stderr == ""
        assert [path.name for path in disk.iterdir()] == ["job.h5"]
        assert_whole(shell, shutil.copy(disk / "job.h5", shell.folder))


@pytest.mark.parametrize(
    ("act", "where"),
    [
        ("[ ! -d ../own ] || mv ../own ../done", "done"),
        ("cd ..; rm -rf own", "own"),
        ("cd ..; rm -rf own; mkdir own; cd own", "own"),
    ],
)
def test_a_job_may_move_or_remove_the_folder_itself(shell, act, where):
    script = two_steps(shell, act.replace("cd ..", f"cd {shell.folder}"))
    assert inner(shell, "own").hpcenergy("-q", "run", "--", script).stderr == ""
    assert_whole(shell, f"{where}/job.h5")
    assert not list(shell.folder.rglob("*spool*"))


def test_a_job_sees_nothing_of_ours_in_its_folder_its_repository_or_beside_its_script(shell):
    own = inner(shell, "project", "runs", "one")
    shell.run("git", "init", "-q", "project")
    for words in (["git", "status", "--short", "--ignored"], ["ls", "-A", ".", ".."]):
        bare = own.run(*words).stdout
        assert own.hpcenergy("-q", "run", "--", *words).stdout == bare
        (own.folder / "job.h5").unlink()
    shutil.rmtree(shell.folder / "project/.git")
    write_script(shell, "ls -A ..", "project/runs/job.sh")
    assert own.hpcenergy("-q", "run", "../job.sh").stdout == "job.sh\none\n"


def test_ranks_in_a_container_that_shows_only_the_job_s_folder_are_recorded(shell):
    own = inner(shell, "above", "own")
    bind = f"--dev-bind / / --tmpfs {own.folder.parent} --bind {own.folder} {own.folder}"
    write_script(own, f'exec {need_program("bwrap")} {bind} mpiexec.mpich -iface lo "$@"', "mpiexec")
    summary = own.record("./mpiexec", "-n", 2, "--", *WORK.split(), "none", 0)
    assert (summary["job"]["complete"], calls(summary)) == (True, {"solve": 2})
    assert not list(shell.folder.rglob("*spool*"))


@pytest.mark.parametrize("is_there", ["before", "made by the job"])
def test_a_job_file_of_the_program_s_own_stays_and_ours_takes_the_next_name(shell, is_there):
    own = "import h5py; h5py.File('job.h5', 'a').attrs['format'] = 'mine'"
    program = [WORK.split()[0], "-c", own, "job.h5"]
    if is_there == "before":
        shell.run(*program)
    for name in ("job.1.h5", "job.2.h5"):
        assert f"the job file is {name}" in shell.hpcenergy("-q", "run", "--", *program).stderr
        assert shell.summary(name)["job"]["complete"]
    assert "not an hpcenergy job" in shell.refused("summarize", "job.h5")


def test_the_next_job_tells_of_a_killed_job_s_spool_but_not_of_a_running_one_s(shell):
    own = inner(shell, "own")
    with contextlib.closing(Job(own).start()) as job:
        assert own.hpcenergy("-q", "-o", "other.h5", "run", "true").stderr == ""
        job.wrapper.send_signal(signal.SIGKILL)
        kill(*job.ranks, *job.helpers())
    assert own.summary()["job"]["complete"] is False
    assert inner(shell, "beside").hpcenergy("-q", "run", "true").stderr == ""
    told = own.hpcenergy("-q", "-o", "other.h5", "run", "true").stderr

    shutil.rmtree(own.folder)
    assert inner(shell, "later").hpcenergy("-q", "run", "true").stderr == told
    shell.run("sh", "-c", told.partition("run: ")[2])
    assert own.summary()["job"]["ranks"] == 1
    assert not list(shell.folder.rglob("*spool*"))


def test_a_spool_that_stays_after_its_job_is_put_in_sight(shell):
    own = inner(shell, "own")
    own.hpcenergy("--no-merge", "run", "true")
    assert [path.parent for path in shell.folder.rglob("*spool*")] == [own.folder]
    own.run("sh", "-c", "hpcenergy merge job.h5.*.spool")
    assert own.summary()["job"]["complete"]


def test_a_folder_of_another_user_s_is_not_used(shell, monkeypatch):
    monkeypatch.chdir(inner(shell, "own").folder)
    assert place.choose("job.h5", "run", "true") == f"{shell.folder}/{place.HOME}/own%2Fjob.h5.run.spool"
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert place.choose("job.h5", "run", "true") == f"{shell.folder}/own/.job.h5.run.spool"


def test_a_site_s_folder_for_each_user_is_made(shell):
    shell.run("env", "-u", "USER", "HPCENERGY_OUTPUT=energy/%u/job.h5", HPCENERGY, "run", "true")
    assert shell.summary(f"energy/{pwd.getpwuid(os.getuid()).pw_name}/job.h5")["job"]["complete"]


def test_a_step_that_runs_while_the_disk_is_full_is_kept_until_there_is_room(shell):
    fill = "if [ -e fill ]; then rm fill; else cat /dev/zero >fill 2>/dev/null || true; fi"
    script, own = two_steps(shell, fill), inner(shell, "disk")
    with contextlib.closing(Mounts(own)) as mounts:
        disk = mounts.tmpfs(own.folder, "1m")
        mounts.run("sh", "-c", f"mkdir own; cd own; {HPCENERGY} -q run -- {script}")
        assert_whole(shell, shutil.copy(disk / "own/job.h5", shell.folder))


def test_a_suspended_job_s_spool_stays_where_locks_tell_nothing(slurm):
    no_locks = "int lockf(void) { return 0; } int lockf64(void) { return 0; }"
    slurm.run("cc", "-shared", "-fPIC", "-w", "-fno-builtin", "-xc", "-", "-o", "no-locks.so", input=no_locks)
    with contextlib.closing(Job(slurm).start("srun", "-N1")) as job:
        slurm.run("scontrol", "suspend", number := slurm.run("squeue", "-h", "-o", "%i").stdout.strip())
        for helper in job.helpers():
            helper.send(signal.SIGSTOP)
        told = slurm.hpcenergy("merge", "job.h5", env={"LD_PRELOAD": slurm.folder / "no-locks.so"}).stderr
        assert "spool stays" in told
        for helper in job.helpers():
            helper.send(signal.SIGCONT)
        slurm.run("scontrol", "resume", number)
        job.finish()
    assert slurm.summary()["job"]["complete"]


@pytest.mark.parametrize("when", ["reading", "removing"])
def test_a_launch_that_begins_during_a_merge_is_not_deleted(shell, monkeypatch, when):
    from hpcenergy.api import merge

    def launch(name):
        shell.hpcenergy("--spool", "run.spool", "exec", "--", *WORK.split(), "none", 0, name)
        wait_until(lambda: not spool.is_recording())

    spool, owner, name = SpoolFolder(str(shell.folder / "run.spool")), merge, "analyse_nodes"
    owner, name = (owner, name) if when == "reading" else (SpoolFolder, "remove")
    launch("first")
    with monkeypatch.context() as patch:
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *words: (launch("second"), real(*words))[1])
        merge.merge_spool(spool, str(shell.folder / "a.h5"), keep=False)
    shell.hpcenergy("merge", "run.spool", "-o", "b.h5")
    assert calls(shell.summary("a.h5", "b.h5")) == {"first": 1, "second": 1}
    assert not (shell.folder / "run.spool").exists()
