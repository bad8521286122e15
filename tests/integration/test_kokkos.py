"""Kokkos programs under the hook: Debian's 3.4, a third-party modern one, and a stand-in for a GPU."""

import importlib.util
import sys
from collections import Counter
from pathlib import Path

import pytest

import hpcenergy
from hpcenergy.store.job_file.reader import JobFile
from support.jobs import (
    HPCENERGY,
    PROGRAMS,
    ROOT,
    Shell,
    assert_adds_up,
    calls,
    codes,
    need,
    need_program,
    regions,
)

KERNELS = {"parallel_for", "parallel_reduce", "parallel_scan"}
VARIABLES = ["KOKKOS_TOOLS_LIBS", "KOKKOS_PROFILE_LIBRARY"]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("kokkos"))


def build_on_old_kokkos(shell, source, *flags, compiler="c++"):
    need(Path("/usr/include/trilinos/Kokkos_Core.hpp").exists(), "libtrilinos-kokkos-dev")
    kokkos = ["-std=c++14", "-isystem", "/usr/include/trilinos", "-ltrilinos_kokkoscore", "-ldl", "-pthread"]
    return shell.compile(source, *kokkos, *flags, compiler=need_program(compiler))


@pytest.fixture(scope="module")
def old(builder):
    return build_on_old_kokkos(builder, "kokkos_events.cpp")


@pytest.fixture(scope="module")
def logger(builder):
    return builder.compile("kokkos_logger.c", "-shared", "-fPIC")


@pytest.fixture(scope="module")
def device(builder):
    return builder.compile("kokkos_device.c", "-ldl", "-pthread")


@pytest.fixture
def modern(shell):
    need(importlib.util.find_spec("peclet"), "peclet-flow")
    # One thread makes the sums, and so the solver's iterations, the same in every run.
    shell.env |= {"OMP_NUM_THREADS": "1", "OMP_PROC_BIND": "false"}
    return [sys.executable, PROGRAMS / "peclet_channel.py"]


def take_log(shell):
    path = shell.folder / "tool.log"
    events = [tuple(line.split("\t")) for line in path.read_text().splitlines()]
    path.unlink()
    return events


def emitted(log, kinds):
    """Calls by kind and path, as the independent tool saw them."""
    counts, stack = Counter(), []
    for event, label in log:
        edge, _, kind = event.partition("_")
        if kind in kinds and edge == "begin":
            stack.append(label)
            counts[(kind, *stack)] += 1
        elif kind in kinds:
            stack.pop()
    return counts


def recorded(summary):
    return {(r["kind"], *r["path"]): r["calls"] for r in summary["regions"] if r["kind"] != "section"}


def assert_counts_match(shell, log, options, program):
    kernels = emitted(log, KERNELS).total()
    assert kernels > 0
    assert emitted(log, {"region"})
    for more, kinds in ([], {"region"}), (["--kernels"], {"region", "deep_copy", *KERNELS}):
        summary = shell.record(*options, *more, "run", "--", *program)
        assert recorded(summary) == emitted(log, kinds)
        assert summary["job"]["kernels"] == kernels
        assert not codes(summary) & {"no_events", "kernels_only", "unbalanced", "unclosed"}
        assert_adds_up(summary)


def test_old_kokkos_gives_the_counts_that_it_emits(shell, old, logger):
    shell.run(old, "all", env={"KOKKOS_PROFILE_LIBRARY": logger})
    log = take_log(shell)
    assert {"begin_deep_copy", *(f"begin_{kind}" for kind in KERNELS)} <= {event for event, _ in log}
    assert_counts_match(shell, log, [], [old, "all"])


def test_modern_kokkos_gives_the_counts_that_it_emits(shell, modern, logger):
    shell.run(*modern, env={"KOKKOS_TOOLS_LIBS": logger})
    assert_counts_match(shell, take_log(shell), [], modern)


def test_modern_kokkos_prints_what_it_prints_alone(shell, modern):
    bare = shell.run(*modern)
    profiled = shell.hpcenergy("--quiet", "run", "--", *modern)
    assert (profiled.stdout, profiled.stderr) == (bare.stdout, bare.stderr)


OWN_TOOL = """
#include <Kokkos_Core.hpp>
int main(int count, char **words) {
    Kokkos::InitArguments arguments;
    std::string how = words[1];
    if (how == "callback")
        Kokkos::Tools::Experimental::set_push_region_callback([](const char *name) { puts(name); });
    if (how == "code")
        arguments.tool_lib = words[2];
    how == "line" ? Kokkos::initialize(count, words) : Kokkos::initialize(arguments);
    Kokkos::Profiling::pushRegion("solve");
    Kokkos::Profiling::popRegion();
    Kokkos::finalize();
}
"""


