"""An area file of 50,000 lines."""

import random

from adflow.engine.state.store import MemoryStore
from tests.jobs.clicks.world import NOON, World


async def test_no_row_is_large_and_a_round_costs_what_its_clicks_do(tmp_path, monkeypatch):
    read, largest = [], []
    get_many, write = MemoryStore.get_many, MemoryStore.write

    def counted_write(store, keys, values):
        largest.append(max(map(len, filter(None, values)), default=0))
        write(store, keys, values)

    monkeypatch.setattr(
        MemoryStore, "get_many", lambda store, keys: read.extend(keys) or get_many(store, keys)
    )
    monkeypatch.setattr(MemoryStore, "write", counted_write)
    world = World(tmp_path, areas={f"province-{number}": f"area-{number % 5}" for number in range(50_000)})
    rng = random.Random(1)
    world.feed([(NOON, f"province-{rng.randrange(50_000)}", "c", f"u{n}", str(n % 50)) for n in range(500)])
    world.driver.settle()
    assert max(largest) < 500 * 30
    assert len(read) < 500 * 30
    await world.check()
