"""Fitted power of short kernels against their power alone, on a real GPU. It leaves its job files here.

python benchmarks/short_kernels.py
"""

import os

from common import HERE, HPCENERGY, run

import hpcenergy
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.store.job_file.reader import JobFile

RUNS = {"solo": ["solo", 2], "mix": ["mix", 15], "loop": ["loop", 8], "spaced": ["loop", 40]}


def interpolated(path):
    """The same readings with no response, as a tool that knows nothing of the sensor takes them."""
    file = JobFile(path)
    summarizer = Summarizer([file.metadata], file.regions)
    for node in file.nodes():
        for record in node.sensors:
            record.sensor.details.pop("response", None)
        summarizer.add(node)
    return summarizer.result()


def watts(summary, with_range=True):
    cells = {}
    for region in summary["regions"]:
        figure = region["energy"]["gpu"]
        value, low, high = (figure[key] / region["seconds"] for key in ("value", "low", "high"))
        mark = "?" * (figure["resolution"] == "unresolved")
        cells[region["path"][-1]] = f"{value:.0f}" + f"{mark} ({low:.0f} to {high:.0f})" * with_range
    return cells


def main():
    for name, words in RUNS.items():
        if not os.path.exists(f"{name}.h5"):
            if not os.path.exists("short_kernels"):
                run("nvcc", "-O2", "-arch=native", HERE / "short_kernels.cu", "-o", "short_kernels", "-ldl")
            options = ["--kernels", *(["--spaced"] if name == "spaced" else ["--fence=always"])]
            run(*HPCENERGY, "-o", f"{name}.h5", *options, "run", "--", "./short_kernels", *words)

    solo = watts(hpcenergy.load("solo.h5").summary(), with_range=False)
    rows = {
        "alone": {
            name.removeprefix("solo "): cell for name, cell in solo.items() if name.startswith("solo ")
        },
        "random order, interpolated": watts(interpolated("mix.h5"), with_range=False),
        "random order, fitted": watts(hpcenergy.load("mix.h5").summary()),
        "11 ms loop, interpolated": watts(interpolated("loop.h5"), with_range=False),
        "11 ms loop, fitted": watts(hpcenergy.load("loop.h5").summary()),
        "11 ms loop, `--spaced`": watts(hpcenergy.load("spaced.h5").summary()),
    }
    print(f"| Watts | {' | '.join(rows['alone'])} |\n" + "| --- " * (len(rows["alone"]) + 1) + "|")
    for title, cells in rows.items():
        print(f"| {title} | {' | '.join(cells[kernel] for kernel in rows['alone'])} |")


if __name__ == "__main__":
    main()
