import random
from pathlib import Path

import pytest

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers.launch_line import launcher_kind, parse

from .lines import SHIM, executable, parsed, refusal, wrapped


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("srun", "srun /opt/slurm/bin/srun"),
        (
            "mpirun",
            "mpirun mpiexec mpirun.openmpi ./mpiexec.mpich mpiexec.hydra orterun prterun mpirun-mpich-mp",
        ),
        (None, "python sbatch mpirun_rsh srunner srun.sh /srun/solver flux-solver lrun.py"),
        *((kind, f"{kind} /site/bin/{kind}") for kind in ("flux", "ibrun", "jsrun", "lrun", "aprun")),
    ],
)
def test_launchers_are_known_by_name(kind, words):
    assert {launcher_kind(word) for word in words.split()} == {kind}


def test_a_link_to_a_launcher_is_that_launcher():
    Path("bin/launch").symlink_to(executable("slurm/srun"))
    assert launcher_kind("launch") == "srun"


@pytest.mark.parametrize(
    "head",
    [
        "srun",
        "srun -n 2 -N1 --gpus-per-task=1 --cpu-bind cores",
        "srun -lun 2",
        "srun -lun2",
        "srun --ntasks-per-no 2 --part debug --unbuf",
        "srun --exclusive",
        "srun --exclusive=user -K",
        "srun -K1 -I60 --nice",
        "srun --mem 1G",
        "srun --export=NONE",
        "srun --comment -- -J ./solver",
        "srun --comment --work",
        "srun --new=1",
        "srun --new -n 2",
        "srun --new --",
        "srun --new 3 -n 2 --newer input.txt --",
        "mpirun -np 2 --mca btl self,tcp -x A=B --bind-to core",
        "mpirun --mca opal_x -1 --oversubscribe",
        "mpirun --map-by=ppr:2:node",
        "mpiexec -genv A B -genv C=D -env E -n -ppn 2",
        "mpiexec -genv=A B -l",
        "mpiexec -trace",
        "mpiexec -check_mpi libVTmc.so",
        "mpirun --newmca key value --",
        "mpiexec.hydra -s all -PPN 2",
        "orterun -qv -d",
        "orterun --display-topo",
        "prterun --oversub --dvm file:x",
        "prterun --set-env A=1 --prepend-env PATH[:] run --append-env B[,] python --unset-env C",
        "prterun --activate a --alloc-id 1 --alloc-refid b --session-id 2 --arch x86 --file f",
        "srun --mp pmi2 --uenv a/1 --view b --repo c --uenv-passthrough ignore",
    ],
)
@pytest.mark.parametrize("command", ["./solver", "./bind.sh ./solver -n 3 -- --work 5 -o out.h5"])
def test_the_program_is_found(head, command):
    assert parsed(f"{head} {command}").programs == [command.split()]


