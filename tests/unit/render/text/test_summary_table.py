import pytest

from hpcenergy.render.text import summary_table
from support.synthetic import Recording, estimate, gpu, one_rank, steady


def legend(recording):
    text = " ".join(summary_table.full(recording.summary()).split())
    return {word for word in ("unresolved.", "fitted.", "estimated, in") if word in text}


@pytest.mark.parametrize("name", ["converged?", "~Mesh", "pointer*"])
def test_a_name_that_looks_like_a_mark_is_no_mark(name):
    assert legend(one_rank(10, gpu(power=steady(300, 10)), calls=[(name, 1, 9)])) == set()


def test_the_legend_explains_each_mark_that_a_figure_has():
    recording = one_rank(
        10, gpu(power=steady(300, 10)), estimate(10, 20, 40, 10), calls=[("blink", 1, 1 + 1e-7)]
    )
    assert legend(recording) == {"unresolved.", "estimated, in"}


def test_a_row_of_many_sensors_is_marked_if_any_of_them_is():
    recording = Recording()
    for n in range(13):
        recording.node(
            [recording.rank(n, 0, 10)], [gpu(f"GPU-{n}", power=steady(300, 2 if n == 7 else 10))], f"n{n}"
        )
    [row] = [line for line in summary_table.full(recording.summary()).splitlines() if "13 x GPU" in line]
    assert "~39000" in row
