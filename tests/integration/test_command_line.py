"""Recording options, output names, the forms of the summary, and bad input."""

import csv
import io
import json
import shutil
import sys
import unicodedata

import h5py
import pytest

import hpcenergy
from support.hardware import FakeNvml
from support.jobs import HPCENERGY, PROGRAMS, ROOT, Shell, need_program

PARTS = {"total", "gpu", "cpu", "ram", "combined", "other"}
FIGURE = {"value", "low", "high"}
SECRET = "hunter2-d41d8cd98f"
ODD_NAMES = ["long" * 200, "流体" * 60, "\x1b[2Jred\a\r\n\t\u202e", '=1+1,"quoted"']


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def names(shell):
    return sorted(path.name for path in shell.folder.iterdir())


def label(path):
    return hpcenergy.load(path).summary()["job"]["label"]


def columns(line):
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A shell whose job.h5 has a GPU, regions and work. For reading only."""
    shell = Shell(tmp_path_factory.mktemp("recorded"))
    env = FakeNvml(shell.folder / "nvml").env | {"API_TOKEN": SECRET, "SLURM_JWT": SECRET}
    shell.hpcenergy(
        "--spool=spool", "--no-merge", "run", sys.executable, PROGRAMS / "phases.py", 0.4, env=env
    )
    shell.hpcenergy("merge", "spool", "--keep-spool")
    return shell


def test_the_job_keeps_stdout_and_its_status_and_the_short_form_goes_to_stderr(shell):
    result = shell.hpcenergy("run", "--", "sh", "-c", "cat; exit 7", input="from the job\n", status=7)
    assert result.stdout == "from the job\n"
    assert result.stderr.startswith("hpcenergy: 1 node, 1 rank")
    assert "J in " in result.stderr
    assert result.stderr.endswith("hpcenergy summarize job.h5\n")
    assert shell.summary()["job"]["exit_code"] == 7
    assert names(shell) == ["job.h5"]


def test_words_after_the_program_are_the_programs(shell):
    words = ["--help", "-o", "x.h5", "--", "", "two words", "--quiet"]
    assert shell.hpcenergy("run", "--", "printf", "%s|", *words).stdout == "|".join([*words, ""])


def test_run_wraps_a_launcher_under_another_name(slurm):
    (slurm.folder / "launch").symlink_to(shutil.which("srun"))
    assert slurm.record("run", "--", "./launch", "-n", 2, "true")["job"]["ranks"] == 2


@pytest.mark.parametrize("words", ["--quiet --output=a.h5", "-qo a.h5", "-q -oa.h5"])
def test_a_quiet_job_prints_nothing(shell, words):
    result = shell.hpcenergy(*words.split(), "run", "true")
    assert (result.stdout, result.stderr, names(shell)) == ("", "", ["a.h5"])


def test_variables_set_options_and_the_command_line_outranks_them(shell):
    settings = {"OUTPUT": "mine.h5", "LABEL": "ignored", "WORK": "2^10", "WORK_UNIT": "atoms", "QUIET": 1}
    shell.env |= {f"HPCENERGY_{name}": value for name, value in settings.items()}
    assert shell.hpcenergy("--label", "given", "run", "true").stderr == ""
    job = shell.summary("mine.h5")["job"]
    assert (job["label"], job["work"], job["work_unit"]) == ("given", 1024, "atoms")


def test_no_merge_leaves_a_spool_and_the_command_that_merges_it(shell):
    result = shell.hpcenergy("-o", "my job.h5", "--label", "later", "--no-merge", "run", "true")
    [spool] = names(shell)
    assert spool.endswith(".spool")
    shell.run("sh", "-c", result.stderr.partition("run: ")[2])
    assert names(shell) == ["my job.h5"]
    assert label(shell.folder / "my job.h5") == "later"


def test_the_spool_goes_where_it_is_told_and_other_files_there_stay(shell):
    (shell.folder / "scratch").mkdir()
    (shell.folder / "scratch/notes").touch()
    during = shell.hpcenergy("--spool", "scratch", "run", "ls", "scratch").stdout
    assert "hpcenergy-job.json" in during
    assert sorted(map(str, contents(shell.folder))) == ["job.h5", "scratch", "scratch/notes"]


def test_slurms_codes_expand_in_the_output_name(shell):
    env = {
        "SLURM_JOB_ID": 4711,
        "SLURM_JOB_NAME": "a/b",
        "SLURM_ARRAY_JOB_ID": 4700,
        "SLURM_ARRAY_TASK_ID": 11,
    }
    shell.hpcenergy("-o", "%x-%j-%A_%3a-100%%.h5", "run", "true", env=env)
    assert names(shell) == ["a_b-4711-4700_011-100%.h5"]


def test_an_existing_output_moves_to_the_first_free_number(shell):
    shell.hpcenergy("--label", "second", "run", "true")
    (shell.folder / "job.1.h5").write_text("first")
    result = shell.hpcenergy("--label", "third", "run", "true")
    assert "job.h5 is now job.2.h5" in result.stderr
    assert ((shell.folder / "job.1.h5").read_text(), label(shell.folder / "job.2.h5")) == ("first", "second")
    assert label(shell.folder / "job.h5") == "third"


def test_merge_moves_an_existing_output_aside(shell, recorded):
    shell.hpcenergy("--label", "earlier", "run", "true")
    shell.hpcenergy("merge", recorded.folder / "spool", "--keep-spool", "-o", "job.h5")
    assert label(shell.folder / "job.1.h5") == "earlier"
    assert shell.summary()["energy"] == recorded.summary()["energy"]


@pytest.mark.parametrize("words", ["", "-h", "--help", "run --help", "summarize -h"])
def test_help_is_printed(shell, words):
    assert shell.hpcenergy(*words.split()).stdout.startswith("Usage: hpcenergy")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("run -- ./absent", "./absent was not found"),
        ("run -- solver", "write ./solver"),
        ("run -- ./notes.txt", "not executable"),
        ("run", "nothing to run"),
        ("--quiet", "nothing to run"),
        ("./srun -n 2 ./absent", "no such program: './absent'"),
        ("/absent/mpirun -n 2 ./solver", "launcher /absent/mpirun was not found"),
        ("-o absent/job.h5 run ./solver", "cannot write absent/job.h5"),
        ("-o /proc/job.h5 run ./solver", "cannot write /proc/job.h5"),
        ("-o used run ./solver", "not a regular file"),
        ("run ./solver job.h5", "the job itself names job.h5"),
        ("--spool notes.txt run ./solver", "cannot write the spool"),
        ("--spool used run ./solver", "holds another run"),
        ("--spool new.h5 -o new.h5 run ./solver", "give --spool another name"),
        ("exec -- ./solver", "exec needs --spool"),
        ("--spool new exec -- ./absent", "./absent was not found"),
        ("--work lots run ./solver", "--work 'lots'"),
        ("--work 5in run ./solver", "--work '5in'"),
        ("--tdp 0 run ./solver", "--tdp 0"),
        ("--gpus first run ./solver", "--gpus 'first'"),
        ("--fence sometimes run ./solver", "--fence"),
        ("./srun -o job.h5 ./solver", "put -o before srun"),
        ("./srun --work 5 ./solver", "put it before srun"),
        ("./srun --novel ./solver ./solver", "put -- before the program"),
        ("run --quiet ./solver", "--quiet must come before"),
        ("--lable mine run ./solver", "unknown option --lable; did you mean --label?"),
        ("-n 2 ./srun ./solver", "unknown option -n"),
        ("summarise job.h5", "did you mean summarize?"),
        ("./solver", "hpcenergy run -- ./solver"),
        ("summarize notes.txt", "notes.txt is not an hpcenergy job file"),
        ("summarize other.h5", "other.h5 is an HDF5 file but not"),
        ("summarize absent.h5", "absent.h5"),
        ("summarize job.h5 --format xml", "--format"),
        ("--work 5 summarize job.h5", "--work before summarize"),
        ("merge notes.txt", "notes.txt is not a spool"),
        ("merge used", "holds no recording"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_runs_or_changes(shell, line, hint):
    # Either would leave a trace if it ran.
    for program in ("solver", "srun"):
        (shell.folder / program).write_text("#!/bin/sh\ntouch ran\n")
        (shell.folder / program).chmod(0o755)
    shutil.copy(ROOT / "tests/data/job-v1.h5", shell.folder / "job.h5")
    (shell.folder / "notes.txt").write_text("not a job")
    (shell.folder / "used").mkdir()
    (shell.folder / "used/hpcenergy-job.json").write_text("{}")
    h5py.File(shell.folder / "other.h5", "w").close()
    before = contents(shell.folder)
    assert hint in shell.refused(*line.split())
    assert contents(shell.folder) == before


def test_a_full_stdout_gets_one_line(recorded):
    result = recorded.run("sh", "-c", '"$0" summarize job.h5 >/dev/full', HPCENERGY, status=2)
    assert result.stderr.splitlines() == [
        "hpcenergy: cannot write the result: No space left on device; send it elsewhere"
    ]


def test_json_is_strict_and_has_the_documented_keys(recorded):
    text = recorded.hpcenergy("summarize", "job.h5", "--format", "json").stdout
    summary = json.loads(text, parse_constant=pytest.fail)
    assert summary == hpcenergy.load(recorded.folder / "job.h5").summary()
    assert (summary["schema"], summary["scope"]) == (1, "job")
    assert summary["job_share"] is None or summary["job_share"].keys() == PARTS
    assert summary["job"].keys() >= {
        *("command", "label", "exit_code", "complete", "perturbed", "nodes", "ranks", "gpus", "seconds")
    }
    assert summary["energy"].keys() == summary["outside_regions"].keys() == PARTS
    assert {part for part, figure in summary["energy"].items() if figure is None} == {"combined", "other"}
    for figure in filter(None, summary["energy"].values()):
        assert figure["low"] <= figure["value"] <= figure["high"]
        assert figure["basis"] in ("measured", "estimated", "mixed")

    assert summary["efficiency"].keys() >= {"work", "unit", "per_second", "per_kilojoule"}
    assert summary["efficiency"]["per_second"].keys() >= FIGURE
    assert summary["efficiency"]["per_kilojoule"].keys() >= FIGURE | {"basis"}
    assert summary["sensors"][0].keys() >= {"id", "node", "domain", "source", "joules", "counted", "ranks"}
    assert summary["warnings"][0].keys() >= {"code", "message"}
    assert [region["path"] for region in summary["regions"]] == [["solve"], ["solve", "flux"]]
    for region in summary["regions"]:
        assert region.keys() >= {"kind", "calls", "seconds"}
        for breakdown in (region["energy"], region["self_energy"]):
            assert breakdown.keys() == PARTS
            assert breakdown["gpu"].keys() >= FIGURE | {"basis", "resolution"}


def test_csv_has_the_figures_of_the_json(recorded):
    summary = recorded.summary()
    text = recorded.hpcenergy("summarize", "job.h5", "--format", "csv").stdout
    job, solve, flux, outside = csv.DictReader(io.StringIO(text))
    assert (flux["path"], flux["calls"]) == ("solve/flux", "2")
    assert float(job["joules"]) == summary["energy"]["total"]["value"]
    assert float(flux["gpu_joules"]) == summary["regions"][1]["energy"]["gpu"]["value"]
    assert float(job["work_per_kilojoule"]) == summary["efficiency"]["per_kilojoule"]["value"]
    assert sum(float(row["self_joules"]) for row in (solve, flux, outside)) == pytest.approx(
        float(job["joules"])
    )
    assert job["other_joules"] == ""


@pytest.fixture(scope="module")
def oddly_named(tmp_path_factory):
    """A shell whose job has odd names wherever a user can put one, and the job's short form."""
    shell = Shell(tmp_path_factory.mktemp("odd"))
    program = (
        "import hpcenergy, sys, time\n"
        "for name in sys.argv[1:]: hpcenergy.region(name).__enter__(); time.sleep(0.02)"
    )
    options = ["--label", "".join(ODD_NAMES[1:]), "--work", "1e15", "--work-unit", ODD_NAMES[1]]
    env = FakeNvml(shell.folder / "nvml").env
    return shell, shell.hpcenergy(
        *options, "run", sys.executable, "-c", program, *ODD_NAMES * 3, env=env
    ).stderr


