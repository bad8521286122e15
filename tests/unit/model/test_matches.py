"""What several matches of --work-pattern add up to."""

import pytest

from hpcenergy import Error
from hpcenergy.model.matches import add, empty_tally, work_in

COUNT = list(range(50, 1001, 50))


@pytest.mark.parametrize(
    ("amounts", "launches", "work"),
    [
        ([7], [4], 7),
        ([1000] * 3, [1] * 3, 3000),
        ([1000] * 2, [2] * 2, 2000),
        ([100, 500, 200], [4] * 3, 800),
        ([100, 100], [1], 200),
        ([500, 100], [4], 600),
        (COUNT, [4], 1000),
        ([0, *COUNT, *COUNT, 1010], [4] * 2, 2010),
    ],
)
def test_parts_are_added_up_and_a_running_count_gives_its_ends(amounts, launches, work):
    assert work_in([add(empty_tally(), amounts)], None, launches) == work


@pytest.mark.parametrize(
    ("amounts", "launches", "cause"),
    [
        ([100, 500], [1], "parts of the work or a running count"),
        ([100, 200], [1, 1], "parts of the work or a running count"),
        ([1, 2, 3, 1, 2, 3], [1, 1], "parts of the work or a running count"),
        (sorted(COUNT * 2), [2], "parts of the work or a running count"),
        ([1000] * 4, [4], "its part or the whole"),
        (COUNT[5:], [1], "does not begin at zero"),
        (COUNT + COUNT[10:], [1, 1], "does not begin at zero"),
    ],
)
def test_what_may_be_either_gives_no_work_until_the_user_chooses(amounts, launches, cause):
    tallies = [add(empty_tally(), amounts)]
    with pytest.raises(Error, match=cause):
        work_in(tallies, None, launches)
    assert [work_in(tallies, is_sum, launches) for is_sum in (True, False)] == [sum(amounts), amounts[-1]]


def test_a_line_that_a_script_shows_again_is_not_added():
    tally = add(empty_tally(), [5, 5]) | {"files": 1, "is_in_stream": True}
    with pytest.raises(Error, match="may repeat"):
        work_in([tally], None, [1, 1])
