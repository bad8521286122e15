"""Which runs a study is made of, and in what order."""

from __future__ import annotations

import itertools
import os
import random
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.model.option_values import parse_pairs
from hpcenergy.model.options import DECLARED, Options
from hpcenergy.model.provenance import ASSIGNMENT
from hpcenergy.store.spool import place
from hpcenergy.system.work import parse_work
from hpcenergy.wrapper.launchers import launch_line

RANKS, VARIANT = "{ranks}", "{variant}"

# A name becomes part of file names.
_NAME = re.compile(r"\w[\w.+-]{0,49}")
_VALUE = re.compile(r"[\w.+:-]{1,30}")
_MISSPELT = re.compile(r"(?<!\$)\{(rank|variants|RANKS?|VARIANTS?)\}")
_SETS_NODES = re.compile(r"-[NwF].*|--(nodes|nodelist|nodefile|ntasks-per-node)(=.*)?")


class PlannedRun(NamedTuple):
    """One run of a study."""

    variant: str | None
    ranks: int | None
    repeat: int
    warm_up: bool = False
    #: The value of each swept parameter.
    swept: tuple[tuple[str, str], ...] = ()

    @property
    def configuration(self) -> str:
        swept = (f"{name}={value}" for name, value in self.swept)
        return "-".join(filter(None, [self.variant, *swept, f"n{self.ranks}" if self.ranks else None]))

    @property
    def name(self) -> str:
        turn = f"warm-up{self.repeat}" if self.warm_up else f"r{self.repeat}"
        return f"{self.configuration}-{turn}" if self.configuration else turn


def parse_ranks(text: str | None) -> list[int]:
    """Read the value of --ranks, and sort its counts."""
    if text is None:
        return []
    if not re.fullmatch(r" *[1-9][0-9]{0,8}( *, *[1-9][0-9]{0,8})* *", text):
        raise Error(f"--ranks {text!r} is not a list of rank counts", "write it like 1,2,4")
    return sorted({int(word) for word in text.split(",")})


def parse_variants(texts: list[str]) -> dict[str, list[str]]:
    """Read the values of --variant into each variant's arguments, by its name."""
    variants: dict[str, list[str]] = {}
    for text in texts:
        name, equals, arguments = text.partition("=")
        if not equals or not _NAME.fullmatch(name):
            raise Error(
                f"--variant {text!r} does not start with a short name of letters, digits and .+-_",
                "write it like fused='--fuse 4', or plain= for no arguments",
            )
        if name in variants:
            raise Error(f"two variants are called {name}", "give each its own name")
        try:
            variants[name] = shlex.split(arguments)
        except ValueError as error:
            raise Error(f"--variant {name}: {str(error).lower()}", "quote its words as for a shell") from None
    return variants


def parse_sweeps(texts: list[str]) -> dict[str, list[str]]:
    """Read the values of --sweep. They become part of file names."""
    sweeps = {}
    for name, text in parse_pairs(texts, "--sweep", "freq=900,1200,1500").items():
        sweeps[name] = list(dict.fromkeys(value.strip() for value in text.split(",")))
        if not all(map(_VALUE.fullmatch, sweeps[name])) or not _NAME.fullmatch(name):
            raise Error(
                f"--sweep {name} has a name or a value that is not a short word or number",
                "use --variant for those",
            )
        if f"{{{name}}}" in (RANKS, VARIANT):
            raise Error(
                f"{{{name}}} is a built-in placeholder", f"use --{name}, or give the sweep another name"
            )
    return sweeps


def _fewest_nodes(ranks: int) -> int | None:
    """Find the fewest nodes of this allocation that hold the ranks.

    Return None if there is no allocation or it is too small. Slurm writes its tasks like 4(x2),3.
    """
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    tasks = sorted((int(each) for each, nodes in groups for _ in range(int(nodes or 1))), reverse=True)
    return next((nodes for nodes, room in enumerate(itertools.accumulate(tasks), 1) if room >= ranks), None)


