"""Why a client could not connect to Kafka. aiokafka logs the cause, and raises the same error for all."""

import asyncio
import ssl
from collections.abc import Mapping
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn

from adflow.errors import UnavailableError, UserError

_TIMEOUT_MS = 3000
_LOGIN_ERRORS = (
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
)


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
