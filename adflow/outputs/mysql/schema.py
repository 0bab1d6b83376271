"""Creates and migrates adflow's tables, and no others.

A file `NNN_TABLE.sql` is one statement on one table, and sets that table's comment to `adflow NNN`. So the
statement records itself: a crash leaves no half-done migration, and a dropped table is simply made again.
"""

import re
from hashlib import sha256
from string import Template
from typing import NamedTuple

from adflow.errors import UnavailableError, UserError
from adflow.outputs.mysql.connection import Database
from adflow.outputs.mysql.places import REWIND_ALL
from adflow.shipped import TABLES_DIR

_LOCK_WAIT_S = 12


class Migration(NamedTuple):
    number: int
    table: str
    statement: Template


MIGRATIONS = [
    Migration(int(path.stem[:3]), path.stem[4:], Template(path.read_text(encoding="utf-8")))
    for path in sorted((TABLES_DIR / "mysql").glob("*.sql"))
]
_NEWEST = {migration.table: migration.number for migration in MIGRATIONS}


async def table_versions(database: Database) -> dict[str, int]:
    """Those of adflow's tables that exist. Raises UserError if one is another's, or a later release's."""
    listed = await database.run(
        "SELECT table_name, table_comment FROM information_schema.tables WHERE table_schema = DATABASE()"
    )
    marked = {
        name: re.fullmatch(r"adflow (\d+)", comment or "") for name, comment in listed if name in _NEWEST
    }
    versions = {name: int(mark[1]) for name, mark in marked.items() if mark}
    if foreign := sorted(marked.keys() - versions):
        raise UserError(
            f"the MySQL database {database.name} has tables that adflow did not create and will not alter "
            f"({', '.join(foreign)}); use another database in ADFLOW_MYSQL_URL"
        )
    if later := sorted(name for name, number in versions.items() if number > _NEWEST[name]):
        raise UserError(
            f"a later release of adflow has migrated tables in the MySQL database {database.name} "
            f"({', '.join(later)}); upgrade adflow, or use another database in ADFLOW_MYSQL_URL"
        )
    return versions


async def migrate(database: Database) -> None:
    """Enter the database and bring it up to date. Any number of workers may do so at once."""
    await database.use(create=True)
    if await table_versions(database) == _NEWEST:
        return
    lock = "adflow " + sha256(database.name.encode()).hexdigest()[:40]
    if await database.run("SELECT GET_LOCK(%s, %s)", (lock, _LOCK_WAIT_S)) != [(1,)]:
        raise UnavailableError("another worker is still migrating the MySQL tables")
    versions = await table_versions(database)
    if "adflow_places" in versions and versions.keys() != _NEWEST.keys():
        # First, so that no crash can leave an empty table behind places that claim it is filled.
        await database.run(REWIND_ALL)
    # Both compare bytes, trailing blanks included.
    collation = "utf8mb4_nopad_bin" if database.is_mariadb else "utf8mb4_0900_bin"
    options = f"ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 COLLATE={collation}"
    for number, table, statement in MIGRATIONS:
        if number > versions.get(table, 0):
            await database.run(statement.substitute(options=options))
    await database.run("SELECT RELEASE_LOCK(%s)", (lock,))
