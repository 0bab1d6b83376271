"""This worker's side of what the others ask of it."""

from typing import cast

import orjson
from aiohttp import web

from adflow.errors import UserError
from adflow.runtime.worker import Worker
from adflow.web.cluster import Order, run_here
from adflow.web.responses import json_response, read_body
from adflow.web.status import own_status

# A what-if hands the changes that it found on one shard to the others.
_MAX_ORDER_BYTES = 64 << 20


async def serve_probe(worker: Worker, request: web.Request) -> web.Response:
    try:
        order = orjson.loads(await read_body(request, _MAX_ORDER_BYTES))
    except orjson.JSONDecodeError:
        order = None
    if not isinstance(order, dict) or order.keys() != Order.__required_keys__:
        raise UserError("body: not another worker's order; this route is not part of the API")
    return json_response(await run_here(worker, cast(Order, order)))


async def serve_status(worker: Worker, request: web.Request) -> web.Response:
    return json_response(own_status(worker))
