"""Checks of the brokers, this user's rights and the stored settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import errors

from adflow.admin.checks.finding import Finding
from adflow.admin.checks.topics import check_topics
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.topics import describe, internal_topics
from adflow.runtime.kafka.transactions import Transactions, retrying
from adflow.runtime.manifest import check_pinned, find_manifest, read_manifest, require_whole
from adflow.settings import Settings


async def check_kafka(topology: Topology) -> AsyncIterator[Finding]:
    settings = topology.settings
    async with connected(settings, new_admin(settings)) as admin:
        brokers = await _reach_brokers(admin)
        yield Finding(
            "ok", "Kafka", f"{brokers} broker(s) at {settings.kafka} over {settings.kafka_security}"
        )
        yield await _check_transactions(admin, settings)
        yield await _check_group(admin, settings)
        with suppress(errors.TopicAuthorizationFailedError):  # The topic's own check names the missing right.
            require_whole(settings, await find_manifest(admin, settings))
        async for finding in check_topics(admin, topology, brokers):
            yield finding
        if await _has_run(admin, settings):
            yield Finding("ok", "settings", "the pinned ones match those that the app was stored with")


async def _reach_brokers(admin: Any) -> int:
    """ADFLOW_KAFKA only leads to the addresses that the brokers advertise, so each of those must answer."""
    brokers = patches.brokers(admin)
    for broker in brokers:
        if not await patches.is_reachable(admin, broker):
            raise UserError(
                f"broker {broker.nodeId} gives its address as {broker.host}:{broker.port}, which does not "
                "answer here; correct its advertised.listeners, or this machine's route to it"
            )
    return len(brokers)


async def _check_transactions(admin: Any, settings: Settings) -> Finding:
    # The check has its own id, because starting a producer with a worker's id would fence that worker.
    name, request = f"{settings.app_id}-check", "transactions"
    producer = new_producer(settings, transactional_id=name)
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_S), connected(settings, producer):
            request = "DescribeTransactions"
            await retrying(partial(Transactions(admin).describe, name))
            request = "DescribeProducers"
            for broker in patches.brokers(admin):
                await patches.send_request(admin, patches.DescribeProducers([], {}), broker.nodeId)
            return Finding("ok", "transactions", "allowed")
    except (errors.IncompatibleBrokerVersion, errors.UnsupportedVersionError, NotImplementedError):
        text = f"this service lacks {request}, which the workers need; use Kafka 3.0 or later"
    except errors.TransactionalIdAuthorizationFailed:
        text = f"refused; grant Write on the transactional ids with the prefix {settings.app_id}-"
    except TimeoutError:
        text = (
            "no coordinator answers; on fewer than 3 brokers, lower transaction.state.log.replication.factor "
            "and transaction.state.log.min.isr"
        )
    return Finding("failure", "transactions", text)


async def _check_group(admin: Any, settings: Settings) -> Finding:
    subject = f"group {settings.app_id}"
    if not await patches.may_join_group(admin, settings.app_id):
        return Finding("failure", subject, "refused; grant Read on this group")
    return Finding("ok", subject, "allowed")


async def _has_run(admin: Any, settings: Settings) -> bool:
    """Whether a worker has stored its settings. Raises UserError if ours differ."""
    found = await describe(admin, internal_topics(settings))
    counts = {name: count for name, count in found.items() if isinstance(count, int)}
    if counts != found:
        return False
    if await read_manifest(settings) is None:
        return False  # `check_pinned` would store our settings, and a check must change nothing.
    await check_pinned(settings, counts)
    return True
