"""Requests from this worker to the others."""

from io import BytesIO
from typing import Any

import aiohttp
import orjson

from adflow.errors import UnavailableError, UserError
from adflow.settings import Settings

LOCAL_QUERY_PATH = "/internal/probe"
STATUS_PATH = "/internal/status"
WORKER_KEY_HEADER = "Adflow-Worker-Key"
NOT_A_WORKER = "Only the workers of this app may use this route"

_CONNECT_TIMEOUT_S = 3


class Peers:
    def __init__(self, settings: Settings, key: str) -> None:
        token = settings.api_token
        self._headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        self._headers[WORKER_KEY_HEADER] = key
        self._session: aiohttp.ClientSession | None = None

    async def post(self, url: str, path: str, body: Any, timeout_s: float) -> Any:
        """The peer's answer. Raises UserError for its 400, and UnavailableError for any other failure."""
        # The session is made on first use, since it belongs to the web server's loop.
        self._session = self._session or aiohttp.ClientSession(headers=self._headers)
        timeout = aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S)
        try:
            async with self._session.post(
                url.rstrip("/") + path,
                data=BytesIO(orjson.dumps(body)),
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                answer = await response.json(loads=orjson.loads)
        except TimeoutError:
            raise UnavailableError(f"The worker at {url} did not answer in time; try again") from None
        except (aiohttp.ClientError, ValueError):
            raise UnavailableError(
                f"The worker at {url} cannot be reached; if it is down, its partitions will soon move"
            ) from None
        if response.status == 200:
            return answer
        if response.status == 400:
            raise UserError(answer["error"])
        if response.status == 401:
            raise UnavailableError(f"The worker at {url} has another ADFLOW_API_TOKEN; give all the same one")
        if response.status == 403 and answer.get("error") == NOT_A_WORKER:
            raise UnavailableError(f"The worker at {url} is not yet in the same group as this one; try again")
        raise UnavailableError(f"The worker at {url} says: {answer.get('error', response.reason)}")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
