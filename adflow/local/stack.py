"""The whole local stack: Kafka, the outputs that this machine can run, and workers."""

import fcntl
import shlex
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import SecretStr

from adflow.errors import UserError
from adflow.local.databases import MySQL, Redis
from adflow.local.kafka import KAFKA_VERSION, Kafka, find_java
from adflow.settings import Settings
from adflow.supervisor import HOST, Server, Workers, require_free, writing_to

_Output = TypeVar("_Output", Redis, MySQL)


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
