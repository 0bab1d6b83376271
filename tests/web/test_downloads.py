"""A download over real HTTP, from pages that the test gives."""

import asyncio
from contextlib import asynccontextmanager
from decimal import Decimal
from http.client import IncompleteRead
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import polars as pl
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from adflow.cli.client import Client
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.api.shared import DayTotals
from adflow.settings import Settings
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
    days: list[DayTotals]


@asynccontextmanager
async def serving(pages, asked):
    pages = iter(pages)

    async def fetch(**how):
        asked.append(how)
        if isinstance(page := next(pages), Exception):
            raise page
        return {"timezone": "Asia/Shanghai", **page}

    async def handler(request):
        name, where = request.query.get("csv") or request.query["parquet"], request.query.getall("where", [])
        return await download(request, Listing(Route("GET", "/", "", fetch, Orders), name, where), fetch)

    app = web.Application(middlewares=[errors_as_json])
    app.router.add_get("/", handler)
    async with TestServer(app) as server:
        yield str(server.make_url("/"))


async def fetch_csv(pages, query="csv=orders"):
    """Gives the file's lines, and how each page was asked for."""
    async with serving(pages, asked := []) as url:
        body = await asyncio.to_thread(lambda: build_opener(ProxyHandler({})).open(f"{url}?{query}").read())
    return body.decode().split("\r\n")[:-1], asked


async def save_parquet(pages, file):
    async with serving(pages, []) as url:
        client = Client(Settings(_env_file=None, url=url))
        return await asyncio.to_thread(client.download, file, "/", parquet="orders.lines")


def page(name, **more):
    return {"orders": [{"name": name}], **more}


async def test_every_page_comes_with_text_as_text_and_amounts_as_numbers():
    lines = [{"ad": "=A1", "amount": "0.100000"}, {"ad": "007", "amount": None}]
    pages = [
        {"orders": [{"name": name, "at_ms": 1000, "lines": lines}], "next": name} for name in ("甲", None)
    ]
    found, asked = await fetch_csv(pages, "csv=orders.lines")
    assert found[:3] == [
        '\ufeff"name","position","ad","amount"',
        '"甲",1,"\'=A1",0.100000',
        '"甲",2,"\t007",""',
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


async def test_one_outer_rows_lines_come_without_its_figures_and_say_whether_they_are_final():
    orders = [{"name": name, "total": 9, "lines": [{"ad": name, "amount": "1.50"}]} for name in "ab"]
    found, _ = await fetch_csv([{"orders": orders, "final": False}], "csv=orders.lines&where=name:b")
    assert found == ['\ufeff"name","position","ad","amount","final"', '"b",1,"b",1.50,"false"']


async def test_only_a_time_gains_a_column_that_people_can_read():
    order = {"name": "a", "at_ms": 1000, "x_dwell_ms": "250", "per_ms": 60_000}
    found, _ = await fetch_csv([{"orders": [order]}])
    assert found == [
        '\ufeff"name","at","at_ms","x_dwell_ms","per_ms"',
        '"a","1970-01-01T08:00:01+08:00",1000,"250",60000',
    ]


@pytest.mark.parametrize(("where", "name"), [("paid:true", "a"), ("paid:false", "b"), ("note:", "b")])
async def test_where_takes_a_value_as_the_file_spells_it(where, name):
    orders = [{"name": "a", "paid": True, "note": "None"}, {"name": "b", "paid": False, "note": None}]
    found, _ = await fetch_csv([{"orders": orders}], f"csv=orders&where={where}")
    assert [line.split(",")[0] for line in found[1:]] == [f'"{name}"']


async def test_the_days_that_every_page_lists_come_once():
    days = [{"day": "2020-08-15", "gross": 2}]
    found, _ = await fetch_csv([page("a", next="a", days=days), page("b", days=days)], "csv=days")
    assert found[1:] == ['"2020-08-15",2']


async def test_a_cost_is_a_decimal_in_parquet_though_no_shape_declares_it(tmp_path):
    lines = [{"ad": "1", "amount": None, "cost": cost} for cost in ("0.18", None)]
    await save_parquet([{"orders": [{"name": "a", "lines": lines}]}], tmp_path / "lines.parquet")
    assert pl.read_parquet(tmp_path / "lines.parquet")["cost"].to_list() == [Decimal("0.18"), None]


async def test_a_parquet_file_is_typed_and_appears_only_when_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("adflow.web.downloads._ROW_GROUP_ROWS", 1)
    file, about = tmp_path / "lines.parquet", {"expired": ["2020-08-01"]}
    pages = [
        {"orders": [{"name": "a", "lines": [{"ad": "007", "amount": amount}]}], "next": amount, **about}
        for amount in ("0.000001", "2.50", "3.00", None)
    ]
    with pytest.raises(UserError, match=r"no file was written: a worker is down$"):
        await save_parquet([*pages[:3], UnavailableError("a worker is down")], file)
    assert not list(tmp_path.iterdir())
    assert await save_parquet(pages, file) == "2020-08-01"
    assert pl.read_parquet(file).rows() == [
        ("a", 1, "007", amount) for amount in (Decimal("0.000001"), Decimal("2.5"), 3, None)
    ]
