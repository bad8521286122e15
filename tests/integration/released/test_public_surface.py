"""What the user docs of the last release promise is still there, unless CHANGELOG.md says that it is removed.

Adding a name needs no change here. To remove one, write a line in CHANGELOG.md that has the word "removed"
and the name in backticks. At a release, write the list again: python -m pytest --write-surface -k surface

Each part of the surface yields pairs of an owner and a name, such as ("option study", "--ranks").
"""

import contextlib
import csv
import inspect
import io
import itertools
import re
import subprocess
import typing
from enum import EnumMeta

import pytest
import typer

import hpcenergy
from hpcenergy.cli import main
from hpcenergy.system.installation import native_path
from support.jobs import ROOT, need_program
from support.shapes import RESULTS

DATA = ROOT / "tests/data"
LIST = DATA / "public-surface.txt"
USER_DOCS = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.stem != "architecture")]
#: The docs define these once for all the keys that hold one. They are known by some of their own keys.
SHAPES = {"figure": {"value", "low", "high"}, "breakdown": {"total", "gpu", "cpu", "ram"}}


def code_words(text):
    """Return the names that a Markdown text shows as code."""
    code = re.findall(r"```.*?```|`[^`\n]+`|^    [^\n]*", text, re.DOTALL | re.MULTILINE)
    return set(re.findall(r"[\w-]+", " ".join(code)))


SHOWN = code_words("\n".join(page.read_text() for page in USER_DOCS))


def choices(annotation):
    if isinstance(annotation, EnumMeta):
        return [member.value for member in annotation]
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def command_line():
    group = typer.main.get_group(main.app)
    for name, command in [("hpcenergy", group), *group.commands.items()]:
        yield "command", name
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                for word in [*option.opts, *option.secondary_opts]:
                    yield f"option {name}", word
                for choice in choices(typing.get_type_hints(command.callback)[option.name]):
                    yield f"option {name} {option.opts[-1]}", choice
                if option.envvar:
                    yield "variable", option.envvar


def other_variables():
    sources = [*ROOT.glob("hpcenergy/**/*.py"), *ROOT.glob("launch/**/*.[ch]")]
    code = "".join(source.read_text() for source in sources)
    return {("variable", name) for name in re.findall(r'"(HPCENERGY_\w+)"', code)}


def json_keys(kind, owner):
    """The types stand for the results, since other tests hold each result to its type."""
    if not typing.is_typeddict(kind):
        for inner in typing.get_args(kind):
            yield from json_keys(inner, owner)
        return
    hints = typing.get_type_hints(kind)
    for shape, keys in SHAPES.items():
        if keys <= hints.keys():
            parent, _, key = owner.rpartition(" ")
            yield parent, f"{key}={shape}"
            owner = f"json {shape}"
    for key, inner in hints.items():
        yield owner, key
        yield from json_keys(inner, f"{owner} {key}")


def printed(*words):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as stdout:
        patch.chdir(DATA)
        main.run([str(word) for word in words])
    return stdout.getvalue()


def csv_columns(folder):
    """With their places, since scripts cut columns by number."""
    job = "h200-solo.h5"
    tables = {
        words[0]: printed(*words, "--format", "csv")
        for words in (["summarize", job], ["scaling", job], ["compare", job, job])
    }
    for name in ("csv", "trace-v1"):
        printed("export", job, "--format", name, "-o", folder / name)
        tables |= {f"export {name} {file.name}": file.read_text() for file in (folder / name).rglob("*.csv")}
    traced = "h100-kernels/graph.h5"
    tables["summarize --kernels"] = printed("summarize", traced, "--format", "csv", "--kernels")
    printed("export", traced, "--format", "csv", "-o", folder / "traced")
    tables["export csv gpu_calls.csv"] = (folder / "traced/gpu_calls.csv").read_text()
    for name, text in tables.items():
        for place, column in enumerate(next(csv.reader(io.StringIO(text))), 1):
            yield f"csv {name}", f"{column}={place}"