@dataclass(frozen=True)
class Plan:
    """A study as the user gave it. Creating one raises Error if its placeholders do not fit its options."""

    command: list[str]
    ranks: list[int]
    variants: dict[str, list[str]]
    #: Not yet a number, since it may hold placeholders.
    work: str | None
    options: Options
    repeats: int
    warm_ups: int
    seed: int
    sweeps: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.command:
            raise Error("nothing to run", "end with a launch line: study --ranks 1,2 -o DIR -- srun ./solver")
        text = " ".join([*self.command, *itertools.chain(*self.variants.values()), self.work or ""])
        if misspelt := _MISSPELT.search(text):
            raise Error(f"{misspelt[0]} is not a placeholder", f"write {RANKS} or {VARIANT}")
        if RANKS in text and not self.ranks:
            raise Error(f"{RANKS} has no values", "add --ranks 1,2,4")
        if VARIANT in text and not self.variants:
            raise Error(f"{VARIANT} has no values", "add --variant NAME=ARGS")
        for name in self.sweeps:
            if f"{{{name}}}" not in " ".join([*self.command, *itertools.chain(*self.variants.values())]):
                raise Error(
                    f"--sweep {name} is not used",
                    f"put {{{name}}} in the launch line, as in --gpu-freq={{{name}}}",
                )
        arguments = [word for words in self.variants.values() for word in words]
        if not all(map(ASSIGNMENT.fullmatch, arguments)) and not any(
            VARIANT in word for word in self.command
        ):
            raise Error("the variants' arguments are not used", f"put {VARIANT} in the launch line")

    def configurations(self, repeat: int = 1) -> list[PlannedRun]:
        """List one run for each variant at each rank count."""
        names: list[str | None] = [*sorted(self.variants)] or [None]
        counts: list[int | None] = [*self.ranks] or [None]
        sweeps = list(itertools.product(*([(name, one) for one in own] for name, own in self.sweeps.items())))
        return [
            PlannedRun(name, count, repeat, swept=swept)
            for name in names
            for swept in sweeps
            for count in counts
        ]

    def counted(self) -> list[PlannedRun]:
        """List the runs that count, in the order in which to run them.

        Each round is shuffled by itself: a slow hour then hits every configuration alike, a study cut short
        is balanced, and more repeats leave the earlier order as it was.
        """
        runs = []
        for repeat in range(1, self.repeats + 1):
            round_ = self.configurations(repeat)
            random.Random(f"{self.seed}/{repeat}").shuffle(round_)
            runs += round_
        return runs

    def warm_up(self, pending: list[PlannedRun]) -> list[PlannedRun]:
        """List the warm-up runs.

        They repeat the run with the most ranks, which reaches every node and GPU.
        """
        widest = max(pending, key=lambda run: run.ranks or 0)
        return [widest._replace(repeat=number, warm_up=True) for number in range(1, self.warm_ups + 1)]

    def _with_variant(self, words: list[str], run: PlannedRun) -> list[str]:
        arguments = self.variants.get(run.variant or "", [])
        filled = (
            [word.replace(VARIANT, " ".join(arguments))] if word != VARIANT else arguments for word in words
        )
        words = list(itertools.chain(*filled))
        for name, value in run.swept:
            words = [word.replace(f"{{{name}}}", value) for word in words]
        return words

    def _split(self, run: PlannedRun) -> tuple[list[str], list[str]]:
        """Return the NAME=VALUE words that a run's line starts with, and the rest of it."""
        is_placed = any(VARIANT in word for word in self.command)
        words = self._with_variant(self.command if is_placed else [VARIANT, *self.command], run)
        pairs = list(itertools.takewhile(ASSIGNMENT.fullmatch, words))
        return [pair.replace(RANKS, str(run.ranks)) for pair in pairs], words[len(pairs) :]

    def variables(self, run: PlannedRun) -> dict[str, str]:
        """Return the variables that a run's launcher gets, as from a shell."""
        return dict(pair.partition("=")[::2] for pair in self._split(run)[0])

    def launch_line(self, run: PlannedRun) -> list[str]:
        """Fill in the launch line for a run. Variables in front of its program are set by env."""
        pairs, words = self._split(run)
        line = self._with_ranks(words, run)
        if not (line and launch_line.launcher_kind(line[0])):
            return line
        parsed = launch_line.parse(line)
        # Only srun is sure to hand its own environment on to other nodes.
        pairs = [] if parsed.kind == "srun" else pairs
        if len(parsed.programs) == 1 and (pairs or ASSIGNMENT.fullmatch(parsed.programs[0][0])):
            return [*line[: -len(parsed.programs[0])], "env", *pairs, *parsed.programs[0]]
        return line

    def _with_ranks(self, words: list[str], run: PlannedRun) -> list[str]:
        """Fill in the rank count, or add it if no placeholder gives it."""
        line = [word.replace(RANKS, str(run.ranks)) for word in words]
        if run.ranks is None or not line:
            return line
        placed = [RANKS in word for word in words]
        parsed = launch_line.parse(line) if launch_line.launcher_kind(line[0]) else None
        own = line[: -len(parsed.programs[0])] if parsed and len(parsed.programs) == 1 else []
        if any(placed[: len(own)]):
            return line
        if not parsed or not own or parsed.sets_ranks:
            if any(placed):
                return line
            if own:
                raise Error("the launch line has a rank count of its own", f"drop it, or write -n {RANKS}")
            raise Error("cannot tell where the rank count goes", f"put {RANKS} in the launch line")
        # srun would spread two ranks over two nodes, and both nodes' CPUs would count.
        if (
            parsed.kind == "srun"
            and not any(map(_SETS_NODES.fullmatch, own))
            and (nodes := _fewest_nodes(run.ranks))
        ):
            return parsed.with_ranks(run.ranks, f"--nodes={nodes}")
        return parsed.with_ranks(run.ranks)

    def recording(self, run: PlannedRun, output: str) -> Options:
        """Make the recording options for a run, with its own label and work."""

        def filled(text: str) -> str:
            return " ".join(self._with_variant([text], run)).replace(RANKS, str(run.ranks))

        options = self.options
        return options._replace(
            output=output,
            spool=place.visible(output, os.urandom(6).hex()),
            label=" ".join(filter(None, [options.label, run.variant])) or None,
            work=None if self.work is None else parse_work(filled(self.work)),
            phase_log=options.phase_log and filled(options.phase_log),
            work_from=options.work_from and filled(options.work_from),
            tags=options.tags | dict(run.swept),
            swept=list(self.sweeps),
        )

    def identity(self) -> dict[str, Any]:
        """Describe what must be the same for two runs to belong in one table. It is stored as study.json."""
        own = {"command": self.command, "ranks": self.ranks, "variants": self.variants, "sweeps": self.sweeps}
        options = {name: value for name, value in self.options._asdict().items() if DECLARED[name].in_study}
        return masked(own | options | {"work": self.work})


def masked(study: dict[str, Any]) -> dict[str, Any]:
    """Mask a study's secrets. So a study also resumes with a new token."""
    label = study["label"]
    return {
        **study,
        "command": secrets.mask_words(study["command"]),
        "variants": {name: secrets.mask_words(words) for name, words in study["variants"].items()},
        "tags": secrets.mask_tags(study["tags"]),
        "label": label and secrets.mask_text(label),
    }
