"""hpcenergy study."""

from __future__ import annotations

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, cast

import typer

from hpcenergy.cli import reading
from hpcenergy.cli.console import say
from hpcenergy.cli.record import source_of
from hpcenergy.errors import Error
from hpcenergy.model.option_values import checked_factors
from hpcenergy.wrapper import supervise

if TYPE_CHECKING:
    from hpcenergy.experiments.study.plan import Plan, PlannedRun
    from hpcenergy.experiments.study.runner import Runner

#: The launch line's options are not ours, even without a -- before it.
SETTINGS = {"allow_interspersed_args": False}

_NOT_FOR_STUDIES = {
    "output": ("-o before study names one job's file", "put -o DIR after study"),
    "spool": ("a study records into its own folder", "drop --spool"),
    "no_merge": ("a study needs each run's job file", "drop --no-merge"),
}


def _given_options(context: typer.Context, but: set[str]) -> list[str]:
    """Return words that give these options again. Variables become options: sbatch may not export them."""
    words = []
    for option in context.command.params:
        name = option.name or ""
        if name in but or source_of(context, name) not in ("COMMANDLINE", "ENVIRONMENT"):
            continue
        long, value = max(option.opts, key=len), context.params[name]
        if isinstance(value, bool):
            words += [long] if value else []
        else:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"{long}={getattr(each, 'value', each)}" for each in values]
    return words


