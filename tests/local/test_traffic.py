from collections import Counter

import pytest

from adflow.local.traffic import Traffic

START_S = 1_700_000_000


def records(traffic, first_s, end_s):
    return [record for time_s in range(first_s, end_s) for record in traffic.second(time_s)]


def offenders(some, threshold):
    clicks = [value.split(b",") for topic, value in some if topic == "click_topic" and b"," in value]
    counts = Counter((user, ad) for *_, user, ad in clicks)
    return {user for (user, _), count in counts.items() if count > threshold}


def test_the_seed_decides_the_traffic():
    first, again, other = (records(Traffic(seed, START_S, 100), START_S, START_S + 30) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("threshold", [10, 100, 1000])
def test_three_bots_offend_in_twenty_seconds_and_nobody_before_them(threshold):
    traffic = Traffic(0, START_S, threshold)
    past = records(traffic, START_S - 600, START_S)
    assert not offenders(past, threshold)
    assert len(offenders(past + records(traffic, START_S, START_S + 20), threshold)) == 3


def test_a_later_run_has_bots_of_its_own():
    first, later = (
        offenders(records(Traffic(0, start_s, 100), start_s, start_s + 20), 100)
        for start_s in (START_S, START_S + 25)
    )
    assert len(first | later) == 6
