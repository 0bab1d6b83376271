"""Writes to MySQL: each step is one short transaction."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import Any

from adflow.engine.state.table import split_key
from adflow.jobs.clicks.tables import TOP_ADS, TREND, USER_ADS
from adflow.jobs.sessions.tables import TASK_RESULTS
from adflow.outputs.mysql.connection import Database, connect_mysql
from adflow.outputs.mysql.foreign_bans import take_foreign_bans
from adflow.outputs.mysql.places import MySQLPlaces
from adflow.outputs.mysql.rows import delete_rows, delete_where, put_rows
from adflow.outputs.mysql.schema import migrate
from adflow.outputs.mysql.tables import SqlTable, sql_tables
from adflow.outputs.sink import Changes, Outlet, PlaceMovedError, Places, Topic
from adflow.runtime.task_context import TaskContext
from adflow.settings import Settings

# About 15 MB.
_REMEMBERED_HOURS = 20_000
_GLANCE_ROWS = 1000


class MySQLSink:
    def __init__(self, context: TaskContext, database: Database, topic: Topic) -> None:
        self._context = context
        self._database = database
        self._topic = topic
        self._places = MySQLPlaces(database, context.settings, topic)
        self._tables = tables_on(topic, context.settings)
        # The tables that are known to have had rows.
        self._filled: set[SqlTable] | None = None
        # The `trend` rows that this connection wrote last, oldest first.
        self._hours: OrderedDict[str, list[int]] = OrderedDict()

    async def places(self) -> Places:
        return await self._places.read(self._context.epoch, self._context.shards)

    async def tend(self) -> list[Changes]:
        await self._notice_emptied()
        if self._topic == "results" and 0 in self._context.shards and "clicks" in self._context.settings.jobs:
            await take_foreign_bans(self._database, self._context)
        return []

    async def write(self, changes: Changes, old: Places, new: Places) -> None:
        # Or this write would hide it.
        await self._notice_emptied()
        async with self._database.transaction():
            await self._places.move(self._context.epoch, old, new)
            for table in self._tables:
                if rows := changes.get(table.source):
                    await (self._write_trend if table.source is TREND else self._write)(table, rows)

    async def _notice_emptied(self) -> None:
        """Start over if a table was emptied and the places were not. A dropped one fails here."""
        if self._filled is None:
            written = any(place.offset for place in (await self.places()).values())
            self._filled = set(self._tables if written else ())
        looks = (f"EXISTS (SELECT 1 FROM {table.name} WHERE {table.ours})" for table in self._tables)
        [found] = await self._database.run(f"SELECT {', '.join(looks)}")
        filled = {table for table, has_rows in zip(self._tables, found, strict=True) if has_rows}
        if any(map(self._should_have_rows, self._filled - filled)):
            await self._places.rewind()
            raise PlaceMovedError
        self._filled = filled

    def _should_have_rows(self, table: SqlTable) -> bool:
        sources = (self._context.view(shard).rows(table.source).scan() for shard in self._context.shards)
        return any(table.rows(*row) for source in sources for row in islice(source, _GLANCE_ROWS))

    async def _write(self, table: SqlTable, changes: dict[str, Any]) -> None:
        if table.scope:
            scopes = (table.scope_of(split_key(key)) for key in changes)
            await delete_where(self._database, table, table.scope, list(filter(None, scopes)))
        if table.source is USER_ADS:
            gone = (tuple(split_key(key)) for key, value in changes.items() if value is None)
            await delete_rows(self._database, table, [key for key in gone if len(key) == table.key_size])
        rows = [row for key, value in changes.items() if value is not None for row in table.rows(key, value)]
        await put_rows(self._database, table, rows)
        if rows and self._filled is not None:
            self._filled.add(table)

    async def _write_trend(self, table: SqlTable, changes: dict[str, Any]) -> None:
        """A row is an hour, and a click changes one minute. Skip those that are known not to have changed."""
        whole, rows = {}, []
        for key, counts in changes.items():
            before = self._hours.pop(key, None)
            self._hours[key] = counts
            if before is None or any(old and not new for old, new in zip(before, counts, strict=True)):
                whole[key] = counts
            else:
                rows += table.rows(key, [new != old and new for old, new in zip(before, counts, strict=True)])
        while len(self._hours) > _REMEMBERED_HOURS:
            self._hours.popitem(last=False)
        await self._write(table, whole)
        await put_rows(self._database, table, rows)


def logs_in_use(settings: Settings) -> Sequence[Topic]:
    return ("results", "changelog") if settings.mysql_user_counts else ("results",)


def tables_on(topic: Topic, settings: Settings) -> list[SqlTable]:
    return [table for table in sql_tables(settings) if table.source.result == (topic == "results")]


@asynccontextmanager
async def _open(topic: Topic, context: TaskContext) -> AsyncIterator[MySQLSink]:
    async with connect_mysql(context.settings) as database:
        await migrate(database)
        yield MySQLSink(context, database, topic)


def mysql_outlet(topic: Topic, settings: Settings) -> Outlet:
    """Results are kept for good. The changelog gives the per-user counts, which go when their day closes."""
    return Outlet(
        "mysql" if topic == "results" else "mysql_user_counts",
        partial(_open, topic),
        topic,
        {table.source for table in tables_on(topic, settings)},
        tombstones=topic == "changelog",
        pause_s=0.3,
        backlog_pause_s=30,
        weights={TREND: 20, TASK_RESULTS: 10, TOP_ADS: 3, USER_ADS: 2},
    )
