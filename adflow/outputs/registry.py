"""The outputs that the settings switch on."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from adflow.admin.app import App
from adflow.outputs.mysql.verify import open_mysql
from adflow.outputs.output import Output
from adflow.outputs.redis.verify import open_redis
from adflow.settings import Settings

Opener = Callable[[App], AbstractAsyncContextManager[Output]]


def outputs(settings: Settings) -> dict[str, Opener | None]:
    """By name. One that is off is None."""
    return {
        "Redis": open_redis if settings.redis_url else None,
        "MySQL": open_mysql if settings.mysql_url else None,
    }
