"""A job reaches Redis and MySQL with a declaration in its own folder, and nothing else."""

import pytest

from adflow.engine.state.store import MemoryStore
from adflow.engine.state.table import Retention, Table
from adflow.engine.topology import build_topology
from adflow.outputs import output
from adflow.outputs.mysql.tables import SqlTable
from adflow.outputs.redis.keys import RedisKey
from adflow.outputs.runner import sink_specs
from adflow.outputs.sink import SinkOffset, new_stamp
from adflow.runtime.context import TaskContext
from tests.outputs.contents import in_redis

INSTALLS = Table("installs", "~", ("day", "ad"), "", Retention.HISTORY, result=True, sharded_by="ad")
CREATE = "CREATE TABLE installs (day DATE, ad VARCHAR(255), installs BIGINT, PRIMARY KEY (day, ad))"


@pytest.fixture
def write(app, monkeypatch):
    async def write(exports, rows):
        monkeypatch.setattr(output, "declared", lambda *_: {"installs": lambda settings: exports})
        context = TaskContext(build_topology(app.settings()), "instance", {0: MemoryStore(100)}, {}, None, {})
        for spec in sink_specs(context.settings):
            assert INSTALLS in spec.tables
            async with spec.open(context) as sink:
                await sink.write({INSTALLS: rows}, await sink.offsets(), {0: SinkOffset(1, new_stamp())})

    return write


async def test_its_table_is_created_filled_and_later_altered(app, write):
    key = RedisKey("installs:", "hash", INSTALLS, field=lambda day, ad: ad)
    table = SqlTable("installs", INSTALLS, ("day", "ad"), ("installs",), migrations=[CREATE])
    await write([key, table], {"2020-08-15\tAd": 3, "2020-08-15\tad": 4})
    assert in_redis(app) == {"installs:2020-08-15": {"Ad": "3", "ad": "4"}}
    assert app.sql("SELECT ad, installs FROM installs ORDER BY ad") == [("Ad", 3), ("ad", 4)]

    migrations = [CREATE, "ALTER TABLE installs ADD cost INT"]
    wider = SqlTable("installs", INSTALLS, ("day", "ad"), ("installs", "cost"), migrations=migrations)
    await write([key, wider], {"2020-08-15\tad": [5, 70]})
    assert app.sql("SELECT ad, installs, cost FROM installs ORDER BY ad") == [("Ad", 3, None), ("ad", 5, 70)]