def test_old_kokkos_with_a_tool_of_its_own_runs_as_without_us_and_gets_a_hint(shell, logger):
    (shell.folder / "own.cpp").write_text(OWN_TOOL)
    program = build_on_old_kokkos(shell, shell.folder / "own.cpp")
    assert calls(shell.record("run", program, "none")) == {"solve": 1}
    for words in (["callback"], ["code", logger], ["line", f"--kokkos-tools-library={logger}"]):
        outcomes = []
        for wrapper in ([], [HPCENERGY, "run", "--"]):
            result = shell.run(*wrapper, program, *words)
            outcomes.append(take_log(shell) if words[1:] else result.stdout)
        assert outcomes[0] == outcomes[1]
        assert outcomes[0]
        assert "--old-kokkos" in result.stderr


def test_no_other_program_gets_that_hint(shell, old, modern):
    for words in (["run", "sleep", 0], ["run", *modern], ["run", old, "all"]):
        assert "--old-kokkos" not in shell.hpcenergy(*words).stderr


def test_kernels_without_regions_get_a_hint(shell, old):
    assert "--kernels" in shell.hpcenergy("--old-kokkos", "run", "--", old, "kernels").stderr
    summary = shell.summary()
    assert "kernels_only" in codes(summary)
    assert summary["regions"] == []


def test_heat_example_gives_its_counts_and_work_on_two_ranks(shell, mpirun):
    cells, steps = 32, 7
    compiler = "mpicxx." + mpirun[0].partition(".")[2]
    source = ROOT / "examples/kokkos/heat.cpp"
    heat = build_on_old_kokkos(shell, source, "-DOMPI_SKIP_MPICXX", compiler=compiler)
    result = shell.hpcenergy("--kernels", *mpirun, "-n", 2, heat, cells, steps)
    assert "2 rank(s)" in result.stdout
    summary = shell.summary()
    kinds = Counter()
    for region in summary["regions"]:
        kinds["kernel" if region["kind"] in KERNELS else region["kind"]] += region["calls"] / 2
    assert kinds == {"kernel": 3 * steps + 2, "region": 2 * steps + 3, "deep_copy": 2 * steps}
    assert summary["efficiency"]["work"] == cells**2 * steps
    assert_adds_up(summary)


def test_sections_overlap_and_cross_threads(shell, old):
    summary = shell.record("--old-kokkos", "run", "--", old, "all")
    assert calls(summary) == {"outer": 1, "outer/inner": 2, "first": 3, "second": 2}
    assert regions(summary)["first"]["kind"] == "section"
    timeline = hpcenergy.load(shell.folder / "job.h5").calls()
    first, second = (list(timeline["path"]).index(name) for name in ("first", "second"))
    begin, end = timeline["begin_ns"], timeline["end_ns"]
    assert begin[first] < begin[second] < end[first] < end[second]


def test_unbalanced_regions_are_reported_and_spoil_no_others(shell, old):
    mpiexec = [need_program("mpiexec.mpich"), "-iface", "lo", "-n", 2]
    summary = shell.record("--old-kokkos", *mpiexec, old, "unbalanced")
    found = {path: (r["calls"], r["ranks"], r["unclosed"]) for path, r in regions(summary).items()}
    assert found == {"A": (2, 2, 0), "B": (2, 2, 2), "C": (1, 1, 0)}
    assert {"unbalanced", "unclosed"} <= codes(summary)
    assert_adds_up(summary)


def test_old_variable_keeps_the_users_tool_and_needs_no_option(shell, old, logger):
    shell.env["KOKKOS_PROFILE_LIBRARY"] = logger
    shell.run(old, "all")
    bare = take_log(shell)
    assert {("stop", "501"), ("event", "half way")} <= set(bare)
    summary = shell.record("--kernels", "run", "--", old, "all")
    assert take_log(shell) == bare
    assert calls(summary)["second"] == 2


@pytest.mark.parametrize("variable", VARIABLES)
def test_users_tool_gets_every_event_of_modern_kokkos(shell, modern, logger, variable):
    shell.env[variable] = logger
    bare = shell.run(*modern)
    log = take_log(shell)
    assert shell.hpcenergy("--quiet", "run", "--", *modern).stderr == bare.stderr
    assert take_log(shell) == log
    assert recorded(shell.summary()) == emitted(log, {"region"})


