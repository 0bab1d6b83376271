"""Checks of MySQL: the login, the rights, and whose tables the database holds."""

import secrets
from collections.abc import AsyncIterator

from pymysql import MySQLError
from pymysql.constants import ER

from adflow.admin.checks.finding import Finding
from adflow.errors import UserError
from adflow.outputs.mysql.connection import Database, connect_mysql
from adflow.outputs.mysql.schema import table_versions
from adflow.settings import Settings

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


async def check_mysql(settings: Settings) -> AsyncIterator[Finding]:
    if not settings.mysql_url:
        yield Finding("ok", "MySQL", "off; ADFLOW_MYSQL_URL switches it on")
        return
    async with connect_mysql(settings) as database:
        [(version,)] = await database.run("SELECT VERSION()")
        if (await database.run("SHOW VARIABLES LIKE 'read_only'"))[0][1] != "OFF":
            raise UserError("the server is read-only; name the primary in ADFLOW_MYSQL_URL")
        # Asking for a database that this user has no right to is refused, whether or not it exists.
        if not await database.use(create=False):
            yield Finding("ok", "MySQL", f"{version}; a worker will create the database {database.name}")
            return
        if lacking := [right for right in _PROBES if not await _may(database, right)]:
            raise UserError(f"refused; grant {', '.join(lacking)} on the database {database.name}")
        tables = await table_versions(database)
        state = f"has {len(tables)} of adflow's tables" if tables else "is ready for adflow's tables"
        yield Finding("ok", "MySQL", f"{version}; the database {database.name} {state}")


async def _may(database: Database, right: str) -> bool:
    try:
        await database.run(_PROBES[right].format(table=f"adflow_{secrets.token_hex(8)}"))
    except MySQLError as error:
        if error.args[0] in (ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR):
            return False
        if error.args[0] not in (ER.NO_SUCH_TABLE, ER.BAD_TABLE_ERROR):
            raise
    return True
