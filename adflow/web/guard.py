"""Decides who may ask.

With ADFLOW_API_TOKEN, a caller needs that token, or a named one whose role is enough for the route. With
none, programs on this machine may ask, but not another site's page. A route with no role is for workers,
which show their key instead of a token.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from hmac import compare_digest
from ipaddress import ip_address
from time import monotonic, time

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from rocksdict import DbClosedError

from adflow.engine.access.tokens import (
    ANYONE,
    CALLER_HEADER,
    SHARED_TOKEN,
    TOKENS,
    WORKER_KEY_HEADER,
    Caller,
    Role,
    hash_token,
    tokens_part,
)
from adflow.errors import UnavailableError, UserError
from adflow.runtime.worker import Worker
from adflow.settings import Settings
from adflow.web.cluster import NOT_A_WORKER, Peers, WorkerCluster

# Every named token starts with this, so any other text is refused without a look at the table.
TOKEN_PREFIX = "adflow_"

_READ_EVERY_S = 1
# A copy lets a caller in for this long, so a revoked token stops working within that time.
_TRUSTED_S = 5
# Monitoring matters most while partitions move or Kafka is away, which is when the tokens cannot be read.
_TRUSTED_FOR_MONITORING_S = 3600
_SAVE_EVERY_S = 60
_FILE_NAME = "token-hashes.json"

# The key of a request under which its handler finds the Caller.
CALLER = web.RequestKey("caller", Caller)

_WORKER = Caller("a worker", "metrics")

# These describe the workers, hold no user's data and need no partition.
MONITORING_PATHS = ("/metrics", "/api/status", "/api/caller", "/api/app")


class KnownTokens:
    """A worker's copy of the named tokens, which it reads from partition 0 every second.

    The copy is also saved in the data folder, so that a worker can be monitored while it starts again.
    """

    def __init__(self, worker: Worker, peers: Peers) -> None:
        self._worker = worker
        self._peers = peers
        self._by_hash: dict[str, Caller] = {}
        # When the last reading began, and when the last one that succeeded did.
        self._tried_at = self._read_at = -math.inf
        self._failure = ""
        self._saved: tuple[dict[str, Caller], float] = ({}, -math.inf)
        self._one_reader = asyncio.Lock()

    async def find(self, token: str, *, is_monitoring: bool) -> Caller | None:
        """None for a token that is not in force. Raises UnavailableError if the worker cannot know."""
        if not token.startswith(TOKEN_PREFIX):
            return None
        hash_, asked_at = hash_token(token), monotonic()
        trusted_s = _TRUSTED_FOR_MONITORING_S if is_monitoring else _TRUSTED_S
        if hash_ not in self._by_hash or asked_at - self._read_at > trusted_s:
            await self._read()
            if self._read_at < asked_at:
                raise UnavailableError(f"Named tokens cannot be checked now: {self._failure}")
        return self._by_hash.get(hash_)

    async def keep_fresh(self, web_app: web.Application) -> AsyncIterator[None]:
        """For the application's `cleanup_ctx`."""
        self._load()
        task = asyncio.create_task(self._read_for_ever())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def _read_for_ever(self) -> None:
        while True:
            await self._read()
            await asyncio.sleep(_READ_EVERY_S)

    async def _read(self) -> None:
        """Callers who wait at the same time share one reading, so wrong tokens cannot multiply the work."""
        asked_at = monotonic()
        async with self._one_reader:
            if self._tried_at >= asked_at:
                return
            began_at = monotonic()
            try:
                self._by_hash, self._read_at = await self._fetch(), began_at
            except (UserError, DbClosedError) as error:
                self._failure = str(error)
            else:
                self._save()
            self._tried_at = began_at

    async def _fetch(self) -> dict[str, Caller]:
        # A worker that has lost Kafka may still hold partition 0, while its next owner revokes a token.
        if (problem := self._worker.problem("ready")) and self._worker.status()["phase"] == "running":
            raise UnavailableError(problem)
        tokens = await WorkerCluster(self._worker, self._peers, scans=False).ask(0, tokens_part)
        return {token["hash"]: Caller(token["name"], token["role"]) for token in tokens}

    def _save(self) -> None:
        saved, saved_at = self._saved
        if saved != self._by_hash or monotonic() - saved_at > _SAVE_EVERY_S:
            self._saved = self._by_hash, monotonic()
            with suppress(OSError):  # Without the file, monitoring only waits for partition 0.
                (self._worker.folder / _FILE_NAME).write_bytes(orjson.dumps(self._by_hash, default=tuple))

    def _load(self) -> None:
        """However young the file is, it serves only monitoring."""
        path = self._worker.folder / _FILE_NAME
        with suppress(OSError, ValueError):
            self._by_hash = {hash_: Caller(*row) for hash_, row in orjson.loads(path.read_bytes()).items()}
            self._read_at = monotonic() - _TRUSTED_S - max(0, time() - path.stat().st_mtime)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_bind(settings: Settings, bind: str) -> None:
    if not settings.api_token and not is_loopback(bind):
        raise UserError(
            f"The web server would listen on {bind or 'every address'} with no token: "
            "set ADFLOW_API_TOKEN to the same secret on every worker, or use --web-bind 127.0.0.1"
        )


