"""Which function spent the energy, in programs whose answer is known. Hardware is faked, and nothing else."""

import csv
import glob
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hpcenergy
from hpcenergy.system.installation import native_path
from support.hardware import FakeGpu, FakeNvml
from support.jobs import HPCENERGY, PROGRAMS, Shell, codes, need_program, wait_until

PYTHONS = {
    Path(path).name: path
    for folder in [*glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin")), "/usr/bin"]
    for minor in range(9, 15)
    if os.path.exists(path := f"{folder}/python3.{minor}")
}


def line_of(program, comment):
    lines = (PROGRAMS / program).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if f" {comment} line" in line)


def named(summary, kind="functions"):
    return {row["display_name"]: row for row in reversed(summary[kind])}


def share(row, summary, key="energy"):
    return row[key]["total"]["value"] / summary["stacks"]["energy"]["total"]["value"]


def folded(shell, *words):
    shell.hpcenergy("export", "job.h5", "--format", "folded", "-o", "stacks.txt", *words)
    lines = (shell.folder / "stacks.txt").read_text().splitlines()
    return {path: int(value) / 1000 for path, _, value in (line.rpartition(" ") for line in lines)}


def assert_lists_add_up(summary):
    outside = sum(one["total"]["value"] for one in summary["stacks"]["outside"].values())
    for kind in filter(summary.get, ("functions", "lines", "libraries")):
        for key in ("self_energy", "charged_energy"):
            listed = sum(row[key]["total"]["value"] for row in summary[kind])
            assert listed + outside == pytest.approx(summary["stacks"]["energy"]["total"]["value"])


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("known")).compile("known_stacks.c", "-O2", "-g", "-pthread", "-ldl")


def test_names_and_lines_outlive_the_binary_and_no_byte_of_the_stack_is_kept(shell, known):
    program = shutil.copy(known, shell.folder)
    shell.hpcenergy("--no-merge", "--spool", "spool", "run", "--", program, "mixed", 3)
    os.unlink(program)
    spooled = b"".join(path.read_bytes() for path in (shell.folder / "spool").rglob("*.rec"))
    assert b"heavy" in spooled
    assert b"SECRET ON THE STACK" not in spooled
    (spool,) = {path.parent for path in (shell.folder / "spool").rglob("*.rec")}
    shell.hpcenergy("merge", spool, "-o", "job.h5")

    summary = shell.summary()
    functions = named(summary)
    assert summary["functions"][0]["name"] == "heavy"
    assert share(functions["heavy"], summary) == pytest.approx(0.75, abs=0.2)
    assert share(functions["light"], summary) == pytest.approx(
        share(functions["inlined_part"], summary), abs=0.03
    )
    assert share(functions["main"], summary) > 0.8
    assert functions["heavy"]["line"] == line_of("known_stacks.c", "heavy")
    assert summary["lines"][0]["name"] == f"{PROGRAMS}/known_stacks.c:{line_of('known_stacks.c', 'heavy')}"
    assert summary["libraries"][0]["name"] == "known_stacks"
    assert_lists_add_up(summary)

    text = shell.hpcenergy("summarize", "job.h5").stdout
    assert "Largest function: heavy (known_stacks.c:" in text
    assert "marked no regions" not in text
    table = shell.hpcenergy("summarize", "job.h5", "--by", "function", "--format", "csv").stdout
    joules = summary["functions"][0]["self_energy"]["total"]["value"]
    assert float(next(csv.DictReader(io.StringIO(table)))["self_joules"]) == pytest.approx(joules, rel=1e-4)
    assert hpcenergy.load(shell.folder / "job.h5").functions()["self_joules"][0] == joules
    assert sum(folded(shell).values()) == pytest.approx(summary["energy"]["total"]["value"], abs=0.05)


def test_a_short_region_gets_no_stack_of_the_next_one_where_no_core_is_spare(shell, known):
    shell.run("taskset", "-c", max(os.sched_getaffinity(0)), HPCENERGY, "run", "--", known, "turns", 2)
    assert {"heavy", "light"} & named(shell.summary("job.h5", "--region", "first")).keys() == {"heavy"}