@pytest.mark.parametrize(
    "line",
    [
        "srun --new ./solver",
        "srun --new 3 ./solver",
        "srun -lY ./solver",
        "srun --gpu 1 ./solver",
        "srun --new ./solver -n 2 input.txt",
        "srun --new ./solver -- x",
        "srun --new solver -- python",
        "srun --new ./slover -- x",
        "srun --new ./solver -v -- python",
        "srun --new 3 ./solver -- x",
        "srun --new ./solver : -n 1 -- python",
        "mpirun --new 3 ./solver -- python",
        "mpiexec -d 8 ./solver",
    ],
)
def test_an_ambiguous_line_asks_for_dashes(line):
    assert "put -- before the program" in refusal(line)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("srun -o job.h5 ./solver", "put -o before srun"),
        ("srun -lojob.H5 ./solver", "put -o before srun"),
        ("srun --out=job.hdf5 ./solver", "put -o before srun"),
        ("mpirun -o job.h5 ./solver", "put -o before mpirun"),
        ("srun --work 5 ./solver", "--work is an option of hpcenergy; put it before srun"),
        ("mpiexec --fence=never ./solver", "put it before mpiexec"),
        ("srun --kernels -n 2 ./solver", "put it before srun"),
        ("srun --send-libs ./solver", "drop --send-libs, and keep the program on a shared file system"),
        ("srun --bcast ./solver", "in sbatch or salloc"),
        ("srun --container-mounts /a --container-image x ./solver", "hpcenergy merge DIR"),
        ("mpirun --app input.txt", "hpcenergy merge DIR"),
        ("mpiexec -configfile input.txt", "hpcenergy merge DIR"),
        ("orterun -s ./solver", "drop -s"),
        ("srun", "starts no program"),
        ("srun -n", "starts no program"),
        ("srun -n 2 --", "starts no program"),
        ("srun --help", "starts no program"),
        ("mpirun --help all", "starts no program"),
        ("poe ./solver", "not a known launcher"),
        ("srun ./slover", "no such program"),
        ("srun /no/such/prog", "no such program"),
        ("srun -N2 /tmp/no/such/prog", "no such program"),
        ("srun slover", "no such program on PATH"),
        ("srun ''", "no such program"),
        ("srun -D run ./solver", "the ranks start in 'run'"),
        ("mpiexec.hydra solver", "no such program on PATH"),
        ("mpirun ./solver : ./slover", "slover"),
        ("srun ./input.txt", "not an executable file"),
        ("srun ./run", "not an executable file"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(line, hint):
    assert hint in refusal(line)


@pytest.mark.parametrize(
    "line",
    [
        "srun -o job.log python",
        "srun solver",
        "srun --chdir=run ./inner",
        "orterun solver",
        "mpirun -wdir run inner",
        "mpirun -path run inner",
        "mpirun -x PATH=/opt/bin elsewhere",
        "mpiexec -genv PATH /opt/bin elsewhere",
        "mpirun -host a,b /local/solver",
        "prterun --prepend-env PATH[:] /opt/bin elsewhere",
    ],
)
def test_a_program_that_the_ranks_may_find_is_let_through(line):
    parsed(line).check_programs()


def test_a_node_local_program_may_be_absent_only_off_the_jobs_nodes(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    parsed("srun /tmp/no/such/prog").check_programs()
    parsed("srun -D /local/7 solver").check_programs()
    assert "no such program" in refusal("srun ./slover")
    assert "no such program" in refusal("srun /no/such/prog")
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    assert "no such program" in refusal("srun /tmp/no/such/prog")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("srun -n 2 ./solver -- x", "srun --job-name=solver -n 2 SHIM ./solver -- x"),
        ("srun --new -- ./solver", "srun --job-name=solver --new -- SHIM ./solver"),
        ("srun -lJmine ./solver", "srun -lJmine SHIM ./solver"),
        ("srun -n1 : -n2 ./solver", "srun --job-name=solver -n1 : -n2 SHIM ./solver"),
        ("mpiexec --new 1 -- ./solver -- x", "mpiexec --new 1 SHIM ./solver -- x"),
        ("mpirun -n 1 a x : -n 2 b", "mpirun -n 1 SHIM a x : -n 2 SHIM b"),
        ("mpirun -path run inner : -path other inner", "mpirun SHIM run/inner : SHIM other/inner"),
        ("orterun -path run inner : inner", "orterun SHIM run/inner : SHIM run/inner"),
        ("prterun -path run inner : inner", "prterun SHIM run/inner : SHIM inner"),
    ],
)
def test_the_shim_goes_before_each_program(line, expected):
    assert wrapped(line) == expected


