"""Decides who may ask.

With a token, anyone who sends it may. With none, programs on this machine may, but not another site's page.
"""

from hmac import compare_digest
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler

from adflow.errors import UserError
from adflow.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, settings: Settings, bind: str) -> None:
        self._token = settings.api_token and settings.api_token.get_secret_value()
        if not self._token and not is_loopback(bind):
            raise UserError(
                f"The web server would listen on {bind or 'every address'} with no token: "
                "set ADFLOW_API_TOKEN to the same secret on every worker, or use --web-bind 127.0.0.1"
            )
        # Anyone may use the routes that hold no data: the health probes and the dashboard's files.
        self.public: set[web.AbstractResource | None] = set()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.route.resource not in self.public:
            if self._token:
                _require_token(request, self._token)
            else:
                _require_local_caller(request)
        return await handler(request)


def _require_token(request: web.Request, token: str) -> None:
    """The token also stops other sites' pages, since a browser never adds this header by itself."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    matches = compare_digest(given.strip().encode(errors="surrogateescape"), token.encode())
    if scheme.lower() != "bearer" or not matches:
        raise web.HTTPUnauthorized(
            text=f"The token is {'wrong' if given else 'missing'}: "
            "send the worker's ADFLOW_API_TOKEN in the header Authorization: Bearer TOKEN",
            headers={"WWW-Authenticate": "Bearer"},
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
