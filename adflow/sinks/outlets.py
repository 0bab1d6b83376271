"""The outputs that the settings switch on."""

from functools import partial

from adflow.runtime.lease import Companion
from adflow.settings import Settings
from adflow.sinks.feed import keep_fed
from adflow.sinks.mysql.sink import logs_in_use, mysql_outlet
from adflow.sinks.redis.sink import REDIS
from adflow.sinks.sink import Outlet


def outlets(settings: Settings) -> list[Outlet]:
    mysql = [mysql_outlet(log, settings) for log in logs_in_use(settings)] if settings.mysql_url else []
    return [REDIS, *mysql] if settings.redis_url else mysql


def sink_companions(settings: Settings) -> list[Companion]:
    return [partial(keep_fed, outlet) for outlet in outlets(settings)]