def test_a_step_is_named_after_its_program_and_its_ranks_keep_the_jobs_name(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NAME", "batch")
    step = "--job-name={0} /usr/bin/env SLURM_JOB_NAME=batch SHIM {0}".format
    assert wrapped("srun a : b") == f"srun {step('a')} : {step('b')}"
    assert wrapped("srun -J mine a") == "srun -J mine SHIM a"
    assert wrapped("mpirun a") == "mpirun SHIM a"


def test_a_new_job_keeps_the_name_from_the_environment(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NAME", "mine")
    assert wrapped("srun a") == "srun SHIM a"


@pytest.mark.parametrize(
    ("line", "folders", "first"),
    [
        ("srun solver", ["."], False),
        ("srun --export=NONE solver", ["."], True),
        ("srun --export=ALL,A=1 solver", ["."], False),
        ("orterun solver", ["."], False),
        ("orterun -path run:other inner", ["run", "other", "."], True),
        ("orterun -path run python", ["run"], True),
        ("mpiexec.hydra python", [], False),
    ],
)
def test_the_shim_learns_where_the_launcher_would_look(line, folders, first):
    assert (parsed(line).search_path, parsed(line).search_first) == (folders, first)


def test_a_program_on_our_path_is_found_when_the_ranks_get_no_path(tmp_path):
    assert parsed("srun --export=NONE python").search_path == [".", str(tmp_path / "bin")]


@pytest.mark.parametrize("evidence", ["link", "sibling", "version"])
def test_the_family_decides_an_option_that_differs(evidence):
    if evidence == "link":
        Path("bin/mpirun").symlink_to(executable("mpi/mpiexec.hydra"))
    elif evidence == "sibling":
        executable("bin/mpirun")
        executable("bin/hydra_pmi_proxy")
    else:
        executable("bin/mpirun", "echo 'HYDRA build details:'")
    assert parsed("mpirun -s all ./solver").programs == [["./solver"]]


def test_an_ordinary_line_does_not_run_the_launcher():
    executable("bin/mpirun", ": > ran")
    parsed("mpirun -n 2 --mca a b solver").check_programs()
    assert not Path("ran").exists()


# Written apart from the parser's tables. Each {} is a value.
GRAMMARS = {
    "srun": "-n {}|-n2|-lc {}|-uvN1|--comment {}|--comment={}|--parti {}|--exclusive|--nice={}|-K|-K1|-l",
    "orterun": "-np {}|--mca {} {}|-x {}|--bind-to {}|--oversubscribe|-d|-H {}|--display-topo",
    "prterun": "-n {}|--prtemca {} {}|--map-by={}|--tag-out|--dvm {}|--stop-in-app",
    "mpiexec.hydra": "-n {}|-genv A {}|-genv A={}|-env=A {}|-l|-s {}|--ppn={}|-print-all-exitcodes",
}
VALUES = ["2", "", "a b", "a=b", "./solver", "python", "input.txt", "-", "-1", "-n", "--", "--work", "x:y"]
PLAIN_VALUES = [value for value in VALUES if value == "-" or not value.startswith("-")]
COMMANDS = ["./solver", "./bind.sh", "python", "run/inner"]
ARGUMENTS = [*VALUES, "-o", "job.h5", "--help", "--multi-prog", "-J"]


def random_segment(rng, launcher, unknown):
    head = []
    for _ in range(rng.randrange(5)):
        if unknown and rng.random() < 0.4:
            count = rng.randint(0, 1 if launcher == "srun" else 2)
            head += rng.choice([["--new=1"], ["--new", *rng.choices(PLAIN_VALUES, k=count)]])
        else:
            head += [
                word.format(rng.choice(VALUES)) for word in rng.choice(GRAMMARS[launcher].split("|")).split()
            ]
    dashes = ["--"] if rng.random() < 0.3 else []
    return head, dashes, [rng.choice(COMMANDS), *rng.choices(ARGUMENTS, k=rng.randrange(5))]


@pytest.mark.parametrize("unknown", [False, True])
@pytest.mark.parametrize("launcher", GRAMMARS)
def test_a_random_line_gives_its_true_programs_or_is_refused(launcher, unknown):
    found = 0
    for seed in range(1000):
        rng = random.Random(seed)
        segments = [random_segment(rng, launcher, unknown) for _ in range(rng.choice([1, 1, 2, 3]))]
        argv, expected = [], []
        for head, dashes, command in segments:
            argv += [":", *head, *dashes, *command]
            expected += [":", *head, *(dashes if launcher == "srun" else []), *SHIM, *command]
        argv[0] = expected[0] = launcher
        try:
            line, message = parse(argv), ""
        except Error as error:
            line, message = None, str(error)
        if line is None:
            assert unknown, argv
            assert "put -- before the program" in message, argv
            continue
        found += 1
        assert line.programs == [command for _, _, command in segments], argv
        assert [word for word in line.wrapped(SHIM) if not word.startswith("--job-name=")] == expected
    assert found > 400
