"""Any list in a GET route's answer as a file: `?csv=counts` or `?parquet=counts` gives all its rows.

A route declares nothing for it. Its shape tells which lists there are, and each page is served as its JSON
would be, with the same checks and limits. A download is whole, or else it is refused or visibly broken.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal
from importlib import import_module
from io import BytesIO
from typing import Any, get_args, get_origin
from zoneinfo import ZoneInfo

import orjson
from aiohttp import web

from adflow.engine.days.dates import name_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import INCOMPLETE, LEFT_OUT_HEADER, require_same_days
from adflow.engine.queries.parameters import Answer, is_time
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.formats.spreadsheet import csv_header, csv_rows
from adflow.lazy import pl
from adflow.web.cluster import WorkerCluster, through_json
from adflow.web.responses import read_query_string, unless_abandoned
from adflow.web.route import EXPORTS, NAMERS, ConcurrencyLimit, Route, Shape

_log = logging.getLogger(__name__)

Fetch = Callable[..., Awaitable[Answer]]


_RUNNING_EXPORTS = ConcurrencyLimit("exports", running=2, waiting=8, scans=True)
_ROW_GROUP_ROWS = 60_000
# A column with more distinct text than this is written plainly. Giving up early halves the time for ids.
_DICTIONARY_BYTES = 1 << 16
# Each thread that has written Parquet keeps its memory, so there is only one.
_PARQUET_THREAD = ThreadPoolExecutor(1, "adflow-parquet")
_CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "parquet": "application/vnd.apache.parquet"}
_OF_DOWNLOADS = (*_CONTENT_TYPES, "where", "cursor", "offset", "limit")
# The types of the columns that a row may have though its shape does not declare them.
_UNDECLARED: dict[str, Any] = {"final": bool, "position": int, "cost": Decimal}


async def serve_download(route: Route, cluster: WorkerCluster, request: web.Request) -> web.StreamResponse:
    (suffix, name), *others = [
        (suffix, name) for suffix in _CONTENT_TYPES if (name := request.query.get(suffix))
    ]
    if others:
        raise UserError("csv: give either csv or parquet")
    where = request.query.getall("where", [])
    if suffix == "parquet" and not where and (export := EXPORTS.get((route.path, name))):
        async with _RUNNING_EXPORTS.slot():
            about = await export.answer(cluster, read_query_string(request, export, _OF_DOWNLOADS))
            return await _send(request, name, suffix, about, _parquet(about["frames"]))
    limit = route.parameters.model_json_schema()["properties"].get("limit", {}).get("maximum")

    async def fetch(*, cursor: str | None = None, sorted_: bool = True) -> Answer:
        given = read_query_string(request, route, [*_OF_DOWNLOADS, *([] if sorted_ else ["sort"])])
        given |= {name: value for name, value in (("limit", limit), ("cursor", cursor)) if value}
        page: Answer = through_json(
            cluster.stamp(await unless_abandoned(request, route.answer(cluster, given)))
        )
        return page

    return await download(request, Listing(route, name, where, cluster), fetch)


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
    """Turns the pages of one list into flat rows. Each of `where` is COLUMN:VALUE, which a row must have."""

    def __init__(
        self, route: Route, name: str, where: Sequence[str] = (), cluster: Cluster | None = None
    ) -> None:
        self._where, self._cluster = [each.partition(":")[::2] for each in where], cluster
        shapes = listings_of(route)
        if name not in shapes:
            raise UserError(
                f"csv: {quote(name)} is no list of this route; it has {', '.join(shapes) or 'none'}"
            )
        self.name, self._keys, self._fields = name, name.split("."), shapes[name].model_fields
        self.is_on_every_page = shapes[name].is_on_every_page
        self._kinds = {key: [kind] for key, kind in _UNDECLARED.items()}
        self._kinds |= {key: list(_kinds(field.annotation)) for key, field in self._fields.items()}
        self._amounts = {key for key, kinds in self._kinds.items() if Decimal in kinds}

    async def rows(self, page: Answer) -> list[Answer]:
        """With the names that a screen shows beside ids, and with the page's `final` unless they have one."""
        zone, rows = ZoneInfo(page["timezone"]), list(_descend(page, self._keys, None))
        for column, value in self._where:
            if rows and column not in rows[0]:
                raise UserError(f"where: {quote(column)} is not one of {', '.join(rows[0])}")
            rows = [row for row in rows if _is_spelled(row.get(column), value)]
        days = [row["day"] for row in page["days"]] if "expired" in page and "days" in page else []
        for column, read_names in NAMERS.items():
            if self._cluster and rows and column in rows[0] and "name" not in rows[0]:
                names = await read_names(self._cluster, list({row[column] for row in rows} - {None}), days)
                rows = [row | {"name": names.get(row[column])} for row in rows]
        if "final" in page and rows and "final" not in rows[0]:
            rows = [row | {"final": page["final"]} for row in rows]
        return await asyncio.to_thread(lambda: [dict(self._cells(row, zone)) for row in rows])

    def frame(self, rows: Sequence[Answer], columns: Sequence[str]) -> pl.DataFrame:
        """A column has the type that its shape declares, or else is text."""
        types: dict[Any, Any] = {
            int: pl.Int64,
            float: pl.Float64,
            bool: pl.Boolean,
            Decimal: pl.Decimal(38, 6),
            date: pl.Date,
            datetime: pl.Datetime("ms", "UTC"),
        }
        found = []
        for name in columns:
            kind = next((kind for kind in self._kinds.get(name, ()) if kind in types), None)
            values = [row.get(name) for row in rows]
            if kind in (date, datetime):
                values = [value and kind.fromisoformat(value) for value in values]
            elif kind is None:
                values = [v if v is None or type(v) is str else orjson.dumps(v, str).decode() for v in values]
            found.append(pl.Series(name, values, types.get(kind, pl.String)))
        return pl.DataFrame(found)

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
            if is_time(name) and name[:-3] not in row:
                yield name[:-3], value and datetime.fromtimestamp(value // 1000, zone).isoformat()
            yield name, Decimal(value) if name in self._amounts and value is not None else value


def _is_spelled(cell: Any, text: str) -> bool:
    """As the file has it: a null is empty, and a boolean is true or false."""
    if isinstance(cell, bool):
        return str(cell).lower() == text.lower()
    return ("" if cell is None else str(cell)) == text


def _descend(holder: Answer, keys: Sequence[str], outer: Mapping[str, Any] | None) -> Iterator[Answer]:
    """A row of a list within a list starts with what names the outer row, not with that row's figures."""
    found = holder.get(keys[0]) or []
    if isinstance(found, dict):
        yield from _descend(found, keys[1:], outer)
        return
    for position, row in enumerate(found, 1):
        flat = row if outer is None else {**outer, "position": position, **row}
        if keys[1:]:
            names = {name: value for name, value in flat.items() if isinstance(value, str | bool)}
            yield from _descend(row, keys[1:], names)
        else:
            yield flat


async def download(request: web.Request, listing: Listing, fetch: Fetch) -> web.StreamResponse:
    first = await fetch()
    if listing.is_on_every_page:
        first |= {"next": None, "more": 0}
    if listing.left_off(first) and request.query.get("sort"):
        # Rows that are sorted by a number move between pages. In the order of their keys none is missed.
        first = await fetch(sorted_=False)
    if (more := listing.left_off(first)) and not first.get("next"):
        raise UserError(f"csv: {more:,} rows would be left out of {listing.name}; ask for fewer")
    if first.get("state", "done") != "done":
        raise UserError(f"csv: the task is {first['state']}, so it has no rows")
    # A search may take several pages to find its first row, which gives the columns.
    page = first
    while not (rows := await listing.rows(page)) and page.get("next"):
        page = await fetch(cursor=page["next"], sorted_=False)
    columns = listing.columns(rows)

    async def pages(page: Answer) -> AsyncIterator[list[Answer]]:
        yield rows
        while page.get("next"):
            page = await fetch(cursor=page["next"], sorted_=False)
            require_same_days(first, page)
            if (further := await listing.rows(page)) and not set(listing.columns(further)) <= set(columns):
                raise UserError("the columns changed while the rows were listed")
            yield further

    async def lines() -> AsyncIterator[bytes]:
        yield csv_header(columns)
        async for some in pages(page):
            yield await asyncio.to_thread(csv_rows, some, columns)

    if request.query.get("parquet"):
        frames = (await asyncio.to_thread(listing.frame, some, columns) async for some in pages(page))
        return await _send(request, listing.name, "parquet", first, _parquet(frames))
    return await _send(request, listing.name, "csv", first, lines())


async def _parquet(frames: AsyncIterator[pl.DataFrame]) -> AsyncIterator[bytes]:
    """The frames, of which there must be one, as one file. Each is written while the next is being read."""
    file, writer = _Outflow(), None

    def write(frames: list[pl.DataFrame], is_last: bool) -> bytes:
        nonlocal writer
        table = pl.concat(frames).to_arrow()
        writer = writer or import_module("pyarrow.parquet").ParquetWriter(
            file,
            table.schema,
            compression="zstd",
            compression_level=1,
            dictionary_pagesize_limit=_DICTIONARY_BYTES,
            write_statistics=[name for name, kind in frames[0].schema.items() if kind != pl.String],
        )
        writer.write_table(table)
        if is_last:
            # Only now does the file get the footer without which no program reads it.
            writer.close()
        return file.drain()

    waiting: list[pl.DataFrame] = []
    writing = None
    async for frame in frames:
        if sum(map(len, waiting)) >= _ROW_GROUP_ROWS:
            yield await writing if writing else b""
            writing, waiting = asyncio.wrap_future(_PARQUET_THREAD.submit(write, waiting, False)), []
        waiting.append(frame)
    yield await writing if writing else b""
    yield await asyncio.wrap_future(_PARQUET_THREAD.submit(write, waiting, True))


class _Outflow(BytesIO):
    """A file whose bytes are taken away as they come."""

    def drain(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


async def _send(
    request: web.Request, name: str, suffix: str, about: Answer, body: AsyncIterator[bytes]
) -> web.StreamResponse:
    """The file's name and a header say which days it lacks."""
    name = name.replace(".", "-") + ("-without-expired-days" if about.get("expired") else "")
    name += "-without-final-days" if about.get("detail_gone") else ""
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.{suffix}"',
        "Content-Type": _CONTENT_TYPES[suffix],
        "Cache-Control": "no-store",
    }
    if left_out := sorted([*(about.get("expired") or ()), *(about.get("detail_gone") or ())]):
        headers[LEFT_OUT_HEADER] = name_days(left_out)
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)

    async def write_all() -> None:
        async for data in body:
            await response.write(data)

    try:
        await unless_abandoned(request, write_all())
    except Exception as error:
        await _break_off(request, response, error)
    return response


async def _break_off(request: web.Request, response: web.StreamResponse, error: Exception) -> None:
    """The status has been sent. So say it in a last row, and hang up before the body's end."""
    if request.transport is None or request.transport.is_closing():
        return
    cause = str(error)
    if not isinstance(error, UserError | web.HTTPError):
        _log.error("Failed to finish a download of %s", request.rel_url.raw_path, exc_info=error)
        cause = "the worker failed; its log has the cause"
    transport = request.transport
    await response.write(csv_rows([{"row": INCOMPLETE + cause}], ["row"]))
    transport.close()
