"""The Faust app: an agent for each stage and a table for each of the topology's, fed by the worker's rounds.

Faust's own consumer, producer and recovery stay off. They work one record at a time, write RocksDB before
they commit, and can end a recovery early: see docs/internals/architecture.md.
"""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import AsyncIterable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import faust
from faust.app.base import BootStrategy
from faust.exceptions import ImproperlyConfigured
from faust.types import Message
from mode.utils.logging import level_number

from adflow import logs
from adflow.engine.batch import Batch
from adflow.engine.job import Stage
from adflow.errors import UserError
from adflow.faust import patches
from adflow.faust.tables import declare_table
from adflow.faust.user_app import UserApp
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.tasks import cancel, run_in_thread
from adflow.runtime.worker import Worker, exit_now, limit_exit

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 6
# The partitions are given up by then, so a request that is still open can no longer be answered.
_REQUEST_GRACE_S = 0.25
# What a user declares or sends through these methods of the app goes to `UserApp`.
_USER_METHODS = ("topic", "channel", "send", "task", "timer", "crontab", "service", "is_leader")
_OWN_APP = "declare it on a faust.App of your own and run that as a second worker"
_TABLE_METHODS = ("Table", "GlobalTable", "SetTable", "SetGlobalTable")


class FaustWorker(patches.Worker):
    app: Any
    # Faust logs each start and stop, which would show by default under adflow's logger.
    logger = faust.Worker.logger

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spinner = None
        conf = self.app.conf
        try:
            # Faust learns of --datadir only after it has configured an app that it found through -A.
            conf.datadir = Path(os.environ.get("F_DATADIR") or conf.datadir).absolute()
            self.app.worker.claim_folder(conf.datadir)
            if conf.web_enabled:
                self.app.on_worker_start(self.app)
                _check_port(conf.web_bind, conf.web_port)
        except UserError as error:
            sys.exit(f"Error: {error}")
        # Faust gives the other workers this host's name even where it listens on only one address.
        if conf.web_host == socket.gethostname() and not _is_any_address(conf.web_bind):
            host = f"[{conf.web_bind}]" if ":" in conf.web_bind else conf.web_bind
            conf.canonical_url = f"http://{host}:{conf.web_port}"

    def set_up_logging(self) -> None:
        file = self.logfile if isinstance(self.logfile, str) else None
        logs.configure(self.app.worker.settings, level_number(self.loglevel or "warn"), file)


def _is_any_address(bind: str) -> bool:
    try:
        return ipaddress.ip_address(bind).is_unspecified
    except ValueError:
        return False


def _check_port(bind: str, port: int) -> None:
    """Refuse a port that is taken. Faust would report that from its web thread, in tracebacks."""
    try:
        socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise UserError(f"cannot listen on {bind}:{port} ({cause}); choose another with --web-port") from None


class _Rounds(faust.Service):
    """Runs the worker, and hands its batches to the agents as events."""

    logger = patches.SERVICE_LOG

    def __init__(self, app: "App") -> None:
        super().__init__(loop=app.loop, beacon=app.beacon)
        self._app = app
        self._stop = asyncio.Event()
        self._running: asyncio.Task[None] | None = None

    async def on_start(self) -> None:
        # A round makes a million short-lived objects and no cycles; collecting among them only costs time.
        gc.freeze()
        gc.set_threshold(2_000_000, 2, 2)
        self._app.flow_control.resume()
        self._running = asyncio.create_task(self._run())
        self._app.user_app.start_thread()

    async def on_stop(self) -> None:
        await self._app.user_app.stop_thread()
        self._stop.set()
        if self._running:
            await asyncio.wait([self._running], timeout=_STOP_TIMEOUT_S)
            await cancel([self._running])
        limit_exit(int(self._app.crashed))

    async def _run(self) -> None:
        try:
            await self._app.worker.run(str(self._app.conf.canonical_url), self._run_batch, self._stop)
        except Exception as error:
            log.critical("%s", error, exc_info=not isinstance(error, UserError))
            # The worker has closed all that matters. Faust's own exit would bury the cause under tracebacks.
            exit_now(1)

    async def _run_batch(self, batch: Batch) -> None:
        app, done = self._app, self.loop.create_future()
        agent: Any = app.agents[batch.stage]
        topic, generation = agent.channel.get_topic_name(), app.consumer_generation_id
        message = Message(topic, batch.shard.index, 0, 0, 0, None, None, None, None, generation_id=generation)
        await patches.channel_of(agent).put(app.create_event(None, _BatchEvent(batch, done), None, message))
        await done


