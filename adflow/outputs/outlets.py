"""The outputs that the settings switch on."""

from functools import partial

from adflow.outputs.mysql.sink import logs_in_use, mysql_outlet
from adflow.outputs.redis.sink import REDIS
from adflow.outputs.runner import keep_fed
from adflow.outputs.sink import Outlet
from adflow.runtime.task_context import Service
from adflow.settings import Settings


def outlets(settings: Settings) -> list[Outlet]:
    mysql = [mysql_outlet(log, settings) for log in logs_in_use(settings)] if settings.mysql_url else []
    return [REDIS, *mysql] if settings.redis_url else mysql


def sink_services(settings: Settings) -> list[Service]:
    return [partial(keep_fed, outlet) for outlet in outlets(settings)]
