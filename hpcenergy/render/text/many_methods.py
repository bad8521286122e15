"""The methods paragraph of a paper that sets several runs side by side."""

from __future__ import annotations

from collections.abc import Sequence

from hpcenergy.analysis.comparison import factors
from hpcenergy.analysis.comparison.grouping import size_name
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.wording import all_of, plural
from hpcenergy.render.text import answer


def paragraph(configurations: Sequence[Sequence[RunSummary]], region: str | None) -> str:
    """State what was run, how often, and how it was measured."""
    runs = [run for own in configurations for run in own]
    summaries = [run.summary for run in runs]
    programs = dict.fromkeys(
        words[0] for run in runs if not run.is_imported for words in factors.programs_of(run.summary)[:1]
    )
    commits = {
        ran["git_commit"][:10] for one in summaries if (ran := one["provenance"]) and ran["git_commit"]
    }
    sizes = sorted({(one["job"]["gpus"], one["job"]["ranks"]) for one in summaries})
    least, most = min(map(len, configurations)), max(map(len, configurations))
    what = all_of(list(programs)) or "the program"
    what += f" (from a folder at git commit {all_of(sorted(commits))})" if commits else ""
    sentences = [
        f"We ran {what} on {all_of([size_name(*size) for size in sizes])}, with "
        f"{f'{least} to ' if least < most else ''}{plural(most, 'run')} of each configuration.",
        "The runs of a study were made in rounds, each in shuffled order."
        if all(run.is_of_study for run in runs)
        else "",
        f"Only the part of each run named {region} is used." if region else "",
    ]
    # Runs on other hardware or sensors each need their own description, and the largest run gives it.
    kinds = {
        (*one["job"]["hardware"], *sorted({s["source"] for s in one["sensors"] if s["counted"]})): one
        for one in sorted(
            summaries, key=lambda one: (one["job"]["nodes"], one["job"]["gpus"], one["job"]["ranks"])
        )
    }
    for one in kinds.values():
        subject = "The largest job" if len(kinds) == 1 else "The largest job on one kind of hardware"
        sentences.append(
            answer.methods({**one, "footprint": None, "efficiency": None, "stacks": None}, subject)
        )
        if footprint := one["footprint"]:
            sentences.append(
                f"The figures leave out {all_of(footprint['left_out'])}." if footprint["left_out"] else ""
            )
    if any(one["job_share"] for one in summaries) and not all(one["job_share"] for one in kinds.values()):
        sentences.append("Runs that shared their hardware with others count their estimated share of it.")
    used = {
        key: sorted(
            {
                f"{value:g}"
                for one in summaries
                if one["footprint"] and (value := one["footprint"][key]) is not None
            }
        )
        for key in ("pue", "carbon", "price")
    }
    forms = {"pue": "a PUE of {}", "carbon": "{} g of CO2e per kWh", "price": "a price of {} per kWh"}
    if given := [forms[key].format(" or ".join(values)) for key, values in used.items() if values]:
        sentences.append(f"The footprint assumes {all_of(given)}.")
    sentences.append(
        "Figures are medians over the runs, and their ranges add the scatter between runs. The 95% "
        "interval of a change is a bootstrap of the ratio of medians, widened to the Mann-Whitney interval, "
        "or to Student's for very few runs."
    )
    return " ".join(filter(None, sentences))
