"""Fit the CPU and RAM estimate, and test it with each CPU left out in turn: cpu_estimate.py [MORE.csv ...]

It reads tests/data/cpu-power/measurements.csv, and any further files with the same columns. A row that is in
two files counts once. Every CPU has the same weight, however many rows it has. Last, it tests the
shipped curves on the CPUs of held-out.csv, which are in no fit.
"""

import argparse
import csv
import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcenergy.sensors.cpu import estimate
from hpcenergy.sensors.cpu.estimate import PackageFit, RamFit

DATA = Path(__file__).resolve().parents[1] / "tests/data"
#: A package's range leaves out this much at each end, of the errors on CPUs that the curve had not seen.
TAIL = 0.02
#: The high end of RAM's range over its low end. It would take twice this to leave out as little.
RAM_WIDTH = 6.9
#: Corrects the DRAM readings whose source, CPU and meter match, or drops them. The data's README says why.
DRAM_FACTORS = {
    "^teads.*Platinum|^lkp.*Gold 6338|wrong DRAM unit": 1 / 4,
    "^rrze.*8470": 4,
    "^ichnos.*6426Y": 0,
}
#: How much of a recent chip's extra idle power is left at each point of the curve.
FADING = np.array([1, 7 / 8, 1 / 2, 0])
SHOCK_BOX_CPU = "Intel(R) Xeon(R) Gold 6326"


class Row(NamedTuple):
    """One steady load. Watts are for a socket."""

    cpu: str
    threads_per_core: int
    load: float
    watts: float
    tdp_watts: float = 0.0
    sockets: int = 1
    socket_gib: float = 0.0


def read(paths):
    """Return the rows of package power that have a TDP, and those of DRAM power that have a size."""
    lines = Counter()
    for path in paths:
        with open(path, encoding="utf-8-sig", newline="") as file:
            lines |= Counter(tuple(sorted(line.items())) for line in csv.DictReader(file))
    packages, memories = [], []
    for line in map(dict, lines.elements()):
        case = line["cpu_model"], int(line["threads_per_core"]), float(line["load"])
        if line["package_w_per_socket"] and line["tdp_w"]:
            packages.append(Row(*case, float(line["package_w_per_socket"]), float(line["tdp_w"])))
        origin = " ".join(line[key] for key in ("source", "cpu_model", "meter"))
        factor = next((factor for pattern, factor in DRAM_FACTORS.items() if re.search(pattern, origin)), 1)
        if line["dram_w_per_socket"] and line["ram_gib"] and factor:
            sockets = int(float(line["sockets"]))
            gib = float(line["ram_gib"]) / sockets
            memories.append(Row(*case, factor * float(line["dram_w_per_socket"]), 0.0, sockets, gib))
    return packages, memories


def weights(rows):
    counts = Counter(row.cpu for row in rows)
    return np.array([1 / counts[row.cpu] for row in rows]) / len(counts)


def measured(rows):
    return np.array([row.watts for row in rows])


def quantile(values, weight, fraction):
    order = np.argsort(values)
    return float(values[order][np.searchsorted(np.cumsum(weight[order]), fraction * weight.sum())])


def least_squares(terms, targets, weight):
    root = np.sqrt(weight)
    return np.linalg.lstsq(terms * root[:, None], targets * root, rcond=None)[0]


def left_out(rows, fit, predict):
    """Predict each row from a fit to the other CPUs. Return rows of value, low and high."""
    cpus = dict.fromkeys(row.cpu for row in rows)
    fits = {cpu: fit([row for row in rows if row.cpu != cpu]) for cpu in cpus}
    return np.array([predict(row, fits[row.cpu]) for row in rows])


def at(curve, load):
    return np.array([np.interp(load, list(curve), line) for line in zip(*curve.values(), strict=True)])


def package_watts(row, fit):
    kind, small = estimate.family(row.cpu), estimate.is_small(row.cpu, row.tdp_watts)
    return at(estimate.package_curve(kind, small, row.threads_per_core, fit), row.load) * row.tdp_watts


def ram_watts(row, fit):
    return at(estimate.ram_curve(row.socket_gib, fit), row.load)


def nearness(rows):
    """Return how much each of the curve's four points counts at each row's load."""
    near = np.zeros((len(rows), 4))
    for line, row in zip(near, rows, strict=True):
        points = {0: 0, 0.25 / row.threads_per_core: 1, 1 / row.threads_per_core: 2} | {1: 3}
        position = np.interp(row.load, list(points), range(len(points)))
        line[list(points.values())] = (1 - abs(np.arange(len(points)) - position)).clip(0)
    return near


def fit_package_curve(rows):
    """Fit six numbers to the logarithm of power: four points, recent chips' idle, and small chips."""
    near, weight = nearness(rows), weights(rows)
    recent = np.array([estimate.family(row.cpu) == "recent" for row in rows])
    small = np.array([estimate.is_small(row.cpu, row.tdp_watts) for row in rows])
    terms = np.column_stack([near, recent * (near @ FADING)])
    logs = np.log([row.watts / row.tdp_watts for row in rows])
    found = np.array([0.2, 0.4, 0.7, 0.9, 0.1, 0.0])
    for _ in range(8):  # Gauss-Newton steps
        share = terms @ found[:5]
        slopes = np.column_stack([terms / share[:, None], small])
        found += least_squares(slopes, logs - np.log(share) - small * found[5], weight)
    return PackageFit(found[:4], found[:4] + found[4] * FADING, math.exp(found[5]), [1] * 4, [1] * 4)


