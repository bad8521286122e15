"""Batch scripts as people write them, under real Slurm: the same with hpcenergy sbatch as without.

The kinds are those of computing centres' guides and of public repositories, retyped around a small program.
"""

import os
import re
import shutil
import sys

import pytest

from support.jobs import BIN, HPCENERGY, codes, regions, wait_until, watts
from support.scripts import WORK, add_gpus, completed, gpu_joules, job_facts, write_script

SECONDS = 0.6
TWO_NODES = "#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=1\n"
#: Each runs `solve` once on one GPU of each node. $SCRATCH is an empty folder, and $TOOL a library.
SCRIPTS = {
    "a loop over case folders": """set -e
mkdir a b; cp input a; cp input b
for case in */; do cat "$case"input; done
ls -A; srun solve""",
    "to scratch and back": """set -e
cp * $SCRATCH; cp -a . $SCRATCH; cd $SCRATCH
trap 'cp -a $SCRATCH/. $SLURM_SUBMIT_DIR' EXIT
srun solve; echo 42 >result""",
    "a clean checkout, packed afterwards": """set -e
git init -q; git add input; srun solve
git clean -fdx; rm -rf .git; tar -cf $SCRATCH/all.tar .; tar -tf $SCRATCH/all.tar | sort""",
    "found by scontrol, copied and submitted again": """set -e
me=$(scontrol show job $SLURM_JOB_ID | awk -F= '/Command=/{print $2}')
cd "$(dirname "$me")"; cp "$me" kept.sh; cmp "$0" "$me"; cat "$0"
[ "$1" ] || { srun solve; sbatch --quiet --output=again.log "$me" last; }""",
    "a binding script in a here document": """cat <<EOF >select_gpu
#!/bin/bash
export ROCR_VISIBLE_DEVICES=\\$SLURM_LOCALID
exec \\$*
EOF
chmod +x select_gpu; module load solver
srun --cpu-bind=none ./select_gpu solve; rm -rf ./select_gpu""",
    "an allocator of its own": """export LD_PRELOAD=$TOOL
printenv LD_PRELOAD; timeout 60 srun solve; exit 3""",
    "a driver in Python": f"""{sys.executable} - <<EOF
import os
os.environ.pop("LD_PRELOAD", None)
print(os.system("printenv LD_PRELOAD; srun solve"))
EOF""",
    "a farm of steps": """for node in $(scontrol show hostnames); do
    srun --exact -N1 -n1 -w $node --gres=gpu:1 solve &
done; wait""",
    "servers that are left running": """for node in $(scontrol show hostnames); do
    srun -N1 -n1 -w $node bash -c "solve; touch $SCRATCH/$node; exec sleep 100" 2>/dev/null &
done
until [ $(ls $SCRATCH | wc -l) = 2 ]; do sleep 0.1; done""",
    "all children killed at exit": "trap 'kill 0' EXIT\nsleep 100 &\nsrun solve",
    "a checkpoint before the time limit": """#SBATCH --signal=B:USR1@60
trap 'echo saved >checkpoint' USR1
srun solve &
scancel --batch --signal=USR1 $SLURM_JOB_ID
until [ -e checkpoint ]; do sleep 0.1; done; wait""",
    "a fresh environment": """#SBATCH --export=NONE
unset SLURM_EXPORT_ENV; . ../init.sh
srun solve >out.txt""",
}


def submit(slurm, *words, wrapper=(HPCENERGY, "-q"), folder=".", **options):
    line = "env", "-C", folder, *wrapper, "sbatch", "--parsable", *words
    return slurm.run(*line, **options).stdout.strip()


