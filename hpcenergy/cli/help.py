"""How --help is laid out: first the few options that most people need, and then groups."""

from __future__ import annotations

import re
from typing import Any

from typer.core import TyperCommand, TyperGroup

_COMMANDS = {
    "Commands that record": "run exec study merge import",
    "Commands that read job files": "summarize report compare scaling jobs export",
    "Commands about this machine": "doctor calibrate roofline",
    "Commands for your scripts and programs": "template include-path",
}

_COMMON = "Common options"
_COUNTED = {"What is counted": "--scope --from --to --gpus --kernel-power"}
_WORK = {"Energy per unit of work": "--work --work-unit --work-pattern --work-from --work-matches"}
_COST = {"Carbon and cost": "--pue --carbon --price"}

#: For each command with many options, its groups. An option stands in the first group that names it.
_OPTIONS = {
    "hpcenergy": {
        _COMMON: "--output --label --work --kernels --mpi",
        **_WORK,
        "Parts and groups of runs": "--phase --phase-log --tag",
        **_COST,
        "GPU kernels and regions": "--all-kernels --cupti --spaced --sync --fence --roctx --old-kokkos",
        "Replay of kernels": "--replay --replay-exit --replay-after --replay-skip",
        "Hardware and sensors": "--allocation --gpus --sensors --tdp --ram-watts",
        "How the job is recorded": "--spool --no-merge --no-preload --no-stacks --max-events",
    },
    "summarize": {
        _COMMON: "--format --region --by --verbose --methods",
        "Rows of the tables": "--all --sort --flat --filter --kernels",
        **_COUNTED,
        **_WORK,
        **_COST,
    },
    "compare": {_COMMON: "--format --region --by --fail-above --all --methods", **_COUNTED, **_WORK, **_COST},
    "scaling": {_COMMON: "--format --region --by --weak --methods", **_COUNTED, **_WORK, **_COST},
    "report": {
        _COMMON: "--output --title --region --by",
        "Kind of report": "--kind --place",
        "Images": "--plot --width --height",
        **_COUNTED,
        **_WORK,
        **_COST,
    },
    "study": {
        _COMMON: "--output --ranks --variant --sweep --repeats",
        "How the runs are made": "--warm-ups --seed --sbatch",
        **_COST,
    },
}

#: The widest name that has its text beside it. A wider one has it below.
_NAME_COLUMNS = 22
#: The bounds that Typer adds to a number's text. A value outside them is refused with the bounds.
_BOUNDS = re.compile(r"; \d+<=x<=\d+|  \[\d+<=x<=\d+\]")

# The types of a context and a formatter have moved between Typer's versions, so they are Any here.


def _write(formatter: Any, title: str, rows: list[tuple[str, str]]) -> None:
    """Write a section, with its texts in the same column as those of every other section."""
    if rows:
        with formatter.section(title):
            padded = [(name.ljust(_NAME_COLUMNS), _BOUNDS.sub("", text)) for name, text in rows]
            formatter.write_dl(padded, col_max=_NAME_COLUMNS)


def _sections(command: TyperCommand | TyperGroup, context: Any) -> dict[str, list[tuple[str, str]]]:
    """Sort a command's parameters into titled lists of a name and a text."""
    arguments, left = [], {}
    for parameter in command.get_params(context):
        row = parameter.get_help_record(context)
        if row and parameter.param_type_name == "option":
            left[max(parameter.opts, key=len)] = row
        elif row and row[1]:
            arguments.append(row)
    groups = _OPTIONS.get(context.info_name, {})
    sections = {"Arguments": arguments}
    for title, flags in groups.items():
        sections[title] = [left.pop(flag) for flag in flags.split() if flag in left]
    return sections | {"Other options" if groups else "Options": list(left.values())}


class Command(TyperCommand):
    """A command whose --help has its options in groups."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, rows in _sections(self, ctx).items():
            _write(formatter, title, rows)


class Program(TyperGroup):
    """hpcenergy itself, whose --help has the commands between the common options and the rest."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = _sections(self, ctx)
        _write(formatter, _COMMON, sections.pop(_COMMON))
        for title, names in _COMMANDS.items():
            texts = [(name, self.commands[name].help or "") for name in names.split()]
            _write(formatter, title, [(name, text.partition("\n\n")[0]) for name, text in texts])
        for title, rows in sections.items():
            _write(formatter, title, rows)
