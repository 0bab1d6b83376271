"""Values as real sources write them give the right value, or a refusal that names the cause."""

import base64
import json

import pytest

from adflow.errors import UserError
from adflow.formats.files import lines, read_areas, read_file
from adflow.formats.further import as_fed
from adflow.jobs.clicks.click import CLICK
from adflow.jobs.enrichment.layouts import measurement_schema
from adflow.jobs.sessions.tables import PROFILE
from adflow.settings import Settings
from tests.formats.samples import EVENTS, NOW, T, parse, read, to_bytes

FIVE = {"time": T, "province": "p", "city": "c", "user": "u", "ad": "7"}
ROW = tuple(FIVE.values())
HOUR = 3_600_000
LOG = {"click_format": "combined", "click_fields": "user=ip,ad=request?ad"}
TAIL = '[15/Aug/2020:09:30:00 +0000] "GET /c?ad=7 HTTP/1.1" 302 0 "-" "Mozilla/5.0 (X11)"'


def on_topic(record, header=None, schema=CLICK, **settings):
    """The row, "skipped" or the reason, which the fast path and the definition must agree on."""
    layout, chunk = read([record] * 3, schema, header, **settings)
    if chunk.rejects:
        return chunk.rejects[0][1]
    defined = layout.parser.parse(to_bytes(record), NOW)
    assert chunk.rows == ([] if chunk.skipped else [defined] * 3)
    return "skipped" if chunk.skipped else defined


def further(field, cell, name="v"):
    row = on_topic(FIVE | {name: cell}, click_fields=f"{field}={name}")
    return row if isinstance(row, str) else row[5][field]


@pytest.fixture
def in_file(tmp_path):
    """Gives the rows of a file, and the details of its rejects."""

    def in_file(content, schema=CLICK, **settings):
        (tmp_path / "f").write_text(content)
        chunks = list(read_file(tmp_path / "f", schema, Settings(**settings), now_ms=NOW))
        rows = [row for chunk in chunks for row in chunk.rows]
        return rows, [detail for chunk in chunks for _, _, detail in chunk.rejects]

    return in_file


@pytest.mark.parametrize(
    ("name", "cost"),
    [
        *((name, "1.34") for name in ("cost_micros", "costMicros", "COSTMICROS", "SPEND_IN_MICRO_DOLLAR")),
        ("Cost (micros)", "1.34"),
        ("priceCents", "13400"),
        *((name, "1340000") for name in ("microsoft_cost", "recent_cost", "percent")),
        *((name, "ambiguous") for name in ("cpm", "eCPM", "cost_per_thousand")),
    ],
)
def test_a_columns_name_gives_its_unit(name, cost):
    assert further("cost", 1340000, name) == further("cost", "1340000", name) == cost


def test_a_mapping_gives_the_unit_and_feed_does_not_apply_it_twice(in_file):
    by_position = {"click_fields": "time,user,ad,cost:micros"}
    row = on_topic(f"{T},u,7,250000", **by_position)
    assert row[5] == {"cost": "0.25"}
    assert on_topic(as_fed(list(FIVE), row), **by_position) == row
    assert (
        on_topic(FIVE | {"m": {"costMicros": "5"}}, click_fields="cost=m.costMicros")[5]["cost"] == "0.000005"
    )
    assert on_topic(FIVE | {"cpm": 2}, click_fields="cost=cpm:units")[5]["cost"] == "2"
    assert in_file(f"time,user,ad,cost_micros\n{T},u,7,250000", click_fields="time,user,ad,cost")[0] == [row]
    with pytest.raises(UserError, match=":micros does not apply to ad"):
        read([], CLICK, click_fields="ad=a:micros")


@pytest.mark.parametrize(
    ("separator", "written", "costs"),
    [
        (";", ["1.200", "950,50"], ["1200", "950.5"]),
        ("\t", ["1.200", "1.200 €", "1,200", "950,50 €"], ["1200", "1200", "1.2", "950.5"]),
        (",", ["1.200", '"1.250,55"'], ["1200", "1250.55"]),
        (",", ['"1,200"', "$0.40", '"$1,250.55"'], ["1200", "0.4", "1250.55"]),
        (";", ["1.200", "0.50"], ["1.2", "0.5"]),
        (",", ["1.200", "3"], ["1.2", "3"]),
        (";", ["1.200", "3"], ["3"]),
        ("\t", ["1,200", "3"], ["3"]),
        ("\t", ["1.200", "0.5", "0,5"], ["0.5", "0.5"]),
    ],
)
@pytest.mark.parametrize("block_characters", [10, 10_000])
def test_a_files_amounts_settle_the_decimal_mark(
    in_file, monkeypatch, separator, written, costs, block_characters
):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", block_characters)
    table = [("time", "user", "ad", "cost"), *((str(T), "u", "7", cost) for cost in written)]
    rows, rejects = in_file("\n".join(map(separator.join, table)), click_fields="cost=cost")
    assert [row[5]["cost"] for row in rows] == costs
    assert ["decimals or thousands" in detail for detail in rejects] == [True] * (len(written) - len(costs))


