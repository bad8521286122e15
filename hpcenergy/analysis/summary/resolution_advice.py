"""What would resolve the regions whose GPU energy is unresolved."""

from __future__ import annotations

from typing import Any

from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.wording import some_of

#: With fewer calls than this, it is the noise that leaves a region unresolved.
_ENOUGH_CALLS = 100
#: Even spaced out, a kernel this brief hardly shows in a reading.
_TOO_BRIEF_SECONDS = 0.001


def _remedy(region: dict[str, Any], responses: set[str], spaced: bool) -> str:
    calls = region["calls"] / region["ranks"]
    if "prior" in responses:
        return "Run hpcenergy calibrate once on this kind of GPU, and record again."
    if "unknown" in responses:
        return "The sensor's response is not known, so only longer regions can be resolved."
    if calls < _ENOUGH_CALLS:
        return "Run for longer, so that they are called more often."
    if region["seconds"] / calls < _TOO_BRIEF_SECONDS:
        return "They last under a millisecond: use a larger problem, or a region around several."
    if spaced and "default" in responses:
        return "Run hpcenergy calibrate on this GPU and record again, for longer if you can."
    if spaced:
        return "Run for longer, or use a larger problem."
    if region["kind"] == "region":
        return "They come in too regular a cycle: pause for 10 to 30 ms at random between them."
    return "They come in too regular a cycle: record once with --kernels --spaced."


def advise(regions: list[dict[str, Any]], ledger: Ledger, spaced: bool) -> None:
    """Also gives each such region its ``advice``."""
    if spaced:
        message = "This run was spaced out with pauses, so its time and its totals are not the real job's"
        ledger.warnings.add("perturbed", message, advice="Use only its kernels' figures.")
    names: dict[str, list[str]] = {}
    figures = [(region, region["energy"]["gpu"] or region["energy"]["combined"]) for region in regions]
    for region, figure in sorted((pair for pair in figures if pair[1]), key=lambda pair: -pair[1]["value"]):
        if figure["resolution"] == "unresolved" and region["calls"]:
            remedy = (
                "Record with --fence always."
                if region["unfenced"]
                else _remedy(region, ledger.responses, spaced)
            )
            region["advice"] = remedy
            if not region["unfenced"]:
                names.setdefault(remedy, []).append(repr(region["path"][-1][:40]))
    for remedy, some in names.items():
        ledger.warnings.add(
            "unresolved", f"GPU energy is unresolved in {some_of(list(dict.fromkeys(some)))}", advice=remedy
        )
