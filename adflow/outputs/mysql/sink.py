"""Writes to MySQL: each step is one short transaction.

A row whose topic is `archived` is no offset. It names a job and a day that a reset has kept. The next app may
get a stray record of that day, and must not replace the day's results with its count of that one record.
If its shard is 1, it names an app's lineage in place of a job: the day's corrections were made by that app,
and only a restore of that app may write them again.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import Any

from adflow.admin.replica import Days
from adflow.engine.state.table import split_key
from adflow.outputs.mysql.connection import Database, SqlRow, connect_mysql, placeholders
from adflow.outputs.mysql.tables import OFFSETS_TABLE, SqlTable, existing_tables, migrate
from adflow.outputs.output import exports
from adflow.outputs.sink import (
    Log,
    OffsetKey,
    OffsetsMovedError,
    Ownership,
    SinkOffset,
    SinkOffsets,
    SinkSpec,
    Updates,
    new_stamp,
)
from adflow.runtime.context import TaskContext
from adflow.runtime.manifest import lineage
from adflow.settings import Settings

_INTO = "INTO adflow_places (app_id, epoch, topic, shard, next_offset, stamp) VALUES {rows}"
_OF_LOG = "app_id = %s AND epoch = %s AND topic = %s"
# The values of `shard` in an `archived` row.
RESULTS, CORRECTIONS = 0, 1

# This many remembered rows of the trend take about 15 MB of memory.
_REMEMBERED_ROWS = 20_000
# To tell whether a table should have rows, the sink looks at this many of each shard's source rows.
_SAMPLED_ROWS = 1000
# With this few rows in a statement, the optimiser looks each up by its key and never scans the table.
_CONDITIONS = 250


class MySQLOffsets:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def read(self, keys: list[OffsetKey], *, lock: bool = False) -> SinkOffsets:
        """`keys` are those of one log of one app instance."""
        shards = [key.shard for key in keys]
        rows = await self._database.run(
            f"SELECT shard, next_offset, stamp FROM adflow_places WHERE {_OF_LOG} "
            f"AND shard IN ({placeholders(len(keys))}){' FOR UPDATE' if lock else ''}",
            (keys[0].app_id, keys[0].instance_id, keys[0].log, *shards),
        )
        return dict.fromkeys(shards, SinkOffset()) | {shard: SinkOffset(*stored) for shard, *stored in rows}

    async def compare_and_set(self, keys: list[OffsetKey], old: SinkOffsets, new: SinkOffsets) -> None:
        """Call it in a transaction, which then holds the locks of the offsets until it ends."""
        # A missing row cannot be locked, so it is first made.
        missing = [(*key, *old[key.shard]) for key in keys if not old[key.shard].stamp]
        await self._database.insert(f"INSERT {_INTO} ON DUPLICATE KEY UPDATE shard = shard", missing)
        if await self.read(keys, lock=True) != old:
            raise OffsetsMovedError
        await self._database.insert(f"REPLACE {_INTO}", [(*key, *new[key.shard]) for key in keys])

    async def all(self) -> dict[OffsetKey, int]:
        if OFFSETS_TABLE not in await existing_tables(self._database):
            return {}
        rows = await self._database.run(
            "SELECT app_id, epoch, topic, shard, next_offset FROM adflow_places WHERE topic <> 'archived'"
        )
        return {OffsetKey(*key): offset for *key, offset in rows}

    async def archived(self, kind: int = RESULTS) -> Days:
        days: Days = {}
        if OFFSETS_TABLE in await existing_tables(self._database):
            for owner, day in await self._database.run(
                "SELECT app_id, epoch FROM adflow_places WHERE topic = 'archived' AND shard = %s", [kind]
            ):
                days.setdefault(owner, set()).add(day)
        return days

    async def archive(self, owner: str, days: Collection[str], kind: int = RESULTS) -> None:
        rows = [(owner, day, "archived", kind, 0, "") for day in days]
        await self._database.insert(f"REPLACE {_INTO}", rows)

    async def corrected_days(self) -> set[str]:
        """The days whose corrections a reset of any app has kept."""
        return set[str]().union(*(await self.archived(CORRECTIONS)).values())

    async def frozen_days(self, jobs: Mapping[SqlTable, str]) -> dict[SqlTable, set[str]]:
        """For each table, the days whose rows must stay as a reset has left them."""
        results, corrected = await self.archived(), await self.corrected_days()
        frozen = {table: results.get(job, set()) for table, job in jobs.items() if table.outlives_source}
        return {table: corrected if table.day_part else frozen.get(table, set()) for table in jobs}

    async def reclaim(self, tables: Collection[SqlTable], epoch: str) -> None:
        """Delete the corrections that a reset of this app has kept. It is restored, and writes them again."""
        ours = "FROM adflow_places WHERE topic = 'archived' AND shard = %s AND app_id = %s"
        arguments = (CORRECTIONS, lineage(epoch))
        async with self._database.transaction():
            if days := await self._database.run(f"SELECT epoch {ours} FOR UPDATE", arguments):
                for table in (table for table in tables if table.day_part):
                    await _delete_where(self._database, table, f"`{table.key[table.day_part]}` = %s", days)
                await self._database.run(f"DELETE {ours}", arguments)

    async def put(self, keys: Collection[OffsetKey], offset: int) -> None:
        if OFFSETS_TABLE in await existing_tables(self._database):
            rows = [(*key, offset, new_stamp()) for key in sorted(keys)]
            await self._database.insert(f"REPLACE {_INTO}", rows)

    async def delete(self, keys: Collection[OffsetKey]) -> None:
        for key in keys:
            await self._database.run(f"DELETE FROM adflow_places WHERE {_OF_LOG} AND shard = %s", key)


class MySQLSink:
    def __init__(self, context: TaskContext, database: Database, log: Log) -> None:
        self.offset_store = MySQLOffsets(database)
        self._context = context
        self._database = database
        self._offset_keys = [
            OffsetKey(context.settings.app_id, context.epoch, log, s) for s in context.shards
        ]
        self._tables = {t: job for t, job in exports(SqlTable, context.settings).items() if t.log == log}
        self._frozen: dict[SqlTable, set[str]] = {}
        # The tables that are known to have had rows.
        self._filled: set[SqlTable] | None = None
        # For the tables with a `difference`, the source rows that this connection wrote last, oldest first.
        self._written: OrderedDict[tuple[SqlTable, str], Any] = OrderedDict()

    async def read_archived(self) -> None:
        if 0 in self._context.shards and any(table.day_part for table in self._tables):
            await self.offset_store.reclaim(self._tables, self._context.epoch)
        self._frozen = await self.offset_store.frozen_days(self._tables)

    async def offsets(self) -> SinkOffsets:
        return await self.offset_store.read(self._offset_keys)

    async def tick(self) -> list[Updates]:
        await self._notice_emptied()
        for table, job in self._tables.items():
            if table.intake and 0 in self._context.shards and job in self._context.settings.jobs:
                await table.intake(self._database, self._context)
        return []

    async def write(self, updates: Updates, old: SinkOffsets, new: SinkOffsets) -> None:
        # Look first, since an emptied table would no longer be empty after this write.
        await self._notice_emptied()
        async with self._database.transaction():
            await self.offset_store.compare_and_set(self._offset_keys, old, new)
            for table in self._tables:
                if rows := updates.get(table.source):
                    await self._write(table, rows)

    async def _notice_emptied(self) -> None:
        """Write everything again if a table was emptied and the offsets were not. A dropped table raises."""
        if self._filled is None:
            written = any(stored.offset for stored in (await self.offsets()).values())
            self._filled = set(self._tables if written else ())
        looks = (f"EXISTS (SELECT 1 FROM {table.name} WHERE {table.ours})" for table in self._tables)
        [found] = await self._database.run(f"SELECT {', '.join(looks)}")
        filled = {table for table, has_rows in zip(self._tables, found, strict=True) if has_rows}
        if any(map(self._should_have_rows, self._filled - filled)):
            owners = await Ownership.read(
                self.offset_store, self._context.settings.app_id, self._context.epoch
            )
            await owners.rewind()
            raise OffsetsMovedError
        self._filled = filled

    def _should_have_rows(self, table: SqlTable) -> bool:
        sources = (self._context.view(shard).rows(table.source).scan() for shard in self._context.shards)
        return any(table.rows(*row) for source in sources for row in islice(source, _SAMPLED_ROWS))

    async def _write(self, table: SqlTable, updates: dict[str, Any]) -> None:
        if frozen := self._frozen[table]:
            updates = {
                key: row for key, row in updates.items() if split_key(key)[table.day_part] not in frozen
            }
        partly = self._differences(table, updates)
        made = {key: [] if row is None else table.rows(key, row) for key, row in (updates | partly).items()}
        if table.scope:
            scopes = (table.scope_arguments(split_key(key)) for key in updates if key not in partly)
            await _delete_where(self._database, table, table.scope, list(filter(None, scopes)))
        elif not table.first_part:
            gone = (tuple(split_key(key)) for key, rows in made.items() if not rows)
            await delete_rows(self._database, table, [key for key in gone if len(key) == len(table.key)])
        rows = [row for rows in made.values() for row in rows]
        # REPLACE is the one way to overwrite that both servers take with no warning.
        await self._database.insert(f"REPLACE INTO {table.name} ({table.column_list}) VALUES {{rows}}", rows)
        if rows and self._filled is not None:
            self._filled.add(table)

    def _differences(self, table: SqlTable, updates: dict[str, Any]) -> dict[str, Any]:
        """The changed part of each source row that need not be written whole."""
        if not table.difference:
            return {}
        differences = {}
        for key, value in updates.items():
            before = self._written.pop((table, key), None)
            self._written[table, key] = value
            if None not in (before, value) and (changed := table.difference(before, value)) is not None:
                differences[key] = changed
        while len(self._written) > _REMEMBERED_ROWS:
            self._written.popitem(last=False)
        return differences


async def delete_rows(database: Database, table: SqlTable, keys: Sequence[SqlRow]) -> None:
    terms = [f"`{column}` = %s" for column in table.key]
    await _delete_where(database, table, " AND ".join([*terms, table.ours]), keys)


async def _delete_where(
    database: Database, table: SqlTable, condition: str, arguments: Sequence[SqlRow]
) -> None:
    """Delete the rows that meet the condition with any one of the lists of arguments."""
    for start in range(0, len(arguments), _CONDITIONS):
        part = arguments[start : start + _CONDITIONS]
        await database.run(
            f"DELETE FROM {table.name} WHERE " + " OR ".join([f"({condition})"] * len(part)),
            [value for values in part for value in values],
        )


@asynccontextmanager
async def _open(log: Log, context: TaskContext) -> AsyncIterator[MySQLSink]:
    async with connect_mysql(context.settings) as database:
        offsets = MySQLOffsets(database)
        apps = {key.app_id for key in await offsets.all()}
        # Another app's workers may be of an earlier release, which cannot write to migrated tables.
        if not apps or context.settings.app_id in apps:
            await migrate(database)
        sink = MySQLSink(context, database, log)
        await sink.read_archived()
        yield sink


def mysql_sinks(settings: Settings) -> list[SinkSpec]:
    """One sink for the results. If asked, a second copies the changelog's tables, which are large."""

    def spec(name: str, log: Log) -> SinkSpec:
        tables = [table for table in exports(SqlTable, settings) if table.log == log]
        weights = {table.source: table.weight for table in tables}
        tombstones = {table.source for table in tables if not table.outlives_source}
        return SinkSpec(name, partial(_open, log), log, weights, tombstones, pause_s=0.3, backlog_pause_s=30)

    return [spec("mysql", "results"), *[spec("mysql_user_counts", "changelog")] * settings.mysql_user_counts]
