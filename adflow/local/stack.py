"""The whole local stack: Kafka, the machine's Redis and MySQL where it has them, and workers."""

import fcntl
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pymysql
from pydantic import SecretStr

from adflow.errors import UserError
from adflow.local.kafka import KAFKA_VERSION, Kafka, find_java
from adflow.settings import Settings
from adflow.supervisor import (
    HOST,
    MissingProgramError,
    Server,
    Workers,
    find_program,
    require_free,
    writing_to,
)

_USER = _DATABASE = "adflow"

_Output = TypeVar("_Output", "Redis", "MySQL")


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


@dataclass(frozen=True)
class Ports:
    """Kafka also takes the port after its own, and each further worker the next web port."""

    kafka_port: int
    redis_port: int
    mysql_port: int
    web_port: int


@dataclass(frozen=True)
class LocalStack:
    settings: Settings
    required: tuple[Server | Workers, ...]
    outputs: tuple[Server, ...]

    def check(self) -> None:
        """Raise UserError if Kafka or a worker has stopped for good. Start a stopped output again."""
        for part in self.required:
            part.check()
        for output in self.outputs:
            output.keep_running()


@contextmanager
def run_stack(
    settings: Settings, folder: Path, ports: Ports, count: int, say: Callable[[str], None]
) -> Iterator[LocalStack]:
    """Start everything, with its data in `folder`, and stop it on leaving: the workers first.

    The servers that `settings` name are never touched; the local ones are used instead.
    """
    web_ports = range(ports.web_port, ports.web_port + count)
    with ExitStack() as running:
        running.enter_context(_locked(folder))
        find_java()
        require_free("--kafka-port", [ports.kafka_port, ports.kafka_port + 1])
        require_free("--redis-port", [ports.redis_port])
        require_free("--mysql-port", [ports.mysql_port])
        require_free("--web-port", web_ports)

        def start_output(kind: type[_Output], port: int) -> _Output | None:
            try:
                return running.enter_context(kind(folder / kind.name.lower(), port))
            except UserError as error:
                say(f"{error}. Going on without that output.")
                return None

        say(f"Starting Kafka {KAFKA_VERSION}, Redis and MySQL in {folder}. The first run downloads Kafka.")
        redis, mysql = start_output(Redis, ports.redis_port), start_output(MySQL, ports.mysql_port)
        kafka = running.enter_context(Kafka(folder / "kafka", [ports.kafka_port]))
        addresses = {
            "kafka": kafka.address,
            "kafka_security": "PLAINTEXT",
            "replication": 1,
            "redis_url": redis and SecretStr(redis.url),
            "mysql_url": mysql and SecretStr(mysql.url),
            "url": f"http://{HOST}:{ports.web_port}",
        }
        settings = settings.model_copy(update=addresses)
        variables = _variables(settings.model_dump(exclude_unset=True))
        _write_exports(folder / "env", variables)

        say(f"Starting {count} worker{'s' * (count > 1)}.")
        workers = running.enter_context(Workers(folder, web_ports, variables=variables))
        running.callback(say, "Stopping the workers, then the servers.")
        workers.wait_ready()
        say(f"\n  Dashboard  {settings.url}\n  Kafka      {kafka.address}")
        for output in filter(None, (redis, mysql)):
            say(f"  {output.name:<10} {HOST}:{output.port}")
        say(f"\nFor commands in another terminal, first run: . {shlex.quote(str(folder.absolute() / 'env'))}")
        say("Ctrl-C stops everything and keeps the data.\n")
        yield LocalStack(settings, (*kafka.nodes, workers), tuple(filter(None, (redis, mysql))))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with writing_to(folder):
        lock = (folder / "lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"adflow already runs in {folder}; stop it, or choose another --datadir"
            ) from None
        yield


def _variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Settings as the variables that give them again, in any folder and whatever its `.env` says."""

    def text(value: Any) -> str:
        match value:
            case None:
                return ""
            case SecretStr():
                return value.get_secret_value()
            case Path():
                return str(value.absolute())
            case tuple():
                return ",".join(value)
        return str(value)

    return {f"ADFLOW_{name.upper()}": text(value) for name, value in values.items()}


def _write_exports(path: Path, variables: Mapping[str, str]) -> None:
    path.touch(0o600)
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    # After `make run`, the command is in a virtual environment that no shell has activated.
    lines.append(f'export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"\n')
    path.write_text("".join(lines), encoding="utf-8")
