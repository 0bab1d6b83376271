"""Release 2 left terms but no version of the ads, no costs by publisher, and no sums of expired days."""

import pickle
import subprocess
import sys

import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.api.bill import bill
from tests.jobs.clicks.judging.test_bills import click
from tests.jobs.clicks.judging.test_upgrade import _PLAY_RELEASE_2, replace_state
from tests.jobs.clicks.world import DAY, NOON
from tests.promises.test_stored_state import FORMATS, unpack

SETTINGS = {"partitions": 2, "keep_days": 1, "history_days": 8}


def clicks(day, other_publisher):
    """They come to 2.00 at the ad's price, and to 0.75 in their own costs."""
    time_ms = NOON + day * DAY
    return [
        click(time_ms, publisher="a"),
        click(time_ms + 1, publisher="a", cost="0.25"),
        click(time_ms + 2, publisher=other_publisher, cost="0.5"),
    ]


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    """The 15th has expired, the 20th and the 22nd are final, and the 24th is open."""
    folder = unpack(FORMATS[2], tmp_path_factory.mktemp("release"))
    (folder / "ads.csv").write_text("ad,advertiser,cpc\n1,Acme,2\n")
    history = [("feed", clicks(0, "a")), ("wait", 5 * DAY), ("feed", clicks(5, "b")), ("wait", 2 * DAY)]
    history += [("feed", clicks(7, "a")), ("wait", 2 * DAY), ("feed", clicks(9, "b")), ("wait", 0)]
    plays = pickle.dumps([(SETTINGS | {"ads": folder / "ads.csv"}, history, [])])
    [state] = pickle.loads(
        subprocess.check_output([sys.executable, "-c", _PLAY_RELEASE_2], cwd=folder, input=plays)
    )
    return state, folder / "ads.csv"


@pytest.mark.parametrize("has_file", [False, True])
async def test_the_bills_of_release_2_carry_on(make_world, left, has_file):
    state, file = left
    world = make_world(now_ms=NOON + 9 * DAY, ads=file if has_file else None, **SETTINGS)
    replace_state(world, *state)
    world.feed([click(NOON + 9 * DAY + 3, publisher="b")])
    for duration_ms in (0, 30 * DAY):
        world.driver.advance(duration_ms)
        answer = await bill(world.driver, month="2020-08")
        assert [(line["advertiser"], line["amount"]) for line in answer["bill"]] == [("Acme", "10.25")]
        assert (answer["expired"], answer["final"]) == (["2020-08-15"], False)
        lines = (await bill(world.driver, from_="2020-08-21", to="2020-08-31", by="publisher"))["bill"]
        assert [(line["publisher"], line["amount"]) for line in lines] == [("a", "5.00"), ("b", "2.50")]
        with pytest.raises(UserError, match="2020-08-20 closed under a release"):
            await bill(world.driver, month="2020-08", by="publisher")
