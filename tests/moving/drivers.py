"""Moves a driver to another number of shards, as `adflow repartition` moves an app."""

from adflow.admin.moving.snapshot import Page, new_snapshot, respread, scan_pages
from adflow.engine.state.migrations import FORMATS, migrate_page
from adflow.engine.state.store import MemoryStore
from adflow.engine.topology import Topology
from adflow.runtime.repartition import decode_record, encode_record


def migrate(driver, from_format=None):
    """Do what a worker does before its first round, and lose all memory after each step."""
    for shard in driver.shards.values() if from_format else ():
        shard.rows(FORMATS).put("rows", {"format": from_format})
    sent = []
    while migrate_page(driver.shards.values(), driver.settings, driver.now_ms(), sent):
        for shard in driver.shards.values():
            shard.apply(shard.take_changes())
        while sent:
            if (record := sent.pop(0)).stage in driver.topology.stages:
                driver.deliver(record)
        driver.restart()


def repartition(driver, count, **command_settings):
    """Input that waits stays in its input partition. The command may have other settings than the driver."""
    settings = driver.settings.model_copy(update={"partitions": count})
    stores, in_transit = [MemoryStore(10**6) for _ in range(count)], []
    with new_snapshot(len(driver.shards), driver.now_ms()) as snapshot:
        for index, shard in driver.shards.items():
            for keys, values in scan_pages(shard.store, b"", b"\xff"):
                snapshot.add(Page(index, keys, values))
        for record in driver._in_transit:
            snapshot.add(Page(record.shard, *zip(*encode_record(record), strict=True), is_messages=True))
        with respread(snapshot, settings.model_copy(update=command_settings)) as pages:
            for shard, keys, values, is_messages in pages():
                if is_messages:
                    in_transit += [decode_record(shard, *record) for record in zip(keys, values, strict=True)]
                else:
                    stores[shard].write(keys, values)
        for output in snapshot.outputs:
            driver._on_output(output)
    driver._stores, driver._in_transit = stores, in_transit
    driver._chunks = [(stage, (one.partition or 0) % count, [one]) for stage, _, [one] in driver._chunks]
    driver.restart(Topology(settings, driver.topology.jobs.values()))


def stumble(driver, random, rounds=4):
    """Run a few rounds on some of the shards, which leaves work under way, and then change the count."""
    for _ in range(random.randrange(rounds)):
        for shard in driver.shards.values():
            shard.is_backlogged = random.random() < 0.3
        driver.step(random.sample(sorted(driver.shards), random.randint(1, len(driver.shards))))
    repartition(
        driver, random.choice([1, 2, 3, 4, 7]), keep_days=1e-6, history_days=1e-6, top_n=1, ban_threshold=1
    )