def test_a_region_and_a_window_have_their_own_functions_and_compare_names_what_changed(shell, known):
    whole = shell.record("run", "--", known, "regions", 2)
    for words, inside, outside in [
        (["--region", "first"], "heavy", "light"),
        (["--region", "second"], "light", "heavy"),
        (["--to", 0.7], "heavy", "light"),
        (["--from", -0.7], "light", "heavy"),
    ]:
        part = shell.summary("job.h5", *words)
        assert share(named(part)[inside], part) > 0.7
        assert outside not in named(part)
        assert_lists_add_up(part)
    first = shell.summary("job.h5", "--region", "first")["stacks"]["energy"]
    assert first["total"]["value"] == pytest.approx(whole["regions"][0]["energy"]["total"]["value"])
    assert sum(folded(shell, "--region", "first").values()) == pytest.approx(
        first["total"]["value"], abs=0.05
    )

    shell.hpcenergy("-o", "after.h5", "run", "--", known, "blocked", 2)
    after = shell.summary("after.h5")
    assert named(after)["nap"]["blocked_seconds"] == pytest.approx(1, abs=0.35)
    assert share(named(after)["nap"], after) < 0.05
    assert after["stacks"]["outside"]["(no thread ran)"]["total"]["value"] > 0
    assert "in nap." in shell.hpcenergy("summarize", "after.h5").stdout
    groups = json.loads(shell.hpcenergy("compare", "job.h5", "after.h5", "--format", "json").stdout)["groups"]
    assert [(one["functions"][0]["name"], one["functions"][0]["runs"]) for one in groups] == [
        ("inlined_part", 1),
        ("inlined_part", 0),
    ]
    assert "gone" in shell.hpcenergy("compare", "job.h5", "after.h5").stdout


def test_recursion_counts_once_and_a_large_array_hides_no_caller(shell, known):
    summary = shell.record("run", "--", known, "deep", 1.6)
    functions = named(summary)
    assert share(functions["recurse"], summary) == pytest.approx(0.5, abs=0.25)
    assert share(functions["large_array"], summary) == pytest.approx(0.5, abs=0.25)
    assert share(functions["main"], summary) >= 0.95 * share(functions["heavy"], summary)


def test_threads_and_children_of_a_script_are_sampled(shell, known):
    functions = named(shell.record("run", "--", "sh", "-c", f"{known} family 1.2; true"))
    for name in ("heavy", "in_thread"):
        assert functions[name]["running_seconds"] == pytest.approx(1.2, abs=0.5)


def test_fortran_s_modules_and_openmp_s_threads(shell):
    program = shell.compile("known_stacks.f90", "-O1", "-g", "-fopenmp", compiler=need_program("gfortran"))
    summary = shell.record("run", "--", program, env={"OMP_NUM_THREADS": 2, "OMP_WAIT_POLICY": "passive"})
    top = summary["functions"][0]
    assert (top["name"], top["line"]) == ("physics::advance", line_of("known_stacks.f90", "advancing"))


def test_large_debug_information_is_read_at_the_merge_and_a_stripped_library_is_one_row(shell):
    (shell.folder / "lib.c").write_text(
        "static volatile int sum; static void inner(void) { for (int i = 0; i < 99999; i++) sum++; }\n"
        "static void outer(void) { inner(); } static void (*chosen(void))(void) { return outer; }\n"
        'void stripped_work(void) __attribute__((ifunc("chosen")));\n'
    )
    shell.run("cc", "-shared", "-fPIC", "-s", "lib.c", "-o", "libplain.so")
    program = shell.compile("known_stacks.cpp", "-O1", "-g", shell.folder / "libplain.so", compiler="c++")
    shell.hpcenergy("run", "--", program)
    os.unlink(program)
    summary = shell.summary("job.h5", "--from", 0)
    lines = named(summary, "lines")
    assert share(lines[f"known_stacks.cpp:{line_of('known_stacks.cpp', 'relaxing')}"], summary) > 0.25
    assert share(named(summary)["libplain.so"], summary, "self_energy") > 0.25
    paths = [path for path in folded(shell) if path.endswith("libplain.so")]
    assert "main;mesh::repeat;libplain.so" in paths
    assert not any("libplain.so;libplain.so" in path for path in paths)


@pytest.mark.parametrize("python", PYTHONS)
def test_python_s_frames_and_native_ones_form_one_stack(shell, python):
    summary = shell.record("run", "--", PYTHONS[python], "-S", PROGRAMS / "known_stacks.py", 0.6)
    lines = named(summary, "lines")
    for comment, key in [("counting", "running"), ("packing", "running"), ("sleeping", "blocked")]:
        seconds = lines[f"known_stacks.py:{line_of('known_stacks.py', comment)}"][f"{key}_seconds"]
        assert seconds == pytest.approx(0.6, abs=0.35)
    stacks = hpcenergy.load(shell.folder / "job.h5")._stored.folded_stacks(summary)
    paths = [";".join(path).replace(" (known_stacks.py)", "").replace("Solver.", "") for path in stacks]
    assert any(path.startswith("<module>;main;größe") for path in paths)
    assert any(";in_thread;pack;" in path and "deflate" in path for path in paths)
    assert not any("PyEval" in path for path in paths)


