"""The table of a job's kernels, and the sentence on how they were timed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Figure, Resolution
from hpcenergy.model.results.summary import JobFacts, KernelEntry, Summary
from hpcenergy.render.text.cells import WIDTH, columns, marked, shorten

_MOST_KERNELS, _MOST_REJECTIONS = 20, 4
_CAPPED = " [cap]"
_WORTH_A_WORD = 0.02
#: So few seconds that were not traced are not worth a row.
_MOMENT = 0.002
#: A traced part above this is all of it, but for rounding.
_ALL = 0.9995
_NAMESPACES = re.compile(r"(?:\(anonymous namespace\)|\w+)::")
_LAMBDA = re.compile(r"\{lambda[^{}]*\}")
_ARGUMENTS = re.compile(r"\([^()]*\)")
#: Words in template arguments that do not tell one kernel from another.
_PLAIN_WORDS = re.compile(
    r"\d\w*|bool|char|const|double|false|float|int|long|operator|short|signed|true|unsigned|void"
    r"|array|tuple|Array|OffsetCalculator|TrivialOffsetCalculator|TensorListMetadata|gpu_kernel_impl\w*|\w+With(out)?Cast"
)


def _is_signature(name: str) -> bool:
    """Tell a demangled name from a label: it ends in arguments, with no space before their bracket."""
    if not name.endswith(")") or " <- " in name:
        return False
    depth = 0
    for position in reversed(range(1, len(name))):
        depth += (name[position] == ")") - (name[position] == "(")
        if depth == 0:
            return name[position - 1] != " "
    return False


def short_name(name: str) -> str:
    """Cut a C++ kernel's name down to its function and the telling words of its template arguments."""
    if not _is_signature(name):
        return name
    text = _NAMESPACES.sub("", _LAMBDA.sub("", name))
    while (shorter := _ARGUMENTS.sub("", text)) != text:
        text = shorter
    function, _, arguments = text.partition("<")
    words = [word for word in re.findall(r"\w+", arguments) if not _PLAIN_WORDS.fullmatch(word)]
    function = function.strip() or name
    if function.startswith("cuda_parallel_launch") and len(words) > 1:
        function, *words = dict.fromkeys(words)
    return f"{function}<{', '.join(dict.fromkeys(words))}>" if words else function


def timing_sentence(job: JobFacts) -> str:
    """Say which way the kernels were timed, or nothing if they were not."""
    if job["kernel_timing"] != "cupti":
        return "Kokkos kernels were timed on the host, with fences." if job["kernel_timing"] else ""
    traced = job["traced_fraction"] or 0.0
    if traced > _ALL:
        return "CUPTI traced every kernel on the GPU."
    return f"CUPTI traced {traced:.{0 if 0.095 < traced < 0.99 else 1}%} of the kernels' time on the GPU."


def _is(figure: Figure | None, resolution: Resolution) -> bool:
    return figure is not None and figure["resolution"] == resolution


def _share(entries: Iterable[KernelEntry]) -> float:
    return sum(one["share"] or 0 for one in entries)


def agreement_sentence(summary: Summary) -> str:
    """Say how much the replays stand for and how well they predict the job, or nothing if there are none."""
    facts = summary["replay"]
    if not (facts and facts["replayed_fraction"]):
        return ""
    sentence = f"Replays give the power of {facts['replayed_fraction']:.0%} of the kernels' time."
    if not ((predicted := facts["predicted_watts"]) and (measured := facts["measured_watts"])):
        return f"{sentence} That is too little to check them against the measured power."
    return (
        f"{sentence} They predict {predicted:.0f} W for the loop, and {measured:.0f} W was measured "
        f"({predicted / measured - 1:+.1%}). The figures are scaled to the measured energy."
    )


def power_sentences(summary: Summary) -> list[str]:
    """Say how the kernels' powers are known, and what the figures of unresolved ones are if they matter."""
    entries, agreement = summary["kernels"], agreement_sentence(summary)
    sentences = [agreement] if agreement else []
    if any(one["power_capped"] for one in entries):
        sentences.append(
            f"A kernel with{_CAPPED} met the GPU's power cap in its replay, so it may draw more."
        )
    unresolved = [one for one in entries if _is(one["joules"], "unresolved")]
    if _share(one for one in unresolved if _is(one["watts"], "replayed")) >= _WORTH_A_WORD:
        sentences.append(
            "Where only the joules have a ?, too few calls were traced; --all-kernels traces all."
        )
    if _share(one for one in unresolved if not _is(one["watts"], "replayed")) < _WORTH_A_WORD:
        return sentences
    if agreement:
        return [*sentences, "Kernels whose watts have a ? share the remaining energy by their time."]
    sentences.append(
        "The sensor is too slow to tell apart the kernels marked ?. They have the mean power of the kernels "
        "around them, so their joules only follow their time."
    )
    return sentences if summary["replay"] else [*sentences, "To measure each one, run once with --replay."]


