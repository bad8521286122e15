"""--replay of many kernels in one pause: those of a CUDA graph, and a whole step on a full GPU."""

import re

import pytest

from hpcenergy.model.recording import OF_ITS_COPIES, OF_THE_KERNEL
from support.cuda import MEMORY, FakeCuda, outcomes, repeated, replays
from support.jobs import ROOT
from support.traced_jobs import warning

#: The second faults unless the first has run exactly once since the third.
STEP = """
def step():
    gpu.launch("adds to the data", 6e-4), gpu.launch("needs the data", 4e-4)
    gpu.launch("clears the data", 2e-4)
"""
NAMES = ["adds to the data", "needs the data", "clears the data"]
CAPTURED = f"{STEP}\ngpu.begin_capture(), step()\ngraph = gpu.end_capture()\n"
NESTED = """
gpu.begin_capture(), gpu.launch("needs the data", 4e-4)
child = gpu.end_capture()
gpu.begin_capture(), gpu.launch("adds to the data", 6e-4)
gpu.add_node("child", child), gpu.launch("clears the data", 2e-4)
graph = gpu.end_capture()
"""
UPDATED = f"""{CAPTURED}
graph, later = gpu.graph_of("it faults", "it faults", "it faults"), graph
gpu.driver.fake_update(graph, later)
"""
NODES_SET = """
graph = gpu.graph_of("it faults", "it faults", "it faults", "adds to the data again", "it faults")
gpu.set_kernel(graph, 0, "adds to the data", 6e-4)
gpu.set_kernel(graph, 1, "needs the data", 4e-4, as_any_node=True)
gpu.set_kernel(graph, 4, "clears the data", 2e-4)
gpu.driver.fake_disable(graph, 2), gpu.driver.fake_disable(graph, 3)
"""
ALLOCATING = f"""{STEP}
gpu.variable("buffer").value = -4000
gpu.begin_capture(), gpu.add_node("allocate"), step(), gpu.add_node("free")
graph = gpu.end_capture()
"""
SAVES = "gpu.variable('checkpoints').value"


def record(shell, first, step, seconds, *options, **more):
    """The script tells how many kernels too many the GPU's memory holds, and how often it was saved."""
    script = f"{first}\nsteps = gpu.loop(lambda: {step}, {seconds})\ntell([{MEMORY} - 3 * steps, {SAVES}])"
    return FakeCuda(shell).record(script, ["--replay", *options], **more)


def is_one_pause(traced):
    found = replays(traced)
    return [one.end_ns for one in found[:-1]] == [one.begin_ns for one in found[1:]]


@pytest.mark.parametrize(
    "first",
    [CAPTURED, NESTED, UPDATED, NODES_SET, ALLOCATING],
    ids=["captured", "nested", "updated", "set", "allocating"],
)
def test_each_kernel_of_a_graph_is_replayed_on_the_data_that_it_meets(shell, first):
    traced = record(shell, first, "gpu.replay(graph)", 2)
    assert (repeated(traced), traced.told, is_one_pause(traced)) == (NAMES, [[0, 1]], True)
    assert len(set(traced.counts().values())) == 1
    facts = shell.summary()["replay"]
    assert (facts["accepted"], facts["replayed_fraction"]) == (3, pytest.approx(1))


def test_a_graph_that_is_made_anew_for_each_launch_is_replayed(shell):
    traced = record(shell, STEP, "[gpu.begin_capture(), step(), gpu.replay(gpu.end_capture())]", 2)
    assert (repeated(traced), traced.told) == (NAMES, [[0, 1]])


def test_a_graph_s_memsets_and_copies_are_replayed_but_it_writes_nothing_to_the_host(shell):
    first = """
gpu.begin_capture()
gpu.clear_counter(), gpu.launch("finds no work", 6e-4), gpu.transfer("within", 4e-4)
gpu.transfer("from", 3e-4), gpu.transfer("fill", 2e-4)
graph = gpu.end_capture()
"""
    traced = record(shell, first, "gpu.replay(graph)", 2)
    assert repeated(traced)[:3] == ["finds no work", "(copy within GPU)", "(memset)"]
    assert shell.summary()["replay"]["accepted"] == 3