@pytest.mark.parametrize("form", ["short", "full", "region"])
def test_tables_fit_80_columns_and_hold_no_control_characters(oddly_named, form):
    shell, text = oddly_named
    if form != "short":
        text = shell.hpcenergy("summarize", "job.h5", *["--region", ODD_NAMES[1]] * (form == "region")).stdout
    assert "流体" in text
    assert [line for line in text.split("\n") if columns(line) > 80 or not line.isprintable()] == []


def test_odd_names_stay_whole_in_json_and_one_cell_each_in_csv(oddly_named):
    shell, _ = oddly_named
    assert shell.summary()["regions"][-1]["path"] == ODD_NAMES * 3
    rows = list(csv.reader(shell.hpcenergy("summarize", "job.h5", "--format", "csv").stdout.splitlines()))
    assert [len(row) for row in rows] == [len(rows[0])] * (3 + 3 * len(ODD_NAMES))


def test_plain_h5py_reads_the_job_file(recorded):
    with h5py.File(recorded.folder / "job.h5") as file:
        assert file.attrs["format_version"] == 1
        assert json.loads(file["job"][0])["command"][-1] == "0.4"
        assert list(file["regions"]["name"]) == [b"", b"solve", b"flux"]
        assert file["samples/power/value"].attrs["units"] == b"W"
        assert file["samples/power/value"][:] == pytest.approx(200)


def test_h5dump_reads_the_job_file_and_shows_none_of_the_environment(recorded):
    dump = recorded.run(need_program("h5dump"), "--width=0", "job.h5")
    assert dump.stderr == ""
    assert "phases.py" in dump.stdout
    assert SECRET not in dump.stdout


def test_the_spool_holds_none_of_the_environment(recorded):
    stored = b"".join(contents(recorded.folder / "spool").values())
    assert b"phases.py" in stored
    assert SECRET.encode() not in stored


def test_the_hash_seed_changes_no_output(shell):
    words = ["summarize", ROOT / "tests/data/job-v1.h5", "--gpus", "5,GPU-x,7,GPU-y,9", "--format", "json"]
    refused = ["--sensors", "rapl,nvml,cray,-cray,-nvml,-rapl", "run", "true"]
    outputs = {
        (shell.hpcenergy(*words, env=env).stdout, shell.refused(*refused, env=env))
        for env in ({"PYTHONHASHSEED": seed} for seed in range(4))
    }
    [(summary, _)] = outputs
    assert "no node has (5, GPU-x, 7 and 2 more)" in summary