def test_time_in_mpi_is_found_for_each_rank_with_no_option(shell, mpirun):
    (shell.folder / "uneven.c").write_text(
        "#include <mpi.h>\nint main(void) { int rank; MPI_Init(0, 0); MPI_Comm_rank(MPI_COMM_WORLD, &rank);\n"
        "for (double end = MPI_Wtime() + 2; rank && MPI_Wtime() < end;)\n"
        "    for (volatile int i = 0; i < 999999; i++);\n"
        "MPI_Barrier(MPI_COMM_WORLD); return MPI_Finalize(); }\n"
    )
    program = shell.compile(shell.folder / "uneven.c", compiler=f"mpicc.{mpirun[0].partition('.')[2]}")
    waiter, worker = shell.record(*mpirun, "-n", 2, program)["ranks"]
    assert waiter["mpi_seconds"] == pytest.approx(2, abs=0.6)
    assert worker["mpi_seconds"] < 0.5
    assert waiter["mpi_seconds_range"][0] < waiter["mpi_seconds"] < waiter["mpi_seconds_range"][1]
    assert waiter["mpi_joules"]["value"] > worker["mpi_joules"]["value"]


def test_a_gpu_s_rests_go_to_the_line_that_keeps_it_waiting(shell):
    gpu = FakeGpu(watts=500, low_watts=100, period_seconds=0.6, utilization=50)
    shell.env |= FakeNvml(shell.folder / "nvml", [gpu]).env
    (shell.folder / "solver.py").write_text(
        "import time\n"
        "def synchronize():\n    while time.time() % 0.6 < 0.3: pass\n"
        "def check():\n    time.sleep(0.6 - time.time() % 0.6)\n"
        "for _ in range(7):\n    synchronize()\n    check()\n"
    )
    summary = shell.record("--gpus", "all", "run", "--", sys.executable, "-S", "solver.py")
    functions = named(summary)
    assert functions["check"]["energy"]["gpu"]["value"] == pytest.approx(7 * 0.3 * 100, rel=0.35)
    assert functions["synchronize"]["energy"]["gpu"]["value"] == 0
    assert summary["stacks"]["outside"]["(GPU at work)"]["gpu"]["value"] > 5 * 0.3 * 500
    assert "host code in solver.py:5 (check)" in " ".join(
        shell.hpcenergy("summarize", "job.h5").stdout.split()
    )
    assert_lists_add_up(summary)


def test_lawful_programs_notice_nothing(shell):
    program = shell.compile("unnoticed.c", "-g", "-ldl", "-Wl,-z,now")
    cases = shell.run(program).stdout.split()
    script = f"echo {' '.join(cases)} | xargs -n 1 -P 3 sh -c '{program} $0 || echo $0 noticed'"
    assert shell.hpcenergy("run", "--", "sh", "-c", script).stdout == ""
    assert len(named(shell.summary()).keys() & cases) > len(cases) / 2


def _collector_under(folder):
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            is_ours = folder.name in Path(f"/proc/{parent}/cmdline").read_text()
            if is_ours and (process / "comm").read_text().startswith("hpcenergy-stack"):
                return int(process.name)
        except OSError:
            continue
    return None


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_killing_or_stopping_the_collector_costs_only_stacks(shell, known, blow):
    with shell.start(HPCENERGY, "run", "--", known, "regions", 1.6) as job:
        collector = wait_until(lambda: _collector_under(shell.folder))
        wait_until(lambda: Path(f"/proc/{collector}/oom_score_adj").read_text() == "1000\n")
        time.sleep(0.3)
        os.kill(collector, blow)
        job.communicate()
    summary = shell.summary()
    assert (job.returncode, summary["job"]["complete"], len(summary["regions"])) == (0, True, 2)
    assert (
        summary["stacks"]["outside"]["(not sampled)"]["total"]["value"]
        > 0.3 * summary["energy"]["total"]["value"]
    )
    assert ("stacks_missing" in codes(summary)) == (blow == signal.SIGKILL)
    wait_until(lambda: not _collector_under(shell.folder))


def _missing(summary):
    (message,) = (one["message"] for one in summary["warnings"] if one["code"] == "stacks_missing")
    return message


