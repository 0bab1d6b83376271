"""The outputs that the settings switch on."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from adflow.settings import Settings
from adflow.upkeep.app import App
from adflow.upkeep.mysql import open_mysql
from adflow.upkeep.output import Output
from adflow.upkeep.redis import open_redis

Opener = Callable[[App], AbstractAsyncContextManager[Output]]


def outputs(settings: Settings) -> dict[str, Opener | None]:
    """By name. One that is off is None."""
    return {
        "Redis": open_redis if settings.redis_url else None,
        "MySQL": open_mysql if settings.mysql_url else None,
    }
