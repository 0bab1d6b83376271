"""One adflow app with names of its own, so that many can share the same servers."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pymysql
import redis

from adflow.settings import Settings
from tests.support.servers import free_port
from tests.support.topics import Topics
from tests.support.waiting import TIMEOUT_S
from tests.support.worker import Worker

# The installed `adflow` and `faust`.
BIN = Path(sys.executable).parent
# A topic with no default switches something on, so a test has to ask for it.
_TOPIC_SETTINGS = [
    name for name, field in Settings.model_fields.items() if name.endswith("_topic") and field.default
]


def clean_environment():
    """This process's environment, less a developer's own adflow settings."""
    # With no bytecode kept, each of the many processes that the tests start would compile its modules again.
    dropped = ("ADFLOW_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(dropped)}


def run_sql(url, statement, arguments=None):
    parts = urlsplit(url)
    with (
        pymysql.connect(
            host=parts.hostname,
            port=parts.port,
            user=unquote(parts.username),
            password=unquote(parts.password or ""),
            database=parts.path.strip("/") or None,
            autocommit=True,
            ssl_disabled=True,  # Else each connection loads the system's certificates.
        ) as connection,
        connection.cursor() as cursor,
    ):
        try:
            cursor.execute(statement, arguments)
        except pymysql.ProgrammingError as error:
            assert error.args[0] != pymysql.constants.ER.NO_SUCH_TABLE, error
            raise
        return list(cursor.fetchall())


class App:
    """`with App(folder, kafka, redis_url, mysql_url, ban_threshold=3) as app`: keywords are settings.

    An output whose URL is None is off. Leaving the block kills the workers and deletes the app's topics, keys
    and database; pass `tidy=False` when the servers are thrown away anyway, or may be down by then.
    """

    def __init__(self, folder, kafka, redis_url=None, mysql_url=None, *, tidy=True, **settings):
        self.id = f"t{secrets.token_hex(5)}"
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.topics = Topics(kafka)
        self.workers = []
        self.redis_prefix = f"{self.id}:"
        self.redis_url = redis_url
        self.mysql_url = mysql_url and urlsplit(mysql_url)._replace(path=f"/{self.id}").geturl()
        # Where `adflow` and `faust` are; `faust` may be set to a command that replaces `faust -A adflow`.
        self.bin = BIN
        self.faust = None
        self.values = {
            "kafka": kafka,
            "app_id": self.id,
            **{name: f"in.{self.id}.{name.removesuffix('_topic')}" for name in _TOPIC_SETTINGS},
            "redis_url": redis_url,
            "redis_prefix": self.redis_prefix,
            "mysql_url": self.mysql_url,
            **settings,
        }
        self._tidy = tidy
        if mysql_url:
            run_sql(mysql_url, f"CREATE DATABASE {self.id}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
        if not self._tidy:
            return
        with ExitStack() as steps:
            steps.callback(lambda: self.topics.delete([t for t in self.topics.names() if self.id in t]))
            if self.mysql_url:
                steps.callback(self.sql, f"DROP DATABASE {self.id}")
            if self.redis_url:
                for key in self.redis.scan_iter(f"{self.redis_prefix}*", count=1000):
                    self.redis.delete(key)
                self.redis.close()

    def env(self, **settings):
        """The whole environment of a process of this app. A setting of None is left out."""
        values = self.values | settings
        return clean_environment() | {
            f"ADFLOW_{name.upper()}": str(value) for name, value in values.items() if value is not None
        }

    def settings(self, **settings):
        """The same, as a Settings for code that runs in the test's own process."""
        values = self.values | settings
        return Settings(
            _env_file=None, **{name: value for name, value in values.items() if value is not None}
        )

    def topic(self, kind):
        """The name of this app's click, search, measurement, enriched, action or user topic."""
        return self.values[f"{kind}_topic"]

    def send(self, kind, values, partitions=1):
        """Send records (str, bytes or None) to an input topic, creating it with `partitions` if need be."""
        self.topics.create(self.topic(kind), partitions)
        self.topics.send(self.topic(kind), values)

    def send_lines(self, kind, lines, partitions=1):
        """The same through kcat, for many lines."""
        self.topics.create(self.topic(kind), partitions)
        self.topics.send_lines(self.topic(kind), lines)

    def worker(self, *arguments, wait=True, env=None, **settings):
        """Start one more worker. `arguments` follow `faust worker`; `env` adds raw variables."""
        faust = self.faust or [self.bin / "faust", "-A", "adflow"]
        name = f"worker-{len(self.workers) + 1}"
        worker = Worker(faust, self.folder, name, free_port(), self.env(**settings) | (env or {}), arguments)
        self.workers.append(worker)
        return worker.start(wait)

    def run(self, *arguments, check=True, stdin=None, timeout_s=TIMEOUT_S, **settings):
        """Run `adflow ARGUMENTS` against the first live worker, and give the CompletedProcess, with text."""
        url = next(
            (worker.url for worker in self.workers if worker.running), f"http://127.0.0.1:{free_port()}"
        )
        done = subprocess.run(
            [self.bin / "adflow", *map(str, arguments)],
            cwd=self.folder,
            env=self.env(**{"url": url, **settings}),
            input=stdin or "",
            capture_output=True,
            encoding="utf-8",
            timeout=timeout_s,
            check=False,
        )
        assert not (check and done.returncode), f"adflow {arguments} exited {done.returncode}:\n{done.stderr}"
        return done

    @cached_property
    def redis(self):
        """A client that gives text. Put `redis_prefix` before each key."""
        return redis.Redis.from_url(self.redis_url, decode_responses=True)

    def sql(self, statement, arguments=None):
        """The rows, as tuples, of one statement on this app's database. A missing table fails an assert."""
        return run_sql(self.mysql_url, statement, arguments)