def test_a_topic_refuses_a_doubtful_amount_until_the_mapping_names_the_mark():
    assert on_topic(f"{T};u;7;1.200", click_fields="time,user,ad,cost") == "ambiguous"
    assert on_topic(f"{T};u;7;1.200", click_fields="time,user,ad,cost:comma")[5]["cost"] == "1200"
    assert on_topic(f"{T};u;7;1.200", click_fields="time,user,ad,cost:point")[5]["cost"] == "1.2"
    chunk = read([FIVE | {"v": cost} for cost in ("1.200", "950,50", 1.234)], CLICK, click_fields="cost=v")[1]
    assert [row[5]["cost"] for row in chunk.rows] == ["950.5", "1.234"]


@pytest.mark.parametrize("cells", [("$1,", "€1,"), ("1,USD", "1,jpy")])
def test_two_currencies_are_not_added_up(in_file, cells):
    content = "time,user,ad,cost,Currency\n" + "".join(f"{T},u,7,{cell}\n" for cell in cells)
    rows, [detail] = in_file(content, click_fields="cost=cost")
    assert (len(rows), "currency" in detail) == (1, True)
    assert len(in_file(content)[0]) == 2


@pytest.mark.parametrize(
    ("address", "cells"),
    [
        ("203.0.113.7", ["203.0.113.7:51008", "203.0.113.7, 10.0.0.6", "203.0.113.7:80,+10.0.0.6"]),
        ("203.0.113.7", [["203.0.113.7", "::1"], "['203.0.113.7']", "for=203.0.113.7;proto=https"]),
        (
            "203.0.113.7",
            ["/203.0.113.7:80", "203.0.113.7/32", "[::ffff:203.0.113.7]:1", "::ffff:203.0.113.7:80"],
        ),
        ("2001:db8::1", ["[2001:DB8::1]:443", "[2001:db8::1]", "2001:db8::1, ::1", 'for="[2001:db8::1]:1"']),
        (None, ["0.0.0.0", "::", "0:0:0:0:0:0:0:0", "::ffff:0.0.0.0", "0.0.0.0:0", "[::]:80", "-"]),
        ("1.2.3.4", ["::FFFF:102:304"]),
        (None, ["unknown, 10.0.0.6", "203.0.113.0/24"]),
    ],
)
def test_addresses(address, cells):
    assert [further("ip", cell) for cell in cells] == [address] * len(cells)


def test_agents_get_their_blanks_back():
    agent = "Mozilla/5.0 (compatible; Bot/2.1; +http://example.com/bot)"
    for blank in (" ", "%20", "%2520", "+"):
        assert further("agent", agent.replace(" ", blank)) == agent
    assert further("agent", "C++ client 50%20") == "C++ client 50%20"


def test_a_dash_is_no_further_value_but_stays_a_user():
    for field in ("id", "ip", "agent", "publisher", "cost"):
        assert further(field, "-") is None
    assert on_topic(FIVE | {"user": "-"})[3] == "-"
    assert on_topic(FIVE | {"user": "#N/A"}) == "missing_field"


