"""Every use of Faust's private names. Check each of them when Faust is upgraded."""

import asyncio
import logging
from typing import Any

import faust
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from faust.transport.drivers import aiokafka as driver

from adflow.runtime.kafka.clients import connection_options, new_consumer
from adflow.settings import Settings

# Faust's services log each start and stop, which would show by default under a logger of adflow's.
SERVICE_LOG = logging.getLogger("faust.app")


def channel_of(agent: Any) -> Any:
    """The channel that the one running instance of an agent reads."""
    [actor] = agent._actors
    return actor.stream.channel


def set_store(table: faust.Table[Any, Any], store: Any) -> None:
    table._data = store


class WorkerWithOwnLogging(faust.Worker):
    def set_up_logging(self) -> None:
        raise NotImplementedError

    def _setup_logging(self) -> None:
        self.set_up_logging()


async def run_until_it_ends(app: faust.App) -> BaseException | None:
    """Start an app, or start it again. Gives the cause if it crashes, and None if it is stopped."""
    try:
        await (app.restart() if app.started else app.start())
    except Exception as error:
        return error
    while not (app.crashed or app.should_stop):
        await asyncio.sleep(0.5)
    return app.crash_reason if app.crashed else None


class AppOnOurClients(faust.App):
    """Logs in to Kafka as adflow does. Faust's own consumer would also read aborted records."""

    def __init__(self, settings: Settings, id_: str, **options: Any) -> None:
        super().__init__(id_, **options)
        self.settings = settings

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker, self)

    _new_producer_transport = _new_transport


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    app: Any
    logger = SERVICE_LOG

    def _create_worker_consumer(self, transport: Any) -> Any:
        return new_consumer(
            self.app.settings,
            group_id=self.app.conf.id,
            partition_assignment_strategy=[RoundRobinPartitionAssignor],
            auto_offset_reset=self.app.conf.consumer_auto_offset_reset,
            metadata_max_age_ms=10_000,
        )


class _Consumer(driver.Consumer):
    logger = SERVICE_LOG

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)


class _Producer(driver.Producer):
    app: Any
    logger = SERVICE_LOG

    def _settings_auth(self) -> dict[str, Any]:
        options = connection_options(self.app.settings).items()
        return {name: value for name, value in options if name.startswith(("security_", "ssl_", "sasl_"))}


class _Transport(driver.Transport):
    Consumer = _Consumer
    Producer = _Producer