@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize("name", ["makes its array fade", "fits in the cache"])
def test_copies_between_the_repeats_keep_a_kernel_s_data_as_in_the_program(shell, name, is_graph):
    first = (
        f"step = lambda: list(map(gpu.launch, ['fills the array', {name!r}, 'last'], [1e-6, 6e-4, 1e-6]))\n"
    )
    first += "gpu.begin_capture(), step()\ngraph = gpu.end_capture()\n" * is_graph
    first += "import atexit\natexit.register(lambda: tell(gpu.variable('allocations').value))"
    traced = record(shell, first, "gpu.replay(graph)" if is_graph else "step()", 1.5)
    [replay] = [one for one in replays(traced) if one.outcome != "disturbed"]
    roles = [(one.role, one.call_ns) for one in replay.stretches if one.calls]
    assert (replay.symbol, roles) == (name, [(OF_THE_KERNEL, 600_000), (OF_ITS_COPIES, 0)])
    assert (traced.told[0][0], traced.told[1], shell.summary()["replay"]["accepted"]) == (0, 0, 1)


def test_a_kernel_whose_data_fades_gets_no_power_if_there_is_no_room_to_renew_it(shell):
    shell.env["FAKE_CUDA_HAS_NO_MEMORY"] = "1"
    record(shell, "", "[gpu.launch('fills the array'), gpu.launch('makes its array fade', 6e-4)]", 1.5)
    facts = shell.summary()["replay"]
    assert (facts["accepted"], "zeros or infinities" in facts["rejected"][0]["reason"]) == (0, True)


def test_a_graph_that_we_cannot_take_apart_is_only_traced(shell):
    traced = record(shell, "graph = gpu.while_loop('it faults', 3e-4, 3)", "gpu.replay(graph)", 1.5)
    assert (outcomes(traced), traced.told) == ([], [[0, 0]])


@pytest.mark.parametrize("is_full", [False, True])
def test_a_kernel_of_a_step_that_faults_is_named_and_can_be_skipped(shell, is_full):
    first = "step = lambda: list(map(gpu.launch, ['large', 'it faults', 'small'], [6e-4, 3e-4, 2e-4]))\n"
    first += "gpu.fill_the_card()" if is_full else "gpu.begin_capture(), step()\ngraph = gpu.end_capture()"
    step = "step()" if is_full else "gpu.replay(graph)"
    traced = record(shell, first, step, 4, status=1)
    assert (outcomes(traced), traced.told) == ([("it faults", "faulted")], [])
    assert "--replay-skip 'it faults'" in traced.stderr

    traced = record(shell, first, step, 4, "--replay-skip", "it faults")
    assert outcomes(traced) == [("large", "repeated"), ("it faults", "skipped"), ("small", "repeated")]
    assert traced.told == [[0, 1]]


@pytest.mark.parametrize(
    ("first", "step"),
    [
        (STEP, "[gpu.transfer('to'), step(), gpu.transfer('from')]"),
        # The step is two turns long, as it takes turns with two buffers.
        (f"{STEP}\nbuffer = gpu.variable('buffer')", "[step(), setattr(buffer, 'value', 1 - buffer.value)]"),
        (
            "graph = gpu.graph_of('needs the data', seconds=4e-4)",
            "[gpu.launch('adds to the data', 6e-4), gpu.replay(graph), gpu.launch('clears the data', 2e-4)]",
        ),
    ],
    ids=["copies", "two buffers", "a graph"],
)
def test_one_save_of_a_full_gpu_serves_a_whole_step(shell, first, step):
    traced = record(shell, f"{first}\ngpu.fill_the_card()", step, 4)
    assert (repeated(traced), traced.told, is_one_pause(traced)) == (NAMES, [[0, 1]], True)
    assert shell.summary()["replay"]["replayed_fraction"] == pytest.approx(1)


def test_a_step_whose_temporaries_move_is_run_again_from_where_none_is_in_use(shell):
    """The data is the temporary. Anywhere else, the kernels would need it from a place that it has left."""
    first = f"{STEP}\nimport random\ngpu.fill_the_card()\nbuffer = gpu.variable('buffer')"
    traced = record(shell, first, "[step(), setattr(buffer, 'value', random.randrange(10**6))]", 4)
    assert (repeated(traced), traced.told, is_one_pause(traced)) == (NAMES, [[0, 1]], True)
    before = traced.rank.gpu_calls[traced.rank.gpu_calls["time_ns"] < replays(traced)[0].begin_ns]
    assert traced.names(before)[-1] == NAMES[-1]


