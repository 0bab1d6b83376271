"""MySQL, as `verify`, `resync` and `reset` see it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from adflow.admin.app import App, Offsets
from adflow.admin.replica import ChangelogReplica, Days
from adflow.engine.state.table import Retention, split_key
from adflow.jobs.searches.tables import TOP_KEYWORDS
from adflow.jobs.sessions.tables import TASK_RESULTS
from adflow.outputs.mysql.connection import Database, Row, connect_mysql, marks
from adflow.outputs.mysql.places import MySQLPlaces
from adflow.outputs.mysql.rows import delete_rows
from adflow.outputs.mysql.schema import table_versions
from adflow.outputs.mysql.sink import logs_in_use, tables_on
from adflow.outputs.mysql.tables import SqlTable
from adflow.outputs.output import Cell, cells_of

# A command may think, or wait for an answer to its question, for a long time between two statements.
_IDLE_S = 3600
_PLACES = "adflow_places"


class MySQLOutput:
    def __init__(self, app: App, database: Database) -> None:
        self.logs = logs_in_use(app.settings)
        self.database = database
        self.tables = {table.name: table for log in self.logs for table in tables_on(log, app.settings)}
        self._app = app
        self._places = MySQLPlaces(database, app.settings)

    async def existing(self) -> list[str]:
        return sorted(await table_versions(self.database)) if await self.database.use(create=False) else []

    async def offsets(self) -> Offsets:
        offsets = {partition: 0 for log in self.logs for partition in self._app.shards_of(log)}
        if self._app.epoch and _PLACES in await self.existing():
            for log in self.logs:
                partitions = self._app.shards_of(log)
                places = MySQLPlaces(self.database, self._app.settings, log)
                stored = await places.read(self._app.epoch, range(len(partitions)))
                offsets |= {partition: stored[partition.partition].offset for partition in partitions}
        return offsets

    def read(self, mirror: ChangelogReplica) -> "_Reading":
        return _Reading(self, mirror)

    async def apps(self) -> set[str]:
        return await self._places.apps() if _PLACES in await self.existing() else set()

    async def remove(self, cells: Sequence[Cell]) -> None:
        for name, table in self.tables.items():
            keys = [tuple(cell.row.values()) for cell in cells if cell.where == name]
            await delete_rows(self.database, table, keys)

    async def rewind(self) -> None:
        if _PLACES in await self.existing():
            await self._places.rewind()

    async def contents(self, days: Days) -> list[str]:
        # The places go last, so that a reset that was cut short still finds the rest to be its own.
        return sorted(await self.existing(), key=_PLACES.__eq__)

    async def clear(self, contents: Sequence[str]) -> None:
        for name in contents:
            await self.database.run(f"DROP TABLE {name}")
        if _PLACES not in contents:
            await self._places.forget()


class _Reading:
    def __init__(self, output: MySQLOutput, mirror: ChangelogReplica) -> None:
        self.notes: list[str] = []
        self._output = output
        self._mirror = mirror
        jobs = {table: _job_of(table) for table in output.tables.values()}
        self._days = {t: mirror.kept_days(job) for t, job in jobs.items() if job in mirror.app.settings.jobs}

    async def found(self) -> AsyncIterator[list[Cell]]:
        database, existing = self._output.database, await self._output.existing()
        other_days: set[str] = set()
        for table in (table for table in self._days if table.name in existing):
            select = f"SELECT {table.column_list} FROM {table.name} WHERE {table.ours}"
            if table.source.keep is Retention.ALWAYS:
                arguments = []
            elif arguments := sorted(self._held(table)):
                select += f" AND `{table.columns[0]}` IN ({marks(len(arguments))})"
            else:
                select += " AND FALSE"
            async for rows in database.stream(select, arguments):
                yield [_cell(table, row) for row in rows]
            if table.columns[0] == "date":
                days = await database.run(f"SELECT DISTINCT `date` FROM {table.name}")
                other_days |= {day for (day,) in days} - self._days[table]
        if other_days:
            self.notes.append(
                f"Days that are past the history, or were never this app's, are not compared: "
                f"{len(other_days):,}, from {min(other_days)} to {max(other_days)}."
            )

    def allowed(self) -> Iterator[Cell]:
        for table, days in self._days.items():
            for key, versions in self._mirror.versions(table.source):
                if table.source.keep is Retention.ALWAYS or key.partition("\t")[0] in days:
                    yield from cells_of(versions, partial(_cells, table, key))

    def _held(self, table: SqlTable) -> set[str]:
        """The days or tasks, as in the table's first column, that adflow still has."""
        if table.source is not TASK_RESULTS:
            return self._days[table]
        keys = (split_key(key) for key, _ in self._mirror.versions(TASK_RESULTS))
        return {task for day, task, _ in keys if day in self._days[table]}


def _job_of(table: SqlTable) -> str:
    return {TOP_KEYWORDS: "searches", TASK_RESULTS: "sessions"}.get(table.source, "clicks")


def _cells(table: SqlTable, key: str, value: Any) -> list[Cell]:
    return [_cell(table, row) for row in table.rows(key, value)]


def _cell(table: SqlTable, row: Row) -> Cell:
    named = list(zip(table.columns, row, strict=True))
    return Cell(table.name, dict(named[: table.key_size]), dict(named[table.key_size :]))


@asynccontextmanager
async def open_mysql(app: App) -> AsyncIterator[MySQLOutput]:
    async with connect_mysql(app.settings, _IDLE_S) as database:
        yield MySQLOutput(app, database)
