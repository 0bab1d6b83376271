"""What happens after a day has closed leaves its impressions and its suspects as they were."""

import pytest

from adflow.jobs.clicks.ads import parse_ads
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.suspects import suspects
from adflow.jobs.clicks.pricing import file_ads
from tests.jobs.clicks.test_events import EventWorld, click, conversion, impression
from tests.jobs.clicks.world import DAY, NOON


def apply_ads(world, text):
    ads = parse_ads(text)
    for message in file_ads(ads).messages(ads.digest, "a test", world.driver.now_ms(), None):
        world.driver.send(*message)
    world.driver.settle()


async def impressions_by_advertiser(world):
    rows = (await counts(world.driver, by=["day", "advertiser"]))["counts"]
    return {(row["day"], row["advertiser"]): row["impressions"] for row in rows}


@pytest.mark.parametrize("has_ads", [True, False])
async def test_new_ads_move_only_the_impressions_of_open_days(tmp_path, has_ads):
    world = EventWorld(tmp_path)
    if has_ads:
        apply_ads(world, "ad,advertiser\n1,Acme\n2,Acme\n")
    # Nobody clicks ad 2, so the day stores no terms for it.
    world.send([click(NOON, "a"), impression(NOON), impression(NOON, "2"), impression(NOON, "2")])
    world.wait(4 * DAY)
    world.send([click(NOON + 4 * DAY, "b"), impression(NOON + 4 * DAY, "2")])

    apply_ads(world, "ad,advertiser\n1,Bolt\n2,Bolt\n")

    closed_with = "Acme" if has_ads else "unknown"
    assert await impressions_by_advertiser(world) == {
        ("2020-08-15", closed_with): 3,
        ("2020-08-19", "Bolt"): 1,
    }


async def test_forgetting_users_changes_no_conversion_rate_of_the_suspects(tmp_path):
    world, records = EventWorld(tmp_path, ban_threshold=1000), []
    for publisher in ("a", "b", "c", "d", "dead"):
        for n in range(300):
            time_ms, id_ = NOON - n * n * 100, f"{publisher}{n}"
            records.append(click(time_ms, id_, "ana" if n % 2 else id_, publisher=publisher))
            if n % 4 == 0 and publisher != "dead":
                records.append(conversion(time_ms + 60_000, id_))
    world.send(records)
    world.wait(4 * DAY)

    async def rates():
        found = (await suspects(world.driver))["suspects"]
        return [
            (row["value"], row["seen"], row["usual"]) for row in found if row["finding"] == "never_converts"
        ]

    [(_, _, usual)] = before = await rates()
    assert before == [("dead", 0, usual)] and usual == pytest.approx(0.25, abs=0.02)
    world.forget("ana")
    world.driver.settle()

    assert await rates() == before


@pytest.mark.parametrize(
    ("question", "figures"),
    [
        ({"by": ["publisher"]}, [(None, None)]),
        ({"by": ["ad"], "publisher": ["p"]}, [(None, None)]),
        ({"by": ["ad"]}, [(4, 0.25)]),
    ],
)
async def test_impressions_with_no_publisher_give_no_figure_for_one(tmp_path, question, figures):
    world = EventWorld(tmp_path)
    world.send([click(NOON, "a"), *[impression(NOON, publisher=None)] * 4])
    world.driver.settle()

    answer = await counts(world.driver, **question)

    assert [(row["impressions"], row["ctr"]) for row in answer["counts"]] == figures
    assert any("has a publisher" in note for note in answer["notes"]) == (figures == [(None, None)])
