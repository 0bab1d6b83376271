"""Any list in a GET route's answer as CSV: `?csv=counts` gives the rows under `counts` from every page.

A route declares nothing for it. Its shape tells which lists there are, and each page is served as its JSON
would be, with the same checks and limits. A download is whole, or else it is refused or visibly broken.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, get_args, get_origin
from zoneinfo import ZoneInfo

import orjson
from aiohttp import web

from adflow.engine.queries.paging import require_same_days
from adflow.engine.queries.parameters import Answer
from adflow.errors import UnavailableError, UserError
from adflow.formats.rejects import quote
from adflow.formats.spreadsheet import csv_header, csv_rows
from adflow.runtime.worker import Worker
from adflow.web.peers import Peers
from adflow.web.route import Route, Shape, serve

_log = logging.getLogger(__name__)

Fetch = Callable[..., Awaitable[Answer]]


async def serve_or_download(
    route: Route, worker: Worker, peers: Peers, request: web.Request
) -> web.StreamResponse:
    if route.method != "GET" or not request.query.get("csv"):
        return await serve(route, worker, peers, request)
    limit = route.parameters.model_json_schema()["properties"].get("limit", {}).get("maximum")

    async def fetch(*, cursor: str | None = None, sorted_: bool = True) -> Answer:
        left_out = {"csv", "cursor", "offset", "limit", *([] if sorted_ else ["sort"])}
        query = [(name, value) for name, value in request.query.items() if name not in left_out]
        query += [(name, value) for name, value in (("limit", limit), ("cursor", cursor)) if value]
        page = await serve(route, worker, peers, request.clone(rel_url=request.rel_url.with_query(query)))
        assert isinstance(page.body, bytes)
        answer: Answer = orjson.loads(page.body)
        return answer

    return await download(request, Listing(route, request.query["csv"]), fetch)


def listings_of(route: Route) -> dict[str, type[Shape]]:
    """The shape of the rows of each list in the answer, by its keys joined with dots."""
    return (
        dict(_lists(route.shape, f"{route.under}." if route.under else "")) if route.method == "GET" else {}
    )


def _lists(shape: type[Shape], prefix: str) -> Iterator[tuple[str, type[Shape]]]:
    shape.model_rebuild()
    for name, field in shape.model_fields.items():
        for kind in _kinds(field.annotation):
            inner = get_args(kind)[0] if get_origin(kind) is list else kind
            if isinstance(inner, type) and issubclass(inner, Shape) and inner is not shape:
                if inner is not kind:
                    yield prefix + name, inner
                yield from _lists(inner, f"{prefix}{name}.")


def _kinds(annotation: Any) -> Sequence[Any]:
    """The type, or the members of an optional one."""
    return get_args(annotation) if type(None) in get_args(annotation) else [annotation]


class Listing:
    """Turns the pages of one list into flat rows."""

    def __init__(self, route: Route, name: str) -> None:
        shapes = listings_of(route)
        if name not in shapes:
            raise UserError(
                f"csv: {quote(name)} is no list of this route; it has {', '.join(shapes) or 'none'}"
            )
        self.name, self._keys, self._fields = name, name.split("."), shapes[name].model_fields
        self._amounts = {key for key, field in self._fields.items() if Decimal in _kinds(field.annotation)}
        # A click's cost is one of its further fields, which no shape declares.
        self._amounts.add("cost")

    def rows(self, page: Answer) -> list[Answer]:
        zone = ZoneInfo(page["timezone"])
        return [dict(self._cells(row, zone)) for row in _descend(page, self._keys, None)]

    def columns(self, rows: Sequence[Answer]) -> list[str]:
        required = [name for name, field in self._fields.items() if field.is_required()]
        return list(dict.fromkeys(name for row in rows for name in row)) or required

    def left_off(self, page: Answer) -> int:
        """How many rows a last page lacks, by its `more` or `more_<key>`."""
        holder = page
        for key in self._keys:
            if more := holder.get(f"more_{key}") or holder.get("more"):
                return int(more)
            if not isinstance(inner := holder.get(key), dict):
                break
            holder = inner
        return 0

    def _cells(self, row: Answer, zone: ZoneInfo) -> Iterator[tuple[str, Any]]:
        for name, value in row.items():
            if name.endswith("_ms") and name[:-3] not in row:
                yield name[:-3], value and datetime.fromtimestamp(value // 1000, zone).isoformat()
            yield name, Decimal(value) if name in self._amounts and value is not None else value


def _descend(holder: Answer, keys: Sequence[str], outer: Mapping[str, Any] | None) -> Iterator[Answer]:
    """A row of a list within a list starts with the plain values of the outer row, and its own position."""
    found = holder.get(keys[0]) or []
    if isinstance(found, dict):
        yield from _descend(found, keys[1:], outer)
        return
    for position, row in enumerate(found, 1):
        flat = row if outer is None else {**outer, "position": position, **row}
        if keys[1:]:
            plain = {name: value for name, value in flat.items() if not isinstance(value, list | dict)}
            yield from _descend(row, keys[1:], plain)
        else:
            yield flat


async def download(request: web.Request, listing: Listing, fetch: Fetch) -> web.StreamResponse:
    first = await fetch()
    if listing.left_off(first) and request.query.get("sort"):
        # Rows that are sorted by a number move between pages. In the order of their keys none is missed.
        first = await fetch(sorted_=False)
    if (more := listing.left_off(first)) and not first.get("next"):
        raise UserError(f"csv: {more:,} rows would be left out of {listing.name}; ask for fewer")
    if first.get("state", "done") != "done":
        raise UserError(f"csv: the task is {first['state']}, so it has no rows")
    # A search may take several pages to find its first row, which gives the columns.
    page = first
    while not (rows := listing.rows(page)) and page.get("next"):
        page = await fetch(cursor=page["next"], sorted_=False)
    columns = listing.columns(rows)
    name = listing.name.replace(".", "-") + ("-without-expired-days" if first.get("expired") else "")
    name += "-without-final-days" if first.get("detail_gone") else ""
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"', "Cache-Control": "no-store"}
    response = web.StreamResponse(headers={**headers, "Content-Type": "text/csv; charset=utf-8"})
    await response.prepare(request)
    try:
        await response.write(csv_header(columns) + csv_rows(rows, columns))
        while page.get("next"):
            page = await fetch(cursor=page["next"], sorted_=False)
            rows = listing.rows(page)
            require_same_days(first, page)
            if rows and not set(listing.columns(rows)) <= set(columns):
                raise UserError("the columns changed while the rows were listed")
            await response.write(csv_rows(rows, columns))
    except Exception as error:
        await _break_off(request, response, error)
    return response


async def _break_off(request: web.Request, response: web.StreamResponse, error: Exception) -> None:
    """The status has been sent. So say it in a last row, and hang up before the body's end."""
    if request.transport is None or request.transport.is_closing():
        return
    cause = str(error)
    if not isinstance(error, UserError | UnavailableError | web.HTTPError):
        _log.error("Failed to finish a download of %s", request.rel_url.raw_path, exc_info=error)
        cause = "the worker failed; its log has the cause"
    transport = request.transport
    await response.write(csv_rows([{"row": f"INCOMPLETE, so download it again: {cause}"}], ["row"]))
    transport.close()
