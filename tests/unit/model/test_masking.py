"""Each line marks its secret with SECRET."""

import random
import shlex
import string

import pytest

from hpcenergy.model import secrets

TAIL = "SECRET0123456789abcdefghij"
MASKED = [
    ("env HF_TOKEN=SECRET OMP_NUM_THREADS=4 a", "env HF_TOKEN=*** OMP_NUM_THREADS=4 a"),
    ("env PGPASSWORD='SECRET, with; spaces' a", "env PGPASSWORD=*** a"),
    ("env AWS_SECRET_ACCESS_KEY=SECRET/x+y DB_PASS=SECRET a", "env AWS_SECRET_ACCESS_KEY=*** DB_PASS=*** a"),
    (
        "env OPENAI_KEY=SECRET MYSQL_PWD=SECRET HF_TOKEN_RW=SECRET",
        "env OPENAI_KEY=*** MYSQL_PWD=*** HF_TOKEN_RW=***",
    ),
    ("mpiexec -genv WANDB_API_KEY SECRET -genv N 4 a", "mpiexec -genv WANDB_API_KEY *** -genv N 4 a"),
    ("mpirun -x GITHUB_PAT=SECRET -x HF_TOKEN a", "mpirun -x GITHUB_PAT=*** -x HF_TOKEN a"),
    ("srun --export=ALL,API_KEY=SECRET,N=4 a", "srun --export=ALL,API_KEY=***,N=4 a"),
    ("srun --export A_TOKEN=SECRET,B_TOKEN=SECRET,ALL a", "srun --export A_TOKEN=***,B_TOKEN=***,ALL a"),
    ("a --password SECRET --api-key=SECRET -token SECRET 7", "a --password *** --api-key=*** -token *** 7"),
    (
        "a --password 1234 --hubToken SECRET db.password=SECRET",
        "a --password *** --hubToken *** db.password=***",
    ),
    (f"a --key {TAIL}", "a --key ***"),
    ("a postgres://me:SECRET@x/y@db:5432/z", "a postgres://me:***@db:5432/z"),
    ("a redis://:SECRET@db --url=https://u:SECRET@h/p", "a redis://:***@db --url=https://u:***@h/p"),
    ("a 'https://h/p?token=SECRET&n=4&sig=SECRET'", "a 'https://h/p?token=***&n=4&sig=***'"),
    ("curl -H 'Authorization: Bearer SECRET' -u me:SECRET", "curl -H 'Authorization: Bearer ***' -u me:***"),
    ("curl -H 'X-Api-Key: SECRET' h", "curl -H 'X-Api-Key: ***' h"),
    ("""a '{"api_key": "SECRET", "n": 4}'""", """a '{"api_key": "***", "n": 4}'"""),
    ("""sh -c 'A_TOKEN=SECRET a --passwd "SECRET b"; c'""", """sh -c 'A_TOKEN=*** a --passwd "***"; c'"""),
    ("sh -c 'mpiexec -genv A_KEY SECRET a'", "sh -c 'mpiexec -genv A_KEY *** a'"),
    (f"a hf_{TAIL} --x=ghp_{TAIL} https://glpat-{TAIL}@h sk-proj-{TAIL}", "a *** --x=*** https://***@h ***"),
    (f"a AKIASECRET0123456789 eyJ{TAIL}.{TAIL}.{TAIL}", "a *** ***"),
]
KEPT = [
    "env OMP_NUM_THREADS=4 TOKENIZERS_PARALLELISM=false PWD=/a MAX_TOKEN=7 USE_TOKEN=1 a",
    "a --max-tokens 2048 --max_new_tokens=64 --tokenizer gpt2 --eos-token '</s>' --token-mixer attention",
    "a --token-file t.txt --password-stdin in --no-password in --use-auth-token true --secret-dir=/d",
    "a --key 3 --sort-key name --key-size 128 --pass 2 --two-pass in --bypass x --keyword=key --author me",
    "a hf_model_directory_of_runs task-0123456789abcdefghijklmn sk-learn-benchmark-large-inputs",
    "a http://h:8080/a@b ssh://git@h/x docker://i:tag --user 1000:1000 me@h:/p --password --verbose",
    "srun --export=ALL,HF_TOKEN,N=4 --gres=gpu:2 lmp -var seed 12345 -in in.melt",
]


@pytest.mark.parametrize(("line", "masked"), MASKED)
def test_a_secret_is_masked_in_words_and_in_a_stored_line(line, masked):
    assert secrets.mask_words(shlex.split(line)) == shlex.split(masked)
    assert secrets.mask_words(shlex.split(masked)) == shlex.split(masked)
    assert shlex.split(secrets.mask_facts({"runs": line})["runs"]) == shlex.split(masked)


@pytest.mark.parametrize("line", KEPT)
def test_words_that_tell_runs_apart_stay(line):
    assert secrets.mask_words(shlex.split(line)) == shlex.split(line)
    assert secrets.mask_words(["sh", "-c", line]) == ["sh", "-c", line]
    assert secrets.mask_facts({"command": line}) == {"command": line}


def test_a_stored_line_that_was_cut_inside_quotes_is_masked():
    assert "SECRET" not in secrets.mask_facts({"command": "env N=4 'A_PASSWORD=a SECRET"})["command"]


def test_no_part_of_any_password_is_left():
    rng = random.Random(1)
    for _ in range(500):
        value = "Q" + "Q".join(rng.choices(string.punctuation.replace(",", "") + " ", k=4)) + "Q"
        for words in (["--password", value], [f"--password={value}"], ["env", f"DB_PASSWORD={value}"]):
            for line in (words, ["sh", "-c", shlex.join(words)]):
                assert "Q" not in "".join(secrets.mask_words(line)), line


def test_a_label_and_tags_are_masked_but_not_what_a_study_sweeps():
    job = {
        "label": f"hf_{TAIL}",
        "tags": {"api_key": "a", "token": "cls", "mesh": "fine"},
        "swept": ["token"],
    }
    masked = secrets.mask_job(job)
    assert (masked["label"], masked["tags"]) == ("***", {"api_key": "***", "token": "cls", "mesh": "fine"})