class _BatchEvent:
    """An event's value: a batch, and the round that waits for it."""

    def __init__(self, batch: Batch, done: asyncio.Future[None]) -> None:
        self._waiting = [(batch, done)]

    async def run(self, function: Callable[[Batch], None]) -> None:
        # Faust holds on to the last event, which must not keep a large batch alive.
        batch, done = self._waiting.pop()
        if done.cancelled():
            return
        try:
            # The function runs in a thread, so that the group's heartbeats go on however long it takes.
            await run_in_thread(partial(function, batch))
            done.set_result(None)
        except Exception as error:
            # The whole round fails. Faust would only restart the agent, which would skip this batch.
            done.set_exception(error)
        finally:
            done.cancel()


def _refuse_table(name: str, **options: Any) -> NoReturn:
    raise ImproperlyConfigured(
        f"adflow.app cannot hold your own table {name!r}, because Faust's table recovery is off; {_OWN_APP}"
    )


class _Boot(BootStrategy):
    enable_kafka = False

    def server(self) -> list[Any]:
        app = cast("App", self.app)
        # A user's agents are listed here for `faust agents`, but the other app runs them.
        for name in app.user_app.agents:
            del app.agents[name]
        return [*super().server(), _Rounds(app)]


class App(faust.App):
    BootStrategy = _Boot
    logger = patches.SERVICE_LOG

    def __init__(self, worker: Worker, on_worker_start: Callable[["App"], None]) -> None:
        """`on_worker_start` runs once the command line is known, and may raise UserError."""
        settings = worker.settings
        super().__init__(
            settings.app_id,
            broker=[f"kafka://{address}" for address in settings.kafka.split(",")],
            store="rocksdb://",
            origin="adflow",
            topic_partitions=settings.partitions,
            table_standby_replicas=0,
            web_bind="127.0.0.1",
            # With its own thread, HTTP answers while an agent computes.
            web_in_thread=True,
            worker_redirect_stdouts=False,
            Worker=FaustWorker,
        )
        self.worker = worker
        self.on_worker_start = on_worker_start
        self.web.blueprints = type(self.web.blueprints)([])  # Faust's own views have no token check.
        patches.limit_web_shutdown(self.web, _REQUEST_GRACE_S)
        for table in worker.topology.tables.values():
            declare_table(self, worker, table)
        for stage in worker.topology.stages.values():
            self._declare_agent(stage)
        self.user_app = UserApp(settings, is_leader=lambda: 0 in worker.status()["shards"])
        for name in _USER_METHODS:
            setattr(self, name, partial(self._pass_on, name))
        for name in ("agent", "actor"):
            setattr(self, name, self._user_agent)
        for name in _TABLE_METHODS:
            setattr(self, name, _refuse_table)

    def _pass_on(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self.user_app.is_used = True
        return getattr(self.user_app, method)(*args, **kwargs)

    def _user_agent(self, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        def declare(function: Any) -> Any:
            agent = self._pass_on("agent", *args, **kwargs)(function)
            if agent.name in self.worker.topology.stages:
                raise ImproperlyConfigured(f"adflow has an agent named {agent.name}; give yours another name")
            if agent.isolated_partitions or getattr(agent.channel, "pattern", None):
                raise ImproperlyConfigured(
                    f"the agent {agent.name} has isolated_partitions or a topic pattern, which adflow.app "
                    f"does not support; name its topics, or {_OWN_APP}"
                )
            self.agents[agent.name] = agent
            return agent

        return declare

    def _declare_agent(self, stage: Stage) -> None:
        async def agent(stream: AsyncIterable[Any]) -> None:
            async for event in stream:
                await event.run(self.worker.topology.run)

        agent.__doc__ = stage.help
        topic = stage.source.topic if stage.source else topic_name(self.worker.settings, "shuffle")
        # Faust need not acknowledge records, because a round commits its offsets with its rows.
        self.agent(self.topic(topic, acks=False), name=stage.name)(agent)
