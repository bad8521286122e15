"""What scripts may rely on. tests/data/public-surface.txt lists it, and lines are only ever added.

After adding to the surface on purpose, write the list again: python -m pytest --write-surface -k surface
"""

import contextlib
import csv
import inspect
import io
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
from support.shapes import RESULTS, key_paths

DATA = ROOT / "tests/data"
LIST = DATA / "public-surface.txt"


def choices(annotation):
    if isinstance(annotation, EnumMeta):
        return [member.value for member in annotation]
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def command_line():
    group = typer.main.get_group(main.app)
    for name, command in [("hpcenergy", group), *group.commands.items()]:
        yield f"command {name}"
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                for word in [*option.opts, *option.secondary_opts]:
                    yield f"option {name} {word}"
                for choice in choices(typing.get_type_hints(command.callback)[option.name]):
                    yield f"option {name} {option.opts[-1]} {choice}"
                if option.envvar:
                    yield f"variable {option.envvar}"


def other_variables():
    """Those that the manual names, and the code really reads or sets."""
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    sources = [*ROOT.glob("hpcenergy/**/*.py"), *ROOT.glob("launch/**/*.[ch]")]
    code = "".join(source.read_text() for source in sources)
    return {f"variable {name}" for name in re.findall(r"HPCENERGY_\w+", manual) if f'"{name}"' in code}


def json_keys():
    """The types stand for the results, since other tests hold each result to its type."""
    for command, kind in RESULTS.items():
        yield from key_paths(kind, f"json {command}")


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
            yield f"csv {name} {place} {column}"


def python_names():
    def described(name, thing):
        yield f"python {name}"
        if inspect.isfunction(thing) or thing is hpcenergy.region:
            for parameter in inspect.signature(thing).parameters.values():
                yield f"python {name} {parameter.replace(annotation=parameter.empty)}"

    for name in hpcenergy.__all__:
        yield from described(name, getattr(hpcenergy, name))
    job = hpcenergy.load(DATA / "job-v1.h5")
    for name, member in vars(type(job)).items():
        if not name.startswith("_"):
            yield from described(f"load().{name}", member)
    yield from (f"python load().calls() {column}" for column in job.calls())
    yield from (f"python load().traces() {field}" for field in next(iter(job.traces().values()))._fields)


def c_symbols():
    """A program that was built with an older header still looks up the hook's functions by name."""
    include = ROOT / "launch/include"
    header = (include / "hpcenergy.h").read_text()
    for declaration in re.findall(
        r"^static __inline__ (\w+ hpcenergy_\w*[a-z]\(.*?\))", header, re.MULTILINE
    ):
        yield f"c {declaration}"
    [public] = re.findall(r"public :: (.*)", (include / "hpcenergy.f90").read_text())
    yield from (f"fortran {name}" for name in public.split(", "))
    command = [need_program("nm"), "-D", "--defined-only", native_path("libhpcenergy.so")]
    exported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    called = {f"hpcenergy_hook_{name}" for name in re.findall(r'HPCENERGY_CALL_\("(\w+)"', header)}
    yield from (f"symbol {name}" for name in exported if name in called)


def test_the_public_surface_is_the_listed_one(tmp_path, request):
    parts = command_line(), other_variables(), json_keys(), csv_columns(tmp_path), python_names(), c_symbols()
    surface, listed = {line for part in parts for line in part}, set(LIST.read_text().splitlines())
    assert sorted(listed - surface) == [], "a release had these, so they must stay"
    if request.config.getoption("--write-surface"):
        LIST.write_text("".join(f"{line}\n" for line in sorted(surface)))
    else:
        assert sorted(surface - listed) == [], "these are new; if that is meant, add --write-surface"
