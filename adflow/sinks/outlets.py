"""The outputs that the settings switch on."""

from functools import partial

from adflow.runtime.lease import Companion
from adflow.settings import Settings
from adflow.sinks.feed import keep_fed
from adflow.sinks.mysql.sink import mysql_outlet
from adflow.sinks.redis.sink import REDIS


def sink_companions(settings: Settings) -> list[Companion]:
    outlets = [REDIS] if settings.redis_url else []
    if settings.mysql_url:
        outlets.append(mysql_outlet("results", settings))
        if settings.mysql_user_counts:
            outlets.append(mysql_outlet("changelog", settings))
    return [partial(keep_fed, outlet) for outlet in outlets]
