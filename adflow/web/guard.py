"""Decides who may ask.

With ADFLOW_API_TOKEN, a caller needs that token, or a named one whose role is enough for the route. With
none, programs on this machine may ask, but not another site's page. A route with no role is for workers,
which show their key instead of a token.
"""

import json
from hmac import compare_digest
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler

from adflow.engine.access.tokens import CALLER_HEADER, TOKENS, WORKER_KEY_HEADER
from adflow.errors import UserError
from adflow.runtime.worker import Worker
from adflow.settings import Settings
from adflow.web.known_tokens import KnownTokens
from adflow.web.peers import NOT_A_WORKER
from adflow.web.roles import ANYONE, SHARED_TOKEN, Caller, Role

# The key of a request under which its handler finds the Caller.
CALLER = web.RequestKey("caller", Caller)

_WORKER = Caller("a worker", "metrics")

# These describe the workers, hold no user's data and need no partition.
MONITORING_PATHS = ("/metrics", "/api/status", "/api/caller", "/api/app")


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
