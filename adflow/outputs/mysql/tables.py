"""How a job declares a SQL table. Creates and migrates adflow's tables, and no others.

A migration is one statement on one table, and sets that table's comment to `adflow NNN`. So the statement
records itself: a crash leaves no half-done migration, and a dropped table is simply made again. Migrations
are the files `tables/mysql/NNN_TABLE.sql`, and the `migrations` of the tables that jobs declare.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from string import Template
from typing import Any, NamedTuple

from adflow.engine.state.table import Retention, Table, split_key
from adflow.errors import UnavailableError, UserError
from adflow.outputs.mysql.connection import Database, SqlRow
from adflow.outputs.output import exports
from adflow.outputs.sink import AHEAD_FOR_GOOD, Log
from adflow.runtime.context import TaskContext
from adflow.settings import Settings
from adflow.shipped import TABLES_DIR

OFFSETS_TABLE = "adflow_places"
_LOCK_WAIT_S = 12
_REWIND_EVERY_APP = (
    f"UPDATE adflow_places SET next_offset = 0, stamp = LEFT(UUID(), 18) WHERE next_offset < {AHEAD_FOR_GOOD}"
)


def one_row(key: str, row: Any) -> list[SqlRow]:
    """The parts of the key, and then the row's value, or its values if it is a list."""
    return [(*split_key(key), *(row if isinstance(row, list) else [row]))]


@dataclass(frozen=True, eq=False)
class SqlTable:
    """A table whose rows are made from those of one of the job's tables."""

    name: str
    source: Table
    # The columns of the primary key, and the others.
    key: tuple[str, ...]
    values: tuple[str, ...]
    # From a source row and its key, the SQL rows, with the columns of `key` first.
    rows: Callable[[str, Any], list[SqlRow]] = one_row
    # A CREATE TABLE, and then each later ALTER TABLE. Only ever append. adflow adds the engine and character
    # set, and fills the table again after each. Empty for a table that the files in tables/mysql make.
    migrations: Sequence[str] = ()
    # For a source row that can come to have fewer SQL rows: a condition that finds them all, and from the
    # parts of its key, the condition's arguments (or None if it has no SQL rows).
    scope: str = ""
    scope_arguments: Callable[[list[str]], SqlRow | None] = tuple
    # From a source row's last written value and its new one, a value that gives only the changed SQL rows.
    # None has the row written whole.
    difference: Callable[[Any, Any], Any] | None = None
    # Which part of the source's key the first column holds. If the source is kept by day, 0 is the day.
    first_part: int = 0
    # For corrections to a day's results, whose source is kept for good: which part of both keys is that day.
    # A reset that keeps the day keeps these rows with it.
    day_part: int = 0
    # For a table that other programs write to as well: a condition that finds adflow's own rows, and what
    # takes in the others. The worker that holds shard 0 calls it every second.
    ours: str = "TRUE"
    intake: Callable[[Database, TaskContext], Awaitable[None]] | None = None
    # The work of writing one row of the source, counted in plain rows.
    weight: int = 1

    @property
    def column_list(self) -> str:
        return ", ".join(f"`{column}`" for column in (*self.key, *self.values))

    @property
    def log(self) -> Log:
        return "results" if self.source.result else "changelog"

    @property
    def outlives_source(self) -> bool:
        """Whether rows stay when adflow deletes their day. MySQL keeps results for good."""
        return self.source.result and self.source.keep is not Retention.ALWAYS


class Migration(NamedTuple):
    number: int
    table: str
    statement: Template


_FILES = [
    Migration(int(path.stem[:3]), path.stem[4:], Template(path.read_text(encoding="utf-8")))
    for path in sorted((TABLES_DIR / "mysql").glob("*.sql"))
]


def migrations(settings: Settings) -> list[Migration]:
    """In the order to run them. A declared statement takes the number after its table's last one."""
    found = list(_FILES)
    for table in exports(SqlTable, settings):
        last = _newest(found).get(table.name, 0)
        for number, statement in enumerate(table.migrations, last + 1):
            options = " $options" if number == 1 else ","
            text = f"{statement.replace('$', '$$')}{options} COMMENT='adflow {number:03}'"
            found.append(Migration(number, table.name, Template(text)))
    return found


def _newest(known: list[Migration]) -> dict[str, int]:
    return {migration.table: migration.number for migration in known}


async def existing_tables(database: Database) -> dict[str, int]:
    """Enter the database if it exists, and return the version of each of adflow's tables there.

    Raises UserError if one of their names belongs to another program's table, or to a later release's.
    """
    if not await database.use(create=False):
        return {}
    newest = _newest(migrations(database.settings))
    listed = await database.run(
        "SELECT table_name, table_comment FROM information_schema.tables WHERE table_schema = DATABASE()"
    )
    marked = {
        name: re.fullmatch(r"adflow (\d+)", comment or "") for name, comment in listed if name in newest
    }
    versions = {name: int(mark[1]) for name, mark in marked.items() if mark}
    if foreign := sorted(marked.keys() - versions):
        raise UserError(
            f"the MySQL database {database.name} has tables that adflow did not create and will not alter "
            f"({', '.join(foreign)}); use another database in ADFLOW_MYSQL_URL"
        )
    if later := sorted(name for name, number in versions.items() if number > newest[name]):
        raise UserError(
            f"a later release of adflow has migrated tables in the MySQL database {database.name} "
            f"({', '.join(later)}); upgrade adflow, or use another database in ADFLOW_MYSQL_URL"
        )
    return versions


async def migrate(database: Database) -> None:
    """Enter the database and bring it up to date. Any number of workers may do so at once."""
    await database.use(create=True)
    known = migrations(database.settings)
    if await existing_tables(database) == _newest(known):
        return
    lock = "adflow " + sha256(database.name.encode()).hexdigest()[:40]
    if await database.run("SELECT GET_LOCK(%s, %s)", (lock, _LOCK_WAIT_S)) != [(1,)]:
        raise UnavailableError("another worker is still migrating the MySQL tables")
    versions = await existing_tables(database)
    pending = [migration for migration in known if migration.number > versions.get(migration.table, 0)]
    # Both collations compare bytes, trailing blanks included.
    collation = "utf8mb4_nopad_bin" if database.is_mariadb else "utf8mb4_0900_bin"
    options = f"ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 COLLATE={collation}"
    statements = [migration.statement.substitute(options=options) for migration in pending]
    if pending and OFFSETS_TABLE in versions:
        # New tables and columns must be filled. Rewinding first survives a crash, and rewinding last
        # covers what another sink wrote meanwhile.
        statements = [_REWIND_EVERY_APP, *statements, _REWIND_EVERY_APP]
    for statement in statements:
        await database.run(statement)
    await database.run("SELECT RELEASE_LOCK(%s)", (lock,))
