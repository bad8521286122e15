import random

from hpcenergy.analysis import spans


def points(some):
    return {point for begin, end in some for point in range(begin, end)}


def test_without_leaves_just_what_no_hole_covers():
    rng = random.Random(1)
    for _ in range(500):
        some, holes = ([(at := rng.randrange(40), at + rng.randrange(8)) for _ in range(5)] for _ in range(2))
        left = spans.without(spans.union(some), holes)
        assert points(left) == points(some) - points(holes)
        assert left == sorted(left)
        assert all(begin < end for begin, end in left)
