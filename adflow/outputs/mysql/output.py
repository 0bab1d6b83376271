"""The MySQL output as `OUTPUTS` lists it, with its checks of the login, the rights and the owner."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, ClassVar, Self

from pymysql import MySQLError
from pymysql.constants import ER

from adflow.admin.findings import Finding
from adflow.admin.replica import ChangelogReplica, Days
from adflow.engine.days.dates import DAY_MS, day_of
from adflow.engine.state.table import Retention, split_key
from adflow.errors import UserError
from adflow.outputs.mysql.connection import BINLOG_FIX, Database, SqlRow, connect_mysql, placeholders
from adflow.outputs.mysql.sink import CORRECTIONS, MySQLOffsets, delete_rows, mysql_sinks
from adflow.outputs.mysql.tables import OFFSETS_TABLE, SqlTable, existing_tables
from adflow.outputs.output import Cell, Output, cells_of, exports
from adflow.runtime.manifest import lineage
from adflow.settings import Settings

_VARIABLES = ("read_only", "log_bin", "binlog_format", "pxc_strict_mode")
# The server checks the right before it looks for the table, so on a missing table these do nothing.
_PROBES = {
    "SELECT": "SELECT 1 FROM {table}",
    "INSERT": "INSERT INTO {table} VALUES (1)",
    "UPDATE": "UPDATE {table} SET n = 1",
    "DELETE": "DELETE FROM {table}",
    "CREATE": "CREATE TABLE {table}_copy LIKE {table}",
    "ALTER": "ALTER TABLE {table} ADD n INT",
    "DROP": "DROP TABLE {table}",
}

# A command may compute, or wait for an answer to its question, for a long time between two statements.
_IDLE_S = 3600


async def check_mysql(database: Database) -> AsyncIterator[Finding]:
    [(version,)] = await database.run("SELECT VERSION()")
    variables: dict[str, str] = dict(
        await database.run(f"SHOW VARIABLES WHERE Variable_name IN {_VARIABLES}")
    )
    if cause := unfit_server(version, variables):
        raise UserError(cause)
    # Asking for a database that this user has no right to is refused, whether or not it exists.
    if not await database.use(create=False):
        yield Finding("ok", "MySQL", f"{version}; a worker will create the database {database.name}")
        return
    if lacking := [right for right in _PROBES if not await _may(database, right)]:
        raise UserError(f"refused; grant {', '.join(lacking)} on the database {database.name}")
    tables = await existing_tables(database)
    state = f"has {len(tables)} of adflow's tables" if tables else "is ready for adflow's tables"
    yield Finding("ok", "MySQL", f"{version}; the database {database.name} {state}")


def unfit_server(version: str, variables: Mapping[str, str]) -> str | None:
    """Why a worker could not write to a server with this version and these variables, and the fix."""
    if "TiDB" in version:
        return "TiDB is not supported, as it has no invisible columns; use MySQL or MariaDB"
    if variables.get("read_only", "OFF") != "OFF":
        return "the server is read-only; name the primary in ADFLOW_MYSQL_URL"
    if (variables.get("log_bin"), variables.get("binlog_format")) == ("ON", "STATEMENT"):
        return f"its binlog_format is STATEMENT; {BINLOG_FIX}"
    if variables.get("pxc_strict_mode") in ("ENFORCING", "MASTER"):
        return "XtraDB Cluster's strict mode forbids GET_LOCK; set pxc_strict_mode to PERMISSIVE"
    return None


async def _may(database: Database, right: str) -> bool:
    try:
        await database.run(_PROBES[right].format(table=f"adflow_{secrets.token_hex(8)}"))
    except MySQLError as error:
        if error.args[0] in (ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR):
            return False
        if error.args[0] not in (ER.NO_SUCH_TABLE, ER.BAD_TABLE_ERROR):
            raise
    return True


class MySQLOutput(Output):
    name = "MySQL"
    switches: ClassVar[Mapping[str, str]] = {"mysql": "mysql_url", "mysql_user_counts": "mysql_user_counts"}
    sinks = staticmethod(mysql_sinks)
    offset_store: MySQLOffsets

    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.offset_store = MySQLOffsets(database)
        self._database = database
        logs = {spec.log for spec in mysql_sinks(settings)}
        self._jobs = {table: job for table, job in exports(SqlTable, settings).items() if table.log in logs}
        self.guarded = [table.name for table in self._jobs if table.intake]

    @classmethod
    @asynccontextmanager
    async def connect(cls, settings: Settings) -> AsyncIterator[Self]:
        async with connect_mysql(settings, _IDLE_S) as database:
            yield cls(settings, database)

    def check(self) -> AsyncIterator[Finding]:
        return check_mysql(self._database)

    def scan(self, replica: ChangelogReplica) -> "_Scan":
        jobs = {table: job for table, job in self._jobs.items() if job in self.settings.jobs}
        return _Scan(self._database, replica, jobs)

    async def remove(self, cells: Sequence[Cell]) -> None:
        for table in self._jobs:
            keys = [tuple(cell.row.values()) for cell in cells if cell.where == table.name]
            await delete_rows(self._database, table, keys)

    async def contents(self, days: Days) -> list[str]:
        # The offsets go last, so that a reset that was cut short still finds the rest to be its own.
        return sorted(await existing_tables(self._database), key=lambda name: (name == OFFSETS_TABLE, name))

    async def only_copies(self, held: Days) -> Days:
        existing, found = await existing_tables(self._database), await self.offset_store.archived()
        for table, job in self._jobs.items():
            if table.outlives_source and table.name in existing:
                firsts = await self._database.run(f"SELECT DISTINCT `{table.key[0]}` FROM {table.name}")
                if others := {first for (first,) in firsts} - held.get(job, set()):
                    # A table that is not keyed by day holds answers to tasks, which nothing can give again.
                    found.setdefault(job, set()).update(() if table.first_part else others)
        return found

    async def drop(self, contents: Sequence[str], keep: Days) -> None:
        if not keep:
            for name in contents:
                await self._database.run(f"DROP TABLE {name}")
            return
        # A day that could still be open is left to the next app, whoever wrote its rows.
        oldest_open = day_of(int(time.time() * 1000 - self.settings.keep_days * DAY_MS), self.settings.zone)
        for job, days in keep.items():
            await self.offset_store.archive(job, [day for day in days if day < oldest_open])
        for table, job in exports(SqlTable, self.settings).items():
            if table.name in contents and not table.first_part:
                kept = sorted(keep.get(job, ())) if table.outlives_source or table.day_part else []
                day = f"`{table.key[table.day_part]}`"
                others = f" WHERE {day} NOT IN ({placeholders(len(kept))})" if kept else ""
                await self._database.run(f"DELETE FROM {table.name}{others}", kept)
                if table.day_part:
                    await self._archive_corrections(f"SELECT DISTINCT {day} FROM {table.name}")

    async def _archive_corrections(self, select_days: str) -> None:
        """Note whose they are, unless they are from before an earlier reset."""
        store = self.offset_store
        days = {day for (day,) in await self._database.run(select_days)}
        epoch = max(key.instance_id for key in await store.all())
        await store.archive(lineage(epoch), days - await store.corrected_days(), CORRECTIONS)


class _Scan:
    def __init__(self, database: Database, replica: ChangelogReplica, jobs: dict[SqlTable, str]) -> None:
        self.notes: list[str] = []
        self._database = database
        self._replica = replica
        self._jobs = jobs
        self._days = {table: replica.kept_days(job) for table, job in jobs.items()}
        self._frozen: dict[SqlTable, set[str]] = {}

    async def found(self) -> AsyncIterator[list[Cell]]:
        existing = await existing_tables(self._database)
        self._frozen = await MySQLOffsets(self._database).frozen_days(self._jobs)
        self._days = {table: days - self._frozen[table] for table, days in self._days.items()}
        other_days: set[str] = set()
        for table in (table for table in self._days if table.name in existing):
            select = f"SELECT {table.column_list} FROM {table.name} WHERE {table.ours}"
            by_day = table.source.keep is not Retention.ALWAYS
            if arguments := sorted(self._kept(table)) if by_day else []:
                select += f" AND `{table.key[0]}` IN ({placeholders(len(arguments))})"
            elif by_day:
                select += " AND FALSE"
            async for rows in self._database.stream(select, arguments):
                yield [_cell(table, row) for row in rows if row[table.day_part] not in self._frozen[table]]
            if by_day and not table.first_part:
                days = await self._database.run(f"SELECT DISTINCT `{table.key[0]}` FROM {table.name}")
                other_days |= {day for (day,) in days} - self._days[table]
        if other_days:
            self.notes.append(
                f"Days that are past the history, or were never this app's, are not compared: "
                f"{len(other_days):,}, from {min(other_days)} to {max(other_days)}."
            )

    def allowed(self) -> Iterator[Cell]:
        for table, days in self._days.items():
            for key, versions in self._replica.versions(table.source):
                if table.day_part and split_key(key)[table.day_part] in self._frozen[table]:
                    continue
                if table.source.keep is Retention.ALWAYS or key.partition("\t")[0] in days:
                    yield from cells_of(versions, partial(_cells, table, key))

    def _kept(self, table: SqlTable) -> set[str]:
        """The values of the table's first column whose rows adflow still has."""
        if not table.first_part:
            return self._days[table]
        keys = (split_key(key) for key, _ in self._replica.versions(table.source))
        return {parts[table.first_part] for parts in keys if parts[0] in self._days[table]}


def _cells(table: SqlTable, key: str, value: Any) -> list[Cell]:
    return [_cell(table, row) for row in table.rows(key, value)]


def _cell(table: SqlTable, row: SqlRow) -> Cell:
    key, values = row[: len(table.key)], row[len(table.key) :]
    return Cell(
        table.name, dict(zip(table.key, key, strict=True)), dict(zip(table.values, values, strict=True))
    )
