"""A click's further fields, from topics, files and `adflow feed`."""

import io
import ipaddress
import json
import random
from decimal import Decimal

import fastavro
import orjson
import pytest

from adflow.errors import UserError
from adflow.formats.adviser import describe_sample
from adflow.formats.files import read_file
from adflow.formats.further import as_fed
from adflow.formats.records import Layout
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.formats.samples import LOG_LINE, NOW, T, parse, read, to_bytes
from tests.formats.saving import as_parquet
from tests.formats.test_fuzz import parse_counting

FIVE = {"time": T, "province": "p", "city": "c", "user": "u", "ad": "7"}
ROW = tuple(FIVE.values())
AGENT = "Mozilla/5.0 (X11; Linux) Engine/1 (KHTML, like Gecko)"
FURTHER = {"id": "k1", "ip": "192.0.2.1", "agent": AGENT, "publisher": "s", "cost": "0.5", "x_os": None}
SENT = {"click_id": "k1", "client_ip": "::ffff:192.0.2.1", "ua": AGENT, "site": "s", "price": 0.5, "os": ""}
BY_NAME = "id=click_id,ip=client_ip,agent=ua,publisher=site,cost=price,x_os=os"
BY_POSITION = "time,province,city,user,ad,id,ip,agent,publisher,cost,x_os"
LINE = f'{T},p,c,u,7,k1,::ffff:192.0.2.1,"{AGENT}",s,0.50,'


def value_of(field, cell):
    row = parse(FIVE | {"v": cell}, CLICK, click_fields=f"{field}=v")
    return row if isinstance(row, str) else row[5][field]


@pytest.mark.parametrize(
    ("field", "cases"),
    [
        ("id", [(7, "7"), (" a ", "a"), ("null", None), (None, None), ("a\x01", "bad_id")]),
        ("x_a", [("", None), ("x" * 256, "bad_id"), ("1.2E+11", "ambiguous")]),
        ("ip", [(" 192.0.2.1", "192.0.2.1"), ("::FFFF:c000:201", "192.0.2.1"), ("fe80::1%eth0", "fe80::1")]),
        (
            "ip",
            [(each, None) for each in ("192.0.2.256", "192.0.2.01", "192.0.2.1.80", "a" * 300, 7, [], "\0")],
        ),
        ("agent", [("a\tb\x00\ud800c\n", "a b  c"), ("é" * 1001, "é" * 1000), ({"a": 1}, None), (1.5, None)]),
        ("cost", [(0.1, "0.1"), (1e-6, "0.000001"), (2.0, "2"), (100, "100"), ("0,50", "0.5"), (-0.0, "0")]),
        (
            "cost",
            [(10**9, "1000000000"), (999999999.999999, "999999999.999999"), ("", None), (".5000000", "0.5")],
        ),
        (
            "cost",
            [
                (each, "bad_number")
                for each in (-1, 1e-7, 0.1 + 0.2, 10**9 + 1, "1¢", "5 CPM", True, "1e" + "9" * 30)
            ],
        ),
        ("cost", [("1,234", "ambiguous"), ("Infinity", "bad_number"), ("1e-999999999", "bad_number")]),
    ],
)
def test_each_kind_of_value(field, cases):
    assert [(cell, value_of(field, cell)) for cell, _ in cases] == cases


def test_an_address_is_spelled_as_the_standard_library_does():
    rng = random.Random(1)
    texts = [":".join(rng.choice(["0", "0", "00A1", "ffff"]) for _ in range(8)) for _ in range(3000)]
    rows = read([FIVE | {"ip": text} for text in texts], CLICK, click_fields="ip=ip")[1].rows
    addresses = map(ipaddress.ip_address, texts)
    expected = [each.ipv4_mapped or each for each in addresses]
    assert [row[5]["ip"] for row in rows] == [None if each.is_unspecified else str(each) for each in expected]


