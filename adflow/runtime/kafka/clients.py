"""Every Kafka client that adflow opens is made here, so that all share the security settings."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError

from adflow.connections import OAuthClient, client_context
from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka import patches
from adflow.settings import Settings

_TIMEOUT_MS = 3000
_LOGIN_ERRORS = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
)

# Under a broker's default limit of 1 MiB for a batch of records.
MAX_BATCH_BYTES = 950_000
REQUEST_TIMEOUT_S = 15
_CLOSE_TIMEOUT_S = 1


async def diagnose(options: Mapping[str, Any]) -> UserError:
    """Connect once more with a client's `options`. Returns an UnavailableError for a passing cause."""
    brokers, security = options["bootstrap_servers"], options["security_protocol"]
    kafka = f"Kafka at {','.join(brokers)}"
    login = {
        name: value for name, value in options.items() if name.startswith(("security_", "ssl_", "sasl_"))
    }
    if tokens := options.get("sasl_oauth_token_provider"):
        try:
            await tokens.fetch()
        except UserError as error:
            return error
    causes = await asyncio.gather(
        *(_connect(host, port, login) for host, port, _ in collect_hosts(brokers)), return_exceptions=True
    )
    for cause in causes:
        if tokens and isinstance(cause, _LOGIN_ERRORS):
            return UserError(
                f"{kafka} refused the token ({type(cause).__name__}); check that it accepts OAUTHBEARER, "
                "and ADFLOW_KAFKA_OAUTH_SCOPE and ADFLOW_KAFKA_OAUTH_EXTENSIONS"
            )
        if isinstance(cause, _LOGIN_ERRORS):
            return UserError(
                f"{kafka} refused the login ({type(cause).__name__}); check "
                "ADFLOW_KAFKA_USERNAME, ADFLOW_KAFKA_PASSWORD and ADFLOW_KAFKA_SASL_MECHANISM"
            )
        if isinstance(cause, errors.IllegalSaslStateError):
            return UserError(f"{kafka} takes no password on that port; check ADFLOW_KAFKA_SECURITY")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return UserError(
                f"the certificate of {kafka} is not trusted ({cause.verify_message}); "
                "check ADFLOW_KAFKA_CA_FILE, and the host name in ADFLOW_KAFKA"
            )
    # A broker that is stopping or starting hangs up in the same way, so this is worth retrying.
    if any(
        cause is None or isinstance(cause, errors.KafkaError | ssl.SSLError | ConnectionResetError)
        for cause in causes
    ):
        certificate = ", and ADFLOW_KAFKA_CERT_FILE if it asks for one" if security.endswith("SSL") else ""
        return UnavailableError(
            f"cannot reach {kafka} over {security}, as it hangs up; check ADFLOW_KAFKA_SECURITY{certificate}"
        )
    return UnavailableError(
        f"cannot reach {kafka} over {security}; "
        "start it (`adflow up` runs a local one), or check ADFLOW_KAFKA and ADFLOW_KAFKA_SECURITY"
    )


async def _connect(host: str, port: int, login: Mapping[str, Any]) -> None:
    connection = await create_conn(host, port, request_timeout_ms=_TIMEOUT_MS, **login)
    connection.close()


class TokenProvider(OAuthClient, AbstractTokenProvider):  # type: ignore[misc]
    async def token(self) -> str:
        """For aiokafka, which retries a connection only after an error of its own or an OSError."""
        try:
            return await self.fetch()
        except UserError as error:
            raise ConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        text = self._settings.kafka_oauth_extensions or ""
        entries = (entry.strip().partition("=") for entry in re.split("[,，]", text))
        return {name: value for name, _, value in entries if name}


@lru_cache(maxsize=8)
def token_provider(settings: Settings) -> TokenProvider:
    """The provider that all clients with these settings share."""
    return TokenProvider(settings)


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


async def send_again(
    producer: Any, partition: TopicPartition, records: Iterable[tuple[bytes, bytes | None, int]]
) -> None:
    """Write values with their keys and first timestamps, so that their retention does not start again."""
    topic, number = partition
    async with asyncio.timeout(4 * REQUEST_TIMEOUT_S):
        sent = [await producer.send(topic, value, key, number, time_ms) for value, key, time_ms in records]
        await asyncio.gather(*sent)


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
