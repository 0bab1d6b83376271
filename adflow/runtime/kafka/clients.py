"""Every Kafka client that adflow opens is made here, so that all share the security settings."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaConnectionError

from adflow.errors import UserError
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.connect_errors import diagnose
from adflow.runtime.kafka.oauth import token_provider
from adflow.settings import Settings
from adflow.tls import client_context

# Under a broker's default limit of 1 MiB for a batch of records.
MAX_BATCH_BYTES = 950_000
REQUEST_TIMEOUT_S = 15
_CLOSE_TIMEOUT_S = 1


def new_consumer(settings: Settings, **options: Any) -> Any:
    defaults = {"isolation_level": "read_committed", "enable_auto_commit": False, "auto_offset_reset": "none"}
    consumer = AIOKafkaConsumer(**connection_options(settings) | defaults | options)
    return patches.reconnect_for_new_tokens(consumer)


def new_producer(settings: Settings, **options: Any) -> Any:
    defaults = {"enable_idempotence": True, "max_batch_size": MAX_BATCH_BYTES}
    producer = AIOKafkaProducer(**connection_options(settings) | defaults | options)
    patches.wrap_sequence_numbers(producer)
    return patches.reconnect_for_new_tokens(producer)


def new_admin(settings: Settings) -> Any:
    return patches.reconnect_for_new_tokens(patches.AdminClient(**connection_options(settings)))


@asynccontextmanager
async def connected(settings: Settings, client: Any) -> AsyncIterator[Any]:
    """Start a client, and close it afterwards. A producer's sends must have been awaited by then.

    Raises UnavailableError if no broker answers, and UserError if one refuses the login.
    """
    try:
        try:
            await client.start()
        except KafkaConnectionError:
            raise await diagnose(connection_options(settings)) from None
        yield client
    finally:
        await _close(client)


async def _close(client: Any) -> None:
    """aiokafka's own stop waits for ever on a dead broker, as it goes on retrying what it had begun."""
    is_admin = isinstance(client, AIOKafkaAdminClient)
    stopping = asyncio.ensure_future(client.close() if is_admin else client.stop())
    stopping.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        await asyncio.wait([stopping], timeout=_CLOSE_TIMEOUT_S)
    finally:
        if not stopping.done() or stopping.cancelled() or stopping.exception():
            stopping.cancel()
            patches.disconnect(client)


def connection_options(settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": settings.kafka.split(","),
        "client_id": settings.app_id,
        "request_timeout_ms": REQUEST_TIMEOUT_S * 1000,
        "security_protocol": settings.kafka_security,
    }
    if settings.kafka_security.endswith("SSL"):
        options["ssl_context"] = _tls_context(settings)
    if settings.kafka_security.startswith("SASL") and settings.kafka_sasl_mechanism == "OAUTHBEARER":
        options["sasl_mechanism"] = "OAUTHBEARER"
        options["sasl_oauth_token_provider"] = token_provider(settings)
    elif settings.kafka_security.startswith("SASL"):
        if not (settings.kafka_username and settings.kafka_password):
            raise UserError("SASL needs ADFLOW_KAFKA_USERNAME and ADFLOW_KAFKA_PASSWORD")
        options["sasl_mechanism"] = settings.kafka_sasl_mechanism
        options["sasl_plain_username"] = settings.kafka_username
        options["sasl_plain_password"] = settings.kafka_password.get_secret_value()
    return options


def _tls_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = client_context(settings.kafka_ca_file)
        if settings.kafka_cert_file:
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file)
    except OSError as error:
        raise UserError(
            f"cannot load the TLS files for Kafka ({error}); check ADFLOW_KAFKA_CA_FILE, "
            "ADFLOW_KAFKA_CERT_FILE and ADFLOW_KAFKA_KEY_FILE"
        ) from None
    return context
