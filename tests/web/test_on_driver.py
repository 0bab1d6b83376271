"""Change tokens, and callers who hang up. The web server is real, and its shards are the driver's."""

import asyncio

import aiohttp
import pytest
import pytest_asyncio

from adflow.engine.state.store import RocksStore
from tests.jobs.clicks.judging.test_clear import clear
from tests.jobs.clicks.test_events import EventWorld, click, conversion
from tests.jobs.clicks.world import DAY, HOUR, NOON
from tests.support.waiting import TIMEOUT_S
from tests.web.test_load import DriverWorker, serve

# The concurrency limits belong to the first event loop that waits for them.
pytestmark = pytest.mark.asyncio(loop_scope="module")

YESTERDAY, TODAY = "2020-08-14", "2020-08-15"


class TimedWorker(DriverWorker):
    def __init__(self, driver):
        super().__init__(driver, readers=None)
        self.view, self.fetch = driver.view, driver.fetch

    async def send(self, *message):
        self._driver.send(*message)
        self._driver.settle()


@pytest_asyncio.fixture(loop_scope="module")
async def site(tmp_path):
    world, runners = EventWorld(tmp_path, partitions=2), []
    world.driver._stores = [RocksStore(tmp_path / f"shard-{n}", 16) for n in range(2)]
    world.driver.restart()
    worker = TimedWorker(world.driver)
    with world.driver:
        async with aiohttp.ClientSession(await serve(worker, runners)) as client:
            yield world, worker, client
        await runners[0].cleanup()


async def ask(client, path):
    """The answer, and a function that says whether its token has changed."""
    response = await client.get(path)
    tokens = {"tokens": [response.headers["Change-Token"]]}

    async def has_changed():
        return (await (await client.post("/api/change-tokens", json=tokens)).json())["tokens"] != tokens[
            "tokens"
        ]

    assert not await has_changed()
    return await response.json(), has_changed


@pytest.mark.parametrize("path", ["/api/ads", "/api/bill?month=2020-08"])
async def test_a_token_changes_with_the_note_about_the_ads_file(site, path):
    world, worker, client = site
    world.send([click(NOON, "x")])
    world.driver.settle()
    _, has_changed = await ask(client, path)
    worker.notes["ads"] = {"problem": None, "pending": False}
    assert not await has_changed()
    worker.notes["ads"] = {"problem": "ADFLOW_ADS is wrong", "pending": False}
    assert await has_changed()
    answer, has_changed = await ask(client, path)
    assert "ADFLOW_ADS is wrong" in answer["notes"]
    del worker.notes["ads"]
    assert await has_changed()


async def test_a_token_changes_when_a_click_of_an_empty_day_takes_a_conversion_over(site):
    world, _, client = site
    world.send([click(NOON - DAY, "x"), click(NOON, "a wrong load"), conversion(NOON, "x")])
    world.driver.settle()
    await clear(world, TODAY)
    world.driver.settle()
    path = f"/api/counts?by=day&day={YESTERDAY}"
    answer, has_changed = await ask(client, path)
    assert [row["conversions"] for row in answer["counts"]] == [1]
    world.send([click(NOON - HOUR, "x")])
    world.driver.settle()
    assert await has_changed()
    assert [row["conversions"] for row in (await ask(client, path))[0]["counts"]] == [0]


async def test_a_token_changes_when_a_conversion_gets_its_click_on_an_empty_earlier_day(site):
    world, _, client = site
    world.send([click(NOON - DAY, "a wrong load"), conversion(NOON, "x")])
    world.driver.settle()
    await clear(world, YESTERDAY)
    world.driver.settle()
    path = f"/api/conversions?day={TODAY}"
    answer, has_changed = await ask(client, path)
    assert [row["with_click"] for row in answer["conversions"]] == [0]
    world.send([click(NOON - DAY, "x")])
    world.driver.settle()
    assert await has_changed()
    assert [row["with_click"] for row in (await ask(client, path))[0]["conversions"]] == [1]


@pytest.mark.parametrize("dry_run", [True, False])
async def test_a_caller_who_hangs_up_stops_a_dry_run_but_no_adjustment(site, dry_run):
    world, worker, client = site
    world.send([click(NOON, "x")])
    world.wait(4 * DAY)
    is_reading, may_go_on, outcome = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def fetch(*block):
        is_reading.set()
        try:
            await may_go_on.wait()
        finally:
            outcome.set_result("went on" if may_go_on.is_set() else "stopped")
        return await world.driver.fetch(*block)

    worker.fetch = fetch
    request = {"month": "2020-08", "reason": "a test", "dry_run": dry_run}
    async with asyncio.timeout(TIMEOUT_S):
        asking = asyncio.ensure_future(client.post("/api/adjustments/credit", json=request))
        await is_reading.wait()
        asking.cancel()
        # The server looks for a hang-up twenty times a second.
        await asyncio.wait([outcome], timeout=None if dry_run else 0.3)
        may_go_on.set()
        assert await outcome == ("stopped" if dry_run else "went on")
        while not (dry_run or (await (await client.get("/api/adjustments")).json())["adjustments"]):
            await asyncio.sleep(0.01)
