"""Regions and work from C, C++ and Python, and how the hook enters a program."""

import inspect
import re
import sys
import textwrap

import pytest

import hpcenergy
from hpcenergy.system.installation import native_path
from support.jobs import INCLUDE, PROGRAMS, Shell, assert_adds_up, calls, codes, need, need_program, regions

STRICT = ["-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror", INCLUDE]
BUILDS = {
    "c89": ["cc", "-std=c89", "-fPIE", "-pie"],
    "c11-no-pie": ["cc", "-std=c11", "-O2", "-no-pie", "-fno-pic"],
    "c++": ["c++", "-x", "c++", "-std=c++11", "-O2", "-Wold-style-cast"],
    "c++-no-pie": ["c++", "-x", "c++", "-std=c++98", "-no-pie", "-fno-pic"],
}


@pytest.fixture(scope="module")
def extremes(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("header")).compile("header_extremes.c", "-pthread")


def build_header_user(shell, compiler, *flags):
    shell.run(need_program(compiler), *flags, *STRICT, PROGRAMS / "header_user.c", "-o", "user")
    return "./user"


def need_static_libc(shell):
    need("/" in shell.run("cc", "-print-file-name=libc.a").stdout, "a static libc")


def python(code):
    return [sys.executable, "-W", "error", "-c", "from hpcenergy import *\n" + textwrap.dedent(code)]


@pytest.mark.parametrize("build", BUILDS)
def test_header_records_regions_and_work_with_nothing_linked(shell, build):
    program = build_header_user(shell, *BUILDS[build])
    assert shell.hpcenergy("run", "--", program).stdout == "done\n"
    summary = shell.summary()
    assert calls(summary) == {"solve": 1, "solve/step": 3}
    assert summary["efficiency"]["work"] == 7.5


@pytest.mark.parametrize("env", [{}, {"HPCENERGY_HOOK": "./missing.so"}], ids=["plain", "hook-gone"])
def test_header_does_nothing_when_not_profiled(shell, env):
    result = shell.run(build_header_user(shell, "cc"), env=env)
    assert (result.stdout, result.stderr) == ("done\n", "")
    assert [path.name for path in shell.folder.iterdir()] == ["user"]


def test_header_compiles_where_there_is_no_hook(shell):
    assert shell.run(build_header_user(shell, "cc", "-U__linux__")).stdout == "done\n"


def test_static_program_runs_and_has_no_regions(shell):
    need_static_libc(shell)
    assert shell.hpcenergy("run", "--", build_header_user(shell, "cc", "-static")).stdout == "done\n"
    assert "no_events" in codes(shell.summary())


@pytest.mark.parametrize("flag", ["-fPIC", "-fno-pic"])
def test_header_leaves_the_programs_own_dlopen_strong(shell, flag):
    # The linker would drop libdl, or leave dlopen out of a static program, if the call were weak.
    source = '#include <hpcenergy.h>\nvoid *f(void) { hpcenergy_pop(); return dlopen("x", RTLD_NOW); }'
    shell.run("cc", INCLUDE, flag, "-c", "-x", "c", "-", "-o", "own.o", input=source)
    symbols = shell.run(need_program("nm"), "own.o").stdout
    assert " U dlopen\n" in symbols
    assert " w dlsym\n" in symbols


def test_hook_needs_no_glibc_newer_than_2_17(shell):
    needs = shell.run(need_program("readelf"), "--version-info", native_path("libhpcenergy.so")).stdout
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 17