@pytest.mark.parametrize(
    "setting",
    [
        'KOKKOS_TOOLS_LIBS="$TOOL"',
        'KOKKOS_PROFILE_LIBRARY="$TOOL"',
        'KOKKOS_TOOLS_LIBS="$KOKKOS_TOOLS_LIBS;$TOOL"',
    ],
    ids=["new", "old", "appended"],
)
def test_tool_set_by_a_binding_script_gets_every_event(shell, old, logger, setting):
    shell.run(old, "all", env={"KOKKOS_PROFILE_LIBRARY": logger})
    bare = take_log(shell)
    # Through a second bash, which replaces getenv and setenv with its own.
    script = ["bash", "-c", f"""export {setting}; exec bash -c 'exec "$@"' inner "$@" """, "outer"]
    summary = shell.record("--old-kokkos", "run", "--", *script, old, "all", env={"TOOL": logger})
    assert take_log(shell) == bare
    assert calls(summary)["outer/inner"] == 2


def test_users_tool_that_does_not_load_is_reported_and_the_job_goes_on(shell, old):
    result = shell.hpcenergy("run", "--", old, "all", env={"KOKKOS_PROFILE_LIBRARY": "./missing.so"})
    assert "missing.so" in result.stderr
    assert calls(shell.summary())["outer"] == 1


def test_kokkos_needs_no_preloading(shell, old):
    script = ["sh", "-c", 'echo "${LD_PRELOAD-unset}"; exec "$0" all', old]
    assert shell.hpcenergy("--no-preload", "--old-kokkos", "run", "--", *script).stdout == "unset\n"
    assert calls(shell.summary())["outer/inner"] == 2


def test_under_sync_a_region_that_only_launches_a_kernel_lasts_as_long_as_it(shell, device):
    summary = shell.record("--sync", "run", "--", device, "async")
    assert regions(summary)["launch"]["seconds"] >= 1
    assert summary["job"]["fences"] == 2
    assert summary["job"]["fence_seconds"] >= 1


@pytest.mark.parametrize("options", [[], ["--sync", "--fence", "never"]])
def test_unless_a_fence_is_asked_for_the_kernel_is_left_running(shell, device, options):
    assert shell.hpcenergy(*options, "run", "--", device, "async").stdout == "1\n"
    assert shell.summary()["job"]["fences"] == 0


def test_device_that_kokkos_uses_is_recorded(shell, device):
    shell.hpcenergy("run", "--", device, "frequent")
    file = JobFile(str(shell.folder / "job.h5"))
    (rank,) = file.node(file.hosts[0]).ranks
    assert rank.notes["kokkos_device"] == ["cuda:3"]


@pytest.mark.parametrize(("mode", "fences"), [("auto", range(2, 20_000)), ("always", [40_000])])
def test_only_fence_auto_backs_off_and_only_for_frequent_regions(shell, device, mode, fences):
    output = shell.hpcenergy("--sync", "--fence", mode, "run", "--", device, "frequent").stdout
    in_frequent, in_rare = map(int, output.split())
    assert in_frequent in fences
    assert in_rare == 8
    summary = shell.summary()
    assert calls(summary) == {"frequent": 20_000, "rare": 4}
    assert summary["job"]["fences"] == in_frequent + in_rare


@pytest.mark.parametrize(("options", "fences_after"), [([], 2), (["--kernels"], 4)])
def test_nothing_inside_a_host_kernel_is_fenced(shell, device, options, fences_after):
    result = shell.hpcenergy("--fence", "always", *options, "run", "--", device, "nested")
    assert int(result.stdout) == fences_after
    assert sum(n for path, n in calls(shell.summary()).items() if path.endswith("inside")) == 2


def test_spaced_pauses_after_each_kernel_and_flags_the_run(shell, old):
    plain = shell.record("--old-kokkos", "--kernels", "run", "--", old, "all")
    spaced = shell.record("--old-kokkos", "--kernels", "--spaced", "--work", 1000, "run", "--", old, "all")
    pauses = [region for region in spaced["regions"] if region["kind"] == "pause"]
    assert {path: n for path, n in calls(spaced).items() if "(pause)" not in path} == calls(plain)
    assert sum(region["seconds"] for region in pauses) >= 0.01 * sum(region["calls"] for region in pauses) > 0
    kernels = [region["path"] for region in spaced["regions"] if region["kind"] not in ("region", "pause")]
    assert not any(region["path"][:-1] in kernels for region in pauses)
    assert (spaced["job"]["perturbed"], spaced["efficiency"], plain["job"]["perturbed"]) == (
        True,
        None,
        False,
    )
    assert "perturbed" in codes(spaced)


def test_spaced_needs_kernels(shell):
    assert "add --kernels" in shell.refused("--spaced", "run", "--", "true")
