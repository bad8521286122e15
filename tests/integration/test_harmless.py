"""A job under hpcenergy gets and gives what it does in the same launch without it."""

import json
import os
import re
import resource
import shutil
import signal
import sys

import pytest

from support.jobs import HPCENERGY, OUR_VARIABLES, PROGRAMS, calls, need, need_program, wait_until
from support.processes import Job

RANK = "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}"
FORMS = {
    "run": [HPCENERGY, "-q", "run", "--"],
    "exec": [HPCENERGY, "--spool", "spool", "exec", "--"],
}


def same(shell, *line, wrapper=(HPCENERGY, "-q"), **options):
    """Launch bare and wrapped, compare, and return the wrapped result."""
    bare = shell.run(*line, status=None, **options)
    wrapped = shell.run(*wrapper, *line, status=bare.returncode, **options)
    assert wrapped.stdout == bare.stdout
    return wrapped


def same_alone(shell, *line, **options):
    return same(shell, *line, wrapper=FORMS["run"], **options)


def wait_for(name):
    return f"n=0; until [ -e {name} ]; do sleep 0.02; [ $((n += 1)) -lt 3000 ] || exit 99; done"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("end", "status"),
    [("exit 255", 255), ("kill -KILL $$", -9), ("kill -TERM $$", -15), ("kill -PIPE $$", -13)],
)
def test_a_programs_exit_code_or_fatal_signal_is_ours(shell, form, end, status):
    assert same(shell, "sh", "-c", end, wrapper=FORMS[form]).returncode == status


@pytest.mark.parametrize("end", ["exit 3", "kill -SEGV $$"])
def test_a_launcher_reports_a_failed_rank_with_the_same_status(shell, launcher, end):
    line = [*launcher, "-n", 1, "sh", "-c", f"ulimit -c 0; {end}"]
    status = shell.run(*line, status=None).returncode
    assert status != 0
    assert shell.record(*line, status=status)["job"]["exit_code"] == status


def test_stdin_reaches_rank_0_and_stdout_keeps_every_byte(shell, launcher):
    data = bytes(range(256)).replace(b"\n", b"") * 100 + b"no newline"
    line = [*launcher, "-n", 2, "sh", "-c", f"[ {RANK} != 0 ] || cat"]
    assert same(shell, *line, wrapper=[HPCENERGY], input=data, text=False).stdout == data


def test_a_script_s_launcher_has_its_stdin_stdout_and_status_and_nothing_is_left(shell, launcher):
    data = bytes(range(256)) * 100
    line = ["sh", "-c", '"$@"; exit $(($? + 1))', "sh", *launcher, "-n", 1, "sh", "-c", "cat; exit 3"]
    result = same_alone(shell, *line, input=data, text=False)
    assert (result.returncode, result.stdout) == (4, data)
    assert [step["ranks"] for step in shell.summary()["steps"]] == [1]
    assert os.listdir(shell.folder) == ["job.h5"]
    wait_until(lambda: not Job(shell).naming_the_spool())


def unusual_caller():
    os.umask(0o027)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))
    os.dup2(2, 37)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})


def daemon():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.close(0)
    os.close(2)


def signalfd_user():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def inherited(shell, *line, caller=None):
    """What the program inherited: all but its variables, and those."""
    env = {"LANG": "C", "LC_ALL": "", "BASH_FUNC_module%%": "() { :; }", "EMPTY": "", "ODD": "a=b \udcff"}
    words = [shell.folder / "process_state", "", "two words", "--", "\udcff"]
    shell.run(*line, *words, env=env, preexec_fn=caller, close_fds=False, errors="replace")
    lines = (shell.folder / "state").read_text("latin-1").splitlines()
    variables = dict(line[9:].split("=", 1) for line in lines if line.startswith("variable "))
    return [line for line in lines if not line.startswith("variable ")], variables


