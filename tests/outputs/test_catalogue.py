"""The pages that list what is stored name exactly what the code has."""

import re
from pathlib import Path

from adflow.engine.topology import build_topology
from adflow.outputs.mysql.tables import migrations
from adflow.outputs.output import exports
from adflow.outputs.redis.keys import RedisKey
from adflow.outputs.redis.sink import OFFSETS_KEY
from adflow.runtime.kafka.topics import internal_topics
from adflow.settings import Settings

ROOT = Path(__file__).parents[2]
SETTINGS = Settings(_env_file=None)


def listed(page, heading):
    """The cells of each row of a section's table that starts with a name."""
    section = (ROOT / page).read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return [row.replace("`", "").split(" | ") for row in re.findall(r"^\| (`.*) \|$", section, re.MULTILINE)]


def shown(code):
    return code if code.isprintable() else hex(ord(code))


def test_rocksdb_tables():
    assert sorted(row[:5] for row in listed("tables/README.md", "RocksDB tables")) == [
        [name, shown(table.code), ", ".join(table.key), table.keep.value, table.log]
        for name, table in sorted(build_topology(SETTINGS).tables.items())
    ]


def test_topics():
    names = {
        row[0].replace("<app id>", SETTINGS.app_id) for row in listed("tables/README.md", "Kafka topics")
    }
    assert names == internal_topics(SETTINGS).keys()


def test_redis_keys():
    keys = {(key.name + "2020-08-15" * key.daily, key.kind) for key in exports(RedisKey, SETTINGS)}
    keys.add((OFFSETS_KEY, "hash"))
    assert {tuple(row[:2]) for row in listed("docs/reference/outputs.md", "Redis keys")} == keys


def test_mysql_tables():
    assert {row[0] for row in listed("docs/reference/outputs.md", "MySQL tables")} == {
        each.table for each in migrations(SETTINGS)
    }
