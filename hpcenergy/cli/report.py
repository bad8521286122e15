"""hpcenergy report."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from hpcenergy.cli import reading
from hpcenergy.cli.console import say
from hpcenergy.errors import Error
from hpcenergy.render.text.cells import shorten
from hpcenergy.system import output_files

if TYPE_CHECKING:
    from hpcenergy.api.open import ReadOptions
    from hpcenergy.render.report.files import Look
    from hpcenergy.render.report.page import Page

_SUFFIXES = [".html", ".png", ".svg", ".pdf"]
_KERNEL_POWER_USE = "--kernel-power is for a job, once, or for a comparison", "leave it out"


class Kind(str, Enum):
    job = "job"
    compare = "compare"
    study = "study"
    roofline = "roofline"


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def check_report(path: str, plot: str | None = None) -> None:
    """Refuse what can be refused before any work is done."""
    if _suffix(path) not in _SUFFIXES:
        raise Error(f"cannot write a report as {path!r}", f"end the name in one of {', '.join(_SUFFIXES)}")
    if plot is not None and _suffix(path) == ".html":
        raise Error("--plot picks the plot for an image", "add -o NAME.png, NAME.svg or NAME.pdf")
    if not all(map(importlib.util.find_spec, ["altair", "vl_convert"])):
        raise Error("a report needs the plot extra", "get it with: pip install altair vl-convert-python")
    output_files.check_writable(path)


def write_report(page: Page, path: str, plot: str | None = None, look: Look | None = None) -> None:
    """Write a page, or its plots, in the form that the path's ending names."""
    from hpcenergy.render.report import files
    from hpcenergy.render.report.page import Messages, Plot

    if not files.can_draw():
        cause = "the plots need more address space than ulimit allows here"
        advice = "run hpcenergy report where `ulimit -v` and `ulimit -d` say unlimited"
        if _suffix(path) != ".html":
            raise Error(cause, advice)
        missing = Messages(
            "This page has no plots", [f"A memory limit was too low. To get them, {advice}."], True
        )
        page = replace(page, sections=[missing, *(one for one in page.sections if not isinstance(one, Plot))])
        say(f"{cause}, so the page has only tables; {advice}")
    content = files.html(page) if _suffix(path) == ".html" else files.image(page, _suffix(path), plot, look)
    with output_files.draft_of(path) as draft:
        with open(draft, "wb") as file:
            file.write(content)
        if moved_aside := output_files.put_in_place(draft, path):
            say(f"the earlier {path} is now {moved_aside}")
    if _suffix(path) != ".html":  # An image has only the plots.
        for section in page.sections:
            for warning in section.items if isinstance(section, Messages) and section.is_warning else []:
                say(warning)
    say(f"wrote {path}")


def _kind_of(paths: list[str], by: list[str]) -> Kind:
    from hpcenergy.api.runs import is_folder_of_runs

    if len(paths) > 1:
        return Kind.study if by else Kind.compare
    return Kind.study if is_folder_of_runs(paths[0]) else Kind.job


def _roofline_page(paths: list[str], place: str | None) -> Page:
    from hpcenergy.roofline.page import roofline_page
    from hpcenergy.roofline.read import roofline

    if len(paths) > 1:
        raise Error("a roofline's report takes one file", "to plot a job on it, give --place JOB")
    return roofline_page(roofline(paths[0], place))


def _page(
    given: Kind | None, paths: list[str], options: ReadOptions, by: list[str], replays: list[str]
) -> Page:
    kind = given or _kind_of(paths, by)
    if by and kind is Kind.job:
        raise Error("--by groups several runs", "give a folder of them")
    if kind is not Kind.compare and len(replays) > (kind is Kind.job):
        raise Error(*_KERNEL_POWER_USE)
    if kind is Kind.job:
        from hpcenergy.api.open import StoredJob
        from hpcenergy.api.series import job_timeline
        from hpcenergy.render.report.job_page import job_page
        from hpcenergy.roofline.read import is_roofline

        job = StoredJob(paths)
        summary = job.summary(next(iter(replays), None), **options)
        if given is None and is_roofline(summary):
            return _roofline_page(paths, None)
        return job_page(
            summary, job_timeline(job, summary), job.folded_stacks(summary, region=options.get("region"))
        )
    if kind is Kind.study:
        from hpcenergy.api.runs import scaling_of
        from hpcenergy.render.report.study_page import study_page

        result, _ = scaling_of(paths, by, **options)
        return study_page(result, ", ".join(os.path.basename(os.path.abspath(path)) for path in paths))

    from hpcenergy.api.runs import comparison_of
    from hpcenergy.render.report.compare_page import compare_page

    return compare_page(*comparison_of(paths, by, kernel_power=replays, **options))


def report(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(help="Job files, or folders of them.")],
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="Ends in .html, .png, .svg or .pdf.")
    ] = "report.html",
    kind: Annotated[
        Kind | None, typer.Option(help="The kind of report. By default, the files decide.")
    ] = None,
    plot: Annotated[
        str | None, typer.Option(metavar="NAME", help="For an image, one plot in place of all.")
    ] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="The title of the page or image.")] = None,
    width: Annotated[
        int | None,
        typer.Option(
            metavar="PIXELS", min=200, max=4000, help="For an image, the plots' width; 800 by default."
        ),
    ] = None,
    height: Annotated[
        int | None, typer.Option(metavar="PIXELS", min=40, max=4000, help="For an image, each plot's height.")
    ] = None,
    scope: reading.ScopeOption = reading.Scope.job,
    region: reading.RegionOption = None,
    begin: reading.BeginOption = None,
    end: reading.EndOption = None,
    by: reading.ByOption = None,
    work: reading.WorkOption = None,
    work_unit: reading.WorkUnitOption = None,
    work_from: reading.WorkFromOption = None,
    work_pattern: reading.WorkPatternOption = None,
    work_matches: reading.MatchesOption = None,
    pue: reading.PueOption = None,
    carbon: reading.CarbonOption = None,
    price: reading.PriceOption = None,
    place: Annotated[
        str | None, typer.Option(metavar="JOB", help="For a roofline, a job whose regions to place on it.")
    ] = None,
    kernel_power: reading.KernelPowersOption = None,
) -> None:
    """Write an offline page, or plots for a paper.

    One file is a job or a roofline, one folder is a study, and two or more paths are a comparison. For
    several steps as one job, add --kind job.
    """
    check_report(output, plot)
    if (width or height) and _suffix(output) == ".html":
        raise Error("--width and --height are for an image", "add -o NAME.png, NAME.svg or NAME.pdf")
    inputs = [*files, *filter(None, [place]), *(kernel_power or [])]
    if os.path.exists(output) and any(os.path.exists(f) and os.path.samefile(f, output) for f in inputs):
        raise Error(f"{output} is one of the job files", "give -o another name")
    if place is None and kind is not Kind.roofline:
        page = _page(kind, files, reading.options_in(context), by or [], kernel_power or [])
    elif kernel_power:
        raise Error(*_KERNEL_POWER_USE)
    elif kind in (None, Kind.roofline):
        page = _roofline_page(files, place)
    else:
        raise Error("--place is for a roofline", "leave out --kind")
    from hpcenergy.render.report.files import Look

    write_report(
        replace(page, title=shorten(title, 200)) if title else page, output, plot, Look(title, width, height)
    )