@pytest.mark.parametrize(
    ("start", "end", "client"),
    [
        ("10.0.0.6 - -", ' "192.0.2.1"', "192.0.2.1"),
        ("198.51.100.9 - -", ' 0.003 "192.0.2.1:5000, 10.0.0.6" "ads.example"', "192.0.2.1"),
        ("10.0.0.6 - -", " 192.0.2.1, 10.0.0.5", "192.0.2.1"),
        ("10.0.0.6 - -", ' rt=1 xff="2001:db8::1"', "2001:db8::1"),
        ("10.0.0.6 - -", ' "10.1.2.3"', "10.1.2.3"),
        ("192.0.2.1 - -", ' "-"', "192.0.2.1"),
        ("192.0.2.1 - -", ' "192.168.1.4"', "192.0.2.1"),
        ("10.1.2.3 - -", ' "10.0.0.9:8080"', "10.1.2.3"),
        ("192.0.2.1 - -", " 512 0.003 [web-80] [] 198.51.100.9:8080 0 0.003 302", "192.0.2.1"),
        ("192.0.2.1, 10.0.0.6 - -", "", "192.0.2.1"),
        ("192.0.2.1 10.0.0.6 - -", "", "192.0.2.1"),
        ("192.0.2.1 - Jo Doe", "", "192.0.2.1"),
        ("ads.example:443 192.0.2.1 - -", "", "192.0.2.1"),
        ("ads.example 2001:db8::1 - jo", "", "2001:db8::1"),
        ("ads.example:443 client.example - -", "", "client.example"),
        ("ads.example:443 10.0.0.6 - -", ' "192.0.2.1"', "192.0.2.1"),
        ("Aug 15 09:30:00 web1 nginx[12]: 192.0.2.1 - -", "", "192.0.2.1"),
    ],
)
def test_a_log_lines_ip_is_the_client(start, end, client):
    assert on_topic(f"{start} {TAIL}{end}", **LOG)[3] == client


def test_a_log_lines_host_and_peer_can_be_mapped():
    line = f'ads.example:443 10.0.0.6 - - {TAIL} "192.0.2.1"'
    row = on_topic(line, **LOG | {"click_fields": "user=peer,ad=host"})
    assert row[3:] == ("10.0.0.6", "ads.example:443")


@pytest.mark.parametrize("method", ["GET", "POST", "HEAD", "OPTIONS", "PROPFIND"])
def test_only_get_and_post_are_clicks(method):
    line = f"192.0.2.1 - - {TAIL}".replace("GET", method)
    outcomes = [
        on_topic(line, **LOG),
        on_topic({"log": line}, click_unwrap="log", **LOG),
        on_topic(f"{T} u 7 {method}", "time user ad cs-method"),
        on_topic(FIVE | {"request_method": method}),
        on_topic(FIVE | {"request": f"{method} /c HTTP/2"}),
        on_topic(FIVE | {"http": {"request": {"method": method}}}),
    ]
    assert {outcome == "skipped" for outcome in outcomes} == {method not in ("GET", "POST")}
    assert (on_topic(line, click_where="method=GET|HEAD", **LOG) != "skipped") == (method in ("GET", "HEAD"))
    assert on_topic(FIVE | {"method": "CPC"}) == ROW


def test_other_events_are_rejected_until_where_chooses():
    change = {"payload": {"op": "u", "after": FIVE}}
    for record, settings, where in [
        (FIVE | {"event": "impression"}, {}, "event=click"),
        (FIVE | {"eventType": "AdLoaded"}, {}, "eventType=click"),
        (FIVE | {"event": {"type": "view"}}, {}, "event.type=click"),
        (FIVE | {"type": "pageView"}, {}, "type=click"),
        (f"192.0.2.1 - - {TAIL}".replace("?", "?e=view&"), LOG, "request?e=click"),
        (change, {"click_unwrap": "payload.after"}, "payload.op=c|r"),
        ({"type": "update", "data": FIVE}, {"click_unwrap": "data"}, "type=insert|bootstrap-insert"),
    ]:
        [(_, reason, detail)] = read([record], CLICK, **settings)[1].rejects
        assert (reason, detail.rpartition(" ")[2]) == ("ambiguous", repr(where))
        assert on_topic(record, click_where=where, **settings) == "skipped"
    for extra in ({"event": "ad_click"}, {"type": "banner"}, {"action": "review"}, {"event": 12}):
        assert on_topic(FIVE | extra) == ROW


def test_a_w3c_log_is_in_utc_unless_its_zone_is_given(in_file):
    log = "#Fields: date time user ad\n2020-08-15 09:30:00 u 7"
    assert in_file(log, timezone="Asia/Shanghai")[0][0][0] == T
    assert in_file(log, input_timezone="Asia/Shanghai")[0][0][0] == T - 8 * HOUR
    as_json = {"date": "2020-08-15", "time": "09:30:00", "c-ip": "192.0.2.1", "ad": 7}
    assert on_topic(as_json, click_fields="user=c-ip", timezone="Asia/Shanghai")[0] == T