@pytest.mark.parametrize(
    "change",
    ["gpu.tell_of_memory('free')", "setattr(buffer := gpu.variable('buffer'), 'value', buffer.value + 1)"],
)
def test_a_step_that_frees_memory_or_moves_on_to_other_memory_is_not_run_again(shell, change):
    traced = record(shell, f"{STEP}\ngpu.fill_the_card()", f"[step(), {change}]", 9)
    [(surplus, saves)] = traced.told
    assert (repeated(traced)[0], surplus, saves) == (NAMES[0], 0, len(replays(traced)))
    assert traced.stderr.count("no step repeats on the same memory") == 1
    assert "fills under half" in warning(shell.summary(), "not_replayed")


def test_a_copy_that_the_job_has_no_memory_for_gives_one_line_and_a_plain_trace(shell):
    shell.env["SLURM_MEM_PER_NODE"] = "1000"
    traced = record(shell, f"{STEP}\ngpu.variable('used_megabytes').value = 80_000", "step()", 3, "-q")
    [line] = traced.stderr.splitlines()
    assert re.search(
        r"no kernel is replayed: .* needs 82 GiB of the host's, and the job has only \d+ GiB left", line
    )
    assert (repeated(traced), traced.told) == ([], [[0, 0]])
    assert "Ask for more of the host's memory" in warning(shell.summary(), "not_replayed")


def test_nothing_is_saved_if_the_driver_does_not_tell_how_full_the_gpu_is(shell):
    traced = record(shell, f"{STEP}\ngpu.variable('used_megabytes').value = -1", "step()", 3, "-q")
    assert (repeated(traced), traced.told) == ([], [[0, 0]])
    assert "could not save the GPU's memory" in traced.stderr


_GIB = 1 << 30
_V1, _V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
_JOB_V2 = {
    "proc/self/cgroup": "0::/job/step/task\n",
    f"{_V2}job/step/task/memory.max": "max\n",
    f"{_V2}job/memory.max": 40 * _GIB,
    f"{_V2}job/memory.current": 30 * _GIB,
    f"{_V2}job/memory.stat": f"active_file 5\ninactive_file {8 * _GIB}\n",
}


@pytest.mark.parametrize(
    ("files", "variables", "gibibytes"),
    [
        ({}, {}, 90),
        (_JOB_V2, {}, 18),
        (_JOB_V2, {"SLURM_MEM_PER_NODE": "40960"}, 18),
        (_JOB_V2 | {f"{_V2}job/step/memory.high": 7 * _GIB}, {}, 7),
        (_JOB_V2 | {f"{_V2}job/memory.current": 50 * _GIB}, {}, 0),
        # In a container, the job's group is at the top.
        ({"proc/self/cgroup": "0::/\n", f"{_V2}memory.max": 4 * _GIB}, {}, 4),
        (
            {
                "proc/self/cgroup": "5:cpuset:/other\n4:memory:/slurm/job\n0::/\n",
                f"{_V1}memory.limit_in_bytes": 2**63 - 4096,
                f"{_V1}slurm/job/memory.limit_in_bytes": 20 * _GIB,
                f"{_V1}slurm/job/memory.usage_in_bytes": 9 * _GIB,
                f"{_V1}slurm/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {_GIB}\n",
            },
            {},
            12,
        ),
        ({}, {"SLURM_MEM_PER_NODE": "40960"}, 30),
        ({}, {"SLURM_MEM_PER_NODE": "0"}, 90),
        ({}, {"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "8"}, 6),
    ],
)
def test_the_host_s_free_memory_is_within_every_limit_of_the_job(shell, files, variables, gibibytes):
    meminfo = f"MemTotal:  {100 << 20} kB\nMemFree: 5 kB\nMemAvailable:   {90 << 20} kB\n"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (shell.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (shell.folder / name).write_text(str(text))
    shell.env |= variables
    sources = ROOT / "launch/hook/replay/host_memory.c", ROOT / "launch/common/process.c"
    program = shell.compile("free_host_bytes.c", "-D_GNU_SOURCE", *sources)
    assert int(shell.run(program, shell.folder).stdout) == gibibytes * _GIB
