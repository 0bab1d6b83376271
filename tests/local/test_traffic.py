from collections import Counter, defaultdict
from ipaddress import ip_address, ip_network

import pytest

from adflow.jobs.clicks.rules.file import starting_rules
from adflow.local.click_traffic import ClickTraffic
from adflow.local.traffic import Traffic
from tests.recount.clicks import Recount

START_S = 1_700_000_000


def records(traffic, first_s, end_s):
    return [record for time_s in range(first_s, end_s) for record in traffic.second(time_s)]


def offenders(some, threshold):
    clicks = [value.split(b"\t") for topic, value in set(some) if topic == "click_topic" and b"\t" in value]
    counts = Counter((user, ad) for _, _, _, user, ad, *_ in clicks)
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


def test_the_starting_rules_mark_each_pattern_and_spare_honest_clicks():
    hour_s = START_S - START_S % 3600
    traffic, recount = ClickTraffic(0, hour_s + 100, 100), Recount().apply(starting_rules())
    sent = [record for time_s in range(hour_s, hour_s + 180) for record in traffic.second(time_s)]
    for _, click in sent:
        further = dict(list(click._asdict().items())[5:])
        recount.click(click.time, click.province, click.city, str(click.user), str(click.ad), further)
    pattern_of = {click.id: pattern for pattern, click in sent if pattern != "resend"}
    clicks, marks = Counter(pattern_of.values()), defaultdict(Counter)
    for click, names, _ in recount.marks():
        marks[pattern_of[click["id"]]].update(names)

    for pattern, rule in [
        ("bot", "blacklist"),
        ("careful_bot", "burst"),
        ("burst", "burst"),
        ("rotating_ids", "crowded_ip"),
        ("crawler", "crawlers"),
        ("data_centre", "data_centres"),
        ("bad_publisher", "bad_publisher"),
    ]:
        assert marks[pattern][rule] == clicks[pattern] > 20
    assert marks["double_click"] == {"double_click": clicks["double_click"] / 2}
    assert not marks["honest"]
    assert clicks["careful_bot"] == 2 * 99
    assert "blacklist" not in marks["careful_bot"]
    assert recount.duplicates == 120
    set_aside = [*map(ip_network, ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32"))]
    assert all(any(ip_address(click.ip) in network for network in set_aside) for _, click in sent)
