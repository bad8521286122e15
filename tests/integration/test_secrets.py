"""No stored or shared file holds a secret of a launch line, and the program gets its real words."""

import json
import shutil

import h5py
import numpy as np

from support.jobs import ROOT, wait_until
from support.scripts import write_script

ECHO = ["sh", "-c", 'echo "$A_TOKEN $*" >>got', "sh"]


def text_of(path):
    if path.suffix != ".h5":
        return path.read_bytes()
    with h5py.File(path) as file:
        return b"".join(file[name][()].tobytes() for name in file if isinstance(file[name], h5py.Dataset))


def leaks(shell):
    files = (
        path for path in shell.folder.rglob("*") if path.is_file() and path.name not in ("got", "job.sh")
    )
    return [path.name for path in files if b"SECRET" in text_of(path)]


def share(shell, name):
    shell.hpcenergy("report", name, "-o", "page.html")
    for kind in ("perfetto", "csv", "trace-v1"):
        shell.hpcenergy("export", name, "--format", kind)
    (shell.folder / "summary.json").write_text(json.dumps(shell.summary(name)))


def test_a_script_s_launch_lines_are_masked_in_the_spool_and_in_all_that_follows(shell):
    program = """sh -c 'echo "$A_TOKEN $*" >>got' sh"""
    lines = [
        f"mpiexec.mpich -iface lo -n 1 -genv A_TOKEN $A_TOKEN {program} --max-tokens 2048",
        f"mpiexec.mpich -iface lo {program} --password SECRET2 : -n 1 {program} --password SECRET2 --quiet",
        "mpiexec.mpich --api-key SECRET3 true 2>/dev/null; true",
    ]
    words = "--no-merge", "run", "--", write_script(shell, "\n".join(lines)), "db://me:SECRET4@host"
    shell.hpcenergy(*words, env={"A_TOKEN": "SECRET1"})
    got = {"SECRET1 --max-tokens 2048", "SECRET1 --password SECRET2", "SECRET1 --password SECRET2 --quiet"}
    assert set((shell.folder / "got").read_text().splitlines()) == got
    assert leaks(shell) == []
    shell.hpcenergy("merge", "job.h5")
    share(shell, "job.h5")
    assert leaks(shell) == []
    assert shell.summary()["steps"][0]["command"].endswith("--max-tokens 2048")


def test_an_older_file_is_masked_when_it_is_shown(shell):
    shutil.copy(ROOT / "tests/data/job-v1.h5", path := shell.folder / "old.h5")
    with h5py.File(path, "a") as file:
        job = json.loads(file["job"][0]) | {"command": ["env", "HF_TOKEN=SECRET", "N=4", "a"]}
        ranks = file["ranks"][()]
        ranks = ranks.astype(
            [(name, "S9999" if name == "details" else ranks.dtype[name]) for name in ranks.dtype.names]
        )
        details = json.loads(ranks["details"][0])
        details["facts"]["program"] = "a --password SECRET"
        ranks["details"][0] = json.dumps(details).encode()
        del file["job"], file["ranks"]
        file["job"], file["ranks"] = np.array([json.dumps(job).encode()]), ranks
    share(shell, "old.h5")
    assert leaks(shell) == ["old.h5"]
    assert shell.summary("old.h5")["job"]["command"] == "env 'HF_TOKEN=***' N=4 a"


def test_a_queued_study_gets_its_real_words_stores_none_and_resumes(slurm):
    def study(token, repeats, *more):
        line = ["--variant", f"a=--password {token}", "--", "env", f"A_TOKEN={token}", *ECHO, "{variant}"]
        slurm.hpcenergy("study", "-o", "study", "--warm-ups", 0, "--repeats", repeats, *more, *line)

    study("SECRET1", 1, "--sbatch=-N1")
    wait_until(lambda: not slurm.run("squeue", "-h").stdout)
    assert leaks(slurm) == []
    # As an earlier release has left it.
    plan = slurm.folder / "study/study.json"
    plan.write_text(plan.read_text().replace("***", "SECRET1"))
    study("SECRET2", 2)
    assert (slurm.folder / "got").read_text() == "SECRET1 --password SECRET1\nSECRET2 --password SECRET2\n"
    assert leaks(slurm) == []