def test_only_the_mapping_brings_a_field_in():
    assert parse(FIVE | FURTHER, CLICK) == parse(LINE, CLICK) == ROW
    assert read([LINE], CLICK, header=BY_POSITION.replace(",", " "))[1].rows == [ROW]
    for fields in ("id=click_id", "id=click_id,user=uid"):
        assert parse(FIVE | FURTHER, CLICK, click_fields=fields) == (*ROW, {"id": None})
        assert parse(FIVE | SENT, CLICK, click_fields=fields) == (*ROW, {"id": "k1"})
    logged = parse(LOG_LINE, CLICK, click_format="combined", click_fields="user=ip,ad=request?ad,ip=ip")
    assert logged[3:] == ("192.0.2.1", "7", {"ip": "192.0.2.1"})


@pytest.mark.parametrize(("value", "fields"), [(FIVE | SENT, BY_NAME), (LINE, BY_POSITION)])
def test_ordinary_records_take_the_fast_path(value, fields):
    chunk, left = parse_counting(Layout(CLICK, Settings(click_fields=fields)), [to_bytes(value)] * 30)
    assert (chunk.rows, left) == ([(*ROW, FURTHER)] * 30, [])


def as_avro(record):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 8}
    kinds = dict.fromkeys(record, "string") | {"time": "long", "price": price}
    fields = [{"name": name, "type": kind} for name, kind in kinds.items()]
    file = io.BytesIO()
    fastavro.writer(file, {"type": "record", "name": "Click", "fields": fields}, [record])
    return file.getvalue()


def test_every_kind_of_file_gives_the_same_row(tmp_path, caplog):
    header, exact = ",".join(FIVE | SENT), FIVE | SENT | {"price": Decimal("0.50000000")}
    for content, fields in [
        (f"{header}\n{LINE}\n".encode(), BY_NAME),
        (f"{header}\n{LINE}\n".encode(), BY_POSITION),
        (LINE.encode(), BY_POSITION),
        (to_bytes(FIVE | SENT), BY_NAME),
        (as_parquet([exact]), BY_NAME),
        (as_avro(exact), BY_NAME),
    ]:
        (tmp_path / "f").write_bytes(content)
        [chunk] = read_file(tmp_path / "f", CLICK, Settings(click_fields=fields), now_ms=NOW)
        assert chunk.rows == [(*ROW, FURTHER)]
    assert not caplog.text


def test_what_feed_sends_is_read_under_any_settings():
    assert as_fed(list(FIVE), ROW) == FIVE
    fed = orjson.dumps(as_fed(list(FIVE), (*ROW, FURTHER)))
    for settings in ({}, {"click_fields": "ad,user,time"}, {"click_where": "a=b", "click_unwrap": "c"}):
        assert parse(fed, CLICK, **settings) == (*ROW, FURTHER)
    assert parse(fed, CLICK, click_fields="user=ad,id=ip,x_b=city") == (*ROW, FURTHER | {"x_b": None})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (",".join(f"x_{n}=a" for n in range(17)), "at most 16"),
        ("x_a-b=a", "'x_a-b' is not one of time, .* cost, or x_"),
        ("ip=a,IP=b", "ip is given twice"),
    ],
)
def test_a_wrong_mapping_is_named(fields, words):
    with pytest.raises(UserError, match=words):
        Layout(CLICK, Settings(click_fields=fields))


def test_warnings_name_a_field_that_is_absent_or_mostly_no_address():
    def warnings(ips, fields="ip=ip"):
        return read([FIVE | {"ip": ip} for ip in ips], CLICK, click_fields=fields)[0].warnings()

    assert "no IP address: a value such as '5348'" in warnings([5348, 5348, "::1"])[0]
    assert warnings([5348, "::1", "::1"]) == warnings(["", "", "::1"]) == []
    assert "no record has 'addr'" in warnings(["::1"], "ip=addr")[0]
    assert "no record has 'id'" in warnings(["::1"], "time,user,ad,id")[0]


def test_the_suggested_mapping_has_them():
    record = {"payload": FIVE | SENT | {"device": {"id": "d"}}}
    assert describe_sample(CLICK, [json.dumps(record).encode()]).options == {
        "unwrap": "payload",
        "fields": BY_NAME.removesuffix(",x_os=os"),
    }
