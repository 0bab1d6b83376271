"""Schemas with every kind of field, and short ways to parse with them."""

import json

from adflow.formats.records import Layout
from adflow.formats.schema import Field, Schema
from adflow.settings import Settings

NOW = 1_700_000_000_000
# 2020-08-15 09:30:00 UTC
T = 1_597_483_800_000
LOG_LINE = (
    '192.0.2.1 - - [15/Aug/2020:17:30:00 +0800] "GET /click?ad=7 HTTP/1.1" 200 5 '
    '"https://example.com/?ad=6" "Bot \\"1\\""'
)

CLICKS = Schema(
    "clicks",
    (
        Field("time", "time", aliases=("timestamp",)),
        Field("province", required=False, default="unknown"),
        Field("city", required=False, default="unknown"),
        Field("user", aliases=("userid", "user_id")),
        Field("ad", aliases=("advid", "adid", "ad_id")),
    ),
    prefix="click",
    event="click",
)
EVENTS = Schema(
    "events",
    (Field("key"), Field("level", "number", required=False), Field("time", "time", required=False)),
    prefix="measurement",
)
NOTES = Schema("notes", (Field("key"), Field("value", "value"), Field("text", "text", required=False)))
ORDERS = Schema(
    "orders",
    (
        Field("user"),
        Field("time", "time"),
        Field("keyword", required=False, is_free_text=True),
        Field("bought", "ids", required=False),
        Field("paid", "ids", required=False),
        Field("age", "number", required=False),
    ),
    separators="\x01\t_;,",
    missing=frozenset({"-1"}),
    nulls=frozenset({"null"}),
)


def to_bytes(value):
    value = json.dumps(value) if isinstance(value, dict) else value
    return value.encode() if isinstance(value, str) else value


def read(values, schema=CLICKS, header=None, **settings):
    """The layout that has read some Kafka values, and its chunk. `header` has blanks between its names."""
    layout = Layout(schema, Settings(**settings))
    if header:
        layout.parser.use_header(header.split())
        layout.parser.columns = layout.parser.mapping.find(header.split())
    return layout, layout.parse("topic", 0, range(len(values)), list(map(to_bytes, values)), NOW)


def parse(value, schema=CLICKS, timestamp=-1, **settings):
    """A record's row, or the reason that it was rejected."""
    chunk = Layout(schema, Settings(**settings)).parse("topic", 0, [0], [to_bytes(value)], NOW, [timestamp])
    return chunk.rows[0] if chunk.rows else chunk.rejects[0][1]