def rejection_sentences(summary: Summary) -> list[str]:
    """Say why the largest unresolved kernels whose replays were rejected have no power."""
    rejected = {one["name"] for one in summary["replay"]["rejected"]} if summary["replay"] else set()
    sentences = [
        f"{shorten(short_name(one['name']), 60)}: {one['advice']}"
        for one in summary["kernels"]
        if "advice" in one and one["name"] in rejected
    ]
    if len(sentences) > _MOST_REJECTIONS:
        sentences[_MOST_REJECTIONS:] = ["More replays were rejected; --format json lists them all."]
    return sentences


def capped_mark(entry: KernelEntry) -> str:
    return _CAPPED * entry["power_capped"]


def calls_cell(entries: list[KernelEntry]) -> str:
    """Write the calls of these rows together, with a mark if they are extrapolated."""
    calls = [entry["calls"] for entry in entries if entry["calls"] is not None]
    return "~" * any(entry["calls_estimated"] for entry in entries) + str(sum(calls)) if calls else ""


def _row(entry: KernelEntry) -> list[str]:
    cells = [
        marked(entry["watts"]),
        marked(entry["joules_per_call"], 1e-3) if entry["calls"] else "",
        marked(entry["joules"]),
    ]
    return [calls_cell([entry]), marked(entry["seconds"]), _percent(entry["share"]), *cells]


def _joint_row(entries: list[KernelEntry]) -> list[str]:
    """Write these rows as one. Those on GPUs that are not measured add no energy, as in the job's total."""
    seconds = add_figures([entry["seconds"] for entry in entries])
    joules = add_figures([entry["joules"] for entry in entries], skip_unknown=True)
    share = sum(entry["share"] or 0 for entry in entries) if joules else None
    return [calls_cell(entries), marked(seconds), _percent(share), "", "", marked(joules)]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _names(entries: list[KernelEntry]) -> list[str]:
    """Name the rows briefly, but in full where two would then look alike and the full names are brief."""
    short = [short_name(entry["name"]) for entry in entries]
    uses = Counter(short)
    return [
        (entry["name"] if uses[name] > 1 and len(entry["name"]) <= WIDTH // 2 else name) + capped_mark(entry)
        for name, entry in zip(short, entries, strict=True)
    ]


def kernel_lines(entries: list[KernelEntry], show_all: bool) -> tuple[list[str], list[Figure | None]]:
    """Write the table, in which the smaller kernels have one row together. Return its figures too."""
    kernels = [entry for entry in entries if entry["calls"] is not None]
    smaller = [] if show_all or len(kernels) <= _MOST_KERNELS + 1 else kernels[_MOST_KERNELS:]
    moments = [one for one in entries if one["kind"] == "untraced" and one["seconds"]["value"] < _MOMENT]
    left_out = set() if show_all else set(map(id, smaller + moments))
    shown = [entry for entry in entries if id(entry) not in left_out]

    names, rows = (
        _names(shown),
        [["Calls", "Seconds ", "Share", "Watts ", "mJ/call ", "Joules "], *map(_row, shown)],
    )
    if smaller:
        rows.append(_joint_row(smaller))
    # Without replays, a call's energy mostly only follows its time.
    if not any(_is(entry["watts"], "replayed") for entry in kernels):
        rows = [[*row[:-2], row[-1]] for row in rows]
    figures = columns(rows, left=0)
    room = WIDTH - max(map(len, figures)) - 2
    if smaller:
        count = plural(len(smaller), "smaller kernel")
        names.append(f"({count}; see --all)" if len(count) + 13 <= room else f"({count})")
    lines = columns(
        list(zip(["Kernel", *(shorten(name, room) for name in names)], figures, strict=True)), left=2
    )
    return lines, [figure for entry in entries for figure in (entry["seconds"], entry["joules"])]
