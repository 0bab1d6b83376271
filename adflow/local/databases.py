"""The machine's redis-server, and its MariaDB or MySQL server."""

import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pymysql

from adflow.supervisor import HOST, MissingProgramError, Server, find_program

_USER = _DATABASE = "adflow"


class Redis(Server):
    """`options` are further arguments of redis-server."""

    name = "Redis"

    def __init__(self, folder: Path, port: int, *, options: Sequence[str] = ()) -> None:
        super().__init__(folder, port)
        program = find_program("redis-server", "valkey-server")
        if not program:
            raise MissingProgramError(
                "Redis is not installed: apt install redis-server, or brew install redis"
            )
        self._command = [program, "--bind", HOST, "--port", str(port), "--appendonly", "yes", "--save", ""]
        self.options = options

    @property
    def url(self) -> str:
        """The value for ADFLOW_REDIS_URL."""
        return f"redis://{HOST}:{self.port}/0"

    def _prepare(self) -> Sequence[str]:
        return [*self._command, *self.options]

    def _answers(self) -> bool:
        with socket.create_connection((HOST, self.port), timeout=2) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))


def _basics(data: str) -> list[str]:
    # Relative to the server's folder, since MariaDB's installer splits a path at blanks.
    return ["--no-defaults", f"--datadir=./{data}"]


class MySQL(Server):
    """Has a database `adflow`, and a user `adflow` with every right and a password made at the first start.

    `program` is the path of a mariadbd or mysqld, and `options` are further arguments for it.
    """

    name = "MySQL"

    def __init__(
        self, folder: Path, port: int, *, program: str | None = None, options: Sequence[str] = ()
    ) -> None:
        super().__init__(folder, port)
        program = program or find_program("mariadbd", "mysqld")
        if not program:
            raise MissingProgramError(
                "MariaDB is not installed: apt install mariadb-server, or brew install mariadb"
            )
        self._program = program
        self._options = options
        self._password_file = self.folder / "password"

    @property
    def url(self) -> str:
        """The value for ADFLOW_MYSQL_URL, once started."""
        return f"mysql://{_USER}:{self._password_file.read_text()}@{HOST}:{self.port}/{_DATABASE}"

    def _prepare(self) -> Sequence[str]:
        if not (self.folder / "data").exists():
            self._install()
        account = f"'{_USER}'@'{HOST}'"
        (self.folder / "init.sql").write_text(
            f"CREATE DATABASE IF NOT EXISTS {_DATABASE};\n"
            f"CREATE USER IF NOT EXISTS {account} IDENTIFIED BY '{self._password_file.read_text()}';\n"
            f"GRANT ALL ON *.* TO {account} WITH GRANT OPTION;\n"
        )
        return [
            self._program,
            *_basics("data"),
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--init-file={self.folder / 'init.sql'}",
            f"--bind-address={HOST}",
            f"--port={self.port}",
            "--socket=mysql.sock",  # Relative, since a socket's path may have only about 100 bytes.
            "--skip-name-resolve",
            "--skip-log-bin",
            "--loose-mysqlx=OFF",
            *self._options,
        ]

    def _install(self) -> None:
        """Build the data folder under another name, so that an interrupted first start is simply repeated."""
        shutil.rmtree(self.folder / "new", ignore_errors=True)
        version = subprocess.run([self._program, "--version"], capture_output=True, check=False).stdout
        if b"MariaDB" in version:
            prefix = Path(self._program).parent.parent
            installer = find_program(f"{prefix}/bin/mariadb-install-db", "mariadb-install-db")
            if not installer:
                raise MissingProgramError("mariadb-install-db is not installed: apt install mariadb-server")
            # With --user, it would also change the owner of the system's PAM plugin.
            self._set_up([installer, *_basics("new"), "--skip-test-db"])
        else:
            self._set_up([self._program, *_basics("new"), "--initialize"])
        self._password_file.write_text(secrets.token_hex(12))
        (self.folder / "new").rename(self.folder / "data")

    def _answers(self) -> bool:
        password = self._password_file.read_text()
        try:
            pymysql.connect(host=HOST, port=self.port, user=_USER, password=password, read_timeout=5).close()
        except pymysql.OperationalError:
            return False
        return True
