"""A version names the commit that it was built from, and never another."""

import os
import re
import runpy
import shutil
import subprocess
import tarfile

import pytest

import hpcenergy
from hpcenergy.system.version import full_version
from support.jobs import ROOT, need_program

RELEASE = hpcenergy.__version__
built_commit = runpy.run_path(str(ROOT / "release/backend.py"))["commit"]


def git(*words):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *settings, *words], env=env, text=True).strip()


def new_commit():
    git("commit", "--quiet", "--allow-empty", "--message", "More")
    return git("rev-parse", "HEAD")[:7]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The current folder, with as much of the project as a version depends on."""
    need_program("git")
    clone = tmp_path / "clone"
    for name, text in {"release/commit.txt": "$Format:%H$\n", "hpcenergy/__init__.py": ""}.items():
        (clone / name).parent.mkdir(parents=True)
        (clone / name).write_text(text)
    shutil.copy(ROOT / ".gitattributes", clone)
    monkeypatch.chdir(clone)
    git("init", "--quiet", "--initial-branch=main")
    git("add", ".")
    new_commit()
    return clone


def test_the_citation_names_this_release():
    assert re.findall(r"^version: (.*)", (ROOT / "CITATION.cff").read_text(), re.MULTILINE) == [RELEASE]


@pytest.mark.parametrize(
    ("written", "mark"),
    [("hpcenergy/__init__.py", ".dirty"), ("hpcenergy/new.py", ".dirty"), ("slurm-1.out", "")],
)
def test_a_build_with_uncommitted_code_does_not_pass_as_the_commit(clone, written, mark):
    commit = new_commit()
    assert built_commit() == commit
    (clone / written).write_text("changed")
    assert built_commit() == commit + mark


def test_a_build_without_git_names_no_commit(clone, monkeypatch):
    monkeypatch.setenv("PATH", str(clone))
    assert built_commit() == ""


def test_a_copy_inside_another_repository_names_no_commit(clone, monkeypatch):
    shutil.copytree(clone / "release", clone / "copy/release")
    monkeypatch.chdir("copy")
    monkeypatch.setenv("GIT_DIR", str(clone / ".git"))
    assert built_commit() == ""
    assert full_version(str(clone / "copy/hpcenergy")) == RELEASE


def test_an_archive_keeps_its_commit_when_it_becomes_another_repository(clone, tmp_path):
    commit = new_commit()
    git("archive", "--output", tmp_path / "source.tar", "HEAD")
    with tarfile.open(tmp_path / "source.tar") as archive:
        (clone / "release/commit.txt").write_bytes(archive.extractfile("release/commit.txt").read())
    assert new_commit() != commit
    assert built_commit() == commit
    assert full_version(str(clone / "hpcenergy")) == f"{RELEASE}+{commit}.editable"


@pytest.mark.parametrize(("stamp", "suffix"), [("123abcd.dirty\n", "+123abcd.dirty"), ("\n", "")])
def test_an_installation_inside_a_clone_names_what_it_was_built_from(clone, stamp, suffix):
    (clone / "hpcenergy/_native").mkdir()
    (clone / "hpcenergy/_native/commit.txt").write_text(stamp)
    assert full_version(str(clone / "hpcenergy")) == RELEASE + suffix


@pytest.mark.parametrize("then", ["status --short", "pack-refs --all", "checkout --quiet --detach"])
def test_an_editable_installation_follows_its_clone(clone, then):
    commit = new_commit()
    git(*then.split())
    assert full_version(str(clone / "hpcenergy")) == f"{RELEASE}+{commit}.editable"


def test_a_work_tree_names_its_own_commit(clone, tmp_path, monkeypatch):
    git("worktree", "add", "--quiet", tmp_path / "other")
    monkeypatch.chdir(tmp_path / "other")
    commit = new_commit()
    assert built_commit() == commit
    assert full_version(str(tmp_path / "other/hpcenergy")) == f"{RELEASE}+{commit}.editable"