def fit_package(rows):
    """Fit the curve, and give each point the range of the errors near it."""
    _, over_low, over_high = measured(rows) / left_out(rows, fit_package_curve, package_watts).T
    points = nearness(rows).T * weights(rows)
    low = [quantile(over_low, weight, TAIL) for weight in points]
    high = [quantile(over_high, weight, 1 - TAIL) for weight in points]
    return fit_package_curve(rows)._replace(low=low, high=high)


def fit_ram_curve(rows):
    """Fit three numbers to the logarithm of power."""
    terms = np.array([(1, row.load, math.log(row.socket_gib / estimate.USUAL_SOCKET_GIB)) for row in rows])
    idle, rise, exponent = least_squares(terms, np.log(measured(rows)), weights(rows))
    return RamFit(math.exp(idle), math.exp(idle + rise), exponent, 1, 1)


def fit_ram(rows):
    """Fit the curve, and centre its range on the middle nine tenths of the errors."""
    ratios = measured(rows) / left_out(rows, fit_ram_curve, ram_watts)[:, 0]
    low = math.sqrt(math.prod(quantile(ratios, weights(rows), end) for end in (0.05, 0.95)) / RAM_WIDTH)
    return fit_ram_curve(rows)._replace(low=low, high=low * RAM_WIDTH)


def codecarbon_ram(row):
    """CodeCarbon guesses the modules from the size, and gives the first four 5 W each and later ones less."""
    gib = row.socket_gib * row.sockets
    if gib <= 128:
        modules = 2 if gib <= 16 else 4 if gib <= 64 else 8
    else:
        modules = min(math.ceil(gib / max(size for size in (16, 32, 64, 128) if size <= gib / 8)), 32)
    return [sum(([5] * 4 + [4.5] * 4 + [4] * 8 + [3.5] * 16)[:modules]) / row.sockets]


PACKAGE_RULES = {
    "EAR": lambda row: [row.tdp_watts * (0.3 + 0.7 * row.load)],
    "CodeCarbon": lambda row: [row.tdp_watts * (0.1 + 0.9 * row.load**3)],
}
RAM_RULES = {"CodeCarbon": codecarbon_ram}


class Score(NamedTuple):
    median_error: float
    error_at_90_percent: float
    #: The part of the measurements that the range holds, and the median of its high end over its low end.
    held: float | None = None
    width: float | None = None


def score(rows, predicted):
    value, *ends = np.array(predicted).T
    truth, weight = measured(rows), weights(rows)
    errors = [quantile(abs(value / truth - 1), weight, fraction) for fraction in (0.5, 0.9)]
    if not ends:
        return Score(*errors)
    low, high = ends
    return Score(*errors, weight @ ((low <= truth) & (truth <= high)), quantile(high / low, weight, 0.5))


def shock_box_errors(fit):
    """Compare with the GPU runs, which are in no fit. Each GPU's rank keeps one core of its socket busy."""
    with open(DATA / "shock-box/shock-box.csv", newline="") as file:
        runs = [run for run in csv.DictReader(file) if run["gpus"] != "0"]
    errors = []
    for run in runs:
        loads = [(socket < int(run["gpus"])) / 32 for socket in range(2)]
        watts = sum(package_watts(Row(SHOCK_BOX_CPU, 2, load, 0, 185), fit)[0] for load in loads)
        errors.append(watts / float(run["cpu_package_w"]) - 1)
    return errors


def held_out_scores():
    packages, memories = read([DATA / "cpu-power/held-out.csv"])
    return {
        "Package": score(packages, [package_watts(row, estimate.PACKAGE) for row in packages]),
        "DRAM": score(memories, [ram_watts(row, estimate.RAM) for row in memories]),
    }


def print_scores(scores):
    print(f"{'':32}Median error  90th percentile  Range holds  High/low")
    for name, (median, worse, held, width) in scores.items():
        print(f"{name:32}{median:12.1%}{worse:17.0%}" + (f"{held:13.1%}{width:10.1f}" if width else ""))


def report(title, rows, fit, predict, rules):
    print(f"\n{title}: {len(rows)} rows of {len({row.cpu for row in rows})} CPUs")
    results = {"hpcenergy, each CPU left out": left_out(rows, fit, predict)}
    results |= {name: list(map(rule, rows)) for name, rule in rules.items()}
    print_scores({name: score(rows, predicted) for name, predicted in results.items()})
    print("Fitted to all:", *(f"{key}={np.round(value, 2)}" for key, value in fit(rows)._asdict().items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("more", nargs="*", type=Path, help="further files of measurements")
    try:
        packages, memories = read([DATA / "cpu-power/measurements.csv", *parser.parse_args().more])
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"cannot use a file ({error!r}); it needs the columns of measurements.csv")
    report("Package", packages, fit_package, package_watts, PACKAGE_RULES)
    report("DRAM", memories, fit_ram, ram_watts, RAM_RULES)
    print()
    unseen = fit_package([row for row in packages if row.cpu != SHOCK_BOX_CPU])
    for name, fit in {"its CPU left out": unseen, "as shipped": estimate.PACKAGE}.items():
        errors = shock_box_errors(fit)
        print(f"The shock box's GPU runs, {name}: {min(errors):+.1%} to {max(errors):+.1%}")
    print("\nThe CPUs that were set aside, as shipped")
    print_scores(held_out_scores())


if __name__ == "__main__":
    main()