@contextlib.contextmanager
def _bar(total: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # With no thread of its own, which would not mix with fork.
    bar = Progress(*columns, console=Console(stderr=True, soft_wrap=True), transient=True, auto_refresh=False)
    task = bar.add_task("", total=total)

    def show(done: int, name: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may have gone.
            bar.update(task, completed=done, description=name, refresh=True)

    bar.start()
    try:
        yield show
    finally:
        with contextlib.suppress(OSError):
            bar.stop()


def _carry_out(runner: Runner, runs: list[PlannedRun], quiet: bool) -> int:
    """Do the runs with progress shown, and return how many of the counted ones failed."""
    failures = 0
    on_terminal = bool(sys.stderr and sys.stderr.isatty())
    with _bar(len(runs)) if on_terminal and not quiet else contextlib.nullcontext(lambda *_: None) as show:
        for done, run in enumerate(runs):
            if runner.stop_signal() or runner.changes:
                break
            tick = functools.partial(show, done, run.name)
            tick()
            result = runner.run(run, tick)
            heading = f"[{done + 1}/{len(runs)}] {run.name}"
            if not result.problem:
                if not on_terminal and not quiet:
                    say(f"{heading}: {result.seconds:.1f} s")
            elif not (runner.stop_signal() or runner.changes):
                failures += not run.warm_up
                say(f"{heading} failed: {result.problem}; see {result.log}")
    return failures


def _have_changed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if names[3:] else ""
    return f"{', '.join(names[:3])}{more} changed"


def _print_table(folder: str, plan: Plan, with_methods: bool) -> None:
    from hpcenergy.api.runs import scaling_of
    from hpcenergy.render.text import grids, many_methods, scaling_table

    result, runs = scaling_of([folder], **plan.options.factors)
    print(scaling_table.text(result), flush=True)
    if with_methods:
        print("\n" + grids.as_prose(many_methods.paragraph(runs, result["region"]), "table"), flush=True)


def study(
    context: typer.Context,
    output: Annotated[str, typer.Option("-o", "--output", metavar="DIR", help="The study's folder.")],
    command: Annotated[list[str] | None, typer.Argument(metavar="-- LAUNCH LINE", show_default=False)] = None,
    ranks: Annotated[str | None, typer.Option(metavar="LIST", help="Rank counts, such as 1,2,4.")] = None,
    variant: Annotated[
        list[str] | None, typer.Option(metavar="NAME=ARGS", help="A version to run; give it once for each.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=LIST", help="Values for {NAME} in the launch line, such as freq=900,1200."
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Runs of each.")] = 5,
    warm_ups: Annotated[
        int, typer.Option(min=0, max=100, metavar="N", help="Runs at the start that are not counted.")
    ] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="Sets the order of the runs.")] = 0,
    sbatch: Annotated[
        str | None, typer.Option(metavar="'OPTIONS'", help="Submit the study, with these sbatch options.")
    ] = None,
    pue: reading.PueOption = None,
    carbon: reading.CarbonOption = None,
    price: reading.PriceOption = None,
    methods: reading.MethodsOption = False,
) -> None:
    """Run a sweep over ranks, variants and parameters.

    \b
        hpcenergy study --ranks 1,2,4 --variant plain= --variant fused=--fuse \\
            -o DIR -- srun --gpus-per-task=1 ./solver {variant}

    {variant} stands for a variant's ARGS, and {ranks} for the rank count, which is otherwise added
    as -n. Both work in --work, which like all recording options comes before study.

    The study ends with its scaling table. The same command resumes a study. If the program or an input
    has changed, it moves the earlier runs to DIR/earlier-N and starts again.
    """
    from hpcenergy.experiments.study.plan import Plan, parse_ranks, parse_sweeps, parse_variants
    from hpcenergy.experiments.study.runner import Runner, StudyFolder, rehearse, sbatch_command, submit
    from hpcenergy.experiments.study.standard_input import StandardInput
    from hpcenergy.experiments.study.versions import Versions
    from hpcenergy.system.output_files import expand

    recording = cast(typer.Context, context.parent)
    for name, message in _NOT_FOR_STUDIES.items():
        if source_of(recording, name) == "COMMANDLINE":
            raise Error(*message)
    if not output:
        raise Error("-o is empty", "name a folder for the study")
    plan = Plan(
        command=list(command or []),
        ranks=parse_ranks(ranks),
        variants=parse_variants(list(variant or [])),
        work=recording.params["work"],
        options=context.obj.options._replace(**checked_factors(context.params)),
        repeats=repeats,
        warm_ups=warm_ups,
        seed=seed,
        sweeps=parse_sweeps(list(sweep or [])),
    )
    folder = StudyFolder(expand(output))
    rehearse(plan, here=sbatch is None)
    stdin = StandardInput()

    if sbatch is not None:
        sbatch_words = sbatch_command(sbatch)
        if folder.path != output:
            raise Error("a submitted study needs a folder of one name", "drop the % codes from -o")
        folder.check(plan)
        words = [*_given_options(recording, set(_NOT_FOR_STUDIES)), "study"]
        words += [*_given_options(context, {"sbatch", "command"}), "--", *plan.command]
        submit(sbatch_words, words, folder, stdin)

    with folder.taken(plan):
        versions, earlier = Versions(plan, folder.provenance(), stdin), None
        if changes := versions.changes():
            earlier = folder.set_aside()
            versions.start_again()
            say(f"{_have_changed(changes)}, so the study starts again; its earlier runs are in {earlier}")
        elif versions.has_unknown_runs():
            say(f"some runs in {folder.path} do not say what they ran, so a change since then is not noticed")
        runner, counted = Runner(plan, folder, stdin, versions), plan.counted()
        pending = [run for run in counted if not folder.is_done(run)]
        if len(pending) < len(counted) and not plan.options.quiet:
            say(f"{len(counted) - len(pending)} of {len(counted)} runs are in {folder.path} already")
        failures = (
            _carry_out(runner, [*plan.warm_up(pending), *pending], plan.options.quiet) if pending else 0
        )
    if number := runner.stop_signal():
        done = sum(map(folder.is_done, counted))
        say(f"stopped with {done} of {len(counted)} runs done; the same command resumes")
        supervise.exit_like(supervise.Outcome(-number, interrupted=True))
    runner.close()
    if runner.changes:
        say(
            f"{_have_changed(runner.changes)} during the study, so it stops; the same command starts it again"
        )
        raise typer.Exit(1)
    if folder.has_results():
        _print_table(folder.path, plan, methods)
        if earlier and not plan.options.quiet:
            say(f"to see what the change did, run: hpcenergy compare {shlex.join([earlier, folder.path])}")
    if failures:
        say(
            f"{failures} of {len(counted)} runs failed and are not counted; the same command tries them again"
        )
        raise typer.Exit(1)