@pytest.mark.parametrize("name", ["click_id", "clickId", "Click-ID"])
def test_click_id_is_the_id_with_no_mapping(in_file, name):
    row = (*ROW, {"id": "k1"})
    assert on_topic(FIVE | {name: "k1"}) == row
    assert on_topic({"payload": FIVE | {name: "k1"}}, click_unwrap="payload") == row
    assert on_topic(FIVE | {name: "k1", "e": "k2"}, click_fields="id=e")[5] == {"id": "k2"}
    assert on_topic(FIVE | {name: "k1", "c": 1}, click_fields="cost=c")[5] == {"id": "k1", "cost": "1"}
    assert on_topic(f"{T},p,c,u,7,k1", click_fields=f"time,province,city,user,ad,{name}") == row
    for settings in ({}, {"click_fields": "time,province,city,user,ad"}):
        assert in_file(f"time,province,city,user,ad,{name}\n{T},p,c,u,7,k1", **settings) == ([row], [])


@pytest.mark.parametrize("spell", [str, int, float])
@pytest.mark.parametrize(
    ("pattern", "digits", "time"),
    [
        ("%y%m%d%H%M%S", "991231101500", "too_old"),
        ("%y%m%d%H%M%S", "200815093000", T),
        ("%y%m%d%H%M%S", "050101000000", 1_104_537_600_000),
        ("%d%m%Y%H%M%S", "01082020093000", T - 14 * 24 * HOUR),
        ("%Y%m%d%H", "1601011200", "too_old"),
        ("%Y%m%d%H%M%S", str(T), T),
        ("%y%m%d%H%M%S", str(T), T),
    ],
)
def test_a_time_that_fits_the_pattern_is_read_no_other_way(spell, pattern, digits, time):
    row = on_topic(FIVE | {"time": spell(digits)}, time_format=pattern)
    assert row == (time if isinstance(time, str) else (time, *ROW[1:]))


@pytest.mark.parametrize(
    "text",
    [
        "2020-08-15 09:30:00.000000001 +0000 UTC",
        "2020-08-15 17:30:00 +0800 CST m=+0.000123",
        "2020-08-15 12:30:00 +0300 +03",
        "Sat Aug 15 09:30:00 UTC 2020",
        "Sat Aug 15 02:30:00 PDT 2020",
        "Sat Aug 15 11:30:00 CEST 2020",
        "Sat Aug 15 17:30:00 GMT+08:00 2020",
        "Sat Aug 15 09:30:00 +0000 2020",
        "Sat Aug 15 18:30:00 2020",
        "2020-08-15T17:30+08:00[Asia/Shanghai]",
        "2020-08-15T09:30Z[UTC]",
        "2020-08-15 05:30:00 America/New_York",
        "Aug 15, 2020, 6:30:00\u202fPM",
        "Saturday, August 15, 2020 at 5:30:00 AM EDT",
        "Aug 15, 2020 @ 18:30:00.000",
        "August 15th 2020, 18:30:00.000",
        "Sat Aug 15 2020 17:30:00 GMT+0800 (China Standard Time)",
    ],
)
def test_times_as_programs_print_them(text):
    assert on_topic(f"{text}\tp\tc\tu\t7", input_timezone="Asia/Tokyo") == ROW


def test_an_abbreviation_of_several_zones_needs_the_input_zone():
    record = FIVE | {"time": "Sat Aug 15 17:30:00 CST 2020"}
    [(_, reason, detail)] = read([record], CLICK)[1].rejects
    assert (reason, "CST" in detail, "--input-timezone" in detail) == ("ambiguous", True, True)
    assert on_topic(record, input_timezone="Asia/Shanghai") == ROW


def test_a_zone_is_kept_by_a_pattern_and_between_blanks():
    for pattern in ("%Y-%m-%d %H:%M %Z", "%Y-%m-%d %H:%M UTC"):
        assert on_topic("2020-08-15 09:30 UTC,p,c,u,7", time_format=pattern, timezone="Asia/Tokyo") == ROW
    assert on_topic("2020-08-15 17:30:00 +0800 CST m=+0.1 p c u 7") == ROW
    assert on_topic("2020-08-15 09:30:00 EST c u 7") == (T, "EST", "c", "u", "7")


@pytest.mark.parametrize("age", ["n/a", "N/A", "NA", "-", "?", "unknown", "Prefer not to say", "保密"])
def test_an_age_that_is_not_known_is_missing(age):
    assert on_topic(f"1,a,b,{age},cook,Wuhan,f", schema=PROFILE) == (
        "1",
        "a",
        "b",
        None,
        "cook",
        "Wuhan",
        "f",
    )
    assert parse("1,a,Smith, Jo,30,cook,Wuhan,f", PROFILE) == "bad_number"


