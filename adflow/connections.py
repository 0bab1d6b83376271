"""What the clients of servers share: trust in certificates, requests for JSON, and OAuth tokens.

Tokens for Kafka and the schema registry come from an OAuth server's client credentials grant.
"""

import asyncio
import json
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib import request
from urllib.parse import quote_plus, urlencode, urlsplit

from adflow.errors import UnavailableError, UserError
from adflow.settings import Settings

_TIMEOUT_S = 5
_MAX_ANSWER_BYTES = 8 * 2**20

# The part of a token's life after which a new one is fetched.
_RENEW_AFTER = 0.75
# Assumed when the server does not say how long a token lives.
_DEFAULT_LIFE_S = 60
# How long a failure is given again without asking, since clients reconnect many times a second.
_RETRY_S = 1
_TOKEN = re.compile(r"[\w.~+/-]+=*", re.ASCII)


def client_context(ca_file: str | Path | None) -> ssl.SSLContext:
    """Trusts the certificates in `ca_file`, or else the system's. Raises OSError for an unreadable file."""
    context = ssl.create_default_context(cafile=ca_file)
    if ca_file:
        # Python 3.13 sets this flag, which refuses the private CAs that MySQL and Strimzi generate.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class Answer(NamedTuple):
    status: int
    # Empty if the body is not a JSON object.
    body: dict[str, Any]


class JsonServer:
    """A server that a setting names. Redirects are not followed, so the login goes nowhere else."""

    def __init__(
        self, kind: str, url: str, setting: str, login: tuple[str, str] | None, tls: ssl.SSLContext
    ) -> None:
        parts = urlsplit(url)
        self._address = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self._setting = setting
        # For messages. It has no login and no query, which could hold secrets.
        self.name = f"the {kind} at {self._address._replace(query='').geturl()}"
        self._headers = {"Accept": "application/json"}
        if login:
            self._headers["Authorization"] = f"Basic {b64encode(':'.join(login).encode()).decode()}"
        self._opener = request.OpenerDirector()
        for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler(context=tls)):
            self._opener.add_handler(handler)

    async def ask(
        self, path: str = "", query: str = "", form: str | None = None, headers: dict[str, str] | None = None
    ) -> Answer:
        """GET a path below the URL, or POST a form. Raises UnavailableError if no answer comes."""
        own = self._address
        url = own._replace(
            path=own.path.rstrip("/") + path if path else own.path,
            query="&".join(filter(None, [own.query, query])),
        )
        asked = request.Request(
            url.geturl(), form.encode() if form else None, self._headers | (headers or {})
        )
        try:
            return await asyncio.wait_for(asyncio.to_thread(self._exchange, asked), 2 * _TIMEOUT_S)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", None) if not isinstance(error, ssl.SSLError) else error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise UnavailableError(
                    f"the certificate of {self.name} is not trusted ({cause.verify_message}); "
                    f"check {self._setting.removesuffix('_TOKEN_URL')}_CA_FILE"
                ) from None
            detail = getattr(cause or error, "strerror", None) or type(cause or error).__name__
            raise UnavailableError(
                f"cannot reach {self.name} ({detail}); start it, or check {self._setting}"
            ) from None

    def _exchange(self, asked: request.Request) -> Answer:
        with self._opener.open(asked, timeout=_TIMEOUT_S) as response:
            text = response.read(_MAX_ANSWER_BYTES)
        try:
            body = json.loads(text)
        except (ValueError, RecursionError):
            body = None
        return Answer(response.status, body if isinstance(body, dict) else {})


class OAuthClient:
    """Keeps one token for all connections. Raises UserError on a bad setting."""

    def __init__(self, settings: Settings, clock_s: Callable[[], float] = time.time) -> None:
        url, client = settings.kafka_oauth_token_url, settings.kafka_oauth_client_id
        if not (url and client and settings.kafka_oauth_client_secret):
            raise UserError(
                "OAuth needs ADFLOW_KAFKA_OAUTH_TOKEN_URL, ADFLOW_KAFKA_OAUTH_CLIENT_ID and "
                "ADFLOW_KAFKA_OAUTH_CLIENT_SECRET"
            )
        try:
            tls = client_context(settings.kafka_oauth_ca_file)
        except OSError as error:
            raise UserError(f"cannot load ADFLOW_KAFKA_OAUTH_CA_FILE ({error})") from None
        # RFC 6749 has both parts form-encoded before they are joined.
        login = quote_plus(client), quote_plus(settings.kafka_oauth_client_secret.get_secret_value())
        self._server = JsonServer("token server", url, "ADFLOW_KAFKA_OAUTH_TOKEN_URL", login, tls)
        wanted = {"scope": settings.kafka_oauth_scope, "audience": settings.kafka_oauth_audience}
        form = {name: value for name, value in wanted.items() if value}
        self._form = urlencode({"grant_type": "client_credentials", **form})
        self._settings = settings
        self._clock_s = clock_s
        self._token = ""
        self._ask_at_s = self._expires_at_s = 0.0
        self._failure = UserError()
        self._fetching: asyncio.Task[None] | None = None

    def latest(self) -> str:
        """The last token that was fetched, at once. If a new one is due, it is fetched in the background."""
        self._renewal()
        return self._token

    async def fetch(self) -> str:
        """A valid token. Raises UserError if the login is refused, and UnavailableError for an outage."""
        # The old token serves while it lasts, so a slow server delays no connection.
        if (renewal := self._renewal()) and self._clock_s() >= self._expires_at_s:
            await asyncio.shield(renewal)
        if self._clock_s() >= self._expires_at_s:
            raise type(self._failure)(str(self._failure))
        return self._token

    def _renewal(self) -> asyncio.Task[None] | None:
        """The task that fetches a new token, started if need be. None if no token is due."""
        if self._clock_s() < self._ask_at_s:
            return None
        task = self._fetching
        if not task or task.done() or task.get_loop() is not asyncio.get_running_loop():
            task = self._fetching = asyncio.create_task(self._renew())
        return task

    async def _renew(self) -> None:
        asked_at_s = self._clock_s()
        try:
            self._token, life_s = await self._ask()
        except UserError as error:
            self._failure, self._ask_at_s = error, self._clock_s() + _RETRY_S
        else:
            self._failure = UnavailableError(f"{self._server.name} gave a token that has already expired")
            self._ask_at_s, self._expires_at_s = asked_at_s + life_s * _RENEW_AFTER, asked_at_s + life_s

    async def _ask(self) -> tuple[str, int]:
        """A new token, and its life in seconds."""
        status, body = await self._server.ask(form=self._form)
        token, life = body.get("access_token"), str(body.get("expires_in")).partition(".")[0]
        if status == 200 and isinstance(token, str) and _TOKEN.fullmatch(token):
            return token, int(life) if re.fullmatch("[0-9]{1,9}", life) else _DEFAULT_LIFE_S
        if status in (400, 401, 403):
            # Only the standard code is shown, since a description may repeat the secret.
            code = re.fullmatch("(invalid|unauthorized|unsupported|access)_[a-z_]+", str(body.get("error")))
            raise UserError(
                f"{self._server.name} refused the login ({code[0] if code else f'HTTP {status}'}); check "
                "ADFLOW_KAFKA_OAUTH_CLIENT_ID, ADFLOW_KAFKA_OAUTH_CLIENT_SECRET, ADFLOW_KAFKA_OAUTH_SCOPE "
                "and ADFLOW_KAFKA_OAUTH_AUDIENCE"
            )
        raise UnavailableError(
            f"{self._server.name} gave no token (HTTP {status}); check ADFLOW_KAFKA_OAUTH_TOKEN_URL"
        )
