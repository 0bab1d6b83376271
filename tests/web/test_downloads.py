"""A download over real HTTP, from pages that the test gives."""

import asyncio
from decimal import Decimal
from http.client import IncompleteRead
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from adflow.errors import UnavailableError
from adflow.web.downloads import Listing, download
from adflow.web.responses import errors_as_json
from adflow.web.route import Route, Shape


class Line(Shape):
    ad: str
    amount: Decimal | None


class Order(Shape):
    name: str
    lines: list[Line]


class Orders(Shape):
    orders: list[Order]


async def fetch_csv(pages, query="csv=orders"):
    """Gives the file's lines, and how each page was asked for."""
    pages, asked = iter(pages), []

    async def fetch(**how):
        asked.append(how)
        if isinstance(page := next(pages), Exception):
            raise page
        return {"timezone": "Asia/Shanghai", **page}

    async def handler(request):
        return await download(
            request, Listing(Route("GET", "/", "", fetch, Orders), request.query["csv"]), fetch
        )

    app = web.Application(middlewares=[errors_as_json])
    app.router.add_get("/", handler)
    async with TestServer(app) as server:
        url = f"{server.make_url('/')}?{query}"
        body = await asyncio.to_thread(lambda: build_opener(ProxyHandler({})).open(url).read())
    return body.decode().split("\r\n")[:-1], asked


def page(name, **more):
    return {"orders": [{"name": name}], **more}


async def test_every_page_comes_with_text_as_text_and_amounts_as_numbers():
    lines = [{"ad": "=A1", "amount": "0.100000"}, {"ad": "007", "amount": None}]
    pages = [
        {"orders": [{"name": name, "at_ms": 1000, "lines": lines}], "next": name} for name in ("甲", None)
    ]
    found, asked = await fetch_csv(pages, "csv=orders.lines")
    assert found[:3] == [
        '\ufeff"name","at","at_ms","position","ad","amount"',
        '"甲","1970-01-01T08:00:01+08:00",1000,1,"\'=A1",0.100000',
        '"甲","1970-01-01T08:00:01+08:00",1000,2,"\t007",""',
    ]
    assert (len(found), asked[1]["cursor"]) == (5, "甲")


async def test_a_sorted_list_of_several_pages_comes_in_the_order_of_its_keys():
    pages = [page("b", more=1), page("a", next="a"), page("b")]
    found, asked = await fetch_csv(pages, "csv=orders&sort=-name")
    assert (found[1:], [how.get("sorted_") for how in asked]) == (['"a"', '"b"'], [None, False, False])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (UnavailableError("a worker is down"), b"a worker is down"),
        (page("b", expired=["2020-08-15"]), b"a day expired"),
        ({"orders": [{"name": "b", "other": 1}]}, b"the columns changed"),
    ],
)
async def test_a_download_that_fails_midway_is_broken_off_and_says_so(second, cause):
    with pytest.raises(IncompleteRead) as broken:
        await fetch_csv([page("a", next="a"), second])
    assert b'"INCOMPLETE, so download it again: ' + cause in broken.value.partial


@pytest.mark.parametrize(
    ("first", "query", "message"),
    [
        (page("a", more_orders=3), "csv=orders", "3 rows would be left out"),
        ({}, "csv=x", "orders, orders.lines"),
    ],
)
async def test_a_cut_or_unknown_list_is_refused(first, query, message):
    with pytest.raises(HTTPError, match="400") as refused:
        await fetch_csv([first], query)
    assert message in refused.value.read().decode()
