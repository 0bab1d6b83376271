"""Where tests get Kafka, Redis and MySQL.

ADFLOW_TEST_KAFKA, ADFLOW_TEST_REDIS and ADFLOW_TEST_MYSQL name servers that already run. Otherwise they are
started here: ADFLOW_TEST_KAFKA_VERSION picks the Kafka, and ADFLOW_TEST_MYSQLD the mysqld or mariadbd.
"""

import os
import random
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from adflow.local.kafka import KAFKA_VERSION, Kafka
from adflow.local.stack import MySQL, Redis
from adflow.supervisor import is_free

# The tests' servers are small and short-lived, so Java's optimising compiler would cost more than it saves.
QUICK_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"

_BLOCK = 10
# Below the range of outgoing connections, one of which could take a port while its server restarts.
_ALL_BLOCKS = range(20_000, 32_000, _BLOCK)
# When the tests run in several processes, each takes its own share of the ports.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_BLOCKS = _ALL_BLOCKS[_PROCESS :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
_blocks = random.SystemRandom().sample(_OWN_BLOCKS, len(_OWN_BLOCKS))


def free_port():
    """The first of ten free ports in a row, which this process has not handed out lately."""
    while True:
        _blocks.append(first := _blocks.pop(0))
        if all(map(is_free, range(first, first + _BLOCK))):
            return first


def own_kafka(folder, nodes=1, properties=None):
    """A Kafka that its user may stop or break. Not started yet: use `with` or `.start()`."""
    version = os.environ.get("ADFLOW_TEST_KAFKA_VERSION", KAFKA_VERSION)
    return Kafka(Path(folder), [free_port() for _ in range(nodes)], version=version, properties=properties)


def own_redis(folder, options=()):
    return Redis(Path(folder), free_port(), options=options)


def own_mysql(folder, options=()):
    return MySQL(Path(folder), free_port(), program=os.environ.get("ADFLOW_TEST_MYSQLD"), options=options)


class Servers(ExitStack):
    """The addresses of shared servers. Each starts when first asked for, and stops with the `with` block."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    @cached_property
    def kafka(self):
        return os.environ.get("ADFLOW_TEST_KAFKA") or self._start(own_kafka).address

    @cached_property
    def redis_url(self):
        return os.environ.get("ADFLOW_TEST_REDIS") or self._start(own_redis).url

    @cached_property
    def mysql_url(self):
        return os.environ.get("ADFLOW_TEST_MYSQL") or self._start(own_mysql).url

    def _start(self, make):
        return self.enter_context(make(self.folder / make.__name__))
