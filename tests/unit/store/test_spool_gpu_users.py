import pytest

from hpcenergy.store.spool.reader import sightings


def lives(*seen):
    """Each is (GPU, pid, first seen, last seen), in milliseconds."""
    records = []
    for gpu, pid, first, last in seen:
        records.append(
            {"type": "gpu_process", "sensor": gpu, "pid": pid, "rank": None, "time_ns": first * 10**6}
        )
        records.append({"type": "gpu_process_gone", "sensor": gpu, "pid": pid, "time_ns": last * 10**6})
    return [(one.begin_ns // 10**6, one.end_ns // 10**6) for one in sightings([records], {}, 0)]


@pytest.mark.parametrize(("gpu", "begin"), [("a", 3000), ("a", 2200), ("a", 2050), ("b", 2200)])
def test_a_process_is_not_taken_to_live_on_into_the_one_that_follows_it(gpu, begin):
    assert lives(("a", 1, 1000, 2000), (gpu, 2, begin, 4000)) == [(1000, 2000), (begin, 4000)]


def test_processes_that_two_gpus_list_in_one_round_lived_at_the_same_time():
    assert lives(("a", 1, 1000, 1000), ("b", 2, 1040, 1040)) == [(1000, 1040), (1000, 1040)]