def test_users_preload_keeps_its_place(shell):
    result = shell.hpcenergy("run", "--", "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
    assert re.fullmatch(r"libm\.so\.6:\S*/libhpcenergy\.so\n", result.stdout)


def test_header_needs_no_preloading(shell):
    summary = shell.record("--no-preload", "run", "--", build_header_user(shell, "cc", "-ldl"))
    assert calls(summary) == {"solve": 1, "solve/step": 3}


def test_every_call_of_many_threads_counts(shell, extremes):
    summary = shell.record("run", "--", extremes, "threads")
    assert calls(summary) == {"thread": 1280, "thread/task": 25_600}
    assert summary["efficiency"]["work"] == 25_600
    assert_adds_up(summary)


def test_any_label_is_kept_whole(shell, extremes):
    huge = "x" * (2**20 - 1)
    expected = {huge + "x": 1, huge + "y": 1, "": 2, "caf\\xe9": 1, "café": 1, "two\nlines %s": 1}
    assert calls(shell.record("run", "--", extremes, "labels")) == expected
    assert max(map(len, shell.hpcenergy("summarize", "job.h5").stdout.splitlines())) <= 80


def test_regions_nested_too_deep_count_as_their_parent(shell, extremes):
    summary = shell.record("run", "--", extremes, "deep")
    assert calls(summary) == {"/".join("r" * depth): 1 for depth in range(1, 129)} | {"after": 1}
    assert "limit" in codes(summary)
    assert "unbalanced" not in codes(summary)


def test_labels_past_the_limit_share_one_region(shell, extremes):
    summary = shell.record("run", "--", extremes, "distinct")
    assert calls(summary)["(other regions)"] == 5
    assert sum(calls(summary).values()) == 20
    assert "limit" in codes(summary)


def test_forked_child_has_its_own_regions_and_adds_its_work(shell, extremes):
    summary = shell.record("run", "--", extremes, "fork")
    assert calls(summary) == {"parent": 1, "child": 1}
    assert summary["efficiency"]["work"] == 3
    assert not codes(summary) & {"unbalanced", "unclosed"}


def test_python_regions_nest_as_blocks_and_decorators(shell):
    program = python("""
        import sys, threading

        @region("down")
        def down(n):
            add_work(1.5)
            return n and down(n - 1) + 1

        with region("main"):
            assert down(1) == 1
            thread = threading.Thread(target=down, args=[0])
            thread.start()
            thread.join()
        with region("nul\\0 \\udce9"):
            assert not {"numpy", "h5py", "mpi4py"} & set(sys.modules)
    """)
    assert shell.run(*program).stderr == ""
    summary = shell.record("run", "--", *program)
    assert calls(summary) == {"main": 1, "main/down": 1, "main/down/down": 1, "down": 1, r"nul\x00 \udce9": 1}
    assert summary["efficiency"]["work"] == 4.5


def test_exceptions_pass_through_and_close_python_regions(shell):
    program = python("""
        def fail_on(call):
            answers = iter(range(call - 1, -1, -1))
            return lambda: 1 / next(answers)

        for name, sync in ("body", False), ("entry", fail_on(1)), ("exit", fail_on(2)):
            try:
                with region(name, sync=sync):
                    assert name == "exit"
            except Exception as error:
                print(type(error).__name__)
    """)
    output = shell.hpcenergy("run", "--", *program).stdout
    assert output.split() == ["AssertionError", "ZeroDivisionError", "ZeroDivisionError"]
    summary = shell.summary()
    assert calls(summary) == {"body": 1, "exit": 1}
    assert not codes(summary) & {"unbalanced", "unclosed"}


def test_sync_function_waits_at_both_edges_and_only_when_fencing(shell):
    program = python("""
        import time

        with region("gpu", sync=lambda: (print("wait"), time.sleep(0.1))):
            print("launch")
    """)
    assert shell.run(*program).stdout == "launch\n"
    assert shell.hpcenergy("--fence", "never", "run", "--", *program).stdout == "launch\n"
    assert shell.hpcenergy("run", "--", *program).stdout == "wait\nlaunch\nwait\n"
    assert regions(shell.summary())["gpu"]["seconds"] >= 0.1


def test_decorated_generator_is_in_its_regions_only_while_it_runs(shell):
    program = python("""
        @region("produce")
        def produce():
            with region("held"):
                yield 1
                with region("work"):
                    pass

        for _ in produce():
            with region("consume"):
                pass
    """)
    summary = shell.record("run", "--", *program)
    assert calls(summary) == {"produce": 2, "produce/held": 2, "produce/held/work": 1, "consume": 1}
    assert not codes(summary) & {"unbalanced", "unclosed"}


def test_interleaved_coroutines_keep_their_own_regions(shell):
    program = python("""
        import asyncio

        async def task(name):
            with region(name):
                await asyncio.sleep(0)
            return name

        async def main():
            print(*await asyncio.gather(region("a")(task)("x"), region("b")(task)("y")))

        asyncio.run(main())
    """)
    assert shell.hpcenergy("run", "--", *program).stdout == "x y\n"
    assert calls(shell.summary()) == {"a": 2, "a/x": 2, "b": 2, "b/y": 2}


def test_with_blocks_in_tasks_and_generators_keep_their_own_time(shell):
    program = python("""
        import asyncio, contextlib, time

        @contextlib.contextmanager
        def timed(name):
            with region(name):
                yield

        async def task(name, wait, busy):
            with timed(name):
                await asyncio.sleep(wait)
                time.sleep(busy)
                add_work(busy)

        async def main():
            with region("alone"):
                await asyncio.sleep(0.1)
            with region("both"):
                await asyncio.gather(task("fetch", 0.01, 0.05), task("compute", 0.3, 0.1))

        def batches():
            with region("load"), region("read"):
                for _ in range(2):
                    time.sleep(0.03)
                    yield

        with region("main"):
            asyncio.run(main())
        for _ in batches():
            with timed("train"), region("step"):
                time.sleep(0.15)
    """)
    summary = shell.record("run", "--", *program)
    least = {
        "main": 0.5,
        "main/alone": 0.1,
        "main/both": 0.4,
        "main/both/fetch": 0.05,
        "main/both/compute": 0.1,
    }
    least |= {"load": 0.06, "load/read": 0.06, "train": 0.3, "train/step": 0.3}
    found = regions(summary)
    assert found.keys() == least.keys()
    assert all(seconds <= found[path]["seconds"] < seconds + 0.2 for path, seconds in least.items())
    assert [found[f"main/both/{name}"]["work"] for name in ("fetch", "compute")] == [0.05, 0.1]
    assert not codes(summary) & {"unbalanced", "unclosed"}


def test_decorated_generator_still_sends_throws_returns_and_closes():
    closed = []

    @hpcenergy.region("echo")
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            return "caught"
        finally:
            closed.append(True)

    assert inspect.isgeneratorfunction(echo)
    assert echo.__name__ == "echo"
    thrown, dropped = echo(), echo()
    assert [next(thrown), thrown.send(5), next(dropped)] == ["ready", 5, "ready"]
    with pytest.raises(StopIteration, match="caught"):
        thrown.throw(KeyError())
    dropped.close()
    assert closed == [True, True]


def test_decorator_without_a_name_is_refused():
    with pytest.raises(TypeError, match="needs a name"):
        hpcenergy.region(print)


def test_decorating_an_async_generator_is_refused():
    async def stream():
        yield

    with pytest.raises(TypeError, match="async generator"):
        hpcenergy.region("stream")(stream)
