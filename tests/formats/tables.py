"""A small table for each reader, and the ways in which people save one."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime
from pathlib import Path

MORNING = datetime(2020, 8, 15, 9, 30, tzinfo=UTC)
NOON = datetime(2020, 8, 15, 12, 0, tzinfo=UTC)
NEXT_DAY = datetime(2020, 8, 16, 13, 5, tzinfo=UTC)

_ACTION = (
    "date user_id session_id page_id action_time search_keyword click_category_id click_product_id "
    "order_category_ids order_product_ids pay_category_ids pay_product_ids city_id"
)
# The header, then the rows.
TABLES = {
    "clicks": [
        ["time", "province", "city", "user", "ad"],
        [MORNING, "北京", "朝阳", "007", 1],
        *[[NOON, "Hong Kong", "Kowloon, East", 7, 2]] * 3,
        [NEXT_DAY, "北京", "朝阳", "007", 2],
    ],
    "areas": [["province", "area"], ["北京", "华北"], ["Hong Kong", "South China"]],
    "searches": [
        ["time", "keyword", "user", "city"],
        [MORNING, "火锅", 1, "北京"],
        [NOON, "火锅", 1, "北京"],
        [NOON, "火锅", 2, "天津"],
        [NOON, 'tea, "green"', 2, "北京"],
    ],
    "measurements": [["int_id", "rsrp", "time"], [1, -95.5, NOON], [2, -80, NOON]],
    "resources": [["int_id", "enodeb_id", "time"], [1, "基站1", MORNING], [2, "基站2", NEXT_DAY]],
    "actions": [
        _ACTION.split(),
        ["2020-08-15", 1, "s1", 1, MORNING, "火锅", None, None, None, None, None, None, 3],
        ["2020-08-15", 1, "s1", 2, NOON, None, 7, 70, "7,8", "70,80", 8, 80, 3],
        ["2020-08-15", 2, "s2", 1, NOON, None, 9, 90, None, None, None, None, 3],
    ],
    "users": [
        ["user_id", "username", "name", "age", "professional", "city", "sex"],
        [1, "li_lei", "Li Lei", 25, "teacher", "北京", "male"],
        [2, "han", "Han Mei", 31, "doctor", "上海", "female"],
    ],
}


def delimited(table, separator=",", times="%Y-%m-%d %H:%M:%S", **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, **{"lineterminator": "\n"} | options)
    for row in table:
        writer.writerow(f"{cell:{times}}" if isinstance(cell, datetime) else cell for cell in row)
    return out.getvalue()


def _json_lines(table):
    records = (dict(zip(table[0], row, strict=True)) for row in table[1:])
    return "".join(json.dumps(record, default=datetime.timestamp) + "\n" for record in records)


def _blanks(table):
    return delimited([["null" if cell is None else cell for cell in row] for row in table], " ")


SAVED = {
    "clean": delimited,
    "no header": lambda table: delimited(table[1:]),
    "semicolons": lambda table: delimited(table[1:], ";").replace("-95.5", "-95,5"),
    "tabs": lambda table: delimited(table, "\t"),
    "blanks": _blanks,
    "windows": lambda table: "\ufeff" + delimited(table, quoting=csv.QUOTE_ALL, lineterminator="\r\n"),
    "other header": lambda table: delimited(
        [[name.upper().replace("_", " ") for name in table[0][::-1]], *(row[::-1] for row in table[1:])]
    ),
    "title and empty rows": lambda table: (
        "Export of 2020-08-17,,\n\n" + delimited(table).replace("\n", "\n,,\n")
    ),
    "json lines": _json_lines,
    "gzip": lambda table: gzip.compress(delimited(table).encode()),
    "iso": lambda table: delimited(table, times="%Y-%m-%dT%H:%M:%SZ"),
    "american": lambda table: delimited(table, times="%m/%d/%Y %I:%M %p"),
    "german": lambda table: delimited(table, ";", times="%d.%m.%Y %H:%M"),
}


def files(save=delimited):
    return {
        "folder/resources" if name == "resources" else name: save(table) for name, table in TABLES.items()
    }


def write(saved):
    for name, content in saved.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def milliseconds(moment):
    return int(moment.timestamp()) * 1000
