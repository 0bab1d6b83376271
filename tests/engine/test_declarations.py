"""What tables and agents declare is what they do."""

import random

import pytest

from adflow.engine.channel import Channel
from adflow.engine.state.table import split_key
from adflow.errors import UnknownMessageError
from adflow.jobs.clicks.channels import CLICKS
from tests.jobs.clicks.world import DAY, NOON, World, random_clicks
from tests.jobs.enrichment import rig as enrichment
from tests.jobs.sessions import generate
from tests.jobs.sessions import rig as sessions


def tables_with_rows_on_their_shards(driver):
    found = set()
    for table in driver.topology.tables.values():
        for shard in driver.shards:
            for key, _ in driver.view(shard).inspect(table):
                assert table.shard_for(split_key(key), len(driver.shards)) in (shard, None), (table.name, key)
                found.add(table.name)
    return found


def test_each_row_is_on_the_shard_that_its_table_declares(tmp_path):
    world = World(tmp_path, partitions=5, ban_threshold=3, areas={"北京": "华北"})
    world.feed(random_clicks(random.Random(1), 300, NOON - 2 * DAY, NOON))
    world.driver.settle()
    assert {"user_ads", "users", "counts", "area_ads", "top_ads"} <= tables_with_rows_on_their_shards(
        world.driver
    )
    with enrichment.Rig(partitions=5) as rig:
        rig.load("a.csv", *(f"{key},1,2020-08-15 06:00:00" for key in range(20)))
        assert {"resources", "counted_lines"} <= tables_with_rows_on_their_shards(rig)
    with sessions.Rig(partitions=5) as rig:
        rig.act(list(generate.actions(1, 50)))
        rig.introduce(generate.profiles(1))
        rig.settle()
        assert {"sessions", "profiles"} <= tables_with_rows_on_their_shards(rig)


@pytest.mark.parametrize(
    "channel", [Channel("later_stage", CLICKS.kind), Channel(CLICKS.stage, "later_kind")]
)
def test_a_message_that_no_agent_reads_ends_the_round(tmp_path, channel):
    driver = World(tmp_path).driver
    driver.send(channel, 0, [1])
    with pytest.raises(UnknownMessageError, match="later_"):
        driver.step()
