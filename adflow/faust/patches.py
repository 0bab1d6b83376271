"""Every use of Faust's private names. Check each of them when Faust is upgraded."""

import asyncio
import logging
from typing import Any

import faust
from aiohttp.web import AppRunner
from faust.transport.drivers import aiokafka as driver

from adflow.runtime.kafka.clients import connection_options
from adflow.settings import Settings

# Faust's services log each start and stop, which would show by default under a logger of adflow's.
SERVICE_LOG = logging.getLogger("faust.app")
_CANCELLED_END_S = 0.05


def channel_of(agent: Any) -> Any:
    """The channel that the one running instance of an agent reads."""
    [actor] = agent._actors
    return actor.stream.channel


def set_store(table: faust.Table[Any, Any], store: Any) -> None:
    table._data = store


def limit_web_shutdown(web: Any, seconds: float) -> None:
    """Faust leaves aiohttp's default, by which one open request holds up the exit for a minute or two."""
    web._runner = AppRunner(web.web_app, access_log=None, shutdown_timeout=seconds)


class Worker(faust.Worker):
    """It sets up its own logging, and exits without the two seconds for which Faust sleeps."""

    def set_up_logging(self) -> None:
        raise NotImplementedError

    def _setup_logging(self) -> None:
        self.set_up_logging()

    def _gather_all(self) -> None:
        for task in asyncio.all_tasks(self.loop):
            task.cancel()

    async def _sentinel_task(self) -> None:
        await asyncio.sleep(_CANCELLED_END_S)


class AppWithOurLogin(faust.App):
    """Its producer logs in to Kafka as adflow's own clients do."""

    def __init__(self, settings: Settings, id_: str, **options: Any) -> None:
        super().__init__(id_, **options)
        self.settings = settings

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker, self)

    _new_producer_transport = _new_transport


class _Producer(driver.Producer):
    app: Any
    logger = SERVICE_LOG

    def _settings_auth(self) -> dict[str, Any]:
        options = connection_options(self.app.settings).items()
        return {name: value for name, value in options if name.startswith(("security_", "ssl_", "sasl_"))}


class _Transport(driver.Transport):
    Producer = _Producer
