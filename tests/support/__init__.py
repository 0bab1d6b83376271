"""Real servers and real workers, for the tests, the fault harness and the benchmarks."""

from tests.support.app import App
from tests.support.servers import Servers, free_port, own_kafka, own_mysql, own_redis
from tests.support.waiting import until, until_equal
from tests.support.worker import Worker

__all__ = [
    "App",
    "Servers",
    "Worker",
    "free_port",
    "own_kafka",
    "own_mysql",
    "own_redis",
    "until",
    "until_equal",
]
