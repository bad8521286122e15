"""The entry point: one place that turns every expected failure into one line."""

from __future__ import annotations

import difflib
import errno
import functools
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from hpcenergy.cli import convert, doctor, jobs, merge, reading, record, report, roofline, start, study
from hpcenergy.cli.console import say
from hpcenergy.cli.help import Command, Program
from hpcenergy.errors import Error
from hpcenergy.system import installation, site_config
from hpcenergy.system.installation import native_path
from hpcenergy.wrapper import sbatch
from hpcenergy.wrapper.launchers.launch_line import launcher_kind


def include_path() -> None:
    """Print the folder of hpcenergy.h and hpcenergy.f90."""
    print(native_path("include"))


def _purpose(script: str) -> str:
    """Return what a template is for, which it says after its first empty comment."""
    return script.partition("\n#\n# ")[2].partition("\n")[0].rstrip(":")


def template(
    name: Annotated[str | None, typer.Argument(help="Without a name, the templates are listed.")] = None,
) -> None:
    """Print a Slurm batch script to start from."""
    paths = sorted(Path(native_path("templates")).glob("*.sbatch"), key=lambda path: path.stem)
    scripts = {path.stem: path.read_text() for path in paths}
    if name is None:
        for known, script in scripts.items():
            print(f"{known:<13}{_purpose(script)}")
    elif (stem := name.removesuffix(".sbatch")) in scripts:
        print(scripts[stem], end="")
    else:
        raise Error(f"there is no template {name!r}", f"choose from {', '.join(scripts)}")


USAGE_ERROR = 2

_HELP = ["-h", "--help"]
#: Under ``run``, these would have us measure a machine that does none of the work.
_START_ELSEWHERE = {"salloc", "qsub", "bsub", "ssh"}
_OTHER_LAUNCHERS = {"mpirun_rsh", "charmrun", "pbsdsh", "blaunch", "pdsh", "clush", "mpiexec_mpt"}

app = typer.Typer(
    cls=Program,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": _HELP},
)
app.callback(invoke_without_command=True, subcommand_metavar="LAUNCHER ARGS... | COMMAND ARGS...")(
    record.options
)
_command = functools.partial(app.command, cls=Command)
_command("run")(record.run)
_command("exec")(record.exec_)
_command("merge")(merge.merge)
_command("import")(convert.import_)
_command("summarize")(reading.summarize)
_command("scaling")(reading.scaling)
_command("compare")(reading.compare)
_command("jobs")(jobs.jobs)
_command("report")(report.report)
_command("export")(convert.export)
_command("include-path")(include_path)
_command("doctor")(doctor.doctor)
_command("calibrate")(doctor.calibrate)
_command("roofline")(roofline.roofline)
_command("study", context_settings=study.SETTINGS)(study.study)
_command("template")(template)


def _takes_next_word(word: str, valued: dict[str, bool]) -> bool:
    """Tell whether an option's value is the next word. ``valued`` says which options have one."""
    name, equals, _ = word.partition("=")
    if word.startswith("--"):
        if name in valued:
            return valued[name] and not equals
    else:
        # Letters may be run together, and the last may have its value attached.
        for end, letter in enumerate(word[1:], start=2):
            if f"-{letter}" not in valued:
                break
            if valued[f"-{letter}"] or end == len(word):
                return valued[f"-{letter}"] and end == len(word)
    close = difflib.get_close_matches(name, valued, 1, 0.8)
    advice = f"did you mean {close[0]}?" if close else "a launcher's own options follow its name"
    raise Error(f"unknown option {name}", advice)


class _Line(NamedTuple):
    """A command line, split so that the job's words never meet a parser, which would eat or reorder some."""

    ours: list[str]
    command: str | None
    job: list[str]


def _split(words: list[str], valued: dict[str, bool], commands: set[str]) -> _Line:
    """Find the command, which is the first word after the options, and where the job's words begin."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        at += 1 + _takes_next_word(words[at], valued)
    if at >= len(words):
        return _Line(words, None, [])
    ours, (first, *rest) = words[:at], words[at:]
    if first in commands - {"run", "exec"}:
        return _Line(words, first, [])
    if first == "--":
        return _Line([*ours, "run"], "run", rest)
    if launcher_kind(first) or sbatch.is_sbatch([first]):
        return _Line([*ours, "run"], "run", [first, *rest])
    if os.path.basename(first) in _START_ELSEWHERE:
        raise Error(
            f"{first} starts the job on other machines",
            "put hpcenergy before the launch lines inside the job",
        )
    if first not in commands:
        close = difflib.get_close_matches(first, [*commands, "srun", "mpirun", "mpiexec", "sbatch"], 1, 0.8)
        advice = (
            f"did you mean {close[0]}?"
            if close
            else f"for a program or a script, write: hpcenergy run -- {first}"
        )
        if first in _OTHER_LAUNCHERS:
            advice = f"use: {first} ... hpcenergy --spool DIR exec -- PROGRAM, then: hpcenergy merge DIR"
        raise Error(f"{first!r} is not a command or a known launcher", advice)
    if rest and rest[0] in _HELP:
        return _Line(words, first, [])
    if rest[:1] == ["--"]:
        return _Line([*ours, first], first, rest[1:])
    if rest and rest[0].startswith("-"):
        raise Error(f"{rest[0]} must come before {first!r}, as in: hpcenergy -o job.h5 {first} -- PROGRAM")
    return _Line([*ours, first], first, rest)


@functools.cache
def parser() -> typer.core.TyperGroup:
    """Build the parser of all the commands."""
    return typer.main.get_group(app)


def run(words: Sequence[str]) -> int:
    """Carry out a command line, and return the exit status."""
    group = parser()
    valued = {name: not getattr(option, "is_flag", True) for option in group.params for name in option.opts}
    valued |= dict.fromkeys(_HELP, False)
    try:
        ours, command, job = _split(list(words) or ["--help"], valued, set(group.commands))
        config = site_config.SiteConfig()
        if command in record.RECORDING_COMMANDS:
            config = site_config.load()
        else:
            installation.lift_limits()  # No job inherits them from here.
        request = record.Request(job, config.tdp)
        status = group.main(
            ours, "hpcenergy", standalone_mode=False, obj=request, default_map=config.defaults
        )
    except Error as error:
        say(str(error))
        return USAGE_ERROR
    except SystemExit as error:
        # Typer turns a closed pipe into status 1, which from compare would mean a regression.
        raise error.__context__ if isinstance(error.__context__, BrokenPipeError) else error from None
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Typer's usage errors, whose classes have moved between its versions.
        if not hasattr(error, "format_message"):
            raise
        say(f"{' '.join(error.format_message().split()).rstrip('.')}; see hpcenergy --help")
        return USAGE_ERROR
    return status or 0


def main() -> None:
    """Run as a program, and end quietly if the output's reader has gone."""
    start.set_up_libraries()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = run(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        say(f"cannot write the result: {error.strerror}; send it elsewhere")
        os._exit(USAGE_ERROR)  # Python's own exit would try the write again, and complain.
    sys.exit(status)
