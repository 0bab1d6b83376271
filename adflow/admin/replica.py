"""A copy of some tables, read from their logs into a temporary SQLite file.

Traffic goes on during a check, so there is no one moment to compare with. The replica keeps every value that
a row has had since `watch`, and a check allows any of them.
"""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, closing
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson

from adflow.admin.app import App, Offsets
from adflow.engine.days.closer import CALENDAR
from adflow.engine.state.table import Table, join_key, split_key
from adflow.errors import UserError
from adflow.registry import JOBS
from adflow.runtime.kafka.reader import Reader, read_on, reading
from adflow.runtime.manifest import no_such_app

# By job, the days that it has had.
Days = dict[str, set[str]]

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -100000;
CREATE TABLE latest (code, key, shard, value, PRIMARY KEY (code, key, shard)) WITHOUT ROWID;
CREATE TABLE earlier (code, key, value);
CREATE INDEX by_key ON earlier (code, key);
"""
_WATCH = """
DELETE FROM earlier;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON latest
    BEGIN INSERT INTO earlier VALUES (new.code, new.key, NULL); END;
CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE ON latest
    BEGIN INSERT INTO earlier VALUES (old.code, old.key, old.value); END;
"""
_PUT = "INSERT INTO latest VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
_POLL_S = 0.1
# This is longer than a sink buffers its changes under a backlog.
_STALL_S = 45


class ChangelogReplica:
    def __init__(self, app: App, reader: Reader, sql: sqlite3.Connection, tables: Collection[Table]) -> None:
        self.app = app
        # The checks keep their own tables here too, so that no size of app fills the memory.
        self.sql = sql
        # The offset after the last record read, which leaves out the markers of transactions.
        self.reached: Offsets = dict.fromkeys(reader.positions, 0)
        # By job, days that the calendar lacks. They count as kept, so an output should hold nothing of them.
        self.extra_days: Days = {}
        self._reader = reader
        self._codes = {ord(table.code) for table in tables}

    async def catch_up(self) -> None:
        """Take in all that was committed before this call."""
        async for partition, records in read_on(self._reader, await self.app.ends(self.reached)):
            rows = [
                (key[0], key[1:].decode(), partition.partition, record.value)
                for record in records
                if (key := record.key)[0] in self._codes
            ]
            self.sql.executemany(_PUT, rows)
            if records:
                self.reached[partition] = records[-1].offset + 1

    async def wait_for(self, left: Callable[[], Awaitable[int]]) -> int:
        """Catch up until `left` gives 0 or the workers make no progress. Returns its last value."""
        last, moved_at = None, 0.0
        while now_left := await left():
            if now_left != last:
                last, moved_at = now_left, time.monotonic()
            if time.monotonic() - moved_at > _STALL_S or not await self.app.count_workers():
                break
            await asyncio.sleep(_POLL_S)
            await self.catch_up()
        return now_left

    def watch(self) -> None:
        """Forget the values that rows had before now, and keep all from now on."""
        self.sql.executescript(_WATCH)

    def rows(self, table: Table, *prefix: str) -> Iterator[tuple[str, Any]]:
        """The latest rows whose keys go on after `prefix`, in order. A key comes once for each shard."""
        return ((key, value) for key, _, value in self.shard_rows(table, *prefix))

    def shard_rows(self, table: Table, *prefix: str) -> Iterator[tuple[str, int, Any]]:
        """As `rows`, with the shard of each."""
        bounds = [join_key(*prefix, ""), join_key(*prefix) + "\n"] if prefix else []
        within = "AND key >= ? AND key < ?" if prefix else ""
        query = f"SELECT key, shard, value FROM latest WHERE code = ? {within} AND value NOT NULL"
        for key, shard, value in self.sql.execute(f"{query} ORDER BY key", [ord(table.code), *bounds]):
            yield key, shard, value if table.is_binary else orjson.loads(value)

    def changed(self, table: Table) -> set[str]:
        """The keys that were written since `watch`."""
        return {
            key for (key,) in self.sql.execute("SELECT key FROM earlier WHERE code = ?", [ord(table.code)])
        }

    def versions(self, table: Table) -> Iterator[tuple[str, list[Any]]]:
        """Each key with every value that it has had since `watch`. None stands for no row."""
        part = "SELECT key, value FROM {} WHERE code = :code"
        query = f"{part.format('latest')} UNION ALL {part.format('earlier')} ORDER BY key"
        for key, rows in groupby(self.sql.execute(query, {"code": ord(table.code)}), itemgetter(0)):
            yield key, [value and orjson.loads(value) for _, value in rows]

    def steps(self, job: str) -> dict[str, str]:
        """Each day that the job has ever had, and the step that the calendar has reached with it."""
        rows = ((split_key(key), row) for key, row in self.rows(CALENDAR))
        return {day: row["step"] for (name, day), row in rows if name == job}

    def all_days(self) -> Days:
        return {job: self.steps(job).keys() | self.extra_days.get(job, ()) for job in JOBS}

    def kept_days(self, job: str) -> set[str]:
        kept = {day for day, step in self.steps(job).items() if step not in ("expire", "expired")}
        return kept.union(self.extra_days.get(job, ()))


@asynccontextmanager
async def open_replica(app: App, tables: Collection[Table]) -> AsyncIterator[ChangelogReplica]:
    """A replica of `tables` and of the calendar, which has read all that is committed."""
    if app.epoch is None:
        raise no_such_app(app.settings)
    logs = [p for kind in ("results", "changelog") for p in app.shards_of(kind)]
    # An empty name is a file that SQLite deletes by itself.
    with closing(sqlite3.connect("")) as sql:
        try:
            sql.executescript(_SCHEMA)
            async with reading(app.settings) as reader:
                reader.assign(await app.starts(logs))
                replica = ChangelogReplica(app, reader, sql, [*tables, CALENDAR])
                await replica.catch_up()
                yield replica
        except sqlite3.OperationalError as error:
            raise UserError(
                f"cannot keep a copy of the tables ({error}); set TMPDIR to a folder with free space"
            ) from None