@pytest.fixture
def site(slurm):
    """Nodes with two GPUs of 200 and 300 W, a `module` function as Lmod exports it, and the program."""
    add_gpus(slurm, 200, 300)
    (slurm.folder / "bin").mkdir()
    write_script(slurm, f"cd {slurm.folder}; exec {WORK} 0 {SECONDS}", "bin/solve")
    slurm.run("cc", "-shared", "-o", "tool.so", "-xc", "/dev/null")
    slurm.env |= {"PATH": f"{slurm.folder}/bin:{BIN}:{os.environ['PATH']}", "TOOL": slurm.folder / "tool.so"}
    (slurm.folder / "init.sh").write_text(
        "".join(f"export {key}={value}\n" for key, value in slurm.env.items())
    )
    slurm.env |= {"BASH_FUNC_module%%": '() { echo "$1ed $2"; }', "SCRATCH": slurm.folder / "scratch"}
    return slurm


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_script_ends_as_without_us_and_is_recorded_whole(site, kind):
    own, outcomes = site.folder / "own", []
    for wrapper in ([], [HPCENERGY, "-q"]):
        for folder in (own, site.folder / "scratch"):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        (own / "input").write_text("1\n")
        write_script(site, TWO_NODES + SCRIPTS[kind], "own/job.sh")
        job = submit(site, "--output=../log", "job.sh", wrapper=wrapper, folder="own")
        facts = job_facts(site, job)
        wait_until(lambda: not site.run("squeue", "-h").stdout)
        files = {path.relative_to(own): path.read_bytes() for path in own.rglob("*") if path.is_file()}
        files = {str(path): data for path, data in files.items() if str(path) != f"job-{job}.h5"}
        outcomes.append([facts["ExitCode"], facts["Command"], (site.folder / "log").read_text(), files])
    assert outcomes[0] == outcomes[1]

    summary = site.summary(f"own/job-{job}.h5")
    assert (summary["job"]["complete"], summary["job"]["nodes"], summary["job"]["work"]) == (True, 2, 200)
    assert summary["job"]["seconds"] < 20
    assert gpu_joules(regions(summary)["solve"]) == pytest.approx(2 * 200 * SECONDS, rel=0.1)
    assert not list(site.folder.rglob("*spool*"))


@pytest.mark.parametrize(
    ("request_", "held_watts"),
    [("-n4 --gpus-per-task=1", 1000), ("-n3 --gpus-per-task=1", 700), ("--exclusive --gres=gpu:1", 1000)],
)
def test_the_allocation_has_every_gpu_that_the_job_holds(site, request_, held_watts):
    job = completed(site, submit(site, "-N2", *request_.split(), "--wrap", "sleep 0.5"))
    whole = site.summary(f"job-{job}.h5", "--scope", "allocation")
    assert whole["job"]["complete"]
    assert watts(whole, "gpu") == pytest.approx(held_watts, rel=0.05)


def test_what_a_script_leaves_running_counts_until_the_script_ends(site):
    line = f"srun -N2 --gpus-per-node=1 {WORK} 0 100 & until [ -s gpu0.pids ]; do sleep 0.1; done; sleep 1"
    job = completed(site, submit(site, "-N2", "--gpus-per-node=1", "--wrap", f"{line}; date +%s.%N >end"))
    summary = site.summary(f"job-{job}.h5")
    end = summary["job"]["begin_epoch_seconds"] + summary["job"]["seconds"]
    assert end == pytest.approx(float((site.folder / "end").read_text()), abs=0.3)
    assert (summary["job"]["complete"], "left_running" in codes(summary)) == (True, True)
    assert "still recording" not in (site.folder / f"slurm-{job}.out").read_text()


def installation(slurm, python):
    """The command, in front of a Python that is this shell script."""
    (slurm.folder / "venv/bin").mkdir(parents=True)
    write_script(slurm, f'{python}\nexec {BIN}/hpcenergy-python "$@"', "venv/bin/hpcenergy-python", "/bin/sh")
    shutil.copy(HPCENERGY, slurm.folder / "venv/bin")
    # The real script then takes this folder for its own.
    (slurm.folder / "venv/bin/real").symlink_to(BIN / "hpcenergy-python")
    path = slurm.folder / "venv/bin/hpcenergy-python"
    path.write_text(path.read_text().replace(f"{BIN}/hpcenergy-python", f"{slurm.folder}/venv/bin/real"))
    return [slurm.folder / "venv/bin/hpcenergy", "-q"]


@pytest.mark.parametrize("fate", ["moved", "no Python", "no json"])
def test_a_queued_script_runs_if_the_installation_has_gone_or_is_broken(slurm, fate):
    wrapper = installation(slurm, f"export PYTHONPATH={slurm.folder}/venv")
    script = write_script(slurm, 'print "@ARGV\\n"; exit 3;', interpreter="/usr/bin/perl -w")
    job = submit(slurm, "--hold", script, "a b", "c", wrapper=wrapper)
    if fate == "moved":
        shutil.rmtree(slurm.folder / "venv")
    elif fate == "no Python":
        write_script(slurm, "", "venv/bin/hpcenergy-python", "/gone/python")
    else:
        (slurm.folder / "venv/json.py").write_text("raise ImportError('json')")
    slurm.run("scontrol", "release", job)
    assert job_facts(slurm, job)["ExitCode"] == "3:0"
    log = (slurm.folder / f"slurm-{job}.out").read_text()
    assert re.fullmatch("hpcenergy: this job is not recorded.*\na b c\n", log)
    assert {path.name for path in slurm.folder.iterdir()} - {"venv"} == {"job.sh", f"slurm-{job}.out"}


