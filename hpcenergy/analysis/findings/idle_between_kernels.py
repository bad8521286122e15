"""The finding that GPUs stood idle between their kernels."""

from __future__ import annotations

from collections.abc import Iterator

from hpcenergy.analysis import amounts
from hpcenergy.analysis.kernels.device import Time
from hpcenergy.analysis.kernels.totals import KernelTotals, Sum
from hpcenergy.model.results.summary import Evidence, Finding, KernelEntry

#: Idle time is worth a word if it took this part of the GPUs' energy, and so long on each.
_LARGE_SHARE, _LEAST_SECONDS = 0.2, 1.0


def find(entries: list[KernelEntry], totals: KernelTotals) -> Iterator[Finding]:
    for entry in [] if totals.is_shared else entries:
        seconds = entry["seconds"]["value"] / max(totals.gpus, 1)
        joules, share = entry["joules"], entry["share"] or 0
        if entry["kind"] != "idle" or not joules or share < _LARGE_SHARE or seconds < _LEAST_SECONDS:
            continue
        brief, long = totals.other[Sum.SECONDS, [Time.BRIEF_IDLE, Time.LONG_IDLE]]
        cause = (
            "Most gaps last under a millisecond, so the GPU is waiting for launches: "
            "give each kernel more work, fuse kernels, or use a CUDA graph."
            if brief > long
            else "Mostly it waits for the host: look at start-up, input and output, and messages."
        )
        yield Finding(
            code="idle_between_kernels",
            message=(
                f"{'Each' if totals.gpus > 1 else 'The'} GPU stood idle between kernels for about "
                f"{amounts.duration(seconds)}, which took about {amounts.energy(joules['value'])}, "
                f"or {share:.0%} of the GPU energy. {cause}"
            ),
            evidence=Evidence(gpus=totals.gpus, seconds=seconds, joules=joules, fraction=share),
        )
