"""What rules cost for one hot key, counted in stored rows and not in seconds."""

from collections import Counter
from random import Random

import pytest

from adflow.engine.state.memory import MemoryStore
from adflow.jobs.clicks.queries.ledger import ledger
from tests.jobs.clicks.world import HOUR, NOON

_PIECE = 30
_SIZES = (150, 1500)
HOT = {"user": {"user": "hot", "ad": "1"}, "ip": {"ip": "10.0.0.1"}, "publisher": {"publisher": "hot"}}


@pytest.fixture
def work(monkeypatch):
    """Counts the rows that are read and written, and keeps the size of the largest."""
    counts = Counter()

    def count(method, name, values_of):
        original = getattr(MemoryStore, method)

        def counted(store, *arguments):
            result = original(store, *arguments)
            sizes = [len(value or b"") for value in values_of(result, *arguments)]
            counts[name] += len(sizes)
            counts["largest"] = max([counts["largest"], *sizes])
            return result

        monkeypatch.setattr(MemoryStore, method, counted)

    count("get_many", "read", lambda values, keys: values)
    count("scan", "read", lambda rows, *_: [value for _, value in rows])
    count("write", "written", lambda _, keys, values: values)
    return counts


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


@pytest.mark.parametrize("rules_come", ["first", "last"])
@pytest.mark.parametrize("field", HOT)
async def test_ten_times_the_clicks_of_one_key_cost_about_ten_times_the_work(
    make_world, small_pages, work, field, rules_come
):
    small_pages(_PIECE)
    costs = []
    for size in _SIZES:
        world = make_world(partitions=2, ban_threshold=size)
        work.clear()
        rules, rows = rules_by(field, size), clicks_of(field, size, Random(1))
        world.apply(rules if rules_come == "first" else {})
        world.driver.settle()
        for first in range(0, size, _PIECE):
            world.feed(rows[first : first + _PIECE])
            world.driver.step()
        world.apply(rules)
        world.driver.settle()
        costs.append(work.copy())
        assert (await ledger(world.driver))["invalid"] == size
    small, large = costs
    assert large["read"] < 13 * small["read"]
    assert large["written"] < 13 * small["written"]
    assert large["largest"] < 3000
