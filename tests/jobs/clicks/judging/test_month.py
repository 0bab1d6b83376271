"""Planted fraud is caught in full. This shows the mechanism, and is no rate of detection."""

from collections import Counter
from random import Random

import pytest

from tests.jobs.clicks.judging.planted import RULES, Planter
from tests.jobs.clicks.world import DAY, HOUR, at


@pytest.mark.slow
async def test_a_month_of_planted_fraud_gets_the_right_reasons_and_no_honest_click_is_voided(make_world):
    rng = Random(1)
    planter = Planter(rng)
    world = make_world(now_ms=at("2026-11-01T23:30"), partitions=3, keep_days=1)
    world.apply(RULES)
    reasons, bots = Counter(), {}
    for number in range(30):
        start_ms = at("2026-11-01") + number * DAY
        patterns = [planter.visitors, *rng.sample(planter.honest[1:], 1), *rng.sample(planter.fraud, 3)]
        made = [click for pattern in patterns for click in pattern(start_ms + rng.randrange(21) * HOUR)]
        rng.shuffle(made)
        world.feed([(time_ms, "p", "c", user, ad, further) for time_ms, user, ad, further, _ in made])
        world.driver.settle()

        day = world.recount.day_of(start_ms)
        planted = {further["id"]: reason for *_, further, reason in made}
        found = [(click["id"], click["reason"]) for click in world.verdicts() if click["day"] == day]
        assert sorted(found) == sorted(planted.items())
        reasons.update(planted.values())
        bots |= {user: day for _, user, _, _, reason in made if reason == "spread"}
        world.wait(DAY)

    assert reasons.keys() == {None, *RULES}
    assert await world.banned() == bots
    stored = Counter()
    for _, (by_reason, _) in world.rows("ad_days"):
        stored.update({reason or None: sums[0] for reason, sums in by_reason.items()})
    assert +stored == reasons
    assert world.recount.duplicates >= 119
    await world.check()