class Guard:
    def __init__(self, worker: Worker, named_tokens: KnownTokens) -> None:
        self._worker = worker
        self._shared_token = worker.settings.api_token
        self._named_tokens = named_tokens
        # Anyone may use the routes that hold no data: the health probes and the dashboard's files.
        self.public: set[web.AbstractResource | None] = set()
        # The least role of each route, by its method and resource.
        self._roles: dict[tuple[str, web.AbstractResource | None], Role] = {}

    def allow(self, route: web.AbstractRoute, role: Role) -> None:
        self._roles[route.method, route.resource] = role

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.route.resource not in self.public:
            request[CALLER] = await self._identify(request)
            # A request that matches no route gets its 404 or 405.
            if request.match_info.http_exception is None:
                self._authorize(request, request[CALLER])
        return await handler(request)

    async def _identify(self, request: web.Request) -> Caller:
        """A token or a key also stops other sites' pages, since a browser never adds one by itself."""
        if not self._shared_token:
            _require_local_caller(request)
        if WORKER_KEY_HEADER in request.headers:
            if not self._worker.keys.is_of_a_member(request.headers[WORKER_KEY_HEADER]):
                raise web.HTTPForbidden(text=NOT_A_WORKER)
            named = request.headers.get(CALLER_HEADER)
            return Caller(*json.loads(named)) if named else _WORKER
        if not self._shared_token:
            return ANYONE
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        token = given.strip() if scheme.lower() == "bearer" else ""
        shared_token = self._shared_token.get_secret_value()
        if compare_digest(token.encode(errors="surrogateescape"), shared_token.encode()):
            return SHARED_TOKEN
        if caller := await self._named_tokens.find(token, is_monitoring=request.path in MONITORING_PATHS):
            return caller
        raise web.HTTPUnauthorized(
            text=f"The token is {'wrong or revoked' if given else 'missing'}: send a named token, "
            "or the worker's ADFLOW_API_TOKEN, in the header Authorization: Bearer TOKEN",
            headers={"WWW-Authenticate": "Bearer"},
        )

    def _authorize(self, request: web.Request, caller: Caller) -> None:
        method = "GET" if request.method == "HEAD" else request.method
        role = self._roles.get((method, request.match_info.route.resource))
        if role and request.path.startswith("/api/tables/") and request.match_info["name"] == TOKENS.name:
            role = "operate"
        if role is None:
            if caller is not _WORKER:
                raise web.HTTPForbidden(text=NOT_A_WORKER)
        elif not caller.may(role):
            raise web.HTTPForbidden(
                text=f"This needs the role {role}, and the token {caller.name} has the role {caller.role}"
            )


def _require_local_caller(request: web.Request) -> None:
    # Another site can point its own name at this machine, but the browser then sends that name.
    name, colon, port = request.host.rpartition(":")
    if not is_loopback((name if colon and port.isdecimal() else request.host).strip("[]")):
        raise web.HTTPForbidden(
            text="With no token, this worker answers only as localhost or 127.0.0.1: "
            "use that name, or set ADFLOW_API_TOKEN"
        )
    # Browsers set both headers and pages cannot. Other programs send neither.
    own_origin = f"{request.scheme}://{request.host}"
    site = request.headers.get("Sec-Fetch-Site", "none")
    if request.headers.get("Origin", own_origin) != own_origin or site not in ("none", "same-origin"):
        raise web.HTTPForbidden(text="Requests from another site's page are refused")