def _set_kernel(shell, name, value):
    shell.env["HPCENERGY_SYSFS"] = shell.folder / "sys"
    (path := shell.folder / "sys/proc/sys/kernel" / name).parent.mkdir(parents=True)
    path.write_text(f"{value}\n")


def test_without_perf_python_s_frames_and_blocked_threads_remain_and_the_doctor_says_so(shell):
    forbid = shell.compile("forbid.c")
    _set_kernel(shell, "perf_event_paranoid", 3)
    shell.run(forbid, "perf", HPCENERGY, "run", "--", sys.executable, "-S", PROGRAMS / "known_stacks.py", 0.5)
    functions = named(summary := shell.summary())
    assert functions["Solver.pack"]["running_seconds"] > 0.2
    assert functions["clock_nanosleep"]["blocked_seconds"] > 0.2
    assert "deflate" not in functions
    fix = "sysctl kernel.perf_event_paranoid=2"
    assert fix in _missing(summary)
    report = shell.run(forbid, "perf", HPCENERGY, "doctor").stdout
    assert fix in report
    assert "Stacks are sampled only in part." in report


def test_without_leave_to_read_memory_running_threads_remain(shell, known):
    _set_kernel(shell, "yama/ptrace_scope", 2)
    shell.run(shell.compile("forbid.c"), "memory", HPCENERGY, "run", "--", known, "blocked", 1.2)
    summary = shell.summary()
    assert named(summary)["main"]["running_seconds"] > 0.3
    assert "sysctl kernel.yama.ptrace_scope=1" in _missing(summary)


def test_without_libdw_functions_have_no_callers(shell, known):
    (shell.folder / "libdw.so.1").touch()
    summary = shell.record("run", "--", known, "mixed", 0.8, env={"LD_LIBRARY_PATH": shell.folder})
    assert "heavy" in named(summary)
    assert "main" not in named(summary)
    assert "libdw" in _missing(summary)


def test_under_yama_each_process_names_the_sampler_and_no_other(shell):
    (shell.folder / "spy.c").write_text(
        "#include <stdio.h>\n"
        'int prctl(int option, long pid) { if (option == 0x59616d61) dprintf(1, "%ld\\n", pid); return 0; }\n'
    )
    shell.run("cc", "-shared", "-fPIC", "spy.c", "-o", "spy.so")
    _set_kernel(shell, "yama/ptrace_scope", 1)
    script = f'LD_PRELOAD=./spy.so {sys.executable} -S -c "import os; os.fork() and os.wait()" >pids'
    script += "; cat pids; cat /proc/$(head -n 1 pids)/cmdline >sampler"
    pids = shell.hpcenergy("run", "--", "sh", "-c", script).stdout.split()
    assert pids == [pids[0]] * 2
    assert "sampler/main.py" in (shell.folder / "sampler").read_text()


def test_it_stands_down_under_another_profiler_and_when_a_user_or_a_site_says_so(shell, known):
    summary = shell.record("run", "--", "env", "HPCRUN_EVENT_LIST=CPUTIME", known, "mixed", 0.6)
    assert "under HPCToolkit" in _missing(summary)
    assert "heavy" not in named(summary)
    (shell.folder / "site.toml").write_text("[defaults]\nno-stacks = true\n")
    for words, env in [(["--no-stacks"], {}), ([], {"HPCENERGY_CONFIG": shell.folder / "site.toml"})]:
        summary = shell.record(*words, "run", "--", known, "mixed", 0.3, env=env)
        assert (summary["stacks"], summary["functions"]) == (None, [])
        assert "stacks_missing" not in codes(summary)


@pytest.mark.parametrize(("launch_size", "most_a_second"), [(1, 200), (100, 10)])
def test_128_busy_threads_stay_within_the_budgets_of_the_node_and_of_the_job(
    known, launch_size, most_a_second
):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    lowest = ["nice", "-n", "39"]
    with (
        subprocess.Popen([*lowest, known, "crowd", "2"]) as crowd,
        subprocess.Popen([native_path("hpcenergy-stacks")], **pipes) as collector,
    ):
        wait_until(lambda: len(os.listdir(f"/proc/{crowd.pid}/task")) == 128)
        begin = time.monotonic()
        print(f"+ 0 {crowd.pid} rank {launch_size}", file=collector.stdin, flush=True)
        crowd.wait()
        seconds, printed = time.monotonic() - begin, collector.communicate()[0]
    samples = sum(line.startswith("r") for line in printed.splitlines())
    # Looks come at random times within their spans.
    most = most_a_second * seconds
    assert 0 < samples <= most + 4 * most**0.5
