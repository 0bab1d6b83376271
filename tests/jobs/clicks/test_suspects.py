"""Each finding names its planted case, and honest traffic gives none."""

import numpy as np
import polars as pl
import pytest

from adflow.jobs.clicks import suspects
from adflow.jobs.clicks.click import subnets_of
from tests.jobs.clicks.suspect_traffic import DAYS, START, Month
from tests.jobs.clicks.world import DAY, HOUR, MINUTE

FINDINGS = {
    "never_converts": ("publisher", suspects.never_converts),
    "converts_at_once": ("publisher", suspects.converts_at_once),
    "too_many_clicks": ("publisher", suspects.too_many_clicks),
    "one agent": ("publisher", suspects.one_agent),
    "one subnet": ("publisher", suspects.one_subnet),
    "crowd": ("ip", suspects.crowd),
    "metronome": ("user", suspects.metronome),
    "keeps_returning": ("user", suspects.keeps_returning),
}


def found_in(month):
    """The first and last day of each finding and suspect."""
    clicks = month.clicks.with_columns(subnet=subnets_of(month.clicks["ip"]), has_id=True)
    hashes, evidence = suspects.hashed(clicks), suspects.Evidence()
    shown = suspects.hashed(month.impressions)
    for day in range(DAYS):
        of_day = hashes.filter((pl.col("time") - START) // DAY == day)
        evidence.add_day(of_day, shown.filter(day=day).drop("day"), START + day * DAY)
    found = {}
    for name, (field, find) in FINDINGS.items():
        for row in find(evidence).to_dicts():
            [value] = clicks[field].filter(hashes[field] == row[field]).unique()
            found[name, value] = (row["first"], row["last"])
    return found


@pytest.mark.slow
def test_at_most_one_of_twenty_honest_months_gives_a_finding():
    alarms = {seed: found for seed in range(20) if (found := found_in(Month(seed)))}
    assert len(alarms) <= 1, alarms


def month_of(seed=2, publishers=30):
    return Month(seed, 40_000, publishers)


def beat(first_ms, gap_ms, count, jitter=0.0):
    gaps = gap_ms * (1 + np.random.default_rng(0).uniform(-jitter, jitter, count))
    return START + first_ms + gaps.cumsum().astype(int)


def test_each_finding_names_its_case_when_all_are_planted_together():
    month = month_of()
    month.plant(1200, "dead", cvr=0)
    month.plant(800, "instant", at_once=0.9)
    month.plant(600, "clicky", ctr=12)
    month.plant(400, "script", agent="one agent")
    month.plant(400, "rack", ip="192.0.2." + (pl.col("time") % 200).cast(pl.String))
    month.plant(40, "p0", time=beat(9 * DAY + 14 * HOUR, MINUTE, 40, 0.9), ip="203.0.113.9")
    month.plant(20, "p0", time=beat(5 * DAY, 7 * MINUTE, 20, 0.005), user="tick")
    month.plant(27, "p0", time=month.times(np.arange(27)), ads=[1, 9], user="rival")
    assert set(found_in(month)) == {
        ("never_converts", "dead"),
        ("converts_at_once", "instant"),
        ("too_many_clicks", "clicky"),
        ("one agent", "script"),
        ("one subnet", "rack"),
        ("crowd", "203.0.113.9"),
        ("metronome", "tick"),
        ("keeps_returning", "rival"),
    }


def test_fraud_among_a_publishers_honest_clicks_is_found_with_its_days():
    month = month_of()
    month.plant(6000, "p1", days=range(8, 14), cvr=0)
    month.plant(2500, "p4", days=range(25, 29), ctr=100)
    month.plant(250, "p2", cvr=5, at_once=1)
    month.plant(700, "p6", days=range(3, 6), agent="one agent")
    found = found_in(month)
    assert found.pop(("never_converts", "p1")) == (8, 13)
    assert found.pop(("too_many_clicks", "p4")) == (25, 28)
    assert found.pop(("one agent", "p6")) == (3, 5)
    assert set(found) == {("converts_at_once", "p2")}


@pytest.mark.parametrize(("publishers", "days"), [(2, 30), (4, 30), (30, 30), (4, 10), (30, 10)])
def test_a_fraud_that_is_most_of_the_traffic_is_named_and_nobody_else(publishers, days):
    month = month_of(publishers=publishers).plant(80_000, days=range(DAYS)[-days:], cvr=0.02, ctr=25)
    assert set(found_in(month)) == {("never_converts", "bad"), ("too_many_clicks", "bad")}


def test_several_frauds_of_one_kind_do_not_hide_each_other():
    month = month_of()
    for number in range(4):
        month.plant(3000, f"bad{number}", ads=[0, 1, 4], cvr=0, ctr=20)
        month.plant(500, f"quick{number}", ads=[0, 1, 4], cvr=5, at_once=0.8)
    assert set(found_in(month)) == {
        (finding, f"{name}{number}")
        for finding, name in [
            ("never_converts", "bad"),
            ("too_many_clicks", "bad"),
            ("converts_at_once", "quick"),
        ]
        for number in range(4)
    }


def test_a_crowd_is_found_each_night_and_around_the_clock():
    month = month_of()
    nights = np.concatenate([beat(day * DAY + 3 * HOUR, MINUTE, 50, 0.5) for day in range(DAYS)])
    month.plant(len(nights), "p0", time=nights, ip="203.0.113.1")
    for number in (2, 3, 4):
        times = beat(0, 2 * MINUTE, 21_000, 0.9)
        month.plant(len(times), "p0", time=times, cvr=0, ip=f"203.0.113.{number}")
    assert {value for finding, value in found_in(month) if finding == "crowd"} == {
        f"203.0.113.{number}" for number in (1, 2, 3, 4)
    }


def test_a_metronome_is_found_with_jitter_with_pauses_and_under_a_busy_users_id():
    month = month_of()
    mornings = np.concatenate([beat(day * DAY, 2 * HOUR, 4, 0.002) for day in range(6)])
    for user, times in {
        "loose": beat(DAY, 5 * MINUTE, 60, 0.12),
        "mornings": mornings,
        "slow": beat(0, 17 * HOUR, 20, 0.001),
        "habit": START + np.arange(DAYS) * DAY + 8 * HOUR + month.rng.integers(0, HOUR, DAYS),
        "u0": beat(4 * DAY + HOUR, 45_000, 40, 0.01),
    }.items():
        month.plant(len(times), "p0", time=times, user=user)
    found = found_in(month)
    assert set(found) == {("metronome", user) for user in ("loose", "mornings", "slow", "u0")}
    assert found["metronome", "u0"] == (4, 4)


def test_times_in_whole_minutes_make_no_metronome():
    month = month_of()
    month.plant(40, "p0", time=beat(DAY, MINUTE, 40, 0.3), user="browsing")
    month.clicks = month.clicks.with_columns(pl.col("time") // MINUTE * MINUTE)
    assert not found_in(month)


def test_a_ring_that_returns_to_one_advertiser_is_found():
    month = month_of()
    for number in range(30):
        month.plant(26, "p0", time=month.times(np.arange(26)), ads=[5], user=f"ring{number}")
    assert set(found_in(month)) == {("keeps_returning", f"ring{number}") for number in range(30)}


def test_a_few_loyal_users_are_spared_and_do_not_hide_a_rival():
    month = month_of()
    month.clicks = month.clicks.with_columns(user="once" + pl.int_range(pl.len()).cast(pl.String))
    for number in range(16):
        days = month.rng.choice(DAYS, 10 + number % 7, replace=False)
        month.plant(len(days), "p0", time=month.times(days), ads=[number % 4], user=f"loyal{number}")
    month.plant(26, "p0", time=month.times(np.arange(26)), ads=[1], user="rival")
    assert set(found_in(month)) == {("keeps_returning", "rival")}
