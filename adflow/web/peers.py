"""Requests from this worker to the others. They carry its key, and never a token."""

import json
from io import BytesIO
from typing import Any

import aiohttp
import orjson
from aiohttp import web

from adflow.engine.access.tokens import CALLER_HEADER, WORKER_KEY_HEADER
from adflow.engine.queries.paging import LEFT_OUT_HEADER
from adflow.errors import UnavailableError, UserError
from adflow.web.roles import Caller

LOCAL_QUERY_PATH = "/internal/probe"
STATUS_PATH = "/internal/status"
NOT_A_WORKER = "Only the workers of this app may use this route"

_CONNECT_TIMEOUT_S = 3
_PASSED_HEADERS = (
    "Cache-Control",
    "Change-Token",
    "Content-Disposition",
    "Content-Type",
    "Retry-After",
    LEFT_OUT_HEADER,
)


class Peers:
    def __init__(self, key: str) -> None:
        self._key = key
        self._session: aiohttp.ClientSession | None = None

    async def post(self, url: str, path: str, body: Any, timeout_s: float) -> Any:
        """The peer's answer. Raises UserError for its 400, and UnavailableError for any other failure."""
        try:
            async with await self._request("POST", url, path, orjson.dumps(body), timeout_s) as response:
                answer = await response.json(loads=orjson.loads)
        except TimeoutError:
            raise UnavailableError(f"The worker at {url} did not answer in time; try again") from None
        except (aiohttp.ClientError, ValueError):
            raise _unreachable(url) from None
        if response.status == 200:
            return answer
        if response.status == 400:
            raise UserError(answer["error"])
        if response.status == 403 and answer.get("error") == NOT_A_WORKER:
            raise UnavailableError(f"The worker at {url} is not yet in the same group as this one; try again")
        raise UnavailableError(f"The worker at {url} says: {answer.get('error', response.reason)}")

    async def pass_on(
        self, url: str, request: web.Request, body: bytes, caller: Caller
    ) -> web.StreamResponse:
        """Have another worker answer a caller that this one has let in."""
        try:
            answer = await self._request(request.method, url, request.rel_url.raw_path_qs, body, None, caller)
        except aiohttp.ClientError:
            raise _unreachable(url) from None
        async with answer:
            headers = {name: answer.headers[name] for name in _PASSED_HEADERS if name in answer.headers}
            response = web.StreamResponse(status=answer.status, headers=headers)
            try:
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
            except (aiohttp.ClientError, ConnectionError):
                # An answer that was broken off must not reach the caller as a whole one.
                if request.transport:
                    request.transport.close()
        return response

    async def _request(
        self,
        method: str,
        url: str,
        path: str,
        body: bytes,
        timeout_s: float | None,
        caller: Caller | None = None,
    ) -> aiohttp.ClientResponse:
        # The session is made on first use, since it belongs to the web server's loop.
        self._session = self._session or aiohttp.ClientSession(headers={WORKER_KEY_HEADER: self._key})
        return await self._session.request(
            method,
            url.rstrip("/") + path,
            data=BytesIO(body),
            headers={CALLER_HEADER: json.dumps(caller)} if caller else None,
            timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
            allow_redirects=False,
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None


def _unreachable(url: str) -> UnavailableError:
    return UnavailableError(
        f"The worker at {url} cannot be reached; if it is down, its partitions will soon move"
    )