def debezium(time_type, time, cost_type, cost):
    columns = [{"field": "at", "name": time_type}, {"field": "cost", **cost_type}]
    after = {"field": "after", "type": "struct", "fields": columns}
    return {
        "schema": {"type": "struct", "name": "shop.ads.clicks.Envelope", "fields": [after]},
        "payload": {"op": "c", "after": {"at": time, "user": "u", "ad": 7, "cost": cost}},
    }


@pytest.mark.parametrize(
    ("name", "per_ms"),
    [
        ("io.debezium.time.Timestamp", 1),
        ("io.debezium.time.MicroTimestamp", 1000),
        ("io.debezium.time.NanoTimestamp", 10**6),
        ("org.apache.kafka.connect.data.Timestamp", 1),
    ],
)
def test_connects_schema_says_what_a_time_and_a_decimal_are(in_file, name, per_ms):
    settings = {
        "click_unwrap": "payload.after",
        "click_fields": "time=at,cost=cost",
        "timezone": "Asia/Shanghai",
    }
    decimal = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "3"}}
    for cost_type, cost, amount in [
        (decimal, base64.b64encode((1200).to_bytes(2)).decode(), "1.2"),
        (decimal, 0.4, "0.4"),
        (decimal, None, None),
        ({"name": "io.debezium.data.VariableScaleDecimal"}, {"scale": 2, "value": "KA=="}, "0.4"),
    ]:
        record = debezium(name, (T + 8 * HOUR) * per_ms, cost_type, cost)
        row = (T, "unknown", "unknown", "u", "7", {"cost": amount})
        assert on_topic(record, **settings) == row
        assert in_file(json.dumps(record), **settings) == ([row], [])
    assert on_topic(debezium(None, T, decimal, None), **settings)[0] == T
    for bad in ("/w==", "not base64"):
        assert on_topic(debezium(name, T * per_ms, decimal, bad), **settings) == "bad_number"


def test_with_no_schema_the_mapping_says_that_a_number_is_local():
    zone = {"input_timezone": "America/New_York"}
    wall = T - 4 * HOUR
    for number in (wall, wall * 1000, str(wall // 1000)):
        assert on_topic({"at": number, "user": 1, "ad": 7}, click_fields="time=at:local", **zone)[0] == T
    assert on_topic(f"{wall},u,7", click_fields="time:local,user,ad", **zone)[0] == T
    assert (
        on_topic(
            {"after": FIVE | {"time": wall}}, click_fields="time=time:local", click_unwrap="after", **zone
        )
        == ROW
    )
    for fields in ("time=at:local", "time=time:local", "time:local,user,ad"):
        assert on_topic(FIVE, click_fields=fields, **zone) == ROW
    assert len(measurement_schema(Settings(measurement_fields="key,time:local")).fields) == 3


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("", "p,c,u,7", "p,Washington, DC,u,7"),
        ("time,province,city,user,ad\n", "p,c,u,7", "p,c,1,001,7"),
        ("time province city user ad\n", "p c u 7", "p New York u 7"),
        ("", "p c u 7 ios", "p  u 7 ios"),
    ],
)
def test_a_line_whose_cells_have_shifted_is_rejected(in_file, header, good, bad):
    content = "".join(f"{T}{good[1]}{line}\n" for line in (good, bad, good, good))
    rows, [detail] = in_file(header + content)
    assert (rows, "columns where most have" in detail) == ([ROW] * 3, True)


@pytest.mark.parametrize(
    ("content", "schema", "words"),
    [
        (f"time,user,Ad,Ad ID\n{T},u,Banner,7", CLICK, "'Ad' and 'Ad ID' both fit ad"),
        (f"ts,prov,town,creative,uid\n{T},p,c,7,u\n{T},p,c,7,u", CLICK, "'uid' is not where"),
        (f"{T},p,c,u,7\nts,prov,town,creative,uid\n{T},p,c,7,u", CLICK, "line 2: the header"),
        ("1|-95\n2|-80", EVENTS, "--separator"),
    ],
)
def test_a_file_that_shows_itself_misread_is_refused(in_file, content, schema, words):
    with pytest.raises(UserError, match=words):
        in_file(content, schema)


def test_equal_columns_are_no_rivals_and_an_area_is_not_cut(in_file, tmp_path):
    assert in_file(f"time,province,city,user,ad,ad_id\n{T},p,c,u,7,7") == ([ROW], [])
    (tmp_path / "areas").write_text("a x\nb y\nHong Kong z")
    with pytest.raises(UserError, match="line 3"):
        read_areas(tmp_path / "areas")
