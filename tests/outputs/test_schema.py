"""adflow's own MySQL tables, and others' tables."""

import asyncio
from string import Template

import pytest

from adflow.errors import UserError
from adflow.outputs.mysql import tables
from adflow.outputs.mysql.connection import connect_mysql


@pytest.fixture
def app(make_app):
    return make_app(redis_url=None)


async def migrate(app):
    async with connect_mysql(app.settings()) as database:
        await tables.migrate(database)


def listed(app, source, columns, condition="TRUE"):
    return app.sql(
        f"SELECT {columns} FROM information_schema.{source} WHERE table_schema = DATABASE() AND {condition}"
    )


async def test_many_workers_make_the_tables_at_once_each_with_a_key_and_exact_text(app):
    app.sql("CREATE TABLE invoices (n INT)")
    await asyncio.gather(*(migrate(app) for _ in range(3)))
    made = {name for (name,) in listed(app, "tables", "table_name")} - {"invoices"}
    assert len(made) == 17
    assert {name for (name,) in listed(app, "statistics", "table_name", "index_name = 'PRIMARY'")} == made
    assert listed(app, "columns", "DISTINCT data_type", "column_name = 'date'") == [("date",)]
    [(collation,)] = listed(app, "columns", "DISTINCT collation_name", "collation_name IS NOT NULL")
    assert collation.startswith("utf8mb4") and collation.endswith("_bin")


async def test_a_table_of_another_program_is_refused_before_anything_is_made(app):
    app.sql("CREATE TABLE black_list (userid INT PRIMARY KEY)")
    app.sql("INSERT INTO black_list VALUES (7)")
    with pytest.raises(UserError, match=r"did not create.*black_list.*use another database"):
        await migrate(app)
    assert app.sql("SHOW TABLES") == [("black_list",)]
    assert app.sql("SELECT * FROM black_list") == [(7,)]


async def test_a_new_migration_runs_once_keeps_the_rows_and_locks_the_older_release_out(app, monkeypatch):
    await migrate(app)
    app.sql("INSERT INTO ad_day VALUES ('2020-08-15', 3, 2, 1, 0)")
    app.sql("INSERT INTO adflow_places VALUES ('app', 'instance', 'results', 0, 5, 'stamp')")
    statement = Template("ALTER TABLE ad_day ADD cost INT NOT NULL DEFAULT 9, COMMENT='adflow 900'")
    with monkeypatch.context() as later:
        later.setattr(tables, "_FILES", [*tables._FILES, tables.Migration(900, "ad_day", statement)])
        await migrate(app)
        # The new column is filled, since the sinks start over. They do so only once.
        assert app.sql("SELECT next_offset FROM adflow_places") == [(0,)]
        app.sql("UPDATE adflow_places SET next_offset = 7")
        await migrate(app)
        assert app.sql("SELECT next_offset FROM adflow_places") == [(7,)]
    assert app.sql("SELECT gross, cost FROM ad_day") == [(3, 9)]
    with pytest.raises(UserError, match=r"later release.*ad_day"):
        await migrate(app)


async def test_rows_of_any_size_and_spelling_arrive_intact(app):
    texts = ["'", "\\", "\\'", "%s", "{rows}", "'),('", "\0\r\n\x1a", *("👍" * 100_000 + c for c in "abcde")]
    app.sql("CREATE TABLE texts (n INT PRIMARY KEY, text MEDIUMTEXT) CHARSET utf8mb4")
    async with connect_mysql(app.settings()) as database:
        await database.use(create=False)
        await database.insert("INSERT INTO texts VALUES {rows}", list(enumerate(texts)))
    assert app.sql("SELECT * FROM texts ORDER BY n") == list(enumerate(texts))
