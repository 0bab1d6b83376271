"""One HTTP request for a JSON object, as a schema registry and an OAuth token server take them."""

import asyncio
import json
import ssl
from base64 import b64encode
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib import request
from urllib.parse import urlsplit

from adflow.errors import UnavailableError

_TIMEOUT_S = 5
_MAX_ANSWER_BYTES = 8 * 2**20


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
