"""Connects to Redis, and puts its errors in words."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis import exceptions
from redis.asyncio import Redis

from adflow.errors import UnavailableError, UserError
from adflow.outputs.sink import TIMEOUT_S
from adflow.settings import Settings

_CLOSE_TIMEOUT_S = 1


@asynccontextmanager
async def connect_redis(settings: Settings) -> AsyncIterator[Any]:
    """A client that has answered, and gives text. A Redis error in the block becomes a UserError."""
    assert settings.redis_url
    url = settings.redis_url.get_secret_value()
    # A named CA is trusted as in `adflow.tls`, though redis-py makes its own context.
    has_ca = "ssl_ca_certs" in parse_qs(urlsplit(url).query)
    tls: dict[str, Any] = {"ssl_exclude_verify_flags": [ssl.VERIFY_X509_STRICT]} if has_ca else {}
    try:
        client: Any = Redis.from_url(
            url,
            decode_responses=True,
            encoding_errors="backslashreplace",
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            **tls,
        )
        client.connection_pool.make_connection()  # opens nothing, but refuses an unknown option
    except (TypeError, ValueError, exceptions.RedisError):
        raise UserError(
            "ADFLOW_REDIS_URL has an option that Redis does not take; TLS is rediss://host:port/0, "
            "with ?ssl_ca_certs=FILE, ssl_certfile=FILE and ssl_keyfile=FILE as needed"
        ) from None
    try:
        await client.ping()
        yield client
    except exceptions.RedisError as error:
        raise _explain(url, error) from None
    finally:
        with suppress(exceptions.RedisError, OSError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await client.aclose()


def _explain(url: str, error: exceptions.RedisError) -> UserError:
    parts = urlsplit(url)
    server = f"Redis at {parts.netloc.rpartition('@')[2] or parts.path}"
    if isinstance(error, exceptions.AuthenticationError):
        return UserError(f"{server} refused the login; check the user and password in ADFLOW_REDIS_URL")
    if isinstance(error, exceptions.ConnectionError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return UserError(
            f"the certificate of {server} is not trusted for that address ({_tls_cause(error)}); "
            "add ?ssl_ca_certs=FILE to ADFLOW_REDIS_URL, and use a host name that the certificate has"
        )
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        return UnavailableError(
            f"cannot reach {server}; start it, or check ADFLOW_REDIS_URL (rediss:// and its files for TLS)"
        )
    if "WRONGTYPE" in str(error):
        fix = "run `adflow resync`, or set ADFLOW_REDIS_PREFIX if the key is another program's"
    elif isinstance(error, exceptions.ClusterCrossSlotError | exceptions.AskError):
        fix = "it is a Redis Cluster, which adflow does not support; use a single primary"
    else:
        fix = "adflow needs a primary with free memory, and the right to run scripts on its keys"
    return UserError(f"{server} refused a command ({error}); {fix}")


def _tls_cause(error: Exception) -> str:
    return str(getattr(error.__context__, "verify_message", "it could not be verified"))
