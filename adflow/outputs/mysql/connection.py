"""Connects to MySQL or MariaDB, and puts its errors in words."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import aiomysql
from pymysql import MySQLError
from pymysql.constants import CLIENT, ER, FIELD_TYPE

from adflow.connections import client_context
from adflow.errors import UnavailableError, UserError
from adflow.outputs.sink import TIMEOUT_S
from adflow.settings import Settings

SqlRow = tuple[Any, ...]

BINLOG_FIX = "adflow writes at READ COMMITTED, so set binlog_format to ROW or MIXED"
_BINLOG_ERROR = 1665
_OPTIONS = ("ssl_mode", "ssl_ca", "ssl_cert", "ssl_key", "unix_socket")
_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
# Numbers are read as numbers. Dates stay text, as they are written.
_WHOLE = (FIELD_TYPE.TINY, FIELD_TYPE.SHORT, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG)
_DECODERS = dict.fromkeys(_WHOLE, int) | {FIELD_TYPE.DOUBLE: float}
_LOGIN_ERRORS = (ER.ACCESS_DENIED_ERROR, 1698, 3159)  # the last two: another plugin, and TLS required
_RIGHTS_ERRORS = (ER.DBACCESS_DENIED_ERROR, ER.TABLEACCESS_DENIED_ERROR, ER.COLUMNACCESS_DENIED_ERROR)
_CLIENT_ERRORS = range(2000, 3000)
_LOCK_WAIT_S = 12
_FETCH_ROWS = 10_000
_STATEMENT_CHARACTERS = 250_000


class Database:
    """One connection. Each statement commits by itself, outside `transaction`."""

    def __init__(self, connection: Any, cursor: Any, name: str, settings: Settings) -> None:
        self._connection = connection
        self._cursor = cursor
        self.name = name
        self.settings = settings
        self.is_mariadb = "MariaDB" in connection.get_server_info()

    async def run(self, statement: str, arguments: Sequence[Any] | None = None) -> list[SqlRow]:
        async with asyncio.timeout(TIMEOUT_S):
            await self._cursor.execute(statement, arguments)
            return list(await self._cursor.fetchall())

    async def stream(self, statement: str, arguments: Sequence[Any]) -> AsyncIterator[list[SqlRow]]:
        """A result of any size, in pages of which the last is empty. Read all before the next statement."""
        cursor = await self._connection.cursor(aiomysql.SSCursor)
        async with asyncio.timeout(TIMEOUT_S):
            await cursor.execute(statement, arguments)
        while True:
            async with asyncio.timeout(TIMEOUT_S):
                rows = list(await cursor.fetchmany(_FETCH_ROWS))
            yield rows
            if not rows:
                return

    async def insert(self, statement: str, rows: Sequence[SqlRow]) -> None:
        """Run an INSERT or REPLACE, with `{rows}` after VALUES, for about a megabyte of rows at once."""
        # Most values repeat, and quoting each only once takes a third of the time of `executemany`.
        quote = cache(self._connection.escape)
        texts: list[str] = []
        size = 0
        for row in rows:
            texts.append(text := ",".join(map(quote, row)))
            size += len(text)
            if size > _STATEMENT_CHARACTERS:
                await self.run(statement.format(rows=f"({'),('.join(texts)})"))
                texts, size = [], 0
        if texts:
            await self.run(statement.format(rows=f"({'),('.join(texts)})"))

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """After an error, close the connection: that rolls back, and needs no answer from the server."""
        await self.run("BEGIN")
        yield
        await self.run("COMMIT")

    async def use(self, *, create: bool) -> bool:
        """Enter the database, and say whether it exists."""
        quoted = "`" + self.name.replace("`", "``") + "`"
        try:
            await self.run(f"USE {quoted}")
        except MySQLError as error:
            if error.args[0] != ER.BAD_DB_ERROR:
                raise
            if not create:
                return False
            await self.run(f"CREATE DATABASE IF NOT EXISTS {quoted} CHARACTER SET utf8mb4")
            await self.run(f"USE {quoted}")
        return True


class _Connection(aiomysql.Connection):  # type: ignore[misc]
    """Decides about TLS before the login, which aiomysql would send to a server that offers none."""

    def __init__(self, *, needs_tls: bool, **options: Any) -> None:
        super().__init__(**options)
        self._needs_tls = needs_tls

    async def _request_authentication(self) -> None:
        if not self.server_capabilities & CLIENT.SSL:
            if self._needs_tls:
                raise UserError(
                    f"MySQL at {self.host} offers no TLS; switch it on, or change ADFLOW_MYSQL_URL"
                )
            self.client_flag &= ~CLIENT.SSL
        await super()._request_authentication()


def placeholders(count: int) -> str:
    return ",".join(["%s"] * count)


@asynccontextmanager
async def connect_mysql(settings: Settings, idle_s: int = 10) -> AsyncIterator[Database]:
    """A connection that has logged in, but has not entered the database.

    A MySQL error in the block becomes a UserError. The server ends the connection after `idle_s` of
    silence, which frees the locks of a frozen worker.
    """
    assert settings.mysql_url
    url = urlsplit(settings.mysql_url.get_secret_value())
    connection = _Connection(**_connection_options(url))
    try:
        async with asyncio.timeout(TIMEOUT_S):
            await connection._connect()
        database = Database(connection, await connection.cursor(), unquote(url.path.strip("/")), settings)
        await database.run("SET NAMES utf8mb4")
        await database.run(
            "SET SESSION sql_mode = 'TRADITIONAL', sql_notes = 0, sql_safe_updates = 0, "
            "time_zone = '+00:00', "
            f"wait_timeout = {idle_s}, net_read_timeout = {idle_s}, net_write_timeout = {idle_s}, "
            f"innodb_lock_wait_timeout = {_LOCK_WAIT_S}, lock_wait_timeout = {_LOCK_WAIT_S}"
        )
        # This level takes no gap locks, so workers that write different rows never wait for each other.
        await database.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        yield database
    except (MySQLError, TimeoutError, ConnectionError, ssl.SSLError) as error:
        raise _explain(url, error) from None
    finally:
        connection.close()


def _connection_options(url: SplitResult) -> dict[str, Any]:
    query = {name.replace("-", "_"): value for name, value in parse_qsl(url.query, keep_blank_values=True)}
    usual = "DISABLED" if "unix_socket" in query else "PREFERRED"
    mode = query.get("ssl_mode", "VERIFY_IDENTITY" if query.keys() - {"unix_socket"} else usual).upper()
    if query.keys() - _OPTIONS or mode not in _SSL_MODES:
        raise UserError(
            f"ADFLOW_MYSQL_URL has an unknown option; it takes {', '.join(_OPTIONS)}, "
            f"and ssl_mode is one of {', '.join(_SSL_MODES)}"
        )
    return {
        "host": url.hostname or "localhost",
        "port": url.port or 3306,
        "unix_socket": query.get("unix_socket"),
        "user": unquote(url.username or ""),
        # aiomysql sends a password as Latin-1, and the server expects the bytes of UTF-8.
        "password": unquote(url.password or "").encode().decode("latin-1"),
        "ssl": None if mode == "DISABLED" else _tls_context(mode, query),
        "needs_tls": mode not in ("DISABLED", "PREFERRED"),
        "charset": "utf8mb4",
        "conv": _DECODERS,
        "autocommit": True,
        "program_name": "adflow",
    }


def _tls_context(mode: str, query: dict[str, str]) -> ssl.SSLContext:
    # Loading the system's certificates takes far longer than connecting.
    needs_ca = mode.startswith("VERIFY") or "ssl_ca" in query
    try:
        context = client_context(query.get("ssl_ca")) if needs_ca else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if "ssl_cert" in query:
            context.load_cert_chain(query["ssl_cert"], query.get("ssl_key"))
    except OSError as error:
        raise UserError(
            f"cannot load the TLS files for MySQL ({error}); "
            "check ssl_ca, ssl_cert and ssl_key in ADFLOW_MYSQL_URL"
        ) from None
    context.check_hostname = mode == "VERIFY_IDENTITY"
    if mode in ("PREFERRED", "REQUIRED"):
        context.verify_mode = ssl.CERT_NONE
    return context


def _server(url: SplitResult) -> str:
    return f"MySQL at {url.netloc.rpartition('@')[2]}"


def _explain(url: SplitResult, error: Exception) -> UserError:
    server = _server(url)
    code = error.args[0] if isinstance(error, MySQLError) and error.args else None
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return UserError(
            f"the certificate of {server} is not trusted for that address "
            f"({error.__cause__.verify_message}); "
            "add ?ssl_ca=FILE to ADFLOW_MYSQL_URL, and use a host name that the certificate has"
        )
    if isinstance(error.__cause__, ssl.SSLError):
        return UserError(
            f"TLS with {server} failed ({error.__cause__.reason}); it must offer TLS 1.2 or later, "
            "or ADFLOW_MYSQL_URL must have ?ssl_mode=DISABLED"
        )
    if code in _LOGIN_ERRORS:
        return UserError(f"{server} refused the login; check the user, password and TLS in ADFLOW_MYSQL_URL")
    if not isinstance(code, int) or code in _CLIENT_ERRORS:
        return UnavailableError(f"cannot reach {server}; start it, or check ADFLOW_MYSQL_URL")
    if code in _RIGHTS_ERRORS:
        fix = "grant SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER and DROP on the database"
    elif code == _BINLOG_ERROR:
        fix = BINLOG_FIX
    elif code == ER.LOCK_WAIT_TIMEOUT:
        fix = "end the transaction of the client that holds the lock"
    else:
        fix = "adflow needs a writable MySQL 8.0.23+ or MariaDB 10.3+ with free space"
    return UserError(f"{server} refused: {error.args[-1]} ({code}); {fix}")