def python_names():
    def described(owner, name, thing):
        yield owner, name
        if inspect.isfunction(thing) or thing is hpcenergy.region:
            for parameter in inspect.signature(thing).parameters.values():
                yield f"{owner} {name}", str(parameter.replace(annotation=parameter.empty))

    for name in hpcenergy.__all__:
        yield from described("python", name, getattr(hpcenergy, name))
    job = hpcenergy.load(DATA / "job-v1.h5")
    for name, member in vars(type(job)).items():
        if not name.startswith("_"):
            yield from described("python load()", name, member)
    yield from (("python load() calls()", column) for column in job.calls())
    yield from (("python load() traces()", field) for field in next(iter(job.traces().values()))._fields)


def c_symbols():
    """A program that was built with an older header still looks up the hook's functions by name."""
    include = ROOT / "launch/include"
    header = (include / "hpcenergy.h").read_text()
    declared = re.findall(r"^static __inline__ (\w+) (hpcenergy_\w*[a-z])(\(.*?\))", header, re.MULTILINE)
    for result, name, parameters in declared:
        yield "c", f"{name}={result}{parameters}"
    [public] = re.findall(r"public :: (.*)", (include / "hpcenergy.f90").read_text())
    yield from (("fortran", name) for name in public.split(", "))
    command = [need_program("nm"), "-D", "--defined-only", native_path("libhpcenergy.so")]
    exported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    called = {f"hpcenergy_hook_{name}" for name in re.findall(r'HPCENERGY_CALL_\("(\w+)"', header)}
    yield from (("symbol", name) for name in exported if name in called)


def bare(name):
    """Return a name without its default, place or type."""
    return name.partition("=")[0].lstrip("*")


def is_promised(owner, name):
    """Keys and variables count if the docs show them. The docs promise all of the other kinds."""
    return bare(name) in SHOWN or not owner.startswith(("json", "variable"))


def read_list():
    lines = (line.split(": ") for line in LIST.read_text().splitlines())
    return {(owner, name) for owner, names in lines for name in names.split(" | ")}


def write_list(promises):
    typed = {(owner, bare(name)) for owner, name in promises if name != bare(name)}
    owners = itertools.groupby(sorted(promises - typed), key=lambda pair: pair[0])
    LIST.write_text("".join(f"{owner}: {' | '.join(name for _, name in pairs)}\n" for owner, pairs in owners))


def broken_promises(promised, surface, changelog):
    """List what is gone, unless the changelog's newest section names it, or what held it, as removed."""
    newest = changelog.split("\n## ")[1]
    removed = code_words("\n".join(re.findall(r"(?im)^.*\bremoved\b.*$", newest)))
    gone = promised - surface
    excused = {(owner, bare(name)) for owner, name in gone if bare(name) in removed}
    with_them = {name for owner, name in excused if owner == "command"}
    return sorted(
        (owner, name)
        for owner, name in gone
        if (owner, bare(name)) not in excused
        and not any(f"{owner} ".startswith(f"{parent} {key} ") for parent, key in excused)
        and not with_them.intersection(owner.split()[1:2])
    )


def test_all_that_the_docs_promised_is_still_there(tmp_path, request):
    options = set(command_line())
    keys = (pair for command, kind in RESULTS.items() for pair in json_keys(kind, f"json {command}"))
    surface = {*options, *other_variables(), *keys, *csv_columns(tmp_path), *python_names(), *c_symbols()}
    if request.config.getoption("--write-surface"):
        write_list(options | {pair for pair in surface if is_promised(*pair)})
    assert broken_promises(read_list(), surface, (ROOT / "CHANGELOG.md").read_text()) == []


@pytest.mark.parametrize(
    ("entry", "broken"),
    [
        ("- The key `slurm` is removed.", []),
        ("- The key `job_id` is removed.", [("json summarize", "slurm")]),
        ("- `slurm` is faster.", [("json summarize", "slurm"), ("json summarize slurm", "job_id")]),
        ("## 0.1\n- Removed `slurm`.", [("json summarize", "slurm"), ("json summarize slurm", "job_id")]),
    ],
)
def test_a_name_may_go_only_if_the_changelog_says_so(entry, broken):
    promised = {("json summarize", "slurm"), ("json summarize slurm", "job_id"), ("json summarize", "job")}
    surface = {("json summarize", "job"), ("json summarize", "a_new_key")}
    assert broken_promises(promised, surface, f"# Changelog\n\n## Unreleased\n\n{entry}\n") == broken
