import contextlib
import json
import os
import pty
import shlex
import shutil
import signal

import pytest

import hpcenergy
from hpcenergy.errors import Error
from hpcenergy.experiments.study.plan import Plan, PlannedRun
from hpcenergy.model.options import Options
from support.jobs import HPCENERGY, ROOT, wait_until

ONCE = ["--repeats", 1, "--warm-ups", 0, "-o", "out"]


def plan(line, ranks=(1, 2), variants=None, repeats=3, seed=0):
    return Plan(line.split(), list(ranks), variants or {}, None, Options(), repeats, 1, seed)


def counted(shell):
    return sorted(path.stem for path in shell.folder.glob("out/*.h5"))


def job(shell, name):
    return hpcenergy.load(shell.folder / f"out/{name}.h5").summary()["job"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("srun ./a -n 9", "srun -n 2 ./a -n 9"),
        ("mpiexec ./a --size {ranks}", "mpiexec -n 2 ./a --size 2"),
        ("srun --ntasks={ranks} ./a", "srun --ntasks=2 ./a"),
        ("srun -N {ranks} ./a", "srun -N 2 ./a"),
        ("srun -n1 ./a --threads={ranks}", "srun -n1 ./a --threads=2"),
        ("srun -n1 ./a : -n {ranks} ./b", "srun -n1 ./a : -n 2 ./b"),
        ("./a {ranks} ${HOME}", "./a 2 ${HOME}"),
    ],
)
def test_the_rank_count_goes_in_its_placeholder_or_is_added(line, expected, monkeypatch):
    monkeypatch.delenv("SLURM_TASKS_PER_NODE", raising=False)
    assert plan(line).launch_line(PlannedRun(None, 2, 1)) == expected.split()


@pytest.mark.parametrize(
    ("ranks", "nodes"), [(4, ["--nodes=1"]), (5, ["--nodes=2"]), (9, ["--nodes=3"]), (12, [])]
)
def test_srun_is_kept_to_the_fewest_nodes_that_hold_the_ranks(ranks, nodes, monkeypatch):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "3,4(x2)")
    run = PlannedRun(None, ranks, 1)
    assert plan("srun ./a").launch_line(run)[3:-1] == nodes
    assert plan("srun -N3 ./a").launch_line(run)[3:-1] == ["-N3"]


@pytest.mark.parametrize("line", ["srun -n 4 ./a", "mpiexec -np 4 ./a", "./a", "srun ./a : ./b"])
def test_a_rank_count_with_no_clear_place_is_refused(line):
    with pytest.raises(Error, match="rank count"):
        plan(line).launch_line(PlannedRun(None, 2, 1))


