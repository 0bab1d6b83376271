"""Rows on each store behave as a dict does."""

import random
import re
from contextlib import closing

import pytest

from adflow.engine.frames import dump_all, load_all
from adflow.engine.state.shard import Shard
from adflow.engine.state.store import MemoryStore, RocksStore
from adflow.engine.state.table import Table, join_key

TABLES = [Table(code, code, ("first", "second"), "", sharded_by="first") for code in "ab"]
PARTS = ["1", "10", "1 0", "a", "a,b", "北京", "👍", *map(str, range(20, 40))]
VALUES = [0, "", [], {}, False, "null", ",\n,", [None], {"a": [1, "\n"]}, 2**53 + 1]
STORES = {
    "memory": lambda folder: MemoryStore(10_000),
    "spilling": lambda folder: MemoryStore(150),
    "rocksdb": lambda folder: RocksStore(folder, 16),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("store", STORES)
def test_any_history_equals_a_dict(store, seed, tmp_path):
    rng = random.Random(seed)
    models = {table: {} for table in TABLES}

    def any_key():
        return join_key(rng.choice(PARTS[:7]), rng.choice(PARTS))

    with closing(STORES[store](tmp_path)) as opened:
        shard = Shard(0, opened)
        for _ in range(600):
            table = rng.choice(TABLES)
            rows, model = shard.rows(table), models[table]
            for key in [any_key() for _ in range(rng.choice([0, 1, 2, 50]))]:
                if rng.random() < 0.3:
                    rows.delete(key)
                    model.pop(key, None)
                else:
                    model[key] = rng.choice(VALUES)
                    rows.put(key, model[key])
            if rng.random() < 0.3:
                shard.apply(shard.take_changes())
            keys = [any_key() for _ in range(30)]
            assert rows.load(keys) == {key: model[key] for key in keys if key in model}
            assert rows.load_each(keys, "none") == [model.get(key, "none") for key in keys]
            first, after = rng.choice(PARTS[:7]), any_key()
            assert list(rows.scan(after=after)) == sorted(row for row in model.items() if row[0] > after)
            assert dict(rows.scan(first)) == {k: v for k, v in model.items() if k.startswith(f"{first}\t")}


def test_the_last_write_of_a_key_wins(tmp_path):
    with closing(RocksStore(tmp_path, 16)) as store:
        store.write([b"b", b"a", b"b", b"a", b"c", b"c"], [b"2", b"1", b"1", None, None, b"3"])
        assert store.get_many([b"c", b"a", b"b", b"c"]) == [b"3", None, b"1", b"3"]


def test_a_reopened_store_keeps_its_compaction_filters_and_cache(tmp_path):
    def opened_with():
        with closing(RocksStore(tmp_path, 64)) as store:
            store.write([b"a"], [b"1"])
        # RocksDB begins a new log at each opening, and lists there the options that are in force.
        log = (tmp_path / "LOG").read_text()
        names = ("Options.disable_auto_compactions", "filter_policy", "capacity")
        return [re.search(rf" {name} ?: (\w+)", log)[1] for name in names]

    assert opened_with() == opened_with() == ["0", "bloomfilter", str(16 << 20)]


@pytest.mark.parametrize("values", [[], [None], VALUES])
def test_bulk_json_keeps_values_apart(values):
    texts = dump_all(values)
    assert len(texts) == len(values)
    assert load_all(texts) == values