def test_a_python_that_needs_a_module_s_libraries_records_a_job_that_exports_nothing(slurm):
    wrapper = installation(slurm, 'case "$LD_LIBRARY_PATH" in */module/lib*) ;; *) exit 127 ;; esac')
    slurm.env["LD_LIBRARY_PATH"] = "/module/lib"
    job = submit(
        slurm, "--wait", "--export=NONE", "--wrap", 'echo "${LD_LIBRARY_PATH-unset}"', wrapper=wrapper
    )
    assert (slurm.folder / f"slurm-{job}.out").read_text() == "unset\n"
    assert slurm.summary(f"job-{job}.h5")["job"]["complete"]


@pytest.mark.parametrize("keeps_preload", [True, False])
def test_a_site_s_wrapper_for_sbatch_is_no_obstacle(slurm, keeps_preload):
    (slurm.folder / "bin").mkdir()
    real = shutil.which("sbatch")
    write_script(slurm, f'{"" if keeps_preload else "unset LD_PRELOAD"}\nexec {real} "$@"', "bin/sbatch")
    slurm.env["PATH"] = f"{slurm.folder}/bin:{os.environ['PATH']}"
    job = submit(slurm, "--wait", write_script(slurm, 'echo "$@" $SLURM_JOB_NAME'), "a")
    assert (slurm.folder / f"slurm-{job}.out").read_text() == "a job.sh\n"
    assert slurm.summary(f"job-{job}.h5")["job"]["command"] == "./job.sh a"

    script = write_script(slurm, "scontrol show job $SLURM_JOB_ID | grep -o 'Command=.*'")
    result = slurm.hpcenergy("sbatch", "--parsable", "--wait", script)
    assert (slurm.folder / f"slurm-{result.stdout.strip()}.out").read_text().startswith("Command=./job.sh\n")
    assert ("is not recorded" in result.stderr) != keeps_preload


def test_the_script_that_slurm_holds_can_be_submitted_again(slurm):
    text = '[ "$1" ] || scontrol write batch_script $SLURM_JOB_ID held.sh; cp "$0" ran$1.sh'
    submit(slurm, "--wait", write_script(slurm, text))
    job = submit(slurm, "--wait", "held.sh", "again")
    assert (slurm.folder / "ranagain.sh").read_text() == (slurm.folder / "job.sh").read_text()
    assert slurm.summary(f"job-{job}.h5")["job"]["complete"]


def test_a_script_that_an_earlier_release_has_queued_is_recorded(slurm):
    options = '{"name": "old.sh", "output": "job.h5", "label": "old", "replay": null, "quiet": true}'
    text = f'#SBATCH -N2\nsrun echo "$@"\n\n# hpcenergy\'s options: {options}'
    script = write_script(slurm, text, interpreter=f"{HPCENERGY} batch-script /bin/bash -e")
    job = submit(slurm, "--wait", script, "a", wrapper=[])
    assert (slurm.folder / f"slurm-{job}.out").read_text() == "a\na\n"
    facts = slurm.summary(f"job-{job}.h5")["job"]
    assert (facts["command"], facts["label"], facts["nodes"]) == ("old.sh a", "old", 2)


def test_our_step_takes_no_network_slot_where_slurm_allows_that(slurm):
    """This Slurm has no such option, so an srun in front of it claims a later version."""
    (slurm.folder / "bin").mkdir()
    slurm.env["PATH"] = f"{slurm.folder}/bin:{os.environ['PATH']}"
    for version, is_asked in (("23.02.0", False), ("23.02.1", True)):
        text = f'[ "$1" = --version ] && exec echo slurm {version}\necho "$@" >line; exec /usr/bin/srun "$@"'
        write_script(slurm, text, "bin/srun")
        job = submit(slurm, "--wait", "--wrap", "true")
        assert ("--network=no_vni" in (slurm.folder / "line").read_text()) == is_asked
        assert slurm.summary(f"job-{job}.h5", "--scope=allocation")["job"]["complete"]


def test_an_external_job_has_no_script_and_keeps_its_words(shell):
    write_script(shell, 'echo "$@"', "sbatch")
    result = shell.hpcenergy("./sbatch", "--external", "-N", "2")
    assert (result.stdout, "is not recorded" in result.stderr) == ("--external -N 2\n", True)