def test_each_round_is_shuffled_by_the_seed_and_more_repeats_keep_the_order():
    def order(**more):
        return plan("srun ./a", range(1, 9), **more).counted()

    first, second = ([run.ranks for run in order() if run.repeat == repeat] for repeat in (1, 2))
    assert sorted(first) == sorted(second) == list(range(1, 9))
    assert first != second
    assert order() == order(repeats=5)[:24] != order(seed=1)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("study -o out", "nothing to run"),
        ("study -o out --ranks 1,0 true", "not a list of rank counts"),
        ("study -o out --variant ../a=1 true {variant}", "short name"),
        ("study -o out --variant a=1 true", "put {variant}"),
        ("study -o out --ranks 1 true {rank}", "not a placeholder"),
        ("study -o out --variant a=true --variant b=absent {variant}", "absent was not found"),
        ("--work 2-{ranks} study -o out --ranks 1,2 true {ranks}", "'2-2' is not a positive number"),
        ("-o job.h5 study -o out true", "put -o DIR after study"),
        ("study -o /dev/null/out true", "cannot make"),
        ("study -o out --sbatch nodes=2 true", "sbatch's options"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(shell, words, expected):
    assert expected in shell.refused(*words.split())
    assert not list(shell.folder.iterdir())


def test_a_study_labels_and_logs_its_runs_and_ends_with_the_scaling_table(shell):
    words = ["--work", "100*{ranks}*{variant}", "study", "--ranks", "1,2", "--variant", "big=3", "-o", "out"]
    line = ["mpiexec", "-iface", "lo", "sh", "-c", 'echo "got $0 $PYTHONPATH"; exec true', "{variant}"]
    result = shell.hpcenergy(*words, "--repeats", 1, "--", *line, env={"PYTHONPATH": "/the/callers"})
    assert counted(shell) == ["big-n1-r1", "big-n2-r1"]
    assert [job(shell, "big-n2-r1")[key] for key in ("label", "ranks", "work")] == ["big", 2, 600]
    assert (shell.folder / "out/logs/big-n2-r1.log").read_text().count("got 3 /the/callers") == 2
    assert result.stderr.startswith("hpcenergy: [1/3] big-n2-warm-up1: ")
    assert result.stderr.count("\n") == 3
    assert result.stdout == shell.hpcenergy("scaling", "out").stdout


def test_a_failed_run_is_set_apart_and_tried_again_by_the_same_command(shell):
    variants = ["--variant", "bad=mended", "--variant", "good=."]
    words = ["study", *ONCE, *variants, "--", "test", "-e", "{variant}"]
    result = shell.hpcenergy(*words, status=1)
    assert "bad-r1 failed: exit status 1; see out/failed/bad-r1.log" in result.stderr
    assert "good" in result.stdout
    assert counted(shell) == ["good-r1"]
    assert job(shell, "failed/bad-r1")["exit_code"] == 1

    (shell.folder / "mended").touch()
    assert "good-r1" not in shell.hpcenergy(*words).stderr
    assert counted(shell) == ["bad-r1", "good-r1"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_stopped_study_resumes_and_does_not_count_the_run_that_was_cut_short(shell, number):
    # The second run waits, and exits with 0 when told to stop.
    script = (
        'echo >>runs; if [ "$(wc -l <runs)" = 2 ]; then trap "exit 0" TERM; sleep 100 & >waiting; wait; fi'
    )
    words = ["study", "--warm-ups", 0, "-o", "out", "--repeats"]
    line = ["--", "bash", "-c", script]
    with shell.start(
        HPCENERGY, *words, 2, *line, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as study:
        try:
            wait_until((shell.folder / "waiting").exists)
            assert "is running" in shell.refused(*words, 2, *line)
        finally:
            study.send_signal(number)
        assert "stopped with 1 of 2 runs done" in study.communicate()[1]
    assert study.returncode == -number
    assert counted(shell) == ["r1"]

    assert "holds another study, with kernels false" in shell.refused("--kernels", *words, 2, *line)
    shell.hpcenergy(*words, 3, *line)
    assert counted(shell) == ["r1", "r2", "r3"]
    assert (shell.folder / "runs").read_text() == "\n" * 4


def test_a_rebuild_starts_the_study_again_and_keeps_the_earlier_runs_apart(shell):
    def build(version):
        (shell.folder / "solver.c").write_text(f"int version = {version}; int main(void) {{ return 0; }}")
        shell.run("cc", "solver.c", "-o", "solver")

    words = ["study", "--warm-ups", 0, "-o", "out", "--repeats"]
    build(1)
    shell.hpcenergy(*words, 1, "./solver")
    earlier = (shell.folder / "out/r1.h5").read_bytes()
    build(2)
    told = shell.hpcenergy(*words, 2, "./solver").stderr
    assert "the program solver changed, so the study starts again" in told
    assert (
        (shell.folder / "out/earlier-1/r1.h5").read_bytes()
        == earlier
        != (shell.folder / "out/r1.h5").read_bytes()
    )
    assert [one["runs"] for one in hpcenergy.scaling(shell.folder / "out")["points"]] == [2]
    compared = hpcenergy.compare(shell.folder / "out/earlier-1", shell.folder / "out")
    assert compared["groups"][1]["differences"] == ["the build of solver"]
    build(2)
    assert "2 of 2 runs are in out already" in shell.hpcenergy(*words, 2, "./solver").stderr


def test_each_run_reads_the_input_on_stdin_whose_change_is_noticed_unlike_that_of_an_output(shell):
    def study(repeats, text):
        (shell.folder / "in.txt").write_text(text)
        with open(shell.folder / "in.txt") as file:
            words = ["study", "--warm-ups", 0, "-o", "out", "--repeats", repeats, "tee", "-a", "seen.txt"]
            return shell.hpcenergy(*words, stdin=file).stderr

    (shell.folder / "seen.txt").touch()
    study(1, "a")
    assert "1 of 2 runs are in out already" in study(2, "a")
    assert "the input in.txt changed" in study(1, "b")
    assert (shell.folder / "seen.txt").read_text() == "aab"


def test_a_study_stops_if_its_input_is_edited_while_it_runs(shell):
    (shell.folder / "in.txt").write_text("a")
    # The first counted run stands in for the user's editor.
    script = 'echo >>runs; [ "$(wc -l <runs)" != 2 ] || echo b >"$0"'
    result = shell.hpcenergy("study", "-o", "out", "sh", "-c", script, "in.txt", status=1)
    assert "the input in.txt changed during the study" in result.stderr
    assert (counted(shell), result.stdout) == (["r1"], "")


def test_variants_may_be_variables_and_a_study_gives_its_footprint_and_methods(shell):
    variants = ["--variant", "one=OMP_NUM_THREADS=1", "--variant", "two=OMP_NUM_THREADS=2"]
    line = ["--pue", 1.5, "--carbon", 300, "--methods", "sh", "-c", 'echo "$OMP_NUM_THREADS $(cat)"']
    # The shell's next command must still find the piped text.
    script = ["sh", "-c", 'echo piped | { "$@"; cat >left; }', "sh"]
    text = " ".join(shell.run(*script, HPCENERGY, "study", *ONCE, *variants, *line).stdout.split())
    for name, threads in (("one", 1), ("two", 2)):
        assert (shell.folder / f"out/logs/{name}-r1.log").read_text().endswith(f"\n{threads} piped\n")
    assert (shell.folder / "left").read_text() == "piped\n"
    assert all(words in text for words in ("CO2e, ", "a PUE of 1.5", "1 run of each configuration"))


@pytest.mark.parametrize(
    ("line", "expected", "variables"),
    [
        ("srun ./a", "srun -n 2 ./a", {"T": "2"}),
        ("{variant} srun ./a", "srun -n 2 ./a", {"T": "2"}),
        ("srun {variant} ./a", "srun -n 2 env T=2 ./a", {}),
        ("mpiexec ./a", "mpiexec -n 2 env T=2 ./a", {"T": "2"}),
        ("srun ./a {variant}", "srun -n 2 ./a T=2", {}),
    ],
)
def test_a_variable_is_set_unless_it_stands_among_the_programs_arguments(
    line, expected, variables, monkeypatch
):
    monkeypatch.delenv("SLURM_TASKS_PER_NODE", raising=False)
    made, run = plan(line, variants={"v": ["T={ranks}"]}), PlannedRun("v", 2, 1)
    assert (made.launch_line(run), made.variables(run)) == (expected.split(), variables)


def test_a_study_whose_runs_do_not_say_what_they_ran_resumes(shell):
    (shell.folder / "out").mkdir()
    (shell.folder / "out/study.json").write_text(
        json.dumps({"command": ["true"], "variants": {}, "tags": {}})
    )
    shutil.copy(ROOT / "tests/data/job-v1.h5", shell.folder / "out/r1.h5")
    assert "1 of 1 runs are in out already" in shell.hpcenergy("study", *ONCE, "true").stderr


def test_a_folder_of_other_job_files_is_refused(shell):
    (shell.folder / "job.h5").touch()
    assert "holds job files" in shell.refused("study", "-o", ".", "true")


def test_a_terminal_gets_a_bar(shell):
    ours, theirs = pty.openpty()
    try:
        shell.hpcenergy("study", *ONCE, "true", stderr=theirs, env={"TERM": "xterm"})
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    finally:
        os.close(ours)
    assert b"0/1" in shown
    assert b"[1/1]" not in shown


def test_a_submitted_study_gets_the_users_words_as_they_were(slurm):
    words = ["$(touch oops) `touch oops`", "it's \\n %j", "a\r\n#SBATCH --hold\n#PBS -h\né", ""]
    label = "'; touch oops #"
    slurm.hpcenergy(
        *("--label", label, "--fence", "never", "study", *ONCE, "--ranks", 1, "--variant", "v='a b' c"),
        *(
            "--sbatch",
            "--chdir=/ --output=/dev/null -J 'my study'",
            "--",
            "srun",
            "true",
            "{variant}",
            *words,
        ),
        env={"HPCENERGY_WORK": "7*{ranks}"},
        input="piped",
    )
    wait_until(lambda: not slurm.run("squeue", "-h").stdout)
    found = job(slurm, "v-n1-r1")
    assert shlex.split(found["command"])[-6:] == ["a b", "c", *words]
    assert (found["label"], found["work"]) == (f"{label} v", 7)
    assert json.loads((slurm.folder / "out/study.json").read_text())["fence"] == "never"
    assert (
        hpcenergy.load(slurm.folder / "out/v-n1-r1.h5").summary()["provenance"]["files"][0]["path"]
        == "out/stdin.txt"
    )
    assert not (slurm.folder / "oops").exists()


def test_a_study_stops_once_its_allocation_has_ended(slurm):
    ended = slurm.run("salloc", "printenv", "SLURM_JOB_ID").stdout.strip()
    words = ["study", "-o", "out", "srun", "true"]
    result = slurm.hpcenergy(*words, env={"SLURM_JOB_ID": ended}, status=-signal.SIGTERM)
    assert result.stderr == "hpcenergy: stopped with 0 of 5 runs done; the same command resumes\n"
