"""What rules cost for one hot key under a backlog, counted in the clicks that are read again."""

from random import Random

import pytest

from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.store import Blocks
from tests.jobs.clicks.world import HOUR, NOON

_PIECE = 200
HOT = {"user": {"user": "hot", "ad": "1"}, "ip": {"ip": "10.0.0.1"}}


@pytest.fixture
def reads(monkeypatch):
    """The size of each block that is read, from the cache too."""
    sizes, original = [], Blocks._block_at

    def counted(*arguments):
        first, block = original(*arguments)
        sizes.append(len(block))
        return first, block

    monkeypatch.setattr(Blocks, "_block_at", counted)
    return sizes


def rules_by(field, size):
    """The limits are passed late, so that most clicks are first kept and then marked."""
    limit = {"kind": "limit", "by": [field], "over": size * 4 // 5, "per": "day"}
    return {
        "window": limit,
        "distinct": limit | {"distinct": "id"},
        "excess": limit | {"void": "excess", "over": size // 2},
        "repeat": {"kind": "repeat", "by": [field], "within": f"{HOUR // size}ms"},
    }


def clicks_of(field, size, rng):
    made = []
    for number in range(size):
        fields = {"user": f"u{number}", "ad": str(number % 3), "id": f"{number:06}"} | HOT[field]
        made.append((NOON - rng.randrange(HOUR), "p", "c", fields.pop("user"), fields.pop("ad"), fields))
    return made


@pytest.mark.parametrize("rules_come", ["first", pytest.param("last", marks=pytest.mark.slow)])
@pytest.mark.parametrize("field", ["user", "ip"])
async def test_ten_times_the_clicks_of_one_key_cost_about_ten_times_the_reads(
    make_world, monkeypatch, reads, field, rules_come
):
    monkeypatch.setattr("adflow.jobs.clicks.store._CACHED_CELLS", 0)
    monkeypatch.setattr("adflow.jobs.clicks.rules.counters._RECENT_CODES", 1)
    monkeypatch.setattr("adflow.jobs.clicks.rules.counters._RECENT_ROUNDS", 0)
    costs = []
    for size in (10 * _PIECE, 100 * _PIECE):
        world = make_world(partitions=1, ban_threshold=size)
        [shard], rules, rows = (
            world.driver.shards.values(),
            rules_by(field, size),
            clicks_of(field, size, Random(1)),
        )
        world.apply(rules if rules_come == "first" else {})
        world.driver.settle()
        reads.clear()
        shard.is_backlogged = True
        for first in range(0, size, _PIECE):
            world.feed(rows[first : first + _PIECE])
            world.driver.step()
        shard.is_backlogged = False
        world.apply(rules)
        world.driver.settle()
        costs.append(sum(reads))
        assert (await ledger(world.driver))["invalid"] == size
    assert costs[1] < 20 * costs[0], "a cost that grew with the square would be 100 times as high"
