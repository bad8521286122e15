"""The summary for people: the answer first, ranked rows, readable names, and text that stays text."""

import re

import pytest

import hpcenergy
from hpcenergy.analysis import wording
from hpcenergy.analysis.names import display_names
from hpcenergy.render.text import cells, summary_table
from hpcenergy.render.text.grids import Column, Table, as_latex, as_markdown
from hpcenergy.render.text.region_table import View
from support.jobs import ROOT
from support.repeats import command
from support.synthetic import Recording, estimate, gpu, one_rank, steady

FUNCTORS = [
    f"N9LAMMPS_NS18PairComputeFunctorINS_15PairLJCutKokkosIN6Kokkos6SerialEEELi{n}ELb1EvEE" for n in (2, 4)
]


def text_of(calls, seconds=10, view=None, period=0.02):
    job = one_rank(seconds, gpu(power=steady(300, seconds, period)), calls=calls)
    return summary_table.full(job.summary(), view)


def names_in(text):
    table = text[text.index("\nRegion") + 1 :].partition("\n\n")[0]
    return [re.match(r" *\S+( \S+)*", line)[0] for line in table.splitlines()[1:]]


TREE = [
    ("a", 0, 2),
    ("b", 2, 9),
    ("b/x", 2, 3),
    ("b/y", 3, 8),
    *((f"t{n}", 9 + n / 10, 9.01 + n / 10) for n in range(5)),
]


@pytest.mark.parametrize(
    ("view", "names"),
    [
        (View(), ["b", "  y", "  x", "a", "(5 smaller regions)", "(outside regions)"]),
        (View(sort="name"), ["a", "b", "  x", "  y", "(5 smaller regions)", "(outside regions)"]),
        (View(filter="y"), ["y"]),
    ],
)
def test_rows_are_ranked_within_their_parent_and_small_ones_fold(view, names):
    assert names_in(text_of(TREE, view=view)) == names


def test_a_flat_table_has_each_name_with_its_own_energy():
    text = text_of([("a", 0, 4), ("a/x", 0, 3), ("b", 4, 10), ("b/x", 4, 8)], view=View(flat=True))
    assert names_in(text)[:3] == ["x", "b", "a"]
    assert re.search(r"^x +70.0% +2.10 kJ", text, re.M)


def test_a_days_job_leads_with_kwh_and_its_largest_region():
    lead = " ".join(text_of([("io", 0, 8640), ("solve", 8640, 86400)], 86400, period=10).splitlines()[:6])
    assert "25.9 MJ (7.20 kWh) in 24.0 h, at a mean of 300 W." in lead
    assert "Largest region: solve, with 90% of the energy." in lead


def test_a_real_training_run_leads_with_its_largest_kernel():
    text = summary_table.full(hpcenergy.load(ROOT / "tests/data/h100-replays/train.h5").summary())
    assert re.search(r"Largest kernel: nvjet_sm90\w+, with 11% of the GPU", " ".join(text.splitlines()[:8]))
    assert max(map(len, text.splitlines())) <= 80


def test_bare_type_names_are_readable_and_stay_apart(tmp_path, capsys):
    names = display_names(FUNCTORS)
    assert len(set(names.values())) == 2
    assert all(name.startswith("PairComputeFunctor<PairLJCutKokkos") for name in names.values())
    job = one_rank(10, gpu(power=steady(300, 10)), calls=[(FUNCTORS[0], 1, 9), ("io", 9, 10)])
    path = job.write(tmp_path / "job.h5")
    text = command(capsys, "summarize", path, "--work", 1e6, "--region", "PairLJ").out
    assert "Largest region: PairComputeFunctor<PairLJCutKokkos" in text
    assert "0.125 MCI/s" in text
    assert "Efficiency of PairComputeFun" in text
    assert hpcenergy.load(path).summary()["regions"][0]["path"] == FUNCTORS[:1]


def test_only_the_words_in_use_are_explained():
    assert "Time share:" not in text_of([("time share", 1, 9)], view=View(verbose=True))
    job = one_rank(10, gpu(power=steady(300, 10)), estimate(10, 20, 40, 10), calls=[("blink", 1, 1 + 1e-7)])
    text = " ".join(summary_table.full(job.summary(), View(verbose=True)).split())
    assert [word in text for word in ("Time share:", "Model:", "Replay:")] == [True, True, False]


def test_a_gap_in_one_of_many_sensors_shows_in_the_total():
    recording = Recording()
    for n in range(13):
        sensors = [gpu(f"GPU-{n}", power=steady(300, 2 if n == 7 else 10))]
        recording.node([recording.rank(n, 0, 10)], sensors, f"n{n}")
    text = summary_table.full(recording.summary(), View(verbose=True))
    assert re.search(r"^GPU .* ~39.0 kJ .* mixed", text, re.M)
    assert re.search(r"^13 x GPU .* ~39.0 kJ", text, re.M)


def test_names_stay_text_in_markdown_and_latex():
    name = "\\input{x} $a_b$ & 5% <b>|[a](b)\x1b[2J\n^^5c"
    job = one_rank(10, gpu(power=steady(300, 10)), calls=[(name, 1, 9)])
    blocks = summary_table.blocks(job.summary(), View(for_paper=True))
    latex = [line for line in as_latex(blocks).splitlines() if not line.startswith("% ")]
    [row] = [line for line in latex if "input" in line]
    assert row.startswith(r"\textbackslash{}input\{x\} \$a\_b\$ \& 5\% \textless{}b")
    assert not any(markup in as_latex(blocks) for markup in ("\x1b", "^^"))
    assert not any(markup in as_markdown(blocks) for markup in ("<b>", "[a]", "\x1b", " $a"))


@pytest.mark.parametrize(
    ("unit", "per", "rate", "text"),
    [
        ("FLOP", "kJ", 5e13, "50.0 GFLOP/W"),
        ("GFLOP", "s", 2500, "2.50 TFLOP/s"),
        ("ns", "s", 0.001, "86.4 ns/day"),
        ("ps", "kJ", 1, "3.60 ns/kWh"),
        ("tokens", "s", 12_000, "12.0 ktokens/s"),
    ],
)
def test_rates_read_as_their_fields_publish_them(unit, per, rate, text):
    assert wording.amount(rate, cells.rate_unit(unit, per, rate)) == text


def test_names_that_differ_only_in_the_middle_stay_apart():
    names = [f"{'long_' * 12}{word}{'_tail' * 12}" for word in ("alpha", "beta")]
    first, second, _ = names_in(text_of([(names[0], 0, 6), (names[1], 6, 10)]))
    assert ("alpha" in first, "beta" in second) == (True, True)


def test_one_functors_loop_and_reduction_stay_apart():
    summary = one_rank(10, gpu(power=steady(300, 10)), calls=[("a", 0, 6), ("b", 6, 10)]).summary()
    for region, kind in zip(summary["regions"], ["parallel_for", "parallel_reduce"], strict=True):
        region |= {"path": ["Pair"], "display_name": "Pair", "kind": kind}
    text = summary_table.full(summary)
    assert names_in(text)[:2] == ["Pair", "Pair [reduce]"]
    assert "Largest region: Pair, with 60%" in text


def test_latex_does_not_join_a_names_hyphens_or_quotes():
    table = Table("", [Column("a--b `c''", "name"), Column("~5", "joules")], [])
    assert r"a-{}-b \textasciigrave{}c'{}' & $\sim$5" in as_latex([table])


def test_next_to_no_energy_has_no_exponent():
    assert [wording.energy(joules) for joules in (1.7e-16, 2.4e-4, 0)] == ["<1 nJ", "240 uJ", "0 J"]
