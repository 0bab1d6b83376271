"""Checks of MySQL: the login, the rights, and whose tables the database holds."""

import secrets
from collections.abc import AsyncIterator, Mapping

from pymysql import MySQLError
from pymysql.constants import ER

from adflow.admin.checks.finding import Finding
from adflow.errors import UserError
from adflow.outputs.mysql.connection import BINLOG_FIX, Database
from adflow.outputs.mysql.schema import existing_tables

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