def differing(one, other):
    return {name for name, _ in one.items() ^ other.items()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("caller", [None, unusual_caller, daemon, signalfd_user])
def test_a_program_inherits_the_callers_state_and_only_our_few_variables(shell, form, caller):
    shell.compile("process_state.c")
    bare, bare_variables = inherited(shell, caller=caller)
    state, variables = inherited(shell, *FORMS[form], caller=caller)
    assert state == bare
    assert differing(variables, bare_variables) == OUR_VARIABLES


def test_python_dash_m_also_hands_on_the_environment_unchanged(shell):
    shell.compile("process_state.c")
    bare, bare_variables = inherited(shell)
    state, variables = inherited(shell, sys.executable, "-m", "hpcenergy", "-q", "run")
    assert state == bare
    assert differing(variables, bare_variables) == OUR_VARIABLES


def test_a_rank_inherits_what_its_launcher_gives_and_only_our_few_variables(shell, launcher):
    shell.compile("process_state.c")
    line = [*launcher, "-n", 1]
    bare, bare_variables = inherited(shell, *line, caller=unusual_caller)
    state, variables = inherited(shell, HPCENERGY, *line, caller=unusual_caller)
    assert state == bare
    assert variables.keys() ^ bare_variables.keys() == OUR_VARIABLES
    # Launchers put each launch's own ids, ports and command in these.
    launchers = ("SLURM_", "SRUN_", "OMPI_", "PMIX_", "PMI_", "HYDI_", "ORTE_")
    changed = {name for name in differing(variables, bare_variables) if not name.startswith(launchers)}
    assert changed == OUR_VARIABLES


@pytest.mark.parametrize("name", ["cat", "./show", "bin/show", "show"])
def test_a_program_gets_the_name_that_srun_would_give_it(slurm, name):
    (slurm.folder / "bin").mkdir()
    for copy in ("show", "bin/show"):
        shutil.copy(shutil.which("cat"), slurm.folder / copy)
    assert same(slurm, "srun", name, "/proc/self/cmdline").returncode == 0


def test_the_users_own_preload_and_asan_options_stay_in_front(shell):
    env = {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": "exitcode=9"}
    preload, options = shell.run(*FORMS["run"], "printenv", *env, env=env).stdout.splitlines()
    assert preload.startswith("libm.so.6:/")
    assert options.startswith("exitcode=9:")


def test_mpi_abort_ends_the_job_with_its_code(shell, mpirun):
    mpi = mpirun[0].partition(".")[2]
    line = [*mpirun, "-n", 2, shell.compile("mpi_abort.c", compiler=need_program(f"mpicc.{mpi}"))]
    # Hydra may fold in the signal with which it kills the other rank, so only Open MPI's code is fixed.
    statuses = {7} if mpi == "openmpi" else {7, 9, 7 | 9}
    assert shell.run(*line, status=None).returncode in statuses
    status = shell.hpcenergy(*line, status=None).returncode
    assert status in statuses
    summary = shell.summary()
    assert (summary["job"]["exit_code"], calls(summary)) == (status, {"solve": 2})


def test_mpi_abort_under_srun_ends_the_step_with_the_same_status(slurm):
    program = slurm.compile("mpi_abort.c", compiler=need_program("mpicc.openmpi"))
    slurm.env["OMPI_MCA_btl_tcp_if_include"] = "lo"
    line = ["srun", "-N2", "--mpi=pmix", program]
    assert slurm.run(*line, status=None).returncode in (7, 137)
    status = slurm.hpcenergy(*line, status=None).returncode
    assert status in (7, 137)
    assert slurm.summary()["job"]["exit_code"] == status


@pytest.mark.parametrize("status", [0, 5])
def test_the_rest_go_on_and_are_recorded_after_rank_0_has_ended(shell, launcher, status):
    if status and "openmpi" in launcher[0]:
        launcher = [*launcher, "--mca", "orte_abort_on_non_zero_status", 0]
    script = f"""if [ {RANK} = 0 ]; then echo $$ >pid.new; mv pid.new pid; exit {status}; fi
        {wait_for("pid")}; while grep -qs '^State:.[^Z]' /proc/$(cat pid)/status; do sleep 0.02; done
        rm pid; "$0" last"""
    program = shell.compile("process_kinds.c", "-pthread")
    assert same(shell, *launcher, "-n", 2, "sh", "-c", script, program).stdout == "done last\n"
    summary = shell.summary()
    assert (summary["job"]["ranks"], calls(summary)) == (2, {"main": 1})


@pytest.mark.parametrize(("kind", "last"), [("fork", "fork"), ("exec", "again"), ("threads", "threads")])
def test_a_program_may_fork_exec_and_run_many_threads(shell, kind, last):
    result = same_alone(shell, shell.compile("process_kinds.c", "-pthread"), kind)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith(f"done {last}\n")
    assert "main" in calls(shell.summary())


def test_a_static_program_runs_and_its_energy_is_recorded(shell):
    result = same_alone(shell, shell.compile("process_kinds.c", "-pthread", "-static"), "fork")
    assert (result.returncode, result.stderr) == (0, "")
    assert shell.summary()["energy"]["total"]["value"] > 0


@pytest.mark.parametrize(("kind", "status"), [("threads", 0), ("exec", 0), ("leak", 9)])
def test_an_asan_build_finds_its_own_leaks_and_none_of_ours(shell, kind, status):
    built = shell.run("cc", "-fsanitize=address", "-xc", "-", input="int main() {}", status=None)
    need(built.returncode == 0 and shell.run("./a.out", status=None).returncode == 0, "AddressSanitizer")
    program = shell.compile("process_kinds.c", "-pthread", "-fsanitize=address")
    result = same_alone(shell, program, kind, env={"ASAN_OPTIONS": "detect_leaks=1:exitcode=9"})
    assert result.returncode == status
    assert re.findall(r"(\d+) byte\(s\) leaked", result.stderr) == (["4321"] if status else [])
    assert "main" in calls(shell.summary())


def test_an_asan_build_that_asks_for_old_kokkos_s_variable_is_not_aborted(shell):
    source = 'char *getenv(const char *); int main() { return !!getenv("KOKKOS_PROFILE_LIBRARY"); }'
    shell.run("cc", "-fsanitize=address", "-xc", "-", input=source, status=None)
    need(shell.run("sh", "-c", "./a.out", status=None).returncode == 0, "AddressSanitizer")
    assert shell.hpcenergy("--quiet", "run", "--", "./a.out").stderr == ""


@pytest.fixture
def module(tmp_path):
    """The variables of a module whose Python and packages are not ours."""
    for name in ("json", "numpy", "typer", "sitecustomize"):
        (tmp_path / "module" / name).mkdir(parents=True)
        (tmp_path / "module" / name / "__init__.py").write_text("import os; os._exit(77)")
    return dict.fromkeys(("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE"), str(tmp_path / "module"))


def test_a_modules_python_variables_reach_the_job_and_do_not_stop_us(shell, launcher, module):
    result = same(shell, *launcher, "-n", 1, "printenv", *module, env=module)
    assert (result.stdout.splitlines(), result.stderr) == (list(module.values()), "")
    assert json.loads(shell.hpcenergy("summarize", "job.h5", "--format=json", env=module).stdout)["sensors"]


def test_python_variables_that_only_the_ranks_have_do_not_stop_the_sampler(slurm, module):
    export = ",".join(f"{name}={value}" for name, value in module.items())
    result = same(slurm, "srun", f"--export=ALL,{export}", "printenv", *module)
    assert (result.stdout.splitlines(), result.stderr) == (list(module.values()), "")
    assert slurm.summary()["sensors"]


def with_interpreter(path):
    """The wrapper, as if its interpreter were this file on the nodes."""
    start = f"import sys; sys.executable = {str(path)!r}; from hpcenergy.cli.main import main; main()"
    return [sys.executable, "-c", start]


@pytest.mark.parametrize(
    "content", [None, "\x7fELF for another machine", "#!/bin/sh\necho no; kill -SEGV $$"]
)
def test_without_a_working_interpreter_the_job_runs_and_the_user_is_told(slurm, content):
    python = slurm.folder / "python"
    if content:
        python.write_text(content)
        python.chmod(0o755)
    result = same(slurm, "srun", "-n2", "sh", "-c", "echo ran; exit 3", wrapper=with_interpreter(python))
    assert (result.returncode, result.stdout) == (3, "ran\nran\n")
    assert "hpcenergy: not recording on node" in result.stderr
    assert "nothing was recorded" in result.stderr
    assert not list(slurm.folder.glob("job.h5*"))


def test_a_node_with_a_broken_interpreter_costs_only_its_own_data(slurm):
    python = slurm.folder / "python"
    python.write_text(f'#!/bin/sh\n[ "$(uname -n)" = node1 ] && exec "{sys.executable}" "$@"')
    python.chmod(0o755)
    result = same(slurm, "srun", "-N2", "echo", "ran", wrapper=with_interpreter(python))
    assert "not recording on node2" in result.stderr
    summary = slurm.summary()
    assert {sensor["node"] for sensor in summary["sensors"]} == {"node1"}
    assert not summary["job"]["complete"]


def test_our_warning_does_not_kill_a_program_whose_stderr_nobody_reads(shell):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stderr:
        result = same(shell, "echo", "ran", wrapper=[*with_interpreter("/absent"), "run"], stderr=stderr)
    assert (result.returncode, result.stdout) == (0, "ran\n")


def test_the_folder_program_output_and_spool_may_have_spaces(shell, launcher):
    shell.folder /= "my folder"
    shell.folder.mkdir()
    shell.compile("process_kinds.c", "-pthread").rename(shell.folder / "my solver")
    wrapper = [HPCENERGY, "-o", "my job.h5", "--spool", "my spool"]
    assert same(shell, *launcher, "-n", 1, "./my solver", "a  b", wrapper=wrapper).stdout == "done a  b\n"
    assert calls(shell.summary("my job.h5")) == {"main": 1}
    assert sorted(os.listdir(shell.folder)) == ["my job.h5", "my solver"]


def test_two_jobs_at_once_with_one_output_name_each_keep_their_own_file(shell, launcher):
    script = f'touch started.$0; {wait_for("go")}; exec "$@"'
    phases = [sys.executable, PROGRAMS / "phases.py", 0.1]
    if launcher == ["srun"]:
        launcher = ["srun", "-N1", "-w", "node1"]
    jobs = []
    try:
        for n in (1, 2):
            jobs.append(
                shell.start(HPCENERGY, "--label", n, *launcher, "-n", n, "sh", "-c", script, n, *phases)
            )
            wait_until((shell.folder / f"started.{n}").exists)
    finally:
        (shell.folder / "go").touch()
        errors = [job.communicate()[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], errors
    assert sorted(path.name for path in shell.folder.glob("*job*")) == ["job.1.h5", "job.h5"]
    summaries = [shell.summary(name) for name in ("job.h5", "job.1.h5")]
    assert {s["job"]["label"]: calls(s)["solve"] for s in summaries} == {"1": 1, "2": 2}
    assert all(s["job"]["complete"] and s["energy"]["total"]["value"] > 0 for s in summaries)
