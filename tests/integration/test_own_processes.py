"""The program's variables and limits, and our own crashes, change neither its status nor what is kept."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from support.jobs import HPCENERGY, ROOT, calls, wait_until

JOB = ROOT / "tests/data/job-v1.h5"
FAILS = ["run", "--", "sh", "-c", "exit 7"]


def limited(shell, limits, *words, **options):
    return shell.run("bash", "-c", f'ulimit {limits}; exec "$@"', "bash", HPCENERGY, *words, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HDF5_DRIVER", "mpio"),
        ("HDF5_VOL_CONNECTOR", "async under_vol=0;under_info={}"),
        ("NPY_ENABLE_CPU_FEATURES", "NONE"),
        ("OPENBLAS_NUM_THREADS", "64"),
        ("PYTHONINSPECT", "1"),
        ("PYTHONMALLOC", "theirs"),
    ],
)
def test_a_variable_reaches_the_program_and_does_not_break_us(shell, name, value):
    shell.env[name] = value
    done = shell.hpcenergy("run", "--", "sh", "-c", f"printenv {name}; exit 7", status=7)
    assert done.stdout == value + "\n"
    assert "exit 7" in shell.hpcenergy("summarize", "job.h5").stdout


@pytest.mark.parametrize("limits", ["-s 4000000 -v 4000000", "-s 67108864", "-S -v 100000", "-v 400000"])
def test_a_job_is_recorded_under_limits_that_the_program_still_has(shell, limits):
    show = ["sh", "-c", "cat /proc/self/limits"]
    bare = shell.run("bash", "-c", f"ulimit {limits}; {shlex.join(show)}").stdout
    assert limited(shell, limits, "run", "--", *show).stdout == bare
    assert shell.summary()["energy"]["total"]["value"] > 0


def merges_later(shell, said):
    command = said.splitlines()[-1].partition("the recording is kept: ")[2]
    shell.run(*shlex.split(command))
    return shell.summary()["job"]["exit_code"]


def test_a_merge_without_enough_memory_keeps_the_status_and_the_spool(shell):
    assert merges_later(shell, limited(shell, "-v 100000", *FAILS, status=7).stderr) == 7


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_a_merge_that_dies_keeps_the_status_and_the_spool(shell, number):
    # Opening this pipe holds the merge up.
    job = "--spool", "job.h5.1.spool", "run", "--", "sh", "-c", "mkfifo job.h5.1.spool/hold.1.1.rec; exit 7"
    with shell.start(HPCENERGY, *job) as wrapper:
        children = Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children")
        wait_until(lambda: list(shell.folder.glob("*.spool/hpcenergy-exit.json")))
        # The program and the witness have gone by then.
        child = int(wait_until(children.read_text))
        wait_until(lambda: Path(f"/proc/{child}/wchan").read_text() in ("wait_for_partner", "fifo_open"))
        os.kill(child, number)
        said = wrapper.communicate()[1]
    (shell.folder / "job.h5.1.spool/hold.1.1.rec").unlink()
    assert (wrapper.returncode, signal.strsignal(number) in said) == (7, True)
    assert merges_later(shell, said) == 7


def test_forked_children_do_not_wait_for_a_stalled_sampler_and_lose_no_call(shell):
    """Each would wait 2 s, which for all of them is longer than a test may take."""
    program = """if True:
        import ctypes, glob, os, signal
        from hpcenergy import region

        def is_sampler(folder):
            try:
                words = open(folder + "/cmdline").read()
                return "keeper" not in words and "sampler/main.py" in words and os.getcwd() in words
            except OSError:
                return False

        samplers = [int(folder[6:]) for folder in glob.glob("/proc/[0-9]*") if is_sampler(folder)]
        assert samplers
        try:
            for pid in samplers:
                os.kill(pid, signal.SIGSTOP)
            for _ in range(100):
                if not os.fork():
                    with region("child"):
                        pass
                    ctypes.CDLL(None).exit(0)
                os.wait()
        finally:
            for pid in samplers:
                os.kill(pid, signal.SIGCONT)
    """
    (shell.folder / "forks.py").write_text(program)
    assert calls(shell.record("run", "--", sys.executable, "forks.py")) == {"child": 100}


def test_a_report_with_too_little_address_space_is_a_page_of_tables_or_one_line(shell):
    assert "only tables" in limited(shell, "-v 6291456", "report", JOB, "-o", "page.html").stderr
    page = (shell.folder / "page.html").read_text()
    assert ("This page has no plots" in page, "<td" in page, "<figure" in page) == (True, True, False)
    [line] = limited(shell, "-v 6291456", "report", JOB, "-o", "a.png", status=2).stderr.splitlines()
    assert "ulimit -v" in line
    limited(shell, "-S -v 6291456", "report", JOB, "-o", "whole.html")
    assert "<figure" in (shell.folder / "whole.html").read_text()


@pytest.mark.parametrize("words", [["summarize", JOB], ["compare", JOB, JOB, "--fail-above", 500]])
def test_a_closed_pipe_is_not_taken_for_a_regression(shell, words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert "Traceback" not in shell.hpcenergy(*words, stdout=closed, status=141).stderr


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--work", "1e308"], "another unit"),
        (["--work-from", "log", "--work-pattern", "a{99999999999999999999}"], "not a regular expression"),
        (["--work-from", "log", "--work-pattern", "([[:digit:]]+)"], r"write \d"),
    ],
)
def test_work_that_cannot_be_used_gets_one_line(shell, words, says):
    (shell.folder / "log").write_text("12\n")
    assert says in shell.refused("summarize", JOB, "--format", "json", *words)


def test_with_no_process_to_spare_there_is_one_line_and_no_spool(shell):
    """ulimit -u does not bind root, so the call itself is made to fail."""
    program = """if True:
        import os
        from hpcenergy.cli.main import main

        def refuse():
            raise BlockingIOError(11, "Resource temporarily unavailable")

        os.fork = refuse
        main()
    """
    [line] = shell.run(sys.executable, "-c", program, *FAILS, status=2).stderr.splitlines()
    assert "ulimit -u" in line
    assert not shell.spools()
