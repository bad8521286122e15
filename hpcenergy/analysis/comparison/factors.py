"""What each run ran, as traits in which runs may differ, and those differences in words."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model import provenance
from hpcenergy.model.provenance import VARIABLES, Trait, main_program
from hpcenergy.model.results.summary import Summary

NAME, NODES, ARGUMENTS = ("name", ""), ("nodes", ""), ("arguments", "")
#: Repeats are expected to differ in an option or a variable with such a name.
_INCIDENTAL = re.compile(
    r"-[ol]|(?=-|\w+=)([\w.-]*[_.-])?"
    r"(seed|log|logfile|out|output|outdir|screen|prefix|run|rep|repeat|trial|id|port|tmpdir)"
    r"([_-](dir|file|name|path))?(=.*)?",
    re.IGNORECASE,
)


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:  # A long line was cut inside its quotes.
        return line.split()


def _start(words: Sequence[str], summary: Summary) -> int:
    """Find the ranks' program in a launch line. It may have been found as python3 for python."""
    names = {one["name"].partition(" ")[0].rstrip("0123456789.") for one in summary["programs"]} - {""}
    return next(
        (n for n, word in enumerate(words) if os.path.basename(word).rstrip("0123456789.") in names), 0
    )


def programs_of(summary: Summary) -> list[list[str]]:
    """List the programs that a job ran, each with its arguments, from the most energy to the least."""
    if summary["outside_steps"] and any(
        one["command"] != summary["job"]["command"] for one in summary["steps"]
    ):
        steps = sorted(summary["steps"], key=lambda one: -(one["joules"]["value"] if one["joules"] else 0))
        lines = [_words(one["program"]) for one in steps]
    else:
        words = _words(summary["job"]["command"])
        lines = [words[_start(words, summary) :]]
    return [[os.path.basename(main[0]), *main[1:]] for main in map(main_program, lines) if main]


def _telling(words: Sequence[str], outputs: set[str]) -> str:
    """Join the words that may change what a program does."""
    kept = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not (_INCIDENTAL.fullmatch(word) or ("=" not in before and _INCIDENTAL.fullmatch(before)))
        and os.path.normpath(word) not in outputs
    ]
    return shlex.join(kept)


def traits_of(runs: Sequence[RunSummary]) -> list[dict[Trait, str]]:
    """Return each run's traits. What a run does not say is missing."""
    alike: dict[object, list[provenance.Provenance | None]] = {}
    for run in runs:
        alike.setdefault((run.folder, run.summary["job"]["command"]), []).append(run.summary["provenance"])
    outputs = provenance.outputs(alike.values())
    found, output_names = [], {name for _, name in outputs}
    for run in runs:
        traits = provenance.traits(run.summary["provenance"], outputs)
        traits[NODES] = plural(run.summary["job"]["nodes"], "node")
        if VARIABLES in traits:
            traits[VARIABLES] = _telling(_words(traits[VARIABLES]), set())
        if not run.is_imported and (programs := sorted(programs_of(run.summary))):
            traits[NAME] = " + ".join(dict.fromkeys(words[0] for words in programs))
            traits[ARGUMENTS] = " ".join(
                dict.fromkeys(_telling(words[1:], output_names) for words in programs)
            )
        found.append(traits)
    return found


def distinguishing(texts: Sequence[str]) -> dict[str, str]:
    """Cut each line down to the words that not all lines have, with the options that those follow."""
    lines = {text: _words(text) for text in texts}
    common = set.intersection(*map(set, lines.values()))
    short = {
        text: " ".join(
            word
            for word, after in zip(words, [*words[1:], None], strict=False)
            if word not in common
            or (word.startswith("-") and after and after not in common and after[0] != "-")
        )
        for text, words in lines.items()
    }
    return short if len(set(short.values())) == len(short) else {text: text for text in texts}


def _launcher_options(run: RunSummary) -> str:
    words = _words(run.summary["job"]["command"])
    return _telling(words[1 : _start(words, run.summary)], set())


def differences(before: Sequence[RunSummary], after: Sequence[RunSummary]) -> list[str]:
    """Say in what two groups of runs differ, as in "the input si.in" or "the arguments (-n 1, then -n 2)"."""
    runs = [*before, *after]
    traits, libraries, found = traits_of(runs), [], []
    for run, own in zip(runs, traits, strict=True):
        own["launcher", ""] = _launcher_options(run)
        if ran := run.summary["provenance"]:
            own["modules", ""] = shlex.join(ran["modules"])
            own |= {("commit", ""): ran["git_commit"][:10]} if ran["git_commit"] else {}
    nouns = {"name": "the program", "nodes": "the size", "launcher": "the launcher's options"}
    nouns |= {kind: f"the {kind}" for kind in ("arguments", "variables", "modules")} | {
        "commit": "the git commit"
    }
    sides = traits[: len(before)], traits[len(before) :]
    for trait in dict.fromkeys(trait for own in traits for trait in own):
        old, new = ([own[trait] for own in side if trait in own] for side in sides)
        if not (old and new and set(old).isdisjoint(new)):
            continue
        if trait[0] in nouns:
            short = distinguishing([old[0], new[0]]) if trait not in (NAME, NODES) else {}
            was, now = (short.get(text, text)[:60] or "none" for text in (old[0], new[0]))
            found.append(f"{nouns[trait[0]]} ({was}, then {now})")
        elif trait[0] == "library":
            libraries.append(trait[1])
        else:
            name = provenance.name_of_trait(trait, after[0].summary["provenance"])
            found.append(name.replace("the program", "the build of", 1) if trait[0] == "program" else name)
    found += [f"the {'libraries' if libraries[1:] else 'library'} {some_of(libraries)}"] if libraries else []
    return found
