"""The table of a job's kernels, and the sentence on how they were timed."""

from __future__ import annotations

import re

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import JobFacts, KernelEntry
from hpcenergy.render.text.cells import WIDTH, columns, marked, shorten

_MOST_KERNELS = 20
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


def short_name(name: str) -> str:
    """Cut a C++ kernel's name down to its function and the telling words of its template arguments."""
    if (
        not name.endswith(")")
        or (name.startswith("(") and not name.startswith("(anonymous"))
        or " <- " in name
    ):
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


def unresolved_sentence(entries: list[KernelEntry]) -> str:
    """Say what the figures of unresolved kernels are, if the table has any that matter."""
    unresolved = [one for one in entries if one["joules"] and one["joules"]["resolution"] == "unresolved"]
    if sum(one["share"] or 0 for one in unresolved) < _WORTH_A_WORD:
        return ""
    return (
        "The sensor is too slow to tell apart the kernels marked ?. They have the mean power of the kernels "
        "around them, so their joules only follow their time."
    )


def calls_cell(entries: list[KernelEntry]) -> str:
    """Write the calls of these rows together, with a mark if they are extrapolated."""
    calls = [entry["calls"] for entry in entries if entry["calls"] is not None]
    return "~" * any(entry["calls_estimated"] for entry in entries) + str(sum(calls)) if calls else ""


def _cells(
    calls: str, seconds: Figure | None, share: float | None, watts: Figure | None, joules: Figure | None
) -> list[str]:
    return [calls, marked(seconds), "-" if share is None else f"{share:.1%}", marked(watts), marked(joules)]


def kernel_lines(entries: list[KernelEntry], show_all: bool) -> tuple[list[str], list[Figure | None]]:
    """Write the table, in which the smaller kernels have one row together. Return its figures too."""
    kernels = [entry for entry in entries if entry["calls"] is not None]
    smaller = [] if show_all or len(kernels) <= _MOST_KERNELS + 1 else kernels[_MOST_KERNELS:]
    left_out = set(map(id, smaller))
    left_out |= {
        id(one)
        for one in entries
        if one["kind"] == "untraced" and one["seconds"]["value"] < _MOMENT and not show_all
    }
    shown = [entry for entry in entries if id(entry) not in left_out]

    def summed(some: list[KernelEntry]) -> list[str]:
        share = None if some[0]["share"] is None else sum(entry["share"] or 0 for entry in some)
        seconds = add_figures([entry["seconds"] for entry in some])
        joules = add_figures([entry["joules"] for entry in some])
        return [*_cells("", seconds, share, None, joules)[:3], "", marked(joules)]

    names = [short_name(entry["name"]) for entry in shown]
    rows = [["Calls", "Seconds ", "Share", "Watts ", "Joules "]]
    for entry in shown:
        rows.append(
            _cells(calls_cell([entry]), entry["seconds"], entry["share"], entry["watts"], entry["joules"])
        )
    if smaller:
        names.append(f"({plural(len(smaller), 'smaller kernel')}; see --all)")
        rows.append([calls_cell(smaller), *summed(smaller)[1:]])
    figures = columns(rows, left=0)
    room = WIDTH - max(map(len, figures)) - 2
    lines = columns(
        list(zip(["Kernel", *(shorten(name, room) for name in names)], figures, strict=True)), left=2
    )
    return lines, [figure for entry in entries for figure in (entry["seconds"], entry["joules"])]
